//! libhns: the libibverbs provider for HiSilicon RoCE devices.
//!
//! `entry` is what C calls, `libibverbs` is what we call, and [`abi`] has the structures that pass
//! both ways. The verbs objects between them are safe code: `unsafe` is allowed only in those three
//! modules, in `memory` and in `sync`.
//!
//! # Lock order
//!
//! CQ, send queue, receive queue, a DCA QP's command lock, the DCA pool. An SRQ's locks and the
//! doorbell records' are innermost. Whoever holds the pool only ever *tries* a queue's lock.

#[allow(unsafe_code)]
pub mod abi;
#[allow(unsafe_code)]
mod entry;
#[allow(unsafe_code)]
mod libibverbs;
#[allow(unsafe_code)]
mod memory;
#[allow(unsafe_code)]
mod sync;
#[cfg(any(test, feature = "fuzzing"))]
#[allow(unsafe_code)]
pub mod testing;

#[forbid(unsafe_code)]
mod address;
#[forbid(unsafe_code)]
mod context;
#[forbid(unsafe_code)]
mod cq;
#[forbid(unsafe_code)]
mod dca;
#[forbid(unsafe_code)]
mod domain;
#[forbid(unsafe_code)]
mod errno;
#[forbid(unsafe_code)]
mod log;
#[forbid(unsafe_code)]
mod qp;
#[forbid(unsafe_code)]
mod receive;
#[forbid(unsafe_code)]
mod region;
#[forbid(unsafe_code)]
mod srq;

pub use libibverbs::{BUFFER_SIZES, PROTOTYPES, release};
