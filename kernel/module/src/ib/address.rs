// SPDX-License-Identifier: GPL-2.0-only
//! GIDs, paths and address handles.
#![allow(unsafe_code)]

use core::ffi::c_void;

use bindings as c;
use hns_core::verbs::{GidEntry, GidType, Path};
use hns_core::{Errno, Result};

use super::PORT;
use super::object::{Dying, Live, New, release};
use super::udata::Udata;
use crate::adapter::Adapter;
use crate::ffi::{FromC, check, ensure};

/// ib_core reports a larger number where there is no VLAN.
const VLAN_IDS: u16 = 4096;

fn gid_entry(attr: &c::ib_gid_attr) -> Result<GidEntry> {
    let (mut vlan, mut mac) = (u16::MAX, [0; 6]);
    // SAFETY: the attribute is an entry of ib_core's table, and a GID is 16 bytes however it is seen.
    let gid = unsafe {
        check(c::rdma_read_gid_l2_fields(
            attr,
            &mut vlan,
            mac.as_mut_ptr(),
        ))?;
        attr.gid.raw
    };
    let kind = if attr.gid_type == c::IB_GID_TYPE_ROCE_UDP_ENCAP {
        GidType::RoceV2
    } else {
        GidType::RoceV1
    };
    Ok(GidEntry {
        gid,
        kind,
        mac,
        vlan: (vlan < VLAN_IDS).then_some(vlan),
    })
}

fn set_gid(attr: &c::ib_gid_attr, entry: Option<&GidEntry>) -> Result {
    // SAFETY: ib_core calls only the driver of the entry's device.
    let adapter = unsafe { <&Adapter>::from_c(attr.device) };
    adapter.driver().set_gid(attr.index.into(), entry)
}

pub fn add_gid(attr: &c::ib_gid_attr, _context: *mut *mut c_void) -> Result {
    set_gid(attr, Some(&gid_entry(attr)?))
}

pub fn del_gid(attr: &c::ib_gid_attr, _context: *mut *mut c_void) -> Result {
    set_gid(attr, None)
}

/// Reads a route that ib_core has resolved.
pub fn read_path(attr: &c::rdma_ah_attr) -> Result<Path> {
    ensure(attr.type_ == c::RDMA_AH_ATTR_TYPE_ROCE, Errno::EINVAL)?;
    let grh = &attr.grh;
    // SAFETY: ib_core holds the source's entry during the call, and the type selects the union's member.
    let (source, dgid, dmac) = unsafe {
        (
            grh.sgid_attr.as_ref(),
            grh.dgid.raw,
            attr.__bindgen_anon_1.roce.dmac,
        )
    };
    Ok(Path {
        dgid,
        dmac,
        sgid_index: grh.sgid_index,
        source: gid_entry(source.ok_or(Errno::EINVAL)?)?,
        flow_label: grh.flow_label,
        hop_limit: grh.hop_limit,
        traffic_class: grh.traffic_class,
        sl: attr.sl,
        static_rate: attr.static_rate,
    })
}

pub fn write_path(path: &Path) -> c::rdma_ah_attr {
    let mut attr = c::rdma_ah_attr {
        type_: c::RDMA_AH_ATTR_TYPE_ROCE,
        ah_flags: c::IB_AH_GRH as u8,
        port_num: PORT,
        sl: path.sl,
        static_rate: path.static_rate,
        grh: c::ib_global_route {
            dgid: c::ib_gid { raw: path.dgid },
            sgid_index: path.sgid_index,
            flow_label: path.flow_label,
            hop_limit: path.hop_limit,
            traffic_class: path.traffic_class,
            ..Default::default()
        },
        ..Default::default()
    };
    attr.__bindgen_anon_1.roce.dmac = path.dmac;
    attr
}

pub fn create_ah(
    new: New<'_, c::ib_ah>,
    init: &mut c::rdma_ah_init_attr,
    udata: Udata<'_>,
) -> Result {
    // SAFETY: ib_core lends the route along with `init`.
    let path = read_path(unsafe { &*init.ah_attr })?;
    let (ah, response) = new.driver().create_ah(&path, udata.is_user())?;
    udata.respond(&response)?;
    new.install(ah)
}

pub fn query_ah(ah: Live<'_, c::ib_ah>, out: &mut c::rdma_ah_attr) -> Result {
    *out = write_path(&ah.path());
    Ok(())
}

pub fn destroy_ah(ah: Dying<c::ib_ah>, _flags: u32) -> Result {
    release(ah);
    Ok(())
}
