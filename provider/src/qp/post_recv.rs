//! A QP's own receive queue, and `ibv_post_recv`. `post_single` and `post_list` are compiled once for each
//! [`RecvPath`], and `dispatch` picks the queue's. A `Generic` queue goes straight to `post_list_generic`.
//!
//! | Request | Function | Falls back to |
//! |---|---|---|
//! | a valid one; if the queue allows one SGE, with exactly one that is not empty | `post_single` | `extend_run_and_retry`, `post_list_generic` |
//! | a list of those | `post_list` | `post_list_generic` |
//! | any, also a bad one | `post_list_generic` | |
//! | any, if the lock is taken | `post_contended` | |

use std::ffi::c_int;
use std::mem::offset_of;
use std::sync::atomic::AtomicU64;

use hns_hw::cqe::CqeStatus;
use hns_hw::doorbell::{Doorbell, DoorbellKind};

use super::Qp;
use super::control::is_working;
use super::geometry::Geometry;
use crate::abi::{QpState, RecvWr};
use crate::cq::Side;
use crate::dca::ReclaimTimer;
use crate::errno::{Errno, Result};
use crate::heap::{Ref, try_box, try_slice};
use crate::memory::{Head, Pages, mmio};
use crate::probes::{is_traced, probe};
use crate::queue::recv_wqe::{self, Bad, EntryFormat};
use crate::queue::{Cursor, Entries, FreeRun, Producer, Run, SharedFlags};
use crate::sync::{Guard, QueueLock};

/// Which fast path suits the queue.
#[derive(Clone, Copy)]
enum RecvPath {
    OneSge,
    OneMarkedSge,
    AnyFormat,
    /// The two above, with entries that are written to both the ring and its shadow.
    OneMarkedSgeShadowed,
    AnyFormatShadowed,
    /// No queue, or one without a record doorbell.
    Generic,
}

// The values of `FORMAT`, which says what a fast path knows of its queue's entries when it is compiled.
const ANY: u8 = 0;
const ONE_SGE: u8 = 1;
const ONE_MARKED_SGE: u8 = 2;

/// What is fixed about a receive queue.
pub struct ReceiveLayout {
    /// Whether the device reads the head from the record.
    record_db: bool,
    format: EntryFormat,
    ring: Option<Entries>,
    /// A private copy of the entries, if the device may overwrite one in the ring with an inline payload.
    shadow: Option<Box<(Entries, Vec<AtomicU64>)>>,
}

impl ReceiveLayout {
    /// `pages` are the queue's, if there is one.
    pub fn new(geometry: &Geometry, pages: Option<Pages>, shadowed: bool) -> Result<Self> {
        let (format, bytes) = (geometry.receive_format, geometry.receive().len());
        let entries = |start| Entries::new(start, geometry.receive_depth, format.shift);
        let pages = pages.filter(|pages| (1..=pages.length()).contains(&bytes));
        let shadow = pages.filter(|_| shadowed).map(|_| {
            let words = Vec::from(try_slice(bytes / size_of::<u64>(), AtomicU64::default)?);
            try_box((entries(words.as_ptr().cast()), words))
        });
        Ok(Self {
            record_db: false,
            format,
            ring: pages.map(|pages| entries(pages.start())),
            shadow: shadow.transpose()?,
        })
    }

    fn exists(&self) -> bool {
        self.format.sges != 0
    }

    /// The entries that keep their SGEs until they are polled: the shadow if there is one, or else the ring.
    pub fn lists(&self) -> Option<&Entries> {
        let shadow = self.shadow.as_deref().map(|(shadow, _)| shadow);
        shadow.or(self.ring.as_ref())
    }

    #[inline(always)]
    fn shadow<const SHADOWED: bool>(&self) -> Option<Entries> {
        Some(self.shadow.as_deref().filter(|_| SHADOWED)?.0)
    }
}

