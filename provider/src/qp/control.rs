//! A QP's state: changing it, asking for it, and learning that it has failed.
//!
//! The device flushes only what software tells it of. So the kernel is asked to move a failed QP to
//! the error state, where it reads both heads from the record, and asked again after each post.
//!
//! The send queue's head thus reaches the device both by doorbell and by command, and a doorbell must not follow
//! the flush that covers it. So the first flush waits for a post that is about to ring, and no later post rings.
//!
//! Every command for the QP is sent under the control lock. So no flush can come after a reset, and
//! no command overlaps an ATTACH or a DETACH, for which the kernel would refuse it.

use std::mem::MaybeUninit;
use std::num::NonZeroU32;

use hns_hw::cqe::CqeStatus;
use hns_kernel_abi::dca::NO_SLOT;
use hns_kernel_abi::hns::{ModifyQpResp, TC_MODE_DSCP};

use super::Qp;
use crate::abi::{QpAttr, QpInit, QpMask, QpState, QpType};
use crate::context::Context;
use crate::cq::{Side, WorkQueueOwner};
use crate::errno::Result;
use crate::memory::Record;
use crate::probes::probe;
use crate::queue::SharedFlags;
use crate::sync::{QueueLock, Relaxed, fence};

/// `IBV_MTU_256` is 1, and each step doubles it.
const MTU_UNIT: u16 = 128;
const LARGEST_MTU_CODE: u32 = 5;

pub struct Control {
    /// The state as far as we know it. The application's copy is not trusted.
    state: QpState,
    /// How many resets are under way.
    resetting: u32,
    /// How many resets have finished. A queue that has seen fewer must start again from empty.
    pub resets: u64,
    /// Set while the kernel destroys the QP, after which its handle may name another.
    pub closing: bool,
    pub path: Path,
    /// The remote QP's number, of which Linux 5.10's query gives only the lowest byte.
    peer: Option<NonZeroU32>,
    /// The QP's place in DCA's status area, from RTR on.
    pub status_slot: u32,
    /// Whether the send queue has to drop its view of a DCA ring before it goes on.
    pub view_revoked: bool,
    /// By [`Side`], the first request that a flush in software may complete. `None` from a reset until
    /// that queue has started again from empty.
    pub flush_from: [Option<u64>; 2],
}

/// What the send queue needs of the QP's attributes.
#[derive(Clone, Copy, Default)]
pub struct Path {
    pub service_level: u8,
    /// Whether the kernel has picked the service level.
    by_dscp: bool,
    pub qkey: u32,
    pub mtu: Option<u16>,
}

impl Control {
    pub fn new() -> Self {
        Self {
            state: QpState::RESET,
            resetting: 0,
            resets: 0,
            closing: false,
            path: Path::default(),
            peer: None,
            status_slot: NO_SLOT,
            view_revoked: false,
            flush_from: [Some(0); 2],
        }
    }

    /// The state by which posts are judged.
    pub fn state(&self) -> QpState {
        if self.resetting == 0 {
            self.state
        } else {
            QpState::RESET
        }
    }

    /// Whether a reset or a destroy has released the control half-way.
    pub fn is_changing(&self) -> bool {
        self.closing || self.resetting != 0
    }

    /// Notes what the kernel has accepted.
    fn record(&mut self, attr: &QpAttr, mask: QpMask, reply: &ModifyQpResp) {
        let path = &mut self.path;
        if target(attr, mask) == Some(QpState::RTR) {
            path.by_dscp = reply.tc_mode == TC_MODE_DSCP;
            if path.by_dscp {
                path.service_level = reply.priority;
            }
            self.status_slot = reply.dcan;
        }
        if mask.contains(QpMask::AV) && !path.by_dscp {
            path.service_level = attr.ah_attr.sl;
        }
        if mask.contains(QpMask::DEST_QPN) {
            self.peer = NonZeroU32::new(attr.dest_qp_num);
        }
        if mask.contains(QpMask::QKEY) {
            path.qkey = attr.qkey;
        }
        if mask.contains(QpMask::PATH_MTU) {
            path.mtu = Some(MTU_UNIT << attr.path_mtu.min(LARGEST_MTU_CODE));
        }
    }
}

