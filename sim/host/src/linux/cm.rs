//! The connection manager behind librdmacm: what Linux's ucma, cma and cm do between them.
//!
//! Both ends of every connection are here, so its messages are calls, and none crosses the cards. A
//! program sees Linux's events all the same, with their private data, statuses and time-outs.
//! [`commands`] parses, [`addresses`] binds and resolves, [`handshake`] connects and disconnects, and
//! [`answers`] tells a program how to set its QP up.

mod abi;
mod addresses;
mod answers;
mod commands;
mod handshake;
mod network;

use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use hns_core::Result;
use hns_sim_protocol::FileId;
use nix::poll::PollTimeout;
use parking_lot::Mutex;

use crate::linux::pipes::{Change, Pipes};
use crate::linux::task::{Opener, Task};
use crate::platform::Alarm;
use network::{Network, Stage};

/// The version of `rdma_user_cm.h`.
pub const ABI_VERSION: u32 = 4;
/// A number of the kind that Linux gives the node.
pub const DEVICE_NUMBER: (u64, u64) = (10, 58);

pub struct Manager {
    /// Each is an event channel.
    pipes: Pipes<()>,
    network: Mutex<Network>,
    alarm: Alarm,
}

impl Manager {
    /// For that many `cards`, whose ports have the MTU code `mtu`, and which take `ack_delay` to acknowledge.
    pub fn new(cards: usize, mtu: u8, ack_delay: u8) -> io::Result<Self> {
        Ok(Self {
            pipes: Pipes::new()?,
            network: Mutex::new(Network::new(cards, mtu, ack_delay)),
            alarm: Alarm::default(),
        })
    }

    /// Runs `work` on the network, once its timers have been served.
    fn with<T>(&self, work: impl FnOnce(&mut Network) -> T) -> T {
        let mut network = self.network.lock();
        network.serve_timers();
        let value = work(&mut network);
        let deadline = network.next_deadline();
        // The alarm reads the clock with its own lock held.
        drop(network);
        deadline.inspect(|&deadline| self.alarm.set(deadline));
        value
    }

    /// Gives `task` a new event channel.
    pub fn open(&self, task: &Task, credentials: u32) -> Result<RawFd> {
        let add = |id, pipe: &_| {
            self.with(|network| {
                network.add_channel(id, Arc::clone(pipe), Opener::new(task, credentials))
            })
        };
        Ok(self.pipes.open(task, |()| (), add)?.0)
    }

    /// Serves a `write`. `EAGAIN` means that there is no event yet.
    pub fn write(
        &self,
        task: &Task,
        channel: FileId,
        address: u64,
        length: u64,
        credentials: u32,
    ) -> Result {
        // A program that has just ended must not be found listening.
        self.update_files();
        self.with(|network| {
            network.opener(channel)?.check(task, credentials)?;
            commands::serve(network, task, channel, address, length)
        })
    }

    /// Destroys the ids of the channels that have been closed.
    pub fn update_files(&self) {
        let changed = |channel, (), change| match change {
            Change::Closed => self.with(|network| network.close_channel(channel)),
            Change::Read => self.with(|network| network.show_readiness(channel)),
        };
        self.pipes.handle_changes(changed, || ());
    }

    pub fn await_files(&self) {
        self.pipes.wait(PollTimeout::NONE);
        self.update_files();
    }

    pub fn await_timers(&self) {
        self.alarm.wait(|| self.network.lock().now());
        self.with(|_| ());
    }

    /// How many ids listen.
    pub fn listeners(&self) -> usize {
        self.with(|network| network.ids_where(|id| id.stage == Stage::Listening).len())
    }

    /// Linux's index for a card's device, which changes when it is reset.
    pub fn device_index(&self, card: u8) -> u32 {
        self.with(|network| network.indices[usize::from(card)])
    }

    pub fn set_link(&self, card: u8, up: bool) {
        self.with(|network| network.links[usize::from(card)] = up);
    }

    /// Tells each id on `card` that its device has gone.
    pub fn remove_card(&self, card: u8) {
        self.with(|network| network.remove_card(card));
    }

    /// Moves the clock on.
    pub fn skip(&self, time: Duration) {
        self.with(|network| network.skip(time));
        self.alarm.note_skip();
    }
}
