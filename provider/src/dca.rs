//! Dynamic context attachment: QPs borrow their send rings from a pool, and give them back when idle.
//!
//! The kernel decides which pages a QP gets, and whether the device has finished with them. It takes
//! them back in two ways:
//!
//! - When we offer them. Until then the ring is the QP's own, so posting and polling do nothing for
//!   it. Our driver answers at once; openEuler's frees them a second after our last offer.
//! - Unasked, when the QP fails. It can only lend those pages again in answer to our ATTACH, so we
//!   note who holds each page, and stop the old holder before the new one writes.
//!
//! The pool knows a QP only as a [`Borrower`]. Its lock comes after a QP's locks, so with it held
//! another QP's locks are only tried.

mod ageing;
mod borrower;
mod chunks;
mod config;
mod driver;
mod lending;
mod loans;
mod pace;
mod pool;

pub use borrower::{Account, Answer, Borrower, Offer};
pub use config::Config;
pub use driver::Position;
pub use lending::Request;
pub use pace::Pace;
pub use pool::Pool;
