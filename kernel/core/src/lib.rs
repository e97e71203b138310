//! The hns RoCE driver's logic, independent of the platform it runs on.
//!
//! [`Device`] and the objects that it makes mirror Linux's `ib_device_ops`. What `ib_core` does is
//! left to the caller: handles, use counts, the table of attributes for each QP transition, the port.
//!
//! An item with a counterpart in the vendor's driver has that name as a `doc(alias)`, for grep and rustdoc.
//!
//! To destroy an object, drop it. That sleeps and cannot fail: what the device does not confirm that
//! it has let go of is held until the device is reset or removed.
//!
//! [`LockClass`](platform::LockClass) gives the order of the locks.
#![no_std]

#[cfg(test)]
extern crate std;

mod ah;
mod collections;
mod constants;
mod context;
mod cq;
mod dca;
mod device;
mod domain;
mod error;
mod events;
mod firmware;
mod inspect;
mod memory;
mod mr;
mod numbers;
pub mod platform;
mod qp;
mod srq;
#[cfg(test)]
mod testing;
pub mod verbs;

pub use ah::Ah;
pub use context::{Context, User};
pub use cq::{Cq, CqInit};
pub use dca::{DcaAttached, DcaIdle, DcaMem, DcaOffsets, DcaRun, DcaShrunk, Opener};
pub use device::{
    COUNTER_NAMES, Device, FailedProbe, Function, Parameter, RESET_SETTLING, Remains, ResetPage,
    Statistic,
};
pub use domain::{Pd, Xrcd};
pub use error::{Errno, Result};
pub use events::Vector;
pub use inspect::Detail;
pub use mr::{Mr, Mw};
pub use qp::{DirectWqe, Qp, QpInit, SendBatch};
pub use srq::{Srq, SrqInit};
