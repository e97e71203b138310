//! `ibv_wr_*`: requests built call by call, and posted all together or not at all.
//!
//! The queue's lock is parked from start to completion. Requests go straight into the ring. In
//! owner-bit mode they carry the wrong owner bit until the batch completes, so none can run early.
//!
//! # Safety
//!
//! Each `extern` function here is given one of our QPs, and the arguments that ibv_wr_post(3) asks
//! for. But for a start, it is called by the thread that has the batch open.

mod calls;

use std::ffi::c_int;
use std::ptr::NonNull;

use hns_hw::wqe::{Header, Operands, SendOpcode, Sink};

use super::Qp;
use super::compose::{self, Composed, Composer, Refusal, Transport};
use super::send::{Parked, Parts, Sender, wqe};
use crate::abi::{IbvQpEx, QpType, SendFlags, SendOps};
use crate::errno::{Errno, Result};
use crate::memory::mmio;
use crate::queue::{FreeRun, Wqe};
use crate::sync::{Relaxed, Release, Sharing, order, this_thread};

type QpEx = NonNull<IbvQpEx>;

/// What the batch expects next. The order lets each test be one comparison.
///
/// In `AwaitsAtomicBuffer` and `Failed` the free run is closed, so that a new request has to come by
/// the slow path and be checked against this.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    /// The current request may be given its data. Without any it is an empty message.
    AwaitsData,
    HasData,
    AwaitsAtomicBuffer,
    /// It has no request, or no batch is open.
    Empty,
    Failed,
}

#[repr(C)]
pub struct Batch {
    /// The head and the extended ring's index at the start, to go back to.
    first: u64,
    first_extended: u64,
    stage: Stage,
    /// Whether it was started inside another, which may go on after it.
    pub(super) nested: bool,
    /// Why it has failed.
    errno: Errno,
}

impl Batch {
    pub fn new() -> Self {
        Self {
            first: 0,
            first_extended: 0,
            stage: Stage::Empty,
            errno: Errno::EINVAL,
            nested: false,
        }
    }

