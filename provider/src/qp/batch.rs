//! `ibv_wr_*`: requests built call by call, and posted all together or not at all.
//!
//! The queue's lock is parked from start to completion, with the batch's [`Stage`] as its note.
//! Requests go straight into the ring, and the batch's are those past the head in the record. In
//! owner-bit mode the byte with their owner bit is left alone until the batch completes, so none can
//! run early. Even the wrong bit would not do: another thread may reset the QP, which makes it right.
//!
//! # Safety
//!
//! Each `extern` function here is given one of our QPs, and the arguments that ibv_wr_post(3) asks
//! for. But for a start, it is called by the thread that has the batch open.

mod calls;

use std::ffi::c_int;
use std::ptr::NonNull;

use hns_hw::wqe::{RcWqe, SendOpcode, Sink};

use super::Qp;
use super::compose::{self, Composer, Traits, Transport};
use super::refusal::{Composed, Refusal};
use super::send::{Parked, Parts, Sender, wqe};
use crate::abi::{IbvQpEx, QpType, SendFlags, SendOps};
use crate::errno::{Errno, Result};
use crate::memory::mmio;
use crate::queue::{FreeRun, Wqe};
use crate::sync::{PARKED, Relaxed, Sharing};

type QpEx = NonNull<IbvQpEx>;

/// What the batch expects next. The order lets each test be one comparison, and with no batch open
/// it is less than any of these.
///
/// In `FAILED` and `AWAITS_ATOMIC_BUFFER` the free run is closed, so that a new request has to come
/// by the slow path and be checked against this.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Stage(u8);

impl Stage {
    const FAILED: Self = Self(PARKED);
    const EMPTY: Self = Self(PARKED + 1);
    const AWAITS_ATOMIC_BUFFER: Self = Self(PARKED + 2);
    const HAS_DATA: Self = Self(PARKED + 3);
    /// The current request is a read, which may be given its buffers.
    const AWAITS_SGES: Self = Self(PARKED + 4);
    /// It may be given data of either kind. Without any it is an empty message.
    const AWAITS_DATA: Self = Self(PARKED + 5);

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

/// Gives a QP the methods that suit it, so that none has to ask what it is.
pub fn offer(qp: &mut Qp) {
    let (traits, real) = (Sender::wait(qp).traits(), qp.sq.is_real());
    let verbs = &mut qp.verbs.qp_ex;
    verbs.wr_start = Some(match (real, qp.context.pool.is_some()) {
        (false, false) => start::<false, false>,
        (false, true) => start::<false, true>,
        (true, false) => start::<true, false>,
        (true, true) => start::<true, true>,
    });
    verbs.wr_complete = Some(match (real, traits.contains(Traits::DIRECT)) {
        _ if traits.contains(Traits::BY_OWNER) => complete_unusual,
        (false, false) => complete::<false, false>,
        (false, true) => complete::<false, true>,
        (true, false) => complete::<true, false>,
        (true, true) => complete::<true, true>,
    });
    verbs.wr_abort = Some(abort);
    match traits.contains(Traits::BY_OWNER) {
        true => calls::offer::<true>(verbs, qp.kind),
        false => calls::offer::<false>(verbs, qp.kind),
    }
}

impl Qp {
    /// Under a thread domain the C provider has no lock, so a program gets away with posting inside
    /// its own batch. As there, the batch's requests so far go first. Returns how that went.
    ///
    /// The caller is a verb that posts to this QP.
    pub(super) fn interrupt_own_batch(&self) -> Option<(Sender<'_>, Result<()>)> {
        let one_thread = self.pd.as_ref()?.sharing != Sharing::ANY_THREAD;
        // SAFETY: under a thread domain, whoever has parked the lock is the caller.
        (one_thread && self.sq.is_parked()).then(|| unsafe { Parked::new(self) }.finish())
    }
}

impl Sender<'_> {
    #[inline(always)]
    fn stage(&self) -> Stage {
        Stage(self.note())
    }

    #[inline(always)]
    fn enter(&mut self, stage: Stage) {
        self.set_note(stage.0);
    }

