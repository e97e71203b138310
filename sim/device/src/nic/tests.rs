//! What the NIC refuses. The guest's tests show what it accepts, with the vendor's drivers.

use crate::pci::{Function, MsixVector, Region, RootComplex};
use crate::{BusError, Chip, ComplaintKind, Config, Device};

/// One page of zeros at bus address 0.
struct Memory([u8; 4096]);

impl Memory {
    fn at(&mut self, address: u64, len: usize) -> Result<&mut [u8], BusError> {
        let rest = self.0.get_mut(address as usize..);
        rest.and_then(|rest| rest.get_mut(..len))
            .ok_or(BusError::Unmapped(address))
    }
}

impl RootComplex for Memory {
    fn read(&mut self, address: u64, buffer: &mut [u8]) -> Result<(), BusError> {
        buffer.copy_from_slice(self.at(address, buffer.len())?);
        Ok(())
    }

    fn write(&mut self, address: u64, data: &[u8]) -> Result<(), BusError> {
        self.at(address, data.len())?.copy_from_slice(data);
        Ok(())
    }

    fn interrupt(&mut self, _: MsixVector) {}
}

const BUS_MASTER: (Region, u64, u32) = (Region::Config, 4, 1 << 2);
const EIGHT_COMMANDS: (Region, u64, u32) = (Region::Registers, 0x2_7008, 1);
const SEND_COMMAND: (Region, u64, u32) = (Region::Registers, 0x2_7010, 1);

fn complaints_about(writes: &[(Region, u64, u32)]) -> Vec<ComplaintKind> {
    let mut function = Function::new(Device::new(Config::new(Chip::Hip08)));
    let mut memory = Memory([0; 4096]);
    for &(region, offset, value) in writes {
        function.write(&mut memory, region, offset, &value.to_le_bytes());
    }
    let complaints = function.take_complaints();
    complaints.iter().map(|complaint| complaint.kind).collect()
}

#[test]
fn dma_needs_bus_mastering() {
    let allowed = complaints_about(&[BUS_MASTER, EIGHT_COMMANDS, SEND_COMMAND]);
    assert_eq!(allowed, []);
    let refused = complaints_about(&[EIGHT_COMMANDS, SEND_COMMAND]);
    assert_eq!(refused, [ComplaintKind::Dma]);
}

#[test]
fn each_misuse_draws_its_complaint() {
    for (region, offset, value, kind) in [
        (Region::Registers, 0x2_7010, 8, ComplaintKind::Command),
        (Region::Registers, 0x8_0058, u32::MAX, ComplaintKind::Wqe),
        (Region::Registers, 0x8_001c, 1, ComplaintKind::Doorbell),
        (Region::Registers, 0x2_0a00, 1, ComplaintKind::Register),
        (Region::Registers, 0x2_0002, 0, ComplaintKind::Register),
        (Region::Config, 254, 0, ComplaintKind::Register),
        (Region::DirectWqe, 0, 0, ComplaintKind::Register),
    ] {
        let writes = [BUS_MASTER, EIGHT_COMMANDS, (region, offset, value)];
        assert_eq!(complaints_about(&writes), [kind], "{region:?} {offset:#x}");
    }
}

#[test]
fn the_neighbour_ignores_a_request_that_is_cut_short() {
    let header = [&[0xff; 12][..], &[8, 6, 0, 1, 8, 0, 6, 4, 0, 1]].concat();
    let request = [&header[..], &[0; 16], &[192, 0, 2, 2]].concat();
    assert!(super::neighbour::answer(&request).is_some());
    for len in 0..request.len() {
        assert_eq!(super::neighbour::answer(&request[..len]), None);
    }
}
