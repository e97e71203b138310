//! Which QP sends next, and which wait for a timer. Idle QPs cost nothing here.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::Duration;

use crate::engine::Engine;

/// What a QP's oldest request waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wait {
    Acknowledgement,
    Receiver,
}

#[derive(Clone, Copy)]
enum Activity {
    Ready,
    Waiting(Wait, Option<Duration>),
}

#[derive(Default)]
pub(crate) struct Scheduler {
    /// QPs take turns, one request each. Those no longer marked ready are skipped.
    turns: VecDeque<u32>,
    active: HashMap<u32, Activity>,
    timers: BTreeSet<(Duration, u32)>,
    prefetchers: BTreeSet<u32>,
    /// When each QP's oldest request got its first RNR NAK.
    refused_since: HashMap<u32, Duration>,
}

impl Scheduler {
    /// Gives a QP a turn, unless it has one or waits.
    pub fn wake(&mut self, qpn: u32) {
        self.active.entry(qpn).or_insert_with(|| {
            self.turns.push_back(qpn);
            Activity::Ready
        });
    }

    pub(super) fn wait(&mut self, qpn: u32, wait: Wait, deadline: Option<Duration>) {
        self.active.insert(qpn, Activity::Waiting(wait, deadline));
        self.timers.extend(deadline.map(|deadline| (deadline, qpn)));
    }

    pub fn allow_prefetch(&mut self, qpn: u32) {
        self.prefetchers.insert(qpn);
    }

    pub fn forget(&mut self, qpn: u32) {
        self.prefetchers.remove(&qpn);
        self.refused_since.remove(&qpn);
        if let Some(Activity::Waiting(_, Some(deadline))) = self.active.remove(&qpn) {
            self.timers.remove(&(deadline, qpn));
        }
    }

    /// How long to put off a request that retries for ever, since the RNR timer is only a least time. The wait grows
    /// until all such QPs together retry 5,000 times a second, so that they leave time for other work.
    pub(super) fn back_off(&mut self, qpn: u32, now: Duration) -> Duration {
        let waited = now.saturating_sub(*self.refused_since.entry(qpn).or_insert(now));
        (7 * waited).min(Duration::from_micros(200) * self.timers.len() as u32)
    }

    pub(super) fn end_back_off(&mut self, qpn: u32) {
        self.refused_since.remove(&qpn);
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.timers.first().map(|&(deadline, _)| deadline)
    }

    fn next_turn(&mut self) -> Option<u32> {
        loop {
            let qpn = self.turns.pop_front()?;
            if let Some(Activity::Ready) = self.active.get(&qpn) {
                self.active.remove(&qpn);
                return Some(qpn);
            }
        }
    }

    fn next_expired(&mut self, now: Duration) -> Option<(u32, Wait)> {
        self.next_deadline().filter(|&deadline| deadline <= now)?;
        let (_, qpn) = self.timers.pop_first()?;
        match self.active.remove(&qpn) {
            Some(Activity::Waiting(wait, _)) => Some((qpn, wait)),
            _ => unreachable!("a timer goes with its wait"),
        }
    }
}

impl Engine<'_> {
    /// Executes all the requests that can go, unless held.
    pub fn run(&mut self) {
        while !self.env.held && self.step() {}
    }

    /// Executes one request. Returns whether there was one.
    pub fn step(&mut self) -> bool {
        while let Some(qpn) = self.state.scheduler.next_turn() {
            if self.fail_qp_on_violation(qpn, |engine| engine.send_next(qpn)) != Some(false) {
                return true;
            }
        }
        false
    }

    pub fn expire_timers(&mut self) {
        while let Some((qpn, wait)) = self.state.scheduler.next_expired(self.env.now) {
            self.fail_qp_on_violation(qpn, |engine| engine.retry(qpn, wait));
        }
    }

    pub fn prefetch(&mut self) {
        for qpn in self.state.scheduler.prefetchers.clone() {
            self.fail_qp_on_violation(qpn, |engine| engine.fetch_by_owner_bit(qpn));
        }
    }
}
