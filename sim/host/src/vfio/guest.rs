//! The virtual machine as the device sees it: windows onto its memory, and its interrupt lines.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use hns_device::BusError;
use hns_device::pci::{MsixVector, RootComplex};
use vm_memory::{FileOffset, MmapRegion, VolatileMemory, VolatileSlice};

/// Bus addresses that lead to part of a memory file.
struct Window {
    memory: Arc<MmapRegion>,
    offset: usize,
    len: usize,
    writable: bool,
}

pub(super) struct Guest {
    /// Each file is mapped once, by device and inode: an IOMMU opens a window for every buffer,
    /// more of them than a process may have mappings.
    files: HashMap<(u64, u64), Arc<MmapRegion>>,
    /// By first bus address.
    windows: BTreeMap<u64, Window>,
    /// An eventfd for each vector that is in use.
    interrupts: Vec<Option<File>>,
}

impl Guest {
    pub(super) fn new(vectors: u16) -> Self {
        Self {
            files: HashMap::new(),
            windows: BTreeMap::new(),
            interrupts: (0..vectors).map(|_| None).collect(),
        }
    }

    pub(super) fn map(
        &mut self,
        address: u64,
        size: u64,
        file: File,
        offset: u64,
        writable: bool,
    ) -> io::Result<()> {
        let metadata = file.metadata()?;
        let identity = (metadata.dev(), metadata.ino());
        let memory = match self.files.get(&identity) {
            Some(memory) => Arc::clone(memory),
            None => MmapRegion::from_file(FileOffset::new(file, 0), metadata.len() as usize)
                .map_err(io::Error::other)?
                .into(),
        };
        let (offset, len) = (offset as usize, size as usize);
        memory.get_slice(offset, len).map_err(io::Error::other)?;
        self.files.insert(identity, Arc::clone(&memory));
        let window = Window {
            memory,
            offset,
            len,
            writable,
        };
        self.windows.insert(address, window);
        Ok(())
    }

    /// Closes the windows that start in `addresses`. The protocol lets none be cut in two.
    pub(super) fn unmap(&mut self, addresses: Range<u64>) {
        while let Some((&start, _)) = self.windows.range(addresses.clone()).next() {
            self.windows.remove(&start);
        }
    }

    /// Gives `count` vectors from `first` an event each, or none. A count of 0 clears them all.
    pub(super) fn route_interrupts(
        &mut self,
        first: usize,
        count: usize,
        events: Vec<File>,
    ) -> io::Result<()> {
        let vectors = match count {
            0 => 0..self.interrupts.len(),
            _ => first..first + count,
        };
        let slots = self.interrupts.get_mut(vectors);
        let mut events = events.into_iter();
        slots
            .ok_or(ErrorKind::InvalidInput)?
            .fill_with(|| events.next());
        Ok(())
    }

    /// Hands `copy` each window's part of `len` bytes at `address`, and where that lies in them.
    fn for_each_piece(
        &self,
        address: u64,
        len: usize,
        writing: bool,
        mut copy: impl FnMut(VolatileSlice, Range<usize>),
    ) -> Result<(), BusError> {
        let mut done = 0;
        while done < len {
            let at = address.wrapping_add(done as u64);
            let unmapped = BusError::Unmapped(at);
            let (start, window) = self.windows.range(..=at).next_back().ok_or(unmapped)?;
            let skip = (at - start) as usize;
            if skip >= window.len || writing && !window.writable {
                return Err(unmapped);
            }
            let piece = (window.len - skip).min(len - done);
            let memory = window.memory.get_slice(window.offset + skip, piece);
            copy(memory.map_err(|_| unmapped)?, done..done + piece);
            done += piece;
        }
        Ok(())
    }
}

impl RootComplex for Guest {
    fn read(&mut self, address: u64, buffer: &mut [u8]) -> Result<(), BusError> {
        // What an index or an owner bit announces must not be read before it.
        fence(Ordering::Acquire);
        self.for_each_piece(address, buffer.len(), false, |memory, piece| {
            memory.copy_to(&mut buffer[piece]);
        })
    }

    fn write(&mut self, address: u64, data: &[u8]) -> Result<(), BusError> {
        // The guest's processors run meanwhile, and must see an owner bit after what it announces.
        fence(Ordering::Release);
        self.for_each_piece(address, data.len(), true, |memory, piece| {
            memory.copy_from(&data[piece]);
        })
    }

    fn interrupt(&mut self, vector: MsixVector) {
        if let Some(Some(event)) = self.interrupts.get_mut(usize::from(vector.0)) {
            // It fails only when the counter is full, and then the interrupt is pending already.
            let _ = event.write_all(&1u64.to_ne_bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    const PAGE: u64 = 4096;

    /// Bus pages 1 and 2 lead to the file's two pages in reverse; page 3 to its first, read-only.
    fn guest_and_memory() -> (Guest, File) {
        let file = tempfile::tempfile().unwrap();
        file.set_len(2 * PAGE).unwrap();
        let mut guest = Guest::new(0);
        for (page, offset, writable) in [(1, PAGE, true), (2, 0, true), (3, 0, false)] {
            let file = file.try_clone().unwrap();
            guest
                .map(page * PAGE, PAGE, file, offset, writable)
                .unwrap();
        }
        (guest, file)
    }

    #[test]
    fn a_write_follows_each_window_that_it_crosses() {
        let (mut guest, file) = guest_and_memory();
        guest.write(2 * PAGE - 1, &[7, 8]).unwrap();
        let mut memory = [0; 2 * PAGE as usize];
        file.read_exact_at(&mut memory, 0).unwrap();
        assert_eq!((memory.last(), memory.first()), (Some(&7), Some(&8)));
    }

    #[test]
    fn closed_and_read_only_windows_refuse() {
        let (mut guest, _) = guest_and_memory();
        let refusal = |page| Err(BusError::Unmapped(page * PAGE));
        assert_eq!(guest.read(3 * PAGE, &mut [0]), Ok(()));
        assert_eq!(guest.write(3 * PAGE, &[0]), refusal(3));
        guest.unmap(2 * PAGE..3 * PAGE);
        assert_eq!(guest.read(2 * PAGE - 1, &mut [0; 2]), refusal(2));
        assert_eq!(guest.read(0, &mut [0]), refusal(0));
    }

    #[test]
    fn a_window_past_the_end_of_its_file_is_refused() {
        let (mut guest, file) = guest_and_memory();
        assert!(guest.map(0, PAGE, file, 2 * PAGE, true).is_err());
    }
}
