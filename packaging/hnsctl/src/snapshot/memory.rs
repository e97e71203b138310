//! Reads another process's memory without stopping it. The kernel allows that to its own user and to root.

use std::io::IoSliceMut;

use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

use super::Unreadable;

/// The most ranges that one system call takes.
const BATCH: usize = 1024;
/// The most entries of one ring that are read at a time.
const MOST_ENTRIES: u64 = 256;

pub struct Memory(pub Pid);

pub fn range(address: u64, len: usize) -> RemoteIoVec {
    let base = address as usize;
    RemoteIoVec { base, len }
}

/// Some entries of a ring, which are numbered from its first lap on.
pub struct Entries {
    pub ring: u64,
    pub entry_bytes: u64,
    pub depth: u64,
    pub numbers: std::ops::Range<u64>,
}

impl Memory {
    /// Gives `visit` each range's index and bytes, in order. It leaves out those that are not mapped.
    pub fn read(
        &self,
        ranges: &[RemoteIoVec],
        mut visit: impl FnMut(usize, &[u8]),
    ) -> Result<(), Unreadable> {
        let (mut done, mut buffer) = (0, Vec::new());
        while done < ranges.len() {
            let batch = &ranges[done..ranges.len().min(done + BATCH)];
            buffer.resize(batch.iter().map(|range| range.len).sum(), 0);
            let mut bytes =
                match process_vm_readv(self.0, &mut [IoSliceMut::new(&mut buffer)], batch) {
                    Ok(length) => &buffer[..length],
                    Err(Errno::EFAULT) => &[],
                    Err(Errno::ESRCH) => return Err(Unreadable::Gone),
                    Err(errno) => return Err(std::io::Error::from(errno).into()),
                };
            // The kernel stops at the first range that it cannot read.
            for range in batch {
                done += 1;
                let Some((own, rest)) = bytes.split_at_checked(range.len) else {
                    break;
                };
                visit(done - 1, own);
                bytes = rest;
            }
        }
        Ok(())
    }

    /// The number in each range of up to 8 bytes, or 0 if that is not mapped.
    pub fn numbers(&self, ranges: &[RemoteIoVec]) -> Result<Vec<u64>, Unreadable> {
        let mut numbers = vec![[0; 8]; ranges.len()];
        self.read(ranges, |index, bytes| {
            numbers[index][..bytes.len()].copy_from_slice(bytes)
        })?;
        Ok(numbers.into_iter().map(u64::from_le_bytes).collect())
    }

    /// Gives `goes_on` the entries of each ring, with the ring's index and the entry's number, until it returns
    /// false. Most scans end at once, so each starts with one entry and then reads more at a time.
    pub fn scan(
        &self,
        rings: impl Iterator<Item = (usize, Entries)>,
        mut goes_on: impl FnMut(usize, u64, &[u8]) -> bool,
    ) -> Result<(), Unreadable> {
        let (mut open, mut most) = (Vec::from_iter(rings), 1);
        while !open.is_empty() {
            open.retain(|(_, entries)| !entries.numbers.is_empty());
            let next_part = |(_, it): &(usize, Entries)| {
                let slot = it.numbers.start % it.depth;
                let count = (it.numbers.end - it.numbers.start)
                    .min(it.depth - slot)
                    .min(most);
                range(
                    it.ring.wrapping_add(slot * it.entry_bytes),
                    (count * it.entry_bytes) as usize,
                )
            };
            let parts = Vec::from_iter(open.iter().map(next_part));
            let mut is_open = vec![false; open.len()];
            self.read(&parts, |place, bytes| {
                let (index, it) = &mut open[place];
                let mut entries = bytes.chunks(it.entry_bytes as usize).zip(&mut it.numbers);
                is_open[place] = entries.all(|(entry, number)| goes_on(*index, number, entry));
            })?;
            let mut is_open = is_open.into_iter();
            open.retain(|_| is_open.next() == Some(true));
            most = MOST_ENTRIES.min(16 * most);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address<T>(value: &T) -> u64 {
        std::ptr::from_ref(value).expose_provenance() as u64
    }

    #[test]
    fn a_range_that_is_not_mapped_costs_only_itself() {
        let values = Vec::from_iter(1..3000u64);
        let is_mapped = |value: &u64| value % 7 > 1;
        let place = |value| range(if is_mapped(value) { address(value) } else { 8 }, 8);
        let read = Memory(Pid::this()).numbers(&Vec::from_iter(values.iter().map(place)));
        let expected = values
            .iter()
            .map(|value| if is_mapped(value) { *value } else { 0 });
        assert_eq!(read.unwrap(), Vec::from_iter(expected));
    }

    #[test]
    fn a_scan_goes_round_the_ring_until_it_is_told_to_stop() {
        let ring: [u8; 64] = std::array::from_fn(|slot| slot as u8);
        let entries = |numbers| Entries {
            ring: address(&ring),
            entry_bytes: 1,
            depth: 64,
            numbers,
        };
        let mut seen = [Vec::new(), Vec::new(), Vec::new()];
        let rings = [50..114, 60..124, 5..5]
            .map(entries)
            .into_iter()
            .enumerate();
        let note = |index: usize, number: u64, entry: &[u8]| {
            assert_eq!(u64::from(entry[0]), number % 64);
            seen[index].push(number);
            index == 0 || number < 70
        };
        Memory(Pid::this()).scan(rings, note).unwrap();
        assert_eq!(seen, [50..114, 60..71, 0..0].map(Vec::from_iter));
    }
}
