// SPDX-License-Identifier: GPL-2.0-only
//! Domains, memory regions and memory windows.

use core::ptr;

use bindings as c;
use hns_core::verbs::{Access, UserRange};
use hns_core::{Errno, Result};
use hns_kernel_abi::hns as abi;

use super::object::{BoxedMr, Dying, Live, LockedMr, New, box_mr, release};
use super::udata::Udata;
use crate::ffi::ensure;
use crate::linux::heap::KBox;
use crate::linux::memory::Runs;

pub fn alloc_pd(new: New<'_, c::ib_pd>, udata: Udata<'_>) -> Result {
    let pd = new.driver().alloc_pd()?;
    udata.respond(&abi::AllocPdResp { pdn: pd.number() })?;
    new.install(pd)
}

pub fn alloc_xrcd(new: New<'_, c::ib_xrcd>, _: Udata<'_>) -> Result {
    let xrcd = new.driver().alloc_xrcd()?;
    new.install(xrcd)
}

pub fn get_dma_mr(pd: Live<'_, c::ib_pd>, access: i32) -> Result<*mut c::ib_mr> {
    box_mr(pd.driver().get_dma_mr(&pd, Access(access as u32))?)
}

pub fn reg_user_mr(
    pd: Live<'_, c::ib_pd>,
    start: u64,
    len: u64,
    iova: u64,
    access: i32,
) -> Result<*mut c::ib_mr> {
    box_mr(pd.driver().reg_user_mr(
        &(),
        &pd,
        UserRange { start, len, iova },
        Access(access as u32),
    )?)
}

/// Returns null, which tells ib_core that the MR has changed in place.
#[expect(clippy::too_many_arguments, reason = "ib_core's signature")]
pub fn rereg_user_mr(
    mut mr: LockedMr<'_>,
    changes: i32,
    start: u64,
    len: u64,
    iova: u64,
    access: i32,
    pd: Live<'_, c::ib_pd>,
    _: Udata<'_>,
) -> Result<*mut c::ib_mr> {
    let is_changed = |part| changes as u32 & part != 0;
    let pd = is_changed(c::IB_MR_REREG_PD).then_some(&*pd);
    let range = is_changed(c::IB_MR_REREG_TRANS).then_some(UserRange { start, len, iova });
    let access = is_changed(c::IB_MR_REREG_ACCESS).then_some(Access(access as u32));
    mr.rereg(&(), pd, range, access)?;
    Ok(ptr::null_mut())
}

pub fn alloc_mr(
    pd: Live<'_, c::ib_pd>,
    kind: c::ib_mr_type,
    max_pages: u32,
) -> Result<*mut c::ib_mr> {
    ensure(kind == c::IB_MR_TYPE_MEM_REG, Errno::EINVAL)?;
    box_mr(pd.driver().alloc_mr(&pd, max_pages)?)
}

#[allow(unsafe_code)]
pub fn map_mr_sg(
    mut mr: LockedMr<'_>,
    list: *mut c::scatterlist,
    count: i32,
    offset: *mut u32,
) -> Result<usize> {
    let count = u32::try_from(count).map_err(|_| Errno::EINVAL)?;
    // SAFETY: the consumer lends that many mapped entries, and optionally an offset.
    let (runs, offset) = unsafe { (Runs::new(list, count), offset.as_mut()) };
    let page_size = mr.page_size();
    let mapped = mr.map_sg(runs, offset.unwrap_or(&mut 0), page_size)?;
    let pages = mr.page_list();
    mr.set_range(pages.iova, pages.length);
    Ok(mapped)
}

pub fn dereg_mr(mr: KBox<BoxedMr>, _: Udata<'_>) -> Result {
    drop(mr);
    Ok(())
}

pub fn alloc_mw(mut new: New<'_, c::ib_mw>, _: Udata<'_>) -> Result {
    let kind = new.ib().type_.try_into()?;
    let mw = new
        .driver()
        .alloc_mw(new.pd().ok_or(Errno::EINVAL)?, kind)?;
    new.ib().rkey = mw.key();
    new.install(mw)
}

pub fn dealloc_mw(mw: Dying<c::ib_mw>) -> Result {
    release(mw);
    Ok(())
}
