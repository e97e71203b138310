//! The combinations, and what the C provider does in each.

use std::{env, fmt};

use super::verbs::{Trait, VERBS, Verb};

/// What is going on when the verb is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Situation {
    CompletedBatch,
    AbortedBatch,
    PollSession,
    EventThread,
    Cancel,
    CancelWithLog,
}

impl Situation {
    pub fn is_batch(self) -> bool {
        matches!(self, Self::CompletedBatch | Self::AbortedBatch)
    }
}

/// How the QP and its neighbours are made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Kind {
    /// For the CQ and the SRQs too.
    pub thread_domain: bool,
    pub dca: bool,
    /// Without a receive queue, no completion tells of a failure, and a DCA ring can be reclaimed.
    pub receives: bool,
}

/// What has happened to the QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Healthy,
    /// By `ibv_modify_qp`, so the provider knows.
    MovedToError,
    /// The peer has refused a request, whose completion has not been polled.
    OwnBadKey,
    /// It refuses one of the peer's once the situation has begun. Only the kernel knows.
    PeersBadKey,
}

#[derive(Clone, Copy)]
pub struct Combination {
    pub situation: Situation,
    pub kind: Kind,
    pub health: Health,
    pub verb: &'static Verb,
}

impl Combination {
    fn makes_sense(&self) -> bool {
        let has = |one| self.verb.has(one);
        (self.situation.is_batch() || !has(Trait::OnlyInABatch))
            && (self.kind.receives || !has(Trait::Receives))
            && !(self.situation == Situation::EventThread && has(Trait::ReadsAnEvent))
    }

    /// Whether the C provider takes a spin lock that the thread holds. A thread domain has none.
    pub fn c_deadlocks(&self) -> bool {
        let has = |one| self.verb.has(one);
        // It takes the send queue's lock for each move to ERR, which is also how it flushes.
        let flushes = has(Trait::Fails)
            || has(Trait::Receives) && self.health == Health::MovedToError
            || has(Trait::Polls) && self.health == Health::OwnBadKey;
        let in_batch = self.situation.is_batch() && (has(Trait::Sends) || flushes);
        let in_session = self.situation == Situation::PollSession && self.verb.takes_the_cq();
        !self.kind.thread_domain && (in_batch || in_session)
    }

    /// Ours never waits for a send queue in order to flush it.
    pub fn ours_returns_anyway(&self) -> bool {
        self.situation.is_batch() && !self.verb.has(Trait::Sends)
    }

    /// Whether the C provider returns, but may lose or repeat completions.
    pub fn c_miscounts(&self) -> bool {
        let has = |one| self.verb.has(one);
        let aborted = self.situation == Situation::AbortedBatch;
        // A batch remembers where the queue's head was, and the other verb moves it.
        has(Trait::OrphansCompletions)
            || self.situation.is_batch() && (has(Trait::Resets) || has(Trait::SpoilsABatch))
            || aborted && has(Trait::Sends)
    }
}

impl fmt::Display for Combination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match (self.kind.dca, self.kind.thread_domain) {
            (false, false) => "plain",
            (false, true) => "td",
            (true, false) => "dca",
            (true, true) => "dca+td",
        };
        let queues = if self.kind.receives { "" } else { "-rq" };
        let (situation, health, verb) = (self.situation, self.health, self.verb.name);
        write!(f, "{situation:?}/{kind}{queues}/{health:?}/{verb}")
    }
}

fn kinds() -> impl Iterator<Item = Kind> {
    (0..8).map(|bits| Kind {
        thread_domain: bits & 1 != 0,
        dca: bits & 2 != 0,
        receives: bits & 4 == 0,
    })
}

/// Those of one kind follow each other.
pub fn combinations(situation: Situation) -> Vec<Combination> {
    use Health::*;
    let mut all = Vec::new();
    for kind in kinds() {
        for health in [Healthy, MovedToError, OwnBadKey, PeersBadKey] {
            all.extend(VERBS.iter().map(|verb| Combination {
                situation,
                kind,
                health,
                verb,
            }));
        }
    }
    let wanted = env::var("HNS_TEST_COMBINATION").unwrap_or_default();
    all.retain(|one| one.makes_sense() && one.to_string().contains(&wanted));
    all
}
