//! What looks wrong in a process, in words. A busy queue is full or empty now and then, so that counts only if
//! nothing has moved between two snapshots.

use std::collections::{BTreeMap, HashSet};

use hns_hw::cqe::CqeStatus;
use serde::Serialize;

use super::same;
use crate::snapshot::{Cq, Dca, Identity, Qp, Queue, Snapshot, Srq, State};

/// The most serious first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    DeviceGone,
    Stopped,
    Failed,
    WaitingForRing,
    SendQueueFull,
    SendsStalled,
    CqNotPolled,
    NoReceives,
    InErrorState,
}

#[derive(Serialize)]
pub struct Finding {
    pub kind: Kind,
    pub device: String,
    /// `QP`, `CQ`, `SRQ`, or `device` or `process`, which have no numbers.
    pub object: &'static str,
    pub numbers: Vec<u32>,
    pub text: String,
}

fn is_still(before: &Queue, now: &Queue) -> bool {
    (before.completed, before.unpolled) == (now.completed, now.unpolled)
}

/// Says so if the device has had no receive to use, at either time.
fn of_receives(before: &Queue, now: &Queue) -> Option<&'static str> {
    let is_exhausted = |queue: &Queue| queue.outstanding <= queue.unpolled;
    let text = match (now.posted, now.outstanding) {
        (0, _) => {
            "no receive is posted, and none ever was, which is a fault only if the peer sends"
        }
        (_, 0) => "no receive is posted, so a send from the peer cannot arrive",
        _ => "every receive has been used, so a send from the peer cannot arrive",
    };
    (before.posted == now.posted && is_exhausted(before) && is_exhausted(now)).then_some(text)
}

/// Whether a send that asks for a completion has not got one between the two snapshots.
pub fn is_stalled(before: &Qp, now: &Qp) -> bool {
    let awaits = |qp: &Qp| qp.awaits_completion == Some(true) && qp.sends.unpolled == 0;
    awaits(before) && awaits(now) && is_still(&before.sends, &now.sends)
}

fn of_failure(qp: &Qp) -> Option<(Kind, String)> {
    match qp.last_error.filter(|error| error.status.stops_qp()) {
        Some(error) if error.status != CqeStatus::WR_FLUSH_ERR => {
            let (name, meaning) = (error.name(), error.meaning());
            let side = if error.is_receive { "receive" } else { "send" };
            let text = format!("{meaning} (a {side} has ended with {name})");
            Some((Kind::Failed, text))
        }
        _ if qp.state != State::Err => None,
        _ => {
            let text = "in the error state, so every request is flushed";
            Some((Kind::InErrorState, text.into()))
        }
    }
}

fn is_connected(qp: &Qp) -> bool {
    matches!(qp.state, State::Rtr | State::Rts)
}

fn of_own_receives(before: &Qp, now: &Qp) -> Option<&'static str> {
    let (earlier, queue) = before.receives.as_ref().zip(now.receives.as_ref())?;
    let only_sends = queue.posted == 0 && before.sends.posted != now.sends.posted;
    of_receives(earlier, queue).filter(|_| is_connected(before) && is_connected(now) && !only_sends)
}

fn of_sends(before: &Qp, now: &Qp, has_dca_failed: bool) -> Option<(Kind, &'static str)> {
    let is_full = |qp: &Qp| qp.sends.depth != 0 && qp.sends.outstanding == qp.sends.depth;
    let stays_full = is_full(before) && is_full(now) && is_still(&before.sends, &now.sends);
    let may_await = |qp: &Qp| qp.awaits_completion.is_none() && qp.sends.unpolled == 0;
    if now.dca == Dca::Waiting {
        let text = "a post is waiting for a DCA ring, since the pool is at HNS_DCA_MAX_SIZE or at ulimit -l";
        Some((Kind::WaitingForRing, text))
    } else if has_dca_failed
        && now.dca == Dca::Detached
        && before.refused_posts != now.refused_posts
    {
        let text =
            "a post has got no DCA ring, since the pool is at HNS_DCA_MAX_SIZE or at ulimit -l";
        Some((Kind::WaitingForRing, text))
    } else if stays_full {
        let text = match (now.awaits_completion, now.sends.unpolled) {
            (Some(false), _) => {
                "the send queue is full for good, since none of its requests is signalled"
            }
            (_, 0) => "the send queue is full, and its sends have not moved",
            _ => "the send queue is full until its CQ is polled",
        };
        Some((Kind::SendQueueFull, text))
    } else if may_await(before) && may_await(now) {
        let text = "sends have not moved, which is a fault only if one of them is signalled";
        is_still(&before.sends, &now.sends).then_some((Kind::SendsStalled, text))
    } else {
        let text =
            "sends have not moved: the peer is dead or out of reach, or has no receive posted";
        is_stalled(before, now).then_some((Kind::SendsStalled, text))
    }
}

