//! The arguments and results of verbs. Flags and enumerations carry the numbers of Linux's `ib_verbs.h`.

mod attributes;
mod work;

pub use attributes::*;
pub use work::*;

/// Defines a set of flags that keeps unknown bits, so that they can be refused.
macro_rules! flags {
    ($(#[$doc:meta])* $name:ident { $($(#[$flag_doc:meta])* $flag:ident = $bit:expr,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct $name(pub u32);

        impl $name {
            $($(#[$flag_doc])* pub const $flag: Self = Self(1 << $bit);)*

            /// Whether any flag of `other` is set.
            pub const fn has(self, other: Self) -> bool {
                self.0 & other.0 != 0
            }
        }

        impl core::ops::BitOr for $name {
            type Output = Self;

            fn bitor(self, other: Self) -> Self {
                Self(self.0 | other.0)
            }
        }
    };
}
use flags;

/// The owner's name for a CQ, QP or SRQ, which comes back in events and completions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cookie(pub usize);

/// What can happen to a CQ, QP or SRQ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// An armed CQ has a new entry.
    Completion,
    /// Something for the asynchronous event queue.
    Async(AsyncEvent),
}

/// `enum ib_event_type`, as far as the device raises it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AsyncEvent {
    /// A CQ overflowed, or could not be written.
    CqError = 0,
    /// A QP failed in a way that no completion can report.
    QpFatal = 1,
    /// A QP received an invalid request.
    QpRequestError = 2,
    /// A QP received a request that its keys forbid.
    QpAccessError = 3,
    /// A QP in RTR received its first packet.
    CommunicationEstablished = 4,
    /// An SRQ failed.
    SrqError = 14,
    /// An SRQ fell below its limit.
    SrqLimitReached = 15,
    /// A QP in the error state will take no more from its SRQ.
    LastWqeReached = 16,
}
