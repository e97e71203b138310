//! `ibv_wr_*`: requests built call by call, and posted all together or not at all.
//!
//! The queue's lock is held from start to completion, and a byte of it holds the [`BatchState`].
//! Requests go straight into the ring, and the batch's are those past the head in the record. In owner-bit
//! mode the byte with their owner bit is left alone until the batch completes, so none can run early. Writing
//! the invalid value there would not do: a reset on another thread restarts the laps, and could make it valid.
//!
//! | Call | Fast path takes | Falls back to |
//! |---|---|---|
//! | `start` | a free lock | `start_contended`; `open_batch_with_pool` with DCA and no free run |
//! | `send`, `rdma_write` and so on | a slot in the free run | `request_slowly` |
//! | `set_sge` | any but an atomic's or an empty UD one | `set_atomic_sge`, `set_sge_generic` |
//! | `set_sge_list` | two or more SGEs, none empty | `set_sge_list_generic` |
//! | `set_inline_data` | data that fits an RC WQE | `set_long_inline_data`, `set_inline_data_generic` |
//! | `set_ud_addr` | the QP's present service level | `set_ud_addr_generic` |
//! | `complete` | a good batch, not traced or in owner-bit mode | `complete_generic`, `complete_after_state_change` |
//!
//! # Safety
//!
//! Each `unsafe fn` here that takes a `QpEx` requires a live [`Qp`]. All but `start` also require that any
//! open batch is the calling thread's, and `resume` and `complete` that there is one, as ibv_wr_post(3) does.

mod builders;

use std::ffi::c_int;
use std::ptr::NonNull;

use hns_hw::wqe::{RcWqe, SendOpcode, Sink};

use super::Qp;
use super::post_error::{PostError, PostResult};
use super::send_queue::{OpenBatch, Sender, SqParts, wqe};
use super::wqe_writer::{self, SqFlags, Transport, WqeWriter};
use crate::abi::{IbvQpEx, QpType, SendFlags, SendOps};
use crate::errno::{Errno, Result};
use crate::memory::mmio;
use crate::probes::is_traced;
use crate::queue::{FreeRun, Wqe};
use crate::sync::{Relaxed, Sharing};

type QpEx = NonNull<IbvQpEx>;

/// What the batch expects next. The values are ordered so that each test is one comparison. With no batch
/// open the value is 0.
///
/// In `FAILED` and `AWAITS_ATOMIC_BUFFER` the free run is closed, so that a new request has to come
/// by the slow path and be checked against this.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct BatchState(u8);

impl BatchState {
    const FAILED: Self = Self(1);
    const EMPTY: Self = Self(2);
    const AWAITS_ATOMIC_BUFFER: Self = Self(3);
    const HAS_DATA: Self = Self(4);
    /// The current request is a read, which may be given its buffers.
    const AWAITS_SGES: Self = Self(5);
    /// The current request may be given SGEs or inline data. Without either it is an empty message.
    const AWAITS_DATA: Self = Self(6);

    #[inline(always)]
    fn has_request(self) -> bool {
        self > Self::EMPTY
    }

    #[inline(always)]
    fn takes_sges(self) -> bool {
        self >= Self::AWAITS_SGES
    }
}

/// The `send_ops_flags` that a type of QP has.
pub fn operations(kind: QpType) -> SendOps {
    match kind {
        QpType::UD => SendOps::SEND | SendOps::SEND_WITH_IMM,
        QpType::XRC_RECV => SendOps::empty(),
        _ => SendOps::all(),
    }
}

/// Installs the `ibv_wr_*` functions compiled for this QP's type and mode, so that none tests those.
pub fn install_ops(qp: &mut Qp) {
    let flags = Sender::lock(qp).flags();
    let verbs = &mut qp.verbs.qp_ex;
    verbs.wr_start = Some(match qp.context.pool {
        Some(_) => start::<true>,
        None => start::<false>,
    });
    verbs.wr_complete = Some(match flags.contains(SqFlags::DIRECT) {
        _ if flags.contains(SqFlags::OWNER_MODE) => complete_generic,
        true => complete::<true>,
        false => complete::<false>,
    });
    verbs.wr_abort = Some(abort);
    match flags.contains(SqFlags::OWNER_MODE) {
        true => builders::install_ops::<true>(verbs, qp.kind),
        false => builders::install_ops::<false>(verbs, qp.kind),
    }
}

impl Qp {
    /// Completes the caller's own open batch, and returns the queue and the batch's result. Under a thread
    /// domain C libhns has no lock, so a program can post inside its batch, whose requests then go first.
    ///
    /// # Safety
    ///
    /// The caller holds no guard of the send queue. Under a thread domain, no other thread is posting to it.
    pub(super) unsafe fn interrupt_own_batch(&self) -> Option<(Sender<'_>, Result<()>)> {
        let one_thread = self.pd.as_ref()?.sharing != Sharing::ANY_THREAD;
        // SAFETY: an open batch has left the lock held. The caller is the only poster, and has no guard.
        (one_thread && self.sq.is_batch_open()).then(|| unsafe { OpenBatch::new(self) }.finish())
    }
}

