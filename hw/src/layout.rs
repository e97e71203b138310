//! Structures described by bit ranges over little-endian 64-bit words.

use core::fmt;
use core::marker::PhantomData;

/// A range of at most 64 bits, counted from the start of a structure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bits {
    /// The highest bit, inclusive.
    pub high: u32,
    /// The lowest bit.
    pub low: u32,
    /// How many low bits of an aligned address the field leaves out; 0 for a plain number.
    pub shift: u32,
}

impl Bits {
    /// The bits that a value of this field may have set.
    #[inline(always)]
    pub const fn value_mask(self) -> u64 {
        self.stored_mask() << self.shift
    }

    /// Reads the field, restoring an address to a byte address.
    #[inline(always)]
    pub const fn read(self, words: &[u64]) -> u64 {
        let (word, offset) = (self.word(), self.low % 64);
        let mut stored = words[word] >> offset;
        if self.straddles() {
            stored |= words[word + 1] << (64 - offset);
        }
        (stored & self.stored_mask()) << self.shift
    }

    /// Replaces the field with the bits of `value` that lie within [`Self::value_mask`].
    #[inline(always)]
    pub const fn write(self, words: &mut [u64], value: u64) {
        let (word, offset) = (self.word(), self.low % 64);
        let mask = self.stored_mask();
        let stored = (value >> self.shift) & mask;
        words[word] = words[word] & !(mask << offset) | stored << offset;
        if self.straddles() {
            words[word + 1] = words[word + 1] & !(mask >> (64 - offset)) | stored >> (64 - offset);
        }
    }

    #[inline(always)]
    const fn stored_mask(self) -> u64 {
        u64::MAX >> (63 - (self.high - self.low))
    }

    #[inline(always)]
    const fn word(self) -> usize {
        (self.low / 64) as usize
    }

    #[inline(always)]
    const fn straddles(self) -> bool {
        self.high / 64 != self.low / 64
    }
}

/// A field of the structure `L`, and of no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field<L> {
    bits: Bits,
    layout: PhantomData<L>,
}

impl<L: Layout> Field<L> {
    /// Only evaluated in constants, so a range outside the structure fails the build.
    pub(crate) const fn new(high: u32, low: u32, shift: u32) -> Self {
        assert!(low <= high && high - low + shift < 64 && (high as usize) < L::BYTES * 8);
        Self {
            bits: Bits { high, low, shift },
            layout: PhantomData,
        }
    }

    /// Where the field lies.
    #[inline(always)]
    pub const fn bits(self) -> Bits {
        self.bits
    }

    /// The index of the 64-bit word in which the field starts.
    #[inline(always)]
    pub const fn word(self) -> usize {
        self.bits.word()
    }

    /// The largest value that the field holds.
    #[inline(always)]
    pub const fn max(self) -> u64 {
        self.bits.value_mask()
    }

    /// Whether the field holds `value` exactly: small enough and, for an address, aligned.
    #[inline(always)]
    pub const fn holds(self, value: u64) -> bool {
        value & !self.max() == 0
    }

    /// `value`, modulo the field's range, placed within its word for composing in a register.
    #[inline(always)]
    pub const fn put(self, value: u64) -> u64 {
        debug_assert!(!self.bits.straddles());
        ((value & self.max()) >> self.bits.shift) << (self.bits.low % 64)
    }

    /// The field's value, taken from its word.
    #[inline(always)]
    pub const fn take(self, word: u64) -> u64 {
        debug_assert!(!self.bits.straddles());
        ((word >> (self.bits.low % 64)) << self.bits.shift) & self.max()
    }
}

/// What every structure offers to code that handles any of them.
pub trait Layout: Copy + Default {
    /// The structure's size.
    const BYTES: usize;
    /// Every field, by name.
    const FIELDS: &'static [(&'static str, Bits)];

    /// The structure's words, in host order.
    fn words(&self) -> &[u64];
    /// The structure's words, in host order.
    fn words_mut(&mut self) -> &mut [u64];

    /// Decodes the device's bytes. A chip's shorter form of the structure leaves the rest zero.
    fn from_bytes(bytes: &[u8]) -> Self {
        let mut decoded = Self::default();
        for (word, chunk) in decoded.words_mut().iter_mut().zip(bytes.chunks(8)) {
            let mut padded = [0; 8];
            padded[..chunk.len()].copy_from_slice(chunk);
            *word = u64::from_le_bytes(padded);
        }
        decoded
    }

    /// Encodes as much of the structure as `bytes` has room for.
    fn write_bytes(&self, bytes: &mut [u8]) {
        for (word, chunk) in self.words().iter().zip(bytes.chunks_mut(8)) {
            chunk.copy_from_slice(&word.to_le_bytes()[..chunk.len()]);
        }
    }

    /// Every field's name and value.
    fn fields(&self) -> impl Iterator<Item = (&'static str, u64)> {
        Self::FIELDS
            .iter()
            .map(|&(name, bits)| (name, bits.read(self.words())))
    }
}

