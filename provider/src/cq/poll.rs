//! `ibv_poll_cq`. A successful completion is of one of three [kinds](Kind). The code for a kind also takes the
//! simpler ones, but needs more registers. Each function passes the guard to its fallback in a tail call.
//!
//! | Completion | Function | Falls back to |
//! |---|---|---|
//! | the first, if `PLAIN` | `poll_first`, which calls nothing | `poll_special`, `poll_generic` |
//! | the first, if `SRQ_OR_UD` or `INLINE` | `poll_special` | `poll_generic` |
//! | later successes | `poll_successes` | the same with a higher `LAST`, `poll_generic` |
//! | any, also an error or a flush in software | `poll_generic` | |
//! | none | `poll_empty` | `poll_after_checks`, for a dead device and DCA |
//! | any, if the lock is taken or a tracer is attached | `poll_contended` | `poll_first`, unless the CQ is empty |
//!
//! # Safety
//!
//! Every `unsafe fn` here requires that `entry` is *the oldest*: [`Poller::peek`] has returned it under this
//! guard, and it has not been passed since. So the device has completed the request, and its slot is in use.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use hns_hw::cqe::{Cqe, CqeStatus};

use super::ring::Entry;
use super::{Cq, Poller, Side, WorkQueue, decode};
use crate::abi::Wc;
use crate::errno::{Errno, Result};
use crate::probes::{is_traced, probe};
use crate::queue::SrqRing;
use crate::sync::{Acquire, thread_fence};
use crate::{rarely, registry};

/// Any of these bits in a completion's first word makes it not plain.
const STATUS_OR_RQ_INLINE: u32 = (Cqe::STATUS.put(u64::MAX) | Cqe::RQ_INLINE.put(1)) as u32;

type Output<'a> = &'a mut [MaybeUninit<Wc>];

/// A completion whose slot in its queue has been freed.
pub(super) struct Completed {
    pub wr_id: u64,
    pub status: CqeStatus,
    pub datagram: bool,
}

/// What a successful completion needs. The two kinds after `PLAIN` are *special*.
pub(super) type Kind = u8;
const PLAIN: Kind = 0;
/// A receive through an SRQ, or of a datagram.
pub(super) const SRQ_OR_UD: Kind = 1;
/// Any receive with its payload in the CQE.
pub(super) const INLINE: Kind = 2;