    /// Opens a batch, which fails if what has come before its first request has.
    #[inline(always)]
    pub(super) fn open_batch(mut self, so_far: Result<()>) {
        match so_far {
            Ok(()) => self.park(Stage::EMPTY.0),
            Err(errno) => {
                self.note_failure(errno);
                self.park(Stage::FAILED.0);
            }
        }
    }

    /// Does the DCA pool's work first, since the lock cannot be released once the batch is open.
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

    fn note_failure(&mut self, errno: Errno) {
        self.batch_errno = errno;
        self.owner().sq.inbox.close();
    }

    /// Notes that a reset has emptied the queue, and so has taken any request of an open batch.
    pub(super) fn lose_batch(&mut self) {
        if self.stage().has_request() {
            self.note_failure(Errno::EINVAL);
            self.enter(Stage::FAILED);
        }
    }

    fn refuse_request(&self, refusal: Refusal) -> Errno {
        self.refuse(self.owner().verbs.qp_ex.wr_id.load(Relaxed), refusal)
    }

    /// Forgets the batch's requests.
    fn roll_back(&mut self) {
        let (head, first) = (self.head(), self.first_of_batch());
        for index in (first..head).rev() {
            let Parts {
                cursor,
                mut composer,
                ..
            } = self.parts();
            let entry = cursor.written(index);
            if let Some(start) = entry.and_then(|entry| composer.first_extended(wqe(entry))) {
                composer.set_next_extended(start);
            }
        }
        self.cursor().retreat(first);
        self.publish(0);
    }

    /// After a reset that the queue has yet to hear of, this means nothing, and is about to be undone.
    fn first_of_batch(&mut self) -> u64 {
        let head = self.head();
        let requests = self.parts().ringer.unpublished(head as u16);
        head.saturating_sub(u64::from(requests).min(self.producer.depth()))
    }

    /// Whether a batch that has ended in `stage` may be posted.
    fn judge_batch(&mut self, stage: Stage) -> Result<()> {
        let resets = self.resets;
        if self.owner().sq.inbox.has_news() {
            self.act_on_news(false);
        }
        let verdict = match stage {
            Stage::FAILED => return Err(self.batch_errno),
            _ if stage.has_request() && self.resets != resets => return Err(Errno::EINVAL),
            Stage::AWAITS_ATOMIC_BUFFER => self.may_send().and(Err(Refusal::AtomicBuffer)),
            _ => self.may_send(),
        };
        verdict.map_err(|refusal| self.refuse_request(refusal))
    }

    /// Posts a batch that has ended in `stage` whole, or not at all.
    fn finish_batch(&mut self, stage: Stage) -> Result<()> {
        self.judge_batch(stage).inspect_err(|_| self.roll_back())?;
        let (head, first) = (self.head(), self.first_of_batch());
        if self.traits().contains(Traits::BY_OWNER) {
            // Every request is whole before any becomes valid, so one barrier serves the batch.
            mmio::to_device();
            for index in first..head {
                let common = self.common_header(index);
                self.change_header(index, |header| header.undrafted() | common);
            }
        }
        self.publish(head - first);
        Ok(())
    }

    /// Ends a batch whose last request has its data.
    #[inline(never)]
    extern "C" fn complete_with_news(mut self) -> c_int {
        let outcome = self.finish_batch(Stage::HAS_DATA);
        self.close_batch();
        Errno::status(outcome)
    }
}

impl<'a> Parked<'a> {
    fn finish(self) -> (Sender<'a>, Result<()>) {
        let (stage, mut sq) = (self.stage(), self.unpark());
        let outcome = sq.finish_batch(stage);
        (sq, outcome)
    }

    /// The first refusal stands, and `ibv_wr_complete` returns it.
    #[cold]
    #[inline(never)]
    fn fail_batch(&mut self, refusal: Refusal) {
        if self.stage() != Stage::FAILED {
            let errno = self.refuse_request(refusal);
            self.note_failure(errno);
            self.enter(Stage::FAILED);
        }
    }

