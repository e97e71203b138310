//! The structures of `rdma_user_cm.h` for IP addresses. librdmacm falls back on these when it finds
//! that `AF_IB` is refused.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use hns_core::{Errno, Result};
use hns_kernel_abi::uverbs::AhAttr;
use nix::libc;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

pub mod command {
    pub const CREATE_ID: u32 = 0;
    pub const DESTROY_ID: u32 = 1;
    pub const BIND_IP: u32 = 2;
    pub const RESOLVE_IP: u32 = 3;
    pub const RESOLVE_ROUTE: u32 = 4;
    pub const QUERY_ROUTE: u32 = 5;
    pub const CONNECT: u32 = 6;
    pub const LISTEN: u32 = 7;
    pub const ACCEPT: u32 = 8;
    pub const REJECT: u32 = 9;
    pub const DISCONNECT: u32 = 10;
    pub const INIT_QP_ATTR: u32 = 11;
    pub const GET_EVENT: u32 = 12;
    pub const SET_OPTION: u32 = 14;
    pub const NOTIFY: u32 = 15;
    pub const MIGRATE_ID: u32 = 18;
    pub const WRITE_EVENT: u32 = 24;
}

pub mod space {
    pub const IPOIB: u16 = 0x0002;
    pub const TCP: u16 = 0x0106;
    pub const UDP: u16 = 0x0111;
    pub const IB: u16 = 0x013f;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    AddressResolved = 0,
    AddressError = 1,
    RouteResolved = 2,
    ConnectRequest = 4,
    ConnectResponse = 5,
    Unreachable = 7,
    Rejected = 8,
    Established = 9,
    Disconnected = 10,
    DeviceRemoval = 11,
    TimewaitExit = 15,
}

pub const PRIVATE_DATA_ROOM: usize = 256;

macro_rules! structures {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),* }
    )*};
}

structures! {
    Header { command: u32, input: u16, output: u16 }
    /// A `sockaddr_in6`, or a `sockaddr_in` at its start.
    Address { family: u16, port: [u8; 2], v4: [u8; 4], v6: [u8; 16], scope: u32 }
    CreateId { uid: u64, response: u64, space: u16, qp_type: u8, reserved: [u8; 5] }
    /// DESTROY_ID, QUERY_ROUTE, INIT_QP_ATTR with a state, MIGRATE_ID with a descriptor, and GET_EVENT.
    Question { response: u64, id: u32, argument: u32 }
    /// RESOLVE_ROUTE with a time-out, LISTEN with a backlog, NOTIFY with an event, and DISCONNECT.
    IdAndArgument { id: u32, argument: u32 }
    Bind { response: u64, address: Address, id: u32 }
    Resolve { source: Address, destination: Address, id: u32, timeout_ms: u32 }
    SetOption { value: u64, id: u32, level: u32, name: u32, length: u32 }
    Parameters {
        qp_num: u32, qkey: u32, private_data: [u8; PRIVATE_DATA_ROOM], private_data_len: u8, srq: u8,
        responder_resources: u8, initiator_depth: u8, flow_control: u8, retry_count: u8, rnr_retry_count: u8,
        valid: u8,
    }
    DatagramParameters {
        qp_num: u32, qkey: u32, ah_attr: AhAttr, private_data: [u8; PRIVATE_DATA_ROOM], private_data_len: u8,
        reserved: [u8; 7],
    }
    Connect { parameters: Parameters, id: u32, reserved: u32, ece: [u32; 2] }
    Accept { uid: u64, connect: Connect }
    Reject { id: u32, private_data_len: u8, reason: u8, reserved: [u8; 2], private_data: [u8; PRIVATE_DATA_ROOM] }
    Event {
        uid: u64, id: u32, kind: u32, status: i32, parameters: [u8; size_of::<DatagramParameters>()], reserved: u32,
        ece: [u32; 2],
    }
    PathRecord {
        dgid: [u8; 16], sgid: [u8; 16], lids: [u16; 2], raw_traffic: u32, flow_label: u32, reversible: u32, mtu: u32,
        pkey: u16, hop_limit: u8, traffic_class: u8, paths: u8, sl: u8, mtu_selector: u8, rate_selector: u8, rate: u8,
        packet_life_time_selector: u8, packet_life_time: u8, preference: u8,
    }
    WriteEvent { id: u32, reserved: u32, kind: u32, status: i32, argument: u64 }
    Route {
        node_guid: [u8; 8], paths: [PathRecord; 2], source: Address, destination: Address, path_count: u32, port: u8,
        reserved: [u8; 3], device_index: u32, more_reserved: u32,
    }
    QpAttributes {
        mask: u32, state: u32, current_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32, rq_psn: u32,
        sq_psn: u32, dest_qp_num: u32, access: u32, ah_attr: AhAttr, alternate: AhAttr, capacities: [u32; 5],
        pkey_indexes: [u16; 2], draining: [u8; 2], max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8,
        port: u8, timeout: u8, retry_count: u8, rnr_retry: u8, reserved: [u8; 7],
    }
}

impl Address {
    /// Nothing, if the program has left it empty.
    pub fn parse(self) -> Result<Option<SocketAddr>> {
        let ip = match i32::from(self.family) {
            libc::AF_UNSPEC => return Ok(None),
            libc::AF_INET => Ipv4Addr::from(self.v4).into(),
            libc::AF_INET6 => Ipv6Addr::from(self.v6).into(),
            _ => return Err(Errno::EINVAL),
        };
        Ok(Some(SocketAddr::new(ip, u16::from_be_bytes(self.port))))
    }
}

impl From<Option<SocketAddr>> for Address {
    fn from(address: Option<SocketAddr>) -> Self {
        let mut raw = Self::new_zeroed();
        match address {
            Some(SocketAddr::V4(v4)) => {
                (raw.family, raw.v4) = (libc::AF_INET as u16, v4.ip().octets())
            }
            Some(SocketAddr::V6(v6)) => {
                (raw.family, raw.v6) = (libc::AF_INET6 as u16, v6.ip().octets())
            }
            None => {}
        }
        raw.port = address.map_or(0, |address| address.port()).to_be_bytes();
        raw
    }
}

impl Default for Connect {
    fn default() -> Self {
        Self::new_zeroed()
    }
}

impl Event {
    pub fn new(kind: EventKind, status: i32) -> Self {
        Self {
            kind: kind as u32,
            status,
            ..Self::new_zeroed()
        }
    }

    /// Adds a connection's or a datagram service's parameters to the event.
    pub fn with(mut self, parameters: &(impl IntoBytes + Immutable)) -> Self {
        self.parameters[..size_of_val(parameters)].copy_from_slice(parameters.as_bytes());
        self
    }
}
