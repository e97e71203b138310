//! The port's addresses, and routes from them. The port is alone on its network.

use std::net::{Ipv4Addr, Ipv6Addr};

use hns_core::verbs::{GidEntry, GidType, Path};
use hns_core::{Errno, Result};

/// The number of the only port.
pub const NUMBER: u8 = 1;
/// Its MAC address.
pub const MAC: [u8; 6] = hns_sim_protocol::PORT_MAC;
/// The node's GUID: the modified EUI-64 of [`MAC`].
pub const GUID: [u8; 8] = [
    MAC[0] ^ 2,
    MAC[1],
    MAC[2],
    0xff,
    0xfe,
    MAC[3],
    MAC[4],
    MAC[5],
];
/// The network device that has the port's IP address.
pub const NETWORK_DEVICE: &str = "lo";
/// The index that Linux always gives to that device.
pub const NETWORK_DEVICE_INDEX: u32 = 1;

const LINK_LOCAL: Ipv6Addr =
    Ipv6Addr::from_bits((0xfe80 << 112) | u64::from_be_bytes(GUID) as u128);
const LOOPBACK: Ipv6Addr = Ipv4Addr::LOCALHOST.to_ipv6_mapped();

/// Linux takes a path's hop limit from its route, whatever the caller said.
const ROUTE_HOP_LIMIT: u8 = 64;
const ENETUNREACH: Errno = Errno(nix::libc::ENETUNREACH);

const fn entry(address: Ipv6Addr, kind: GidType) -> GidEntry {
    GidEntry {
        gid: address.octets(),
        kind,
        mac: MAC,
        vlan: None,
    }
}

/// The GID table, in the order in which Linux fills it.
pub const GIDS: [GidEntry; 4] = [
    entry(LINK_LOCAL, GidType::RoceV1),
    entry(LINK_LOCAL, GidType::RoceV2),
    entry(LOOPBACK, GidType::RoceV1),
    entry(LOOPBACK, GidType::RoceV2),
];

/// A path from the port to itself, through 127.0.0.1 and RoCEv2.
pub fn loopback() -> Path {
    let [.., source] = GIDS;
    Path {
        dgid: source.gid,
        dmac: MAC,
        sgid_index: GIDS.len() as u8 - 1,
        source,
        hop_limit: ROUTE_HOP_LIMIT,
        ..Path::default()
    }
}

/// Fills in the destination MAC address of a path whose `source` is set.
pub fn resolve(path: &mut Path) -> Result {
    let (gid, destination) = (path.dgid, Ipv6Addr::from(path.dgid));
    let is_ipv4 = destination.to_ipv4_mapped().is_some();
    path.dmac = if destination.is_multicast() {
        [0x33, 0x33, gid[12], gid[13], gid[14], gid[15]]
    } else if destination.is_unicast_link_local() && path.source.kind == GidType::RoceV1 {
        [gid[8] ^ 2, gid[9], gid[10], gid[13], gid[14], gid[15]]
    } else if is_ipv4 != Ipv6Addr::from(path.source.gid).to_ipv4_mapped().is_some() {
        return Err(Errno::EINVAL);
    } else if gid == path.source.gid {
        path.hop_limit = ROUTE_HOP_LIMIT;
        MAC
    } else {
        return Err(ENETUNREACH);
    };
    Ok(())
}