/// Whether a post in `state` reaches the device, if the queue takes it at all.
pub fn is_working(state: QpState) -> bool {
    !matches!(state, QpState::RESET | QpState::ERR)
}

fn target(attr: &QpAttr, mask: QpMask) -> Option<QpState> {
    mask.contains(QpMask::STATE).then_some(attr.qp_state)
}

impl<T> QueueLock<T, SharedFlags> {
    /// Sets the flag. Returns whether the heavy fence is needed: it was clear, and a post may be under way.
    fn set_state_changed(&self) -> bool {
        self.shared.set_state_changed() && !self.is_idle()
    }
}

impl Qp {
    /// Tells the queues that the QP's state is about to change. From now on each post either has its
    /// head in the record already, or will come for the control lock.
    ///
    /// The receive queue is told only if the QP is `stopping`. In the reset state its flag stays set anyway.
    pub(super) fn notify_queues(&self, _held: &mut Control, stopping: bool) {
        if self.sq.set_state_changed() | (stopping && self.rq.set_state_changed()) {
            // This thread sets `state_changed`, and then has the kernel read the record. A poster stores the
            // record, and then reads the flag. Without the fence each could miss the other's store, and the
            // poster's request would never be flushed.
            fence::heavy();
        }
        self.sq.shared.close_run();
        if stopping {
            self.rq.shared.close_run();
        }
    }

    /// Tells the queues that the QP is about to be flushed, and waits for a post that could still ring.
    /// A post that is waiting for the control cannot: it will find the QP failed.
    ///
    /// The caller is not in a post of this QP. Nobody waits for a single-threaded lock, as in
    /// C libhns. That post's late doorbell is then for requests that this flush leaves out.
    fn stop_doorbells(&self, held: &mut Control) {
        self.notify_queues(held, true);
        self.sq.wait_for_call_unless(|| self.sq.shared.is_waiting());
    }

    fn set_state(&self, control: &mut Control, state: QpState) {
        control.state = state;
        self.listing.state.set(state.0 as u8);
        self.verbs.qp_ex.qp_base.state.store(state.0, Relaxed);
    }

    fn send_modify(
        &self,
        control: &mut Control,
        verb: &str,
        attr: &QpAttr,
        mask: QpMask,
    ) -> Result<ModifyQpResp> {
        let Context { library, log, .. } = &*self.context;
        // SAFETY: the QP exists: the application has named it, or `flush_if_failed` has checked `closing`.
        let command = || unsafe { library.modify_qp(&self.verbs, attr, mask) };
        let reply = match target(attr, mask) {
            Some(QpState::ERR | QpState::RESET) => {
                // SAFETY: after a success the view is revoked below, while the control is still held.
                let send = unsafe { self.before_stop(control, command) };
                // The kernel has taken any DCA ring, and the slot in the status area.
                send().inspect(|_| {
                    control.view_revoked = self.pool_link.is_some();
                    control.status_slot = NO_SLOT;
                })
            }
            _ => command(),
        };
        log.kernel(verb, reply)
    }

    pub fn modify(&self, attr: &QpAttr, mask: QpMask) -> Result<()> {
        let outcome = match target(attr, mask) {
            Some(QpState::RESET) => self.reset(attr, mask),
            _ => self.change(attr, mask),
        };
        self.context.reclaim_rings();
        outcome
    }

