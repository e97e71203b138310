//! Tells DCA's commands apart by what they do, which is the same on either driver.

use hns_kernel_abi::dca::{
    EXTENSION, OBJECT, add_chunk, attach, attach_from, dereg, detach, query, reg, release,
    remove_chunks, shrink,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DcaCommand {
    /// Adds memory to the pool.
    Grow,
    /// Takes memory out of it.
    Shrink,
    /// Gets a QP a ring.
    Attach,
    /// Asks which pages a ring has.
    Query,
    /// Asks the driver to take a ring back, if the device has finished with it.
    Reclaim,
}

impl DcaCommand {
    pub const KINDS: usize = Self::Reclaim as usize + 1;

    pub(super) fn of(method: (u16, u16)) -> Option<Self> {
        Some(match method {
            (OBJECT, reg::METHOD) | (EXTENSION, add_chunk::METHOD) => Self::Grow,
            (OBJECT, dereg::METHOD | shrink::METHOD) | (EXTENSION, remove_chunks::METHOD) => {
                Self::Shrink
            }
            (OBJECT, attach::METHOD) | (EXTENSION, attach_from::METHOD) => Self::Attach,
            (OBJECT, query::METHOD) => Self::Query,
            (OBJECT, detach::METHOD) | (EXTENSION, release::METHOD) => Self::Reclaim,
            _ => return None,
        })
    }
}

pub(super) fn is_only_ours((object, _): (u16, u16)) -> bool {
    object == EXTENSION
}
