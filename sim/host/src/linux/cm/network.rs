//! Every id and event channel, and the clock of their timers.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::Write;
use std::net::{IpAddr, SocketAddr};
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hns_core::{Errno, Result};
use hns_kernel_abi::uverbs::qp_type;
use hns_sim_protocol::FileId;

use super::abi::{Connect, Event, EventKind};
use super::addresses;
use crate::linux::task::Opener;
use crate::linux::unread::Unread;
use crate::linux::{EBADF, ENOENT, ensure, pipes};

/// What a program knows an id by.
pub type Handle = u32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    #[default]
    Idle,
    Bound,
    Listening,
    /// It waits for a neighbour that is not there.
    Resolving,
    Resolved,
    Routed,
    /// The active side has sent its request, and then has the reply.
    Requesting,
    Answered,
    /// The passive side has the request, and then has sent its reply.
    Requested,
    Replying,
    Established,
    /// It has asked to disconnect, or has been asked to.
    Leaving,
    Left,
    TimeWait,
    /// It has had a connection, or has tried to.
    Over,
    /// Its device has gone.
    Removed,
}

#[derive(Default)]
pub struct Id {
    pub channel: FileId,
    /// The program's name for it. Until that is known, its events are dropped.
    pub uid: u64,
    pub space: u16,
    pub qp_type: u8,
    pub stage: Stage,
    pub card: Option<u8>,
    pub source: Option<SocketAddr>,
    pub destination: Option<SocketAddr>,
    pub reuses_address: bool,
    pub one_family: Option<bool>,
    /// The program's options. The first counts only for a route that is resolved later.
    pub type_of_service: u8,
    pub ack_timeout: Option<u8>,
    /// Those of its route, which the passive side takes from the request.
    pub traffic_class: u8,
    pub packet_life_time: u8,
    /// Its key in [`Network::remote_qps`], while it is there.
    pub remote_qp: Option<(u8, u32)>,
    /// How many more requests may wait at a listener.
    pub backlog: u32,
    pub peer: Option<Handle>,
    pub is_passive: bool,
    /// What each side has given with its request or its reply.
    pub own: Connect,
    pub theirs: Connect,
    /// The active side's choice, for both.
    pub retry_count: u8,
    /// The first PSN that each side expects.
    pub own_psn: u32,
    pub their_psn: u32,
    /// How often its last message has been sent.
    pub tries: u8,
    pub events_read: u32,
    timer: Option<Duration>,
}

impl Id {
    pub fn is_datagram(&self) -> bool {
        self.qp_type == qp_type::UD
    }
}

struct Channel {
    /// It is readable while there is an event.
    pipe: Arc<File>,
    /// Each with the id that it counts for, which for a request is the listener.
    events: Unread<Event>,
    ids: BTreeSet<Handle>,
    opener: Opener,
}

pub struct Network {
    ids: BTreeMap<Handle, Id>,
    made: Handle,
    channels: HashMap<FileId, Channel>,
    /// The ids that hold a port, by port space and port.
    pub ports: BTreeSet<(u16, u16, Handle)>,
    pub last_port: u16,
    /// Whether each card's link is up.
    pub links: Vec<bool>,
    /// Each card's device index. A device that has been reset is a new one.
    pub indices: Vec<u32>,
    /// The id that is connected to each QP, which is named by its card and its number.
    pub remote_qps: HashMap<(u8, u32), Handle>,
    pub mtu: u8,
    pub ack_delay: u8,
    pub host_addresses: Vec<IpAddr>,
    timers: BTreeSet<(Duration, Handle)>,
    started: Instant,
    skipped: Duration,
}

impl Index<Handle> for Network {
    type Output = Id;

    fn index(&self, handle: Handle) -> &Id {
        &self.ids[&handle]
    }
}

impl IndexMut<Handle> for Network {
    fn index_mut(&mut self, handle: Handle) -> &mut Id {
        self.ids.get_mut(&handle).expect("a live id")
    }
}

