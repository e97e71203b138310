//! The device as its host drives it.

use std::time::Duration;

use crate::{Bus, Complaint, Config, trace};

/// The BARs that the RoCE engine answers in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bar {
    /// BAR 2: registers, and the doorbell page at offset 0.
    Registers,
    /// BAR 4: a page for each QP, which takes direct WQEs and SQ doorbells.
    DirectWqe,
}

/// The RoCE engine of one physical function, with its port looped back to itself.
pub struct Device {
    config: Config,
}

#[allow(unused_variables)]
impl Device {
    /// A device just out of reset, with its link up.
    ///
    /// # Panics
    /// If [`Config::check`] refuses `config`.
    pub fn new(config: Config) -> Self {
        Self { config }
    }

    /// What kind of device this is.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Whether `offset` in BAR 2 belongs to the RoCE engine, and not to the NIC.
    pub fn owns_register(offset: u64) -> bool {
        offset < 0x2_0000
    }

    /// Reads a register.
    pub fn read(&mut self, bar: Bar, offset: u64, data: &mut [u8]) {}

    /// Writes a register, and does all the work that this makes possible, unless held.
    ///
    /// A doorbell is 8 bytes, or two halves in rising order. A direct WQE is 64 bytes, or 8-byte
    /// pieces in rising order.
    pub fn write(&mut self, bus: &mut dyn Bus, bar: Bar, offset: u64, data: &[u8]) {}

    /// Moves the clock to `now`, counted from any fixed instant, and serves the timers that are due.
    /// Call it before each [`write`](Self::write), and when [`next_deadline`](Self::next_deadline)
    /// comes.
    pub fn advance(&mut self, bus: &mut dyn Bus, now: Duration) {}

    /// When the earliest timer is due.
    pub fn next_deadline(&self) -> Option<Duration> {
        None
    }

    /// Takes the link up or down. While it is down, packets are lost.
    pub fn set_link(&mut self, up: bool) {}

    /// A function reset: stops all DMA and forgets every address.
    pub fn reset(&mut self) {}

    /// Stops executing work requests. Commands are still served, and doorbells noted.
    pub fn hold(&mut self) {}

    /// Executes one work request although held. Returns whether there was one.
    pub fn step(&mut self, bus: &mut dyn Bus) -> bool {
        false
    }

    /// Ends a [`hold`](Self::hold), and executes all that waits.
    pub fn release(&mut self, bus: &mut dyn Bus) {}

    /// Lets every QP in owner mode fetch the WQEs whose owner bit is set, without a doorbell.
    pub fn prefetch(&mut self, bus: &mut dyn Bus) {}

    /// Takes the complaints made since the last call.
    pub fn take_complaints(&mut self) -> Vec<Complaint> {
        Vec::new()
    }

    /// Sends a record of all that reaches the device to `sink`.
    pub fn set_trace(&mut self, sink: Option<trace::Sink>) {}
}
