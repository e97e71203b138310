//! An open device: its limits, its doorbell page, and what its objects share.

use std::cell::Cell;
use std::ffi::c_int;
use std::ops::Deref;
use std::sync::atomic::{AtomicPtr, AtomicU32};

use hns_hw::cqe::Cqe;
use hns_hw::{Chip, Layout, registers};
use hns_kernel_abi::hns::{AllocContext, AllocContextResp, context_config};

use crate::abi::hnsdv::hnsdv_context_attr;
use crate::abi::{self, DeviceAttr};
use crate::dca::{self, Pool};
use crate::errno::{Errno, Result};
use crate::libibverbs::Library;
use crate::log::Log;
use crate::memory::mmio::Register;
use crate::memory::{
    Directory, MAX_DEPTH, Mapping, NumberLocks, Records, Ref, Sparse, system_page_size, try_box,
};
use crate::qp::QueuePair;
use crate::region::Regions;
use crate::srq::SharedQueue;

/// An `ibv_context` of ours, as libibverbs allocates it and the application passes it.
#[repr(C)]
#[derive(Default)]
pub struct Opened {
    pub verbs: abi::Context,
    pub context: Cell<Option<Ref<Context>>>,
}

impl Opened {
    pub fn get(&self) -> Ref<Context> {
        self.context
            .get()
            .expect("the application only sees an opened context")
    }
}

/// What the device allows.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub chip: Chip,
    pub queue_depth: u32,
    pub sges: u32,
    pub cq_depth: u32,
    pub srq_depth: u32,
    pub srq_sges: u32,
    pub cqe_bytes: usize,
    /// The most inline bytes, if the kernel sizes the extended SGE ring for them.
    pub inline_bytes: Option<u32>,
}

/// Which of two incompatible layouts the kernel's congestion fields and address replies have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Mainline,
    /// openEuler 22.03.
    Early,
}

pub struct Context {
    pub library: &'static Library,
    opened: Ref<Opened>,
    pub log: Log,
    pub limits: Limits,
    pub dialect: Dialect,
    /// One bit for each congestion control algorithm that the device has.
    pub congestion: u8,
    /// Whether the device may write a payload over its receive WQE.
    pub rq_inline: bool,
    /// Present if payloads may arrive inline, in either way.
    pub regions: Option<Regions>,
    pub pool: Option<Pool>,
    pub records: Records,
    pub doorbell: Register,
    /// Feeds the UDP source ports of address handles that have no flow label.
    pub entropy: AtomicU32,
    /// Every QP but the XRC targets, which have no queue of their own.
    pub qps: Directory<QueuePair>,
    pub xrc_srqs: Directory<SharedQueue>,
    pub qp_numbers: NumberLocks,
    pub srq_numbers: NumberLocks,
    _tables: (Sparse<AtomicPtr<QueuePair>>, Sparse<AtomicPtr<SharedQueue>>),
    _doorbell_page: Mapping,
}

impl Deref for Context {
    type Target = abi::Context;

    fn deref(&self) -> &abi::Context {
        &self.opened.verbs
    }
}

impl Context {
    pub fn open(
        library: &'static Library,
        opened: &Opened,
        device: &'static abi::Device,
        attr: Option<&hnsdv_context_attr>,
    ) -> Result<Box<Self>> {
        let (verbs, log) = (&opened.verbs, Log::new(device.name()));
        let fd: c_int = verbs.cmd_fd.get();
        let wanted = dca::Config::choose(attr, &log)?;
        let reply = log.kernel("open_device", greet(library, verbs, wanted.as_ref()))?;
        let mut device = DeviceAttr::default();
        let queried = library.query_device(
            verbs,
            std::ptr::null_mut(),
            &raw mut device,
            size_of::<DeviceAttr>(),
        );
        log.kernel("query_device", queried)?;

        let granted = |bits| reply.config & bits != 0;
        let doorbell_page = log.kernel(
            "mapping the doorbells",
            Mapping::device(fd, 0, system_page_size()),
        )?;
        // openEuler 22.03 keeps a link type where mainline has the algorithms, and those after it.
        let (dialect, congestion) = match reply.reserved0[0] {
            0 => (Dialect::Mainline, reply.congest_type),
            algorithms => (Dialect::Early, algorithms),
        };
        let (qps, srqs) = (reply.qp_tab_size, reply.srq_tab_size.max(device.max_srq));
        let tables = (Sparse::new(qps)?, Sparse::new(srqs)?);
        try_box(Self {
            library,
            opened: Ref::new(opened),
            limits: Limits::new(&device, &reply),
            dialect,
            congestion,
            rq_inline: granted(context_config::RQ_INLINE),
            regions: granted(context_config::RQ_INLINE | context_config::CQE_INLINE)
                .then(|| Regions::new(device.max_mr))
                .transpose()?,
            pool: wanted.and_then(|config| Pool::open(library, fd, config, &reply, &log)),
            records: Records::default(),
            doorbell: Register::within(&doorbell_page, registers::DOORBELL as usize),
            entropy: AtomicU32::new(crate::sync::coarse_time().subsec_nanos() ^ std::process::id()),
            qps: Directory::of(&tables.0),
            xrc_srqs: Directory::of(&tables.1),
            qp_numbers: NumberLocks::new(qps)?,
            srq_numbers: NumberLocks::new(srqs)?,
            _tables: tables,
            _doorbell_page: doorbell_page,
            log,
        })
    }

    pub fn opened(&self) -> Ref<Opened> {
        self.opened
    }

    /// Refuses what only HIP09 has. Call it after checking the arguments: what no chip would take is EINVAL.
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
fn greet(
    library: &Library,
    verbs: &abi::Context,
    dca: Option<&dca::Config>,
) -> Result<AllocContextResp> {
    let common = context_config::EXT_SGE | context_config::CQE_INLINE;
    if let Some(dca) = dca {
        // No RQ inline: the kernel takes a failed QP's ring, perhaps before the payload is polled.
        let request = AllocContext {
            config: common | context_config::DCA,
            comp: AllocContext::COMP_DCA_MAX_QPS,
            dca_max_qps: dca.prime_qps,
            reserved: 0,
        };
        // Mainline may refuse what follows its own structure. Then we do without.
        if let Ok(reply) = library.get_context(verbs, request, size_of::<AllocContext>()) {
            return Ok(reply);
        }
    }
    let request = AllocContext {
        config: common | context_config::RQ_INLINE,
        ..AllocContext::default()
    };
    library.get_context(verbs, request, AllocContext::MAINLINE_BYTES)
}

impl Limits {
    fn new(device: &DeviceAttr, reply: &AllocContextResp) -> Self {
        Self {
            chip: Chip::from_hw_version(device.hw_ver),
            queue_depth: device.max_qp_wr.min(MAX_DEPTH),
            sges: device.max_sge,
            cq_depth: device.max_cqe,
            srq_depth: device.max_srq_wr.min(MAX_DEPTH),
            srq_sges: device.max_srq_sge,
            cqe_bytes: if reply.cqe_size as usize > Cqe::BYTES {
                2 * Cqe::BYTES
            } else {
                Cqe::BYTES
            },
            inline_bytes: (reply.config & context_config::EXT_SGE != 0)
                .then_some(reply.max_inline_data),
        }
    }
}
