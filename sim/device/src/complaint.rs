//! What the model says when a driver does something that the card gives no meaning to.

use std::fmt;

/// The classes of driver mistakes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ComplaintKind {
    /// A DMA reached an address that is not mapped.
    Dma,
    /// A register does not exist, or was accessed with the wrong width.
    Register,
    /// A command or mailbox request is malformed or out of order.
    Command,
    /// A context, or a table that leads to one or to a buffer, is missing or inconsistent.
    Table,
    /// A doorbell names no live queue, or more entries than the queue has.
    Doorbell,
    /// A work request is malformed.
    Wqe,
    /// The device was sent to a ring page that the QP does not own.
    RingOwnership,
}

/// A driver's mistake. Errors that the verbs define, such as a bad key, are completions instead.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Complaint {
    /// The class of the mistake.
    pub kind: ComplaintKind,
    /// What happened, in one line.
    pub message: String,
}

impl fmt::Display for Complaint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Complaint {}
