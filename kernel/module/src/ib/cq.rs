// SPDX-License-Identifier: GPL-2.0-only
//! Completion queues.

use bindings as c;
use hns_core::verbs::{Completion, CompletionFlags};
use hns_core::{CqInit, Errno, Result};

use super::PORT;
use super::object::{Live, New};
use super::udata::{Attributes, Request};
use crate::ffi::ensure;

pub fn create(
    mut new: New<'_, c::ib_cq>,
    attr: &c::ib_cq_init_attr,
    attributes: Attributes<'_>,
) -> Result {
    ensure(attr.flags == 0, Errno::EOPNOTSUPP)?;
    let udata = attributes.udata();
    let request = udata.request()?;
    let init = CqInit {
        entries: attr.cqe,
        vector: attr.comp_vector,
        cookie: new.cookie(),
    };
    let (cq, response) = new
        .driver()
        .create_cq(init, request.as_ref().map(Request::user))?;
    udata.respond(&response)?;
    new.ib().cqe = cq.entries() as _;
    new.install(cq)
}

pub fn moderate(cq: Live<'_, c::ib_cq>, count: u16, period: u16) -> Result {
    cq.moderate(count, period)
}

#[allow(unsafe_code)]
pub fn poll(cq: Live<'_, c::ib_cq>, room: i32, mut out: *mut c::ib_wc) -> Result<usize> {
    cq.poll(room.try_into().unwrap_or(0), |completion| {
        // SAFETY: the consumer has room for as many as the driver was allowed to poll.
        unsafe {
            out.write(work_completion(completion));
            out = out.add(1);
        }
    })
}

fn work_completion(completion: &Completion) -> c::ib_wc {
    let mut wc = c::ib_wc {
        qp: completion.qp.0 as *mut c::ib_qp,
        status: completion.status,
        opcode: completion.opcode,
        vendor_err: completion.vendor_err,
        byte_len: completion.byte_len,
        src_qp: completion.src_qp,
        wc_flags: completion.flags.0 as _,
        sl: completion.sl,
        port_num: PORT,
        vlan_id: completion.vlan_id,
        network_hdr_type: completion.network_type,
        ..Default::default()
    };
    wc.__bindgen_anon_1.wr_id = completion.wr_id;
    if completion.flags.has(CompletionFlags::WITH_IMMEDIATE) {
        wc.ex.imm_data = completion.immediate.to_be();
    } else {
        wc.ex.invalidate_rkey = completion.immediate;
    }
    wc
}

/// Returns 1 if the consumer asked whether entries wait, and some do.
pub fn arm(cq: Live<'_, c::ib_cq>, flags: c::ib_cq_notify_flags) -> Result<usize> {
    let entries_wait = cq.arm(flags & c::IB_CQ_SOLICITED_MASK == c::IB_CQ_SOLICITED);
    Ok((entries_wait && flags & c::IB_CQ_REPORT_MISSED_EVENTS != 0).into())
}
