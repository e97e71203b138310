//! What holds on every chip, and no firmware reports.

use hns_hw::PAGE_SIZE;

/// The device caches QPs and CQs in banks, which the low bits of their numbers select.
pub(crate) const QP_BANKS: u32 = 8;
pub(crate) const CQ_BANKS: u32 = 4;
/// QP 1, the only reserved number that is ever used.
pub(crate) const GSI_QPN: u32 = 1;
/// The longest message, in bytes.
pub(crate) const MAX_MESSAGE: u32 = 1 << 31;
/// The code of the largest MTU.
pub(crate) const MTU_4096: u8 = 5;
/// A fast registration has one table page of addresses, and one hop.
pub(crate) const MAX_FAST_PAGES: u32 = (PAGE_SIZE / size_of::<u64>()) as u32;
