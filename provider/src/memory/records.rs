//! Doorbell records: queue indices that the device and the kernel read from memory.
//!
//! Each queue object has a cache line to itself, so that threads do not fight over their records.

use std::ptr::NonNull;

use super::{Buffer, Ref, try_push};
use crate::errno::Result;
use crate::libibverbs::Library;
use crate::sync::Mutex;

/// Records are mapped this many at a time, and take memory a page at a time.
const LINES_PER_SLAB: usize = 1024;

#[repr(C, align(64))]
struct Line {
    indices: [u32; 2],
    next_free: Option<NonNull<Line>>,
}

/// A context's records. Their memory stays until the context is closed.
#[derive(Default)]
pub struct Records(Mutex<Slabs>);

#[derive(Default)]
struct Slabs {
    all: Vec<Buffer>,
    /// The lines ever handed out. Those of the last slab beyond it are untouched.
    issued: usize,
    free: Option<NonNull<Line>>,
}

impl Records {
    pub fn take(&self, library: &'static Library) -> Result<Record> {
        let mut slabs = self.0.lock();
        let line = match slabs.free {
            Some(line) => {
                // SAFETY: a free line is in a live slab, and belongs to the list.
                slabs.free = unsafe { line.as_ref().next_free };
                line
            }
            None => {
                let (slab, index) = (slabs.issued / LINES_PER_SLAB, slabs.issued % LINES_PER_SLAB);
                if slab == slabs.all.len() {
                    try_push(
                        &mut slabs.all,
                        Buffer::mapped(library, LINES_PER_SLAB * size_of::<Line>(), 0)?,
                    )?;
                }
                slabs.issued += 1;
                // SAFETY: the index is within the slab.
                unsafe { slabs.all[slab].start.cast::<Line>().add(index) }
            }
        };
        // SAFETY: the line is ours alone, and the device does not know it yet.
        unsafe {
            line.write(Line {
                indices: [0; 2],
                next_free: None,
            })
        };
        Ok(Record {
            line,
            home: Ref::new(self),
        })
    }
}

/// Two 32-bit indices. A QP uses both; a CQ or an SRQ only the first.
pub struct Record {
    line: NonNull<Line>,
    home: Ref<Records>,
}

impl Record {
    #[inline(always)]
    fn index<const WHICH: usize>(&self) -> *mut u32 {
        // SAFETY: the line is live, and the constant index is checked.
        unsafe { &raw mut (*self.line.as_ptr()).indices[WHICH] }
    }

    /// The address, for telling the kernel.
    pub fn address<const WHICH: usize>(&self) -> u64 {
        self.index::<WHICH>() as u64
    }

    #[inline(always)]
    pub fn set<const WHICH: usize>(&self, value: u32) {
        // SAFETY: the word is live and aligned, and only the holder of the queue's lock writes it.
        unsafe { self.index::<WHICH>().write_volatile(value) }
    }

    /// Stores a producer index, which wraps at 16 bits. The word's upper half stays zero.
    #[inline(always)]
    pub fn set_head<const WHICH: usize>(&self, head: u64) {
        // SAFETY: as in `set`.
        unsafe {
            self.index::<WHICH>()
                .cast::<u16>()
                .write_volatile(head as u16)
        }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let mut slabs = self.home.0.lock();
        // SAFETY: the line is live, and its queue is gone.
        unsafe { (*self.line.as_ptr()).next_free = slabs.free };
        slabs.free = Some(self.line);
    }
}
