//! `ibv_wr_*`: requests built call by call, and posted all together or not at all.
//!
//! The queue's lock is held from start to completion. Requests go straight into the ring. In
//! owner-bit mode they carry the wrong owner bit until the batch completes, so none can run early.

use std::ffi::c_int;

use hns_hw::wqe::{Header, Operands, RcWqe, SendOpcode, Sink, UdWqe};

use super::QueuePair;
use super::compose::{self, Composed, Rc, Refusal, Transport, Ud};
use super::send::WQE_SHIFT;
use crate::abi::{Bytes, DataBuf, List, Sge, SgeList, qp_ex_mask, qp_type, send_op};
use crate::address::AddressHandle;
use crate::errno::Errno;
use crate::memory::{Place, Slot, mmio};
use crate::sync::Guarded;

/// What the batch expects next. From `AwaitsAtomicBuffer` on, the window is closed, so that a new
/// request has to come by the slow path and be checked against this.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    /// The current request may be given its data. Without any it is an empty message.
    AwaitsData,
    HasData,
    Empty,
    AwaitsAtomicBuffer,
    Failed,
}

pub struct Batch {
    current: Guarded<Slot>,
    /// The head and the extended ring's index at the start, to go back to.
    first: Guarded<u64>,
    first_extended: Guarded<u32>,
    stage: Guarded<Stage>,
    /// Why it has failed.
    errno: Guarded<Errno>,
}

impl Batch {
    pub fn new() -> Self {
        Self {
            current: Guarded::new(Slot::void()),
            first: Guarded::new(0),
            first_extended: Guarded::new(0),
            stage: Guarded::new(Stage::Empty),
            errno: Guarded::new(Errno::EINVAL),
        }
    }
}

/// The `send_ops_flags` that a type of QP has.
pub fn operations(kind: u32) -> u64 {
    let datagram = send_op::SEND | send_op::SEND_WITH_IMM;
    let rdma = send_op::RDMA_WRITE | send_op::RDMA_WRITE_WITH_IMM | send_op::RDMA_READ;
    let atomic = send_op::ATOMIC_CMP_AND_SWP | send_op::ATOMIC_FETCH_AND_ADD;
    match kind {
        qp_type::UD => datagram,
        qp_type::XRC_RECV => 0,
        _ => datagram | send_op::SEND_WITH_INV | rdma | atomic,
    }
}

impl QueuePair {
    pub(super) fn offer_batches(&self) {
        let verbs = &self.verbs.qp_ex;
        verbs.wr_start.set(Some(start));
        verbs.wr_complete.set(Some(complete));
        verbs.wr_abort.set(Some(abort));
        if self.is_datagram() {
            self.offer_sends::<Ud>();
            verbs.wr_set_ud_addr.set(Some(set_ud_addr));
        } else {
            self.offer_sends::<Rc>();
            verbs.wr_send_inv.set(Some(send_inv));
            verbs.wr_rdma_read.set(Some(rdma_read));
            verbs.wr_rdma_write.set(Some(rdma_write));
            verbs.wr_rdma_write_imm.set(Some(rdma_write_imm));
            verbs.wr_atomic_cmp_swp.set(Some(atomic_cmp_swp));
            verbs.wr_atomic_fetch_add.set(Some(atomic_fetch_add));
        }
        if self.sq.kind == qp_type::XRC_SEND {
            verbs.wr_set_xrc_srqn.set(Some(set_xrc_srqn));
        }
        let mask = self
            .verbs
            .comp_mask(self.context.library.release.qp_comp_mask_offset());
        mask.set(mask.get() | qp_ex_mask::EX);
    }

    fn offer_sends<T: Transport>(&self) {
        let verbs = &self.verbs.qp_ex;
        verbs.wr_send.set(Some(send::<T>));
        verbs.wr_send_imm.set(Some(send_imm::<T>));
        verbs.wr_set_sge.set(Some(set_sge::<T>));
        verbs.wr_set_sge_list.set(Some(set_sge_list::<T>));
        verbs.wr_set_inline_data.set(Some(set_inline_data::<T>));
        verbs
            .wr_set_inline_data_list
            .set(Some(set_inline_data_list::<T>));
    }

