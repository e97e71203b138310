//! Receive WQEs, which a QP's own queue and an SRQ share.

use std::ffi::c_int;
use std::fmt::Display;

use hns_hw::cqe::CqeStatus;
use hns_hw::wqe::{self, HIP08_LAST_SGE_LEN, Sink};
use hns_hw::{Chip, Field, Layout};

use crate::abi::{BadRequest, RecvWr, Sge};
use crate::context::Context;
use crate::errno::Errno;
use crate::memory::{Slot, copy_to_application};
use crate::region::Regions;

const SGE_BYTES: usize = wqe::Sge::BYTES;
pub const SGE_SHIFT: u32 = SGE_BYTES.ilog2();

/// The form of a queue's entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EntryFormat {
    /// Log2 of an entry's bytes.
    pub shift: u32,
    /// The most SGEs in a request.
    pub sges: u32,
    /// HIP08 reads a list until it meets a mark, which takes one SGE of each entry.
    marked: bool,
}

impl EntryFormat {
    /// The smallest entries that take `sges`, of a device that allows `most`.
    pub fn new(chip: Chip, sges: u32, most: u32) -> Self {
        let marked = chip == Chip::Hip08;
        let room = (sges + u32::from(marked)).next_power_of_two();
        Self {
            shift: room.ilog2() + SGE_SHIFT,
            sges: (room - u32::from(marked)).min(most),
            marked,
        }
    }

    /// The SGEs that an entry has room for, which is what the kernel counts.
    pub fn room(self) -> u32 {
        1 << self.shift >> SGE_SHIFT
    }

    #[inline(always)]
    pub fn allows(self, request: &RecvWr) -> bool {
        request.num_sge as u32 <= self.sges
    }

    /// Writes the SGEs that are not empty, and ends the list.
    #[inline(always)]
    pub fn write(self, mut entry: Slot, sges: &[Sge]) {
        let mut offset = 0;
        for sge in sges.iter().filter(|sge| sge.length != 0) {
            entry.copy_sge(offset, sge);
            offset += SGE_BYTES;
        }
        self.end_list(entry, offset);
    }

    #[inline(always)]
    pub fn end_list(self, mut entry: Slot, mut offset: usize) {
        if self.marked {
            return entry.sge(offset, 0, HIP08_LAST_SGE_LEN, 0);
        }
        while offset < 1 << self.shift {
            entry.erase_sge(offset);
            offset += SGE_BYTES;
        }
    }

    /// Copies `length` bytes that arrived inline to the buffers that `entry` lists. If the device
    /// would have refused them, nothing is copied.
    #[inline(always)]
    pub fn scatter(self, entry: Slot, regions: &Regions, pd: u32, payload: Payload) -> CqeStatus {
        if let Err(status) = self.walk(entry, regions, pd, payload.length, |_, _, _| {}) {
            return status;
        }
        let copy = |address, done, bytes| {
            copy_to_application(address, payload.slot, payload.offset + done, bytes)
        };
        self.walk(entry, regions, pd, payload.length, copy)
            .err()
            .unwrap_or(CqeStatus::SUCCESS)
    }

    /// Visits each buffer's address, with the bytes before it and the bytes that it takes.
    #[inline(always)]
    fn walk(
        self,
        entry: Slot,
        regions: &Regions,
        pd: u32,
        length: u32,
        mut visit: impl FnMut(u64, usize, usize),
    ) -> Result<(), CqeStatus> {
        let mut offsets = (0..self.sges as usize).map(|index| index * SGE_BYTES);
        let mut done = 0;
        while done < length {
            let mut bytes = [0; SGE_BYTES];
            entry.read(
                offsets.next().ok_or(CqeStatus::LOCAL_LENGTH_ERR)?,
                &mut bytes,
            );
            let sge = wqe::Sge::from_bytes(&bytes);
            let field = |field: Field<wqe::Sge>| sge.get(field) as u32;
            let room = field(wqe::Sge::LEN);
            if room == 0 || (self.marked && room == HIP08_LAST_SGE_LEN) {
                return Err(CqeStatus::LOCAL_LENGTH_ERR);
            }
            let taken = room.min(length - done);
            let address =
                regions.translate(field(wqe::Sge::LKEY), pd, sge.get(wqe::Sge::ADDR), taken);
            visit(
                address.ok_or(CqeStatus::LOCAL_PROT_ERR)?,
                done as usize,
                taken as usize,
            );
            done += taken;
        }
        Ok(())
    }
}

/// Bytes that the device left in a ring instead of in the application's buffers.
#[derive(Clone, Copy)]
pub struct Payload {
    pub slot: Slot,
    pub offset: usize,
    pub length: u32,
}

/// Reports `request` as the first of its list that was not posted.
#[cold]
pub fn refuse(
    context: &Context,
    queue: impl Display,
    request: &RecvWr,
    bad: BadRequest<'_, RecvWr>,
    errno: Errno,
    why: impl Display,
) -> c_int {
    if let Some(bad) = bad {
        bad.write(request);
    }
    context
        .log
        .refuse(
            errno,
            format_args!(
                "{queue} refuses the receive with wr_id {:#x}: {why}",
                request.wr_id
            ),
        )
        .0
}
