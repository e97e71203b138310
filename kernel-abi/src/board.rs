//! The file in memory by which a context of our provider shows itself to `hnsctl status`.
//!
//! Its process has it mapped. If the context has a DCA pool, the process also has it open, and it
//! holds the pool's figures as `u64`s.

/// The file's name is this, and then the device's.
pub const NAME_PREFIX: &str = "hns-rs-1:";
/// The index of the pool's size in bytes.
pub const SIZE: usize = 0;
/// The index of its largest size so far.
pub const PEAK: usize = 1;
/// The index of how much larger its QPs' rings are, all together, than the pool.
pub const SAVED: usize = 2;
/// The number of figures.
pub const WORDS: usize = 3;
