//! A QP's state: changing it, asking for it, and learning that it has failed.
//!
//! The device flushes only what software tells it of. So the kernel is asked to move a failed QP to
//! the error state, where it reads both heads from the record, and asked again after each post.

use std::ffi::c_int;

use hns_kernel_abi::hns::{ModifyQpResp, TC_MODE_DSCP};

use super::{QueuePair, RECEIVE_RECORD, SEND_RECORD};
use crate::abi::{QpAttr, QpInit, qp_mask, qp_state, qp_type};
use crate::errno::Result;
use crate::sync::{Held, Relaxed};

/// `IBV_MTU_256` is 1, and each step doubles it.
const MTU_UNIT: u32 = 128;
const LARGEST_MTU_CODE: u32 = 5;

impl QueuePair {
    #[inline(always)]
    pub(super) fn state(&self) -> u32 {
        self.state.load(Relaxed)
    }

    #[inline(always)]
    pub(super) fn has_failed(&self) -> bool {
        self.state() == qp_state::ERR
    }

    pub(super) fn enter(&self, state: u32) {
        self.state.store(state, Relaxed);
        self.verbs.qp_ex.qp_base.state.store(state, Relaxed);
        self.sq.queue.close();
        self.rq.queue.close();
    }

    fn hold_queues(&self) -> [Held<'_>; 2] {
        [self.sq.queue.lock.hold(), self.rq.queue.lock.hold()]
    }

    /// The kernel refuses a command while an attach or a detach of the same QP is under way.
    pub(super) fn hold_commands(&self) -> Option<Held<'_>> {
        self.borrower
            .as_ref()
            .map(|borrower| borrower.commands.hold())
    }

    fn send_modify(&self, attr: &QpAttr, mask: c_int) -> Result<ModifyQpResp> {
        let _held = self.hold_commands();
        self.context.log.kernel(
            "modify_qp",
            self.context.library.modify_qp(&self.verbs, attr, mask),
        )
    }

    pub fn modify(&self, attr: &QpAttr, mask: c_int) -> Result<()> {
        let state = (mask & qp_mask::STATE != 0).then_some(attr.qp_state);
        if let Some(state @ (qp_state::ERR | qp_state::RESET)) = state {
            return self.stop(attr, mask, state);
        }
        let reply = self.send_modify(attr, mask)?;
        let _held = self.hold_queues();
        if state == Some(qp_state::RTR) {
            self.sq.by_dscp.set(reply.tc_mode == TC_MODE_DSCP);
            if self.sq.by_dscp.get() {
                self.set_service_level(reply.priority);
            }
            if let Some(borrower) = &self.borrower {
                borrower.slot.store(reply.dcan, Relaxed);
            }
        }
        if mask & qp_mask::AV != 0 && !self.sq.by_dscp.get() {
            self.set_service_level(attr.ah_attr.sl);
        }
        if mask & qp_mask::QKEY != 0 {
            self.sq.qkey.set(attr.qkey);
        }
        if mask & qp_mask::PATH_MTU != 0 && self.sq.kind != qp_type::UD {
            // The device sends inline data as one packet.
            self.limit_inline(MTU_UNIT << attr.path_mtu.min(LARGEST_MTU_CODE));
        }
        // A poller may have seen the QP fail since the kernel answered.
        if let (Some(state), false) = (state, self.has_failed()) {
            self.enter(state);
        }
        Ok(())
    }

    /// Moves to the error or the reset state. No post comes between the kernel's change and ours.
    fn stop(&self, attr: &QpAttr, mask: c_int, state: u32) -> Result<()> {
        {
            let _held = self.hold_queues();
            self.send_modify(attr, mask)?;
            self.enter(state);
            self.surrender_ring();
        }
        if state == qp_state::RESET {
            self.forget_completions();
            let _held = self.hold_queues();
            self.rewind_send_queue();
            self.rq.queue.rewind();
            self.record.set::<SEND_RECORD>(0);
            self.record.set::<RECEIVE_RECORD>(0);
            if self.borrower.is_some() {
                self.sq.queue.release_ids();
                self.rq.queue.release_ids();
            }
        }
        Ok(())
    }

    pub fn query(&self, attr: &mut QpAttr, mask: c_int, init: &mut QpInit) -> Result<()> {
        self.send_query(attr, mask, init)?;
        (attr.cap, init.cap) = (self.granted, self.granted);
        if mask & qp_mask::STATE != 0 && attr.qp_state == qp_state::ERR && !self.has_failed() {
            self.check_for_failure();
        }
        Ok(())
    }

    fn send_query(&self, attr: &mut QpAttr, mask: c_int, init: &mut QpInit) -> Result<()> {
        let _held = self.hold_commands();
        self.context.log.kernel(
            "query_qp",
            self.context.library.query_qp(&self.verbs, attr, mask, init),
        )
    }

    pub(super) fn kernel_says_failed(&self) -> bool {
        let (mut attr, mut init) = (QpAttr::default(), QpInit::default());
        self.send_query(&mut attr, qp_mask::STATE, &mut init)
            .is_ok()
            && attr.qp_state == qp_state::ERR
    }

    /// Acts on a completion that says the QP has stopped.
    #[cold]
    pub fn fail(&self) {
        self.fail_if(|| true);
    }

    /// Acts on news of a failure that may be older than the QP's last reset.
    pub fn check_for_failure(&self) {
        self.fail_if(|| self.kernel_says_failed());
    }

    fn fail_if(&self, confirm: impl FnOnce() -> bool) {
        if self.has_failed() || self.sq.kind == qp_type::XRC_RECV {
            return;
        }
        let _held = self.hold_queues();
        // In the reset state, the news is about to be removed from the CQ.
        let live = !matches!(self.state(), qp_state::RESET | qp_state::ERR);
        if live && (self.closing.load(Relaxed) || confirm()) {
            self.enter(qp_state::ERR);
            self.flush();
            self.surrender_ring();
        }
    }

    /// Has the device complete, as flushed, everything posted so far. The caller holds a queue's
    /// lock, or a reset could come first and the QP's next connection be failed.
    #[cold]
    pub(super) fn flush(&self) {
        let _held = self.hold_commands();
        self.send_flush();
    }

    /// A failure is only logged: the requests have been accepted, and the device is then gone.
    pub(super) fn send_flush(&self) {
        if !self.closing.load(Relaxed) {
            let mut attr = QpAttr::default();
            attr.qp_state = qp_state::ERR;
            let _ = self.context.log.kernel(
                "flushing",
                self.context
                    .library
                    .modify_qp(&self.verbs, &attr, qp_mask::STATE),
            );
        }
    }
}
