//! Commands that fail on request.

use hns_hw::command::{MailboxOp, Opcode};

/// A command that is about to run. Polls of the mailbox's status are not offered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Command {
    /// The queue command.
    pub opcode: Opcode,
    /// The mailbox command that it carries.
    pub mailbox: Option<MailboxOp>,
}

/// How a command fails.
///
/// Without an answer, a posted mailbox command leaves the mailbox busy, and any other leaves the
/// queue's consumer index where it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// It has no effect, and answers with an error.
    Refused,
    /// It has no effect, and no answer.
    Lost,
    /// It takes effect, but has no answer.
    Unanswered,
}

/// Decides whether a command fails.
pub type FaultHook = Box<dyn FnMut(Command) -> Option<Fault> + Send>;
