//! The send queue, and `ibv_post_send`.
//!
//! A routine that calls nothing posts the requests that have one buffer and fit the window. At the
//! first other one it hands over, with the lock held, to a routine that takes any.

use std::ffi::c_int;

use hns_hw::doorbell::{Doorbell, DoorbellKind};
use hns_hw::wqe::{
    BindSegment, Binding, Header, RC_WQE_INLINE_BYTES, SEND_WQE_BYTES, SendOpcode, Sink,
};

use super::batch::Batch;
use super::compose::{self, Composed, PLAIN_FLAGS, Rc, Refusal, Transport, Ud, Xrc};
use super::geometry::Geometry;
use super::{QueuePair, SEND_RECORD};
use crate::abi::{
    BadRequest, InlineBuffer, SendWr, access, qp_state, qp_type, send_flag, wr_opcode,
};
use crate::memory::mmio::{self, Register};
use crate::memory::{Place, Slot, WorkQueue};
use crate::sync::Guarded;

pub const WQE_SHIFT: u32 = SEND_WQE_BYTES.ilog2();

type Routine = extern "C" fn(&QueuePair, Option<&SendWr>, BadRequest<'_, SendWr>) -> c_int;

#[repr(C, align(64))]
pub struct SendQueue {
    pub queue: WorkQueue,
    routine: Routine,
    register: Register,
    /// The doorbell's first half. With `service_level`, only the head is missing.
    tag: u32,
    /// The service level, in its place within the doorbell's second half.
    service_level: Guarded<u32>,
    /// What every header in the window has: the lap's owner bit and, under DCA, the QP's number.
    pub header: Guarded<Header>,
    /// The same for a request that must not run yet.
    pub draft_header: Guarded<Header>,
    pub next_extended: Guarded<u32>,
    pub extended_mask: u32,
    pub extended_offset: u32,
    pub inline_limit: Guarded<u32>,
    /// The limit for inline data within an RC WQE.
    pub short_inline_limit: Guarded<u32>,
    pub qkey: Guarded<u32>,
    /// Whether a lone WQE is written to `register` whole.
    direct: bool,
    /// Whether the device may run a WQE as soon as its owner bit is valid, doorbell or not.
    pub by_owner: bool,
    /// Whether the kernel picks the service level.
    pub by_dscp: Guarded<bool>,
    pub batch: Batch,
}

impl SendQueue {
    pub fn new(geometry: &Geometry, kind: u32, locked: bool, register: Register) -> Self {
        Self {
            queue: WorkQueue::new(geometry.send_depth, locked),
            routine: match kind {
                qp_type::UD => post_simple::<Ud>,
                qp_type::XRC_SEND => post_simple::<Xrc>,
                _ => post_simple::<Rc>,
            },
            register,
            tag: 0,
            service_level: Guarded::new(0),
            header: Guarded::new(Header::NONE),
            draft_header: Guarded::new(Header::NONE),
            next_extended: Guarded::new(0),
            extended_mask: geometry.extended_sges.saturating_sub(1),
            extended_offset: geometry.extended_offset() as u32,
            inline_limit: Guarded::new(0),
            short_inline_limit: Guarded::new(0),
            qkey: Guarded::new(0),
            direct: false,
            by_owner: false,
            by_dscp: Guarded::new(false),
            batch: Batch::new(),
        }
    }
}

/// The device's opcode for each of verbs' first five, which need no check beyond their payload's.
const PLAIN_OPCODES: [SendOpcode; 5] = {
    let mut table = [SendOpcode::SEND; 5];
    table[wr_opcode::RDMA_WRITE as usize] = SendOpcode::RDMA_WRITE;
    table[wr_opcode::RDMA_WRITE_WITH_IMM as usize] = SendOpcode::RDMA_WRITE_WITH_IMM;
    table[wr_opcode::SEND_WITH_IMM as usize] = SendOpcode::SEND_WITH_IMM;
    table[wr_opcode::RDMA_READ as usize] = SendOpcode::RDMA_READ;
    table
};

/// The header of each plain opcode under each set of flags.
static PLAIN_HEADERS: [[Header; PLAIN_FLAGS as usize + 1]; PLAIN_OPCODES.len()] = {
    let mut table = [[Header::NONE; PLAIN_FLAGS as usize + 1]; PLAIN_OPCODES.len()];
    let mut index = 0;
    while index < PLAIN_OPCODES.len() * table[0].len() {
        let (opcode, flags) = (index / table[0].len(), index % table[0].len());
        table[opcode][flags] =
            Header::new(PLAIN_OPCODES[opcode]).or(compose::flag_bits(flags as u32));
        index += 1;
    }
    table
};

/// The header of a request with a plain opcode that `T` has, less the inline bit.
#[inline(always)]
fn plain_header<T: Transport>(request: &SendWr) -> Option<Header> {
    if T::DATAGRAM && !matches!(request.opcode, wr_opcode::SEND | wr_opcode::SEND_WITH_IMM) {
        return None;
    }
    let flags = request.send_flags
        & if T::DATAGRAM {
            PLAIN_FLAGS & !send_flag::FENCE
        } else {
            PLAIN_FLAGS
        };
    Some(PLAIN_HEADERS.get(request.opcode as usize)?[flags as usize])
}

impl QueuePair {
    pub(super) fn adopt_send_queue(&mut self, by_owner: bool) {
        if let Some(window) = &self.direct_window {
            (self.sq.register, self.sq.direct) = (Register::within(window, 0), true);
        }
        self.sq.by_owner = by_owner;
        self.sq.tag = Doorbell::new(DoorbellKind::SQ, self.number()).0[0] as u32;
        self.limit_inline(u32::MAX);
    }

    pub(super) fn limit_inline(&self, mtu: u32) {
        let limit = self.granted.max_inline_data.min(mtu);
        self.sq.inline_limit.set(limit);
        self.sq
            .short_inline_limit
            .set(limit.min(RC_WQE_INLINE_BYTES as u32));
    }

    #[inline(always)]
    pub(super) fn set_service_level(&self, level: u8) {
        self.sq
            .service_level
            .set((Doorbell::ZERO.service_level(level).0[0] >> u32::BITS) as u32);
    }

    pub(super) fn rewind_send_queue(&self) {
        let sq = &self.sq;
        if sq.by_owner {
            // The first lap's owner bits would be valid again.
            for index in 0..sq.queue.depth().min(sq.queue.head.get()) {
                self.send_slot(index).header(Header::NONE);
            }
        }
        sq.queue.rewind();
        sq.next_extended.set(0);
        self.limit_inline(u32::MAX);
    }

    /// The slot of request `index`, in a ring that is not borrowed.
    #[inline(always)]
    pub(super) fn send_slot(&self, index: u64) -> Slot {
        self.ring
            .contiguous_slot(((index as u32 & self.sq.queue.ids.mask()) as usize) << WQE_SHIFT)
    }

    /// Frees the slot that a completion names, and gives its id.
    #[inline(always)]
    pub fn complete_send(&self, index: u32) -> u64 {
        self.sq.queue.complete_through(index)
    }

    pub(super) fn may_send(&self) -> Composed {
        match self.state() {
            _ if self.kind == qp_type::XRC_RECV => Err(Refusal::NoQueue),
            qp_state::RESET | qp_state::INIT | qp_state::RTR => Err(Refusal::State),
            _ => Ok(()),
        }
    }

    /// The head's place, through a new window. A failed QP's closes again at once, so that every
    /// post to it comes by here and ends in a flush.
    #[inline(always)]
    pub(super) fn reopen_send_queue(&self) -> Composed<Place> {
        let sq = &self.sq;
        self.may_send()?;
        self.provide_ring(&sq.queue).map_err(Refusal::NoRing)?;
        let place = sq
            .queue
            .open(&self.ring, 0, WQE_SHIFT)
            .ok_or(Refusal::Full)?;
        let name = if self.borrower.is_some() {
            Header::dca(self.number())
        } else {
            Header::NONE
        };
        let header = Header::owner(sq.queue.head.get(), sq.queue.depth()) | name;
        sq.header.set(header);
        sq.draft_header.set(if sq.by_owner {
            header ^ Header::OWNER
        } else {
            header
        });
        if self.has_failed() {
            sq.queue.close();
        }
        Ok(place)
    }

    /// Completes a WQE.
    #[inline(always)]
    fn seal(&self, mut wqe: Slot, header: Header) {
        // In owner-bit mode the header is what publishes the rest, extended SGEs included.
        mmio::to_device_if(self.sq.by_owner);
        wqe.header(header | self.sq.header.get());
    }

    /// Tells the device of the requests from `first` to `head`.
    #[inline(always)]
    pub(super) fn ring_send_doorbell(&self, first: u64, head: u64) {
        let sq = &self.sq;
        let doorbell =
            Doorbell([u64::from(sq.tag) | u64::from(sq.service_level.get()) << u32::BITS]);
        if sq.direct && first + 1 == head {
            let mut wqe = self.send_slot(first);
            wqe.header(
                wqe.current_header()
                    | Header::direct(doorbell.get(Doorbell::SL) as u8, head as u16),
            );
            self.record_send_head(head);
            sq.register.push(wqe);
        } else {
            self.record_send_head(head);
            sq.register.ring(doorbell.producer(head as u16));
        }
    }

    /// The record comes before the doorbell, so that a flush covers all that the device knows of.
    #[inline(always)]
    fn record_send_head(&self, head: u64) {
        // The WQEs must be in memory before anything points at them.
        mmio::to_device();
        self.record.set_head::<SEND_RECORD>(head);
    }

    /// Publishes the requests from `first` on, whatever the QP's state, and releases the lock.
    #[inline(always)]
    pub(super) fn finish_sending(&self, first: u64) {
        let head = self.sq.queue.head.get();
        let to_flush = head != first && self.has_failed();
        if to_flush {
            self.record_send_head(head);
        } else if head != first {
            self.ring_send_doorbell(first, head);
        }
        self.sq.queue.lock.release();
        if to_flush {
            self.flush();
        }
    }

    /// Writes what a plain request has besides its payload. An operand that the opcode does not
    /// use is copied all the same: the device ignores it, and asking would cost more.
    #[inline(always)]
    fn put_operands<T: Transport>(&self, wqe: &mut Slot, request: &SendWr) -> Option<()> {
        let immediate = u32::from_be(request.imm_data);
        if T::DATAGRAM {
            let (target, address) = (request.datagram(), request.datagram().address()?);
            wqe.begin(immediate, address.pd);
            self.put_destination(wqe, address, target.remote_qpn, target.remote_qkey);
        } else {
            wqe.begin(immediate, if T::XRC { request.qp_type } else { 0 });
            wqe.remote(request.rdma().rkey, request.rdma().remote_addr);
        }
        Some(())
    }

    /// Writes a plain request with one buffer as number `index`, if it is one and has a place.
    #[inline(always)]
    fn append_simple<T: Transport>(&self, request: &SendWr, index: u64) -> Option<()> {
        let place = self
            .sq
            .queue
            .place(index, WQE_SHIFT)
            .filter(|_| request.num_sge == 1)?;
        let header = plain_header::<T>(request)?;
        let mut wqe = place.label(request.wr_id);
        self.put_operands::<T>(&mut wqe, request)?;
        let sge = request.sg_list.of(1)[0];
        if request.send_flags & send_flag::INLINE == 0 {
            (sge.length != 0).then(|| self.put_sge::<T>(&mut wqe, sge))?;
            self.seal(wqe, header);
        } else {
            let short = !T::DATAGRAM
                && sge.length <= self.sq.short_inline_limit.get()
                && request.opcode != wr_opcode::RDMA_READ;
            short.then(|| self.put_short_inline(&mut wqe, sge.bytes()))?;
            self.seal(wqe, header | Header::INLINE);
        }
        Some(())
    }

    /// Writes any request at the head. A refused one leaves its slot's header as it was.
    #[inline(always)]
    fn append<T: Transport>(&self, request: &SendWr) -> Composed {
        let (queue, head) = (&self.sq.queue, self.sq.queue.head.get());
        if request.num_sge as u32 > self.granted.max_send_sge {
            return self.may_send().and(Err(Refusal::Sges(request.num_sge)));
        }
        let place = queue
            .place(head, WQE_SHIFT)
            .map_or_else(|| self.reopen_send_queue(), Ok)?;
        let mut wqe = place.label(request.wr_id);
        let header = match plain_header::<T>(request) {
            Some(header) => {
                self.put_operands::<T>(&mut wqe, request)
                    .ok_or(Refusal::NoAddress)?;
                self.put_payload::<T>(&mut wqe, header, request)?
            }
            None if T::DATAGRAM => return Err(Refusal::Opcode(request.opcode)),
            None => self.put_special::<T>(wqe, request)?,
        };
        self.seal(wqe, header);
        queue.head.set(head + 1);
        Ok(())
    }

    #[inline(always)]
    fn put_payload<T: Transport>(
        &self,
        wqe: &mut Slot,
        header: Header,
        request: &SendWr,
    ) -> Composed<Header> {
        let sges = request.sg_list.of(request.num_sge as usize);
        if request.send_flags & send_flag::INLINE == 0 {
            return self.put_sges::<T>(wqe, sges).map(|()| header);
        }
        self.put_inline::<T>(&mut { *wqe }, header.opcode(), sges)
            .map(|()| header | Header::INLINE)
    }

    /// Writes an atomic, an invalidating send or a window binding.
    #[inline(never)]
    fn put_special<T: Transport>(&self, mut wqe: Slot, request: &SendWr) -> Composed<Header> {
        let header = |opcode| Header::new(opcode) | compose::flags::<T>(request.send_flags);
        let (srq, atomic) = (if T::XRC { request.qp_type } else { 0 }, request.atomic());
        let (opcode, swap_or_add, compare) = match request.opcode {
            wr_opcode::ATOMIC_CMP_AND_SWP => (
                SendOpcode::ATOM_CMP_AND_SWAP,
                atomic.swap,
                atomic.compare_add,
            ),
            wr_opcode::ATOMIC_FETCH_AND_ADD => {
                (SendOpcode::ATOM_FETCH_AND_ADD, atomic.compare_add, 0)
            }
            wr_opcode::SEND_WITH_INV => {
                wqe.begin(request.imm_data, srq);
                return self.put_payload::<T>(&mut wqe, header(SendOpcode::SEND_WITH_INV), request);
            }
            wr_opcode::BIND_MW => {
                wqe.bind(&binding(request).ok_or(Refusal::Binding)?);
                return Ok(header(SendOpcode::BIND_MW));
            }
            other => return Err(Refusal::Opcode(other)),
        };
        wqe.begin(0, srq);
        wqe.remote(atomic.rkey, atomic.remote_addr);
        wqe.atomic(swap_or_add, compare);
        self.put_atomic_buffer(&mut wqe, request.sg_list.of(request.num_sge as usize))?;
        Ok(header(opcode))
    }
}

fn binding(request: &SendWr) -> Option<Binding> {
    let (bind, info) = (request.bind(), &request.bind().bind_info);
    let allows = |flag| u64::from(info.mw_access_flags & flag != 0);
    let remote = access::REMOTE_READ | access::REMOTE_WRITE | access::REMOTE_ATOMIC;
    bind.window()
        .filter(|_| info.mw_access_flags & !remote == 0)
        .map(|_| Binding {
            new_rkey: bind.rkey,
            region_rkey: info.region().map_or(0, |region| region.rkey.get()),
            address: info.addr,
            length: info.length,
            access: BindSegment::ZERO
                .with(BindSegment::MW_RR_EN, allows(access::REMOTE_READ))
                .with(BindSegment::MW_RW_EN, allows(access::REMOTE_WRITE))
                .with(BindSegment::MW_RA_EN, allows(access::REMOTE_ATOMIC)),
        })
}

pub extern "C" fn post_send(
    qp: &QueuePair,
    list: Option<&SendWr>,
    bad: BadRequest<'_, SendWr>,
) -> c_int {
    (qp.sq.routine)(qp, list, bad)
}

extern "C" fn post_simple<T: Transport>(
    qp: &QueuePair,
    list: Option<&SendWr>,
    bad: BadRequest<'_, SendWr>,
) -> c_int {
    let queue = &qp.sq.queue;
    let Some(mut request) = list.filter(|_| queue.lock.acquire_quickly()) else {
        return post_contended::<T>(qp, list, bad);
    };
    let mut head = queue.head.get();
    loop {
        if qp.append_simple::<T>(request, head).is_none() {
            return post_rest::<T>(qp, Some(request), bad, head);
        }
        head += 1;
        match request.next() {
            Some(next) => request = next,
            None => break,
        }
    }
    qp.ring_send_doorbell(queue.head.replace(head), head);
    queue.lock.release();
    0
}

#[cold]
#[inline(never)]
extern "C" fn post_contended<T: Transport>(
    qp: &QueuePair,
    list: Option<&SendWr>,
    bad: BadRequest<'_, SendWr>,
) -> c_int {
    qp.sq.queue.lock.acquire();
    post_rest::<T>(qp, list, bad, qp.sq.queue.head.get())
}

/// Takes over with the lock held, and with requests written up to `head` but not yet published.
#[inline(never)]
extern "C" fn post_rest<T: Transport>(
    qp: &QueuePair,
    mut list: Option<&SendWr>,
    bad: BadRequest<'_, SendWr>,
    head: u64,
) -> c_int {
    let first = qp.sq.queue.head.replace(head);
    while let Some(request) = list {
        if let Err(refusal) = qp.append::<T>(request) {
            return refuse(qp, request, bad, first, refusal);
        }
        list = request.next();
    }
    qp.finish_sending(first);
    0
}

#[cold]
#[inline(never)]
fn refuse(
    qp: &QueuePair,
    request: &SendWr,
    bad: BadRequest<'_, SendWr>,
    first: u64,
    refusal: Refusal,
) -> c_int {
    let errno = qp.refuse_send(request.wr_id, refusal);
    qp.finish_sending(first);
    if let Some(bad) = bad {
        bad.write(request);
    }
    errno.0
}
