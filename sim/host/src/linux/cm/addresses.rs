//! Ports, and which card an address means.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use hns_core::{Errno, Result};
use nix::ifaddrs::getifaddrs;
use nix::libc;

use super::abi::{Event, EventKind};
use super::network::{Handle, Network, Stage};
use crate::{log, port};

const EPHEMERAL_PORTS: RangeInclusive<u16> = 32768..=60999;
const LONGEST_BACKLOG: u32 = 1024;
/// Linux's for RoCE. It is an exponent, so one more is the time there and back.
const PACKET_LIFE_TIME: u8 = 16;

fn wildcard_like(address: SocketAddr) -> SocketAddr {
    match address {
        SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
        SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
    }
}

/// The host's IPv4 addresses, which programs find by its name or by listing its interfaces.
pub fn of_the_host() -> Vec<IpAddr> {
    let interfaces = getifaddrs().into_iter().flatten();
    interfaces
        .filter_map(|interface| Some(interface.address?.as_sockaddr_in()?.ip().into()))
        .collect()
}

impl Network {
    /// The cards are on 127.0.0.0/24. The host's other names for itself, such as 127.0.1.1, mean the first.
    fn card_at(&self, ip: IpAddr) -> Option<u8> {
        match ip.to_canonical() {
            IpAddr::V4(ip) if ip.octets().starts_with(&[127, 0, 0]) => {
                (0..self.links.len() as u8).find(|&card| port::address(card) == ip)
            }
            ip => (ip.is_loopback() || self.host_addresses.contains(&ip)).then_some(0),
        }
    }

    fn holders(&self, space: u16, port: u16) -> impl Iterator<Item = Handle> {
        let holders = self
            .ports
            .range((space, port, 0)..=(space, port, Handle::MAX));
        holders.map(|&(.., handle)| handle)
    }

    /// Whether an id keeps to its own address family.
    fn is_single_stack(&self, handle: Handle, address: SocketAddr) -> bool {
        self[handle].one_family.unwrap_or(address.is_ipv4())
    }

    fn check_port(&self, handle: Handle, address: SocketAddr, shares: bool) -> Result {
        for other in self
            .holders(self[handle].space, address.port())
            .filter(|&other| other != handle)
        {
            let theirs = self[other].source.unwrap_or(address);
            let apart = theirs.is_ipv4() != address.is_ipv4()
                && self.is_single_stack(handle, address)
                && self.is_single_stack(other, theirs);
            if apart || shares && self[other].reuses_address {
                continue;
            } else if address.ip().is_unspecified() || theirs.ip().is_unspecified() {
                return Err(Errno(libc::EADDRNOTAVAIL));
            } else if address == theirs {
                return Err(Errno(libc::EADDRINUSE));
            }
        }
        Ok(())
    }

    pub fn bind(&mut self, handle: Handle, mut address: SocketAddr) -> Result {
        let (space, ip) = (self[handle].space, address.ip());
        if self[handle].stage != Stage::Idle {
            return Err(Errno::EINVAL);
        }
        let card = self.card_at(ip);
        if card.is_none() && !ip.is_unspecified() {
            log::explain(format_args!(
                "rdma_bind_addr: no card has {ip}; hns_0 has {}",
                port::address(0)
            ));
            return Err(Errno(libc::ENODEV));
        }
        if address.port() == 0 {
            let after_last =
                (self.last_port + 1).max(*EPHEMERAL_PORTS.start())..=*EPHEMERAL_PORTS.end();
            let free = after_last
                .chain(EPHEMERAL_PORTS)
                .find(|&port| self.holders(space, port).next().is_none());
            self.last_port = free.ok_or(Errno(libc::EADDRNOTAVAIL))?;
            address.set_port(self.last_port);
        }
        self.check_port(handle, address, self[handle].reuses_address)?;
        self.ports.insert((space, address.port(), handle));
        (self[handle].source, self[handle].card) = (Some(address), card);
        self.enter(handle, Stage::Bound);
        Ok(())
    }

