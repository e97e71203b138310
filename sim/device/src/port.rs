//! The port's addresses and counters.

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv6Addr;

use hns_hw::command::GidType;
use hns_hw::context::{Qpc, Transport};
use hns_hw::wqe::UdWqe;

/// A GID's two halves, each with its bytes in memory order.
pub(crate) type Gid = [u64; 2];

/// An entry of the GID table.
#[derive(Clone, Copy)]
pub(crate) struct Address {
    pub gid: Gid,
    pub kind: GidType,
    /// HIP09 only: HIP08 has one MAC address for the port.
    pub mac: Option<u64>,
    /// HIP09 only: HIP08 takes it from the QP or the WQE.
    pub vlan: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Port {
    addresses: BTreeMap<u64, Address>,
    pub mac: u64,
    pub counters: Counters,
}

impl Port {
    /// The zero GID empties the entry.
    pub fn set_address(&mut self, index: u64, address: Address) {
        if address.gid == Gid::default() {
            self.addresses.remove(&index);
        } else {
            self.addresses.insert(index, address);
        }
    }

    pub fn address(&self, index: u64) -> Option<Address> {
        self.addresses.get(&index).copied()
    }

    /// Whether a packet that is sent along `path` from `source` is for this port.
    pub fn takes(&self, path: &Path, source: &Address) -> bool {
        self.addresses.values().any(|ours| {
            ours.gid == path.gid && ours.kind == source.kind && self.mac_of(ours) == path.mac
        })
    }

    pub fn mac_of(&self, address: &Address) -> u64 {
        address.mac.unwrap_or(self.mac)
    }
}

/// Where a packet is sent.
pub(crate) struct Path {
    pub source_index: u64,
    pub gid: Gid,
    pub mac: u64,
    /// Turns back inside the chip, whatever the addresses and the link.
    pub loopback: bool,
}

impl Path {
    pub fn of_connection(qpc: &Qpc) -> Self {
        Self {
            source_index: qpc.get(Qpc::GMV_IDX),
            gid: [qpc.get(Qpc::DGID_FIRST), qpc.get(Qpc::DGID_LAST)],
            mac: qpc.get(Qpc::DMAC),
            loopback: qpc.is_set(Qpc::LBI),
        }
    }

    pub fn of_datagram(wqe: &UdWqe) -> Self {
        Self {
            source_index: wqe.get(UdWqe::GMV_IDX),
            gid: [wqe.get(UdWqe::DGID_FIRST), wqe.get(UdWqe::DGID_LAST)],
            mac: wqe.get(UdWqe::DMAC),
            loopback: wqe.is_set(UdWqe::LBI),
        }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [first, last] = self.gid.map(|half| u128::from(half.swap_bytes()));
        Ipv6Addr::from_bits(first << 64 | last).fmt(f)
    }
}

/// The firmware's counters, by position in its reply.
#[derive(Default)]
pub(crate) struct Counters(pub [u64; Self::COUNT]);

impl Counters {
    const COUNT: usize = 22;
    const RECEIVED: usize = 0;
    const SENT: usize = 7;
    const COMPLETIONS: usize = 19;
    const NOTIFICATIONS: usize = 21;
    // Within each direction.
    const RC: usize = 0;
    const UD: usize = 2;
    const XRC: usize = 3;
    const TOTAL: usize = 4;

    pub fn count_sent(&mut self, transport: Transport, packets: u32) {
        self.count_packets(Self::SENT, transport, packets);
    }

    pub fn count_received(&mut self, transport: Transport, packets: u32) {
        self.count_packets(Self::RECEIVED, transport, packets);
    }

    pub fn count_completion(&mut self) {
        self.0[Self::COMPLETIONS] += 1;
    }

    pub fn count_notification(&mut self) {
        self.0[Self::NOTIFICATIONS] += 1;
    }

    fn count_packets(&mut self, direction: usize, transport: Transport, packets: u32) {
        let class = match transport {
            Transport::UD => Self::UD,
            Transport::XRC => Self::XRC,
            _ => Self::RC,
        };
        self.0[direction + class] += u64::from(packets);
        self.0[direction + Self::TOTAL] += u64::from(packets);
    }
}
