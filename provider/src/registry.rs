//! Lists the process's objects in its [registry](hns_kernel_abi::registry), for `hnsctl`.
//!
//! There is no lock, since a fork could leave one held. The slabs are never unmapped.

use std::io::{Cursor, Write};
use std::mem::forget;
use std::ops::Deref;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use hns_kernel_abi::registry::{
    FIRST_SLAB, Header, LISTING_BYTES, Listed, MARKER, Root, Totals, U32, U64, locate,
};

use crate::errno::{Errno, Result};
use crate::heap::Ref;
use crate::memory::Mapping;
use crate::os::uncancellable;

static ROOT: AtomicU64 = AtomicU64::new(0);

/// The memory whose address is in `place`, which is mapped on first use. It is zeros in a forked child.
fn map_once(place: &AtomicU64, bytes: usize) -> Result<*mut u8> {
    if place.load(Acquire) == 0 {
        let pages = Mapping::wiped_on_fork(bytes)?;
        let address = pages.start().as_ptr().expose_provenance() as u64;
        if place.compare_exchange(0, address, AcqRel, Acquire).is_ok() {
            forget(pages);
        }
    }
    Ok(with_exposed_provenance_mut(place.load(Acquire) as usize))
}

fn root() -> Result<&'static Root> {
    // SAFETY: the mapping is large enough and is never unmapped, and a `Root` is atomics, for which zeros are valid.
    map_once(&ROOT, size_of::<Root>()).map(|root| unsafe { &*root.cast() })
}

/// Adds to one of the process's totals.
pub fn count(total: impl FnOnce(&Totals) -> &U64) {
    // The root exists, since whatever is counted has a listing.
    if let Ok(root) = root() {
        total(&root.totals).add(1);
    }
}

/// Counts a refused post, in its queue's `own` counter and in the totals. The caller still holds the queue's lock,
/// since another thread may destroy the queue once that is released.
#[cold]
pub fn count_refusal(own: &U32) {
    own.add(1);
    count(|totals| &totals.refused_posts);
}

/// Maps the marker, unless the process has it. A process that cannot have one works all the same.
pub fn mark_process() {
    static IS_MARKED: AtomicBool = AtomicBool::new(false);
    if !IS_MARKED.swap(true, Relaxed) && map_marker().map(forget).is_err() {
        IS_MARKED.store(false, Relaxed);
    }
}

/// The file stays empty, since `RLIMIT_FSIZE` applies to it and kills a process that exceeds it.
fn map_marker() -> Result<Mapping> {
    let (mut name, address) = ([0; 64], std::ptr::from_ref(root()?).addr());
    write!(Cursor::new(&mut name[..63]), "{MARKER}{address:x}").or(Err(Errno::EINVAL))?;
    // SAFETY: the name's last byte is still zero, and the descriptor is new, so nothing else owns it.
    let file = unsafe {
        match libc::memfd_create(name.as_ptr().cast(), libc::MFD_CLOEXEC) {
            -1 => return Err(Errno::last()),
            fd => OwnedFd::from_raw_fd(fd),
        }
    };
    uncancellable(move || Mapping::inaccessible(file.as_raw_fd()))
}

/// The header of listing number `index`.
fn header(root: &Root, index: u32) -> Result<*mut Header> {
    let (slab, place) = locate(index);
    let address = &root.slabs.get(slab).ok_or(Errno::ENOMEM)?.0;
    let start = map_once(address, ((FIRST_SLAB as usize) << slab) * LISTING_BYTES)?;
    Ok(start.wrapping_add(place * LISTING_BYTES).cast())
}

/// Replaces the head of the free list, and returns the old head. A link is an index plus 1, and 0 ends the list.
///
/// A freed listing has its link in its `kind`. The upper half of `Root::freed` counts the changes, so that a
/// stalled thread cannot install a successor that has been taken meanwhile.
fn change_freed(root: &Root, mut change: impl FnMut(u32) -> Option<u32>) -> Option<u32> {
    let update = |old: u64| Some(((old >> 32) + 1) << 32 | u64::from(change(old as u32)?));
    let old = root.freed.0.fetch_update(AcqRel, Acquire, update).ok()?;
    Some(old as u32)
}

/// An object's listing.
pub struct Listing<T: Listed> {
    listed: Ref<T>,
    index: u32,
}

impl<T: Listed> Listing<T> {
    /// A listing of zeros, which readers ignore until it is [published](Self::publish).
    pub fn new() -> Result<Self> {
        let root = root()?;
        let next = |first: u32| {
            let freed = header(root, first.checked_sub(1)?).ok()?;
            // SAFETY: `header` gives a place in a slab that stays mapped, and a `Header` is atomics.
            Some(unsafe { (*freed).kind.get() })
        };
        let index = change_freed(root, next)
            .map_or_else(|| root.taken.0.fetch_add(1, Relaxed), |first| first - 1);
        let (header, body) = (header(root, index)?, size_of::<Header>());
        // SAFETY: the listing is now ours, and other threads read only its header. It has room for a `T`, which
        // is a header and more atomics, and it stays mapped.
        let listed = unsafe {
            (header.cast::<u8>().add(body)).write_bytes(0, LISTING_BYTES - body);
            Ref::new(&*header.cast::<T>())
        };
        listed.header().kind.set(T::KIND);
        Ok(Self { listed, index })
    }

    pub fn publish(&self) {
        // It is not in the root, so that a forked child's numbers differ from those that it has inherited.
        static SERIALS: AtomicU32 = AtomicU32::new(1);
        let serial = SERIALS.fetch_add(1, Relaxed).max(1);
        self.header().serial.0.store(serial, Release);
    }

    /// Hides the listing. That comes before any memory is freed whose address it has.
    pub fn withdraw(&self) {
        self.header().serial.set(0);
    }

    pub fn serial(&self) -> u32 {
        self.header().serial.get()
    }

    /// The result stays valid memory for ever, but is this object's only until the listing is dropped.
    pub fn share(&self) -> Ref<T> {
        self.listed
    }
}

impl<T: Listed> Deref for Listing<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.listed
    }
}

impl<T: Listed> Drop for Listing<T> {
    fn drop(&mut self) {
        let kind = &self.header().kind;
        // In a forked child an inherited listing has no kind, and its slab is not in the root.
        if let (Ok(root), 1..) = (root(), kind.get()) {
            self.withdraw();
            change_freed(root, |first| {
                kind.set(first);
                Some(self.index + 1)
            });
        }
    }
}

/// An address, as a listing holds it.
pub fn address_of<T>(counter: &T) -> u64 {
    std::ptr::from_ref(counter).addr() as u64
}

#[cfg(all(test, not(feature = "loom")))]
mod tests {
    use std::thread;

    use hns_kernel_abi::registry::Cq;

    use super::*;

    #[test]
    fn no_two_threads_get_one_listing_and_each_starts_as_zeros() {
        let churn = |own: u32| {
            for _ in 0..2000 {
                let listings = [(); 20].map(|()| Listing::<Cq>::new().unwrap());
                assert!(
                    listings
                        .iter()
                        .all(|it| it.number.get() == 0 && it.serial() == 0)
                );
                listings.iter().for_each(|it| it.number.set(own));
                listings.iter().for_each(Listing::publish);
                assert!(listings.iter().all(|it| it.number.get() == own));
            }
        };
        thread::scope(|all| [1, 2, 3].map(|own| all.spawn(move || churn(own))).len());
        assert!(root().unwrap().taken.get() < 2000 * 20);
    }
}
