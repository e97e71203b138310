//! The contexts that describe each object to the device.
//!
//! Address fields take and give byte addresses. `*_PG_SZ` fields hold log2 of a page size, less
//! [`PAGE_SHIFT`](crate::PAGE_SHIFT): `BA` for table pages and `BUF` for the buffer's own.
//! `*_HOP_NUM` is the number of table levels above a buffer, which is contiguous at 0.

mod cq;
mod eq;
mod mpt;
mod qp;
mod srq;

pub use cq::{CqArmState, Cqc};
pub use eq::{EqArmState, Eqc};
pub use mpt::{Mpt, MptState};
pub use qp::{QpState, Qpc, Transport};
pub use srq::Srqc;

/// The state of a CQ, SRQ or EQ context that is in use.
pub const STATE_VALID: u64 = 1;