    fn change(&self, attr: &QpAttr, mask: QpMask) -> Result<()> {
        let (mut control, fails) = (
            self.control.lock(),
            target(attr, mask) == Some(QpState::ERR),
        );
        if fails {
            self.stop_doorbells(&mut control);
        } else {
            self.notify_queues(&mut control, false);
        }
        let reply = self.send_modify(&mut control, "modify_qp", attr, mask);
        if fails && reply.is_err_and(|errno| self.context.device_state.is_cause_of(errno)) {
            // The CQs will flush in the device's place, so a program can drain the QP as usual.
            self.set_state(&mut control, QpState::ERR);
            return Ok(());
        }
        let reply = reply?;
        control.record(attr, mask, &reply);
        self.listing
            .peer
            .set(control.peer.map_or(0, NonZeroU32::get));
        if mask.contains(QpMask::AV) {
            let halves = self.listing.peer_gid.iter().zip(attr.ah_attr.grh.dgid);
            halves.for_each(|(place, half)| place.set(half));
        }
        if let Some(state) = target(attr, mask) {
            self.set_state(&mut control, state);
        }
        Ok(())
    }

    fn reset(&self, attr: &QpAttr, mask: QpMask) -> Result<()> {
        let mut control = self.control.lock();
        control.resetting += 1;
        self.notify_queues(&mut control, true);
        drop(control);
        // No doorbell may follow the reset. An open batch rings none before it has checked `state_changed`.
        self.wait_for_posts();

        let mut control = self.control.lock();
        let answer = self.send_modify(&mut control, "modify_qp", attr, mask);
        if answer.is_ok() {
            self.set_state(&mut control, QpState::RESET);
            (control.path.mtu, control.peer) = (None, None);
            self.listing.peer.set(0);
            self.listing
                .is_tail_stale
                .iter()
                .for_each(|flag| flag.set(1));
            control.flush_from = [None; 2];
            // Another thread's reset may have cleared the records, and not yet have cleaned the CQs.
            let (cqs, knows_heads) = (self.cqs(), control.resetting == 1);
            self.send_record.clear();
            self.receive_record.iter().for_each(Record::clear);
            if self.owner_mode {
                // SAFETY: `resetting` makes new posts fail, and `wait_for_posts` has outwaited the others.
                // Under a thread domain, the application does not post during a reset.
                unsafe { self.invalidate_send_ring() };
            }
            // Cleaning takes each CQ's lock, and a poller that holds one may be waiting for the control.
            drop(control);
            cqs.for_each(|(cq, wq, head)| cq.clean(wq, knows_heads.then_some(head)));
            control = self.control.lock();
            control.resets += 1;
            // Until the CQs are clean, another thread may still poll an old error.
            self.listing.error_status.set(0);
        }
        control.resetting -= 1;
        answer.map(drop)
    }

    /// Notes that a queue has started again from empty, after a reset.
    pub(super) fn note_rewind(&self, control: &mut Control, side: Side) {
        control.flush_from[side as usize] = Some(0);
        self.listing.is_tail_stale[side as usize].set(0);
    }

    /// Waits for the posts that other threads have under way, which is not long.
    pub(super) fn wait_for_posts(&self) {
        self.sq.wait_for_call();
        self.rq.wait_for_call();
    }

    pub fn query(
        &self,
        attr: &mut MaybeUninit<QpAttr>,
        mask: QpMask,
        init: &mut MaybeUninit<QpInit>,
    ) -> Result<()> {
        self.context.reclaim_rings();
        let (attr, init) = (attr.write(QpAttr::default()), init.write(QpInit::default()));
        self.fail_if(|control| {
            let answer = self.send_query(control, attr, mask, init);
            (attr.cap, init.cap) = (self.granted, self.granted);
            if let (true, Some(peer)) = (self.context.limits.old_kernel, control.peer) {
                attr.dest_qp_num = peer.get();
            }
            answer.map(|()| target(attr, mask) == Some(QpState::ERR))
        })
    }

    fn send_query(
        &self,
        _held: &Control,
        attr: &mut QpAttr,
        mask: QpMask,
        init: &mut QpInit,
    ) -> Result<()> {
        let Context { library, log, .. } = &*self.context;
        // SAFETY: the QP exists: the application has named it, or the caller has checked `closing`.
        log.kernel("query_qp", unsafe {
            library.query_qp(&self.verbs, attr, mask, init)
        })
    }

