//! Memory regions.

mod registration;

use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;

use crate::abi::{self, Access, Rereg};
use crate::context::{Context, OpenContext};
use crate::domain::Pd;
use crate::errno::{Errno, Result};
use crate::heap::{Handle, Object, Ref, try_box};
use crate::keys::Span;
use crate::libibverbs::DmaBufPart;
use crate::sync::Mutex;
use registration::{Registration, Rights};

/// It has no `Use` of its PD, since the kernel counts that use. So, as in C, it may outlive a parent domain.
#[repr(C)]
pub struct Mr {
    verbs: abi::VerbsMr,
    rights: Mutex<Rights>,
}

impl Mr {
    fn blank(context: &Context, rights: Rights) -> Result<Box<Self>> {
        let mr = try_box(Self {
            verbs: abi::VerbsMr::default(),
            rights: Mutex::new(rights),
        })?;
        mr.verbs.ibv_mr.context.store(context.verbs.to_c(), Relaxed);
        Ok(mr)
    }

    /// # Safety
    ///
    /// Until the MR is destroyed, the device and inline receives may use that memory as `access` says.
    pub unsafe fn register(
        pd: Ref<Pd>,
        start: *mut c_void,
        length: usize,
        iova: u64,
        access: Access,
    ) -> Result<Handle<Self>> {
        let context = pd.context;
        if start.is_null() || length == 0 {
            return Err(context.log.refuse(
                Errno::EINVAL,
                format_args!("reg_mr: addr {start:?} or length {length} is zero"),
            ));
        }
        let reg = Registration::new(&context, start, length, iova, access)?;
        let span = Span {
            lkey: 0,
            pd: pd.number,
            writable: access.contains(Access::LOCAL_WRITE),
            iova: reg.iova,
            length: length as u64,
            address: start as u64,
        };
        let mr = Self::blank(&context, reg.rights)?;
        // SAFETY: the PD is live, the MR is new and boxed, and our caller lets the device use the range. It is
        // widened only within its last page, and only with no remote access. `Handle::new` follows a success.
        let mr = unsafe {
            let Registration { iova, length, .. } = reg;
            let answer = context
                .library
                .reg_mr(&pd.verbs, &mr.verbs, start, length, iova, access);
            context.log.kernel("reg_mr", answer)?;
            Handle::new(mr)
        };
        mr.count_in(length);
        // SAFETY: `span` has the range and the rights that our caller has just registered.
        if let Err(errno) = unsafe { mr.insert_key(context.inline_receives.then_some(span)) } {
            mr.discard();
            return Err(errno);
        }
        Ok(mr)
    }

    /// libibverbs marks the MR as a dma-buf's, so it refuses to re-register it, and its fork handling does
    /// not take the offset for an address. The key is not added to `keys`: the kernel turns inline receives
    /// off for the whole context before it accepts a dma-buf with local write access.
    ///
    /// # Safety
    ///
    /// Until the MR is destroyed, the device may use that part of the dma-buf as `access` says.
    pub unsafe fn register_dmabuf(
        pd: Ref<Pd>,
        part: DmaBufPart,
        iova: u64,
        access: Access,
    ) -> Result<Handle<Self>> {
        let (context, length) = (pd.context, part.length);
        let mr = Self::blank(&context, Rights::exact(access))?;
        // SAFETY: the PD is live, the MR is new and boxed, and our caller lets the device use the buffer.
        let answer = unsafe {
            context
                .library
                .reg_dmabuf_mr(&pd.verbs, &mr.verbs, part, iova, access)
        };
        context.log.kernel("reg_dmabuf_mr", answer)?;
        mr.count_in(length);
        // SAFETY: `reg_dmabuf_mr` has succeeded, so libibverbs has filled in the `ibv_mr`.
        Ok(unsafe { Handle::new(mr) })
    }

    pub fn lkey(&self) -> u32 {
        self.verbs.ibv_mr.lkey.load(Relaxed)
    }