/// Writes `request` to the run's slot, and to any `shadow` of it. Fails if it has too many SGEs.
/// The formats of one SGE also fail unless there is exactly one, and it is not empty.
///
/// # Safety
///
/// `run` and `shadow` are one queue's.
#[inline(always)]
unsafe fn write<const FORMAT: u8>(
    format: &EntryFormat,
    shadow: &Option<Entries>,
    run: &FreeRun<'_>,
    request: &RecvWr,
) -> Option<()> {
    // SAFETY: only the poster has a free run of this queue, and the run's slot is free.
    let shadow = shadow
        .as_ref()
        .map(|entries| unsafe { entries.get(run.index() as u32) });
    if FORMAT != ANY {
        let sge = *request.only_buffer()?;
        format.write_one(run.store_wr_id(request.wr_id), &sge);
        // The poller reads no more SGEs than the format allows, so the shadow needs no marker.
        shadow.and_then(<[_]>::first).map(|it| it.copy_sge(&sge));
        return Some(());
    }
    let (sges, entry) = (request.sges(format.sges)?, run.store_wr_id(request.wr_id));
    match shadow {
        Some(shadow) => format.write([entry, shadow], sges),
        None => format.write([entry], sges),
    }
    Some(())
}

#[repr(C)]
pub struct ReceiveQueue {
    /// The fields up to `format` share the lock's cache line, which is all that a common post needs.
    record: Ref<Head>,
    run: Run,
    path: RecvPath,
    format: EntryFormat,
    producer: Producer,
    timer: ReclaimTimer,
    /// `state` and `resets` are copies of the control's, as of the last state change.
    state: QpState,
    resets: u64,
}

