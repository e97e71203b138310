//! The data path. A message goes from requester to responder whole: it is checked, and then all its
//! bytes move or none do. Sequence numbers count the packets that it would have taken.

mod datagram;
mod delivery;
mod failure;
mod requester;
mod responder;
mod scheduler;
mod wqe;

pub(crate) use responder::ATOMIC_BYTES;
pub(crate) use scheduler::Scheduler;
pub(crate) use wqe::{SendWqe, Source};