/// Why a completion is not plain, and the queue of a special one.
pub(super) enum NotPlain<'a> {
    SrqOrUd(&'a WorkQueue),
    Inline(&'a WorkQueue),
    Other,
}

impl Cq {
    /// Fills `output` from the start. Returns how many completions it got, or a negated `errno`.
    #[inline(always)]
    pub fn poll(&self, output: Output<'_>) -> c_int {
        match output.first().and_then(|_| self.try_lock_to_poll()) {
            Some(poller) => poller.poll_first(output),
            None => self.poll_contended(output),
        }
    }

    #[inline(never)]
    fn poll_contended(&self, output: Output<'_>) -> c_int {
        let poller = output.first().and_then(|_| self.lock_unless_empty());
        let found = poller.map_or(0, |poller| poller.poll_first(output));
        if is_traced!(poll_cq) {
            // SAFETY: the poll has written as many completions as it has found.
            (output.iter().take(found.max(0) as usize))
                .for_each(|wc| self.trace(unsafe { wc.assume_init_ref() }));
        }
        found
    }

    #[cold]
    pub(super) fn trace(&self, wc: &Wc) {
        let halves = |pair: u64| (pair as u32, (pair >> u32::BITS) as u32);
        let ((status, opcode), (detail, length)) =
            (halves(wc._status_opcode), halves(wc._vendor_err_byte_len));
        let ((_, qp), (peer, flags)) = (halves(wc._imm_data_qp_num), halves(wc._src_qp_wc_flags));
        let packet = halves(wc._pkey_index_sl).1;
        probe!(
            poll_cq,
            self.context.log,
            wc.wr_id,
            status,
            opcode,
            flags,
            detail,
            packet,
            qp,
            peer,
            length
        );
    }

    #[cold]
    fn report(&self, entry: Entry<'_>, wr_id: u64, status: CqeStatus) {
        registry::count(|totals| match status {
            CqeStatus::WR_FLUSH_ERR => &totals.flushes,
            _ => &totals.errors,
        });
        let side = match entry.side() {
            Side::Send => "send",
            Side::Receive => "receive",
        };
        let (cq, qp) = (self.number, entry.get(Cqe::LCL_QPN));
        self.context.log.note(format_args!(
            "CQ {cq}: QP {qp}'s {side} with wr_id {wr_id:#x} ended with {status:?}: {:?}",
            entry.decode()
        ));
    }
}

impl<'a> Poller<'a> {
    /// Takes the first completion outside any loop, so that a poll for one needs to save no registers. `output`
    /// is not empty.
    #[inline(always)]
    fn poll_first(mut self, output: Output<'_>) -> c_int {
        let Some(entry) = self.peek() else {
            return self.poll_empty(output);
        };
        // SAFETY: `entry` is fresh from `peek`. If `take_plain` finds it special it stays the oldest, and
        // `output[0]` has been seen to exist.
        unsafe {
            match self.take_plain(entry, &mut output[0]) {
                Ok(()) => self.after_first::<PLAIN>(output),
                Err(NotPlain::SrqOrUd(wq)) => self.poll_special::<SRQ_OR_UD>(output, wq),
                Err(NotPlain::Inline(wq)) => self.poll_special::<INLINE>(output, wq),
                Err(NotPlain::Other) => self.poll_generic(output, 0),
            }
        }
    }

    /// # Safety
    ///
    /// `peek` has found the oldest completion, which is a receive of `wq`, of this kind. `output` is not empty.
    #[inline(never)]
    unsafe fn poll_special<const KIND: Kind>(
        mut self,
        output: Output<'_>,
        wq: &WorkQueue,
    ) -> c_int {
        // SAFETY: the caller has peeked at the oldest completion, found its kind, and seen `output[0]` exist.
        match unsafe { self.take_special::<KIND>(self.oldest(), wq, output.get_unchecked_mut(0)) } {
            Some(()) => self.after_first::<KIND>(output),
            None => self.poll_generic(output, 0),
        }
    }

    #[inline(always)]
    fn after_first<const KIND: Kind>(mut self, output: Output<'_>) -> c_int {
        if output.len() > 1 && (self.is_pending() || self.may_have_to_flush()) {
            return self.poll_successes::<KIND>(output, 1);
        }
        let consumed = self.count(1);
        self.publish(consumed);
        1
    }

    /// Fills `output` from index `done`. The completions before that have been passed, but not yet counted.
    /// It takes the kinds up to `LAST`.
    #[inline(never)]
    fn poll_successes<const LAST: Kind>(mut self, output: Output<'_>, done: usize) -> c_int {
        let (room, mut rest) = (output.len(), output.get_mut(done..).unwrap_or_default());
        while let Some(entry) = rest.first().and_then(|_| self.peek()) {
            let done = room - rest.len();
            // SAFETY: `entry` is fresh from `peek`. If `take_plain` finds it special it stays the oldest.
            let taken = unsafe {
                match self.take_plain(entry, &mut rest[0]) {
                    Ok(()) => Some(()),
                    Err(NotPlain::SrqOrUd(_)) if LAST < SRQ_OR_UD => {
                        return self.poll_successes::<SRQ_OR_UD>(output, done);
                    }
                    Err(NotPlain::Inline(_)) if LAST < INLINE => {
                        return self.poll_successes::<INLINE>(output, done);
                    }
                    Err(NotPlain::SrqOrUd(wq)) => {
                        self.take_special::<SRQ_OR_UD>(entry, wq, &mut rest[0])
                    }
                    Err(NotPlain::Inline(wq)) => {
                        self.take_special::<INLINE>(entry, wq, &mut rest[0])
                    }
                    Err(NotPlain::Other) => None,
                }
            };
            if taken.is_none() {
                self.count(done as u32);
                return self.poll_generic(output, done);
            }
            rest = &mut rest[1..];
        }
        let done = room - rest.len();
        let consumed = self.count(done as u32);
        if done < room && self.may_have_to_flush() {
            return self.poll_generic(output, done);
        }
        self.publish(consumed);
        done as c_int
    }

    /// Writes a plain completion to `wc`, and passes its entry. The caller counts it.
    #[inline(always)]
    unsafe fn take_plain(
        &mut self,
        entry: Entry<'a>,
        wc: &mut MaybeUninit<Wc>,
    ) -> std::result::Result<(), NotPlain<'a>> {
        // SAFETY: `entry` is the oldest, and is passed only once `complete_plain` is done with it.
        unsafe {
            self.complete_plain(
                entry,
                #[inline(always)]
                |side, wr_id| {
                    wc.write(match side {
                        Side::Send => decode::send(entry, wr_id, entry.qpn_if_success()),
                        Side::Receive => decode::receive(entry, wr_id, entry.qpn_if_success()),
                    });
                },
            )?;
            self.pass(entry);
            Ok(())
        }
    }

    /// Writes a special receive of `wq` to `wc`, and passes its entry. The caller counts it.
    #[inline(always)]
    unsafe fn take_special<const KIND: Kind>(
        &mut self,
        entry: Entry<'a>,
        wq: &WorkQueue,
        wc: &mut MaybeUninit<Wc>,
    ) -> Option<()> {
        // SAFETY: `entry` is the oldest, of this kind and `wq`'s, and is passed only once it has been read.
        unsafe {
            let wr_id = self.complete_special::<KIND>(entry, wq)?;
            let wc = wc.write(decode::receive(entry, wr_id, entry.qpn_if_success()));
            if wq.datagram {
                decode::add_sender(entry, wc);
            }
            self.pass(entry);
            Some(())
        }
    }

    #[inline(always)]
    fn poll_empty(mut self, output: Output<'_>) -> c_int {
        match self.count_empty_poll() {
            true => self.poll_after_checks(output),
            false => 0,
        }
    }

    #[inline(never)]
    fn poll_after_checks(self, output: Output<'_>) -> c_int {
        (self.run_idle_checks()).map_or(0, |poller| poller.poll_generic(output, 0))
    }

    #[inline(never)]
    fn poll_generic(mut self, output: Output<'_>, mut done: usize) -> c_int {
        while let Some(wc) = output.get_mut(done) {
            let (entry, completed) = match self.complete_oldest() {
                Ok(Some(found)) => found,
                Ok(None) if self.may_have_to_flush() && self.start_flush_if_gone() => continue,
                Ok(None) => break,
                // Return the good completions first. The next call reports the one that names no queue.
                Err(_) if done != 0 => break,
                Err(errno) => return -self.discard_stray(errno),
            };
            let wc = wc.write(decode::receive(
                entry,
                completed.wr_id,
                entry.get(Cqe::LCL_QPN),
            ));
            if completed.datagram {
                decode::add_sender(entry, wc);
            }
            if completed.status != CqeStatus::SUCCESS {
                wc.fail(completed.status.verbs_status(), entry.get(Cqe::SUB_STATUS));
            }
            // SAFETY: `complete_oldest` returns the oldest entry, or one from `make_entry`.
            unsafe { self.consume(entry) };
            done += 1;
        }
        if done == 0 {
            return self.poll_empty(output);
        }
        self.publish(self.owner().ring.consumed());
        done as c_int
    }

    /// Frees the slot of a plain completion, and gives its side and its `wr_id` to `deliver`.
    #[inline(always)]
    pub(super) unsafe fn complete_plain(
        &self,
        entry: Entry<'a>,
        deliver: impl FnOnce(Side, u64),
    ) -> std::result::Result<(), NotPlain<'a>> {
        if entry.head() & STATUS_OR_RQ_INLINE != 0 {
            rarely();
            return Err(NotPlain::Other);
        }
        // SAFETY: a table keeps its view's buckets, and the CQ's lock is held, so no queue is removed. The
        // device has completed a request of the queue that `entry` names, so that queue's ids stay.
        unsafe {
            let queue = |side| {
                let wq = self.qp_tables[side as usize].find(entry.qpn_if_success());
                wq.ok_or(NotPlain::Other)
            };
            match entry.side() {
                Side::Send => {
                    let outstanding = &queue(Side::Send)?.outstanding;
                    deliver(
                        Side::Send,
                        outstanding.complete_through(entry.get(Cqe::WQE_IDX)),
                    );
                }
                Side::Receive => match queue(Side::Receive)? {
                    wq if entry.get(Cqe::CQE_INLINE) != 0 => return Err(NotPlain::Inline(wq)),
                    wq if wq.is_srq_or_ud => return Err(NotPlain::SrqOrUd(wq)),
                    wq => deliver(Side::Receive, wq.outstanding.complete_next()),
                },
            }
        }
        Ok(())
    }

    /// Frees the slot of `entry`, which must be a receive of `wq` of this kind, after copying any payload to the
    /// receive's first buffer. Returns the `wr_id`, or `None` with nothing done if the slow path is needed.
    #[inline(always)]
    pub(super) unsafe fn complete_special<const KIND: Kind>(
        &self,
        entry: Entry<'a>,
        wq: &WorkQueue,
    ) -> Option<u64> {
        // SAFETY: the CQ's lock is held, so we are the poller. `entry` is the oldest and a success. It completes
        // the SRQ's slot that it names, or else the receive at the tail, and that is freed last.
        unsafe {
            let payload = match KIND {
                INLINE => Some(self.payload(entry)?),
                _ => None,
            };
            if let Some(srq) = wq.srq {
                return srq.try_complete(entry.get(Cqe::WQE_IDX), payload);
            }
            if let Some(payload) = payload {
                let oldest = wq.outstanding.oldest() as u32;
                wq.inline_recv.as_ref()?.0.deliver(oldest, payload)?;
            }
            Some(wq.outstanding.complete_next())
        }
    }

    /// Frees the slot of the oldest completion, delivers its inline payload, and acts on its error.
    /// Drops the completions of a destroyed XRC SRQ, and of an SRQ that software is flushing.
    /// Fails with EIO on a completion that names no queue of this CQ.
    #[inline(always)]
    pub(super) fn complete_oldest(&mut self) -> Result<Option<(Entry<'a>, Completed)>> {
        let cq = self.owner();
        while let Some(entry) = self.peek() {
            let (side, number) = (entry.side(), entry.get(Cqe::LCL_QPN));
            let view = &mut self.qp_tables[side as usize];
            // SAFETY: the view at `side` is this table's, and the CQ's lock is held, so no queue is removed.
            let wq = unsafe { cq.qp_tables[side as usize].find(view, number) };
            // SAFETY: `entry` is fresh from `peek`, and the queue or SRQ was found by the number in it.
            let completed = unsafe {
                match (wq, side) {
                    (Some(wq), _) => self.complete_on(wq, entry),
                    (None, Side::Send) if cq.ring.is_abandoned() => return Ok(self.flush_one()),
                    (None, Side::Send) => return Err(Errno::EIO),
                    (None, Side::Receive) => {
                        let complete = |srq: &SrqRing| self.complete_on_srq(srq, entry, false);
                        cq.xrc_srqs
                            .with(entry.get(Cqe::XRC_SRQN), complete)?
                            .flatten()
                    }
                }
            };
            let Some(completed) = completed else {
                // SAFETY: `entry` is the oldest, and the device's: an abandoned ring has returned above.
                let consumed = unsafe { self.consume(entry) };
                self.publish(consumed);
                continue;
            };
            if completed.status != CqeStatus::SUCCESS {
                cq.report(entry, completed.wr_id, completed.status);
                if let Some(qp) = wq.and_then(WorkQueue::owner) {
                    let detail = entry.get(Cqe::SUB_STATUS) as u8;
                    qp.handle_error(side, completed.wr_id, completed.status, detail);
                }
            }
            return Ok(Some((entry, completed)));
        }
        Ok(None)
    }

    /// Frees the slot of a completion of any kind. `entry` must name `wq`.
    #[inline(always)]
    unsafe fn complete_on(&self, wq: &WorkQueue, entry: Entry<'a>) -> Option<Completed> {
        let (outstanding, datagram) = (&wq.outstanding, wq.datagram);
        // SAFETY: `entry` is the oldest and names `wq`, so the device has completed a request of `wq` or of
        // its SRQ, and the ids stay. A payload is delivered before its slot is freed.
        unsafe {
            let (status, wr_id) = match (wq.side, wq.srq) {
                (Side::Send, _) => (
                    status(entry),
                    outstanding.complete_through(entry.get(Cqe::WQE_IDX)),
                ),
                (Side::Receive, Some(srq)) => return self.complete_on_srq(&srq, entry, datagram),
                (Side::Receive, None) => {
                    let length = entry.get(Cqe::BYTE_CNT) as usize;
                    let deliver = |payload| Some(wq.owner()?.deliver(payload, length));
                    (
                        self.deliver_inline(entry, deliver),
                        outstanding.complete_next(),
                    )
                }
            };
            Some(Completed {
                wr_id,
                status,
                datagram,
            })
        }
    }

    /// Frees the slot of a receive. `entry` must name `srq`. Gives `None` if software is flushing the SRQ.
    #[inline(always)]
    unsafe fn complete_on_srq(
        &self,
        srq: &SrqRing,
        entry: Entry<'a>,
        datagram: bool,
    ) -> Option<Completed> {
        let slot = entry.get(Cqe::WQE_IDX);
        Some(Completed {
            // SAFETY: `entry` is the oldest, so the device has completed `slot`, which is only freed below.
            status: unsafe {
                self.deliver_inline(entry, |payload| Some(srq.scatter(slot, payload?)))
            },
            wr_id: srq.complete(slot)?,
            datagram,
        })
    }

    /// Calls `deliver` if the payload arrived inline, and returns the receive's status. `deliver` gets the
    /// bytes if they are in the CQE, and `None` if they are in the WQE. Call this before freeing the
    /// receive's slot, since a poster may then overwrite the list of buffers.
    #[inline(always)]
    unsafe fn deliver_inline<'p>(
        &'p self,
        entry: Entry<'a>,
        deliver: impl FnOnce(Option<&'p [u8]>) -> Option<CqeStatus>,
    ) -> CqeStatus {
        let delivered = match (entry.get(Cqe::CQE_INLINE), entry.get(Cqe::RQ_INLINE)) {
            _ if status(entry) != CqeStatus::SUCCESS => return status(entry),
            (0, 0) => return CqeStatus::SUCCESS,
            (0, _) => deliver(None),
            // SAFETY: `entry` is the oldest, and the first arm has shown it to be a success.
            _ => unsafe { self.payload(entry) }.and_then(|payload| deliver(Some(payload))),
        };
        // The poller reads the receive's entry and then frees its slot, after which the poster overwrites it.
        thread_fence(Acquire);
        delivered.unwrap_or(CqeStatus::LOCAL_LENGTH_ERR)
    }

    /// Drops the oldest completion, which names no queue of ours. Returns `errno`.
    #[cold]
    pub(super) fn discard_stray(&mut self, errno: Errno) -> c_int {
        if let Some(entry) = self.peek() {
            let (cq, fields) = (self.owner(), entry.decode());
            cq.context.log.note(format_args!(
                "CQ {}: a completion names no queue: {fields:?}",
                cq.number
            ));
            // SAFETY: `entry` is fresh from `peek`. It is the device's: an abandoned ring reports no stray.
            let consumed = unsafe { self.consume(entry) };
            self.publish(consumed);
        }
        errno.0
    }
}

#[inline(always)]
fn status(entry: Entry<'_>) -> CqeStatus {
    CqeStatus(entry.get(Cqe::STATUS) as u8)
}