    /// Starts a request as an empty message, and has `operands` add to it.
    #[inline(always)]
    fn request<T: Transport, const BY_OWNER: bool>(
        &mut self,
        opcode: SendOpcode,
        operands: impl FnOnce(Wqe<'_>),
    ) -> Option<()> {
        let verbs = &self.owner().verbs.qp_ex;
        let Parts {
            cursor, composer, ..
        } = self.parts();
        operands(draft::<T, BY_OWNER>(
            verbs,
            cursor.free_run()?,
            &composer,
            opcode,
        ));
        self.await_data(opcode);
        Some(())
    }

    #[inline(always)]
    fn await_data(&mut self, opcode: SendOpcode) {
        let stage = match opcode {
            SendOpcode::RDMA_READ => Stage::AWAITS_SGES,
            SendOpcode::ATOM_CMP_AND_SWAP | SendOpcode::ATOM_FETCH_AND_ADD => {
                self.owner().sq.inbox.close();
                Stage::AWAITS_ATOMIC_BUFFER
            }
            _ => Stage::AWAITS_DATA,
        };
        self.enter(stage);
    }

    /// The same once the free run is closed or used up.
    #[cold]
    #[inline(always)]
    fn request_slowly<T: Transport, const BY_OWNER: bool>(
        mut self,
        opcode: SendOpcode,
        operands: impl FnOnce(Wqe<'_>),
    ) {
        if let Some(wqe) = self.draft_slowly::<T, BY_OWNER>(opcode) {
            operands(wqe);
            self.await_data(opcode);
        }
    }

    #[inline(never)]
    fn draft_slowly<T: Transport, const BY_OWNER: bool>(
        &mut self,
        opcode: SendOpcode,
    ) -> Option<Wqe<'_>> {
        match self.stage() {
            Stage::FAILED => return None,
            Stage::AWAITS_ATOMIC_BUFFER => self.fail_batch(Refusal::AtomicBuffer),
            _ => self
                .find_place::<T, BY_OWNER>(opcode)
                .unwrap_or_else(|refusal| self.fail_batch(refusal)),
        }
        (self.stage() != Stage::FAILED).then(|| wqe(self.cursor().newest()))
    }

    #[inline(always)]
    fn find_place<T: Transport, const BY_OWNER: bool>(&mut self, opcode: SendOpcode) -> Composed {
        let verbs = &self.owner().verbs.qp_ex;
        let Parts {
            cursor, composer, ..
        } = self.parts();
        let (run, composer) = match cursor.longer_run() {
            Some(run) => (run, composer),
            None => {
                self.get_ready(false)?;
                // Getting ready may have brought news of a reset.
                if self.stage() == Stage::FAILED {
                    return Ok(());
                }
                self.open_run()?
            }
        };
        draft::<T, BY_OWNER>(verbs, run, &composer, opcode);
        Ok(())
    }

    /// Gives the current request its data. `put` is told what the request awaits.
    #[inline(always)]
    fn set_data(&mut self, put: impl FnOnce(&mut Composer<'_>, Wqe<'_>, Stage) -> Composed) {
        let stage = self.stage();
        let Parts {
            cursor,
            mut composer,
            ..
        } = self.parts();
        let result = match stage.takes_sges() || stage == Stage::AWAITS_ATOMIC_BUFFER {
            true => put(&mut composer, wqe(cursor.newest()), stage),
            false => Err(Refusal::NoRequest),
        };
        match result {
            Ok(()) => self.enter(Stage::HAS_DATA),
            Err(refusal) => self.fail_batch(refusal),
        }
    }

    /// Fails the batch for a setter that has come before any request.
    #[cold]
    #[inline(never)]
    extern "C" fn refuse_setter(mut self) {
        self.fail_batch(Refusal::NoRequest);
    }
}

/// Takes the run's place for an empty message. What an RC request has no use for is left as the
/// last lap had it, as the C provider leaves it.
#[inline(always)]
fn draft<'a, T: Transport, const BY_OWNER: bool>(
    verbs: &IbvQpEx,
    run: FreeRun<'a>,
    composer: &Composer<'_>,
    opcode: SendOpcode,
) -> Wqe<'a> {
    let mut wqe = wqe(run.draft(verbs.wr_id.load(Relaxed)));
    wqe.body_start(0, 0, 0);
    if T::DATAGRAM {
        // This clears the last lap's destination QP and key.
        wqe.body_middle(composer.stamp.next_extended(), 0);
        wqe.set(0, RcWqe::VA, 0);
    } else {
        wqe.set_word(RcWqe::MSG_START_SGE_IDX, composer.stamp.next_extended());
    }
    // SAFETY: only the batch's thread may write the flags. An atomic load would cost an instruction more.
    let flags = SendFlags::from_bits_retain(unsafe { *verbs.wr_flags.as_ptr() });
    let header = compose::header::<T>(opcode, flags);
    if BY_OWNER {
        wqe.draft_header(header);
    } else {
        wqe.seal(header | composer.stamp.header, 0);
    }
    wqe
}