    pub(super) fn state_in_kernel(&self, control: &Control) -> Option<QpState> {
        let (mut attr, mut init) = (QpAttr::default(), QpInit::default());
        self.send_query(control, &mut attr, QpMask::STATE, &mut init)
            .ok()?;
        Some(attr.qp_state)
    }

    pub(super) fn kernel_says_failed(&self, control: &Control) -> bool {
        self.state_in_kernel(control) == Some(QpState::ERR)
    }

    /// Acts on an event, which may be older than the QP's last reset. Any thread may call this,
    /// whatever the QP's domain.
    pub fn check_for_failure(&self) {
        let _ = self.fail_if(|control| {
            Ok(self.is_live(control) && (control.closing || self.kernel_says_failed(control)))
        });
    }

    fn fail_if(&self, has_failed: impl FnOnce(&Control) -> Result<bool>) -> Result<()> {
        let mut control = self.control.lock();
        if has_failed(&control)? && self.is_live(&control) {
            self.stop_doorbells(&mut control);
            self.enter_failure(&mut control);
        }
        Ok(())
    }

    /// Whether the QP can still fail. One in RESET cannot: its error completions are about to leave the CQ.
    fn is_live(&self, control: &Control) -> bool {
        self.kind != QpType::XRC_RECV && is_working(control.state)
    }

    /// Moves a QP that the device has stopped to ERR, and flushes it. The caller has notified the queues, and
    /// holds the send queue or has waited for it, so no post is about to ring.
    pub(super) fn enter_failure(&self, control: &mut Control) {
        self.set_state(control, QpState::ERR);
        self.flush_if_failed(control);
    }

    /// Has the device complete, as flushed, everything that is in the record. A failure is only
    /// logged: the requests have been accepted, and the device is then gone.
    pub(super) fn flush_if_failed(&self, control: &mut Control) {
        if control.state == QpState::ERR
            && !control.closing
            && !self.context.device_state.is_stopped()
        {
            probe!(flush, self.context.log, self.number());
            let mut attr = QpAttr::default();
            attr.qp_state = QpState::ERR;
            let _ = self.send_modify(control, "flushing", &attr, QpMask::STATE);
        }
    }
}

impl WorkQueueOwner for Qp {
    fn handle_error(&self, side: Side, wr_id: u64, status: CqeStatus, detail: u8) {
        self.note_error(side, wr_id, status, detail);
        if status.stops_qp() {
            let _ = self.fail_if(|_| Ok(true));
        }
    }

    unsafe fn flush_oldest(&self, side: Side) -> Option<u64> {
        let (wq, record, depth) = match (side, &self.srq) {
            (Side::Receive, Some(attachment)) => return attachment.flush_oldest(),
            (Side::Receive, None) => (
                &self.recv_wq,
                self.receive_record.as_ref()?,
                self.geometry.receive_depth,
            ),
            (Side::Send, _) => (&self.send_wq, &self.send_record, self.geometry.send_depth),
        };
        // An empty poll asks every queue of its CQ, so an idle one answers without the lock.
        (record.head().get() != wq.outstanding.tail() as u16).then_some(())?;
        let control = self.control.lock();
        let first = control.flush_from[side as usize]?;
        // SAFETY: the caller holds the CQ's lock. A queue has ids for the requests that it has published from
        // `first` on. Only a DCA queue frees them early, and it first moves `first`, under the control.
        unsafe {
            wq.outstanding
                .flush_oldest(first, record.head().get(), depth)
        }
    }

    unsafe fn deliver(&self, in_completion: Option<&[u8]>, length: usize) -> CqeStatus {
        // SAFETY: the poller calls this for a completed receive whose slot is not yet free, as required.
        unsafe { self.scatter(in_completion, length) }
    }
}
