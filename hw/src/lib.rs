//! What crosses between software and an hns RoCE device: work requests, completions, doorbells,
//! contexts and commands.
//!
//! Each field has its bit range once, under the name and in the numbering of the vendor's headers.
//! The provider, the driver and the device model all use these definitions and would share a
//! mistake in them, so `tests/layouts` checks them against the C headers.
//!
//! ```
//! use hns_hw::doorbell::{Doorbell, DoorbellKind};
//!
//! let ring = Doorbell::ZERO
//!     .with(Doorbell::TAG, 8)
//!     .with(Doorbell::CMD, DoorbellKind::RQ.bits())
//!     .with(Doorbell::PI, 3);
//! assert_eq!(ring.0, [0x0000_0003_0100_0008]);
//! ```

#![no_std]
#![forbid(unsafe_code)]

#[macro_use]
mod code;
#[macro_use]
mod layout;

pub mod caps;
mod chip;
pub mod command;
pub mod context;
pub mod cqe;
pub mod doorbell;
pub mod event;
pub mod registers;
pub mod wqe;

pub use chip::{Chip, PCI_DEVICE_IDS, PCI_VENDOR_ID};
pub use layout::{Bits, Field, Layout};

/// Log2 of the device's own page size. Page size fields count up from it.
pub const PAGE_SHIFT: u32 = 12;
/// The device's own page size, whatever the system's.
pub const PAGE_SIZE: usize = 1 << PAGE_SHIFT;
