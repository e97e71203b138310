//! Which requests must complete, which may, and how.

use std::collections::BTreeMap;

use hns_verbs::{Status, Wc};

/// Where a request was posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// The two of the QP that the combination is about.
    Send,
    Receive,
    /// Any other, whose requests end by themselves.
    Other,
    Xrc,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// In the open batch.
    Drafted,
    /// In the open batch, but a refused post may have sent it on its way.
    Uncertain,
    /// It was uncertain when its batch was withdrawn, so it may complete but need not.
    Optional,
    Accepted,
    /// Refused or aborted, so it must not run.
    Withdrawn,
    /// By a reset or a destruction.
    Discarded,
    Completed,
}

#[derive(Debug)]
struct Entry {
    queue: Queue,
    standing: Standing,
    /// `None` if the QP failed while the request was outstanding.
    status: Option<Status>,
}

/// The requests of one combination, by id.
#[derive(Default)]
pub struct Ledger(BTreeMap<u64, Entry>);

impl Ledger {
    pub fn enter(&mut self, id: u64, queue: Queue, standing: Standing, status: Status) {
        let status = Some(status);
        let entry = Entry {
            queue,
            standing,
            status,
        };
        self.0.insert(id, entry);
    }

    /// Gives the requests of the open batch a new standing.
    pub fn settle_batch(&mut self, standing: Standing) {
        for entry in self.0.values_mut() {
            entry.standing = match (entry.standing, standing) {
                (Standing::Uncertain, Standing::Withdrawn) => Standing::Optional,
                (Standing::Drafted | Standing::Uncertain, new) => new,
                (old, _) => old,
            };
        }
    }

    /// Notes that the QP has failed.
    pub fn fail(&mut self) {
        let own = |entry: &&mut Entry| matches!(entry.queue, Queue::Send | Queue::Receive);
        for entry in self.0.values_mut().filter(own) {
            if entry.standing == Standing::Drafted || entry.queue == Queue::Receive {
                entry.status = Some(Status::WR_FLUSH_ERR);
            } else if entry.status == Some(Status::SUCCESS) {
                entry.status = None;
            }
        }
    }

    /// Notes that nothing more may come of what `queues` have been given.
    pub fn discard(&mut self, queues: &[Queue]) {
        self.settle_some(queues, Standing::Accepted, Standing::Discarded);
        self.settle_some(queues, Standing::Drafted, Standing::Withdrawn);
    }

    fn settle_some(&mut self, queues: &[Queue], old: Standing, new: Standing) {
        for entry in self.0.values_mut() {
            if queues.contains(&entry.queue) && entry.standing == old {
                entry.standing = new;
            }
        }
    }

    /// Panics unless the completion is due.
    pub fn complete(&mut self, wc: &Wc) {
        let Some(entry) = self.0.get_mut(&wc.id) else {
            panic!("nobody posted {wc:?}");
        };
        let due = [Standing::Accepted, Standing::Uncertain, Standing::Optional];
        let due = due.contains(&entry.standing);
        let either = [Status::SUCCESS, Status::WR_FLUSH_ERR].contains(&wc.status);
        let right = entry.status.map_or(either, |status| status == wc.status);
        assert!(due && right, "{:?} for {entry:?}", wc.status);
        entry.standing = Standing::Completed;
    }

    /// The ids of that standing, with their queues.
    pub fn all(&self, standing: Standing) -> impl Iterator<Item = (u64, Queue)> {
        let entries = self.0.iter();
        let chosen = entries.filter(move |(_, entry)| entry.standing == standing);
        chosen.map(|(&id, entry)| (id, entry.queue))
    }
}
