//! A process's objects. Their serialised form is `hnsctl inspect --json`.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, Ipv6Addr};

use hns_hw::cqe::CqeStatus;
use hns_kernel_abi::registry::{self, Header, Listed, U8};
use serde::Serialize;
use zerocopy::FromBytes;

use super::Failure;

#[derive(Default, Serialize)]
pub struct Snapshot {
    /// Whether a signal or a debugger has stopped the process.
    #[serde(skip)]
    pub is_stopped: bool,
    pub totals: Totals,
    pub contexts: Vec<Context>,
    pub qps: Vec<Qp>,
    pub cqs: Vec<Cq>,
    pub srqs: Vec<Srq>,
}

#[derive(Default, PartialEq, Serialize)]
pub struct Totals {
    pub error_completions: u64,
    pub flushed_completions: u64,
    pub refused_posts: u64,
    pub dca_attaches: u64,
    pub dca_waits: u64,
    pub dca_failures: u64,
}

/// The process's RDMA memory, in bytes.
#[derive(Serialize)]
pub struct Footprint {
    pub send_rings: u64,
    pub receive_rings: u64,
    pub cqs: u64,
    pub regions: u64,
}

#[derive(Serialize)]
pub struct Context {
    #[serde(skip)]
    pub serial: u32,
    pub device: String,
    pub is_gone: bool,
    #[serde(skip)]
    pub(super) listing: registry::Context,
    pub regions: u32,
    pub region_bytes: u64,
    pub pool: Option<Pool>,
}

/// A DCA pool. Its sizes are in bytes.
#[derive(Serialize)]
pub struct Pool {
    pub size: u64,
    pub peak: u64,
    pub saved: u64,
    #[serde(skip)]
    pub limit: u64,
    #[serde(skip)]
    pub keeps_receives: bool,
}

/// Who an object is.
#[derive(Serialize)]
pub struct Identity {
    #[serde(skip)]
    pub serial: u32,
    #[serde(skip)]
    pub context: u32,
    pub device: String,
    pub number: u32,
}

/// A work queue. Its counts are from the QP's last reset.
#[derive(Serialize)]
pub struct Queue {
    pub depth: u32,
    pub posted: u64,
    /// The requests that polled completions cover.
    pub completed: u64,
    pub outstanding: u32,
    /// The queue's completions that are waiting in a CQ.
    pub unpolled: u32,
    pub ring_bytes: u32,
    /// The addresses of its head and its tail, unless those are stale.
    #[serde(skip)]
    pub(super) counters: Option<[u64; 2]>,
}

/// Defines enumerations whose values have the same names in text and in JSON.
macro_rules! named {
    ($($type:ident { $($value:ident = $name:literal),* })*) => {$(
        #[derive(Clone, Copy, PartialEq, Serialize)]
        pub enum $type {
            $(#[serde(rename = $name)] $value),*
        }

        impl $type {
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$value => $name),*
                }
            }
        }
    )*};
}

named! {
    Transport { Rc = "RC", Ud = "UD", XrcSend = "XRC_SEND", XrcRecv = "XRC_RECV" }
    State { Reset = "RESET", Init = "INIT", Rtr = "RTR", Rts = "RTS", Sqd = "SQD", Err = "ERR" }
    Dca { Off = "off", Detached = "detached", Attached = "attached", Waiting = "waiting" }
}

#[derive(Serialize)]
pub struct Peer {
    pub address: IpAddr,
    pub qp: u32,
}

#[derive(Serialize)]
pub struct Qp {
    #[serde(flatten)]
    pub id: Identity,
    pub transport: Transport,
    pub state: State,
    pub peer: Option<Peer>,
    pub sends: Queue,
    pub receives: Option<Queue>,
    /// Whether an outstanding send asks for a completion. It is unknown if the ring's pages are scattered.
    pub awaits_completion: Option<bool>,
    pub refused_posts: u32,
    pub last_error: Option<Failure>,
    pub dca: Dca,
    /// These name listings until [`Snapshot::link`] gives the objects' numbers.
    pub send_cq: Option<u32>,
    pub recv_cq: Option<u32>,
    pub srq: Option<u32>,
    #[serde(skip)]
    pub(super) send_ring: u64,
    #[serde(skip)]
    pub(super) signals_all: bool,
}

#[derive(Serialize)]
pub struct Cq {
    #[serde(flatten)]
    pub id: Identity,
    pub depth: u32,
    /// The completions that are waiting.
    pub fill: u32,
    /// Those that have been polled, modulo 2^32.
    pub polled: u32,
    pub is_armed: bool,
    #[serde(skip)]
    pub(super) listing: registry::Cq,
}

