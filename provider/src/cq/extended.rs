//! `ibv_start_poll` and its kin. The lock is held from a successful start to the end.

use std::ffi::c_int;

use hns_hw::cqe::Cqe;

use super::poll::Routine;
use super::{CompletionQueue, decode};
use crate::abi::PollAttr;
use crate::errno::Errno;
use crate::memory::Entry;

/// Makes a reader of the current completion.
macro_rules! reader {
    ($type:ty, $read:expr) => {{
        extern "C" fn read(cq: &CompletionQueue) -> $type {
            $read(Entry::at(cq.current.get()))
        }
        Some(read)
    }};
}

impl CompletionQueue {
    /// Every reader is offered: one that was not asked for costs nothing.
    pub(super) fn offer_extended_polling(&self) {
        let verbs = &self.verbs;
        verbs.start_poll.set(Some(start_poll));
        verbs.next_poll.set(Some(next_poll));
        verbs.end_poll.set(Some(end_poll));
        verbs.read_opcode.set(reader!(u32, decode::opcode));
        verbs.read_wc_flags.set(reader!(u32, decode::flags));
        verbs.read_imm_data.set(reader!(u32, decode::immediate));
        verbs.read_sl.set(reader!(u8, decode::packet_type));
        verbs.read_cvlan.set(reader!(u16, decode::vlan));
        verbs
            .read_vendor_err
            .set(reader!(u32, |entry: Entry| entry.get(Cqe::SUB_STATUS)));
        verbs
            .read_byte_len
            .set(reader!(u32, |entry: Entry| entry.get(Cqe::BYTE_CNT)));
        verbs
            .read_qp_num
            .set(reader!(u32, |entry: Entry| entry.get(Cqe::LCL_QPN)));
        verbs
            .read_src_qp
            .set(reader!(u32, |entry: Entry| entry.get(Cqe::RMT_QPN)));
        // RoCE has no LIDs.
        verbs.read_slid.set(reader!(u32, |_| 0));
        verbs.read_dlid_path_bits.set(reader!(u8, |_| 0));
    }

    /// Makes the oldest completion the current one. `FIRST` ends the session if there is none.
    #[inline(always)]
    fn advance<const FIRST: bool>(&self) -> c_int {
        let Some(entry) = self.ring.peek() else {
            return if FIRST {
                self.found_empty(Errno::ENOENT.0)
            } else {
                Errno::ENOENT.0
            };
        };
        if !FIRST {
            // A session may outlast a lap. The entry about to become current stays ours.
            self.publish();
        }
        match self.complete_routine(entry) {
            Routine::Send(wr_id, _) | Routine::Receive(wr_id, _) => self.present(entry, wr_id, 0),
            Routine::Not => self.advance_to_any::<FIRST>(entry),
        }
    }

    #[inline(never)]
    fn advance_to_any<const FIRST: bool>(&self, entry: Entry) -> c_int {
        match self.complete(entry) {
            Ok(completed) => self.present(entry, completed.wr_id, completed.status.verbs_status()),
            Err(errno) => {
                self.discard(entry);
                if FIRST {
                    self.lock.release();
                }
                errno.0
            }
        }
    }

    #[inline(always)]
    fn present(&self, entry: Entry, wr_id: u64, status: u32) -> c_int {
        self.verbs.wr_id.set(wr_id);
        self.verbs.status.set(status);
        self.current.set(entry.slot());
        self.ring.consume(entry);
        0
    }
}

extern "C" fn start_poll(cq: &CompletionQueue, attr: &PollAttr) -> c_int {
    if attr.comp_mask != 0 || !cq.lock.acquire_quickly() {
        return start_slowly(cq, attr);
    }
    cq.advance::<true>()
}

#[cold]
#[inline(never)]
extern "C" fn start_slowly(cq: &CompletionQueue, attr: &PollAttr) -> c_int {
    if let Err(errno) = cq
        .context
        .log
        .within("start_poll's comp_mask", attr.comp_mask, 0, 0)
    {
        return errno.0;
    }
    cq.lock.acquire();
    cq.advance::<true>()
}

extern "C" fn next_poll(cq: &CompletionQueue) -> c_int {
    cq.advance::<false>()
}

extern "C" fn end_poll(cq: &CompletionQueue) {
    cq.publish();
    cq.lock.release();
}
