//! The firmware's answers to hclge.
//!
//! Most of the hundred commands that hclge sends set up things that have no part in the model:
//! buffers, shapers, filters, RSS. They succeed and read as zeros. The rest are here.

use super::command_queue::Command;
use super::{ROCE_VECTORS, VECTORS};
use crate::{Chip, Config};

const QUERY_VERSION: u16 = 0x0001;
const TRIGGER_RESET: u16 = 0x0020;
const QUERY_FUNCTION_STATUS: u16 = 0x0022;
const QUERY_RESOURCES: u16 = 0x0023;
const QUERY_CONFIGURATION: u16 = 0x0025;
const QUERY_VFS_READY_FOR_RESET: u16 = 0x0027;
const QUERY_MAC_COUNTER_COUNT: u16 = 0x0033;
const QUERY_LINK: u16 = 0x0307;
const LOOPBACK: u16 = 0x0315;
const RESET_QUEUE: u16 = 0x0b22;
const MAC_FILTER: u16 = 0x1000;
const QUERY_ERROR_REPORT_SIZES: u16 = 0x1513;

const VERSION: [u8; 4] = [0, 0, 0, 1];
const RESET_FUNCTION: u8 = 1 << 7;
const RESET_RINGS: u8 = 1 << 1;
const READY_AND_MAIN_FUNCTION: u8 = 0b11;
const LOOPBACK_DONE_AND_GOOD: u8 = 0b11;
const FILTER_MISS: u8 = 1;
const MAC_COUNTERS: u32 = 84;
/// In descriptors, for the main function and for each: the least that hclge accepts.
const ERROR_REPORT_SIZES: [u32; 2] = [10, 4];

const QUEUES: u16 = 1;
const TRAFFIC_CLASSES: u8 = 1;
const RING_DEPTH: u16 = 256;
const RX_BUFFER_SIZE: u16 = 2048;
/// One MiB, in units of 128 bytes.
const PACKET_BUFFER_UNITS: u16 = 0x2000;
/// Copper would need a PHY behind MDIO.
const MEDIA_FIBRE: u8 = 1;
const SPEED_25G: u8 = 2;
const SPEED_100G: u8 = 5;

/// What a command does beyond its answer.
pub(super) enum Effect {
    RewindRings,
    BeginReset,
}

pub(super) struct Firmware {
    pub(super) link_up: bool,
    speed: u8,
    mac: [u8; 6],
}

impl Firmware {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            link_up: true,
            mac: config.mac(),
            speed: match config.chip {
                Chip::Hip08 => SPEED_25G,
                Chip::Hip09 => SPEED_100G,
            },
        }
    }

    pub(super) fn answer(&self, command: Command) -> Option<Effect> {
        let data = command.data;
        let (resets_function, resets_rings) = (data[0] & RESET_FUNCTION, data[2] & RESET_RINGS);
        let mut put = |at: usize, value: &[u8]| data[at..][..value.len()].copy_from_slice(value);
        match command.opcode {
            QUERY_VERSION => {
                put(0, &VERSION);
                // The request's flags: hclge would merge them into the chip's revision.
                put(4, &[0; 4]);
            }
            TRIGGER_RESET if resets_function != 0 => return Some(Effect::BeginReset),
            TRIGGER_RESET if resets_rings != 0 => {
                put(8, &[true.into()]);
                return Some(Effect::RewindRings);
            }
            QUERY_FUNCTION_STATUS => put(16, &[READY_AND_MAIN_FUNCTION]),
            QUERY_RESOURCES => {
                put(0, &QUEUES.to_le_bytes());
                put(2, &PACKET_BUFFER_UNITS.to_le_bytes());
                put(6, &VECTORS.to_le_bytes());
                put(8, &ROCE_VECTORS.to_le_bytes());
            }
            QUERY_CONFIGURATION => {
                put(9, &[TRAFFIC_CLASSES]);
                put(10, &RING_DEPTH.to_le_bytes());
                put(13, &[MEDIA_FIBRE]);
                put(14, &RX_BUFFER_SIZE.to_le_bytes());
                put(16, &self.mac);
                put(22, &[self.speed]);
                // The most queues that RSS may spread over.
                put(23, &[QUEUES as u8]);
            }
            QUERY_VFS_READY_FOR_RESET => put(0, &[true.into()]),
            QUERY_MAC_COUNTER_COUNT => put(0, &MAC_COUNTERS.to_le_bytes()),
            QUERY_LINK => put(0, &[self.link_up.into()]),
            LOOPBACK if command.is_read => put(2, &[LOOPBACK_DONE_AND_GOOD]),
            // Linux 5.10 resets its rings one by one.
            RESET_QUEUE if command.is_read => {
                put(3, &[true.into()]);
                return Some(Effect::RewindRings);
            }
            MAC_FILTER => put(1, &[if command.is_read { FILTER_MISS } else { 0 }]),
            QUERY_ERROR_REPORT_SIZES => {
                put(0, &ERROR_REPORT_SIZES[0].to_le_bytes());
                put(4, &ERROR_REPORT_SIZES[1].to_le_bytes());
            }
            _ => {}
        }
        None
    }
}