#[derive(Serialize)]
pub struct Srq {
    #[serde(flatten)]
    pub id: Identity,
    pub receives: Queue,
    pub refused_posts: u32,
}

fn is_set(flag: &U8) -> bool {
    flag.get() != 0
}

fn total(sizes: impl Iterator<Item = u64>) -> u64 {
    sizes.fold(0, u64::saturating_add)
}

fn nonzero(value: u32) -> Option<u32> {
    (value != 0).then_some(value)
}

impl Queue {
    fn new(listed: &registry::Queue, is_stale: bool) -> Self {
        Self {
            depth: listed.depth.get(),
            posted: 0,
            completed: 0,
            outstanding: 0,
            unpolled: 0,
            ring_bytes: listed.ring_bytes.get(),
            counters: (!is_stale).then(|| [listed.head.get(), listed.tail.get()]),
        }
    }
}

impl Context {
    fn new(listed: registry::Context) -> Self {
        let name = listed
            .device
            .iter()
            .map(U8::get)
            .take_while(|&byte| byte != 0);
        Self {
            serial: listed.header.serial.get(),
            device: Vec::from_iter(name).escape_ascii().to_string(),
            is_gone: false,
            regions: listed.regions.get(),
            region_bytes: listed.region_bytes.get(),
            pool: is_set(&listed.has_pool).then(|| Pool {
                size: listed.pool_size.get(),
                peak: listed.pool_peak.get(),
                saved: listed
                    .pool_demand
                    .get()
                    .saturating_sub(listed.pool_size.get()),
                limit: listed.pool_limit.get().into(),
                keeps_receives: is_set(&listed.keeps_receives),
            }),
            listing: listed,
        }
    }
}

impl Qp {
    fn new(id: Identity, listed: &registry::Qp) -> Self {
        let [first, last] = listed
            .peer_gid
            .each_ref()
            .map(|half| u128::from(half.get().to_be()));
        let [stale_sends, stale_receives] = listed.is_tail_stale.each_ref().map(is_set);
        Self {
            id,
            // These are the numbers of `ibv_qp_type` and `ibv_qp_state`.
            transport: match listed.qp_type.get() {
                2 => Transport::Rc,
                4 => Transport::Ud,
                9 => Transport::XrcSend,
                _ => Transport::XrcRecv,
            },
            state: match listed.state.get() {
                0 => State::Reset,
                1 => State::Init,
                2 => State::Rtr,
                3 => State::Rts,
                4 => State::Sqd,
                _ => State::Err,
            },
            peer: nonzero(listed.peer.get()).map(|qp| Peer {
                address: Ipv6Addr::from(first << 64 | last).to_canonical(),
                qp,
            }),
            sends: Queue::new(&listed.sends, stale_sends),
            receives: nonzero(listed.receives.depth.get())
                .map(|_| Queue::new(&listed.receives, stale_receives)),
            awaits_completion: Some(false),
            refused_posts: listed.refused_posts.get(),
            last_error: is_set(&listed.error_status).then(|| Failure {
                status: CqeStatus(listed.error_status.get()),
                vendor_err: listed.error_detail.get(),
                is_receive: is_set(&listed.error_is_receive),
                wr_id: Some(listed.error_wr_id.get()),
            }),
            dca: match listed.dca.get() {
                _ if is_set(&listed.waiting_posts) => Dca::Waiting,
                registry::dca::DETACHED => Dca::Detached,
                registry::dca::ATTACHED => Dca::Attached,
                _ => Dca::Off,
            },
            send_cq: nonzero(listed.send_cq.get()),
            recv_cq: nonzero(listed.recv_cq.get()),
            srq: nonzero(listed.srq.get()),
            send_ring: listed.send_ring.get(),
            signals_all: is_set(&listed.signals_all),
        }
    }
}

impl Snapshot {
    pub(super) fn new(totals: &registry::Totals) -> Self {
        Self {
            totals: Totals {
                error_completions: totals.errors.get(),
                flushed_completions: totals.flushes.get(),
                refused_posts: totals.refused_posts.get(),
                dca_attaches: totals.dca_attaches.get(),
                dca_waits: totals.dca_waits.get(),
                dca_failures: totals.dca_failures.get(),
            },
            ..Self::default()
        }
    }

