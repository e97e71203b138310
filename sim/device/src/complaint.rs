//! What the model says when a driver does something that the card gives no meaning to.

use std::fmt;

use crate::Rule;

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
    /// Software has broken a rule that the vendor has stated.
    Rule(Rule),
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

/// Why the device gave up on a piece of work.
#[derive(Debug)]
pub(crate) enum Abort {
    Complaint(Complaint),
    /// The work's owner is gone: its process has died, or its queue has been taken away.
    Gone,
}

pub(crate) type Outcome<T = ()> = Result<T, Abort>;

impl Abort {
    /// Says what the device was doing.
    pub fn during(self, work: impl fmt::Display) -> Self {
        match self {
            Self::Complaint(Complaint { kind, message }) => Self::Complaint(Complaint {
                kind,
                message: format!("{work}: {message}"),
            }),
            Self::Gone => Self::Gone,
        }
    }
}

/// Makes an [`Abort`] from a [`ComplaintKind`] and a message.
macro_rules! complaint {
    ($kind:ident, $($message:tt)*) => {
        $crate::complaint::Abort::Complaint($crate::Complaint {
            kind: $crate::ComplaintKind::$kind,
            message: format!($($message)*),
        })
    };
}

/// Returns a complaint unless a condition holds.
macro_rules! require {
    ($condition:expr, $($complaint:tt)*) => {
        if !$condition {
            return Err(complaint!($($complaint)*));
        }
    };
}
