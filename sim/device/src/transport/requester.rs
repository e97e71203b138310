//! The sending side of a QP: one WQE at a time, in order, retried until it is answered.

use std::time::Duration;

use hns_hw::Layout;
use hns_hw::context::{QpState, Qpc, Transport};
use hns_hw::cqe::{Cqe, CqeStatus};
use hns_hw::wqe::{RcWqe, SendOpcode, Sge};

use super::responder::{ATOMIC_BYTES, Request};
use super::scheduler::Wait;
use super::{SendWqe, Source};
use crate::Chip;
use crate::engine::Engine;
use crate::memory::{Accessor, Payload, Right, Stored};
use crate::port::Path;
use crate::queue::{QpFields, QpRings};
use crate::violation::{Abort, Outcome};

const MAX_MESSAGE: u64 = 1 << 31;
const RETRY_FOREVER: u64 = 7;
/// HIP08 retries after 10 ns, which would keep the host from doing anything else.
const SHORTEST_RNR_WAIT: Duration = Duration::from_micros(100);
/// The waits that an RNR NAK's code asks for, in units of 10 microseconds.
const RNR_WAITS: [u64; 32] = [
    65536, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536,
    2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768, 49152,
];
/// The unit of acknowledgement timeouts, in nanoseconds.
const ACK_TIMEOUT_UNIT: u64 = 4096;

/// What became of a request.
pub(super) enum Reply {
    /// It is over, after using this many sequence numbers.
    Done {
        packets: u32,
    },
    Failed(CqeStatus),
    /// An RNR NAK, with its timer code.
    NotReady(u64),
    /// The request or its answer was lost.
    Silence,
}

