//! A context's MRs by key.
//!
//! A payload that arrives inline is copied by the CPU, not the device. This gives the copy the
//! device's checks, and the translation of an MR whose iova is not its address.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::errno::Result;
use crate::heap::{Ref, try_slice};
use crate::memory::{SHORT_BYTES, copy_short};

/// A key's low byte changes from use to use. The other three are its index.
pub const KEY_VARIANT: u32 = 0xff;
const FAN_OUT: usize = 1 << u8::BITS;
const WRITABLE: u64 = 1 << 63;

/// What the device would check before it writes through a local key.
#[derive(Clone, Copy)]
pub struct Span {
    pub lkey: u32,
    pub pd: u32,
    pub writable: bool,
    pub iova: u64,
    pub length: u64,
    pub address: u64,
}

/// What a queue needs of an MR to write to it: the queue's PD and write access, in the form of a tag.
#[derive(Clone, Copy)]
pub struct WriteTag(u64);

impl WriteTag {
    pub fn of(pd: u32) -> Self {
        Self(tag(0, pd, true))
    }
}

/// The slot for the MR whose key has one index. It is reused, and stays as long as the context does.
#[derive(Default)]
pub struct Region {
    /// The key, the PD and [`WRITABLE`]; 0 if there is no MR.
    tag: AtomicU64,
    iova: AtomicU64,
    length: AtomicU64,
    address: AtomicU64,
}

impl Region {
    /// A slot with no MR, which allows no write.
    pub fn none() -> Ref<Self> {
        static NONE: Region = Region {
            tag: AtomicU64::new(0),
            iova: AtomicU64::new(0),
            length: AtomicU64::new(0),
            address: AtomicU64::new(0),
        };
        // SAFETY: a static never moves and is never freed.
        unsafe { Ref::new(&NONE) }
    }

    /// Whether the slot's MR has `lkey`, is writable, and is in the PD of `write_tag`.
    #[inline(always)]
    pub fn allows(&self, lkey: u32, write_tag: WriteTag) -> bool {
        // The MR was registered before the receive was posted, so the completion's barrier orders these loads.
        self.tag.load(Relaxed) == write_tag.0 | u64::from(lkey)
    }

    /// Where `bytes` go, if they fit the MR from the iova `start` on.
    ///
    /// # Safety
    ///
    /// [`Self::allows`] has just returned true. Otherwise the slot may describe memory that has been freed.
    #[inline(always)]
    pub unsafe fn target<'a>(&self, start: u64, bytes: &'a [u8]) -> Option<Target<'a>> {
        // A start before the MR wraps to an offset beyond it.
        let offset = start.wrapping_sub(self.iova.load(Relaxed));
        (bytes.len() as u64 <= self.length.load(Relaxed).checked_sub(offset)?).then(|| Target {
            address: self.address.load(Relaxed) + offset,
            bytes,
        })
    }
}

/// A node of a radix tree, indexed by one byte. It is never freed before the tree, so readers need no lock.
struct Level<T>(OnceLock<Box<[T; FAN_OUT]>>);

impl<T> Default for Level<T> {
    fn default() -> Self {
        Self(OnceLock::new())
    }
}

impl<T: Default> Level<T> {
    #[inline(always)]
    fn get(&self, index: u8) -> Option<&T> {
        Some(&self.0.get()?[usize::from(index)])
    }

    fn get_or_allocate(&self, index: u8) -> Result<&T> {
        if let Some(found) = self.get(index) {
            return Ok(found);
        }
        let level = try_slice(FAN_OUT, T::default)?.try_into().ok();
        Ok(&self.0.get_or_init(|| level.expect("the length asked for"))[usize::from(index)])
    }
}

#[derive(Default)]
pub struct Keys(Level<Level<Level<Region>>>);

fn tag(lkey: u32, pd: u32, writable: bool) -> u64 {
    u64::from(lkey) | u64::from(pd) << u32::BITS | if writable { WRITABLE } else { 0 }
}

impl Keys {
    #[inline(always)]
    fn entry(&self, lkey: u32) -> Option<&Region> {
        let [top, middle, low, _] = lkey.to_be_bytes();
        self.0.get(top)?.get(middle)?.get(low)
    }

    /// Adds an MR. This cannot fail for a key whose index has been inserted before.
    ///
    /// # Safety
    ///
    /// Until the span is removed, the application lets its receives write to that memory.
    pub unsafe fn insert(&self, span: Span) -> Result<()> {
        let [top, middle, low, _] = span.lkey.to_be_bytes();
        let entry = self
            .0
            .get_or_allocate(top)?
            .get_or_allocate(middle)?
            .get_or_allocate(low)?;
        entry.iova.store(span.iova, Relaxed);
        entry.length.store(span.length, Relaxed);
        entry.address.store(span.address, Relaxed);
        entry
            .tag
            .store(tag(span.lkey, span.pd, span.writable), Relaxed);
        Ok(())
    }

    /// Call this before deregistering, since the kernel may give the key's index to another thread at once.
    pub fn remove(&self, lkey: u32) -> Option<Span> {
        let entry = self.entry(lkey)?;
        let tag = entry.tag.swap(0, Relaxed);
        (tag != 0).then(|| Span {
            lkey,
            pd: ((tag & !WRITABLE) >> u32::BITS) as u32,
            writable: tag & WRITABLE != 0,
            iova: entry.iova.load(Relaxed),
            length: entry.length.load(Relaxed),
            address: entry.address.load(Relaxed),
        })
    }

    /// The MR of `lkey`, if it is writable and in the PD of `write_tag`.
    #[inline(always)]
    pub fn region(&self, lkey: u32, write_tag: WriteTag) -> Option<&Region> {
        self.entry(lkey)
            .filter(|region| region.allows(lkey, write_tag))
    }

    /// Where `bytes` go, if they fit the writable MR of `lkey` from the iova `start` on.
    #[inline(always)]
    pub fn target<'a>(
        &self,
        lkey: u32,
        tag: WriteTag,
        start: u64,
        bytes: &'a [u8],
    ) -> Option<Target<'a>> {
        // SAFETY: `region` returns only a slot that allows the key.
        unsafe { self.region(lkey, tag)?.target(start, bytes) }
    }
}

/// Bytes, and the place in an MR that they are allowed to go to.
pub struct Target<'a> {
    address: u64,
    bytes: &'a [u8],
}

impl Target<'_> {
    #[inline(always)]
    pub fn copy(self) {
        let Self { address, bytes } = self;
        // SAFETY: `target` has checked that the range is within an MR, which `insert`'s caller lets receives
        // write to. Verbs lets no MR be deregistered while a receive names it.
        unsafe { (address as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    /// Copies at most [`SHORT_BYTES`], without a call to `memcpy`.
    #[inline(always)]
    pub fn copy_short(self) {
        assert!(self.bytes.len() <= SHORT_BYTES);
        // SAFETY: the length is asserted above, and `target` has checked that the range is within a live MR.
        unsafe { copy_short::<0>(self.address as *mut u8, self.bytes) }
    }
}
