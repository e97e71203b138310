//! `ibv_poll_cq`.
//!
//! A routine that calls nothing takes the successful completions of QPs' own queues. At the first
//! other one it hands over, with the lock held, to a routine that takes any.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use hns_hw::Layout;
use hns_hw::cqe::{Cqe, CqeStatus};

use super::{CompletionQueue, Source, decode};
use crate::abi::Wc;
use crate::errno::Result;
use crate::memory::Entry;
use crate::receive::Payload;

/// Any of these bits in a completion's first word makes it more than routine.
const UNUSUAL: u32 = (Cqe::STATUS.put(u64::MAX) | Cqe::RQ_INLINE.put(1)) as u32;

/// A completion that has been taken from its queue.
pub(super) struct Completed {
    pub wr_id: u64,
    pub status: CqeStatus,
    datagram: bool,
}

/// A routine completion that has been taken from its queue: its request's id, and its QP's number.
pub(super) enum Routine {
    Send(u64, u32),
    Receive(u64, u32),
    Not,
}

impl CompletionQueue {
    /// Fills `output` from the start. Returns how many completions it got, or a negated `errno`.
    ///
    /// The first is taken outside the loop, where there are registers enough to save none.
    #[inline(always)]
    pub fn poll(&self, output: &mut [MaybeUninit<Wc>]) -> c_int {
        if output.is_empty() || !self.lock.acquire_quickly() {
            return self.poll_contended(output);
        }
        let Some(entry) = self.ring.peek() else {
            return self.found_empty(0);
        };
        if !self.take_routine(entry, &mut output[0]) {
            return self.poll_rest(output, 0);
        }
        if output.len() > 1 && self.ring.is_pending() {
            return self.poll_more(output);
        }
        self.finish(1)
    }

    #[inline(never)]
    fn poll_more(&self, output: &mut [MaybeUninit<Wc>]) -> c_int {
        let mut done = 1;
        while let Some(wc) = output.get_mut(done) {
            let Some(entry) = self.ring.peek() else { break };
            if !self.take_routine(entry, wc) {
                return self.poll_rest(output, done);
            }
            done += 1;
        }
        self.finish(done)
    }

    #[inline(always)]
    fn take_routine(&self, entry: Entry, wc: &mut MaybeUninit<Wc>) -> bool {
        match self.complete_routine(entry) {
            Routine::Send(wr_id, qp) => wc.write(decode::send(entry, wr_id, qp)),
            Routine::Receive(wr_id, qp) => wc.write(decode::receive(entry, wr_id, qp)),
            Routine::Not => return false,
        };
        self.ring.consume(entry);
        true
    }

    #[inline(always)]
    fn finish(&self, done: usize) -> c_int {
        if done == 0 {
            return self.found_empty(0);
        }
        self.publish();
        self.lock.release();
        done as c_int
    }

    /// Releases the lock, and returns `answer`. Having nothing to do, the thread tends the pool.
    #[inline(always)]
    pub(super) fn found_empty(&self, answer: c_int) -> c_int {
        self.lock.release();
        if self.tends_pool {
            self.tend_pool(answer)
        } else {
            answer
        }
    }

    #[inline(never)]
    extern "C" fn tend_pool(&self, answer: c_int) -> c_int {
        if let Some(pool) = &self.context.pool {
            pool.tend();
        }
        // Hides the result from the optimiser, so that callers jump here and keep no frame.
        std::hint::black_box(answer)
    }

    #[cold]
    #[inline(never)]
    fn poll_contended(&self, output: &mut [MaybeUninit<Wc>]) -> c_int {
        self.lock.acquire();
        self.poll_rest(output, 0)
    }

    #[inline(never)]
    fn poll_rest(&self, output: &mut [MaybeUninit<Wc>], mut done: usize) -> c_int {
        while let Some(wc) = output.get_mut(done) {
            let Some(entry) = self.ring.peek() else { break };
            let completed = match self.complete(entry) {
                Ok(completed) => completed,
                // The good completions go out first. The next call reports the stray one.
                Err(_) if done != 0 => break,
                Err(errno) => {
                    self.discard(entry);
                    self.lock.release();
                    return -errno.0;
                }
            };
            let Completed {
                wr_id,
                status,
                datagram,
            } = completed;
            let wc = wc.write(decode::receive(entry, wr_id, entry.get(Cqe::LCL_QPN)));
            if datagram {
                decode::add_sender(entry, wc);
            }
            if status != CqeStatus::SUCCESS {
                wc.fail(status.verbs_status(), entry.get(Cqe::SUB_STATUS));
            }
            self.ring.consume(entry);
            done += 1;
        }
        self.finish(done)
    }