    /// Adds the object of a listing, unless that makes no sense.
    pub(super) fn add(&mut self, listing: &[u8]) -> Option<()> {
        fn read<T: FromBytes>(bytes: &[u8]) -> Option<T> {
            T::read_from_prefix(bytes).ok().map(|(listed, _)| listed)
        }
        let header: Header = read(listing)?;
        let id = |context: &registry::U32, number: &registry::U32| Identity {
            serial: header.serial.get(),
            context: context.get(),
            device: String::new(),
            number: number.get(),
        };
        match header.kind.get() {
            registry::Context::KIND => self.contexts.push(Context::new(read(listing)?)),
            registry::Qp::KIND => {
                let it: registry::Qp = read(listing)?;
                self.qps.push(Qp::new(id(&it.context, &it.number), &it));
            }
            registry::Cq::KIND => {
                let it: registry::Cq = read(listing)?;
                self.cqs.push(Cq {
                    id: id(&it.context, &it.number),
                    depth: it.depth.get(),
                    fill: 0,
                    polled: 0,
                    is_armed: is_set(&it.is_armed),
                    listing: it,
                });
            }
            registry::Srq::KIND => {
                let it: registry::Srq = read(listing)?;
                self.srqs.push(Srq {
                    id: id(&it.context, &it.number),
                    receives: Queue::new(&it.receives, false),
                    refused_posts: it.refused_posts.get(),
                });
            }
            _ => return None,
        }
        Some(())
    }

    /// Keeps the objects whose listing `remains`.
    pub(super) fn keep(&mut self, remains: impl Fn(u32) -> bool) {
        self.contexts.retain(|it| remains(it.serial));
        self.qps.retain(|it| remains(it.id.serial));
        self.cqs.retain(|it| remains(it.id.serial));
        self.srqs.retain(|it| remains(it.id.serial));
    }

    /// Puts the oldest objects first, and has each name its device, CQs and SRQ.
    pub(super) fn link(&mut self) {
        self.qps.sort_by_cached_key(|it| it.id.serial);
        self.cqs.sort_by_cached_key(|it| it.id.serial);
        self.srqs.sort_by_cached_key(|it| it.id.serial);
        let queues = (self.cqs.iter().map(|it| &it.id)).chain(self.srqs.iter().map(|it| &it.id));
        let numbers: HashMap<u32, u32> = queues.map(|id| (id.serial, id.number)).collect();
        for qp in &mut self.qps {
            for link in [&mut qp.send_cq, &mut qp.recv_cq, &mut qp.srq] {
                *link = link.and_then(|serial| numbers.get(&serial).copied());
            }
        }
        let devices: HashMap<u32, &str> = self
            .contexts
            .iter()
            .map(|it| (it.serial, &*it.device))
            .collect();
        let ids = (self.qps.iter_mut().map(|it| &mut it.id))
            .chain(self.cqs.iter_mut().map(|it| &mut it.id))
            .chain(self.srqs.iter_mut().map(|it| &mut it.id));
        // A forked child does not list a context that it has inherited.
        ids.for_each(|id| id.device = (*devices.get(&id.context).unwrap_or(&"inherited")).into());
    }

    /// Whether the process has no object of its own. A forked child may have some on an inherited context.
    pub fn is_empty(&self) -> bool {
        self.contexts.is_empty()
            && self.qps.is_empty()
            && self.cqs.is_empty()
            && self.srqs.is_empty()
    }

    /// The serial numbers of the contexts whose device has been reset or removed.
    pub fn gone(&self) -> HashSet<u32> {
        let gone = self.contexts.iter().filter(|context| context.is_gone);
        gone.map(|context| context.serial).collect()
    }

    pub fn pools(&self) -> impl Iterator<Item = &Pool> {
        self.contexts.iter().flat_map(|context| &context.pool)
    }

    /// The bytes of rings that its DCA pools do without.
    pub fn dca_saves(&self) -> u64 {
        total(self.pools().map(|pool| pool.saved))
    }

    pub fn footprint(&self) -> Footprint {
        let bytes = |queue: &Queue| u64::from(queue.ring_bytes);
        let ordinary = self
            .qps
            .iter()
            .filter(|qp| qp.dca == Dca::Off)
            .map(|qp| bytes(&qp.sends));
        let pools = self.pools().map(|pool| pool.size);
        let receives = (self.qps.iter().flat_map(|qp| &qp.receives))
            .chain(self.srqs.iter().map(|srq| &srq.receives));
        let cq_bytes = |cq: &Cq| u64::from(cq.depth) * u64::from(cq.listing.entry_bytes.get());
        Footprint {
            send_rings: total(ordinary.chain(pools)),
            receive_rings: total(receives.map(bytes)),
            cqs: total(self.cqs.iter().map(cq_bytes)),
            regions: total(self.contexts.iter().map(|it| it.region_bytes)),
        }
    }
}
