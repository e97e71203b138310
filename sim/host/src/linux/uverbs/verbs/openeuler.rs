//! DCA as openEuler's driver has it, on top of ours: `--enable openeuler-dca`.
//!
//! Our driver never hears of a DETACH, so it frees nothing on demand. Instead each context has one
//! timer, which every DETACH starts again, and so does the end of any DCA QP's connection.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use hns_core::Result;
use hns_core::verbs::QpState;
use hns_device::{Violation, ViolationKind};
use hns_kernel_abi::hns::{ModifyQpResp, qp_cap};
use hns_sim_protocol::FileId;
use parking_lot::Mutex;

use super::dca::Chunk;
use super::qp::Shared;
use crate::linux::clock::Clock;
use crate::linux::uverbs::Call;
use crate::platform::{Card, Native};

const AGEING: Duration = Duration::from_secs(1);
/// Keeps the timer thread from spinning on a clock that has stopped just short of a deadline.
const SHORTEST_WAIT: Duration = Duration::from_millis(1);

#[derive(Default)]
struct Context {
    due: Duration,
    /// By number: each QP that has sent DETACH, and the index that it gave.
    detached: BTreeMap<u32, (Weak<Shared>, u32)>,
    /// The handle of each key's latest chunk.
    chunks: HashMap<u64, u32>,
    /// The driver's list of chunks, by id. A new chunk takes the first vacant place, or else one in front.
    list: Vec<Option<u32>>,
}

pub struct OpenEulerDca {
    contexts: Mutex<HashMap<FileId, Context>>,
    /// The timers run on the provider's clock, since the provider predicts when they run out.
    clock: Arc<Clock>,
}

impl OpenEulerDca {
    pub fn new(clock: Arc<Clock>) -> Self {
        Self {
            contexts: Mutex::default(),
            clock,
        }
    }

    pub fn forget(&self, file: FileId) {
        self.contexts.lock().remove(&file);
    }

    fn restart_timer(&self, call: &Call, context: &mut Context) {
        context.due = self.clock.now() + AGEING;
        call.card().alarm().set(call.card().now() + AGEING);
    }

    fn with<T>(&self, call: &Call, act: impl FnOnce(&mut Context) -> T) -> T {
        act(self.contexts.lock().entry(call.file.id).or_default())
    }

    pub fn register(&self, call: &Call, id: u32, key: u64, handle: u32) {
        self.with(call, |context| {
            context.chunks.insert(key, handle);
            match context.list.iter_mut().find(|place| place.is_none()) {
                Some(vacant) => *vacant = Some(id),
                None => context.list.insert(0, Some(id)),
            }
        });
    }

    /// That driver never refuses, and unpins a chunk even under a ring. Ours keeps such pages pinned, so
    /// without this violation the model would notice nothing.
    pub fn deregister(&self, call: &Call, chunk: &Chunk, handle: u32) {
        self.with(call, |context| {
            let place = context.list.iter_mut().find(|it| **it == Some(chunk.id()));
            place.map(Option::take)
        });
        if chunk.deregister().is_err() {
            call.card().report_violation(Violation {
                kind: ViolationKind::RingOwnership,
                message: format!("DEREG of DCA chunk {handle} unpins a page of a QP's ring"),
            });
        }
    }

    /// A QP that has not aged yet keeps its old ring. Returns the chunks in the order in which any
    /// other QP gets their free pages.
    pub fn attach(&self, call: &Call, qp: &Shared) -> Vec<u32> {
        self.with(call, |context| {
            context.detached.remove(&qp.qp.number());
            context.list.iter().flatten().copied().collect()
        })
    }

    pub fn detach(&self, call: &Call, qp: &Arc<Shared>, sq_index: u32) {
        self.with(call, |context| {
            let offer = (Arc::downgrade(qp), sq_index);
            context.detached.insert(qp.qp.number(), offer);
            self.restart_timer(call, context);
        });
    }

    /// The QP is failed, reset or destroyed.
    pub fn stop(&self, call: &Call, qp: &Shared) {
        if qp.granted & qp_cap::DCA_ATTACH != 0 {
            self.with(call, |context| {
                context.detached.remove(&qp.qp.number());
                self.restart_timer(call, context);
            });
        }
    }

    pub fn modify(
        &self,
        call: &Call,
        shared: &Shared,
        modify: impl FnOnce() -> Result<ModifyQpResp>,
    ) -> Result<ModifyQpResp> {
        let qp = &shared.qp;
        // A QP in ERR that has a ring was failed by the kernel, which then never frees the pages.
        let leaked = qp
            .dca_query(0)
            .ok()
            .filter(|_| qp.state() == QpState::Error);
        let reply = modify()?;
        if matches!(qp.state(), QpState::Error | QpState::Reset) {
            self.stop(call, shared);
        }
        // Our driver can hold back only a whole chunk, and only one that no other QP uses.
        let handle = leaked.and_then(|run| self.with(call, |it| it.chunks.get(&run.key).copied()));
        if let Some(Ok(chunk)) = handle.map(|handle| call.handles().read::<Chunk>(handle)) {
            let _ = chunk.deregister();
        }
        Ok(reply)
    }

    /// Before a reset that driver replaces a process's mappings with zeros, while the device still
    /// has the rings. No command of the context's may be running.
    pub fn revoke_status(&self, context: &hns_core::Context<Native>) {
        let _no_ageing = self.contexts.lock();
        if let Some(status) = context.dca_status() {
            status.revoke();
        }
    }

    /// Frees the rings of the contexts whose timer has run out. A QP that is busy waits another turn.
    pub fn age(&self, card: &Card) {
        for context in self.contexts.lock().values_mut() {
            let now = self.clock.now();
            if context.due <= now {
                context.detached.retain(|_, (qp, sq_index)| {
                    qp.upgrade()
                        .is_some_and(|it| it.qp.dca_release(*sq_index).is_err())
                });
                context.due = now + AGEING;
            }
            if !context.detached.is_empty() {
                card.alarm()
                    .set(card.now() + (context.due - now).max(SHORTEST_WAIT));
            }
        }
    }
}
