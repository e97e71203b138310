//! Doorbell records: queue indices that the device and the kernel read from memory.
//!
//! Each queue has a cache line to itself, so that threads do not contend for their records.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};

use super::Mapping;
use crate::errno::Result;
use crate::heap::Ref;
use crate::os::Process;
use crate::sync::{CacheAligned, Mutex};

/// Records are mapped this many at a time, and take memory a page at a time.
const LINES_PER_SLAB: usize = 1024;

/// A producer index, which wraps at 16 bits. The upper half of its word stays zero.
#[repr(C, align(4))]
pub struct Head(AtomicU16);

impl Head {
    #[inline(always)]
    pub fn set(&self, head: u16) {
        self.0.store(head, Relaxed);
    }

    #[inline(always)]
    pub fn get(&self) -> u16 {
        self.0.load(Relaxed)
    }
}

/// A work queue uses `head`, and a CQ `consumed`. The device and the kernel read nothing else of the
/// line, so the rest can hold what the queue needs whenever it stores its index.
#[repr(C)]
pub struct Indices<T> {
    pub head: Head,
    consumed: AtomicU32,
    pub extra: T,
}

type ExtraSpace = [AtomicU64; 4];
type Line = CacheAligned<Indices<ExtraSpace>>;

/// A context's records. Their memory stays until the context is closed.
#[derive(Default)]
pub struct Records(Mutex<Slabs>);

#[derive(Default)]
struct Slabs {
    all: Vec<Mapping>,
    /// The process whose lines `free` lists. A forked child starts on new slabs, since the kernel knows
    /// a page of records by its address, and would give the device the parent's.
    owner: Option<Process>,
    /// How many of the slabs are an ancestor's.
    inherited: usize,
    /// It has room for every line, so that freeing one needs no memory.
    free: Vec<Ref<Line>>,
}

impl Slabs {
    fn grow(&mut self) -> Result<()> {
        self.all.try_reserve(1)?;
        self.free
            .try_reserve((self.all.len() + 1) * LINES_PER_SLAB)?;
        let slab = Mapping::wiped_on_fork(LINES_PER_SLAB * size_of::<Line>())?;
        // SAFETY: the slab is page-aligned and has this many lines, for which zeros are valid. It is unmapped
        // only with `Records`, which outlives every `Record`.
        let lines = unsafe { Ref::new(slab.start().cast::<[Line; LINES_PER_SLAB]>().as_ref()) };
        let line = |index| lines.map(|lines| &lines[index]);
        self.free.extend((0..LINES_PER_SLAB).rev().map(line));
        self.all.push(slab);
        Ok(())
    }
}

/// One queue's index, which starts at zero.
#[doc(alias = "hns_roce_db_page")]
pub struct Record {
    line: Ref<Line>,
    home: Ref<Records>,
}

impl Record {
    pub fn new(home: Ref<Records>) -> Result<Self> {
        let (mut slabs, process) = (home.0.lock(), Process::current());
        if slabs.owner.replace(process) != Some(process) {
            slabs.free.clear();
            slabs.inherited = slabs.all.len();
        }
        loop {
            match slabs.free.pop() {
                Some(line) => return Ok(Self { line, home }),
                None => slabs.grow()?,
            }
        }
    }

    /// The address, for telling the kernel.
    pub fn head_address(&self) -> u64 {
        self.head().0.as_ptr() as u64
    }

    /// The result stays this queue's until the record is dropped.
    #[inline(always)]
    pub fn head(&self) -> Ref<Head> {
        self.line.map(|line| &line.0.head)
    }

    /// Puts `extra` into the record's cache line. The result stays this queue's until the record is dropped.
    ///
    /// # Safety
    ///
    /// No result of an earlier call is used again.
    pub unsafe fn with_extra<T>(&self, extra: T) -> Ref<Indices<T>> {
        const {
            assert!(
                size_of::<T>() <= size_of::<ExtraSpace>()
                    && align_of::<T>() <= align_of::<ExtraSpace>()
                    && !std::mem::needs_drop::<T>()
            )
        };
        let indices = self.line.to_c::<Indices<T>>();
        // SAFETY: the value fits `ExtraSpace`, whose atomics allow a write through a shared reference. Our
        // caller uses no earlier result, so nobody reads there. The line stays mapped as long as `Records`.
        unsafe {
            (&raw mut (*indices).extra).write(extra);
            Ref::new(&*indices)
        }
    }

    /// The address, for telling the kernel.
    pub fn consumed_address(&self) -> u64 {
        self.line.0.consumed.as_ptr() as u64
    }

    #[inline(always)]
    pub fn set_consumed(&self, index: u32) {
        self.line.0.consumed.store(index, Relaxed);
    }

    pub fn clear(&self) {
        self.head().set(0);
        self.set_consumed(0);
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        self.clear();
        let mut slabs = self.home.0.lock();
        let has_line = |slab: &Mapping| slab.offset_of(self.line.to_c()).is_some();
        if !slabs.all[..slabs.inherited].iter().any(has_line) {
            slabs.free.push(self.line);
        }
    }
}
