//! The control path: the command queue, and the mailbox that travels inside it.

mod capabilities;
mod commands;
mod delay;
mod ecc;
mod fault;
mod mailbox;
mod modify_qp;
mod ring;

pub(crate) use capabilities::{MAX_INLINE, MAX_MTU, MAX_SGES, MIN_WQES, SERVICE_LEVELS};
pub(crate) use commands::Firmware;
pub(crate) use delay::Delays;
pub use fault::{Command, Fault, FaultHook};
pub(crate) use ring::CommandRing;