impl Sender<'_> {
    #[inline(always)]
    fn batch_state(&self) -> BatchState {
        BatchState(self.batch())
    }

    #[inline(always)]
    fn set_state(&mut self, state: BatchState) {
        self.set_batch_state(state.0);
    }

    /// Opens a batch. If `so_far` is an error, the batch starts out failed with it.
    #[inline(always)]
    pub(super) fn open_batch(mut self, so_far: Result<()>) {
        match so_far {
            Ok(()) => self.hold_for_batch(BatchState::EMPTY.0),
            Err(errno) => {
                self.record_error(errno);
                self.hold_for_batch(BatchState::FAILED.0);
            }
        }
    }

    /// Does any work of the DCA pool and then opens a batch, in which the lock could not be released for it.
    #[inline(never)]
    extern "C" fn open_batch_with_pool(mut self) {
        let prepared = match self.needs_preparing() {
            true => self.prepare(true),
            false => Ok(()),
        };
        self.open_batch(prepared);
    }

    /// Releases the lock after a batch, unless an outer one goes on.
    fn close_batch(mut self) {
        if let Some(outer) = self.outer_batches.checked_sub(1) {
            self.outer_batches = outer;
            self.open_batch(Ok(()));
        }
    }

    fn record_error(&mut self, errno: Errno) {
        self.batch_errno = errno;
        self.owner().sq.shared.close_run();
    }

    /// Fails an open batch that has requests, since a reset has emptied the queue.
    pub(super) fn fail_batch_on_reset(&mut self) {
        if self.batch_state().has_request() {
            self.record_error(Errno::EINVAL);
            self.set_state(BatchState::FAILED);
        }
    }

    fn refuse_request(&self, error: PostError) -> Errno {
        self.refuse(self.owner().verbs.qp_ex.wr_id.load(Relaxed), error)
    }

    /// Forgets the batch's requests.
    fn roll_back(&mut self) {
        let (head, first) = (self.head(), self.first_of_batch());
        for index in (first..head).rev() {
            let SqParts {
                cursor, mut writer, ..
            } = self.parts();
            let entry = cursor.written(index);
            if let Some(start) = entry.and_then(|entry| writer.first_extended(wqe(entry))) {
                writer.set_next_extended(start);
            }
        }
        self.cursor().roll_back_to(first);
        self.publish(0);
    }

    /// The number of the batch's first request. After a reset that the queue has yet to sync, the record is 0
    /// and the result is arbitrary. That is harmless, since the sync rewinds the queue.
    fn first_of_batch(&mut self) -> u64 {
        let head = self.head();
        let requests = self.parts().publisher.unpublished(head as u16);
        head.saturating_sub(u64::from(requests).min(self.producer.depth()))
    }

    /// Whether a batch that has ended in `state` may be posted.
    fn check_batch(&mut self, state: BatchState) -> Result<()> {
        let resets = self.resets;
        if self.owner().sq.shared.state_changed() {
            self.sync_and_flush(false);
        }
        let result = match state {
            BatchState::FAILED => return Err(self.batch_errno),
            _ if state.has_request() && self.resets != resets => return Err(Errno::EINVAL),
            BatchState::AWAITS_ATOMIC_BUFFER => self.may_send().and(Err(PostError::AtomicBuffer)),
            _ => self.may_send(),
        };
        result.map_err(|error| self.refuse_request(error))
    }

    /// Posts a batch that has ended in `state` whole, or not at all.
    fn finish_batch(&mut self, state: BatchState) -> Result<()> {
        self.check_batch(state).inspect_err(|_| self.roll_back())?;
        let (head, first) = (self.head(), self.first_of_batch());
        if self.flags().contains(SqFlags::OWNER_MODE) {
            // The CPU writes every WQE's body, and then the owner bits. The device may fetch a WQE as soon as
            // it sees the bit, and without the barrier could find the last lap's body.
            mmio::to_device();
            for index in first..head {
                let common = self.common_header(index);
                self.change_header(index, |header| header.undrafted() | common);
            }
        }
        self.publish(head - first);
        Ok(())
    }

    /// Completes a batch that has a request and no error, but has found `state_changed` set.
    #[inline(never)]
    extern "C" fn complete_after_state_change(mut self) -> c_int {
        let outcome = self.finish_batch(BatchState::HAS_DATA);
        self.close_batch();
        Errno::status(outcome)
    }
}

