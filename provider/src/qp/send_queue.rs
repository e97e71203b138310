//! The send queue: its free run, its doorbell, and how it follows the QP's state.

use std::ffi::c_int;
use std::mem::offset_of;

use hns_hw::Layout;
use hns_hw::wqe::{self, Header, SEND_WQE_BYTES, Sink};

use super::Qp;
use super::control::{Control, is_working};
use super::doorbell::{Publisher, SqDoorbell};
use super::geometry::Geometry;
use super::post_error::{Explained, PostError, PostResult};
use super::wqe_writer::{ExtendedState, SqFlags, WqeTemplate, WqeWriter};
use crate::abi::{QpState, QpType};
use crate::cq::Side;
use crate::dca::{Position, ReclaimTimer};
use crate::errno::{Errno, Result};
use crate::heap::Ref;
use crate::log::Log;
use crate::memory::{Buffer, Indices, RingPages};
use crate::probes::is_traced;
use crate::queue::{Cursor, FreeRun, Producer, Ring, Run, Segment, SharedFlags, WQE_SHIFT, Wqe};
use crate::sync::{Guard, HeldGuard, MutexGuard, QueueLock};

#[repr(C)]
pub struct SendQueue {
    /// `record`, `run`, `template` and the lock fill one cache line, which is all that a common post needs.
    record: Ref<Indices<SqDoorbell>>,
    run: Run,
    template: WqeTemplate,
    ext: ExtendedState,
    pub(super) producer: Producer,
    /// Why the open batch has failed, if it has.
    pub(super) batch_errno: Errno,
    pub(super) timer: ReclaimTimer,
    /// `state` and `resets` are copies of the control's, as of the last [`Sender::sync_state`].
    state: QpState,
    pub(super) resets: u64,
    /// Whether the queue has a view of a ring. Only a DCA queue is ever without.
    pub(super) has_ring: bool,
    /// How many batches the open one lies within. Only a thread domain allows any.
    pub(super) outer_batches: u8,
}

pub type Sender<'a> = Guard<'a, Qp, SendQueue>;
/// The send queue between the calls of a batch.
pub type OpenBatch<'a> = HeldGuard<'a, Qp, SendQueue>;

/// The parts of a send queue, borrowed one by one.
pub struct SqParts<'a> {
    pub cursor: Cursor<'a>,
    pub writer: WqeWriter<'a>,
    pub publisher: Publisher<'a>,
}

impl SendQueue {
    pub fn new(
        kind: QpType,
        geometry: &Geometry,
        record: Ref<Indices<SqDoorbell>>,
        log: Ref<Log>,
    ) -> Result<Self> {
        const {
            assert!(QueueLock::<Self, SharedFlags>::fits_a_line(offset_of!(
                Self, ext
            )))
        };
        let (producer, run) = Producer::new(geometry.send_depth, WQE_SHIFT)?;
        Ok(Self {
            record,
            run,
            template: WqeTemplate::new(kind),
            ext: ExtendedState::new(geometry, log),
            producer,
            batch_errno: Errno::EINVAL,
            timer: ReclaimTimer::default(),
            state: QpState::RESET,
            resets: 0,
            has_ring: false,
            outer_batches: 0,
        })
    }

    /// Applies what the kernel has granted. `direct` is the record, if its register is a direct-WQE page.
    pub fn set_caps(&mut self, owner_mode: bool, direct: Option<Ref<Indices<SqDoorbell>>>) {
        self.template.flags.set(SqFlags::OWNER_MODE, owner_mode);
        self.template.flags.set(SqFlags::DIRECT, direct.is_some());
        self.record = direct.unwrap_or(self.record);
    }

    #[inline(always)]
    pub fn flags(&self) -> SqFlags {
        self.template.flags
    }

    /// How many requests have been written since the last reset.
    #[inline(always)]
    pub fn head(&self) -> u64 {
        self.producer.head(&self.run)
    }

    /// The head in the 16 bits that the device counts in.
    #[inline(always)]
    pub fn short_head(&self) -> u16 {
        self.run.head()
    }
}

/// Views an entry of the send queue as a WQE.
#[inline(always)]
pub fn wqe(entry: &[Segment]) -> Wqe<'_> {
    Wqe::at(entry).expect("a send queue's entry")
}

