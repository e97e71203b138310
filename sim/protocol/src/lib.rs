//! What `hns-sim` and its preload library say to each other.
//!
//! An exchange is one system call as the kernel would have seen it. The program sends a
//! [`Request`] on a sequenced-packet socket and reads [`Reply`]s until a final one. The others ask
//! for what only the calling process can do, and get a [`Request::Answer`].
//!
//! Nothing here allocates, because doorbells are sent from a signal handler.

#![no_std]

use core::ffi::CStr;
use core::net::Ipv4Addr;

/// The environment variable that names the directory of the running `hns-sim`.
pub const DIRECTORY_VARIABLE: &CStr = c"HNS_SIM_DIR";
/// The socket in that directory on which requests arrive.
pub const SOCKET: &str = "kernel";
/// Set for the programs of an `hns-sim` that is not their ancestor: its process id.
pub const SERVER_VARIABLE: &CStr = c"HNS_SIM_SERVER";
/// The variable by which a program asks libibverbs, the provider and `hns-sim` for reasons.
pub const LOG_VARIABLE: &CStr = c"VERBS_LOG_LEVEL";
/// The file in the directory that teaches gdb about doorbells.
pub const GDB_SCRIPT: &str = "gdbinit";
/// The file in the directory that holds a [`ClockState`].
pub const CLOCK_FILE: &str = "clock";
/// The first word of each page that stands for device memory.
pub const DEVICE_PAGE_MAGIC: u32 = u32::from_be_bytes(*b"hnsD");
/// The permissions of a pipe that stands for an event file. No other pipe has the sticky bit.
pub const EVENT_FILE_PERMISSIONS: u32 = 0o1600;
/// The most cards on one wire.
pub const MOST_CARDS: u8 = 8;
/// The device nodes that libibverbs opens are this and a digit.
pub const VERBS_NODE: &str = "/dev/infiniband/uverbs";
/// The node that librdmacm opens.
pub const MANAGER_NODE: &str = "/dev/infiniband/rdma_cm";
/// The 64-bit words of a direct WQE, which is the longest store.
pub const STORE_WORDS: usize = 8;

/// Room for any netlink request, or for its answer.
pub const NETLINK_BYTES: usize = 2048;

const WORDS: usize = 4 + STORE_WORDS;

/// A message as it travels.
pub type Packet = [u8; WORDS * 8];
/// A buffer to receive into.
pub const EMPTY_PACKET: Packet = [0; WORDS * 8];

/// A card's MAC address, as the model's firmware gives it.
pub const fn mac(card: u8) -> [u8; 6] {
    [0x02, 0x68, 0x6e, 0x73, card, 0x01]
}

/// A card's IP address. Linux takes all of 127/8 for its own, so sockets work there too.
pub const fn address(card: u8) -> Ipv4Addr {
    Ipv4Addr::new(127, 0, 0, card + 1)
}

/// Whether a value of [`LOG_VARIABLE`] asks for reasons.
pub fn is_raised(level: &[u8]) -> bool {
    !matches!(level, b"" | b"0")
}

/// How `CLOCK_MONOTONIC_COARSE` under `hns-sim` differs from the real one. Zero means not at all.
///
/// It is one word, so that a signal handler can read it without a lock. Bit 0 is set while the clock
/// is stopped. The other bits are nanoseconds: the time if it is stopped, and otherwise an offset.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ClockState(pub i64);

impl ClockState {
    /// A clock that shows `time` when the real one shows `real`, both in nanoseconds.
    pub const fn showing(time: i64, real: i64, stopped: bool) -> Self {
        Self(if stopped {
            (time << 1) | 1
        } else {
            (time - real) << 1
        })
    }

    /// Whether the clock stands still.
    pub const fn is_stopped(self) -> bool {
        self.0 & 1 != 0
    }

    /// What the clock shows when the real one shows `real`, in nanoseconds.
    pub const fn time(self, real: i64) -> i64 {
        (self.0 >> 1) + if self.is_stopped() { 0 } else { real }
    }
}

/// An open device file, named by the inode of the pipe that stands for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct FileId(pub u64);

/// Device memory as a program maps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Register {
    /// An offset into the BAR that holds the shared doorbell.
    Doorbell(u64),
    /// An offset into the BAR that holds a page for each QP.
    DirectWqe(u64),
}

