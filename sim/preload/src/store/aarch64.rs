//! Stores on AArch64: `str`, `stp` and `stlr` of X, D and Q registers, and `st1` and `st4`.

use super::{Store, halves};

/// The number that means the stack pointer as a base, and zero as a source.
const SP_OR_ZERO: usize = 31;

#[derive(Clone, Copy)]
struct Instruction(u32);

impl Instruction {
    fn bits(self, high: u32, low: u32) -> u32 {
        (self.0 >> low) & ((1 << (high - low + 1)) - 1)
    }

    fn signed(self, high: u32, low: u32) -> i64 {
        i64::from(((self.0 << (31 - high)) as i32) >> (31 - high + low))
    }

    fn register(self, low: u32) -> usize {
        self.bits(low + 4, low) as usize
    }

    fn is(self, mask: u32, pattern: u32) -> bool {
        self.0 & mask == pattern
    }
}

#[derive(Clone, Copy)]
enum Width {
    X,
    D,
    Q,
}

struct Registers<'a> {
    general: &'a [u64; 32],
    vector: &'a [u128; 32],
}

/// A store, and what it adds to its base register.
type Effect = (Store, i64);

impl Registers<'_> {
    fn read(&self, width: Width, number: usize) -> impl Iterator<Item = u64> + use<> {
        let (value, words) = match width {
            Width::X if number == SP_OR_ZERO => (0, 1),
            Width::X => (self.general[number].into(), 1),
            Width::D => (self.vector[number], 1),
            Width::Q => (self.vector[number], 2),
        };
        halves(value).into_iter().take(words)
    }

    fn single(&self, code: Instruction) -> Option<Effect> {
        let width = match (code.bits(31, 30), code.bits(26, 26), code.bits(23, 22)) {
            (3, 0, 0) => Width::X,
            (3, 1, 0) => Width::D,
            (0, 1, 2) => Width::Q,
            _ => return None,
        };
        let advance = match (code.bits(24, 24), code.bits(21, 21), code.bits(11, 10)) {
            // A scaled, an unscaled and a register offset.
            (1, _, _) | (0, 0, 0) | (0, 1, 2) => 0,
            // Indexed after and before.
            (0, 0, 1 | 3) => code.signed(20, 12),
            _ => return None,
        };
        Some((Store::of(self.read(width, code.register(0))), advance))
    }

    fn pair(&self, code: Instruction) -> Option<Effect> {
        let (width, bytes) = match (code.bits(31, 30), code.bits(26, 26)) {
            (2, 0) => (Width::X, 8),
            (1, 1) => (Width::D, 8),
            (2, 1) => (Width::Q, 16),
            _ => return None,
        };
        let words = self
            .read(width, code.register(0))
            .chain(self.read(width, code.register(10)));
        let indexed = code.bits(23, 23) == 1;
        Some((
            Store::of(words),
            if indexed {
                code.signed(21, 15) * bytes
            } else {
                0
            },
        ))
    }

    fn structures(&self, code: Instruction) -> Option<Effect> {
        const LANES_OF_64_BITS: u32 = 3;
        let first = code.register(0);
        let lanes = |index: usize| halves(self.vector[(first + index) % 32]);
        let consecutive = |registers: usize| Store::of((0..registers).flat_map(lanes));
        let store = match code.bits(15, 12) {
            0b0000 if code.bits(11, 10) == LANES_OF_64_BITS => {
                Store::of((0..8).map(|word| lanes(word % 4)[word / 4]))
            }
            0b0111 => consecutive(1),
            0b1010 => consecutive(2),
            0b0010 => consecutive(4),
            _ => return None,
        };
        let advance = match (code.bits(23, 23), code.register(16)) {
            (0, _) => 0,
            (_, SP_OR_ZERO) => size_of_val(store.words()) as i64,
            (_, index) => self.general[index] as i64,
        };
        Some((store, advance))
    }
}

/// Decodes a store and updates its base register. `general` is x0 to x30 and the stack pointer.
pub fn execute(instruction: u32, general: &mut [u64; 32], vector: &[u128; 32]) -> Option<Store> {
    let code = Instruction(instruction);
    let registers = Registers { general, vector };
    let (store, advance) = if code.is(0x3A00_0000, 0x3800_0000) {
        registers.single(code)?
    } else if code.is(0x3A40_0000, 0x2800_0000) {
        registers.pair(code)?
    } else if code.is(0xFF60_0000, 0x4C00_0000) {
        registers.structures(code)?
    } else if code.is(0xFFFF_FC00, 0xC89F_FC00) {
        // stlr
        (Store::of(registers.read(Width::X, code.register(0))), 0)
    } else {
        return None;
    };
    let base = &mut general[code.register(5)];
    *base = base.wrapping_add_signed(advance);
    Some(store)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Xn holds 1000 + n, and Vn holds 100 + n and 200 + n. Returns the words and the change to x0.
    fn run(instruction: u32) -> Option<(Vec<u64>, i64)> {
        let mut general = std::array::from_fn(|n| 1000 + n as u64);
        let vector = std::array::from_fn(|n| ((200 + n as u128) << 64) | (100 + n as u128));
        let store = execute(instruction, &mut general, &vector)?;
        Some((store.words().to_vec(), general[0] as i64 - 1000))
    }

    #[test]
    fn stores_give_their_value_and_move_their_base() {
        let cases: [(&str, u32, &[u64], i64); 11] = [
            ("str x1, [x0, #560]", 0xF901_1801, &[1001], 0),
            ("str xzr, [x0]", 0xF900_001F, &[0], 0),
            ("str x2, [x0], #8", 0xF800_8402, &[1002], 8),
            ("str x2, [x0, x3]", 0xF823_6802, &[1002], 0),
            ("str d1, [x0]", 0xFD00_0001, &[101], 0),
            ("str q1, [x0, #-16]!", 0x3C9F_0C01, &[101, 201], -16),
            ("stlr x1, [x0]", 0xC89F_FC01, &[1001], 0),
            ("stp x1, x2, [x0, #16]", 0xA901_0801, &[1001, 1002], 0),
            (
                "stp q0, q1, [x0], #32",
                0xAC81_0400,
                &[100, 200, 101, 201],
                32,
            ),
            (
                "st4 {v0.2d-v3.2d}, [x0]",
                0x4C00_0C00,
                &[100, 101, 102, 103, 200, 201, 202, 203],
                0,
            ),
            (
                "st1 {v4.2d-v7.2d}, [x0], #64",
                0x4C9F_2C04,
                &[104, 204, 105, 205, 106, 206, 107, 207],
                64,
            ),
        ];
        for (text, instruction, words, advance) in cases {
            assert_eq!(run(instruction), Some((words.to_vec(), advance)), "{text}");
        }
    }

    #[test]
    fn other_instructions_are_refused() {
        for (text, instruction) in [
            ("str w1, [x0]", 0xB900_0001),
            ("ldr x1, [x0]", 0xF940_0001),
            ("ldadd x1, x2, [x0]", 0xF821_0002),
            ("stp w1, w2, [x0]", 0x2900_0801),
        ] {
            assert_eq!(run(instruction), None, "{text}");
        }
    }
}
