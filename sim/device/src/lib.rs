//! A register-level model of the RoCE engine of HIP08 and HIP09.
//!
//! The model learns only what the card could: register writes, and what it reads through a
//! [`Bus`]. It does no I/O and reads no clock. It is strict: what would be undefined on the card,
//! such as a DMA to an unmapped address, becomes a [`Complaint`].

#![forbid(unsafe_code)]

mod bus;
mod complaint;
mod config;
mod device;
mod nic;
pub mod pci;
pub mod trace;

pub use bus::{Bus, BusError, Span, Vector};
pub use complaint::{Complaint, ComplaintKind};
pub use config::{Chip, Config, Features, Hops};
pub use device::{Bar, Device};
