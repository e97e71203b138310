//! Pages that the provider shares with the kernel and the device: where they come from, and the
//! barriers that go with them. `queue` and `cq` deal with their contents.

mod arena;
mod buffer;
mod direct_wqe;
mod mapping;
pub mod mmio;
mod records;
mod short_copy;
mod slab;

pub use arena::{Arena, ArenaVec};
pub use buffer::{Allocator, Buffer, Pages, Purpose, RingPages};
pub use direct_wqe::DirectWqePage;
pub use mapping::Mapping;
pub use records::{Head, Indices, Record, Records};
pub use short_copy::{SHORT_BYTES, copy_short};

#[cfg(not(feature = "loom"))]
#[test]
fn the_allocators_refuse_an_alignment_that_a_mapping_may_lack() {
    use allocator_api2::alloc::{Allocator, Layout};
    let (arena, layout) = (
        Arena::for_pool(),
        Layout::from_size_align(1, 1 << 20).unwrap(),
    );
    // SAFETY: the arena outlives this `Ref`.
    let arena = unsafe { crate::heap::Ref::new(&arena) };
    assert!(arena.allocate(layout).is_err() && mapping::Mmap.allocate(layout).is_err());
}
