//! `ibv_start_poll`, `ibv_next_poll`, `ibv_end_poll` and the `ibv_wc_read_*` calls. The CQ's lock is held
//! from a successful start to the end. Each poll takes a plain completion itself, and otherwise falls back to
//! its `*_special` or `*_generic` function.
//!
//! # Safety
//!
//! - `start_poll` requires a live `Cq`. libibverbs passes the CQ in which [`install_ops`] put the function.
//! - `next_poll`, `end_poll`, the readers and `session` also require that the caller has a poll session open
//!   on that CQ, as ibv_create_cq_ex(3) demands, and holds no other guard of it.
//! - `read_special`, `start_special` and `next_special` require that `peek` has found the oldest completion,
//!   and that it is a receive of `wq`, of their [`Kind`].

use std::ffi::c_int;
use std::ptr::NonNull;

use hns_hw::cqe::Cqe;

use super::poll::{INLINE, Kind, NotPlain, SRQ_OR_UD};
use super::ring::Entry;
use super::{Cq, Poller, Polling, WorkQueue, decode};
use crate::abi::{IbvCqEx, PollAttr};
use crate::errno::Errno;
use crate::probes::is_traced;
use crate::sync::{HeldGuard, Relaxed};

type PollSession<'a> = HeldGuard<'a, Cq, Polling>;

