//! What DCA saves a process, what it would save if it were on, and why some QPs cannot use it.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context as _, Result};
use hns_kernel_abi::dca::Obstacle;
use serde::Serialize;

use super::findings::is_stalled;
use super::same;
use crate::installation::Installation;
use crate::snapshot::{Context, Dca, Qp, Registry, Snapshot, Transport};
use crate::status::{self, Card};
use crate::verbs::{self, Device, DeviceList, Pool};

/// A `wr_id` for each slot goes with the ring.
const ID_BYTES: u64 = 8;

/// Which QPs a device's DCA serves.
enum Support {
    Full,
    WithoutReceiveQueue,
    /// None, for this reason.
    Lacking(String),
}

impl Support {
    /// Asks by opening the device with a pool.
    fn of(device: Device<'_>) -> Result<Self> {
        let context = status::open_if_hns(device)?.context("another vendor's")?;
        let card = Card::gather(device, &context)?;
        let with_pool = context.reopen_with_dca(device, Pool::default());
        // Any other failure is this process's own, such as its limit on locked memory.
        let is_lacking = card.is_hip08()
            || (with_pool.as_ref())
                .is_err_and(|error| error.raw_os_error() == Some(libc::EOPNOTSUPP));
        if let Some(why) = card.dca_obstacle.filter(|_| is_lacking) {
            return Ok(Self::Lacking(why));
        }
        let _with_pool = with_pool?;
        let own = Registry::of(std::process::id())?.list()?;
        let keeps_receives = own.pools().any(|pool| pool.keeps_receives);
        Ok(match keeps_receives {
            true => Self::Full,
            false => Self::WithoutReceiveQueue,
        })
    }
}

/// The support of each device that this process can open, by its name.
pub struct Devices(HashMap<String, Support>);

impl Devices {
    pub fn probe() -> Self {
        let all = || {
            verbs::prefer(&Installation::find()?.library())?;
            let list = DeviceList::get()?;
            let named = |device: Device<'_>| Some((device.name(), Support::of(device).ok()?));
            anyhow::Ok(list.devices().filter_map(named).collect())
        };
        Self(all().unwrap_or_default())
    }
}

#[derive(Default, Serialize)]
pub struct Saving {
    /// Whether any context has a pool, and the bytes of rings and `wr_id`s that the pools save now.
    pub is_on: bool,
    pub saves: u64,
    /// The bytes that it would save on the QPs that could use it, and do not.
    pub would_save: u64,
    /// Whether that assumes our driver on HIP09, since a device could not be asked.
    pub assumes_support: bool,
    /// The QPs that use it or could: those that have posted nothing between the snapshots, and the others.
    pub idle_qps: usize,
    pub busy_qps: usize,
    /// How many QPs cannot use it, for each reason.
    pub obstacles: BTreeMap<String, usize>,
}

/// The rings of one context's QPs that could use DCA, in bytes.
#[derive(Default)]
struct Candidates {
    idle: u64,
    busy: u64,
    largest: u64,
}

impl Candidates {
    fn saved(&self) -> u64 {
        // A pool always has room for its largest ring.
        let spare = self.largest.saturating_sub(self.busy);
        self.idle.saturating_sub(spare)
    }
}

/// Why a QP cannot use DCA, if it cannot.
fn obstacle(qp: &Qp, context: Option<&Context>, support: Option<&Support>) -> Option<String> {
    let (keeps_receives, limit) = match (context.map(|it| &it.pool), support) {
        _ if !matches!(qp.transport, Transport::Rc | Transport::XrcSend) => {
            return Some("only RC and XRC send QPs can".into());
        }
        (None, _) => return Some("the context is the parent process's".into()),
        (Some(Some(pool)), _) => (pool.keeps_receives, pool.limit),
        (_, Some(Support::Lacking(why))) => return Some(why.clone()),
        (_, Some(Support::WithoutReceiveQueue)) => (false, u64::MAX),
        (_, Some(Support::Full) | None) => (true, u64::MAX),
    };
    let receives = qp.receives.as_ref().map_or(0, |queue| queue.ring_bytes);
    let ring = qp.sends.ring_bytes.into();
    let why = match Obstacle::of(ring, receives.into(), keeps_receives, limit)? {
        Obstacle::ReceiveQueue => {
            "this kernel driver cannot detach the ring of a QP with a receive queue; an SRQ avoids that"
        }
        Obstacle::TooLarge => "the QP's rings have over 4 MiB",
        Obstacle::OverLimit => "the ring is larger than HNS_DCA_MAX_SIZE",
    };
    Some(why.into())
}

impl Saving {
    pub fn between(earlier: &Snapshot, now: &Snapshot, devices: &Devices) -> Self {
        let contexts: HashMap<u32, &Context> =
            now.contexts.iter().map(|it| (it.serial, it)).collect();
        let mut candidates = HashMap::<u32, Candidates>::new();
        let mut saving = Self {
            is_on: now.pools().next().is_some(),
            saves: now.dca_saves(),
            ..Self::default()
        };
        for qp in &now.qps {
            let context = contexts.get(&qp.id.context).copied();
            let support = devices.0.get(&qp.id.device);
            if let Some(why) = obstacle(qp, context, support) {
                *saving.obstacles.entry(why).or_default() += 1;
                continue;
            }
            let before = same(&earlier.qps, qp.id.serial, |it| it.id.serial);
            let is_idle = before.is_some_and(|before| {
                before.sends.posted == qp.sends.posted && !is_stalled(before, qp)
            });
            saving.idle_qps += usize::from(is_idle);
            saving.busy_qps += usize::from(!is_idle);
            let ids = ID_BYTES * u64::from(qp.sends.depth);
            if qp.dca == Dca::Detached {
                saving.saves = saving.saves.saturating_add(ids);
            } else if qp.dca == Dca::Off {
                let rings = candidates.entry(qp.id.context).or_default();
                let bytes = u64::from(qp.sends.ring_bytes);
                match is_idle {
                    true => rings.idle += bytes + ids,
                    false => rings.busy += bytes,
                }
                rings.largest = rings.largest.max(bytes);
                saving.assumes_support |=
                    support.is_none() && context.is_some_and(|it| it.pool.is_none());
            }
        }
        saving.would_save = candidates.values().map(Candidates::saved).sum();
        saving
    }
}
