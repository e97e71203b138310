//! The kernel's side of DCA: its methods, and the status area.

use std::ffi::c_int;
use std::sync::atomic::AtomicU64;

use hns_kernel_abi::dca::reg::{CURRENT, Dialect, EARLY};
use hns_kernel_abi::dca::{
    ATTR_HANDLE, EXTENSION, OBJECT, StatusSlot, attach, dereg, detach, identify, keep_receives,
    query, reg, release,
};
use hns_kernel_abi::hns::AllocContextResp;

use super::Offer;
use crate::errno::{Errno, Result};
use crate::health::ResetWatch;
use crate::libibverbs::Argument::{Handle, In32, In64, NewHandle, Out32, Out64};
use crate::libibverbs::{Argument, Library};
use crate::memory::Mapping;
use crate::os::page_size;
use crate::sync::{Acquire, Release};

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

/// Which pages an attach has given a QP.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Attached {
    AsBefore,
    Anew,
}

/// How the kernel takes a ring back.
enum Manner {
    /// When we ask, by a method that only our driver has.
    AtOnce { keeps_receives: bool },
    /// Some time after a DETACH. The status area, with so many slots, shows when.
    ByAgeing(Mapping, u32),
}

pub struct Driver {
    library: &'static Library,
    fd: c_int,
    reset: ResetWatch,
    dialect: Dialect,
    manner: Manner,
}