impl Network {
    pub fn new(cards: usize, mtu: u8, ack_delay: u8) -> Self {
        let (ids, made, channels, ports, last_port, timers, skipped) = Default::default();
        Self {
            ids,
            made,
            channels,
            ports,
            last_port,
            links: vec![true; cards],
            indices: (0..cards as u32).collect(),
            remote_qps: HashMap::new(),
            mtu,
            ack_delay,
            host_addresses: addresses::of_the_host(),
            timers,
            started: Instant::now(),
            skipped,
        }
    }

    pub fn create(&mut self, channel: FileId, uid: u64, space: u16, qp_type: u8) -> Handle {
        /// 2^32 over the golden ratio: its multiples lie far apart.
        const SPREAD: u32 = 0x9e37_79b9;
        self.made += 1;
        let id = Id {
            channel,
            uid,
            space,
            qp_type,
            own_psn: self.made.wrapping_mul(SPREAD) >> 8,
            ..Id::default()
        };
        let handle = self.made;
        self.ids.insert(handle, id);
        self.siblings(handle).map(|ids| ids.insert(handle));
        handle
    }

    pub fn get(&self, handle: Handle) -> Option<&Id> {
        self.ids.get(&handle)
    }

    /// `handle`, if it is an id of `channel`.
    pub fn check_even_if_removed(&self, channel: FileId, handle: Handle) -> Result<Handle> {
        let id = self.get(handle).ok_or(ENOENT)?;
        ensure(id.channel == channel, Errno::EINVAL).map(|()| handle)
    }

    /// `handle`, if it is an id of `channel` whose device has not been removed.
    pub fn check(&self, channel: FileId, handle: Handle) -> Result<Handle> {
        let stage = self[self.check_even_if_removed(channel, handle)?].stage;
        ensure(stage != Stage::Removed, Errno(nix::libc::ENXIO)).map(|()| handle)
    }

    /// The ids of the channel that `handle` is on.
    fn siblings(&mut self, handle: Handle) -> Option<&mut BTreeSet<Handle>> {
        Some(&mut self.channels.get_mut(&self.ids[&handle].channel)?.ids)
    }

    /// Returns how many of its events the program has read.
    pub fn destroy(&mut self, handle: Handle) -> u32 {
        if self.get(handle).is_none() {
            return 0;
        }
        self.take_leave(handle);
        self.release_port(handle);
        self.enter(handle, Stage::Over);
        for event in self.withdraw_events(handle) {
            if event.kind == EventKind::ConnectRequest as u32 {
                self.destroy(event.id);
            }
        }
        self.siblings(handle).map(|ids| ids.remove(&handle));
        self.ids.remove(&handle).map_or(0, |id| id.events_read)
    }

    /// Moves an id and its unread events to `channel`. Returns how many the program has read. As under Linux,
    /// the new id of an unread request stays behind.
    pub fn migrate(&mut self, handle: Handle, channel: FileId) -> u32 {
        let events = self.withdraw_events(handle);
        self.siblings(handle).map(|ids| ids.remove(&handle));
        self[handle].channel = channel;
        self.siblings(handle).map(|ids| ids.insert(handle));
        events
            .into_iter()
            .for_each(|event| self.queue(handle, event));
        self[handle].events_read
    }

    pub fn remove_card(&mut self, card: u8) {
        self.indices[usize::from(card)] = self.indices.iter().max().map_or(0, |last| last + 1);
        let handles = self.ids_where(|id| id.card == Some(card) && id.stage != Stage::Removed);
        // Nothing more leaves the card, so a peer on another is not told.
        for handle in handles {
            self.release_port(handle);
            self.enter(handle, Stage::Removed);
            self.tell(handle, Event::new(EventKind::DeviceRemoval, 0));
        }
    }

    pub fn ids_where(&self, wanted: impl Fn(&Id) -> bool) -> Vec<Handle> {
        let ids = self.ids.iter().filter(|(_, id)| wanted(id));
        ids.map(|(&handle, _)| handle).collect()
    }

    pub fn add_channel(&mut self, channel: FileId, pipe: Arc<File>, opener: Opener) {
        let (events, ids) = Default::default();
        let open = Channel {
            pipe,
            events,
            ids,
            opener,
        };
        self.channels.insert(channel, open);
    }