pub type Receiver<'a> = Guard<'a, Qp, ReceiveQueue>;
type Appended = std::result::Result<(), (Errno, &'static str)>;

impl ReceiveQueue {
    /// A QP with no receive queue never writes to `record`.
    pub fn new(geometry: &Geometry, record: Ref<Head>) -> Result<Self> {
        const {
            assert!(QueueLock::<Self, SharedFlags>::fits_a_line(offset_of!(
                Self, producer
            )))
        };
        let format = geometry.receive_format;
        let (producer, run) = Producer::new(geometry.receive_depth, format.shift)?;
        Ok(Self {
            record,
            run,
            path: RecvPath::Generic,
            format,
            producer,
            timer: ReclaimTimer::default(),
            state: QpState::RESET,
            resets: 0,
        })
    }
}

impl Receiver<'_> {
    #[inline(always)]
    fn format_as<const FORMAT: u8>(&self) -> EntryFormat {
        match FORMAT {
            ONE_SGE => EntryFormat::ONE_SGE,
            ONE_MARKED_SGE => EntryFormat::ONE_MARKED_SGE,
            _ => self.format,
        }
    }

    #[inline(always)]
    pub(super) fn cursor(&mut self) -> Cursor<'_> {
        // SAFETY: `ANY` is valid for every queue.
        unsafe { self.cursor_as::<ANY>() }
    }

    /// # Safety
    ///
    /// `FORMAT` is [`ANY`] or the queue's.
    #[inline(always)]
    unsafe fn cursor_as<const FORMAT: u8>(&mut self) -> Cursor<'_> {
        let shift = self.format_as::<FORMAT>().shift;
        let (qp, rq) = (self.owner(), &mut **self);
        let (shared, outstanding) = (&qp.rq.shared, &qp.recv_wq.outstanding);
        // SAFETY: `new` made the producer with this `run` and `format.shift`, which is `shift` for the
        // `FORMAT` that is required. Only this producer is given the QP's `rq.shared` and `recv_wq`.
        unsafe { rq.producer.cursor(&mut rq.run, shared, outstanding, shift) }
    }

    #[inline(always)]
    fn append(&mut self, request: &RecvWr) -> Appended {
        let (qp, layout) = (self.owner(), &self.owner().recv_layout);
        let sges = request.sges(layout.format.sges).filter(|_| layout.exists());
        if qp.rq.shared.state_changed() {
            self.sync_and_flush(false);
        }
        match sges {
            _ if self.state == QpState::RESET => {
                Err((Errno::EINVAL, "the QP is in the reset state"))
            }
            _ if !layout.exists() => Err((Errno::EOPNOTSUPP, "the QP has no receive queue")),
            sges => sges.ok_or((Errno::EINVAL, "it has too many SGEs")),
        }?;
        let run = match self.cursor().extend_run() {
            Some(run) => run,
            None => {
                let most = qp.context.check_reclaim_timer(&self.timer);
                let opened = self.cursor().open(most);
                opened.ok_or((Errno::ENOMEM, "the queue is full"))?
            }
        };
        // SAFETY: `run` and `layout` are both this queue's.
        unsafe { write::<ANY>(&layout.format, &layout.shadow::<true>(), &run, request) };
        run.take();
        Ok(())
    }

    #[inline(always)]
    fn record_head(&self, head: u16) {
        // The CPU writes the entries and then the head. The device reads the head and then the entries, and
        // without the barrier could scatter a message to the last lap's buffers.
        mmio::to_device();
        self.record.set(head);
    }

    /// Publishes the requests up to `head`, and ends the call.
    #[inline(always)]
    fn publish_and_return(self, head: u16) -> c_int {
        self.record_head(head);
        match self.owner().rq.shared.state_changed_after_stores() {
            true => self.sync_and_return(),
            false => 0,
        }
    }

    /// Copies the control's state. If the call has `published` requests, and the QP has failed,
    /// they are flushed.
    #[cold]
    #[inline(never)]
    fn sync_and_flush(&mut self, published: bool) {
        let qp = self.owner();
        let mut control = qp.control.lock();
        if std::mem::replace(&mut self.resets, control.resets) != control.resets {
            self.cursor().rewind();
            qp.note_rewind(&mut control, Side::Receive);
        }
        self.state = control.state();
        // `state_changed` stays set while posts are refused or flushed, which keeps them on the slow path.
        if qp.recv_layout.exists() && is_working(self.state) {
            qp.rq.shared.clear_state_changed();
        }
        if published {
            qp.flush_if_failed(&mut control);
        }
    }

    #[cold]
    #[inline(never)]
    extern "C" fn sync_and_return(mut self) -> c_int {
        self.sync_and_flush(true);
        // If the optimiser saw the 0, callers would call this and return 0 themselves, and need a stack frame.
        std::hint::black_box(0)
    }

    /// Posts `list` after `nreq` requests that have been written but not yet published.
    #[inline(never)]
    extern "C" fn post_list_generic<const MAY_BE_TRACED: bool>(
        mut self,
        mut list: Option<&RecvWr>,
        bad: Bad<'_>,
        mut nreq: u64,
    ) -> c_int {
        let (qp, mut error) = (self.owner(), None);
        // The pool's work comes first: once the post has released the lock, the QP may be destroyed.
        if nreq == 0 && self.timer.found_work() {
            self.unlocked(|| qp.context.reclaim_rings_in_post());
        }
        while let (Some(request), None) = (list, error) {
            error = self.append(request).err().map(|why| (request, why));
            if MAY_BE_TRACED && error.is_none() {
                let (log, sges) = (&qp.context.log, request.num_sge() as u32);
                probe!(post_recv, log, request.wr_id, sges, qp.number(), false);
            }
            (list, nreq) = (request.next(), nreq + u64::from(error.is_none()));
        }
        let head = self.run.head();
        if nreq != 0 {
            self.record_head(head);
            if !qp.recv_layout.record_db && self.state != QpState::ERR {
                let doorbell = Doorbell::new(DoorbellKind::RQ, qp.number());
                qp.context.ring(doorbell.producer(head));
            }
        }
        if qp.rq.shared.state_changed_after_stores() {
            self.sync_and_flush(nreq != 0);
        }
        if error.is_some() {
            qp.note_refusal();
        }
        drop(self);
        error.map_or(0, |(request, (errno, why))| {
            let (asked, sges, depth) = (
                request.num_sge(),
                qp.granted.max_recv_sge,
                qp.granted.max_recv_wr,
            );
            recv_wqe::refuse(
                &qp.context.log,
                qp,
                request,
                bad,
                errno,
                format_args!("{why} (num_sge {asked}, max_recv_sge {sges}, max_recv_wr {depth})"),
            )
        })
    }
}