/// Prints the fields that are not zero.
pub(crate) fn debug(name: &str, layout: &impl Layout, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let mut output = f.debug_struct(name);
    for (field, value) in layout.fields().filter(|&(_, value)| value != 0) {
        output.field(field, &format_args!("{value:#x}"));
    }
    output.finish()
}

/// Defines structures from their size in bytes and their fields: `NAME = high:low`, followed by
/// `>> n` for an address stored without its `n` low bits.
macro_rules! layout {
    ($(
        $(#[$doc:meta])*
        pub struct $name:ident[$bytes:literal] {
            $($(#[$field_doc:meta])* $field:ident = $high:literal : $low:literal $(>> $shift:literal)?,)*
        }
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq)]
        #[repr(transparent)]
        pub struct $name(pub [u64; $bytes / 8]);

        impl $name {
            $(
                $(#[$field_doc])*
                #[doc = concat!("Bits ", $high, ":", $low, ".")]
                pub const $field: $crate::Field<Self> = $crate::Field::new($high, $low, 0 $(+ $shift)?);
            )*

            /// Every bit clear.
            pub const ZERO: Self = Self([0; $bytes / 8]);

            /// Reads a field.
            #[inline(always)]
            pub const fn get(&self, field: $crate::Field<Self>) -> u64 {
                field.bits().read(&self.0)
            }

            /// Whether a field is not zero.
            #[inline(always)]
            pub const fn is_set(&self, field: $crate::Field<Self>) -> bool {
                self.get(field) != 0
            }

            /// Writes a value that the caller has checked the field to hold.
            #[inline(always)]
            pub fn set(&mut self, field: $crate::Field<Self>, value: impl Into<u64>) {
                let value = value.into();
                debug_assert!(field.holds(value), "{value:#x} does not fit {:?}", field.bits());
                field.bits().write(&mut self.0, value);
            }

            /// Writes a counter that wraps with the field.
            #[inline(always)]
            pub fn set_wrapping(&mut self, field: $crate::Field<Self>, value: impl Into<u64>) {
                field.bits().write(&mut self.0, value.into());
            }

            /// [`Self::set`], by value.
            #[inline(always)]
            #[must_use]
            pub const fn with(mut self, field: $crate::Field<Self>, value: u64) -> Self {
                debug_assert!(field.holds(value));
                field.bits().write(&mut self.0, value);
                self
            }
        }

        impl $crate::Layout for $name {
            const BYTES: usize = $bytes;
            const FIELDS: &'static [(&'static str, $crate::Bits)] =
                &[$((stringify!($field), Self::$field.bits())),*];

            fn words(&self) -> &[u64] {
                &self.0
            }

            fn words_mut(&mut self) -> &mut [u64] {
                &mut self.0
            }
        }

        impl Default for $name {
            fn default() -> Self {
                Self::ZERO
            }
        }

        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                $crate::layout::debug(stringify!($name), self, f)
            }
        }
    )*};
}

#[cfg(test)]
mod tests {
    use super::Layout;
    use crate::context::{Mpt, Qpc};
    use crate::event::Ceqe;

    #[test]
    fn an_address_that_straddles_words_keeps_its_neighbours() {
        let mut qpc = Qpc([u64::MAX; 64]);
        qpc.set(Qpc::WQE_SGE_BA, 0x1234_5678_9abc_de00_u64);
        assert_eq!(qpc.0[..2], [0x1357_9bc0_ffff_ffff, 0xffff_ffff_e246_8acf]);
        assert_eq!(qpc.get(Qpc::WQE_SGE_BA), 0x1234_5678_9abc_de00);
    }

    #[test]
    fn a_field_holds_only_aligned_addresses_and_numbers_in_range() {
        assert!(Mpt::PA0.holds(0x1040) && !Mpt::PA0.holds(0x1020));
        assert!(Mpt::PD.holds(0xff_ffff) && !Mpt::PD.holds(0x100_0000));
    }

    #[test]
    fn a_short_form_moves_only_its_own_bytes() {
        let entry = Ceqe::from_bytes(&[7, 0, 0, 0x80]);
        assert_eq!((entry.get(Ceqe::CQN), entry.get(Ceqe::OWNER)), (7, 1));
        let mut bytes = [0xff; 5];
        entry.write_bytes(&mut bytes[..4]);
        assert_eq!(bytes, [7, 0, 0, 0x80, 0xff]);
    }
}
