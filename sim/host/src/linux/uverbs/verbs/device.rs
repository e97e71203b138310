//! Contexts, and what the device and its port say of themselves.

use hns_core::verbs::{GidEntry, GidType};
use hns_core::{Errno, ResetPage, Result};
use hns_kernel_abi::hns::{AllocContext, context_config};
use hns_kernel_abi::uverbs::{self as abi, gid_type, port_cap};

use crate::linux::uverbs::call::{Call, parse};
use crate::linux::uverbs::{ENODATA, ensure, mmap};
use crate::port;

// From the enumerations of `verbs.h`.
const ATOMIC_HCA: u32 = 1;
const LINK_LAYER_ETHERNET: u8 = 2;
const WIDTH_4X: u8 = 2;
const SPEED_25_GBPS: u8 = 32;
const MEMORY_WINDOW_CAPS: u64 = (1 << 17) | (1 << 23) | (1 << 24);

/// Makes the file's context, and returns the number of completion vectors.
pub fn get_context(call: &mut Call) -> Result<u32> {
    ensure(call.context().is_err(), Errno::EINVAL)?;
    let mut request: AllocContext = parse(&call.payload)?;
    if !call.uverbs.dialect.ext_sge {
        request.config &= !context_config::EXT_SGE;
    }
    let (context, mut reply) = call.driver().alloc_context(&request)?;
    if context.dca_status().is_some() {
        reply.dca_mmap_key = mmap::DCA_STATUS_KEY;
    }
    if call.uverbs.dialect.reset_page {
        _ = (call.file.reset_page).set(ResetPage::new(call.driver().platform())?);
        reply.reset_mmap_key = mmap::RESET_PAGE_KEY;
    }
    call.reply_payload(&reply)?;
    call.file.context.set(context).map_err(|_| Errno::EINVAL)?;
    Ok(call.driver().attr().num_comp_vectors)
}

pub fn query(call: &Call) -> Result<abi::ExQueryDeviceResp> {
    call.context()?;
    let attr = call.driver().attr();
    let hidden = if call.uverbs.dialect.memory_windows {
        0
    } else {
        MEMORY_WINDOW_CAPS
    };
    let flags = attr.device_cap_flags & !hidden;
    let base = abi::QueryDeviceResp {
        fw_ver: attr.fw_ver,
        node_guid: port::guid(call.card().position()),
        sys_image_guid: port::guid(call.card().position()),
        max_mr_size: attr.max_mr_size,
        page_size_cap: attr.page_size_cap,
        vendor_id: attr.vendor_id,
        vendor_part_id: attr.vendor_part_id,
        hw_ver: attr.hw_ver,
        max_qp: attr.max_qp,
        max_qp_wr: attr.max_qp_wr,
        device_cap_flags: flags as u32,
        max_sge: attr.max_send_sge.min(attr.max_recv_sge),
        max_sge_rd: attr.max_sge_rd,
        max_cq: attr.max_cq,
        max_cqe: attr.max_cqe,
        max_mr: attr.max_mr,
        max_pd: attr.max_pd,
        max_qp_rd_atom: attr.max_qp_rd_atom,
        max_qp_init_rd_atom: attr.max_qp_init_rd_atom,
        atomic_cap: if attr.has_atomics { ATOMIC_HCA } else { 0 },
        max_ah: attr.max_ah,
        max_srq: attr.max_srq,
        max_srq_wr: attr.max_srq_wr,
        max_srq_sge: attr.max_srq_sge,
        max_pkeys: 1,
        local_ca_ack_delay: attr.local_ca_ack_delay,
        phys_port_cnt: 1,
        ..Default::default()
    };
    let cq_moderation_caps = abi::CqModerationCaps {
        max_cq_moderation_count: attr.max_cq_moderation_count,
        max_cq_moderation_period: attr.max_cq_moderation_period,
        reserved: 0,
    };
    Ok(abi::ExQueryDeviceResp {
        base,
        device_cap_flags_ex: flags,
        cq_moderation_caps,
        ..Default::default()
    })
}

pub fn check_port(number: u32) -> Result {
    ensure(number == u32::from(port::NUMBER), Errno::EINVAL)
}

pub fn port_capabilities() -> u32 {
    port_cap::ALL.iter().fold(0, |all, flag| all | flag)
}

pub fn query_port(call: &Call, number: u32) -> Result<abi::QueryPortResp> {
    call.context()?;
    check_port(number)?;
    let attr = call.driver().attr();
    let (state, phys_state) = port::states(call.uverbs.is_link_up());
    Ok(abi::QueryPortResp {
        port_cap_flags: port_capabilities(),
        max_msg_sz: attr.max_msg_sz,
        gid_tbl_len: attr.gid_tbl_len,
        pkey_tbl_len: 1,
        state,
        phys_state,
        max_mtu: attr.max_mtu,
        active_mtu: attr.max_mtu,
        active_width: WIDTH_4X,
        active_speed: SPEED_25_GBPS,
        link_layer: LINK_LAYER_ETHERNET,
        ..Default::default()
    })
}

pub fn gid(call: &Call, port_number: u32, index: u32) -> Result<GidEntry> {
    check_port(port_number)?;
    ensure(index < call.driver().attr().gid_tbl_len, Errno::EINVAL)?;
    port::gids(call.card().position())
        .get(index as usize)
        .copied()
        .ok_or(ENODATA)
}

pub fn query_gid(call: &Call, port_num: u32, gid_index: u32) -> Result<abi::GidEntry> {
    call.context()?;
    let entry = gid(call, port_num, gid_index)?;
    Ok(abi::GidEntry {
        gid: zerocopy::transmute!(entry.gid),
        gid_index,
        port_num,
        gid_type: match entry.kind {
            GidType::RoceV1 => gid_type::ROCE_V1,
            GidType::RoceV2 => gid_type::ROCE_V2,
        },
        netdev_ifindex: port::NETWORK_DEVICE_INDEX,
    })
}
