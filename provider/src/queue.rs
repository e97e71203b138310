//! The parts that work queues are made of. They know no verbs object.
//!
//! A work queue has two ends. The [`Producer`] is its poster's, under the queue's lock. The
//! [`Outstanding`] requests are its poller's, under the CQ's lock. Everybody else has only the
//! queue's [`Inbox`].

mod inbox;
mod landing;
mod outstanding;
mod producer;
pub mod receive;
mod ring;
mod shared;

pub use inbox::Inbox;
pub use landing::Landing;
pub use outstanding::Outstanding;
pub use producer::{Cursor, FreeRun, MAX_DEPTH, Producer, Run};
pub use ring::{Entries, Ring, SEGMENT_SHIFT, Segment, WQE_SHIFT, Wqe, in_register, keep_rolled};
pub use shared::{SrqRing, SrqSetup};
