//! The sizes of a QP's three rings. The kernel works them out too, and both must agree.

#![forbid(unsafe_code)]

use std::ops::Range;

use hns_hw::wqe::{RC_WQE_INLINE_BYTES, RC_WQE_SGES, SEND_WQE_BYTES, Sge};
use hns_hw::{Chip, Layout, PAGE_SIZE};

use crate::abi::{QpCap, QpType};
use crate::errno::Result;
use crate::log::Log;
use crate::queue::Limits;
use crate::queue::recv_wqe::EntryFormat;

/// The device's smallest work queue.
const MIN_DEPTH: u32 = 64;
const SGE_BYTES: u32 = Sge::BYTES as u32;
/// HIP09's inline limit, for a kernel that does not tell it.
const HIP09_INLINE_BYTES: u32 = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Geometry {
    pub send_depth: u32,
    pub send_sges: u32,
    /// The most inline bytes that every slot has room for at once.
    pub inline_room: u32,
    pub extended_sges: u32,
    pub receive_depth: u32,
    pub receive_format: EntryFormat,
    /// The sizes to ask of the kernel, so that it works out this same geometry.
    pub request: QpCap,
}

impl Geometry {
    pub fn new(
        limits: &Limits,
        log: &Log,
        kind: QpType,
        has_srq: bool,
        asked: &QpCap,
    ) -> Result<Self> {
        // A request for no sends gets the smallest ring, as one for 1 does. The device has no QP without one.
        log.within("max_send_wr", asked.max_send_wr, 0, limits.queue_depth)?;
        log.within("max_send_sge", asked.max_send_sge, 0, limits.sges)?;
        let mut geometry = Self::default();
        geometry.size_send_queue(limits, kind == QpType::UD, asked);
        // With an SRQ, verbs says that the receive sizes are ignored.
        if !has_srq && matches!(kind, QpType::RC | QpType::UD) {
            log.within("max_recv_wr", asked.max_recv_wr, 0, limits.queue_depth)?;
            log.within(
                "max_recv_sge",
                asked.max_recv_sge,
                asked.max_recv_wr.min(1),
                limits.sges,
            )?;
            if asked.max_recv_wr != 0 {
                geometry.receive_depth = asked.max_recv_wr.next_power_of_two().max(MIN_DEPTH);
                geometry.receive_format = EntryFormat::new(limits, asked.max_recv_sge, limits.sges);
                geometry.request.max_recv_wr = geometry.receive_depth;
                geometry.request.max_recv_sge = geometry.receive_format.room();
            }
        }
        Ok(geometry)
    }

    fn size_send_queue(&mut self, limits: &Limits, datagram: bool, asked: &QpCap) {
        let own_sges = if datagram { 0 } else { RC_WQE_SGES as u32 };
        let chip_limit = if limits.chip == Chip::Hip08 {
            RC_WQE_INLINE_BYTES as u32
        } else {
            HIP09_INLINE_BYTES
        };
        // Too large a size is reduced and not refused: UCX and libfabric find the limit that way.
        let inline = match asked.max_inline_data {
            0 => 0,
            bytes => bytes
                .checked_next_power_of_two()
                .unwrap_or(u32::MAX)
                .min(limits.inline_bytes.unwrap_or(chip_limit)),
        };
        let for_inline = Some(inline / SGE_BYTES)
            .filter(|&sges| sges > own_sges)
            .unwrap_or(0);
        // An older kernel sizes the ring by SGEs alone, so inline data is asked for as SGEs.
        let sges = match limits.inline_bytes {
            None if for_inline != 0 => asked
                .max_send_sge
                .max((for_inline + own_sges).min(limits.sges)),
            _ => asked.max_send_sge,
        };
        let for_sges = sges.saturating_sub(own_sges).max(datagram.into());
        let share = match for_sges.max(limits.inline_bytes.map_or(0, |_| for_inline)) {
            0 => 0,
            needed => needed.next_power_of_two(),
        };

        self.send_depth = asked.max_send_wr.next_power_of_two().max(MIN_DEPTH);
        self.send_sges = (share + own_sges).min(limits.sges);
        self.inline_room = share.max(own_sges) * SGE_BYTES;
        self.extended_sges = match share {
            0 => 0,
            _ => (self.send_depth * share).max(PAGE_SIZE as u32 / SGE_BYTES),
        };
        self.request = QpCap {
            max_send_wr: self.send_depth,
            max_send_sge: sges,
            max_inline_data: inline,
            ..QpCap::default()
        };
    }

    /// Where the send WQEs lie in the whole ring. Each part starts at one of the device's pages,
    /// whatever the system's are.
    pub fn send(&self) -> Range<usize> {
        0..self.send_depth as usize * SEND_WQE_BYTES
    }

    pub fn extended(&self) -> Range<usize> {
        let start = self.send().end.next_multiple_of(PAGE_SIZE);
        start..start + self.extended_sges as usize * Sge::BYTES
    }

    pub fn receive(&self) -> Range<usize> {
        let start = self.extended().end.next_multiple_of(PAGE_SIZE);
        start..start + ((self.receive_depth as usize) << self.receive_format.shift)
    }

    /// The parts that come from the DCA pool: all but the receive queue.
    pub fn send_bytes(&self) -> usize {
        self.receive().start
    }

    /// The size of all three rings together, in whole pages.
    pub fn bytes(&self) -> usize {
        self.receive().end.next_multiple_of(PAGE_SIZE)
    }

    /// What the application gets, given the inline size that the kernel answered.
    pub fn grant(&self, inline: u32) -> QpCap {
        QpCap {
            max_send_wr: self.send_depth,
            max_recv_wr: self.receive_depth,
            max_send_sge: self.send_sges,
            max_recv_sge: self.receive_format.sges,
            max_inline_data: inline.min(self.inline_room),
        }
    }
}
