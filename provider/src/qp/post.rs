//! `ibv_post_send`.
//!
//! The common requests have routines that call nothing: one for a lone request with one buffer,
//! which needs so few registers that it saves none, one for a lone request with several, and one
//! for a list. Whatever they cannot post they hand over, with the lock held, to a routine that
//! takes any request and refuses the bad ones.

use std::ffi::c_int;

use hns_hw::wqe::{BindSegment, Binding, Header, Operands, RcWqe, SendOpcode, Sink};

use super::QueuePair;
use super::compose::{self, Composed, PLAIN_FLAGS, Rc, Refusal, Transport, Ud, Xrc};
use super::send::WQE_SHIFT;
use crate::abi::{
    BadRequest, InlineBuffer, SendWr, access, mw_type, qp_type, send_flag, wr_opcode,
};
use crate::memory::{Place, Slot, mmio};

type Bad<'a> = BadRequest<'a, SendWr>;

/// The device's opcode for each of verbs' first five, which need no check beyond their payload's.
const PLAIN_OPCODES: [SendOpcode; 5] = {
    let mut table = [SendOpcode::SEND; 5];
    table[wr_opcode::RDMA_WRITE as usize] = SendOpcode::RDMA_WRITE;
    table[wr_opcode::RDMA_WRITE_WITH_IMM as usize] = SendOpcode::RDMA_WRITE_WITH_IMM;
    table[wr_opcode::SEND_WITH_IMM as usize] = SendOpcode::SEND_WITH_IMM;
    table[wr_opcode::RDMA_READ as usize] = SendOpcode::RDMA_READ;
    table
};

/// The sets of flags that a header shows, and the rows of [`PLAIN_HEADERS`].
const ROW: u32 = PLAIN_FLAGS + 1;

/// The header of each plain opcode under each set of flags.
static PLAIN_HEADERS: [Header; (ROW * ROW) as usize] = {
    let mut table = [Header::NONE; (ROW * ROW) as usize];
    let mut index = 0;
    while index < PLAIN_OPCODES.len() * ROW as usize {
        let (opcode, flags) = (index / ROW as usize, index as u32 % ROW);
        table[index] = Header::new(PLAIN_OPCODES[opcode]).or(compose::flag_bits(flags));
        index += 1;
    }
    table
};

#[inline(always)]
fn is_plain<T: Transport>(request: &SendWr) -> bool {
    if T::DATAGRAM {
        matches!(request.opcode, wr_opcode::SEND | wr_opcode::SEND_WITH_IMM)
    } else {
        (request.opcode as usize) < PLAIN_OPCODES.len()
    }
}

/// The header of a plain request, less the inline bit.
#[inline(always)]
fn plain_header<T: Transport>(request: &SendWr) -> Header {
    PLAIN_HEADERS
        [(request.opcode % ROW * ROW + compose::plain_flags::<T>(request.send_flags)) as usize]
}

/// The remote SRQ of a request.
#[inline(always)]
fn srq<T: Transport>(request: &SendWr) -> u32 {
    if T::XRC {
        request.qp_type & RcWqe::XRC_SRQN.max() as u32
    } else {
        0
    }
}

impl QueuePair {
    /// The operands of a plain request. A datagram's path goes into `wqe` at once.
    ///
    /// An operand that the opcode does not use is copied all the same: the device ignores it, and
    /// asking would cost more.
    #[inline(always)]
    fn operands<T: Transport>(&self, wqe: &mut Slot, request: &SendWr) -> Option<Operands> {
        let immediate = u32::from_be(request.imm_data);
        if T::DATAGRAM {
            let (target, address) = (request.datagram(), request.datagram().address()?);
            let qkey = self.put_path(wqe, address, target.remote_qkey);
            return Some(Operands::datagram(
                immediate,
                address.pd,
                &address.path,
                target.remote_qpn,
                qkey,
            ));
        }
        let (rkey, address) = (request.rdma().rkey, request.rdma().remote_addr);
        Some(Operands {
            immediate,
            domain: srq::<T>(request),
            rkey,
            address,
        })
    }