    pub fn opener(&self, channel: FileId) -> Result<&Opener> {
        Ok(&self.channels.get(&channel).ok_or(EBADF)?.opener)
    }

    pub fn close_channel(&mut self, channel: FileId) {
        while let Some(&handle) = self
            .channels
            .get(&channel)
            .and_then(|open| open.ids.first())
        {
            self.destroy(handle);
        }
        self.channels.remove(&channel);
    }

    /// Gives the program an event of `handle`.
    pub fn tell(&mut self, handle: Handle, event: Event) {
        self.queue(
            handle,
            Event {
                id: handle,
                ..event
            },
        );
    }

    /// Queues an event that counts for `owner`.
    pub fn queue(&mut self, owner: Handle, event: Event) {
        let (uid, channel) = (self[owner].uid, self[owner].channel);
        if let (1.., Some(open)) = (uid, self.channels.get_mut(&channel)) {
            open.events.push(owner.into(), Event { uid, ..event });
            // Each byte is an edge for epoll. They are taken back once the pipe is full, or no event is left.
            if (&*open.pipe).write(&[0]).is_err() {
                pipes::take_back(&open.pipe);
                self.show_readiness(channel);
            }
        }
    }

    fn withdraw_events(&mut self, owner: Handle) -> Vec<Event> {
        let channel = self[owner].channel;
        let withdrawn = self
            .channels
            .get_mut(&channel)
            .map(|open| open.events.withdraw(owner.into()));
        self.show_readiness(channel);
        withdrawn.unwrap_or_default()
    }

    /// Hands the oldest event to `deliver`, and keeps it if that fails.
    pub fn read_event(
        &mut self,
        channel: FileId,
        deliver: impl FnOnce(&Event) -> Result,
    ) -> Result {
        let events = &mut self.channels.get_mut(&channel).ok_or(Errno::EINVAL)?.events;
        let &(owner, event) = events.first().ok_or(Errno::EAGAIN)?;
        let owner = owner as Handle;
        deliver(&event)?;
        events.remove_first();
        self[owner].events_read += 1;
        self[owner].backlog += u32::from(event.kind == EventKind::ConnectRequest as u32);
        self.show_readiness(channel);
        Ok(())
    }

    /// Leaves the channel's pipe empty just if it has no event.
    pub fn show_readiness(&self, channel: FileId) {
        if let Some(Channel { pipe, events, .. }) = self.channels.get(&channel) {
            match (pipes::is_empty(pipe), events.first().is_none()) {
                (true, false) => _ = (&**pipe).write(&[0]),
                (false, true) => _ = pipes::take_back(pipe),
                _ => {}
            }
        }
    }

    /// Changes an id's stage, which ends whatever it waited for.
    pub fn enter(&mut self, handle: Handle, stage: Stage) {
        self.set_timer(handle, None);
        if matches!(stage, Stage::TimeWait | Stage::Over | Stage::Removed) {
            let qp = self[handle].remote_qp.take();
            qp.map(|qp| self.remote_qps.remove(&qp));
        }
        (self[handle].stage, self[handle].tries) = (stage, 0);
    }

    pub fn now(&self) -> Duration {
        self.started.elapsed() + self.skipped
    }

    pub fn set_timer(&mut self, handle: Handle, wait: Option<Duration>) {
        let due = wait.map(|wait| self.now() + wait);
        if let Some(old) = std::mem::replace(&mut self[handle].timer, due) {
            self.timers.remove(&(old, handle));
        }
        self.timers.extend(due.map(|due| (due, handle)));
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.timers.first().map(|&(due, _)| due)
    }

    pub fn serve_timers(&mut self) {
        while let Some(&(_, handle)) = self.timers.first().filter(|(due, _)| *due <= self.now()) {
            self.set_timer(handle, None);
            self.time_out(handle);
        }
    }

    /// Moves the clock on, from one timer to the next.
    pub fn skip(&mut self, mut time: Duration) {
        while !time.is_zero() {
            let step = self
                .next_deadline()
                .map_or(time, |due| due.saturating_sub(self.now()).min(time));
            self.skipped += step;
            time -= step;
            self.serve_timers();
        }
    }
}