impl Qp {
    /// Picks the fast path, once the kernel has said whether the device reads the head from the record.
    pub(super) fn choose_recv_path(&mut self, record_db: bool) {
        self.recv_layout.record_db = record_db;
        let layout = &self.recv_layout;
        Receiver::lock(self).path = match (layout.format, &layout.shadow) {
            _ if !record_db || !layout.exists() => RecvPath::Generic,
            (EntryFormat::ONE_SGE, None) => RecvPath::OneSge,
            (EntryFormat::ONE_MARKED_SGE, None) => RecvPath::OneMarkedSge,
            (EntryFormat::ONE_MARKED_SGE, Some(_)) => RecvPath::OneMarkedSgeShadowed,
            (_, None) => RecvPath::AnyFormat,
            (_, Some(_)) => RecvPath::AnyFormatShadowed,
        };
    }

    /// Delivers the payload of the oldest receive: `in_completion`, or else the `length` bytes that
    /// the device wrote over the WQE.
    ///
    /// # Safety
    ///
    /// The caller is the poller. The device has completed that receive, and its slot is not yet free.
    #[inline(always)]
    pub(super) unsafe fn scatter(&self, in_completion: Option<&[u8]>, length: usize) -> CqeStatus {
        let (layout, oldest) = (&self.recv_layout, self.recv_wq.outstanding.oldest() as u32);
        let (Some(lists), Some(pd)) = (layout.lists(), &self.pd) else {
            return CqeStatus::LOCAL_QP_OP_ERR;
        };
        // SAFETY: the oldest slot is completed and not yet free, as this function requires, so it is the
        // poller's. `length` is checked against the entry's size.
        unsafe {
            let in_ring = || {
                let entry = layout.ring.as_ref()?.get(oldest);
                (length <= size_of_val(entry))
                    .then(|| std::slice::from_raw_parts(entry.as_ptr().cast(), length))
            };
            in_completion
                .or_else(in_ring)
                .map_or(CqeStatus::LOCAL_LENGTH_ERR, |payload| {
                    layout
                        .format
                        .scatter(lists.get(oldest), &self.context.keys, pd.number, payload)
                })
        }
    }
}

pub extern "C" fn post_recv(qp: &Qp, list: Option<&RecvWr>, bad: Bad<'_>) -> c_int {
    let untraced = list.filter(|_| !is_traced!(post_recv));
    match untraced.and_then(|request| Some((request, Receiver::try_lock(qp)?))) {
        Some((request, rq)) => dispatch(rq, request, bad),
        None => post_contended(qp, list, bad),
    }
}

#[inline(always)]
fn dispatch(rq: Receiver<'_>, request: &RecvWr, bad: Bad<'_>) -> c_int {
    match rq.path {
        // SAFETY: the queue has the format that its path names.
        RecvPath::OneSge => unsafe { post_single::<ONE_SGE, false>(rq, request, bad) },
        _ => dispatch_other_formats(rq, request, bad),
    }
}

#[inline(never)]
extern "C" fn dispatch_other_formats(rq: Receiver<'_>, request: &RecvWr, bad: Bad<'_>) -> c_int {
    /// Keeps each copy from saving the registers that another needs. Safety: as for `post_single`.
    #[inline(never)]
    unsafe extern "C" fn apart<const FORMAT: u8, const SHADOWED: bool>(
        rq: Receiver<'_>,
        request: &RecvWr,
        bad: Bad<'_>,
    ) -> c_int {
        // SAFETY: `FORMAT` is `ANY` or the queue's, as this function requires.
        unsafe { post_single::<FORMAT, SHADOWED>(rq, request, bad) }
    }

    // SAFETY: the queue has the format that its path names.
    unsafe {
        match rq.path {
            RecvPath::OneMarkedSge => apart::<ONE_MARKED_SGE, false>(rq, request, bad),
            RecvPath::OneMarkedSgeShadowed => apart::<ONE_MARKED_SGE, true>(rq, request, bad),
            RecvPath::AnyFormat => apart::<ANY, false>(rq, request, bad),
            RecvPath::AnyFormatShadowed => apart::<ANY, true>(rq, request, bad),
            _ => rq.post_list_generic::<false>(Some(request), bad, 0),
        }
    }
}

