//! Receive WQEs, which a QP's own queue and an SRQ share.

#![forbid(unsafe_code)]

use std::ffi::c_int;
use std::fmt::Display;

use hns_hw::cqe::CqeStatus;
use hns_hw::wqe::{self, HIP08_LAST_SGE_LEN};
use hns_hw::{Chip, Field};

use super::{Limits, SEGMENT_SHIFT, Segment};
use crate::abi::{BadRequest, RecvWr, Sge};
use crate::errno::Errno;
use crate::keys::{Keys, Target, WriteTag};
use crate::log::Log;

pub type Bad<'a> = BadRequest<'a, RecvWr>;

/// The form of a queue's entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntryFormat {
    /// Log2 of an entry's bytes.
    pub shift: u32,
    /// The most SGEs in a request.
    pub sges: u32,
    /// Whether lists end in a marker SGE, which HIP08 reads up to. It takes the room of one SGE in each
    /// entry.
    marked: bool,
}

impl Default for EntryFormat {
    fn default() -> Self {
        Self {
            shift: SEGMENT_SHIFT,
            sges: 0,
            marked: false,
        }
    }
}

impl EntryFormat {
    /// The formats of a queue of one SGE, on HIP09 and on HIP08.
    pub const ONE_SGE: Self = Self {
        shift: SEGMENT_SHIFT,
        sges: 1,
        marked: false,
    };
    pub const ONE_MARKED_SGE: Self = Self {
        shift: SEGMENT_SHIFT + 1,
        sges: 1,
        marked: true,
    };

    /// The smallest format for `sges` SGEs, on a device that allows `most`. HIP08 can hang the bus on a list
    /// with no marker. So where an old kernel leaves no room for one, requests get one SGE fewer.
    pub fn new(limits: &Limits, sges: u32, most: u32) -> Self {
        let marked = limits.chip == Chip::Hip08;
        let spare = u32::from(marked);
        let largest = most.saturating_sub(if limits.old_kernel { spare } else { 0 });
        let room = (sges.min(largest) + spare).next_power_of_two();
        Self {
            shift: room.ilog2() + SEGMENT_SHIFT,
            sges: (room - spare).min(most),
            marked,
        }
    }

    /// The SGEs that an entry has room for, which is what the kernel counts.
    pub fn room(self) -> u32 {
        1 << self.shift >> SEGMENT_SHIFT
    }

    /// Writes the SGEs that are not empty to each of `entries`, and ends the list.
    #[inline(always)]
    pub fn write<const COPIES: usize>(self, entries: [&[Segment]; COPIES], sges: &[Sge]) {
        let room = entries.iter().map(|entry| entry.len()).min().unwrap_or(0);
        let (entries, mut used) = (entries.map(|entry| &entry[..room]), 0);
        for &sge in sges {
            if sge.length != 0 && used < room {
                entries.iter().for_each(|it| _ = it[used].copy_sge(&sge));
                used += 1;
            }
        }
        entries.iter().for_each(|it| self.end_list(&it[used..]));
    }

    /// Writes a list of one SGE, which is not empty.
    #[inline(always)]
    pub fn write_one(self, entry: &[Segment], sge: &Sge) {
        if let Some((first, rest)) = entry.split_first() {
            first.copy_sge(sge);
            self.end_list(rest);
        }
    }

    #[inline(always)]
    fn end_list(self, rest: &[Segment]) {
        match rest {
            [] => {}
            [mark, ..] if self.marked => mark.set_sge(0, HIP08_LAST_SGE_LEN, 0),
            _ => rest.iter().for_each(Segment::erase),
        }
    }

    /// Copies a payload that arrived inline to the buffers that `entry` lists, for a queue of domain
    /// `pd`. If the device would have refused it, nothing is copied.
    #[inline(always)]
    pub fn scatter(self, entry: &[Segment], keys: &Keys, pd: u32, payload: &[u8]) -> CqeStatus {
        let first = entry.first().map_or(0, |sge| sge.field(wqe::Sge::LEN));
        // Check every part before copying any. A payload of one part is checked by the copying walk itself.
        let checked = match payload.len() as u64 <= first {
            true => Ok(()),
            false => self.walk(entry, keys, pd, payload, drop),
        };
        checked
            .and_then(|()| self.walk(entry, keys, pd, payload, Target::copy))
            .err()
            .unwrap_or(CqeStatus::SUCCESS)
    }

    /// Visits each part of the payload, with the place that it goes to.
    #[inline(always)]
    fn walk<'a>(
        self,
        entry: &[Segment],
        keys: &Keys,
        pd: u32,
        mut payload: &'a [u8],
        visit: impl Fn(Target<'a>),
    ) -> Result<(), CqeStatus> {
        let mut sges = entry.iter().take(self.sges as usize);
        while !payload.is_empty() {
            let sge = sges.next().ok_or(CqeStatus::LOCAL_LENGTH_ERR)?;
            let field = |field: Field<wqe::Sge>| sge.field(field) as u32;
            let room = field(wqe::Sge::LEN);
            if room == 0 || (self.marked && room == HIP08_LAST_SGE_LEN) {
                return Err(CqeStatus::LOCAL_LENGTH_ERR);
            }
            let (now, later) = payload.split_at(payload.len().min(room as usize));
            let (lkey, start) = (field(wqe::Sge::LKEY), sge.field(wqe::Sge::ADDR));
            let target = keys.target(lkey, WriteTag::of(pd), start, now);
            visit(target.ok_or(CqeStatus::LOCAL_PROT_ERR)?);
            payload = later;
        }
        Ok(())
    }
}

/// Reports `request` as the first of its list that was not posted.
#[cold]
pub fn refuse(
    log: &Log,
    queue: impl Display,
    request: &RecvWr,
    bad: Bad<'_>,
    errno: Errno,
    why: impl Display,
) -> c_int {
    if let Some(bad) = bad {
        bad.write(request);
    }
    let wr_id = request.wr_id;
    log.note(format_args!(
        "{queue} refuses the receive with wr_id {wr_id:#x}: {why}"
    ));
    errno.0
}
