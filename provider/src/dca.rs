//! Dynamic context attachment: QPs take their send rings from a pool, and give them back when quiet.
//!
//! The pool owns every ring. Its one lock covers each [`ring::Ring`] and the chunks, and it attaches,
//! releases and removes under that lock. So the kernel never has a page in use that the pool counts as
//! free. A QP has only a view of its ring, which the pool revokes before the pages go to another QP.
//!
//! The pool's lock comes after a QP's locks. Its holder never waits for a QP and never takes a queue's
//! lock. It also blocks signals and calls no `malloc`, so that a signal handler can post.
//! A forked child does not take the lock: the pool is its parent's.

mod attach;
mod chunks;
mod config;
mod driver;
mod policy;
mod pool;
mod reclaim;
mod ring;
mod size;
mod statistics;
mod stop;
mod timer;
mod waiters;

pub use attach::Attach;
pub use config::Config;
pub use driver::{File, Position};
pub use pool::Pool;
pub use ring::{IdleQp, PoolLink, PooledQp};
pub use timer::ReclaimTimer;
