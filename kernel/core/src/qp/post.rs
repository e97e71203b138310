//! Posting to the kernel's own QPs.

use hns_hw::doorbell::{Doorbell, DoorbellKind};
use hns_hw::wqe::{
    FrmrSegment, Header, RC_WQE_INLINE_BYTES, RC_WQE_SGES, RcWqe, SEND_WQE_BYTES, SendOpcode,
    Sge as DeviceSge, Sink, UdWqe,
};
use hns_hw::{Chip, Layout};

use super::context::MTU_CODE_OFFSET;
use super::layout::{EXTENDED_SECTION, RECEIVE_SECTION, encode};
use super::queues::Sender;
use super::{KernelQp, Qp, QpShared};
use crate::collections::SpinGuard;
use crate::constants::MAX_MESSAGE;
use crate::error::ensure;
use crate::memory::page_size_field;
use crate::platform::{Bar, Platform, Tracepoint};
use crate::verbs::{
    Access, Operation, PageList, Payload, QpState, QpType, SendFlags, SendRequest, Sge,
};
use crate::{Errno, Result};

/// A request's queue key with this bit set stands for the QP's own.
const OWN_QKEY: u32 = 1 << 31;
const ATOMIC_BYTES: u32 = size_of::<u64>() as u32;

/// A WQE is composed here from zero, so that nothing of the slot's last lap survives.
type Wqe = [u8; SEND_WQE_BYTES];

/// Requests for a kernel QP's send queue. It holds a spin lock, and rings the doorbell when dropped.
pub struct SendBatch<'a, P: Platform> {
    qp: &'a QpShared<P>,
    kernel: &'a KernelQp<P>,
    sender: SpinGuard<'a, Sender, P>,
    first: u32,
}

impl<P: Platform> Qp<P> {
    /// Starts posting sends to a kernel QP. Never sleeps.
    #[doc(alias = "hns_roce_v2_post_send")]
    pub fn send_batch(&self) -> Result<SendBatch<'_, P>> {
        let kernel = self.0.kernel().ok_or(Errno::EINVAL)?;
        let mut sender = kernel.sender.lock();
        ensure(
            matches!(self.state(), QpState::Rts | QpState::Error),
            Errno::EINVAL,
        )?;
        if self.0.kind == QpType::Gsi {
            sender.sl = Some(self.0.core.gsi_sl());
        }
        Ok(SendBatch {
            qp: &self.0,
            kernel,
            sender,
            first: kernel.send.head(),
        })
    }

    /// Posts a receive request to a kernel QP. Never sleeps.
    #[doc(alias = "hns_roce_v2_post_recv")]
    pub fn post_recv(&self, wr_id: u64, sges: &[Sge]) -> Result {
        let (qp, layout) = (&self.0, &self.0.layout.receive);
        let kernel = qp.kernel().ok_or(Errno::EINVAL)?;
        let _receiver = kernel.receiver.lock();
        ensure(
            qp.state() != QpState::Reset
                && layout.depth > 0
                && sges.len() <= layout.max_sge() as usize,
            Errno::EINVAL,
        )?;
        ensure(!kernel.receive.is_full(), Errno::ENOMEM)?;
        layout.write(
            &kernel.pages,
            qp.layout.start(RECEIVE_SECTION),
            kernel.receive.head() % layout.depth,
            sges,
        );
        qp.core.platform().trace(
            Tracepoint::Receive,
            qp.number,
            kernel.receive.head(),
            &[wr_id, sges.len() as u64],
        );
        kernel.receive.push(wr_id);

        let head = kernel.receive.head() as u16;
        if qp.only_flushes() {
            qp.request_flush();
        } else if !kernel.record.publish(qp.core.platform(), head.into()) {
            qp.core
                .ring(Doorbell::new(DoorbellKind::RQ, qp.number).producer(head));
        }
        Ok(())
    }
}

impl<P: Platform> QpShared<P> {
    fn only_flushes(&self) -> bool {
        self.state() == QpState::Error || self.core.has_failed()
    }
}

