//! Memory that the compiler cannot reason about: objects that C holds, and what the device shares.
//!
//! No reference is ever made into memory that the device writes. The types here keep every access
//! within its ring, whatever a completion says. That two threads do not use one queue at once is
//! up to the queue's lock.

mod completions;
mod heap;
mod mapping;
pub mod mmio;
mod records;
mod ring;
mod table;
mod work_queue;

pub use completions::{CompletionRing, Entry};
pub use heap::{Counted, Handle, Ref, Use, Users, try_box, try_push};
pub use mapping::{Allocator, Buffer, Mapping, Purpose, system_page_size};
pub use records::{Record, Records};
pub use ring::{Ring, Run, Shadow, Slot, copy_to_application};
pub use table::{Directory, NumberLocks, Sparse};
pub use work_queue::{MAX_DEPTH, Place, RequestIds, Window, WorkQueue};