impl<'a> OpenBatch<'a> {
    fn finish(self) -> (Sender<'a>, Result<()>) {
        let (state, mut sq) = (self.batch_state(), self.end_batch());
        let outcome = sq.finish_batch(state);
        (sq, outcome)
    }

    /// Fails the batch. Only its first error is kept, for `ibv_wr_complete` to return.
    #[cold]
    #[inline(never)]
    fn fail_batch(&mut self, error: PostError) {
        if self.batch_state() != BatchState::FAILED {
            let errno = self.refuse_request(error);
            self.record_error(errno);
            self.set_state(BatchState::FAILED);
        }
    }

    /// Starts a request as an empty message, and has `operands` add to it.
    #[inline(always)]
    fn request<T: Transport, const OWNER_MODE: bool>(
        &mut self,
        opcode: SendOpcode,
        operands: impl FnOnce(Wqe<'_>),
    ) -> Option<()> {
        let verbs = &self.owner().verbs.qp_ex;
        let SqParts { cursor, writer, .. } = self.parts();
        operands(draft::<T, OWNER_MODE>(
            verbs,
            cursor.free_run()?,
            &writer,
            opcode,
        ));
        self.await_data(opcode);
        Some(())
    }

    #[inline(always)]
    fn await_data(&mut self, opcode: SendOpcode) {
        let state = match opcode {
            SendOpcode::RDMA_READ => BatchState::AWAITS_SGES,
            SendOpcode::ATOM_CMP_AND_SWAP | SendOpcode::ATOM_FETCH_AND_ADD => {
                self.owner().sq.shared.close_run();
                BatchState::AWAITS_ATOMIC_BUFFER
            }
            _ => BatchState::AWAITS_DATA,
        };
        self.set_state(state);
    }

    /// Starts a request when the free run is closed or used up, or else fails the batch.
    #[cold]
    #[inline(always)]
    fn request_slowly<T: Transport, const OWNER_MODE: bool>(
        mut self,
        opcode: SendOpcode,
        operands: impl FnOnce(Wqe<'_>),
    ) {
        if let Some(wqe) = self.draft_slowly::<T, OWNER_MODE>(opcode) {
            operands(wqe);
            self.await_data(opcode);
        }
    }

    #[inline(never)]
    fn draft_slowly<T: Transport, const OWNER_MODE: bool>(
        &mut self,
        opcode: SendOpcode,
    ) -> Option<Wqe<'_>> {
        match self.batch_state() {
            BatchState::FAILED => return None,
            BatchState::AWAITS_ATOMIC_BUFFER => self.fail_batch(PostError::AtomicBuffer),
            _ => self
                .find_slot::<T, OWNER_MODE>(opcode)
                .unwrap_or_else(|error| self.fail_batch(error)),
        }
        (self.batch_state() != BatchState::FAILED).then(|| wqe(self.cursor().newest()))
    }

    #[inline(always)]
    fn find_slot<T: Transport, const OWNER_MODE: bool>(
        &mut self,
        opcode: SendOpcode,
    ) -> PostResult {
        let verbs = &self.owner().verbs.qp_ex;
        let SqParts { cursor, writer, .. } = self.parts();
        let (run, writer) = match cursor.extend_run() {
            Some(run) => (run, writer),
            None => {
                self.get_ready(false)?;
                // Getting ready may have found that the QP was reset.
                if self.batch_state() == BatchState::FAILED {
                    return Ok(());
                }
                self.open_run()?
            }
        };
        draft::<T, OWNER_MODE>(verbs, run, &writer, opcode);
        Ok(())
    }

    /// Gives the current request its data. `put` is told what the request awaits.
    #[inline(always)]
    fn set_data(
        &mut self,
        put: impl FnOnce(&mut WqeWriter<'_>, Wqe<'_>, BatchState) -> PostResult,
    ) {
        let state = self.batch_state();
        let SqParts {
            cursor, mut writer, ..
        } = self.parts();
        let result = match state.takes_sges() || state == BatchState::AWAITS_ATOMIC_BUFFER {
            true => put(&mut writer, wqe(cursor.newest()), state),
            false => Err(PostError::NoRequest),
        };
        match result {
            Ok(()) => self.set_state(BatchState::HAS_DATA),
            Err(error) => self.fail_batch(error),
        }
    }

    /// Fails the batch for a setter that has come before any request.
    #[cold]
    #[inline(never)]
    extern "C" fn refuse_setter(mut self) {
        self.fail_batch(PostError::NoRequest);
    }
}

/// Takes the run's first slot, and writes an empty message there. Fields that an RC request does not use
/// keep the last lap's values, as in C libhns.
#[inline(always)]
fn draft<'a, T: Transport, const OWNER_MODE: bool>(
    verbs: &IbvQpEx,
    run: FreeRun<'a>,
    writer: &WqeWriter<'_>,
    opcode: SendOpcode,
) -> Wqe<'a> {
    let mut wqe = wqe(run.draft(verbs.wr_id.load(Relaxed)));
    wqe.body_start(0, 0, 0);
    if T::DATAGRAM {
        // This clears the last lap's destination QP and key.
        wqe.body_middle(writer.template.next_extended(), 0);
        wqe.set(0, RcWqe::VA, 0);
    } else {
        wqe.set_word(RcWqe::MSG_START_SGE_IDX, writer.template.next_extended());
    }
    // SAFETY: only the batch's thread, this one, writes `wr_flags`. An atomic load costs an instruction more.
    let flags = SendFlags::from_bits_retain(unsafe { *verbs.wr_flags.as_ptr() });
    let header = wqe_writer::header::<T>(opcode, flags);
    if OWNER_MODE {
        wqe.draft_header(header);
    } else {
        wqe.seal(header | writer.template.header, 0);
    }
    wqe
}