#[inline(always)]
unsafe fn resume<'a>(qp: QpEx) -> Parked<'a> {
    // SAFETY: see the module.
    unsafe { Parked::new(qp.cast().as_ref()) }
}

/// `REAL` is whether the QP's lock is, and `POOL` whether its context has a DCA pool.
unsafe extern "C" fn start<const REAL: bool, const POOL: bool>(qp: QpEx) {
    // SAFETY: see the module. `offer` has chosen `REAL`.
    unsafe {
        let qp: &Qp = qp.cast().as_ref();
        match Sender::unless_parked_as::<REAL>(qp) {
            Some(mut sq) => match POOL && sq.cursor().free_run().is_none() {
                true => sq.open_batch_with_pool(),
                false => sq.open_batch(Ok(())),
            },
            None => start_contended(qp),
        }
    }
}

#[cold]
#[inline(never)]
extern "C" fn start_contended(qp: &Qp) {
    let Some((mut sq, _)) = qp.interrupt_own_batch() else {
        return Sender::wait(qp).open_batch_with_pool();
    };
    // The outer batch goes on after this one, and without the lock the pool could take its ring.
    if qp.pool_link.is_some() {
        sq.outer_batches = sq.outer_batches.saturating_add(1);
        qp.sq.inbox.leave_own_news();
    }
    sq.open_batch_with_pool();
}

/// Not for owner-bit mode. `REAL` is whether the QP's lock is, and `DIRECT` whether it has a window.
unsafe extern "C" fn complete<const REAL: bool, const DIRECT: bool>(qp: QpEx) -> c_int {
    // SAFETY: see the module. `offer` has chosen `REAL`.
    unsafe {
        let parked = resume(qp);
        if parked.stage() < Stage::HAS_DATA {
            drop(parked);
            return complete_unusual(qp);
        }
        let mut sq = parked.unpark_as::<REAL>();
        // The QP may have failed or been reset since the batch began.
        if sq.owner().sq.inbox.has_news() {
            return sq.complete_with_news();
        }
        let head = sq.short_head();
        let Parts {
            cursor,
            composer,
            ringer,
        } = sq.parts();
        let lone = (DIRECT && ringer.unpublished(head) == 1).then(|| wqe(cursor.newest()));
        if !ringer.ring(composer.stamp, head, lone) {
            return sq.leave_with_news();
        }
        sq.release_as::<REAL>();
    }
    0
}

#[inline(never)]
unsafe extern "C" fn complete_unusual(qp: QpEx) -> c_int {
    // SAFETY: see the module.
    unsafe { open(qp) }.map_or(0, |parked| {
        let (sq, outcome) = parked.finish();
        sq.close_batch();
        Errno::status(outcome)
    })
}

/// Programs also call this after `ibv_wr_complete` has failed, when there is nothing left to do.
unsafe extern "C" fn abort(qp: QpEx) {
    // SAFETY: see the module.
    if let Some(parked) = unsafe { open(qp) } {
        let mut sq = parked.unpark();
        sq.roll_back();
        sq.close_batch();
    }
}

/// The queue, if a batch is indeed open.
#[inline(always)]
unsafe fn open<'a>(qp: QpEx) -> Option<Parked<'a>> {
    // SAFETY: see the module.
    unsafe { qp.cast::<Qp>().as_ref().sq.is_parked().then(|| resume(qp)) }
}
