//! The send queue: its free run, its doorbell, and how it follows the QP's state.

use std::ffi::c_int;

use hns_hw::Layout;
use hns_hw::doorbell::Doorbell;
use hns_hw::wqe::{self, Header, SEND_WQE_BYTES, Sink};

use super::batch::Batch;
use super::borrow::Tenancy;
use super::compose::{Composed, Composer, Explained, Refusal};
use super::control::{Control, is_working};
use super::geometry::Geometry;
use super::{Qp, SEND_RECORD};
use crate::abi::{QpState, QpType};
use crate::dca::{Pace, Position};
use crate::errno::{Errno, Result};
use crate::memory::mmio::{self, Register};
use crate::memory::{Buffer, Pages};
use crate::queue::{Cursor, FreeRun, Producer, Ring, Segment, WQE_SHIFT, Wqe};
use crate::sync::{Guard, Resumed};

#[repr(C)]
pub struct SendQueue {
    pub(super) producer: Producer,
    composer: Composer,
    batch: Batch,
    register: Register,
    /// Whether a lone WQE is written to `register` whole.
    direct: bool,
    pace: Pace,
    /// These two are the control's, as of the last news.
    state: QpState,
    resets: u64,
    pub(super) tenancy: Tenancy,
}

pub type Sender<'a> = Guard<'a, Qp, SendQueue>;
/// The send queue between the calls of a batch.
pub type Parked<'a> = Resumed<'a, Qp, SendQueue>;

/// The parts of a send queue, borrowed one by one.
pub struct Parts<'a> {
    pub cursor: Cursor<'a>,
    pub composer: &'a mut Composer,
    pub batch: &'a mut Batch,
}

impl SendQueue {
    pub fn new(geometry: &Geometry, register: Register) -> Result<Self> {
        Ok(Self {
            producer: Producer::new(geometry.send_depth, WQE_SHIFT)?,
            composer: Composer::new(geometry),
            batch: Batch::new(),
            register,
            direct: false,
            pace: Pace::default(),
            state: QpState::RESET,
            resets: 0,
            tenancy: Tenancy::default(),
        })
    }

    pub fn use_direct_wqe(&mut self, window: Register) {
        (self.register, self.direct) = (window, true);
    }
}

/// The WQE that an entry of the send queue is.
#[inline(always)]
pub fn wqe(entry: &[Segment]) -> Wqe<'_> {
    Wqe::at(entry).expect("a send queue's entry")
}

