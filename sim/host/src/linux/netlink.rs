//! The part of RDMA netlink that lists devices and their ports, for libibverbs and for `rdma dev` and `rdma link`.

use nix::libc;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::read_padded;
use crate::port;

// The numbers are those of `rdma_netlink.h`.
const GET_DEVICE: u16 = 5 << 10 | 1;
const GET_PORT: u16 = 5 << 10 | 5;
const INDEX: u16 = 1;
const NAME: u16 = 2;
const PORT: u16 = 3;
const FIRMWARE: u16 = 5;
const NODE_GUID: u16 = 6;
const IMAGE_GUID: u16 = 7;
const STATE: u16 = 12;
const PHYSICAL_STATE: u16 = 13;
const NODE_TYPE: u16 = 14;
const INTERFACE_INDEX: u16 = 50;
const INTERFACE: u16 = 51;
const PROTOCOL: u16 = 67;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    length: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    port_id: u32,
}

pub struct Device {
    pub card: u8,
    /// Linux's number for it, which changes when it is reset.
    pub index: u32,
    pub firmware: String,
    pub is_up: bool,
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [[4 + value.len() as u16, kind].as_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, format!("{value}\0").as_bytes())
}

impl Device {
    fn describe(&self, command: u16) -> Vec<u8> {
        let guid = u64::from_be_bytes(port::guid(self.card));
        let (state, physical_state) = port::states(self.is_up);
        let mut attributes = vec![
            attribute(INDEX, self.index.as_bytes()),
            text(NAME, &port::device_name(self.card)),
            attribute(PORT, u32::from(port::NUMBER).as_bytes()),
        ];
        attributes.extend(match command {
            GET_DEVICE => vec![
                text(FIRMWARE, &self.firmware),
                attribute(NODE_GUID, guid.as_bytes()),
                attribute(IMAGE_GUID, guid.as_bytes()),
                attribute(NODE_TYPE, &[1]),
                text(PROTOCOL, "roce"),
            ],
            _ => vec![
                attribute(STATE, &[state]),
                attribute(PHYSICAL_STATE, &[physical_state]),
                attribute(INTERFACE_INDEX, port::NETWORK_DEVICE_INDEX.as_bytes()),
                text(INTERFACE, &port::network_device(self.card)),
            ],
        });
        attributes.concat()
    }
}

/// The messages that answer `request`, for the socket with `port_id`.
pub fn answer(request: &[u8], port_id: u32, devices: &[Device]) -> Vec<u8> {
    let header: Header = read_padded(request);
    // A question has only these attributes, each of two words: the device's index, and then the port's.
    let [_, index, _, port]: [u32; 4] =
        read_padded(request.get(size_of::<Header>()..).unwrap_or_default());
    let message = |kind: i32, flags: i32, body: &[u8]| {
        let header = Header {
            length: (size_of::<Header>() + body.len()) as u32,
            kind: kind as u16,
            flags: flags as u16,
            port_id,
            ..header
        };
        [header.as_bytes(), body].concat()
    };
    let status = |errno: i32| {
        message(
            libc::NLMSG_ERROR,
            0,
            &[(-errno).as_bytes(), header.as_bytes()].concat(),
        )
    };
    let has = |flags: i32| i32::from(header.flags) & flags == flags;
    let is_list = has(libc::NLM_F_DUMP);
    let is_wanted =
        |device: &&Device| is_list && header.kind == GET_DEVICE || device.index == index;
    let flags = if is_list { libc::NLM_F_MULTI } else { 0 };
    let describe =
        |device: &Device| message(header.kind.into(), flags, &device.describe(header.kind));
    let found = Vec::from_iter(devices.iter().filter(is_wanted).flat_map(describe));
    match header.kind {
        GET_DEVICE | GET_PORT if found.is_empty() || port > port::NUMBER.into() => {
            status(libc::EINVAL)
        }
        GET_DEVICE | GET_PORT if is_list => {
            [found, message(libc::NLMSG_DONE, flags, &[0; 4])].concat()
        }
        GET_DEVICE | GET_PORT if has(libc::NLM_F_ACK) => [found, status(0)].concat(),
        GET_DEVICE | GET_PORT => found,
        _ => status(libc::EOPNOTSUPP),
    }
}