impl<P: Platform> SendBatch<'_, P> {
    /// Adds a request. One that is refused leaves the queue as it was.
    pub fn post(&mut self, request: &SendRequest<'_>) -> Result {
        let (queue, depth) = (&self.kernel.send, self.qp.layout.send_depth);
        ensure(!queue.is_full(), Errno::ENOMEM)?;
        let mut wqe: Wqe = [0; SEND_WQE_BYTES];
        let header = if self.qp.is_datagram() {
            self.datagram(&mut wqe, request)?
        } else {
            self.reliable(&mut wqe, request)?
        };
        let flag = |flag, bit| {
            if request.flags.has(flag) {
                bit
            } else {
                Header::NONE
            }
        };
        let head = queue.head();
        let owner = Header::owner(head.into(), depth.into());
        wqe.header(
            header
                | owner
                | flag(SendFlags::SIGNALED, Header::SIGNALED)
                | flag(SendFlags::SOLICITED, Header::SOLICITED),
        );

        queue.push(request.wr_id);
        let (words, offset) = (
            UdWqe::from_bytes(&wqe).0,
            (head % depth) as usize * SEND_WQE_BYTES,
        );
        self.kernel
            .pages
            .store(offset + size_of::<u64>(), &words[1..]);
        // In owner-bit mode the device may fetch the WQE as soon as its first word says so.
        self.qp.core.platform().dma_barrier();
        self.kernel.pages.store(offset, &words[..1]);
        self.qp
            .core
            .platform()
            .trace(Tracepoint::Send, self.qp.number, head, &words);
        Ok(())
    }

    fn datagram(&mut self, wqe: &mut Wqe, request: &SendRequest<'_>) -> Result<Header> {
        let (opcode, immediate) = match request.operation {
            Operation::Send => (SendOpcode::SEND, 0),
            Operation::SendWithImmediate(immediate) => (SendOpcode::SEND_WITH_IMM, immediate),
            _ => return Err(Errno::EINVAL),
        };
        let (Payload::Gather(sges), Some(to)) = (request.payload, request.destination) else {
            return Err(Errno::EINVAL);
        };
        wqe.begin(immediate, self.kernel.pd);
        self.gather(wqe, sges, 0)?;
        let qkey = if to.qkey & OWN_QKEY != 0 {
            self.sender.qkey
        } else {
            to.qkey
        };
        let sl = *self.sender.sl.get_or_insert(to.ah.0.sl);
        let address = to
            .ah
            .address(self.qp.core.caps.chip, self.qp.number, to.qpn)
            .with(UdWqe::SL, sl.into());
        wqe.ud_destination(&address, to.qpn, qkey);
        Ok(Header::new(opcode))
    }

    fn reliable(&mut self, wqe: &mut Wqe, request: &SendRequest<'_>) -> Result<Header> {
        let fence = if request.flags.has(SendFlags::FENCE) {
            Header::FENCED
        } else {
            Header::NONE
        };
        let (opcode, immediate, remote, operands) = match request.operation {
            Operation::Send => (SendOpcode::SEND, 0, None, None),
            Operation::SendWithImmediate(immediate) => {
                (SendOpcode::SEND_WITH_IMM, immediate, None, None)
            }
            Operation::SendWithInvalidate(key) => (SendOpcode::SEND_WITH_INV, key, None, None),
            Operation::Write(remote) => (SendOpcode::RDMA_WRITE, 0, Some(remote), None),
            Operation::WriteWithImmediate(remote, immediate) => (
                SendOpcode::RDMA_WRITE_WITH_IMM,
                immediate,
                Some(remote),
                None,
            ),
            Operation::Read(remote) => (SendOpcode::RDMA_READ, 0, Some(remote), None),
            Operation::CompareSwap {
                remote,
                compare,
                swap,
            } => (
                SendOpcode::ATOM_CMP_AND_SWAP,
                0,
                Some(remote),
                Some((swap, compare)),
            ),
            Operation::FetchAdd { remote, add } => (
                SendOpcode::ATOM_FETCH_AND_ADD,
                0,
                Some(remote),
                Some((add, 0)),
            ),
            Operation::Register { pages, key, access } => {
                self.qp.core.caps.need(hns_hw::caps::Feature::FRMR)?;
                return register(wqe, &pages, key, access).map(|header| header | fence);
            }
        };
        wqe.begin(immediate, 0);
        remote
            .into_iter()
            .for_each(|remote| wqe.remote(remote.rkey, remote.addr));
        let header = Header::new(opcode) | fence;
        match (request.payload, operands) {
            (Payload::Gather(sges), None) => self.gather(wqe, sges, RC_WQE_SGES).map(|()| header),
            (
                Payload::Gather(
                    sges @ [
                        Sge {
                            length: ATOMIC_BYTES,
                            ..
                        },
                    ],
                ),
                Some((swap_or_add, compare)),
            ) => {
                wqe.atomic(swap_or_add, compare);
                self.gather(wqe, sges, RC_WQE_SGES).map(|()| header)
            }
            (Payload::Inline(bytes), None) if opcode != SendOpcode::RDMA_READ => {
                self.inline(wqe, bytes).map(|()| header | Header::INLINE)
            }
            _ => Err(Errno::EINVAL),
        }
    }

    /// Puts the first `in_wqe` SGEs into the WQE, and the rest into the extended ring.
    fn gather(&mut self, wqe: &mut Wqe, sges: &[Sge], in_wqe: usize) -> Result {
        ensure(
            sges.len() <= self.qp.layout.max_send_sge as usize,
            Errno::EINVAL,
        )?;
        let length: u64 = sges.iter().map(|sge| u64::from(sge.length)).sum();
        ensure(length <= MAX_MESSAGE.into(), Errno::EINVAL)?;
        // To the device, a length of 0 means 2 GiB.
        let sges = sges.iter().filter(|sge| sge.length > 0);
        wqe.payload(
            length as u32,
            sges.clone().count() as u8,
            self.extended_index(),
        );
        for (index, sge) in sges.enumerate() {
            if index < in_wqe {
                wqe.sge(
                    RcWqe::BYTES + index * DeviceSge::BYTES,
                    sge.addr,
                    sge.length,
                    sge.lkey,
                );
            } else {
                self.extend(encode(sge));
            }
        }
        Ok(())
    }

    fn inline(&mut self, wqe: &mut Wqe, bytes: &[u8]) -> Result {
        let layout = &self.qp.layout;
        let room = (layout.extended_per_wqe as usize * DeviceSge::BYTES).max(RC_WQE_INLINE_BYTES);
        let mtu = 1 << (u32::from(self.sender.path_mtu) + MTU_CODE_OFFSET);
        ensure(
            bytes.len() <= room.min(layout.max_inline as usize).min(mtu),
            Errno::EINVAL,
        )?;
        if bytes.len() <= RC_WQE_INLINE_BYTES {
            wqe.payload(bytes.len() as u32, 0, self.extended_index());
            wqe.write(RcWqe::BYTES, bytes);
        } else {
            wqe.extended_inline(bytes.len() as u32, self.extended_index());
            bytes
                .chunks(DeviceSge::BYTES)
                .for_each(|chunk| self.extend(DeviceSge::from_bytes(chunk)));
        }
        Ok(())
    }

    fn extended_index(&self) -> u32 {
        self.sender
            .next_sge
            .checked_rem(self.qp.layout.extended_sges)
            .unwrap_or(0)
    }

    fn extend(&mut self, entry: DeviceSge) {
        let offset = self.qp.layout.start(EXTENDED_SECTION)
            + self.extended_index() as usize * DeviceSge::BYTES;
        self.kernel.pages.store(offset, &entry.0);
        self.sender.next_sge = self.sender.next_sge.wrapping_add(1);
    }
}

