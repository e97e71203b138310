//! The kernel's side of DCA: its six methods, and the status area.

use std::ffi::c_int;
use std::time::Duration;

use hns_kernel_abi::dca::reg::{CURRENT, Dialect, EARLY};
use hns_kernel_abi::dca::{
    ATTR_HANDLE, OBJECT, StatusSlot, attach, dereg, detach, query, reg, shrink,
};
use hns_kernel_abi::hns::AllocContextResp;

use crate::errno::{Errno, Result};
use crate::libibverbs::Argument::{Handle, In32, In64, NewHandle, Out32, Out64};
use crate::libibverbs::{Argument, Library};
use crate::memory::Mapping;
use crate::os::{coarse_time, page_size};
use crate::sync::{Acquire, Release, yield_now};

/// The kernel holds a lock bit for two firmware commands. A post waits this long for it.
const LOCK_BIT_PATIENCE: Duration = Duration::from_secs(1);

/// Where a QP's producers are, in bytes from the start of their regions.
#[derive(Clone, Copy, Default)]
pub struct Position {
    pub send: u32,
    pub extended: u32,
}

/// Consecutive pages of one chunk.
#[derive(Clone, Copy)]
pub struct Extent {
    pub key: usize,
    pub first: usize,
    pub pages: usize,
}

pub struct Driver {
    library: &'static Library,
    fd: c_int,
    dialect: Dialect,
    status: Option<Mapping>,
    slots: u32,
}

impl Driver {
    /// Registers a page to see whether the kernel really has DCA, and by which ids.
    pub fn probe(library: &'static Library, fd: c_int, reply: &AllocContextResp) -> Result<Self> {
        let mut driver = Self {
            library,
            fd,
            dialect: CURRENT,
            status: None,
            slots: reply.dca_qps,
        };
        // The device never learns of this page, so it needs no protection from a fork.
        let page = Mapping::anonymous(page_size(), true)?;
        let (address, bytes) = (page.start().as_ptr() as u64, page.length() as u64);
        let handle = driver.register(address, bytes, 0).or_else(|errno| {
            driver.dialect = EARLY;
            // The wrong ids are refused before they have any effect.
            if matches!(errno, Errno::EPROTONOSUPPORT | Errno::EINVAL) {
                driver.register(address, bytes, 0)
            } else {
                Err(errno)
            }
        })?;
        // If this fails no QP will ever attach, so the page can go all the same.
        driver.deregister(handle)?;
        if reply.dca_mmap_size != 0 {
            driver.status = Some(Mapping::device(
                fd,
                reply.dca_mmap_key,
                reply.dca_mmap_size as usize,
            )?);
        }
        Ok(driver)
    }

    fn call<const N: usize>(&self, method: u16, arguments: [(u16, Argument<'_>); N]) -> Result<()> {
        // SAFETY: DCA's methods write only to their outputs. The device only reads a chunk.
        unsafe { self.library.ioctl(self.fd, OBJECT, method, arguments) }
    }

    pub fn register(&self, address: u64, bytes: u64, key: usize) -> Result<u32> {
        let (mut handle, ids) = (0, self.dialect);
        self.call(
            reg::METHOD,
            [
                (ATTR_HANDLE, NewHandle(&mut handle)),
                (ids.len, In32(bytes as u32)),
                (ids.addr, In64(address)),
                (ids.key, In64(key as u64)),
            ],
        )?;
        Ok(handle)
    }

    pub fn deregister(&self, chunk: u32) -> Result<()> {
        self.call(dereg::METHOD, [(ATTR_HANDLE, Handle(chunk))])
    }

    /// Withdraws a wholly free chunk, if more than `keep` bytes are free. Returns its key.
    pub fn shrink(&self, any_chunk: u32, keep: u64) -> Result<Option<usize>> {
        let (mut key, mut found) = (0, 0);
        self.call(
            shrink::METHOD,
            [
                (ATTR_HANDLE, Handle(any_chunk)),
                (shrink::RESERVED_SIZE, In64(keep)),
                (shrink::OUT_FREE_KEY, Out64(&mut key)),
                (shrink::OUT_FREE_MEMS, Out32(&mut found)),
            ],
        )?;
        Ok((found != 0).then_some(key as usize))
    }

    /// Returns how many pages the QP now has: none if the pool is short.
    pub fn attach(&self, qp: u32, position: Position) -> Result<usize> {
        let (mut flags, mut pages) = (0, 0);
        self.call(
            attach::METHOD,
            [
                (ATTR_HANDLE, Handle(qp)),
                (attach::SQ_OFFSET, In32(position.send)),
                (attach::SGE_OFFSET, In32(position.extended)),
                // A QP with a receive queue attaches only before its first receive.
                (attach::RQ_OFFSET, In32(0)),
                (attach::OUT_FLAGS, Out32(&mut flags)),
                (attach::OUT_PAGES, Out32(&mut pages)),
            ],
        )?;
        Ok(pages as usize)
    }

    pub fn detach(&self, qp: u32, send_index: u32) -> Result<()> {
        self.call(
            detach::METHOD,
            [
                (ATTR_HANDLE, Handle(qp)),
                (detach::SQ_INDEX, In32(send_index)),
            ],
        )
    }

    /// The pages that follow one another from the ring's page `index` on.
    pub fn query(&self, qp: u32, index: usize) -> Result<Extent> {
        let (mut key, mut offset, mut pages) = (0, 0, 0);
        self.call(
            query::METHOD,
            [
                (ATTR_HANDLE, Handle(qp)),
                (query::PAGE_INDEX, In32(index as u32)),
                (query::OUT_KEY, Out64(&mut key)),
                (query::OUT_OFFSET, Out32(&mut offset)),
                (query::OUT_PAGE_COUNT, Out32(&mut pages)),
            ],
        )?;
        Ok(Extent {
            key: key as usize,
            first: offset as usize / hns_hw::PAGE_SIZE,
            pages: pages as usize,
        })
    }

    fn lock_bit(&self, slot: u32) -> Option<(&std::sync::atomic::AtomicU64, u64)> {
        let words = self
            .status
            .as_ref()
            .filter(|_| slot < self.slots)?
            .shared_words();
        let place = StatusSlot::locate(slot, size_of_val(words))?;
        Some((&words[place.lock_word], place.mask))
    }

    /// Takes the lock bit of `slot`, and says whether there is one. We keep it for as long as the ring.
    ///
    /// openEuler's kernel may go on to free a ring that it has just called attached, unless it is
    /// kept out by this bit. Ours does not need it.
    pub fn lease(&self, slot: u32) -> Result<bool> {
        let Some((word, bit)) = self.lock_bit(slot) else {
            return Ok(false);
        };
        let deadline = coarse_time() + LOCK_BIT_PATIENCE;
        while word.fetch_or(bit, Acquire) & bit != 0 {
            if coarse_time() > deadline {
                return Err(Errno(libc::EBUSY));
            }
            yield_now();
        }
        Ok(true)
    }

    pub fn end_lease(&self, slot: u32) {
        if let Some((word, bit)) = self.lock_bit(slot) {
            word.fetch_and(!bit, Release);
        }
    }
}