fn of_cq(before: &Cq, now: &Cq) -> Option<&'static str> {
    let text = if now.fill == now.depth {
        "nobody polls it, and it is full: one more completion overruns it, if none has yet"
    } else if now.is_armed {
        "nobody polls the completions that are waiting. It is armed, but no event has been read"
    } else {
        "nobody polls the completions that are waiting, and it is not armed"
    };
    (before.fill != 0 && before.polled == now.polled).then_some(text)
}

pub fn between(earlier: &Snapshot, now: &Snapshot) -> Vec<Finding> {
    let mut found = BTreeMap::<(Kind, String, &str, String), Vec<u32>>::new();
    let mut add_whole = |kind, device: &str, object, text: &str| {
        found.insert((kind, device.into(), object, text.into()), Vec::new());
    };
    for context in now.contexts.iter().filter(|it| it.is_gone) {
        let text = "it has been reset or removed, and the program must open it again";
        add_whole(Kind::DeviceGone, &context.device, "device", text);
    }
    if earlier.is_stopped && now.is_stopped {
        add_whole(
            Kind::Stopped,
            "",
            "process",
            "a signal or a debugger has stopped it",
        );
    }
    // Nothing moves on a device that is gone, and that needs saying only once.
    let gone = now.gone();
    let mut add = |kind, id: &Identity, object, text: &str| {
        if !gone.contains(&id.context) {
            let key = (kind, id.device.clone(), object, text.into());
            found.entry(key).or_default().push(id.number);
        }
    };
    let has_dca_failed = earlier.totals.dca_failures != now.totals.dca_failures;
    for qp in &now.qps {
        if let Some((kind, text)) = of_failure(qp) {
            add(kind, &qp.id, "QP", &text);
        } else if let Some(before) = same(&earlier.qps, qp.id.serial, |it| it.id.serial) {
            if let Some((kind, text)) = of_sends(before, qp, has_dca_failed) {
                add(kind, &qp.id, "QP", text);
            }
            if let Some(text) = of_own_receives(before, qp) {
                add(Kind::NoReceives, &qp.id, "QP", text);
            }
        }
    }
    for cq in &now.cqs {
        let before = same(&earlier.cqs, cq.id.serial, |it| it.id.serial);
        if let Some(text) = before.and_then(|before| of_cq(before, cq)) {
            add(Kind::CqNotPolled, &cq.id, "CQ", text);
        }
    }
    let connected = now.qps.iter().filter(|qp| is_connected(qp));
    let needed: HashSet<_> = connected.map(|qp| (qp.id.context, qp.srq)).collect();
    for Srq { id, receives, .. } in &now.srqs {
        let before = same(&earlier.srqs, id.serial, |it| it.id.serial);
        let text = before.and_then(|before| of_receives(&before.receives, receives));
        let is_in_use = receives.posted != 0 || needed.contains(&(id.context, Some(id.number)));
        if let Some(text) = text.filter(|_| is_in_use) {
            add(Kind::NoReceives, id, "SRQ", text);
        }
    }
    let finding = |((kind, device, object, text), numbers)| Finding {
        kind,
        device,
        object,
        numbers,
        text,
    };
    found.into_iter().map(finding).collect()
}
