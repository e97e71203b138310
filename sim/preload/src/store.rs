//! Decoders for the instructions with which providers write to device memory.
//!
//! They know stores of 64 bits and more, which is all that the device accepts. The fault gives the
//! address, so only the value and the instruction's other effects are worked out.

#[cfg(any(target_arch = "aarch64", test))]
pub mod aarch64;
#[cfg(any(target_arch = "x86_64", test))]
pub mod x86_64;

use hns_sim_protocol::STORE_WORDS;

/// The words that one instruction writes, in rising order of address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Store {
    words: [u64; STORE_WORDS],
    count: usize,
}

impl Store {
    fn of(stored: impl IntoIterator<Item = u64>) -> Self {
        let mut store = Self {
            words: [0; STORE_WORDS],
            count: 0,
        };
        for (slot, word) in store.words.iter_mut().zip(stored) {
            *slot = word;
            store.count += 1;
        }
        store
    }

    pub fn words(&self) -> &[u64] {
        &self.words[..self.count]
    }
}

/// A vector register's low and high words.
fn halves(vector: u128) -> [u64; 2] {
    [vector as u64, (vector >> 64) as u64]
}