#[inline(always)]
unsafe fn resume<'a>(qp: QpEx) -> OpenBatch<'a> {
    // SAFETY: `qp` is a live `Qp`. This thread's open batch holds its lock, with no guard between calls.
    unsafe { OpenBatch::new(qp.cast().as_ref()) }
}

/// `POOL` is whether the context has a DCA pool.
unsafe extern "C" fn start<const POOL: bool>(qp: QpEx) {
    // SAFETY: `qp` is a live `Qp`. `start_contended` is called with no guard, and a thread domain allows one
    // posting call at a time.
    unsafe {
        let qp: &Qp = qp.cast().as_ref();
        match Sender::try_lock(qp) {
            Some(mut sq) => match POOL && sq.cursor().free_run().is_none() {
                true => sq.open_batch_with_pool(),
                false => sq.open_batch(Ok(())),
            },
            None => start_contended(qp),
        }
    }
}

/// Safety: the caller has no guard of the send queue. Under a thread domain, no other thread is posting to it.
#[cold]
#[inline(never)]
unsafe extern "C" fn start_contended(qp: &Qp) {
    // SAFETY: there is no guard and, under a thread domain, no other poster, as this function requires.
    let Some((mut sq, _)) = (unsafe { qp.interrupt_own_batch() }) else {
        return Sender::lock(qp).open_batch_with_pool();
    };
    // The outer batch must get the lock back when this one ends, or a post would not notice that it is open.
    sq.outer_batches = sq.outer_batches.saturating_add(1);
    qp.sq.shared.force_slow_path();
    sq.open_batch_with_pool();
}

/// Completes a batch outside owner-bit mode. `DIRECT` is whether the QP has a direct-WQE page.
unsafe extern "C" fn complete<const DIRECT: bool>(qp: QpEx) -> c_int {
    // SAFETY: this thread has a batch open on `qp`. `batch` is dropped before `complete_generic` makes another
    // guard.
    unsafe {
        let batch = resume(qp);
        if batch.batch_state() < BatchState::HAS_DATA || is_traced!(post_send) {
            drop(batch);
            return complete_generic(qp);
        }
        let mut sq = batch.end_batch();
        // The QP may have failed or been reset since the batch began.
        if sq.owner().sq.shared.state_changed() {
            return sq.complete_after_state_change();
        }
        let head = sq.short_head();
        let SqParts {
            cursor,
            writer,
            publisher,
        } = sq.parts();
        let single = (DIRECT && publisher.unpublished(head) == 1).then(|| wqe(cursor.newest()));
        if !publisher.ring_doorbell(writer.template, head, single) {
            return sq.sync_and_return();
        }
    }
    0
}

#[inline(never)]
unsafe extern "C" fn complete_generic(qp: QpEx) -> c_int {
    // SAFETY: `qp` is a live `Qp`, and any open batch is this thread's, as this function requires.
    unsafe { open(qp) }.map_or(0, |batch| {
        let (sq, outcome) = batch.finish();
        sq.close_batch();
        Errno::status(outcome)
    })
}

/// Programs also call `ibv_wr_abort` after a failed `ibv_wr_complete`, when no batch is open any more.
unsafe extern "C" fn abort(qp: QpEx) {
    // SAFETY: `qp` is a live `Qp`, and any open batch is this thread's, as this function requires.
    if let Some(batch) = unsafe { open(qp) } {
        let mut sq = batch.end_batch();
        sq.roll_back();
        sq.close_batch();
    }
}

/// Resumes the batch, if one is open.
#[inline(always)]
unsafe fn open<'a>(qp: QpEx) -> Option<OpenBatch<'a>> {
    // SAFETY: `qp` is a live `Qp`. `resume` is called only for an open batch, which must be this thread's.
    unsafe {
        qp.cast::<Qp>()
            .as_ref()
            .sq
            .is_batch_open()
            .then(|| resume(qp))
    }
}
