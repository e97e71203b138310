//! Fills in what a listing only points to: each queue's counters, and what its ring holds.

use std::collections::HashMap;

use hns_hw::Layout;
use hns_hw::cqe::{Cqe, CqeStatus};
use hns_hw::wqe::{RcWqe, SEND_WQE_BYTES};

use super::memory::{Entries, Memory, range};
use super::{Cq, Dca, Failure, Qp, Queue, Snapshot, State, Transport, Unreadable};

pub fn read(memory: &Memory, snapshot: &mut Snapshot) -> Result<(), Unreadable> {
    read_counters(memory, snapshot)?;
    read_completions(memory, snapshot)?;
    find_signalled(memory, snapshot)
}

fn read_counters(memory: &Memory, snapshot: &mut Snapshot) -> Result<(), Unreadable> {
    let own = (snapshot.qps.iter_mut()).flat_map(|qp| [Some(&mut qp.sends), qp.receives.as_mut()]);
    let shared = snapshot.srqs.iter_mut().map(|srq| &mut srq.receives);
    let all =
        (own.flatten().map(|queue| (0, queue))).chain(shared.map(|queue| (queue.depth, queue)));
    let queues: Vec<(u32, &mut Queue)> =
        all.filter(|(_, queue)| queue.counters.is_some()).collect();
    // The tail comes first, so that it is not ahead of the head.
    let counters = queues.iter().filter_map(|(_, queue)| queue.counters);
    let places = Vec::from_iter(counters.flat_map(|[head, tail]| [range(tail, 8), range(head, 2)]));
    for ((first, queue), pair) in queues.into_iter().zip(memory.numbers(&places)?.chunks(2)) {
        queue.completed = pair[0].saturating_sub(first.into());
        // A request can complete before its poster has stored the head, which then seems far ahead.
        let ahead = u32::from((pair[1] as u16).wrapping_sub(queue.completed as u16));
        queue.outstanding = if ahead <= queue.depth { ahead } else { 0 };
        queue.posted = queue.completed.saturating_add(queue.outstanding.into());
    }
    Ok(())
}

fn read_completions(memory: &Memory, snapshot: &mut Snapshot) -> Result<(), Unreadable> {
    // The ring of a device that is gone is no longer in use.
    let gone = snapshot.gone();
    let Snapshot { qps, cqs, srqs, .. } = snapshot;
    let places = Vec::from_iter(cqs.iter().map(|cq| range(cq.listing.consumed.get(), 4)));
    for (cq, polled) in cqs.iter_mut().zip(memory.numbers(&places)?) {
        cq.polled = polled as u32;
    }
    let waiting = |(index, cq): (usize, &Cq)| {
        let (first, depth) = (u64::from(cq.polled), u64::from(cq.depth));
        let entries = Entries {
            ring: cq.listing.ring.get(),
            entry_bytes: cq.listing.entry_bytes.get().into(),
            depth,
            numbers: first..first + depth,
        };
        (matches!(entries.entry_bytes, 32 | 64) && !gone.contains(&cq.id.context))
            .then_some((index, entries))
    };
    let rings = Vec::from_iter(cqs.iter().enumerate().filter_map(waiting));
    let mut qps: HashMap<_, _> = qps
        .iter_mut()
        .map(|qp| ((qp.id.context, qp.id.number), qp))
        .collect();
    let mut srqs: HashMap<_, _> = srqs
        .iter_mut()
        .map(|srq| ((srq.id.context, srq.id.number), &mut srq.receives))
        .collect();
    memory.scan(rings.into_iter(), |index, number, bytes| {
        let (cq, entry) = (&mut cqs[index], Cqe::from_bytes(bytes));
        if entry.is_set(Cqe::OWNER) != (number & u64::from(cq.depth) == 0) {
            return false;
        }
        cq.fill += 1;
        let key = |field| (cq.id.context, entry.get(field) as u32);
        let mut qp = qps.get_mut(&key(Cqe::LCL_QPN)).map(|qp| &mut **qp);
        if let Some(qp) = &mut qp {
            note_error(qp, &entry);
        }
        let srq = match &qp {
            Some(qp) if qp.transport != Transport::XrcRecv => {
                qp.srq.map(|srq| (cq.id.context, srq))
            }
            // An XRC target may be another process's.
            _ => Some(key(Cqe::XRC_SRQN)),
        };
        let queue = match (entry.is_set(Cqe::S_R), srq) {
            (false, _) => qp.map(|qp| &mut qp.sends),
            (true, None) => qp.and_then(|qp| qp.receives.as_mut()),
            (true, Some(srq)) => srqs.get_mut(&srq).map(|queue| &mut **queue),
        };
        if let Some(queue) = queue {
            queue.unpolled += 1;
        }
        true
    })
}

/// Notes the error, if any, of a completion that the program has yet to poll.
fn note_error(qp: &mut Qp, entry: &Cqe) {
    let status = CqeStatus::from_bits(entry.get(Cqe::STATUS));
    if status == CqeStatus::SUCCESS {
        return;
    }
    if status.stops_qp() {
        qp.state = State::Err;
    }
    if status != CqeStatus::WR_FLUSH_ERR || qp.last_error.is_none() {
        qp.last_error = Some(Failure {
            status,
            vendor_err: entry.get(Cqe::SUB_STATUS) as u8,
            is_receive: entry.is_set(Cqe::S_R),
            wr_id: None,
        });
    }
}

/// A send that asks for no completion stays outstanding until a later one completes, and that is no fault.
fn find_signalled(memory: &Memory, snapshot: &mut Snapshot) -> Result<(), Unreadable> {
    let mut rings = Vec::new();
    for (index, qp) in snapshot.qps.iter_mut().enumerate() {
        match qp.dca {
            _ if qp.sends.outstanding == 0 => {}
            // A ring is detached only once its requests have finished.
            Dca::Detached | Dca::Waiting => qp.awaits_completion = Some(qp.sends.unpolled != 0),
            _ if qp.signals_all => qp.awaits_completion = Some(true),
            _ if qp.send_ring == 0 => qp.awaits_completion = None,
            _ => {
                let entries = Entries {
                    ring: qp.send_ring,
                    entry_bytes: SEND_WQE_BYTES as u64,
                    depth: qp.sends.depth.into(),
                    numbers: qp.sends.completed..qp.sends.posted,
                };
                rings.push((index, entries));
            }
        }
    }
    memory.scan(rings.into_iter(), |index, _, bytes| {
        let is_signalled = RcWqe::from_bytes(&bytes[..8]).is_set(RcWqe::CQE);
        snapshot.qps[index].awaits_completion = Some(is_signalled);
        !is_signalled
    })
}