/// Makes a reader of the current completion.
macro_rules! reader {
    ($type:ty, $read:expr) => {{
        unsafe extern "C" fn read(cq: NonNull<IbvCqEx>) -> $type {
            let read: fn(Entry<'_>) -> $type = $read;
            // SAFETY: verbs allows `ibv_wc_read_*` only within the caller's poll session.
            read(unsafe { session(cq) }.current())
        }
        Some(read)
    }};
}

/// Installs every reader, whatever `wc_flags` asked for: one that is never called costs nothing.
pub(super) fn install_ops(verbs: &mut IbvCqEx) {
    verbs.start_poll = Some(start_poll);
    verbs.next_poll = Some(next_poll);
    verbs.end_poll = Some(end_poll);
    verbs.read_opcode = reader!(u32, decode::opcode);
    verbs.read_wc_flags = reader!(u32, decode::flags);
    verbs.read_imm_data = reader!(u32, decode::immediate);
    verbs.read_sl = reader!(u8, decode::packet_type);
    verbs.read_cvlan = reader!(u16, decode::vlan);
    verbs.read_vendor_err = reader!(u32, |entry| entry.get(Cqe::SUB_STATUS));
    verbs.read_byte_len = reader!(u32, |entry| entry.get(Cqe::BYTE_CNT));
    verbs.read_qp_num = reader!(u32, |entry| entry.get(Cqe::LCL_QPN));
    verbs.read_src_qp = reader!(u32, |entry| entry.get(Cqe::RMT_QPN));
    // RoCE has no LIDs.
    verbs.read_slid = reader!(u32, |_| 0);
    verbs.read_dlid_path_bits = reader!(u8, |_| 0);
}

#[inline(always)]
unsafe fn session<'a>(cq: NonNull<IbvCqEx>) -> PollSession<'a> {
    // SAFETY: a `Cq` starts with its `ibv_cq_ex`, and the caller's `start_poll` has left the lock held.
    unsafe { PollSession::new(cq.cast().as_ref()) }
}

impl<'a> Poller<'a> {
    /// Makes `entry` the current completion, if it is plain. The caller counts it.
    ///
    /// # Safety
    ///
    /// `entry` is the CQ's oldest, as `peek` has returned it.
    #[inline(always)]
    unsafe fn read_plain(&mut self, entry: Entry<'a>) -> Result<(), NotPlain<'a>> {
        let mut wr_id = 0;
        // SAFETY: `entry` is the oldest, and is passed only once `complete_plain` is done with it.
        unsafe {
            let plain = self.complete_plain(entry, |_, id| wr_id = id);
            plain.map(|()| self.set_current(entry, wr_id, 0))
        }
    }

    /// Makes the oldest completion current and counts it, unless it needs the slow path.
    #[inline(always)]
    unsafe fn read_special<const KIND: Kind>(&mut self, wq: &WorkQueue) -> Option<()> {
        // SAFETY: the caller has peeked at the oldest completion and found its kind. It is passed last.
        unsafe {
            let entry = self.oldest();
            let wr_id = self.complete_special::<KIND>(entry, wq)?;
            self.set_current(entry, wr_id, 0);
        }
        self.count(1);
        Some(())
    }

    /// Makes the oldest completion the current one, whatever it is. Returns an `errno`, or 0.
    #[inline(always)]
    fn read_generic(&mut self) -> c_int {
        match self.complete_oldest() {
            Ok(Some((entry, completed))) => {
                // SAFETY: `complete_oldest` returns the oldest entry, or one from `make_entry`.
                unsafe {
                    self.set_current(entry, completed.wr_id, completed.status.verbs_status())
                };
                self.count(1);
                0
            }
            Ok(None) => Errno::ENOENT.0,
            Err(errno) => self.discard_stray(errno),
        }
    }

    /// # Safety
    ///
    /// `entry` is the oldest that the device has written to this CQ, or comes from `make_entry`.
    #[inline(always)]
    unsafe fn set_current(&mut self, entry: Entry<'a>, wr_id: u64, status: u32) {
        let verbs = &self.owner().verbs;
        verbs.wr_id.store(wr_id, Relaxed);
        verbs.status.store(status, Relaxed);
        // SAFETY: the caller passes the device's oldest entry, or one from `make_entry`.
        unsafe { self.make_current(entry) };
    }

    #[inline(always)]
    fn start_session(mut self) -> c_int {
        let Some(entry) = self.peek() else {
            return match self.count_empty_poll() {
                true => self.start_after_checks(),
                false => Errno::ENOENT.0,
            };
        };
        // SAFETY: `entry` is fresh from `peek`. If `read_plain` finds it special it stays the oldest.
        unsafe {
            match self.read_plain(entry) {
                Ok(()) => self.count(1),
                Err(NotPlain::SrqOrUd(wq)) => return self.start_special::<SRQ_OR_UD>(wq),
                Err(NotPlain::Inline(wq)) => return self.start_special::<INLINE>(wq),
                Err(NotPlain::Other) => return self.start_generic(),
            }
        };
        self.keep_locked();
        0
    }

    #[inline(never)]
    unsafe extern "C" fn start_special<const KIND: Kind>(mut self, wq: &WorkQueue) -> c_int {
        // SAFETY: the oldest completion is a receive of `wq` of this kind, as this function requires.
        if unsafe { self.read_special::<KIND>(wq) }.is_none() {
            return self.start_generic();
        }
        self.keep_locked();
        0
    }

    #[inline(never)]
    extern "C" fn start_after_checks(self) -> c_int {
        (self.run_idle_checks()).map_or(Errno::ENOENT.0, |poller| poller.start_generic())
    }

    #[inline(never)]
    extern "C" fn start_generic(mut self) -> c_int {
        let answer = self.read_generic();
        if answer == 0 {
            self.keep_locked();
        }
        answer
    }
}

unsafe extern "C" fn start_poll(cq: NonNull<IbvCqEx>, attr: &PollAttr) -> c_int {
    // SAFETY: `install_ops` puts this function only in a `Cq`, which starts with its `ibv_cq_ex`.
    let cq: &Cq = unsafe { cq.cast().as_ref() };
    match (attr.comp_mask == 0)
        .then(|| cq.try_lock_to_poll())
        .flatten()
    {
        Some(poller) => poller.start_session(),
        None => start_contended(cq, attr),
    }
}

#[inline(never)]
extern "C" fn start_contended(cq: &Cq, attr: &PollAttr) -> c_int {
    if let Err(errno) = (cq.context.log).within("start_poll's comp_mask", attr.comp_mask, 0, 0) {
        return errno.0;
    }
    let answer = (cq.lock_unless_empty()).map_or(Errno::ENOENT.0, Poller::start_session);
    // SAFETY: a start that has succeeded has opened this thread's session.
    unsafe { trace_current(cq, answer) }
}

/// Fires `poll_cq` for the current completion, if `answer` is 0. Returns `answer`.
/// Safety: if it is 0, this thread has a session open on `cq`, and no guard.
unsafe fn trace_current(cq: &Cq, answer: c_int) -> c_int {
    if answer == 0 && is_traced!(poll_cq) {
        // SAFETY: this thread's session holds the lock, and has no other guard.
        let entry = unsafe { PollSession::new(cq) }.current();
        let mut wc = decode::receive(entry, cq.verbs.wr_id.load(Relaxed), entry.get(Cqe::LCL_QPN));
        decode::add_sender(entry, &mut wc);
        if let status @ 1.. = cq.verbs.status.load(Relaxed) {
            wc.fail(status, entry.get(Cqe::SUB_STATUS));
        }
        cq.trace(&wc);
    }
    answer
}

unsafe extern "C" fn next_poll(cq: NonNull<IbvCqEx>) -> c_int {
    // SAFETY: verbs allows `ibv_next_poll` only within the caller's poll session.
    let session = unsafe { session(cq) };
    match is_traced!(poll_cq) {
        true => next_traced(session),
        false => next(session),
    }
}

#[cold]
#[inline(never)]
extern "C" fn next_traced(session: PollSession<'_>) -> c_int {
    // SAFETY: the session stays open, and `next` has consumed its guard.
    unsafe { trace_current(session.owner(), next(session)) }
}

#[inline(always)]
fn next(mut session: PollSession<'_>) -> c_int {
    let Some(entry) = session.peek() else {
        return match session.may_have_to_flush() {
            true => next_after_stop(session),
            false => Errno::ENOENT.0,
        };
    };
    // A session may outlast a lap, so give the device the earlier entries now. `entry` is not yet counted.
    // The barrier in `peek` has ordered the reads of those entries.
    let consumed = session.owner().ring.consumed();
    session.store_index(consumed);
    // SAFETY: `entry` is fresh from `peek`. If `read_plain` finds it special it stays the oldest.
    unsafe {
        match session.read_plain(entry) {
            Ok(()) => session.count(1),
            Err(NotPlain::SrqOrUd(wq)) => return next_special::<SRQ_OR_UD>(session, wq),
            Err(NotPlain::Inline(wq)) => return next_special::<INLINE>(session, wq),
            Err(NotPlain::Other) => return next_generic(session),
        }
    };
    0
}

#[inline(never)]
unsafe extern "C" fn next_special<const KIND: Kind>(
    mut session: PollSession<'_>,
    wq: &WorkQueue,
) -> c_int {
    // SAFETY: the oldest completion is a receive of `wq` of this kind, as this function requires.
    match unsafe { session.read_special::<KIND>(wq) } {
        Some(()) => 0,
        None => next_generic(session),
    }
}

#[cold]
#[inline(never)]
extern "C" fn next_after_stop(mut session: PollSession<'_>) -> c_int {
    session.start_flush_if_gone();
    next_generic(session)
}

#[inline(never)]
extern "C" fn next_generic(mut session: PollSession<'_>) -> c_int {
    session.read_generic()
}

unsafe extern "C" fn end_poll(cq: NonNull<IbvCqEx>) {
    // SAFETY: verbs allows `ibv_end_poll` only within the caller's poll session.
    let poller = unsafe { session(cq) }.into_guard();
    poller.publish(poller.owner().ring.consumed());
}
