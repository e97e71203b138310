//! Dynamic context attachment: QPs borrow their rings from a pool, and give them back when idle.
//!
//! The kernel decides which pages a QP gets. It takes them back in two ways:
//!
//! - After our DETACH. Until we send one the ring is the QP's own, so posting and polling do
//!   nothing for DCA at all. We send it when another QP needs the room, or the QP has long been idle.
//! - Unasked, when the QP fails. It can only lend those pages again in answer to our ATTACH, so we
//!   note who holds each page, and stop the old holder before the new one writes.
//!
//! The pool knows a QP only as a [`Borrower`]. Its lock comes after a QP's locks, so with it held
//! another QP's queues are only tried.

mod borrower;
mod chunks;
mod config;
mod driver;
mod pool;

pub use borrower::{Account, Borrower};
pub use config::Config;
pub use driver::Position;
pub use pool::{Pool, Request};