impl<'a> Sender<'a> {
    #[inline(always)]
    pub(super) fn parts(&mut self) -> SqParts<'_> {
        let (qp, sq) = (self.owner(), &mut **self);
        let (shared, outstanding) = (&qp.sq.shared, &qp.send_wq.outstanding);
        SqParts {
            // SAFETY: `new` made the producer with this `run` and `WQE_SHIFT`, and only it is given the QP's
            // `sq.shared` and `send_wq`.
            cursor: unsafe {
                sq.producer
                    .cursor(&mut sq.run, shared, outstanding, WQE_SHIFT)
            },
            writer: WqeWriter {
                template: &mut sq.template,
                ext: &mut sq.ext,
                record: &sq.record,
            },
            publisher: Publisher {
                record: &sq.record,
                shared,
            },
        }
    }

    #[inline(always)]
    pub(super) fn cursor(&mut self) -> Cursor<'_> {
        self.parts().cursor
    }

    pub(super) fn may_send(&self) -> PostResult {
        match self.state {
            _ if self.owner().kind == QpType::XRC_RECV => Err(PostError::NoQueue),
            state @ (QpState::RESET | QpState::INIT | QpState::RTR) => Err(PostError::State(state)),
            _ => Ok(()),
        }
    }

    /// Whether a post that has no free run must [prepare](Self::prepare) before it opens one.
    #[inline(always)]
    pub(super) fn needs_preparing(&self) -> bool {
        self.owner().sq.shared.state_changed() || !self.has_ring || self.timer.found_work()
    }

    /// Prepares if need be, and refuses what the QP's state does not allow.
    #[inline(always)]
    pub(super) fn get_ready(&mut self, may_unlock: bool) -> PostResult {
        if self.needs_preparing() {
            self.prepare(may_unlock).map_err(PostError::NoRing)?;
        }
        self.may_send()
    }

    /// The header bits that request `index` has whatever its opcode: the owner bit and, under DCA, the QPN.
    #[inline(always)]
    pub(super) fn common_header(&self, index: u64) -> Header {
        let qp = self.owner();
        let qpn = (qp.pool_link.as_ref()).map_or(Header::NONE, |_| Header::dca(qp.number()));
        Header::owner(index, self.producer.depth()) | qpn
    }

    /// Opens a new free run at the head. [`Self::get_ready`] must have succeeded.
    #[inline(always)]
    pub(super) fn open_run(&mut self) -> PostResult<(FreeRun<'_>, WqeWriter<'_>)> {
        let (qp, common) = (self.owner(), self.common_header(self.head()));
        let most = qp.context.check_reclaim_timer(&self.timer);
        let SqParts { cursor, writer, .. } = self.parts();
        let run = cursor.open(most).ok_or(PostError::Full)?;
        writer.template.header = common;
        Ok((run, writer))
    }

    /// Ends a call whose [`Publisher::ring_doorbell`] has found `state_changed` set.
    #[cold]
    #[inline(never)]
    pub(super) extern "C" fn sync_and_return(mut self) -> c_int {
        self.sync_and_flush(true);
        // If the optimiser saw the 0, callers would call this and return 0 themselves, and need a stack frame.
        std::hint::black_box(0)
    }

    /// Publishes the `nreq` requests before the head, whatever the QP's state.
    #[inline(always)]
    pub(super) fn publish(&mut self, nreq: u64) {
        let head = self.short_head();
        if nreq == 0 {
            if self.head() == 0 {
                // Only a published datagram fixes the QP's service level.
                self.ext.datagram_level.forget();
            }
            if self.owner().sq.shared.state_changed_after_stores() {
                self.sync_and_flush(false);
            }
            return;
        }
        if is_traced!(post_send) {
            self.trace_sends(nreq);
        }
        if self.state == QpState::ERR {
            self.parts().publisher.record_only(head);
            return self.sync_and_flush(true);
        }
        let direct = nreq == 1 && self.flags().contains(SqFlags::DIRECT);
        let SqParts {
            cursor,
            writer,
            publisher,
        } = self.parts();
        let last = direct.then(|| cursor.written(head.wrapping_sub(1).into()));
        if !publisher.ring_doorbell(writer.template, head, last.flatten().map(wqe)) {
            self.sync_and_flush(true);
        }
    }

    #[cold]
    pub(super) fn refuse(&self, wr_id: u64, error: PostError) -> Errno {
        let qp = self.owner();
        let why = Explained(&qp.granted, error);
        qp.note_refusal();
        qp.context.log.refuse(
            error.errno(),
            format_args!("{qp} refuses the send with wr_id {wr_id:#x}: {why}"),
        )
    }

    /// Rewrites a header in owner-bit mode.
    #[inline(always)]
    pub(super) fn change_header(&mut self, index: u64, change: impl FnOnce(Header) -> Header) {
        if let Some(mut wqe) = self.cursor().written(index).map(wqe) {
            wqe.header(change(wqe.current_header()));
        }
    }

    /// Starts again from empty, after a reset.
    fn rewind(&mut self) {
        self.cursor().rewind();
        self.parts().writer.set_next_extended(0);
        self.ext.datagram_level.forget();
        self.fail_batch_on_reset();
    }

    /// Brings the queue up to date with the control. `state_changed` stays set while posts are refused or
    /// flushed, which keeps them on the slow path.
    pub(super) fn sync_state(&mut self, control: &mut Control) {
        let qp = self.owner();
        if std::mem::take(&mut control.view_revoked) {
            self.drop_ring();
        }
        if std::mem::replace(&mut self.resets, control.resets) != control.resets {
            self.rewind();
            qp.note_rewind(control, Side::Send);
        }
        (self.parts().writer).set_attributes(&control.path, qp.granted.max_inline_data);
        self.state = control.state();
        // The flag also stays set in a nested batch, since `ibv_wr_complete`'s fast path ignores `outer_batches`.
        if self.position().is_some() && self.outer_batches == 0 {
            qp.sq.shared.clear_state_changed();
        }
    }

    /// Takes the control's lock, and brings the queue up to date with it.
    pub(super) fn lock_and_sync_state(&mut self) -> MutexGuard<'a, Control> {
        let qp = self.owner();
        let mut control = qp.sq.shared.wait_for(|| qp.control.lock());
        self.sync_state(&mut control);
        control
    }

    /// Syncs a state that has changed during a call. If the call has `published` requests and the QP has
    /// failed, they are flushed.
    #[cold]
    #[inline(never)]
    pub(super) fn sync_and_flush(&mut self, published: bool) {
        let qp = self.owner();
        let mut control = self.lock_and_sync_state();
        if published {
            qp.flush_if_failed(&mut control);
        }
    }

    /// Makes `pages` the queue's send ring and extended ring.
    ///
    /// # Safety
    ///
    /// `pages`, and any list of them, are no other queue's, and stay for as long as this queue uses them.
    pub(super) unsafe fn set_ring(&mut self, pages: RingPages<'_>) -> Result<()> {
        let geometry = &self.owner().geometry;
        // SAFETY: the pages are this queue's while it uses them, as required, and the two ranges are disjoint.
        // `invalidate_send_ring` may write each WQE's first byte, but only while posts are refused.
        let (send, extended) = unsafe {
            (
                Ring::over(pages, geometry.send())?,
                Ring::over(pages, geometry.extended())?,
            )
        };
        self.cursor().set_ring(send);
        (self.ext.ring, self.has_ring) = (extended, true);
        Ok(())
    }

    fn drop_ring(&mut self) {
        self.cursor().set_ring(Ring::default());
        (self.ext.ring, self.has_ring) = (Ring::default(), false);
    }

    /// Where the device is to go on, if the QP's state lets a post reach the device.
    pub(super) fn position(&self) -> Option<Position> {
        (self.may_send().is_ok() && is_working(self.state)).then(|| Position {
            head: self.head(),
            send: self.producer.slot_of(self.head()) * SEND_WQE_BYTES as u32,
            extended: self.template.next_extended() * wqe::Sge::BYTES as u32,
        })
    }
}

impl Qp {
    /// Clears every WQE's owner bit. After a reset the first lap's WQEs would be valid again, and the device
    /// may fetch them as soon as the QP can send, before the poster has seen the reset.
    ///
    /// # Safety
    ///
    /// The QP is in owner-bit mode, posts are being refused, and none is under way. A batch may be open.
    pub(super) unsafe fn invalidate_send_ring(&self) {
        const { assert!(Header::OWNER.0 <= u8::MAX as u32) };
        let own = self.buffer.as_ref().filter(|_| self.pool_link.is_none());
        let Some(ring) = own.map(Buffer::pages) else {
            return;
        };
        for offset in self.geometry.send().step_by(SEND_WQE_BYTES) {
            // SAFETY: the buffer starts with the send ring. Only an open batch can be using the WQE, and in
            // owner-bit mode a batch neither reads nor writes the first byte unless it completes.
            unsafe { ring.start().add(offset).write_volatile(0) };
        }
    }
}