    /// Frees the slot of a routine completion, and gives its id.
    #[inline(always)]
    pub(super) fn complete_routine(&self, entry: Entry) -> Routine {
        if entry.head() & UNUSUAL != 0 {
            return Routine::Not;
        }
        // The directory's own mask also drops what follows the number in its word.
        let number = self.qps.index(entry.word_from(Cqe::LCL_QPN));
        match self.qps.find(number) {
            Some(qp) if entry.get(Cqe::S_R) == 0 => {
                Routine::Send(qp.complete_send(entry.get(Cqe::WQE_IDX)), number)
            }
            Some(qp) if qp.receives_plainly_on(self) && entry.get(Cqe::CQE_INLINE) == 0 => {
                Routine::Receive(qp.complete_receive(), number)
            }
            _ => Routine::Not,
        }
    }

    /// Frees the slot of any completion, delivers its inline payload, and acts on its error.
    #[inline(always)]
    pub(super) fn complete(&self, entry: Entry) -> Result<Completed> {
        let mut status = CqeStatus(entry.get(Cqe::STATUS) as u8);
        let index = entry.get(Cqe::WQE_IDX);
        let inline = status == CqeStatus::SUCCESS
            && entry.get(Cqe::CQE_INLINE) | entry.get(Cqe::RQ_INLINE) != 0;
        // A payload is delivered before its slot is freed, since a poster may then reuse the slot.
        let (wr_id, qp, datagram) = match self.source(entry)? {
            Source::Send(qp) => (qp.complete_send(index), Some(qp), false),
            Source::Receive(qp) => {
                if inline {
                    let payload = self.payload(entry).or_else(|| qp.payload_in_ring(entry));
                    status =
                        payload.map_or(CqeStatus::LOCAL_LENGTH_ERR, |payload| qp.scatter(payload));
                }
                (qp.complete_receive(), Some(qp), qp.is_datagram())
            }
            Source::Shared(srq, qp) => {
                if inline {
                    status = self
                        .payload(entry)
                        .map_or(CqeStatus::LOCAL_LENGTH_ERR, |payload| {
                            srq.scatter(index, payload)
                        });
                }
                (
                    srq.complete(index),
                    qp,
                    qp.is_some_and(|qp| qp.is_datagram()),
                )
            }
        };
        if status != CqeStatus::SUCCESS {
            self.report(entry, wr_id, status);
            if let (true, Some(qp)) = (status.stops_qp(), qp) {
                qp.fail();
            }
        }
        Ok(Completed {
            wr_id,
            status,
            datagram,
        })
    }

    /// The payload in the entry's second half, if it is there and fits.
    #[inline(always)]
    fn payload(&self, entry: Entry) -> Option<Payload> {
        let length = entry.get(Cqe::BYTE_CNT);
        let present = entry.get(Cqe::CQE_INLINE) != 0
            && length as usize <= self.ring.entry_bytes() - Cqe::BYTES;
        present.then_some(Payload {
            slot: entry.slot(),
            offset: Cqe::BYTES,
            length,
        })
    }

    #[cold]
    fn report(&self, entry: Entry, wr_id: u64, status: CqeStatus) {
        let side = if entry.get(Cqe::S_R) == 0 {
            "send"
        } else {
            "receive"
        };
        let (cq, qp) = (self.number, entry.get(Cqe::LCL_QPN));
        self.context.log.note(format_args!(
            "CQ {cq}: QP {qp}'s {side} with wr_id {wr_id:#x} ended with {status:?}: {:?}",
            entry.decode()
        ));
    }

    /// Drops a completion that names no queue of ours.
    #[cold]
    pub(super) fn discard(&self, entry: Entry) {
        self.context.log.note(format_args!(
            "CQ {}: a completion names no queue: {:?}",
            self.number,
            entry.decode()
        ));
        self.ring.consume(entry);
        self.publish();
    }
}