    /// Comes between a WQE's body and its header. In owner-bit mode the header is what publishes
    /// the rest, extended SGEs included.
    #[inline(always)]
    fn before_header(&self) {
        mmio::to_device_if(self.sq.by_owner);
    }

    /// Writes the body of a request that has `count` SGEs, if it is plain.
    #[inline(always)]
    fn start_plain<T: Transport>(&self, request: &SendWr, place: Place, count: u8) -> Option<Slot> {
        let mut wqe = is_plain::<T>(request).then(|| place.label(request.wr_id))?;
        let operands = self.operands::<T>(&mut wqe, request)?;
        wqe.body(operands, count, self.sq.next_extended.get());
        Some(wqe)
    }

    #[inline(always)]
    fn seal_plain<T: Transport>(
        &self,
        mut wqe: Slot,
        request: &SendWr,
        length: u32,
        inline: Header,
    ) {
        self.before_header();
        wqe.seal(
            plain_header::<T>(request) | inline | self.sq.header.get(),
            length,
        );
    }

    /// Writes a request that has one SGE, if it is of the common kinds.
    #[inline(always)]
    fn append_single<T: Transport>(&self, request: &SendWr, place: Place) -> Option<()> {
        let mut wqe = self.start_plain::<T>(request, place, 1)?;
        let sge = request.sg_list.first();
        let length = Some(sge.length_and_key() as u32).filter(|&length| length != 0)?;
        if request.send_flags & send_flag::INLINE == 0 {
            self.put_sge::<T>(&mut wqe, sge);
            self.seal_plain::<T>(wqe, request, length, Header::NONE);
        } else {
            let short = !T::DATAGRAM && length <= self.sq.short_inline_limit.get();
            (short && request.opcode != wr_opcode::RDMA_READ)
                .then(|| wqe.inline_data(sge.bytes()))?;
            self.seal_plain::<T>(wqe, request, length, Header::INLINE);
        }
        Some(())
    }