    /// Notes that a reset has emptied the queue, and so has taken any request of the batch.
    pub fn rewind(&mut self) {
        (self.first, self.first_extended) = (0, 0);
        if !matches!(self.stage, Stage::Empty | Stage::Failed) {
            (self.stage, self.errno) = (Stage::Failed, Errno::EINVAL);
        }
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

/// Gives a QP of type `kind` its methods.
pub fn offer(verbs: &mut IbvQpEx, kind: QpType, borrows: bool, by_owner: bool) {
    verbs.wr_start = Some(if borrows {
        start::<true>
    } else {
        start::<false>
    });
    verbs.wr_complete = Some(if by_owner { complete_unusual } else { complete });
    verbs.wr_abort = Some(abort);
    calls::offer(verbs, kind);
}

impl Qp {
    /// Under a thread domain the C provider has no lock, so a program gets away with posting inside
    /// its own batch. As there, the batch's requests so far go first. Returns how that went.
    ///
    /// The caller is a verb that posts to this QP.
    pub(super) fn interrupt_own_batch(&self) -> Option<(Sender<'_>, Result<()>)> {
        let one_thread = self.pd.as_ref()?.sharing != Sharing::ANY_THREAD;
        // SAFETY: under a thread domain, whoever has parked the lock is the caller.
        let mut sq = (one_thread && self.sq.lock.is_parked())
            .then(|| unsafe { Parked::new(self) })?
            .unpark();
        let outcome = sq.finish_batch();
        Some((sq, outcome))
    }
}

impl Sender<'_> {
    #[inline(always)]
    fn open_batch<const BORROWS: bool>(mut self) {
        let head = self.producer.head();
        let Parts {
            composer, batch, ..
        } = self.parts();
        (batch.first, batch.first_extended) = (head, composer.next_extended().into());
        if let (true, Some(borrowing)) = (BORROWS, &self.owner().borrowing) {
            borrowing.batch_thread.store(this_thread(), Relaxed);
            // Whoever finds the lock parked must not take it for an earlier batch of its own.
            order(Release);
        }
        self.park();
    }

    /// News stays while such a batch is open. So it ends by the slow path, and so does the next
    /// request, which finds out there whether it belongs to the outer batch.
    fn open_nested_batch(mut self) {
        self.parts().batch.nested = true;
        self.owner().sq.inbox.leave_own_news();
        self.open_batch::<true>();
    }

    /// Goes on with a batch that has been interrupted, and that fails if its first part has.
    pub(super) fn reopen_batch(mut self, first_part: Result<()>) {
        if let Err(errno) = first_part {
            self.mark_failed(errno);
        }
        self.open_batch::<true>();
    }

    fn mark_failed(&mut self, errno: Errno) {
        let batch = self.parts().batch;
        (batch.stage, batch.errno) = (Stage::Failed, errno);
        self.owner().sq.inbox.close();
    }

    /// The first refusal stands, and `ibv_wr_complete` returns it.
    #[cold]
    #[inline(never)]
    fn fail_batch(&mut self, refusal: Refusal) {
        if self.parts().batch.stage != Stage::Failed {
            let errno = self.refuse(self.owner().verbs.qp_ex.wr_id.load(Relaxed), refusal);
            self.mark_failed(errno);
        }
    }

    /// Forgets the batch's requests.
    fn roll_back(&mut self) {
        let Parts {
            cursor,
            composer,
            batch,
        } = self.parts();
        cursor.retreat(batch.first);
        composer.set_next_extended(batch.first_extended as u32);
        batch.stage = Stage::Empty;
        self.publish(0);
    }

    /// Posts the batch whole, or not at all.
    fn finish_batch(&mut self) -> Result<()> {
        if self.owner().sq.inbox.has_news() {
            self.act_on_news(false);
        }
        if let Err(refusal) = self.may_send() {
            self.fail_batch(refusal);
        } else if self.parts().batch.stage == Stage::AwaitsAtomicBuffer {
            self.fail_batch(Refusal::AtomicBuffer);
        }
        let head = self.producer.head();
        let Parts {
            composer, batch, ..
        } = self.parts();
        let (first, errno) = (batch.first, batch.errno);
        if std::mem::replace(&mut batch.stage, Stage::Empty) == Stage::Failed {
            self.roll_back();
            return Err(errno);
        }
        if composer.by_owner {
            // Every request is whole before any becomes valid, so one barrier serves the batch.
            mmio::to_device();
            for index in first..head {
                self.change_header(index, |header| header ^ Header::OWNER);
            }
        }
        self.publish(head - first);
        Ok(())
    }

    #[inline(never)]
    extern "C" fn complete_any(mut self) -> c_int {
        let outcome = self.finish_batch();
        self.parts().batch.nested = false;
        Errno::status(outcome)
    }

    /// Gives the current request its data. `put` is told whether the request is an atomic.
    #[inline(always)]
    fn set_data(&mut self, put: impl FnOnce(&mut Composer, Wqe<'_>, bool) -> Composed) {
        let Parts {
            cursor,
            composer,
            batch,
        } = self.parts();
        let result = match batch.stage {
            Stage::AwaitsData => put(composer, wqe(cursor.newest()), false),
            Stage::AwaitsAtomicBuffer => put(composer, wqe(cursor.newest()), true),
            _ => Err(Refusal::NoRequest),
        };
        match result {
            Ok(()) => batch.stage = Stage::HasData,
            Err(refusal) => self.fail_batch(refusal),
        }
    }
}

impl Parked<'_> {
    /// Starts a request, as an empty message.
    #[inline(always)]
    fn request<T: Transport>(mut self, opcode: SendOpcode, operands: Operands) {
        let verbs = &self.owner().verbs.qp_ex;
        let Parts {
            cursor,
            composer,
            batch,
        } = self.parts();
        match cursor.free_run() {
            Some(run) => draft::<T>(verbs, (run, composer, batch), opcode, operands),
            None => self.request_slowly::<T>(
                operands.rkey,
                operands.address,
                operands.immediate,
                opcode,
            ),
        }
    }

    #[cold]
    #[inline(never)]
    fn request_slowly<T: Transport>(
        mut self,
        rkey: u32,
        address: u64,
        immediate: u32,
        opcode: SendOpcode,
    ) {
        let qp = self.owner();
        if !qp.sq.lock.is_parked() {
            // This is an outer batch going on, under a thread domain.
            self.into_guard().open_nested_batch();
            // SAFETY: that has parked the lock.
            self = unsafe { Parked::new(qp) };
        }
        let (verbs, operands) = (
            &qp.verbs.qp_ex,
            Operands {
                immediate,
                domain: 0,
                rkey,
                address,
            },
        );
        let ready = match self.parts().batch.stage {
            Stage::Failed => return,
            Stage::AwaitsAtomicBuffer => Err(Refusal::AtomicBuffer),
            _ => self.get_ready(),
        };
        // Getting ready may have brought news of a reset.
        if self.parts().batch.stage != Stage::Failed {
            let drafted = ready.and_then(|()| {
                self.open_run()
                    .map(|run| draft::<T>(verbs, run, opcode, operands))
            });
            drafted.unwrap_or_else(|refusal| self.fail_batch(refusal));
        }
    }

    /// A setter that may come before or after the current request's data.
    #[inline(always)]
    fn set(
        mut self,
        set: impl FnOnce(&mut Composer, Wqe<'_>) -> std::result::Result<(), &'static Refusal>,
    ) {
        let Parts {
            cursor,
            composer,
            batch,
        } = self.parts();
        let result = match batch.stage {
            Stage::Empty | Stage::Failed => Err(&Refusal::NoRequest),
            _ => set(composer, wqe(cursor.newest())),
        };
        if let Err(refusal) = result {
            self.refuse_setter(refusal);
        }
    }

    #[cold]
    #[inline(never)]
    extern "C" fn refuse_setter(mut self, refusal: &Refusal) {
        self.fail_batch(*refusal);
    }
}

#[inline(always)]
fn draft<T: Transport>(
    verbs: &IbvQpEx,
    (run, composer, batch): (FreeRun<'_>, &mut Composer, &mut Batch),
    opcode: SendOpcode,
    operands: Operands,
) {
    let mut wqe = wqe(run.draft(verbs.wr_id.load(Relaxed)));
    batch.stage = Stage::AwaitsData;
    // On a datagram this clears the last lap's destination QP and key.
    wqe.body(operands, 0, composer.next_extended());
    let flags = compose::flags::<T>(SendFlags::from_bits_retain(verbs.wr_flags.load(Relaxed)));
    wqe.seal(Header::new(opcode) | flags | composer.draft_header, 0);
}

#[inline(always)]
unsafe fn resume<'a>(qp: QpEx) -> Parked<'a> {
    // SAFETY: see the module.
    unsafe { Parked::new(qp.cast().as_ref()) }
}

unsafe extern "C" fn start<const BORROWS: bool>(qp: QpEx) {
    // SAFETY: see the module.
    let qp: &Qp = unsafe { qp.cast().as_ref() };
    match Sender::unless_parked(qp) {
        Some(sq) => sq.open_batch::<BORROWS>(),
        None => start_contended(qp),
    }
}

#[cold]
#[inline(never)]
extern "C" fn start_contended(qp: &Qp) {
    match qp.interrupt_own_batch() {
        Some((sq, _)) => sq.open_nested_batch(),
        None => Sender::wait(qp).open_batch::<true>(),
    }
}

/// Not for owner-bit mode.
unsafe extern "C" fn complete(qp: QpEx) -> c_int {
    // SAFETY: see the module.
    let mut parked = unsafe { resume(qp) };
    if parked.parts().batch.stage > Stage::HasData {
        drop(parked);
        // SAFETY: as above.
        return unsafe { complete_unusual(qp) };
    }
    let mut sq = parked.unpark();
    if sq.owner().sq.inbox.has_news() {
        return sq.complete_any();
    }
    let head = sq.producer.head();
    sq.parts().batch.stage = Stage::Empty;
    sq.ring_doorbell(head, |batch| batch.first + 1 == head);
    sq.leave()
}

#[inline(never)]
unsafe extern "C" fn complete_unusual(qp: QpEx) -> c_int {
    // SAFETY: see the module.
    unsafe { end(qp) }.map_or(0, |sq| sq.complete_any())
}

/// Programs also call this after `ibv_wr_complete` has failed, when there is nothing left to do.
unsafe extern "C" fn abort(qp: QpEx) {
    // SAFETY: see the module.
    if let Some(mut sq) = unsafe { end(qp) } {
        sq.roll_back();
        sq.parts().batch.nested = false;
    }
}

/// The queue, if a batch is indeed open.
#[inline(always)]
unsafe fn end<'a>(qp: QpEx) -> Option<Sender<'a>> {
    // SAFETY: see the module.
    unsafe {
        qp.cast::<Qp>()
            .as_ref()
            .sq
            .lock
            .is_parked()
            .then(|| resume(qp).unpark())
    }
}
