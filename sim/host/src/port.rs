//! Each card's port: its addresses, and routes from them. The network holds nothing but the cards.

use std::net::Ipv6Addr;

use hns_core::verbs::{GidEntry, GidType, Path};
use hns_core::{Errno, Result};
pub use hns_sim_protocol::{address, mac};

/// The number of a card's only port.
pub const NUMBER: u8 = 1;
/// The index that Linux always gives to `lo`, and so to its aliases.
pub const NETWORK_DEVICE_INDEX: u32 = 1;
/// The entries of a GID table.
pub const GID_COUNT: usize = 4;
/// The one for RoCE v2 over IPv4.
pub const DEFAULT_GID: u8 = 3;
/// Linux takes a path's hop limit from its route, whatever the caller said.
pub const ROUTE_HOP_LIMIT: u8 = 64;

const ENETUNREACH: Errno = Errno(nix::libc::ENETUNREACH);

/// The name of a card's device.
pub fn device_name(card: u8) -> String {
    format!("hns_{card}")
}

/// The port's `ib_port_state` and its physical state: active and up, or down and disabled.
pub fn states(is_up: bool) -> (u8, u8) {
    if is_up { (4, 5) } else { (1, 3) }
}

/// The network device that has a card's IP address. The preload library adds the aliases.
pub fn network_device(card: u8) -> String {
    match card {
        0 => "lo".into(),
        _ => format!("lo:hns{card}"),
    }
}

/// The node's GUID: the modified EUI-64 of its MAC address.
pub const fn guid(card: u8) -> [u8; 8] {
    let [a, b, c, d, e, f] = mac(card);
    [a ^ 2, b, c, 0xff, 0xfe, d, e, f]
}

/// The GID table, in the order in which Linux fills it.
pub fn gids(card: u8) -> [GidEntry; GID_COUNT] {
    let link_local =
        Ipv6Addr::from_bits((0xfe80 << 112) | u128::from(u64::from_be_bytes(guid(card))));
    let mapped = address(card).to_ipv6_mapped();
    let entry = |(address, kind): (Ipv6Addr, _)| GidEntry {
        gid: address.octets(),
        kind,
        mac: mac(card),
        vlan: None,
    };
    let (v1, v2) = (GidType::RoceV1, GidType::RoceV2);
    [
        (link_local, v1),
        (link_local, v2),
        (mapped, v1),
        (mapped, v2),
    ]
    .map(entry)
}

/// A path from the first card to itself, by [`DEFAULT_GID`].
pub fn loopback() -> Path {
    let source = gids(0)[usize::from(DEFAULT_GID)];
    Path {
        dgid: source.gid,
        dmac: source.mac,
        sgid_index: DEFAULT_GID,
        source,
        hop_limit: ROUTE_HOP_LIMIT,
        ..Path::default()
    }
}

/// Fills in the destination MAC address of a path whose `source` is set, on a wire of that many `cards`.
pub fn resolve(path: &mut Path, cards: u8) -> Result {
    let (gid, destination) = (path.dgid, Ipv6Addr::from(path.dgid));
    let is_ipv4 = destination.to_ipv4_mapped().is_some();
    path.dmac = if destination.is_multicast() {
        [0x33, 0x33, gid[12], gid[13], gid[14], gid[15]]
    } else if destination.is_unicast_link_local() && path.source.kind == GidType::RoceV1 {
        [gid[8] ^ 2, gid[9], gid[10], gid[13], gid[14], gid[15]]
    } else if is_ipv4 != Ipv6Addr::from(path.source.gid).to_ipv4_mapped().is_some() {
        let source = Ipv6Addr::from(path.source.gid);
        crate::log::explain(format_args!(
            "the dgid, {destination}, is of another family than the source GID, {source}"
        ));
        return Err(Errno::EINVAL);
    } else if let Some(owner) = (0..cards).flat_map(gids).find(|entry| entry.gid == gid) {
        path.hop_limit = ROUTE_HOP_LIMIT;
        owner.mac
    } else {
        crate::log::explain(format_args!("no card has the dgid, {destination}"));
        return Err(ENETUNREACH);
    };
    Ok(())
}