fn register(wqe: &mut Wqe, pages: &PageList, key: u32, access: Access) -> Result<Header> {
    ensure(pages.pages > 0, Errno::EINVAL)?;
    let segment = FrmrSegment::ZERO
        .with(FrmrSegment::PBL_SIZE, pages.pages.into())
        .with(
            FrmrSegment::PBL_BUF_PG_SZ,
            page_size_field(pages.page_shift),
        )
        .with(FrmrSegment::LW, access.has(Access::LOCAL_WRITE).into())
        .with(FrmrSegment::RW, access.has(Access::REMOTE_WRITE).into())
        .with(FrmrSegment::RR, access.has(Access::REMOTE_READ).into())
        .with(
            FrmrSegment::ATOMIC,
            access.has(Access::REMOTE_ATOMIC).into(),
        )
        .with(FrmrSegment::BIND_EN, access.has(Access::MW_BIND).into());
    wqe.set(0, RcWqe::PBL_BA, pages.table.0);
    wqe.set(0, RcWqe::RANGE_LEN, pages.length);
    wqe.remote(key, pages.iova);
    segment.write_bytes(&mut wqe[RcWqe::BYTES..]);
    Ok(Header::new(SendOpcode::FAST_REG_PMR))
}

impl<P: Platform> Drop for SendBatch<'_, P> {
    fn drop(&mut self) {
        let (qp, head) = (self.qp, self.kernel.send.head());
        if head == self.first {
            return;
        }
        let doorbell = Doorbell::new(DoorbellKind::SQ, qp.number)
            .producer(head as u16)
            .service_level(self.sender.sl.unwrap_or(0));
        match qp.core.caps.chip {
            _ if qp.only_flushes() => qp.request_flush(),
            Chip::Hip08 => qp.core.ring(doorbell),
            Chip::Hip09 => qp
                .core
                .ring_at(Bar::DirectWqe, qp.direct_wqe_offset(), doorbell.0[0]),
        }
    }
}
