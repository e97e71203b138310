//! The pool's memory, and which QP holds each page of it.

use hns_hw::PAGE_SIZE;

use super::Borrower;
use super::driver::{Driver, Extent};
use crate::errno::Result;
use crate::heap::{Ref, try_slice};
use crate::memory::{Arena, Buffer, Pages};

struct Chunk {
    buffer: Buffer,
    handle: u32,
    holders: Box<[Option<Ref<dyn Borrower>>]>,
    held: usize,
    /// Its place among the unused chunks, while it is one.
    place: usize,
}

/// The chunks by key, which is their index. Both lists of keys have room for all, so that nothing
/// but growth needs memory.
#[derive(Default)]
pub struct Chunks {
    all: Vec<Option<Chunk>>,
    /// Keys to use again.
    vacant: Vec<usize>,
    /// The keys of the chunks that no QP holds a page of.
    unused: Vec<usize>,
    pub size: u64,
    pub peak: u64,
    pub held_bytes: u64,
}

impl Chunks {
    pub fn free_bytes(&self) -> u64 {
        self.size - self.held_bytes
    }

    pub fn unused(&self) -> &[usize] {
        &self.unused
    }

    /// One more than the largest key.
    pub fn keys(&self) -> usize {
        self.all.len()
    }

    fn get(&self, key: usize) -> Option<&Chunk> {
        self.all.get(key)?.as_ref()
    }

    /// A chunk's bytes, and those of them that QPs hold.
    pub fn use_of(&self, key: usize) -> (u64, u64) {
        let bytes = |pages| (pages * PAGE_SIZE) as u64;
        self.get(key).map_or((0, 0), |chunk| {
            (bytes(chunk.holders.len()), bytes(chunk.held))
        })
    }

    /// `bytes` is a whole number of the system's pages.
    pub fn add(&mut self, driver: &Driver, arena: Ref<Arena>, bytes: u64) -> Result<()> {
        let buffer = Buffer::new(arena, bytes as usize)?;
        let holders = try_slice(buffer.pages().count(), || None)?;
        if self.vacant.is_empty() {
            self.all.try_reserve(1)?;
            self.vacant.try_reserve(self.all.len() + 1)?;
            self.unused
                .try_reserve(self.all.len() + 1 - self.unused.len())?;
            self.vacant.push(self.all.len());
            self.all.push(None);
        }
        let key = self.vacant[self.vacant.len() - 1];
        let handle = driver.register(buffer.address(), bytes, key)?;
        self.vacant.pop();
        self.all[key] = Some(Chunk {
            buffer,
            handle,
            holders,
            held: 0,
            place: self.unused.len(),
        });
        self.unused.push(key);
        self.size += bytes;
        self.peak = self.peak.max(self.size);
        Ok(())
    }

    /// Gives a chunk back to the system, if no QP holds any of it. Returns whether it has.
    pub fn remove(&mut self, driver: &Driver, key: usize) -> bool {
        let gone = |chunk: &mut Chunk| chunk.held == 0 && driver.deregister(chunk.handle).is_ok();
        let Some(chunk) = self.all[key].take_if(gone) else {
            return false;
        };
        self.strike_off(chunk.place);
        self.size -= chunk.buffer.pages().length() as u64;
        self.vacant.push(key);
        true
    }

    fn strike_off(&mut self, place: usize) {
        self.unused.swap_remove(place);
        if let Some(Some(moved)) = self.unused.get(place).map(|&key| &mut self.all[key]) {
            moved.place = place;
        }
    }

    /// Deregisters the unused chunks. The rest go with the context's file, after the QPs that the
    /// program has left: openEuler's driver would unpin them under the device.
    pub fn close(&mut self, driver: &Driver) {
        for chunk in self.all.iter().flatten().filter(|chunk| chunk.held == 0) {
            let _ = driver.deregister(chunk.handle);
        }
    }

    /// The memory of `extent`, if it is the pool's.
    pub fn pages(&self, extent: Extent) -> Option<Pages> {
        let pages = self.get(extent.key)?.buffer.pages();
        pages.part(extent.first, extent.pages)
    }

    /// A QP that we believe to hold a page of `extent`.
    pub fn holder(&self, extent: Extent) -> Option<Ref<dyn Borrower>> {
        let holders = self.get(extent.key)?.holders.iter();
        holders
            .skip(extent.first)
            .take(extent.pages)
            .find_map(|holder| *holder)
    }

    /// Notes that `holder`, or nobody, now has `extent`, which [`Self::pages`] has accepted.
    pub fn assign(&mut self, extent: Extent, holder: Option<Ref<dyn Borrower>>) {
        let Some(chunk) = &mut self.all[extent.key] else {
            return;
        };
        chunk.holders[extent.first..extent.first + extent.pages].fill(holder);
        let bytes = (extent.pages * PAGE_SIZE) as u64;
        if holder.is_some() {
            chunk.held += extent.pages;
            self.held_bytes += bytes;
            if chunk.held == extent.pages {
                let place = chunk.place;
                self.strike_off(place);
            }
        } else {
            chunk.held -= extent.pages;
            self.held_bytes -= bytes;
            if chunk.held == 0 {
                chunk.place = self.unused.len();
                self.unused.push(extent.key);
            }
        }
    }
}
