//! The pool's memory, and which QP holds each page of it.

use hns_hw::PAGE_SIZE;

use super::Borrower;
use super::driver::{Driver, Extent};
use crate::errno::Result;
use crate::heap::{Ref, try_slice};
use crate::memory::{Arena, Buffer, Pages};

struct Chunk {
    buffer: Buffer,
    /// `None` once the kernel has let go of it. It stays mapped while a QP may still write to it.
    handle: Option<u32>,
    holders: Box<[Option<Ref<dyn Borrower>>]>,
    held: usize,
}

/// The chunks by key, which is their index.
#[derive(Default)]
pub struct Chunks {
    all: Vec<Option<Chunk>>,
    /// Keys to use again. It has room for all, so that freeing a chunk needs no memory.
    vacant: Vec<usize>,
    /// A chunk that the kernel knows, as a hint.
    recent: usize,
    pub size: u64,
    pub held_bytes: u64,
    /// How many chunks no QP holds a page of.
    pub unused: usize,
    pub largest: u64,
}

impl Chunks {
    pub fn free_bytes(&self) -> u64 {
        self.size - self.held_bytes
    }

    pub fn add(&mut self, driver: &Driver, arena: Ref<Arena>, bytes: u64) -> Result<()> {
        let buffer = Buffer::new(arena, bytes as usize)?;
        let bytes = buffer.pages().length() as u64;
        let holders = try_slice(buffer.pages().count(), || None)?;
        if self.vacant.is_empty() {
            self.all.try_reserve(1)?;
            self.vacant.try_reserve(self.all.len() + 1)?;
            self.vacant.push(self.all.len());
            self.all.push(None);
        }
        let key = self.vacant[self.vacant.len() - 1];
        let handle = Some(driver.register(buffer.address(), bytes, key)?);
        self.vacant.pop();
        self.all[key] = Some(Chunk {
            buffer,
            handle,
            holders,
            held: 0,
        });
        (self.size, self.unused, self.largest, self.recent) = (
            self.size + bytes,
            self.unused + 1,
            self.largest.max(bytes),
            key,
        );
        Ok(())
    }

    /// Gives one chunk back to the system, if the kernel can spare one beyond `keep` free bytes.
    pub fn shrink(&mut self, driver: &Driver, keep: u64) -> Option<()> {
        let count = self.all.len();
        let known = |key: usize| Some((key, self.all[key].as_ref()?.handle?));
        let (recent, any) = (0..count).find_map(|step| known((self.recent + step) % count))?;
        self.recent = recent;
        let key = driver.shrink(any, keep).ok()??;
        let chunk = self.all.get_mut(key)?.as_mut()?;
        driver.deregister(chunk.handle?).ok()?;
        chunk.handle = None;
        self.unmap_if_done(key);
        Some(())
    }

    fn unmap_if_done(&mut self, key: usize) {
        if let Some(chunk) =
            self.all[key].take_if(|chunk| chunk.handle.is_none() && chunk.held == 0)
        {
            self.size -= chunk.buffer.pages().length() as u64;
            self.unused -= 1;
            self.vacant.push(key);
        }
    }

    /// Deregisters everything, as far as the kernel allows. The rest goes with the context's file.
    pub fn close(&mut self, driver: &Driver) {
        for handle in self.all.iter().flatten().filter_map(|chunk| chunk.handle) {
            let _ = driver.deregister(handle);
        }
    }

    /// The memory of `extent`, if it is the pool's.
    pub fn pages(&self, extent: Extent) -> Option<Pages> {
        let chunk = self.all.get(extent.key)?.as_ref()?;
        chunk.buffer.pages().part(extent.first, extent.pages)
    }

    /// A QP that we believe to hold a page of `extent`.
    pub fn holder(&self, extent: Extent) -> Option<Ref<dyn Borrower>> {
        self.all
            .get(extent.key)?
            .as_ref()?
            .holders
            .get(extent.first..extent.first + extent.pages)?
            .iter()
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
            self.unused -= usize::from(chunk.held == 0);
            chunk.held += extent.pages;
            self.held_bytes += bytes;
        } else {
            chunk.held -= extent.pages;
            self.unused += usize::from(chunk.held == 0);
            self.held_bytes -= bytes;
            self.unmap_if_done(extent.key);
        }
    }
}