impl Sender<'_> {
    #[inline(always)]
    pub(super) fn parts(&mut self) -> Parts<'_> {
        let (shared, sq) = (&self.owner().sq, &mut **self);
        Parts {
            // SAFETY: these are the send queue's own.
            cursor: unsafe {
                sq.producer
                    .cursor(&shared.inbox, &shared.source.outstanding, WQE_SHIFT)
            },
            composer: &mut sq.composer,
            batch: &mut sq.batch,
        }
    }

    #[inline(always)]
    pub(super) fn cursor(&mut self) -> Cursor<'_> {
        self.parts().cursor
    }

    pub(super) fn may_send(&self) -> Composed {
        match self.state {
            _ if self.owner().kind == QpType::XRC_RECV => Err(Refusal::NoQueue),
            state @ (QpState::RESET | QpState::INIT | QpState::RTR) => Err(Refusal::State(state)),
            _ => Ok(()),
        }
    }

    /// Catches up with any news, and gets a DCA ring. Refuses what the QP's state does not allow.
    #[inline(always)]
    pub(super) fn get_ready(&mut self) -> Composed {
        let qp = self.owner();
        if qp.sq.inbox.has_news() || qp.borrowing.is_some() && !self.tenancy.is_complete {
            self.prepare().map_err(Refusal::NoRing)?;
        }
        self.may_send()
    }

    /// The head's place in a new free run, of a queue that is ready.
    #[inline(always)]
    pub(super) fn open_run(&mut self) -> Composed<(FreeRun<'_>, &mut Composer, &mut Batch)> {
        let (qp, owner) = (
            self.owner(),
            Header::owner(self.producer.head(), self.producer.depth()),
        );
        let name = qp
            .borrowing
            .as_ref()
            .map_or(Header::NONE, |_| Header::dca(qp.number()));
        let most = qp.context.pace_run(&self.pace);
        let Parts {
            cursor,
            composer,
            batch,
        } = self.parts();
        let run = cursor.open(most).ok_or(Refusal::Full)?;
        composer.start_run(owner | name);
        Ok((run, composer, batch))
    }

    /// Tells the device of the requests up to `head`. If only the last of them is new, as `lone`
    /// says, it may be sent as a direct WQE.
    #[inline(always)]
    pub(super) fn ring_doorbell(&mut self, head: u64, lone: impl FnOnce(&Batch) -> bool) {
        let (qp, doorbell) = (self.owner(), self.composer.doorbell());
        if self.direct && lone(&self.batch) {
            let register = self.register;
            if let Some(mut wqe) = self.cursor().written(head - 1).map(wqe) {
                let level = doorbell.get(Doorbell::SL) as u8;
                wqe.header(wqe.current_header() | Header::direct(level, head as u16));
                qp.record_send_head(head);
                return register.push(wqe.bytes());
            }
        }
        qp.record_send_head(head);
        self.register
            .ring(self.composer.doorbell().producer(head as u16));
    }

    /// Ends a call that has rung the doorbell.
    #[inline(always)]
    pub(super) fn leave(self) -> c_int {
        if self.owner().sq.inbox.has_news_after_stores() {
            self.leave_with_news()
        } else {
            0
        }
    }

    #[cold]
    #[inline(never)]
    extern "C" fn leave_with_news(mut self) -> c_int {
        self.act_on_news(true);
        // Hides the result from the optimiser, so that callers jump here and keep no frame.
        std::hint::black_box(0)
    }

    /// Publishes the `fresh` requests before the head, whatever the QP's state.
    #[inline(always)]
    pub(super) fn publish(&mut self, fresh: u64) {
        let (qp, head) = (self.owner(), self.producer.head());
        match (fresh, self.state) {
            (0, _) => {}
            (_, QpState::ERR) => qp.record_send_head(head),
            _ => self.ring_doorbell(head, |_| fresh == 1),
        }
        if qp.sq.inbox.has_news_after_stores() {
            self.act_on_news(fresh != 0);
        }
    }

    #[cold]
    pub(super) fn refuse(&self, wr_id: u64, refusal: Refusal) -> Errno {
        let qp = self.owner();
        let why = Explained(&qp.granted, refusal);
        qp.context.log.refuse(
            refusal.errno(),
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
        if self.composer.by_owner {
            // Another thread's batch may have written since the reset did this.
            self.owner().void_send_ring();
        }
        let Parts {
            cursor,
            composer,
            batch,
        } = self.parts();
        cursor.rewind();
        composer.set_next_extended(0);
        batch.rewind();
        self.tenancy.rewind();
    }

    /// Brings the queue up to date with the control. It clears the news unless posts must go on
    /// coming by the slow path, as they must when they are refused or flushed.
    pub(super) fn catch_up(&mut self, control: &mut Control) {
        let qp = self.owner();
        if std::mem::take(&mut control.ring_lost) {
            self.give_up_lost_ring();
        }
        if std::mem::replace(&mut self.resets, control.resets) != control.resets {
            self.rewind();
        }
        self.composer
            .follow(&control.path, qp.kind, qp.granted.max_inline_data);
        self.state = control.state();
        if self.position().is_some() && !self.batch.nested {
            qp.sq.inbox.clear();
        }
    }

    /// Acts on news that has come during a call. If that has `published` requests, and the QP has
    /// failed, they are flushed.
    #[cold]
    #[inline(never)]
    pub(super) fn act_on_news(&mut self, published: bool) {
        let qp = self.owner();
        let mut control = qp.control.lock();
        self.catch_up(&mut control);
        if published {
            qp.flush_if_failed(&control);
        }
    }

    /// Lays the queue over `pages`.
    ///
    /// # Safety
    ///
    /// They are no other queue's, and stay until [`Self::drop_ring`].
    pub(super) unsafe fn lay_ring(&mut self, pages: &[Pages]) -> Result<()> {
        let geometry = &self.owner().geometry;
        // SAFETY: the caller's promise. The parts do not overlap.
        let (send, extended) = unsafe {
            (
                Ring::over(pages, geometry.send())?,
                Ring::over(pages, geometry.extended())?,
            )
        };
        self.cursor().set_ring(send);
        self.composer.extended = extended;
        Ok(())
    }

    pub(super) fn drop_ring(&mut self) {
        self.cursor().set_ring(Ring::default());
        self.composer.extended = Ring::default();
    }

    /// Where the device is to go on, if the QP's state lets a post reach the device.
    pub(super) fn position(&self) -> Option<Position> {
        (self.may_send().is_ok() && is_working(self.state)).then(|| Position {
            send: self.producer.slot_of(self.producer.head()) * SEND_WQE_BYTES as u32,
            extended: self.composer.next_extended() * wqe::Sge::BYTES as u32,
        })
    }
}

impl Qp {
    /// Makes every WQE invalid by its owner bit. After a reset the first lap's would be valid again,
    /// and the device may fetch them as soon as the QP can send, before the queue's user has heard.
    pub(super) fn void_send_ring(&self) {
        let own = self.buffer.as_ref().filter(|_| self.borrowing.is_none());
        let Some(ring) = own.map(Buffer::pages) else {
            return;
        };
        for offset in self.geometry.send().step_by(SEND_WQE_BYTES) {
            // SAFETY: a header, which the device shares and so is always written in one volatile store.
            unsafe { (ring.start().add(offset).cast::<u32>()).write_volatile(Header::NONE.0) };
        }
    }

    /// The record comes before the doorbell, so that a flush covers all that the device knows of.
    #[inline(always)]
    fn record_send_head(&self, head: u64) {
        // The WQEs must be in memory before anything points at them.
        mmio::to_device();
        self.record.set_head(SEND_RECORD, head);
    }
}