    /// The same for a request that has several.
    #[inline(always)]
    fn append_gathered<T: Transport>(&self, request: &SendWr, place: Place) -> Option<()> {
        let count = request.num_sge as u32;
        if count > self.granted.max_send_sge || request.send_flags & send_flag::INLINE != 0 {
            return None;
        }
        let mut wqe = self.start_plain::<T>(request, place, count as u8)?;
        let length = self.copy_sges::<T>(&mut wqe, request.sg_list.of(count as usize))?;
        self.seal_plain::<T>(wqe, request, length, Header::NONE);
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
            .place(WQE_SHIFT)
            .map_or_else(|| self.reopen_send_queue(), Ok)?;
        let mut wqe = place.label(request.wr_id);
        let header = if is_plain::<T>(request) {
            let operands = self
                .operands::<T>(&mut wqe, request)
                .ok_or(Refusal::NoAddress)?;
            wqe.body(operands, 0, 0);
            self.put_payload::<T>(&mut wqe, plain_header::<T>(request), request)?
        } else if T::DATAGRAM {
            return Err(Refusal::Opcode(request.opcode));
        } else {
            self.put_special::<T>(wqe, request)?
        };
        self.before_header();
        wqe.header(header | self.sq.header.get());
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
        let (srq, atomic) = (srq::<T>(request), request.atomic());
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
    // A window has no local rights, but programs pass the flags that they gave the region.
    let known =
        access::REMOTE_READ | access::REMOTE_WRITE | access::REMOTE_ATOMIC | access::LOCAL_WRITE;
    bind.window()
        .filter(|_| info.mw_access_flags & !known == 0)
        .map(|window| Binding {
            new_rkey: bind.rkey,
            region_rkey: info.region().map_or(0, |region| region.rkey.get()),
            address: info.addr,
            length: info.length,
            access: BindSegment::ZERO
                .with(
                    BindSegment::MW_TYPE,
                    u64::from(window.r#type.get() == mw_type::TYPE_2),
                )
                .with(BindSegment::MW_RR_EN, allows(access::REMOTE_READ))
                .with(BindSegment::MW_RW_EN, allows(access::REMOTE_WRITE))
                .with(BindSegment::MW_RA_EN, allows(access::REMOTE_ATOMIC)),
        })
}

pub extern "C" fn post_send(qp: &QueuePair, list: Option<&SendWr>, bad: Bad<'_>) -> c_int {
    // A branch that always goes one way is cheaper than a second jump through a pointer.
    if qp.sq.kind == qp_type::RC {
        post::<Rc>(qp, list, bad)
    } else {
        post_other(qp, list, bad)
    }
}

#[inline(never)]
extern "C" fn post_other(qp: &QueuePair, list: Option<&SendWr>, bad: Bad<'_>) -> c_int {
    if qp.sq.kind == qp_type::UD {
        post::<Ud>(qp, list, bad)
    } else {
        post_xrc(qp, list, bad)
    }
}

#[inline(never)]
extern "C" fn post_xrc(qp: &QueuePair, list: Option<&SendWr>, bad: Bad<'_>) -> c_int {
    post::<Xrc>(qp, list, bad)
}

#[inline(always)]
fn post<T: Transport>(qp: &QueuePair, list: Option<&SendWr>, bad: Bad<'_>) -> c_int {
    match list.filter(|_| qp.sq.queue.lock.acquire_quickly()) {
        None => post_contended::<T>(qp, list, bad),
        Some(request) if request.next().is_some() => post_list::<T>(qp, request, bad),
        Some(request) if request.num_sge != 1 => post_gathered::<T>(qp, request, bad),
        Some(request) => post_lone::<T>(qp, request, bad, |place| {
            qp.append_single::<T>(request, place)
        }),
    }
}

#[inline(never)]
extern "C" fn post_gathered<T: Transport>(qp: &QueuePair, request: &SendWr, bad: Bad<'_>) -> c_int {
    post_lone::<T>(qp, request, bad, |place| {
        qp.append_gathered::<T>(request, place)
    })
}

#[inline(always)]
fn post_lone<T: Transport>(
    qp: &QueuePair,
    request: &SendWr,
    bad: Bad<'_>,
    append: impl FnOnce(Place) -> Option<()>,
) -> c_int {
    let queue = &qp.sq.queue;
    if queue.place(WQE_SHIFT).and_then(append).is_none() {
        return post_rest::<T>(qp, Some(request), bad, queue.head.get());
    }
    let head = queue.head.get() + 1;
    queue.head.set(head);
    qp.ring_send_doorbell(head, || true);
    queue.lock.release();
    0
}

#[inline(never)]
extern "C" fn post_list<T: Transport>(qp: &QueuePair, first: &SendWr, bad: Bad<'_>) -> c_int {
    let queue = &qp.sq.queue;
    let (window, mut list, mut head) = (queue.window(), Some(first), queue.head.get());
    while let Some(request) = list {
        let place = window
            .place(head, WQE_SHIFT)
            .filter(|_| request.num_sge == 1);
        if place
            .and_then(|place| qp.append_single::<T>(request, place))
            .is_none()
        {
            return post_rest::<T>(qp, list, bad, head);
        }
        (list, head) = (request.next(), head + 1);
    }
    queue.head.set(head);
    qp.ring_send_doorbell(head, || false);
    queue.lock.release();
    0
}

#[cold]
#[inline(never)]
extern "C" fn post_contended<T: Transport>(
    qp: &QueuePair,
    list: Option<&SendWr>,
    bad: Bad<'_>,
) -> c_int {
    qp.sq.queue.lock.acquire();
    post_rest::<T>(qp, list, bad, qp.sq.queue.head.get())
}

/// Takes over with the lock held, and with requests written up to `head` but not yet published.
#[inline(never)]
extern "C" fn post_rest<T: Transport>(
    qp: &QueuePair,
    mut list: Option<&SendWr>,
    bad: Bad<'_>,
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
fn refuse(qp: &QueuePair, request: &SendWr, bad: Bad<'_>, first: u64, refusal: Refusal) -> c_int {
    let errno = qp.refuse_send(request.wr_id, refusal);
    qp.finish_sending(first);
    if let Some(bad) = bad {
        bad.write(request);
    }
    errno.0
}