impl Register {
    /// The register `bytes` further on.
    pub const fn plus(self, bytes: u64) -> Self {
        match self {
            Self::Doorbell(offset) => Self::Doorbell(offset + bytes),
            Self::DirectWqe(offset) => Self::DirectWqe(offset + bytes),
        }
    }

    /// The register as one word, whose lowest bit names the BAR.
    pub const fn to_word(self) -> u64 {
        match self {
            Self::Doorbell(offset) => offset << 1,
            Self::DirectWqe(offset) => (offset << 1) | 1,
        }
    }

    /// The inverse of [`Self::to_word`].
    pub const fn from_word(word: u64) -> Self {
        if word & 1 == 0 {
            Self::Doorbell(word >> 1)
        } else {
            Self::DirectWqe(word >> 1)
        }
    }
}

/// From a program to `hns-sim`. Addresses are the program's; `hns-sim` reads and writes through them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(
    missing_docs,
    reason = "the fields are the arguments of the system calls"
)]
pub enum Request {
    /// `open` of a card's node, by a program that may want reasons. `credentials` tells those of its threads apart.
    Open {
        node: u8,
        verbose: bool,
        credentials: u32,
    },
    /// `open` of the connection manager's node.
    OpenManager { credentials: u32 },
    /// A message to RDMA netlink. The value is the length of what has been written to `answer`.
    Netlink {
        address: u64,
        length: u64,
        port_id: u32,
        answer: u64,
    },
    /// `fstat`. The value is the node's device number.
    Identify { file: FileId },
    /// Follows an `mmap` of the doorbell page, which keeps its file open as a descriptor does.
    Mapped { file: FileId, address: u64 },
    /// Follows a `close` of a device file, so that its objects are gone when `close` returns.
    Closed,
    /// `write`.
    Write {
        file: FileId,
        address: u64,
        length: u64,
        credentials: u32,
    },
    /// `ioctl` with `RDMA_VERBS_IOCTL`.
    Ioctl { file: FileId, address: u64 },
    /// `mmap`.
    Map {
        file: FileId,
        offset: u64,
        length: u64,
    },
    /// A store of the first `count` of `words` to device memory that was mapped through `file`.
    Store {
        file: FileId,
        register: Register,
        count: u64,
        words: [u64; STORE_WORDS],
    },
    /// The result of a reply that asked for something: a value, or a negative errno.
    Answer(i64),
}

/// From `hns-sim` to a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants say what their fields are")]
pub enum Reply {
    /// Final: the call's value, or a negative errno.
    Done(i64),
    /// Final, for `mmap`: stores to the mapping are to be sent as stores from this register on.
    Trap(Register),
    /// Final, for `mmap`: map the descriptor that comes with this message.
    Memory,
    /// Keep the descriptor that comes with this message, and answer with its number.
    Install,
    /// Fault these pages in, as pinning them would.
    Populate {
        address: u64,
        length: u64,
        writable: bool,
    },
}

fn pack(head: &[u64], tail: &[u64]) -> Packet {
    let mut packet = EMPTY_PACKET;
    for (bytes, word) in packet.chunks_exact_mut(8).zip(head.iter().chain(tail)) {
        bytes.copy_from_slice(&word.to_ne_bytes());
    }
    packet
}

fn unpack(packet: &Packet) -> [u64; WORDS] {
    core::array::from_fn(|word| u64::from_ne_bytes(core::array::from_fn(|i| packet[word * 8 + i])))
}

impl Request {
    /// The message to send.
    pub fn encode(&self) -> Packet {
        match *self {
            Self::Open {
                node,
                verbose,
                credentials,
            } => pack(&[1], &[node.into(), verbose.into(), credentials.into()]),
            Self::OpenManager { credentials } => pack(&[8], &[credentials.into()]),
            Self::Netlink {
                address,
                length,
                port_id,
                answer,
            } => pack(&[11], &[address, length, port_id.into(), answer]),
            Self::Identify { file } => pack(&[9], &[file.0]),
            Self::Mapped { file, address } => pack(&[10], &[file.0, address]),
            Self::Closed => pack(&[2], &[]),
            Self::Write {
                file,
                address,
                length,
                credentials,
            } => pack(&[3], &[file.0, address, length, credentials.into()]),
            Self::Ioctl { file, address } => pack(&[4], &[file.0, address]),
            Self::Map {
                file,
                offset,
                length,
            } => pack(&[5], &[file.0, offset, length]),
            Self::Store {
                file,
                register,
                count,
                words,
            } => pack(&[6, file.0, register.to_word(), count], &words),
            Self::Answer(value) => pack(&[7], &[value as u64]),
        }
    }

