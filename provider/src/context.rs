//! An open device: its limits, its doorbell page, and what its objects share.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use hns_hw::doorbell::Doorbell;
use hns_hw::{Chip, registers};
use hns_kernel_abi::hns::{AllocContext, AllocContextResp, context_config};
use hns_kernel_abi::registry;

use crate::abi::hnsdv::hnsdv_context_attr;
use crate::abi::{DeviceAttr, IbvContext};
use crate::dca::{self, Pool, ReclaimTimer};
use crate::device_state::{DeviceState, ResetWatch};
use crate::environment::{parse_size, parse_switch, variable};
use crate::errno::{Errno, Result};
use crate::heap::{Owned, Ref, try_box};
use crate::keys::Keys;
use crate::libibverbs::Library;
use crate::log::Log;
use crate::memory::mmio::Register;
use crate::memory::{Arena, Mapping, Record, Records};
use crate::os::{coarse_time, page_size};
use crate::queue::{Limits, MAX_DEPTH};
use crate::registry::{Listing, mark_process};

/// Which of two incompatible layouts the kernel's congestion fields and address replies have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AbiVariant {
    Mainline,
    /// openEuler 22.03.
    OpenEuler2203,
}

/// An `ibv_context` of ours, as libibverbs allocates it and the application passes it.
#[repr(C)]
pub struct OpenContext {
    pub verbs: IbvContext,
    pub context: Owned<Context>,
}

impl OpenContext {
    pub fn context(&self) -> Ref<Context> {
        // SAFETY: the context stays in its box until it is closed, after which verbs lets no object be used.
        unsafe { Ref::new(&self.context) }
    }
}

#[doc(alias = "hns_roce_context")]
pub struct Context {
    pub library: &'static Library,
    pub verbs: Ref<IbvContext>,
    pub log: Log,
    pub limits: Limits,
    pub variant: AbiVariant,
    /// One bit for each congestion control algorithm that the device has.
    pub congestion: u8,
    /// Whether the device may write a payload over its receive WQE.
    pub rq_inline: bool,
    /// Whether payloads may arrive inline, over a WQE or in a completion. If not, `keys` stays empty.
    pub inline_receives: bool,
    pub keys: Keys,
    /// The least depth of a CQ, from `HNS_CQ_RESERVE`.
    pub cq_reserve: u32,
    pub may_use_direct_wqe: bool,
    pub pool: Option<Pool>,
    /// Dropped after the pool, which writes to it, and before `device_state`, which it points into.
    pub listing: Listing<registry::Context>,
    records: Records,
    pub doorbell: Register,
    pub reset: ResetWatch,
    /// Feeds the UDP source ports of address handles that have no flow label.
    pub entropy: AtomicU32,
    pub arena: Owned<Arena>,
    /// Dropped after the pool, whose `ResetWatch` points into it.
    pub device_state: Owned<DeviceState>,
    _doorbell_page: Mapping,
}

impl Context {
    /// # Safety
    ///
    /// `verbs` came from `Library::init_context`, has not been opened yet, and outlives the result.
    pub unsafe fn open(
        library: &'static Library,
        verbs: Ref<IbvContext>,
        log: Log,
        attr: Option<&hnsdv_context_attr>,
    ) -> Result<Owned<Self>> {
        let fd = verbs.cmd_fd.load(Relaxed);
        let wanted = dca::Config::choose(attr, &log)?;
        // SAFETY: our caller passes a `verbs` from `init_context` that has not been opened yet.
        let reply = log.kernel("open_device", unsafe {
            negotiate(library, &verbs, wanted.is_some())
        })?;
        let (mut device, size) = (DeviceAttr::default(), size_of::<DeviceAttr>());
        // SAFETY: `negotiate` has opened the context, the input may be null, and `device` has `size` bytes.
        let queried =
            unsafe { library.query_device(&verbs, std::ptr::null_mut(), &raw mut device, size) };
        log.kernel("query_device", queried)?;

        let granted = |bits| reply.config & bits != 0;
        let doorbell_page =
            log.kernel("mapping the doorbells", Mapping::device(fd, 0, page_size()))?;
        // openEuler 22.03 has a link type in `congest_type`, and the algorithms in the next byte.
        let (variant, congestion) = match reply.reserved0[0] {
            0 => (AbiVariant::Mainline, reply.congest_type),
            algorithms => (AbiVariant::OpenEuler2203, algorithms),
        };
        // Up to Linux 6.2 the kernel uses RQ inline whenever the firmware has it, and does not say so.
        // A clear RQ_INLINE bit therefore counts only if the reply has something that only later kernels set.
        let negotiates = granted(context_config::CQE_INLINE)
            || congestion != 0 && variant == AbiVariant::Mainline;
        let rq_inline = granted(context_config::RQ_INLINE) || !negotiates;
        let device_state = DeviceState::open(library, verbs, fd, reply.reset_mmap_key);
        let device_state = log.kernel("mapping the reset page", device_state)?;
        // SAFETY: the page is the device's. The context keeps it and the boxed state, and drops them last.
        let (doorbell, reset) = unsafe {
            (
                Register::within(&doorbell_page, registers::DOORBELL as usize),
                DeviceState::watch(Ref::new(&*device_state)),
            )
        };
        let explain = |&errno: &Errno| match errno {
            Errno::EOPNOTSUPP => log.note(format_args!(
                "DCA is off, since the kernel driver or the chip does not offer it"
            )),
            Errno(errno) => log.note(format_args!(
                "DCA is off, since setting up a pool fails with errno {errno}"
            )),
        };
        let listing = Listing::<registry::Context>::new()?;
        let file = dca::File { library, fd };
        let pool = wanted.map(|config| Pool::open(file, reset, config, &reply, listing.share()));
        let pool = pool.and_then(|pool| pool.inspect_err(explain).ok());
        let arena = Owned::from(try_box(Arena::for_context(library, pool.is_some()))?);
        let limits = Limits::new(&device, &reply);
        let cq_reserve = variable(c"HNS_CQ_RESERVE", parse_size).unwrap_or(0);
        for (place, byte) in listing.device.iter().zip(log.device().bytes()) {
            place.set(byte);
        }
        device_state.describe(&listing);
        listing.file.set(fd as u32);
        listing.publish();
        mark_process();
        let context = try_box(Self {
            library,
            verbs,
            cq_reserve: cq_reserve.min(limits.cq_depth.into()) as u32,
            may_use_direct_wqe: variable(c"HNS_DIRECT_WQE", parse_switch).unwrap_or(true),
            limits,
            variant,
            congestion,
            rq_inline,
            inline_receives: rq_inline || granted(context_config::CQE_INLINE),
            keys: Keys::default(),
            pool,
            listing,
            records: Records::default(),
            doorbell,
            entropy: AtomicU32::new(coarse_time().subsec_nanos() ^ std::process::id()),
            arena,
            device_state,
            reset,
            _doorbell_page: doorbell_page,
            log,
        })?;
        Ok(context.into())
    }

