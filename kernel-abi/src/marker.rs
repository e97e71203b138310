//! The mapping by which `hnsctl status` sees that a process uses our provider, and finds its DCA pools.
//!
//! It is of an empty file in memory, whose descriptor is closed, so it shows only in the process's list
//! of mappings. The file's name is [`NAME_PREFIX`] and the device's name. If the context has a DCA pool,
//! [`ADDRESS_PREFIX`] follows, and in hexadecimal the address of [`WORDS`] `u64`s with the pool's figures.
//! The contexts without a pool share the marker of the first, which lasts as long as the process.

/// What the file's name starts with.
pub const NAME_PREFIX: &str = "hns-rs-1:";
/// What comes between the device's name and the address.
pub const ADDRESS_PREFIX: &str = " pool=";
/// The index of [`POOL_SIGNATURE`]. A forked child, which does not have the pool, has 0 there.
pub const SIGNATURE: usize = 0;
/// The index of the pool's size in bytes.
pub const SIZE: usize = 1;
/// The index of its largest size so far.
pub const PEAK: usize = 2;
/// The index of how much larger its QPs' rings are, all together, than the pool.
pub const SAVED: usize = 3;
/// The number of words.
pub const WORDS: usize = 4;
/// What shows that the words are a pool's figures.
pub const POOL_SIGNATURE: u64 = u64::from_le_bytes(*b"hns-dca1");
