//! The DCA_MEM ioctl object and the status area, as openEuler 24.03 has them.
//!
//! Every attribute is mandatory. A method takes a handle as [`ATTR_HANDLE`], unless it says otherwise.
//!
//! The methods from [`identify`] on are our driver's alone, and belong to [`EXTENSION`]. They change
//! no structure and no flag word that others have. A provider uses them only once [`identify`] has
//! answered with [`identify::SIGNATURE`].

/// The object's id.
pub const OBJECT: u16 = 0x1000;
/// The id of the object with our own methods. Other drivers count up from [`OBJECT`].
pub const EXTENSION: u16 = 0x1007;
/// The chunk or QP that a method acts on.
pub const ATTR_HANDLE: u16 = 0x1000;
/// The size of a pool's pages, whatever the system's.
pub const PAGE_SIZE: usize = 4096;
/// The largest ring that our driver attaches. Its tables are kernel memory that no limit covers, and at
/// this size about as much as any QP costs.
pub const LARGEST_RING: u64 = 4 << 20;

/// Why an RC or XRC send QP cannot take its send ring from a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// It has a receive queue, and the driver would take that away with the ring.
    ReceiveQueue,
    /// Its rings together are over [`LARGEST_RING`].
    TooLarge,
    /// Its send ring is over the pool's limit.
    OverLimit,
}

impl Obstacle {
    /// Any obstacle for a QP whose send `ring` and `receives` queue have these sizes, in bytes.
    pub fn of(ring: u64, receives: u64, keeps_receives: bool, limit: u64) -> Option<Self> {
        if receives != 0 && !keeps_receives {
            Some(Self::ReceiveQueue)
        } else if ring + receives > LARGEST_RING {
            Some(Self::TooLarge)
        } else {
            (ring > limit).then_some(Self::OverLimit)
        }
    }
}

/// The milliseconds for which a QP must post nothing, by default, before the provider detaches its ring. It is
/// over a second, so that a QP that sends each second keeps its ring.
pub const DEFAULT_IDLE: u64 = 1200;
/// The slot number of a QP that has none in the status area.
pub const NO_SLOT: u32 = u32::MAX;
/// The id of no chunk.
pub const NO_CHUNK: u32 = u32::MAX;

/// Adds a chunk of memory to the pool, and gives it a new handle.
pub mod reg {
    /// The method's id.
    pub const METHOD: u16 = 0x1000;

    /// The ids of the method's inputs, which differ between openEuler's releases.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Dialect {
        /// The chunk's length, a `u32`.
        pub len: u16,
        /// Its address, a `u64`.
        pub addr: u16,
        /// The provider's name for it, a `u64`.
        pub key: u16,
    }

    /// openEuler 24.03, late 22.03, and our driver.
    pub const CURRENT: Dialect = Dialect {
        len: 0x1002,
        addr: 0x1003,
        key: 0x1004,
    };
    /// Early openEuler 22.03.
    pub const EARLY: Dialect = Dialect {
        len: 0x1001,
        addr: 0x1002,
        key: 0x1003,
    };
}

/// Removes a chunk from the pool, and destroys its handle.
pub mod dereg {
    /// The method's id.
    pub const METHOD: u16 = 0x1001;
}

/// Deactivates one wholly free chunk, which the provider then deregisters. Takes any chunk's handle.
pub mod shrink {
    /// The method's id.
    pub const METHOD: u16 = 0x1002;
    /// Input: the free bytes to keep, a `u64`.
    pub const RESERVED_SIZE: u16 = 0x1001;
    /// Output: the withdrawn chunk's key, a `u64`.
    pub const OUT_FREE_KEY: u16 = 0x1002;
    /// Output: the wholly free chunks found, at most 2, a `u32`.
    pub const OUT_FREE_MEMS: u16 = 0x1003;
}

/// Attaches a ring to a QP. Each offset is the producer's, in bytes from the start of its region.
pub mod attach {
    /// The method's id.
    pub const METHOD: u16 = 0x1003;
    /// Input, a `u32`.
    pub const SQ_OFFSET: u16 = 0x1001;
    /// Input, a `u32`.
    pub const SGE_OFFSET: u16 = 0x1002;
    /// Input, a `u32`.
    pub const RQ_OFFSET: u16 = 0x1003;
    /// Output: [`NEW_BUFFER`], a `u32`.
    pub const OUT_FLAGS: u16 = 0x1004;
    /// Output: the ring's pages, or 0 if the pool is short, a `u32`.
    pub const OUT_PAGES: u16 = 0x1005;
    /// The ring is on other pages than before.
    pub const NEW_BUFFER: u32 = 1 << 0;
}

/// Lets the driver take a QP's ring back once the device has finished with it.
pub mod detach {
    /// The method's id.
    pub const METHOD: u16 = 0x1004;
    /// Input: the SQ's producer index, masked to the ring, a `u32`.
    pub const SQ_INDEX: u16 = 0x1001;
}