    /// What a message means, if anything.
    pub fn decode(packet: &Packet) -> Option<Self> {
        Some(match unpack(packet) {
            [1, node, verbose, credentials, ..] => Self::Open {
                node: node.try_into().ok()?,
                verbose: verbose != 0,
                credentials: credentials as u32,
            },
            [8, credentials, ..] => Self::OpenManager {
                credentials: credentials as u32,
            },
            [11, address, length, port_id, answer, ..] => Self::Netlink {
                address,
                length,
                port_id: port_id as u32,
                answer,
            },
            [9, file, ..] => Self::Identify { file: FileId(file) },
            [10, file, address, ..] => Self::Mapped {
                file: FileId(file),
                address,
            },
            [2, ..] => Self::Closed,
            [3, file, address, length, credentials, ..] => Self::Write {
                credentials: credentials as u32,
                file: FileId(file),
                address,
                length,
            },
            [4, file, address, ..] => Self::Ioctl {
                file: FileId(file),
                address,
            },
            [5, file, offset, length, ..] => Self::Map {
                file: FileId(file),
                offset,
                length,
            },
            [6, file, register, count, words @ ..] if count <= STORE_WORDS as u64 => Self::Store {
                file: FileId(file),
                register: Register::from_word(register),
                count,
                words,
            },
            [7, value, ..] => Self::Answer(value as i64),
            _ => return None,
        })
    }
}

impl Reply {
    /// The message to send.
    pub fn encode(&self) -> Packet {
        match *self {
            Self::Done(value) => pack(&[1], &[value as u64]),
            Self::Trap(register) => pack(&[2], &[register.to_word()]),
            Self::Memory => pack(&[3], &[]),
            Self::Install => pack(&[4], &[]),
            Self::Populate {
                address,
                length,
                writable,
            } => pack(&[5], &[address, length, writable.into()]),
        }
    }

    /// What a message means, if anything.
    pub fn decode(packet: &Packet) -> Option<Self> {
        Some(match unpack(packet) {
            [1, value, ..] => Self::Done(value as i64),
            [2, register, ..] => Self::Trap(Register::from_word(register)),
            [3, ..] => Self::Memory,
            [4, ..] => Self::Install,
            [5, address, length, writable, ..] => Self::Populate {
                address,
                length,
                writable: writable != 0,
            },
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_message_survives_the_trip() {
        let file = FileId(9);
        let words = [1, 2, 3, 4, 5, 6, 7, u64::MAX];
        for request in [
            Request::Open {
                node: 3,
                verbose: true,
                credentials: 2,
            },
            Request::OpenManager { credentials: 1 },
            Request::Netlink {
                address: 1,
                length: 2,
                port_id: 3,
                answer: 4,
            },
            Request::Identify { file },
            Request::Mapped { file, address: 6 },
            Request::Closed,
            Request::Write {
                file,
                address: 1,
                length: 2,
                credentials: 3,
            },
            Request::Ioctl { file, address: 3 },
            Request::Map {
                file,
                offset: 4,
                length: 5,
            },
            Request::Store {
                file,
                register: Register::DirectWqe(1 << 36),
                count: 8,
                words,
            },
            Request::Answer(-14),
        ] {
            assert_eq!(Request::decode(&request.encode()), Some(request));
        }
        for reply in [
            Reply::Done(-22),
            Reply::Trap(Register::Doorbell(0x230)),
            Reply::Memory,
            Reply::Install,
            Reply::Populate {
                address: 1,
                length: 2,
                writable: true,
            },
        ] {
            assert_eq!(Reply::decode(&reply.encode()), Some(reply));
        }
    }

    #[test]
    fn a_store_longer_than_a_message_is_refused() {
        let store = Request::Store {
            file: FileId(9),
            register: Register::Doorbell(0),
            count: 9,
            words: [0; 8],
        };
        assert_eq!(Request::decode(&store.encode()), None);
    }
}