    /// A doorbell record for a new queue object.
    pub fn record(this: Ref<Self>) -> Result<Record> {
        Record::new(this.map(|context| &context.records))
    }

    /// Rings the context's doorbell, unless the device is being reset.
    #[inline(always)]
    pub fn ring(&self, doorbell: Doorbell) {
        if !self.reset.is_stopped() {
            self.doorbell.ring(doorbell);
        }
    }

    /// Does a share of any DCA pool's work. The caller holds no queue's lock.
    #[inline(always)]
    pub fn reclaim_rings(&self) {
        if let Some(pool) = &self.pool {
            pool.reclaim();
        }
    }

    /// Notes in `timer` whether a DCA pool has work due. Returns how many posts may pass until the next check.
    #[inline(always)]
    pub fn check_reclaim_timer(&self, timer: &ReclaimTimer) -> u64 {
        let check = |pool: &Pool| pool.check_timer(timer);
        self.pool.as_ref().map_or(MAX_DEPTH.into(), check)
    }

    /// Does the few commands of a DCA pool's work that a post of receives can afford.
    #[cold]
    pub fn reclaim_rings_in_post(&self) {
        if let Some(pool) = &self.pool {
            pool.reclaim_in_post(None, false);
        }
    }

    /// Refuses what only HIP09 has. Call it after checking the arguments, so that bad ones get EINVAL.
    pub fn needs_hip09(&self, what: &str) -> Result<()> {
        match self.limits.chip {
            Chip::Hip09 => Ok(()),
            Chip::Hip08 => Err(self
                .log
                .refuse(Errno::EOPNOTSUPP, format_args!("HIP08 has no {what}"))),
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let Some(pool) = &self.pool {
            pool.report(&self.log);
        }
    }
}

/// Tells the kernel what we understand, and learns what it grants.
///
/// # Safety
///
/// `verbs` came from `Library::init_context`, and has not been opened yet.
unsafe fn negotiate(library: &Library, verbs: &IbvContext, dca: bool) -> Result<AllocContextResp> {
    // SAFETY: `verbs` is new, and is asked again only after a failure. The request names no memory.
    let ask = |request, length| unsafe { library.get_context(verbs, request, length) };
    let mut config = context_config::EXT_SGE;
    if variable(c"HNS_INLINE_RECEIVES", parse_switch).unwrap_or(true) {
        config |= context_config::CQE_INLINE | context_config::RQ_INLINE;
    }
    if dca {
        // Ask for a status slot for every QP, since only the slot shows when openEuler's driver frees a ring.
        let request = AllocContext {
            config: config | context_config::DCA,
            comp: AllocContext::COMP_DCA_MAX_QPS,
            ..AllocContext::default()
        };
        // Mainline may refuse a request that is longer than its own structure. Then we do without DCA.
        if let Ok(reply) = ask(request, size_of::<AllocContext>()) {
            return Ok(reply);
        }
    }
    let request = AllocContext {
        config,
        ..AllocContext::default()
    };
    ask(request, AllocContext::MAINLINE_BYTES)
}