/// Finds the run of pool pages that holds a page of a QP's ring.
pub mod query {
    /// The method's id.
    pub const METHOD: u16 = 0x1005;
    /// Input: the page's index in the ring, a `u32`.
    pub const PAGE_INDEX: u16 = 0x1001;
    /// Output: the chunk's key, a `u64`.
    pub const OUT_KEY: u16 = 0x1002;
    /// Output: the page's byte offset in the chunk, a `u32`.
    pub const OUT_OFFSET: u16 = 0x1003;
    /// Output: the pages in the run from there on, a `u32`.
    pub const OUT_PAGE_COUNT: u16 = 0x1004;
}

/// Asks whether the driver has our methods. Takes no handle.
pub mod identify {
    /// The method's id.
    pub const METHOD: u16 = 0x1000;
    /// Output: [`SIGNATURE`], a `u64`. Another driver's method of this id would refuse the attribute.
    pub const OUT_SIGNATURE: u16 = 0x100f;
    /// Output: [`KEEPS_RECEIVES`], a `u32`.
    pub const OUT_FEATURES: u16 = 0x100e;
    /// What no other driver would answer.
    pub const SIGNATURE: u64 = u64::from_le_bytes(*b"hns-rs.2");
    /// The device's tables allow [`super::keep_receives`].
    pub const KEEPS_RECEIVES: u32 = 1 << 0;
}

/// Takes a QP's ring back now, or fails with `EAGAIN` if the device has not finished with it.
pub mod release {
    /// The method's id.
    pub const METHOD: u16 = 0x1001;
    /// Input: the SQ's producer index, masked to the ring, a `u32`.
    pub const SQ_INDEX: u16 = 0x1001;
    /// Output: 0 if the device is known to have finished the QP's requests, a `u32`. It is 1 if the
    /// QP has stopped, so that they may yet be flushed, or if it had no ring.
    pub const OUT_STOPPED: u16 = 0x1002;
}

/// Gives a new QP pages of its own for its RQ. Its ring is then only the SQ and the extended SGEs,
/// which it can give back.
pub mod keep_receives {
    /// The method's id.
    pub const METHOD: u16 = 0x1002;
    /// Input: the address of the pages, a `u64`.
    pub const ADDR: u16 = 0x1001;
}

/// Adds a chunk as [`reg`] does, but without a handle, which the rdma cgroup would count. The chunk
/// stays until [`remove_chunks`] names it or the context is closed. Takes no handle.
pub mod add_chunk {
    /// The method's id.
    pub const METHOD: u16 = 0x1003;
    /// Input: the chunk's length, a `u32`.
    pub const LEN: u16 = 0x1001;
    /// Input: its address, a `u64`.
    pub const ADDR: u16 = 0x1002;
    /// Input: the provider's name for it, a `u64`.
    pub const KEY: u16 = 0x1003;
    /// Output: the driver's id for it, a `u32`.
    pub const OUT_ID: u16 = 0x1004;
}

/// Removes chunks that [`add_chunk`] has added: all of them, or none. Fails with `EBUSY` if a QP has
/// a page of one. Takes no handle.
pub mod remove_chunks {
    /// The method's id.
    pub const METHOD: u16 = 0x1004;
    /// Input: an [`Ids`].
    pub const IDS: u16 = 0x1001;
    /// The most chunks that one call removes.
    pub const MOST: usize = 64;
    /// The chunks' ids, and [`super::NO_CHUNK`] in the places that are left.
    pub type Ids = [u32; MOST];
}

/// Attaches a ring as [`attach`] does, with the same attributes and one more.
pub mod attach_from {
    /// The method's id.
    pub const METHOD: u16 = 0x1005;
    /// Input: the id of a chunk whose free pages are to be used before any others, or
    /// [`super::NO_CHUNK`], a `u32`.
    pub const CHUNK: u16 = 0x1006;
}

/// A QP's two bits in the status area, seen as an array of 64-bit words.
///
/// The area's first half holds the "attached" bits, which the driver writes. The second holds the
/// lock bits, which either side takes with a test-and-set before it touches the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StatusSlot {
    /// The index of the word with the "attached" bit.
    pub attached_word: usize,
    /// The index of the word with the lock bit.
    pub lock_word: usize,
    /// The bit within both words.
    pub mask: u64,
}

impl StatusSlot {
    /// Locates slot `dcan` in an area of `area_bytes`, if it is within it.
    pub const fn locate(dcan: u32, area_bytes: usize) -> Option<Self> {
        let half = area_bytes / size_of::<u64>() / 2;
        let word = (dcan / u64::BITS) as usize;
        if word >= half {
            return None;
        }
        Some(Self {
            attached_word: word,
            lock_word: half + word,
            mask: 1 << (dcan % u64::BITS),
        })
    }
}
