//! A queue of unread events, from which one object's can be taken back without a look at the others.

use std::collections::{BTreeMap, BTreeSet};

pub struct Unread<Event> {
    /// Each event and its owner, by its number.
    events: BTreeMap<u64, (u64, Event)>,
    /// Each owner with the number of each of its events.
    owned: BTreeSet<(u64, u64)>,
    pushed: u64,
}

impl<Event> Default for Unread<Event> {
    fn default() -> Self {
        let (events, owned, pushed) = Default::default();
        Self {
            events,
            owned,
            pushed,
        }
    }
}

impl<Event> Unread<Event> {
    pub fn push(&mut self, owner: u64, event: Event) {
        self.pushed += 1;
        self.events.insert(self.pushed, (owner, event));
        self.owned.insert((owner, self.pushed));
    }

    /// The oldest event, after its owner.
    pub fn first(&self) -> Option<&(u64, Event)> {
        self.events.values().next()
    }

    pub fn remove_first(&mut self) {
        if let Some((number, (owner, _))) = self.events.pop_first() {
            self.owned.remove(&(owner, number));
        }
    }

    pub fn withdraw(&mut self, owner: u64) -> Vec<Event> {
        let keys = Vec::from_iter(self.owned.range((owner, 0)..=(owner, u64::MAX)).copied());
        let take = |key| {
            self.owned
                .take(&key)
                .and_then(|(_, number)| self.events.remove(&number))
        };
        keys.into_iter()
            .filter_map(take)
            .map(|(_, event)| event)
            .collect()
    }
}
