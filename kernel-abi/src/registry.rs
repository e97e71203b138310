//! The *registry*: the table in a process's memory where the provider lists its objects, for `hnsctl` to read.
//!
//! The reader finds it through the *marker*, a mapping of an empty file in memory. That file's name is
//! [`MARKER`] and, in hexadecimal, the address of the [`Root`]. The root leads to slabs of listings.
//!
//! A post or a poll that succeeds writes nothing here. A listing has the addresses of its queue's own counters
//! instead. The reader takes no lock, so it reads each listing again afterwards, and trusts what it found at
//! those addresses only if the [serial number](Header::serial) is still the same.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

/// What the marker's name starts with, in every version of the provider.
pub const ANY_MARKER: &str = "hns-rs-";
/// What it starts with for this layout. Any change to the layout needs a new number.
pub const MARKER: &str = "hns-rs-2 registry=";
/// The size of every listing.
pub const LISTING_BYTES: usize = 128;
/// How many listings the first slab has. Each later one has twice as many as the one before.
pub const FIRST_SLAB: u32 = 32;

macro_rules! cells {
    ($($name:ident($atomic:ty, $type:ty)),*) => {$(
        /// A number that any thread may change, and that orders nothing.
        #[cfg_attr(feature = "zerocopy", derive(zerocopy::FromBytes))]
        #[derive(Default)]
        #[repr(transparent)]
        pub struct $name(pub $atomic);

        #[allow(missing_docs)]
        impl $name {
            pub fn get(&self) -> $type {
                self.0.load(Relaxed)
            }

            pub fn set(&self, value: $type) {
                self.0.store(value, Relaxed);
            }

            /// Wraps, so adding a negated number subtracts.
            pub fn add(&self, value: $type) {
                self.0.fetch_add(value, Relaxed);
            }
        }
    )*};
}
cells!(U8(AtomicU8, u8), U32(AtomicU32, u32), U64(AtomicU64, u64));

/// Defines structures of cells, which start as zeros. Those with a kind are listings.
macro_rules! structures {
    ($(
        $(#[$doc:meta])*
        pub struct $name:ident $(= $kind:literal)? { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* }
    )*) => {$(
        $(#[$doc])*
        #[cfg_attr(feature = "zerocopy", derive(zerocopy::FromBytes))]
        #[repr(C)]
        #[allow(missing_docs)]
        pub struct $name { $($(#[$field_doc])* pub $field: $type,)* }

        $(
            impl crate::sealed::Sealed for $name {}

            impl Listed for $name {
                const KIND: u32 = $kind;

                fn header(&self) -> &Header {
                    &self.header
                }
            }

            const _: () = assert!(size_of::<$name>() <= LISTING_BYTES);
        )?
    )*};
}

/// A listing: a [`Header`] and then other cells, within [`LISTING_BYTES`].
pub trait Listed: crate::sealed::Sealed + Sync {
    /// Its [`Header::kind`].
    const KIND: u32;

    #[allow(missing_docs)]
    fn header(&self) -> &Header;
}

structures! {
    /// One for the process. It is zeros in a forked child, which lists only the objects that it has created.
    pub struct Root {
        /// Each slab's address, or 0.
        slabs: [U64; 24],
        /// How many listings have ever been taken from the slabs, in order.
        taken: U32,
        /// The provider's list of freed listings.
        freed: U64,
        totals: Totals,
    }

    /// What has happened in the process's life.
    pub struct Totals {
        /// Polled completions with an error other than a flush.
        errors: U64,
        flushes: U64,
        refused_posts: U64,
        dca_attaches: U64,
        /// Posts that had to wait for a ring, and those that got none.
        dca_waits: U64,
        dca_failures: U64,
    }

    /// The start of each listing.
    pub struct Header {
        /// Unique to the object, and 0 while the listing is unpublished. Listings name each other by it.
        serial: U32,
        kind: U32,
    }

    /// An open device.
    pub struct Context = 1 {
        header: Header,
        /// The device's name, then zeros.
        device: [U8; 64],
        /// The address of 64 bits that change once the device is reset or removed. They may be in the kernel's page.
        reset_word: U64,
        /// The descriptor of the device's file.
        file: U32,
        regions: U32,
        region_bytes: U64,
        /// Whether the reset word is `ResetState::READY`, and not 0, while the device is in service.
        starts_ready: U8,
        /// Whether it has a DCA pool, and whether the driver lets a QP with a receive queue use that.
        has_pool: U8,
        keeps_receives: U8,
        /// The largest ring that the pool could hold.
        pool_limit: U32,
        /// The pool's size now, its largest so far, and the size of its QPs' rings all together.
        pool_size: U64,
        pool_peak: U64,
        pool_demand: U64,
    }

    /// A send queue, a receive queue, or that of an SRQ.
    pub struct Queue {
        /// The address of 16 bits that count the requests posted.
        head: U64,
        /// The address of 64 bits that count the requests that polled completions cover. For an SRQ, the count starts at its depth.
        tail: U64,
        depth: U32,
        ring_bytes: U32,
    }

    /// A QP.
    pub struct Qp = 2 {
        header: Header,
        context: U32,
        number: U32,
        /// An `ibv_qp_type` and an `ibv_qp_state`.
        qp_type: U8,
        state: U8,
        /// One of [`dca`].
        dca: U8,
        signals_all: U8,
        peer: U32,
        peer_gid: [U64; 2],
        send_cq: U32,
        recv_cq: U32,
        srq: U32,
        refused_posts: U32,
        sends: Queue,
        receives: Queue,
        /// Where the send WQEs are, or 0 if the QP has no ring or its pages are not contiguous.
        send_ring: U64,
        /// The last polled error. A flush does not replace an earlier error, which is its cause.
        error_wr_id: U64,
        /// The device's status, or 0 if there has been no error since the last reset.
        error_status: U8,
        error_detail: U8,
        error_is_receive: U8,
        /// How many posts are waiting for a DCA ring.
        waiting_posts: U8,
        /// For sends and for receives: set from a reset until the next post, while the tail is still the old one.
        is_tail_stale: [U8; 2],
    }

    /// A CQ.
    pub struct Cq = 3 {
        header: Header,
        context: U32,
        number: U32,
        ring: U64,
        /// The address of 32 bits that count the completions polled.
        consumed: U64,
        depth: U32,
        entry_bytes: U32,
        /// Set from `ibv_req_notify_cq` until the program has read the event.
        is_armed: U8,
    }

    /// An SRQ.
    pub struct Srq = 4 {
        header: Header,
        context: U32,
        number: U32,
        receives: Queue,
        refused_posts: U32,
    }
}

/// The values of [`Qp::dca`].
#[allow(missing_docs)]
pub mod dca {
    pub const ORDINARY: u8 = 0;
    pub const DETACHED: u8 = 1;
    pub const ATTACHED: u8 = 2;
}

/// The slab that has listing number `index`, and the listing's place in it.
pub fn locate(index: u32) -> (usize, usize) {
    let slab = (index / FIRST_SLAB + 1).ilog2();
    let first = FIRST_SLAB * ((1 << slab) - 1);
    (slab as usize, (index - first) as usize)
}