    fn context(&self) -> &Context {
        let verbs = self.verbs.ibv_mr.context.load(Relaxed);
        // SAFETY: `blank` stored the start of an `OpenContext` there, and verbs uses no MR once that is closed.
        unsafe { &(*verbs.cast::<OpenContext>()).context }
    }

    /// Adds an MR of `length` bytes to its context's listing.
    fn count_in(&self, length: usize) {
        // libibverbs may set the length only after we return.
        self.verbs.ibv_mr.length.store(length as u64, Relaxed);
        let listing = &self.context().listing;
        listing.regions.add(1);
        listing.region_bytes.add(length as u64);
    }

    fn count_out(&self) {
        let (listing, length) = (&self.context().listing, &self.verbs.ibv_mr.length);
        listing.regions.add(1u32.wrapping_neg());
        listing
            .region_bytes
            .add(length.load(Relaxed).wrapping_neg());
    }

    /// Lets inline payloads find the MR, if there is a `span`.
    ///
    /// # Safety
    ///
    /// `span` has the range and the rights that the application has registered the MR with.
    unsafe fn insert_key(&self, span: Option<Span>) -> Result<()> {
        let (keys, lkey) = (&self.context().keys, self.lkey());
        // SAFETY: the application lets receives write to its registered range, until `destroy` removes the span.
        span.map_or(Ok(()), |span| unsafe { keys.insert(Span { lkey, ..span }) })
    }

    /// Re-registers the MR. `pd` is present if the PD is to change.
    ///
    /// # Safety
    ///
    /// From now on the device and inline receives may use the MR's memory, new or old, as its rights say.
    pub unsafe fn change(
        &self,
        what: Rereg,
        pd: Option<Ref<Pd>>,
        start: *mut c_void,
        length: usize,
        access: Access,
    ) -> Result<()> {
        let context = self.context();
        let head = pd.as_ref().map(|pd| &pd.verbs);
        let mut old = self.rights.lock();
        let access = match what.contains(Rereg::ACCESS) {
            true => access,
            false => old.access,
        };
        let reg = match what.contains(Rereg::TRANSLATION) {
            true => Registration::new(context, start, length, start as u64, access)?,
            // The kernel does not look at the range.
            false => Registration {
                iova: 0,
                length,
                rights: old.with_access(context, access)?,
            },
        };
        let mut span = context.keys.remove(self.lkey());
        // SAFETY: the MR and any new PD are live, and our caller lets the device use any new range.
        let answer = unsafe {
            let range = (start, reg.length, reg.iova);
            (context.library).rereg_mr(&self.verbs, what, head, range, access)
        };
        if answer.is_ok() {
            *old = reg.rights;
            if what.contains(Rereg::TRANSLATION) {
                self.count_out();
                self.count_in(length);
            }
        }
        if let (Ok(_), Some(span)) = (&answer, &mut span) {
            if let Some(pd) = pd {
                span.pd = pd.number;
            }
            span.writable = access.contains(Access::LOCAL_WRITE);
            if what.contains(Rereg::TRANSLATION) {
                (span.iova, span.address, span.length) = (reg.iova, start as u64, length as u64);
            }
        }
        let answer = context.log.kernel("rereg_mr", answer);
        // SAFETY: `span` is the MR's old one, with the changes that the kernel has accepted.
        answer.and(unsafe { self.insert_key(span) })
    }
}

impl Object for Mr {
    unsafe fn destroy(&self) -> Result<()> {
        let context = self.context();
        let span = context.keys.remove(self.lkey());
        // SAFETY: the MR is a `Handle`'s, so the kernel has created it and not yet destroyed it.
        let answer = unsafe { context.library.dereg_mr(&self.verbs) };
        if answer.is_err() {
            // SAFETY: the MR is still registered, and `span` is its own.
            unsafe { self.insert_key(span) }?;
        }
        context.log.kernel("dereg_mr", answer)?;
        self.count_out();
        Ok(())
    }
}