impl Driver {
    /// Registers a page to see whether the kernel really has DCA, by which ids, and whose it is.
    pub fn probe(
        library: &'static Library,
        fd: c_int,
        reset: ResetWatch,
        reply: &AllocContextResp,
    ) -> Result<Self> {
        let mut driver = Self {
            library,
            fd,
            reset,
            dialect: CURRENT,
            manner: Manner::AtOnce {
                keeps_receives: false,
            },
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
        let features = driver.greet(handle);
        // If this fails no QP will ever attach, so the page can go all the same.
        driver.deregister(handle)?;
        driver.manner = match features {
            Some(features) => Manner::AtOnce {
                keeps_receives: features & identify::KEEPS_RECEIVES != 0,
            },
            None => {
                let status = Mapping::device(fd, reply.dca_mmap_key, reply.dca_mmap_size as usize)?;
                Manner::ByAgeing(status, reply.dca_qps)
            }
        };
        Ok(driver)
    }

    /// The features of the kernel, if it is our driver.
    fn greet(&self, _any_chunk: u32) -> Option<u32> {
        let (mut signature, mut features) = (0, 0);
        let arguments = [
            (identify::OUT_SIGNATURE, Out64(&mut signature)),
            (identify::OUT_FEATURES, Out32(&mut features)),
        ];
        self.call((EXTENSION, identify::METHOD), arguments).ok()?;
        (signature == identify::SIGNATURE).then_some(features)
    }

    pub fn ages(&self) -> bool {
        matches!(self.manner, Manner::ByAgeing(..))
    }

    /// Whether a QP's receive queue can have pages of its own.
    pub fn keeps_receives(&self) -> bool {
        matches!(
            self.manner,
            Manner::AtOnce {
                keeps_receives: true
            }
        )
    }

    fn call<const N: usize>(
        &self,
        (object, method): (u16, u16),
        arguments: [(u16, Argument<'_>); N],
    ) -> Result<()> {
        // SAFETY: DCA's methods write only to their outputs. The device only reads a chunk,
        // and the caller vouches for a receive queue's pages.
        unsafe { self.library.ioctl(self.fd, object, method, arguments) }
    }

    pub fn register(&self, address: u64, bytes: u64, key: usize) -> Result<u32> {
        let (mut handle, ids) = (0, self.dialect);
        self.call(
            (OBJECT, reg::METHOD),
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
        self.call((OBJECT, dereg::METHOD), [(ATTR_HANDLE, Handle(chunk))])
    }

    pub fn keep_receives(&self, qp: u32, address: u64) -> Result<()> {
        let arguments = [
            (ATTR_HANDLE, Handle(qp)),
            (keep_receives::ADDR, In64(address)),
        ];
        self.call((EXTENSION, keep_receives::METHOD), arguments)
    }

    /// Gives `None` if the pool is short.
    pub fn attach(&self, qp: u32, position: Position) -> Result<Option<Attached>> {
        let (mut flags, mut pages) = (0, 0);
        self.call(
            (OBJECT, attach::METHOD),
            [
                (ATTR_HANDLE, Handle(qp)),
                (attach::SQ_OFFSET, In32(position.send)),
                (attach::SGE_OFFSET, In32(position.extended)),
                // No receive queue is ever borrowed.
                (attach::RQ_OFFSET, In32(0)),
                (attach::OUT_FLAGS, Out32(&mut flags)),
                (attach::OUT_PAGES, Out32(&mut pages)),
            ],
        )?;
        Ok((pages != 0).then_some(match flags & attach::NEW_BUFFER {
            0 => Attached::AsBefore,
            _ => Attached::Anew,
        }))
    }

    /// Returns whether the kernel has taken the ring or, if it ages, will once the device has finished.
    pub fn offer(&self, qp: u32, slot: u32, offer: Offer) -> bool {
        let send = |method, id| {
            let arguments = [(ATTR_HANDLE, Handle(qp)), (id, In32(offer.send_index))];
            self.call(method, arguments).is_ok()
        };
        if !self.ages() {
            let mut stopped = 0;
            return self
                .call(
                    (EXTENSION, release::METHOD),
                    [
                        (ATTR_HANDLE, Handle(qp)),
                        (release::SQ_INDEX, In32(offer.send_index)),
                        (release::OUT_STOPPED, Out32(&mut stopped)),
                    ],
                )
                .is_ok();
        }
        // openEuler's driver would take a full ring for an idle one.
        let taken = !offer.full
            && self.bits(slot).is_some()
            && send((OBJECT, detach::METHOD), detach::SQ_INDEX);
        if taken {
            self.end_lease(slot);
        }
        taken
    }

    /// The pages that follow one another from the ring's page `index` on.
    pub fn query(&self, qp: u32, index: usize) -> Result<Extent> {
        let (mut key, mut offset, mut pages) = (0, 0, 0);
        self.call(
            (OBJECT, query::METHOD),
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

    /// The words with a slot's "attached" bit and its lock bit, and the bit.
    fn bits(&self, slot: u32) -> Option<(&AtomicU64, &AtomicU64, u64)> {
        let words = match &self.manner {
            Manner::ByAgeing(status, slots) if slot < *slots => status.shared_words(),
            _ => return None,
        };
        let place = StatusSlot::locate(slot, size_of_val(words))?;
        Some((
            &words[place.attached_word],
            &words[place.lock_word],
            place.mask,
        ))
    }

    /// Before a reset openEuler's driver turns the status area into zeros, while the device still
    /// reads the rings. It changes the reset page first.
    pub fn is_attached(&self, slot: u32) -> bool {
        let is_set = |(word, _, bit): (&AtomicU64, _, u64)| word.load(Acquire) & bit != 0;
        self.bits(slot).is_none_or(is_set) || self.reset.is_stopped()
    }

    /// Takes the lock bit of `slot`, if there is one, unless the kernel has it. We keep it for as
    /// long as the ring: openEuler's driver might go on to free one that it has just called attached.
    pub fn try_lease(&self, slot: u32) -> bool {
        self.bits(slot)
            .is_none_or(|(_, word, bit)| word.fetch_or(bit, Acquire) & bit == 0)
    }

    pub fn end_lease(&self, slot: u32) {
        if let Some((_, word, bit)) = self.bits(slot) {
            word.fetch_and(!bit, Release);
        }
    }
}
