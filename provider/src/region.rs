//! Memory regions and windows.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicU64;

use crate::abi::{self, MwBind, SendWr, access, mw_type, rereg};
use crate::context::Context;
use crate::domain::Domain;
use crate::errno::{Errno, Result};
use crate::memory::{Ref, Sparse, try_box};
use crate::qp::QueuePair;
use crate::sync::{Acquire, Relaxed, Release};

/// A key's low byte changes from use to use. The rest is its index.
const KEY_INDEX_SHIFT: u32 = 8;
const KEY_VARIANT: u32 = (1 << KEY_INDEX_SHIFT) - 1;

/// What the device would check before it writes through a local key.
#[derive(Clone, Copy)]
struct Span {
    lkey: u32,
    pd: u32,
    writable: bool,
    iova: u64,
    length: u64,
    address: u64,
}

/// A context's regions by key.
///
/// A payload that arrives inline is copied by the CPU, not the device. This gives the copy the
/// device's checks, and the translation of a region whose iova is not its address.
pub struct Regions(Sparse<[AtomicU64; 4]>);

impl Regions {
    const WRITABLE: u64 = 1 << 63;

    pub fn new(count: u32) -> Result<Self> {
        Sparse::new(count).map(Self)
    }

    fn entry(&self, lkey: u32) -> &[AtomicU64; 4] {
        self.0.entry(lkey >> KEY_INDEX_SHIFT)
    }

    fn tag(lkey: u32, pd: u32, writable: bool) -> u64 {
        u64::from(lkey) | u64::from(pd) << u32::BITS | if writable { Self::WRITABLE } else { 0 }
    }

    fn insert(&self, span: Span) {
        let [tag, iova, length, address] = self.entry(span.lkey);
        iova.store(span.iova, Relaxed);
        length.store(span.length, Relaxed);
        address.store(span.address, Relaxed);
        tag.store(Self::tag(span.lkey, span.pd, span.writable), Release);
    }

    /// Done before the kernel is asked, which may give the key's index to another thread at once.
    fn remove(&self, lkey: u32) -> Span {
        let [tag, iova, length, address] = self.entry(lkey);
        let tag = tag.swap(0, Relaxed);
        Span {
            lkey,
            pd: ((tag & !Self::WRITABLE) >> u32::BITS) as u32,
            writable: tag & Self::WRITABLE != 0,
            iova: iova.load(Relaxed),
            length: length.load(Relaxed),
            address: address.load(Relaxed),
        }
    }

    /// The address of `bytes` at `start`, if `lkey` lets a queue of domain `pd` write there.
    #[inline(always)]
    pub fn translate(&self, lkey: u32, pd: u32, start: u64, bytes: u32) -> Option<u64> {
        let [tag, iova, length, address] = self.entry(lkey);
        if tag.load(Acquire) != Self::tag(lkey, pd, true) {
            return None;
        }
        let offset = start.checked_sub(iova.load(Relaxed))?;
        (offset.checked_add(bytes.into())? <= length.load(Relaxed))
            .then(|| address.load(Relaxed) + offset)
    }
}

#[repr(transparent)]
pub struct Region(abi::VerbsMr);

impl Region {
    pub fn register(
        domain: &Domain,
        start: *mut c_void,
        length: usize,
        iova: u64,
        flags: c_int,
    ) -> Result<Box<Self>> {
        let context = domain.context;
        if start.is_null() || length == 0 {
            return Err(context.log.refuse(
                Errno::EINVAL,
                format_args!("reg_mr: addr {start:?} or length {length} is zero"),
            ));
        }
        let region = try_box(Self(abi::VerbsMr::default()))?;
        context.log.kernel(
            "reg_mr",
            context
                .library
                .reg_mr(&domain.verbs, &region.0, start, length, iova, flags),
        )?;
        if let Some(regions) = &context.regions {
            let (pd, writable) = (domain.number, flags as u32 & access::LOCAL_WRITE != 0);
            regions.insert(Span {
                lkey: region.lkey(),
                pd,
                writable,
                iova,
                length: length as u64,
                address: start as u64,
            });
        }
        Ok(region)
    }

    pub fn lkey(&self) -> u32 {
        self.0.ibv_mr.lkey.get()
    }

    fn context(&self) -> Ref<Context> {
        self.0
            .ibv_mr
            .context
            .get()
            .expect("libibverbs sets a region's context")
            .get()
    }

    /// `domain` is present if it is to change.
    pub fn change(
        &self,
        what: u32,
        domain: Option<&Domain>,
        start: *mut c_void,
        length: usize,
        flags: c_int,
    ) -> Result<()> {
        let context = self.context();
        let before = context
            .regions
            .as_ref()
            .map(|regions| (regions, regions.remove(self.lkey())));
        let result = context.library.rereg_mr(
            &self.0,
            what,
            domain.map(|domain| &domain.verbs),
            start,
            length,
            flags,
        );
        if let Some((regions, mut span)) = before {
            if result.is_ok() {
                span.lkey = self.lkey();
                span.pd = domain.map_or(span.pd, |domain| domain.number);
                if what & rereg::ACCESS != 0 {
                    span.writable = flags as u32 & access::LOCAL_WRITE != 0;
                }
                if what & rereg::TRANSLATION != 0 {
                    (span.iova, span.address, span.length) =
                        (start as u64, start as u64, length as u64);
                }
            }
            regions.insert(span);
        }
        context.log.kernel("rereg_mr", result)
    }

    pub fn deregister(&self) -> Result<()> {
        let context = self.context();
        let before = context
            .regions
            .as_ref()
            .map(|regions| (regions, regions.remove(self.lkey())));
        let result = context.library.dereg_mr(&self.0);
        if let (Err(_), Some((regions, span))) = (result, before) {
            regions.insert(span);
        }
        context.log.kernel("dereg_mr", result)
    }
}

/// A memory window.
#[repr(C)]
pub struct Window {
    verbs: abi::Mw,
    context: Ref<Context>,
}

impl Window {
    pub fn allocate(domain: &Domain, kind: u32) -> Result<Box<Self>> {
        let context = domain.context;
        context
            .log
            .within("the window's type", kind, mw_type::TYPE_1, mw_type::TYPE_2)?;
        let window = try_box(Self {
            verbs: abi::Mw::default(),
            context,
        })?;
        context.log.kernel(
            "alloc_mw",
            context.library.alloc_mw(&domain.verbs, &window.verbs, kind),
        )?;
        Ok(window)
    }

    pub fn bind(&self, qp: &QueuePair, bind: &MwBind) -> Result<()> {
        let old = self.verbs.rkey.get();
        let rkey = old & !KEY_VARIANT | old.wrapping_add(1) & KEY_VARIANT;
        Errno::check(crate::qp::post_send(
            qp,
            Some(&SendWr::binding(&self.verbs, rkey, bind)),
            None,
        ))?;
        self.verbs.rkey.set(rkey);
        Ok(())
    }

    pub fn free(&self) -> Result<()> {
        self.context
            .log
            .kernel("dealloc_mw", self.context.library.dealloc_mw(&self.verbs))
    }
}