    pub fn release_port(&mut self, handle: Handle) {
        if let Some(source) = self[handle].source {
            self.ports
                .remove(&(self[handle].space, source.port(), handle));
        }
    }

    pub fn listen(&mut self, handle: Handle, backlog: u32) -> Result {
        let is_usual = (1..LONGEST_BACKLOG).contains(&backlog);
        self[handle].backlog = if is_usual { backlog } else { LONGEST_BACKLOG };
        if self[handle].stage == Stage::Idle {
            self.bind(handle, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        let (Stage::Bound, Some(address)) = (self[handle].stage, self[handle].source) else {
            return Err(Errno::EINVAL);
        };
        if self[handle].reuses_address {
            self.check_port(handle, address, false)?;
        }
        self[handle].reuses_address = false;
        self.enter(handle, Stage::Listening);
        Ok(())
    }

    /// The ids that listen at `address`'s port on its card, whatever their own address.
    pub fn listeners(&self, space: u16, address: SocketAddr) -> impl Iterator<Item = Handle> {
        let cards = [None, self.card_at(address.ip())];
        self.holders(space, address.port()).filter(move |&handle| {
            self[handle].stage == Stage::Listening && cards.contains(&self[handle].card)
        })
    }

    pub fn listens_at(&self, listener: Handle, address: SocketAddr) -> bool {
        match self[listener].source {
            Some(own) if own.ip().is_unspecified() => {
                own.is_ipv4() == address.is_ipv4() || !self.is_single_stack(listener, own)
            }
            own => own == Some(address),
        }
    }

    /// The card at the other end of an id that has an address there.
    pub fn far_card(&self, handle: Handle) -> Option<u8> {
        self.card_at(self[handle].destination?.ip())
    }

    pub fn resolve(
        &mut self,
        handle: Handle,
        source: Option<SocketAddr>,
        mut destination: SocketAddr,
        timeout: Duration,
    ) -> Result {
        if self[handle].stage == Stage::Idle {
            self.bind(handle, source.unwrap_or(wildcard_like(destination)))?;
        }
        let source = self[handle]
            .source
            .filter(|source| source.is_ipv4() == destination.is_ipv4());
        let (Stage::Bound, Some(mut source)) = (self[handle].stage, source) else {
            return Err(Errno::EINVAL);
        };
        match destination.ip() {
            ip if ip.is_unspecified() && !source.ip().is_unspecified() => {
                destination.set_ip(source.ip())
            }
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => destination.set_ip(port::address(0).into()),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => destination.set_ip(Ipv6Addr::LOCALHOST.into()),
            _ => {}
        }
        let ip = destination.ip();
        let Some(card) = self.card_at(ip) else {
            log::explain(format_args!(
                "rdma_resolve_addr: no card has {ip}; hns_0 has {}",
                port::address(0)
            ));
            if !ip.to_canonical().is_loopback() {
                return Err(Errno(libc::ENETUNREACH));
            }
            self.enter(handle, Stage::Resolving);
            self.set_timer(handle, Some(timeout));
            return Ok(());
        };
        // As with any address of the host's own, the route to it starts from it.
        if source.ip().is_unspecified() {
            source.set_ip(ip);
        }
        let id = &mut self[handle];
        (id.source, id.destination) = (Some(source), Some(destination));
        id.card.get_or_insert(card);
        self.enter(handle, Stage::Resolved);
        self.tell(handle, Event::new(EventKind::AddressResolved, 0));
        Ok(())
    }

    pub fn resolve_route(&mut self, handle: Handle, timeout_ms: u32) -> Result {
        if self[handle].stage != Stage::Resolved || timeout_ms == 0 {
            return Err(Errno::EINVAL);
        }
        let id = &mut self[handle];
        id.traffic_class = id.type_of_service;
        id.packet_life_time = id
            .ack_timeout
            .and_then(|timeout| timeout.checked_sub(1))
            .unwrap_or(PACKET_LIFE_TIME);
        self.enter(handle, Stage::Routed);
        self.tell(handle, Event::new(EventKind::RouteResolved, 0));
        Ok(())
    }
}