impl Engine<'_> {
    /// Tries the QP's oldest unfinished WQE. Returns whether there was one.
    pub(super) fn send_next(&mut self, qpn: u32) -> Outcome<bool> {
        let qp = self.slot::<Qpc>(qpn)?;
        if qp.state() != QpState::RTS || qp.unsent() == 0 {
            return Ok(false);
        }
        let (wqe, source) = self.fetch(&qp)?;
        let reply = match self.transmit(&qp, &wqe, source) {
            Err(Abort::Gone) => {
                self.explain(format_args!(
                    "QP {qpn:#x} has lost a message: its memory at one end is unmapped, or that process has ended"
                ));
                match wqe.transport {
                    Transport::UD => Reply::Done { packets: 1 },
                    _ => Reply::Silence,
                }
            }
            reply => reply?,
        };

        // A QP that is connected to itself has changed meanwhile.
        let mut qp = self.slot::<Qpc>(qpn)?;
        match reply {
            Reply::Done { packets } => self.succeed(&mut qp, &wqe, packets)?,
            Reply::Failed(status) => self.fail_send(&mut qp, wqe.opcode(), status)?,
            Reply::NotReady(_) if !qp.is_set(Qpc::RNR_CNT) => {
                self.fail_send(&mut qp, wqe.opcode(), CqeStatus::RNR_RETRY_EXC_ERR)?;
            }
            Reply::NotReady(code) => self.await_receiver(&mut qp, code)?,
            Reply::Silence => {
                let exponent = qp.get(Qpc::AT);
                let timeout = (exponent != 0).then(|| self.timer(ACK_TIMEOUT_UNIT << exponent));
                self.pause(&mut qp, Wait::Acknowledgement, timeout)?;
            }
        }
        Ok(true)
    }

    fn transmit(&mut self, qp: &Stored<Qpc>, wqe: &SendWqe, source: Source) -> Outcome<Reply> {
        let who = Accessor::of(qp);
        let opcode = wqe.opcode();
        let known = match wqe.transport {
            Transport::UD => matches!(opcode, SendOpcode::SEND | SendOpcode::SEND_WITH_IMM),
            _ if opcode == SendOpcode::FAST_REG_PMR => {
                self.config.chip == Chip::Hip09 && qp.is_set(Qpc::FRE)
            }
            _ => opcode.name().is_some(),
        };
        require!(known, Wqe, "this QP has no opcode {opcode:?}");
        if wqe.is_local() {
            let allowed = match opcode {
                SendOpcode::BIND_MW => self.bind_window(who, &wqe.header, wqe.segment())?,
                _ => self.register_fast(who, &wqe.header, wqe.segment())?,
            };
            return Ok(if allowed {
                Reply::Done { packets: 0 }
            } else {
                Reply::Failed(CqeStatus::MW_BIND_ERR)
            });
        }

        let payload = match source {
            Source::Inline(bytes) => Payload::Bytes(bytes),
            Source::List(list) => {
                let len: u64 = list.iter().map(|sge| sge.get(Sge::LEN)).sum();
                if len > MAX_MESSAGE || wqe.is_atomic() && len != ATOMIC_BYTES {
                    return Ok(Reply::Failed(CqeStatus::LOCAL_LENGTH_ERR));
                }
                let fills = wqe.is_atomic() || opcode == SendOpcode::RDMA_READ;
                let right = if fills {
                    Right::LocalWrite
                } else {
                    Right::LocalRead
                };
                match self.resolve_list(who, right, &list, len)? {
                    Some(spans) => Payload::Memory(spans),
                    None => return Ok(Reply::Failed(CqeStatus::LOCAL_PROT_ERR)),
                }
            }
        };
        if wqe.transport == Transport::UD {
            return self.send_datagram(qp, wqe, &payload);
        }
        let request = Request {
            wqe,
            payload,
            source_qpn: qp.number,
            psn: qp.get(Qpc::SQ_CUR_PSN),
            mtu: qp.mtu(),
            service_level: qp.get(Qpc::SL),
        };
        self.state
            .port
            .counters
            .count_sent(wqe.transport, request.packets());
        let (path, peer) = (Path::of_connection(qp), qp.get(Qpc::DQPN) as u32);
        self.send_over_wire(qp.number, &path, |card| card.respond(peer, &request))
            .unwrap_or(Ok(Reply::Silence))
    }

    fn succeed(&mut self, qp: &mut Stored<Qpc>, wqe: &SendWqe, packets: u32) -> Outcome {
        let psn = qp.get(Qpc::SQ_CUR_PSN) + u64::from(packets);
        for field in [
            Qpc::SQ_CUR_PSN,
            Qpc::SQ_MAX_PSN,
            Qpc::RX_ACK_EPSN,
            Qpc::RETRY_MSG_PSN,
        ] {
            qp.set_wrapping(field, psn);
        }
        for (count, initial) in [
            (Qpc::RETRY_CNT, Qpc::RETRY_NUM_INIT),
            (Qpc::RNR_CNT, Qpc::RNR_NUM_INIT),
        ] {
            let initial = qp.get(initial);
            qp.set(count, initial);
        }
        let extended = wqe.extended_bytes().div_ceil(Sge::BYTES) as u64;
        if extended > 0 {
            qp.set_wrapping(
                Qpc::CUR_SGE_IDX,
                wqe.header.get(RcWqe::MSG_START_SGE_IDX) + extended,
            );
        }
        let signalled = wqe.header.is_set(RcWqe::CQE) || !qp.is_set(Qpc::SIG_TYPE);
        let entry = Cqe::ZERO
            .with(Cqe::OPCODE, wqe.opcode().bits())
            .with(Cqe::BYTE_CNT, wqe.len().into());
        self.retire(qp, signalled.then_some(entry))?;
        if qp.unsent() > 0 {
            self.state.scheduler.wake(qp.number);
        }
        Ok(())
    }

    /// Finishes the oldest WQE, with a completion if there is an `entry`.
    pub(super) fn retire(&mut self, qp: &mut Stored<Qpc>, entry: Option<Cqe>) -> Outcome {
        let index = qp.get(Qpc::SQ_CONSUMER_IDX);
        for field in [Qpc::SQ_CONSUMER_IDX, Qpc::RETRY_MSG_MSN, Qpc::RX_ACK_MSN] {
            qp.set_wrapping(field, index + 1);
        }
        qp.set(Qpc::RNR_RETRY_FLAG, false);
        self.state.scheduler.end_back_off(qp.number);
        self.store(qp)?;
        let Some(entry) = entry else {
            return Ok(());
        };
        let cqn = qp.get(Qpc::TX_CQN) as u32;
        self.complete_on(qp, cqn, entry.with(Cqe::WQE_IDX, index), false, &[])
    }

    fn await_receiver(&mut self, qp: &mut Stored<Qpc>, code: u64) -> Outcome {
        let (left, retries) = (qp.get(Qpc::RNR_CNT), qp.get(Qpc::RETRY_NUM_INIT));
        if left != RETRY_FOREVER {
            qp.set(Qpc::RNR_CNT, left - 1);
        }
        qp.set(Qpc::RETRY_CNT, retries);
        let wait = self
            .timer(RNR_WAITS[code as usize] * 10_000)
            .max(SHORTEST_RNR_WAIT);
        let least = match left {
            RETRY_FOREVER => self.state.scheduler.back_off(qp.number, self.env.now),
            _ => Duration::ZERO,
        };
        self.pause(qp, Wait::Receiver, Some(wait.max(least)))
    }

    fn pause(&mut self, qp: &mut Stored<Qpc>, wait: Wait, time: Option<Duration>) -> Outcome {
        if qp.state() == QpState::RTS {
            self.state
                .scheduler
                .wait(qp.number, wait, time.map(|time| self.env.now + time));
        }
        qp.set(Qpc::RNR_RETRY_FLAG, true);
        self.store(qp)
    }

    /// How long a timer of nominally `nanos` takes, on the clock that the driver has set.
    fn timer(&self, nanos: u64) -> Duration {
        Duration::from_nanos(nanos * self.state.firmware.nanos_per_tick / 1000)
    }

    pub(super) fn retry(&mut self, qpn: u32, wait: Wait) -> Outcome {
        if wait == Wait::Acknowledgement {
            let mut qp = self.slot::<Qpc>(qpn)?;
            let Some(left) = qp.get(Qpc::RETRY_CNT).checked_sub(1) else {
                return self.fail_send(
                    &mut qp,
                    SendOpcode::SEND,
                    CqeStatus::TRANSPORT_RETRY_EXC_ERR,
                );
            };
            qp.set(Qpc::RETRY_CNT, left);
            self.store(&qp)?;
        }
        self.state.scheduler.wake(qpn);
        Ok(())
    }

    pub(super) fn fetch_by_owner_bit(&mut self, qpn: u32) -> Outcome {
        let mut qp = self.slot::<Qpc>(qpn)?;
        let ring = QpRings::of(&qp).sq;
        while qp.unsent() < ring.depth() {
            let index = qp.get(Qpc::SQ_PRODUCER_IDX) as u32;
            // Reading an owner bit records no page as this QP's, since all QPs without a ring read one
            // dummy.
            let (spans, mut bytes) = (
                self.ring_spans(&ring, index, RcWqe::BYTES)?,
                [0; RcWqe::BYTES],
            );
            self.gather(&spans, &mut bytes)?;
            let header = RcWqe::from_bytes(&bytes);
            // openEuler's dummy is zeros, which have the right owner bit on every other lap.
            let is_foreign = qp.is_set(Qpc::DCA_MODE) && !header.names_qp(qpn);
            if header.is_set(RcWqe::OWNER) != ring.owner(index) || is_foreign {
                break;
            }
            qp.set_wrapping(Qpc::SQ_PRODUCER_IDX, index + 1);
            self.state.scheduler.wake(qpn);
        }
        self.store(&qp)
    }
}