/// Adds to the free run any slots that completions have freed. A queue that is kept full posts this way.
#[inline(never)]
extern "C" fn extend_run_and_retry(mut rq: Receiver<'_>, request: &RecvWr, bad: Bad<'_>) -> c_int {
    match rq.cursor().extend_run() {
        Some(_) => dispatch(rq, request, bad),
        None => rq.post_list_generic::<false>(Some(request), bad, 0),
    }
}

/// Posts a single request within the free run, and calls nothing to do so.
///
/// # Safety
///
/// `FORMAT` is [`ANY`] or the queue's.
#[inline(always)]
unsafe fn post_single<const FORMAT: u8, const SHADOWED: bool>(
    mut rq: Receiver<'_>,
    request: &RecvWr,
    bad: Bad<'_>,
) -> c_int {
    let (format, shadow) = (
        rq.format_as::<FORMAT>(),
        rq.owner().recv_layout.shadow::<SHADOWED>(),
    );
    if request.next().is_some() {
        // SAFETY: `FORMAT` is `ANY` or the queue's, as this function requires.
        return unsafe { post_list::<FORMAT, SHADOWED>(rq, request, bad) };
    }
    // SAFETY: `FORMAT` is `ANY` or the queue's, as this function requires.
    let Some(run) = unsafe { rq.cursor_as::<FORMAT>() }.free_run() else {
        return extend_run_and_retry(rq, request, bad);
    };
    // SAFETY: `run` and `shadow` are both `rq`'s.
    if unsafe { write::<FORMAT>(&format, &shadow, &run, request) }.is_none() {
        return rq.post_list_generic::<false>(Some(request), bad, 0);
    }
    let head = run.take();
    rq.publish_and_return(head)
}

/// Posts a list while its requests are valid and the free run lasts. `post_list_generic` takes the rest.
///
/// # Safety
///
/// `FORMAT` is [`ANY`] or the queue's.
#[inline(never)]
unsafe extern "C" fn post_list<const FORMAT: u8, const SHADOWED: bool>(
    mut rq: Receiver<'_>,
    mut request: &RecvWr,
    bad: Bad<'_>,
) -> c_int {
    let (format, shadow) = (
        rq.format_as::<FORMAT>(),
        rq.owner().recv_layout.shadow::<SHADOWED>(),
    );
    // SAFETY: `FORMAT` is `ANY` or the queue's, as this function requires.
    let Some(mut run) = unsafe { rq.cursor_as::<FORMAT>() }.extend_run() else {
        return rq.post_list_generic::<false>(Some(request), bad, 0);
    };
    let nreq = loop {
        // SAFETY: `run` and `shadow` are both `rq`'s.
        if unsafe { write::<FORMAT>(&format, &shadow, &run, request) }.is_none() {
            break run.advance_head();
        }
        let Some(next) = request.next() else {
            let head = run.take();
            return rq.publish_and_return(head);
        };
        request = next;
        match run.step() {
            Ok(next_slot) => run = next_slot,
            Err(nreq) => break nreq,
        }
    };
    rq.post_list_generic::<false>(Some(request), bad, nreq)
}

#[inline(never)]
extern "C" fn post_contended(qp: &Qp, list: Option<&RecvWr>, bad: Bad<'_>) -> c_int {
    Receiver::lock(qp).post_list_generic::<true>(list, bad, 0)
}