    /// Starts a request, as an empty message.
    #[inline(always)]
    fn request<T: Transport>(&self, opcode: SendOpcode, operands: Operands) {
        match self.sq.queue.place(WQE_SHIFT) {
            Some(place) => self.draft::<T>(place, opcode, operands),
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
        &self,
        rkey: u32,
        address: u64,
        immediate: u32,
        opcode: SendOpcode,
    ) {
        let place = match self.sq.batch.stage.get() {
            Stage::Failed => return,
            Stage::AwaitsAtomicBuffer => Err(Refusal::AtomicBuffer),
            _ => self.reopen_send_queue(),
        };
        match place {
            Ok(place) => self.draft::<T>(
                place,
                opcode,
                Operands {
                    immediate,
                    domain: 0,
                    rkey,
                    address,
                },
            ),
            Err(refusal) => self.fail_batch(refusal),
        }
    }

    #[inline(always)]
    fn draft<T: Transport>(&self, place: Place, opcode: SendOpcode, operands: Operands) {
        let (sq, verbs) = (&self.sq, &self.verbs.qp_ex);
        sq.queue.head.set(sq.queue.head.get() + 1);
        let mut wqe = place.label(verbs.wr_id.get());
        sq.batch.current.set(wqe);
        sq.batch.stage.set(Stage::AwaitsData);
        // On a datagram this clears the last lap's destination QP and key.
        wqe.body(operands, 0, sq.next_extended.get());
        wqe.seal(
            Header::new(opcode) | compose::flags::<T>(verbs.wr_flags.get()) | sq.draft_header.get(),
            0,
        );
    }

    fn request_atomic(
        &self,
        opcode: SendOpcode,
        rkey: u32,
        address: u64,
        swap_or_add: u64,
        compare: u64,
    ) {
        self.request::<Rc>(
            opcode,
            Operands {
                rkey,
                address,
                ..Operands::default()
            },
        );
        let batch = &self.sq.batch;
        if batch.stage.get() != Stage::Failed {
            batch.current.get().atomic(swap_or_add, compare);
            batch.stage.set(Stage::AwaitsAtomicBuffer);
            self.sq.queue.close();
        }
    }

    /// The first refusal stands, and `ibv_wr_complete` returns it.
    #[cold]
    #[inline(never)]
    fn fail_batch(&self, refusal: Refusal) {
        let batch = &self.sq.batch;
        if batch.stage.replace(Stage::Failed) != Stage::Failed {
            batch
                .errno
                .set(self.refuse_send(self.verbs.qp_ex.wr_id.get(), refusal));
            self.sq.queue.close();
        }
    }

    /// Gives the current request its data. `put` is told whether the request is an atomic.
    #[inline(always)]
    fn set_data(&self, put: impl FnOnce(&mut Slot, bool) -> Composed) {
        let batch = &self.sq.batch;
        let result = match batch.stage.get() {
            stage @ (Stage::AwaitsData | Stage::AwaitsAtomicBuffer) => {
                put(&mut batch.current.get(), stage != Stage::AwaitsData)
            }
            _ => Err(Refusal::NoRequest),
        };
        match result {
            Ok(()) => batch.stage.set(Stage::HasData),
            Err(refusal) => self.fail_batch(refusal),
        }
    }

    /// The current request, for a setter that may come before or after its data.
    #[inline(always)]
    fn current_request(&self) -> Composed<Slot> {
        match self.sq.batch.stage.get() {
            Stage::Empty | Stage::Failed => Err(Refusal::NoRequest),
            _ => Ok(self.sq.batch.current.get()),
        }
    }

    /// Forgets the batch's requests, and releases the lock.
    fn roll_back(&self) {
        let sq = &self.sq;
        sq.queue.head.set(sq.batch.first.get());
        sq.next_extended.set(sq.batch.first_extended.get());
        // The window may have moved on to the next lap.
        sq.queue.close();
        sq.queue.lock.release();
    }
}

extern "C" fn start(qp: &QueuePair) {
    if !qp.sq.queue.lock.acquire_quickly() {
        return start_contended(qp);
    }
    begin(qp);
}

#[cold]
#[inline(never)]
extern "C" fn start_contended(qp: &QueuePair) {
    qp.sq.queue.lock.acquire();
    begin(qp);
}

#[inline(always)]
fn begin(qp: &QueuePair) {
    let sq = &qp.sq;
    sq.batch.first.set(sq.queue.head.get());
    sq.batch.first_extended.set(sq.next_extended.get());
    sq.batch.stage.set(Stage::Empty);
}

extern "C" fn complete(qp: &QueuePair) -> c_int {
    let sq = &qp.sq;
    if sq.batch.stage.get() > Stage::HasData || sq.by_owner || qp.has_failed() {
        return complete_any(qp);
    }
    let head = sq.queue.head.get();
    qp.ring_send_doorbell(head, || sq.batch.first.get() + 1 == head);
    sq.queue.lock.release();
    0
}

#[inline(never)]
extern "C" fn complete_any(qp: &QueuePair) -> c_int {
    let (sq, first) = (&qp.sq, qp.sq.batch.first.get());
    match sq.batch.stage.get() {
        Stage::Empty => qp
            .may_send()
            .unwrap_or_else(|refusal| qp.fail_batch(refusal)),
        Stage::AwaitsAtomicBuffer => qp.fail_batch(Refusal::AtomicBuffer),
        _ => {}
    }
    if sq.batch.stage.get() == Stage::Failed {
        let errno = sq.batch.errno.get();
        qp.roll_back();
        return errno.0;
    }
    if sq.by_owner {
        // Every request is whole before any becomes valid, so one barrier serves the batch.
        mmio::to_device();
        for mut wqe in (first..sq.queue.head.get()).map(|index| qp.send_slot(index)) {
            wqe.header(wqe.current_header() ^ Header::OWNER);
        }
    }
    qp.finish_sending(first);
    0
}

extern "C" fn abort(qp: &QueuePair) {
    qp.roll_back();
}

extern "C" fn send<T: Transport>(qp: &QueuePair) {
    qp.request::<T>(SendOpcode::SEND, Operands::default());
}

extern "C" fn send_imm<T: Transport>(qp: &QueuePair, immediate: u32) {
    qp.request::<T>(
        SendOpcode::SEND_WITH_IMM,
        Operands {
            immediate: u32::from_be(immediate),
            ..Operands::default()
        },
    );
}

extern "C" fn send_inv(qp: &QueuePair, key: u32) {
    qp.request::<Rc>(
        SendOpcode::SEND_WITH_INV,
        Operands {
            immediate: key,
            ..Operands::default()
        },
    );
}

extern "C" fn rdma_read(qp: &QueuePair, rkey: u32, address: u64) {
    qp.request::<Rc>(
        SendOpcode::RDMA_READ,
        Operands {
            rkey,
            address,
            ..Operands::default()
        },
    );
}

extern "C" fn rdma_write(qp: &QueuePair, rkey: u32, address: u64) {
    qp.request::<Rc>(
        SendOpcode::RDMA_WRITE,
        Operands {
            rkey,
            address,
            ..Operands::default()
        },
    );
}

extern "C" fn rdma_write_imm(qp: &QueuePair, rkey: u32, address: u64, immediate: u32) {
    qp.request::<Rc>(
        SendOpcode::RDMA_WRITE_WITH_IMM,
        Operands {
            immediate: u32::from_be(immediate),
            domain: 0,
            rkey,
            address,
        },
    );
}

extern "C" fn atomic_cmp_swp(qp: &QueuePair, rkey: u32, address: u64, compare: u64, swap: u64) {
    qp.request_atomic(SendOpcode::ATOM_CMP_AND_SWAP, rkey, address, swap, compare);
}

extern "C" fn atomic_fetch_add(qp: &QueuePair, rkey: u32, address: u64, add: u64) {
    qp.request_atomic(SendOpcode::ATOM_FETCH_AND_ADD, rkey, address, add, 0);
}

extern "C" fn set_xrc_srqn(qp: &QueuePair, number: u32) {
    match qp.current_request() {
        Ok(mut wqe) => wqe.set(0, RcWqe::XRC_SRQN, number.into()),
        Err(refusal) => qp.fail_batch(refusal),
    }
}

extern "C" fn set_ud_addr(qp: &QueuePair, address: Option<&AddressHandle>, qpn: u32, qkey: u32) {
    match (qp.current_request(), address) {
        (Ok(mut wqe), Some(address)) => {
            let qkey = qp.put_path(&mut wqe, address, qkey);
            // Field by field, since inline data may already lie between them.
            wqe.set(0, UdWqe::PD, address.pd.into());
            wqe.set(0, UdWqe::UDPSPN, address.path.get(UdWqe::UDPSPN));
            wqe.set(
                0,
                RcWqe::VA,
                Operands::datagram(0, 0, &address.path, qpn, qkey).address,
            );
        }
        (request, _) => qp.fail_batch(request.err().unwrap_or(Refusal::NoAddress)),
    }
}

extern "C" fn set_sge<T: Transport>(qp: &QueuePair, lkey: u32, addr: u64, length: u32) {
    let batch = &qp.sq.batch;
    if batch.stage.get() != Stage::AwaitsData || length == 0 {
        return set_unusual_sge::<T>(qp, lkey, addr, length);
    }
    let mut wqe = batch.current.get();
    qp.put_sge::<T>(&mut wqe, &Sge { addr, length, lkey });
    wqe.set(0, RcWqe::MSG_LEN, length.into());
    wqe.set(0, RcWqe::SGE_NUM, 1);
    // Only a setter that has used the extended ring must be the request's last.
    if T::DATAGRAM {
        batch.stage.set(Stage::HasData);
    }
}

#[inline(never)]
extern "C" fn set_unusual_sge<T: Transport>(qp: &QueuePair, lkey: u32, addr: u64, length: u32) {
    set_sges::<T>(qp, &[Sge { addr, length, lkey }]);
}

extern "C" fn set_sge_list<T: Transport>(qp: &QueuePair, count: usize, list: SgeList) {
    let (batch, mut wqe) = (&qp.sq.batch, qp.sq.batch.current.get());
    let usual = count <= qp.granted.max_send_sge as usize && batch.stage.get() == Stage::AwaitsData;
    let Some(length) = usual
        .then(|| qp.copy_sges::<T>(&mut wqe, list.of(count)))
        .flatten()
    else {
        return set_unusual_sge_list::<T>(qp, count, list);
    };
    wqe.set(0, RcWqe::MSG_LEN, length.into());
    wqe.set(0, RcWqe::SGE_NUM, count as u64);
    batch.stage.set(Stage::HasData);
}

#[inline(never)]
extern "C" fn set_unusual_sge_list<T: Transport>(qp: &QueuePair, count: usize, list: SgeList) {
    if count > qp.granted.max_send_sge as usize {
        return qp.fail_batch(Refusal::Sges(count.try_into().unwrap_or(c_int::MAX)));
    }
    set_sges::<T>(qp, list.of(count));
}

#[inline(always)]
fn set_sges<T: Transport>(qp: &QueuePair, sges: &[Sge]) {
    qp.set_data(|wqe, atomic| {
        if atomic {
            qp.put_atomic_buffer(wqe, sges)
        } else {
            qp.put_sges::<T>(wqe, sges)
        }
    });
}

extern "C" fn set_inline_data<T: Transport>(qp: &QueuePair, addr: Bytes, length: usize) {
    let (batch, mut wqe) = (&qp.sq.batch, qp.sq.batch.current.get());
    let short = !T::DATAGRAM && length <= qp.sq.short_inline_limit.get() as usize;
    if !short
        || batch.stage.get() != Stage::AwaitsData
        || wqe.current_header().opcode() == SendOpcode::RDMA_READ
    {
        return set_any_inline_data::<T>(qp, addr, length);
    }
    wqe.seal(wqe.current_header() | Header::INLINE, length as u32);
    wqe.set(0, RcWqe::SGE_NUM, (length != 0).into());
    batch.stage.set(Stage::HasData);
    wqe.inline_data(addr.of(length));
}

#[inline(never)]
extern "C" fn set_any_inline_data<T: Transport>(qp: &QueuePair, addr: Bytes, length: usize) {
    set_inline::<T>(qp, &[DataBuf { addr, length }]);
}

extern "C" fn set_inline_data_list<T: Transport>(
    qp: &QueuePair,
    count: usize,
    list: List<DataBuf>,
) {
    set_inline::<T>(qp, list.of(count));
}

fn set_inline<T: Transport>(qp: &QueuePair, buffers: &[DataBuf]) {
    qp.set_data(|wqe, atomic| {
        if atomic {
            return Err(Refusal::InlineRead);
        }
        let header = wqe.current_header();
        // Without a ring the slot is scratch memory, which other QPs write too.
        let ringless = qp.borrower.is_some() && qp.has_failed();
        let opcode = if ringless {
            SendOpcode::SEND
        } else {
            header.opcode()
        };
        qp.put_inline::<T>(wqe, opcode, buffers)
            .map(|()| wqe.header(header | Header::INLINE))
    });
}
