//! Stores on x86-64: `mov` and `movnti` of 64 bits, and the SSE and AVX moves of 64 and 128.

use super::{Store, halves};

const OPERAND_SIZE: u8 = 0x66;
const REPEAT: u8 = 0xF3;
const REPEAT_NOT_EQUAL: u8 = 0xF2;
const ESCAPE: u8 = 0x0F;
const VEX_SHORT: u8 = 0xC5;
const VEX_LONG: u8 = 0xC4;

/// What the bytes before the opcode say.
#[derive(Default)]
struct Prefixes {
    /// The prefix that selects among the SSE instructions with one opcode, or 0.
    selector: u8,
    /// The opcode is of the two-byte map.
    escaped: bool,
    wide: bool,
    /// The source is one of the upper eight registers.
    upper: bool,
}

fn read_opcode(code: &mut impl Iterator<Item = u8>) -> Option<(Prefixes, u8)> {
    let mut prefixes = Prefixes::default();
    loop {
        match code.next()? {
            byte @ (OPERAND_SIZE | REPEAT | REPEAT_NOT_EQUAL) => prefixes.selector = byte,
            // Segment overrides, with which assemblers pad instructions.
            0x26 | 0x2E | 0x36 | 0x3E => {}
            rex @ 0x40..=0x4F => (prefixes.wide, prefixes.upper) = (rex & 8 != 0, rex & 4 != 0),
            ESCAPE => {
                return Some((
                    Prefixes {
                        escaped: true,
                        ..prefixes
                    },
                    code.next()?,
                ));
            }
            vex @ (VEX_SHORT | VEX_LONG) => return read_vex(vex == VEX_LONG, code),
            opcode => return Some((prefixes, opcode)),
        }
    }
}

fn read_vex(long: bool, code: &mut impl Iterator<Item = u8>) -> Option<(Prefixes, u8)> {
    let first = code.next()?;
    let last = if long { code.next()? } else { first };
    let other_map = long && first & 0x1F != 1;
    let is_256_bits = last & 4 != 0;
    if other_map || is_256_bits {
        return None;
    }
    let prefixes = Prefixes {
        selector: [0, OPERAND_SIZE, REPEAT, REPEAT_NOT_EQUAL][usize::from(last & 3)],
        escaped: true,
        wide: long && last & 0x80 != 0,
        upper: first & 0x80 == 0,
    };
    Some((prefixes, code.next()?))
}

/// Reads the ModRM byte and the rest of the address, and returns the byte's register field.
fn read_operands(code: &mut impl Iterator<Item = u8>) -> Option<usize> {
    const HAS_SIB: u8 = 4;
    const NO_BASE: u8 = 5;
    let modrm = code.next()?;
    let base = if modrm & 7 == HAS_SIB {
        code.next()? & 7
    } else {
        modrm & 7
    };
    let displacement = match (modrm >> 6, base) {
        (0, NO_BASE) | (2, _) => 4,
        (1, _) => 1,
        _ => 0,
    };
    code.take(displacement).for_each(drop);
    Some(usize::from((modrm >> 3) & 7))
}

/// Decodes the store at the start of `code`, given the registers. Returns it and its length.
pub fn decode(
    code: impl Iterator<Item = u8>,
    general: impl Fn(usize) -> u64,
    vector: impl Fn(usize) -> u128,
) -> Option<(Store, usize)> {
    enum Source {
        General,
        Immediate,
        Vector(std::ops::Range<usize>),
    }
    let mut length = 0;
    let mut code = code.inspect(|_| length += 1);
    let (prefixes, opcode) = read_opcode(&mut code)?;
    let source = match (prefixes.escaped, prefixes.selector, opcode) {
        // mov, movnti
        (false, 0, 0x89) | (true, 0, 0xC3) if prefixes.wide => Source::General,
        (false, 0, 0xC7) if prefixes.wide => Source::Immediate,
        // movups, movaps, movntps and their double forms; movdqa, movntdq; movdqu
        (true, 0 | OPERAND_SIZE, 0x11 | 0x29 | 0x2B)
        | (true, OPERAND_SIZE, 0x7F | 0xE7)
        | (true, REPEAT, 0x7F) => Source::Vector(0..2),
        // movlps, movq, movsd
        (true, 0 | OPERAND_SIZE, 0x13)
        | (true, OPERAND_SIZE, 0xD6)
        | (true, REPEAT_NOT_EQUAL, 0x11) => Source::Vector(0..1),
        // movhps
        (true, 0 | OPERAND_SIZE, 0x17) => Source::Vector(1..2),
        _ => return None,
    };
    let register = read_operands(&mut code)? + if prefixes.upper { 8 } else { 0 };
    let store = match source {
        Source::General => Store::of([general(register)]),
        Source::Immediate => {
            let bytes = [code.next()?, code.next()?, code.next()?, code.next()?];
            Store::of([i64::from(i32::from_le_bytes(bytes)) as u64])
        }
        Source::Vector(lanes) => Store::of(halves(vector(register))[lanes].iter().copied()),
    };
    Some((store, length))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// General register n holds n, and vector register n holds 100 + n and 200 + n.
    fn run(code: &[u8]) -> Option<Vec<u64>> {
        let vector = |n| ((200 + n as u128) << 64) | (100 + n as u128);
        let followed = code.iter().copied().chain([0x90; 8]);
        let (store, length) = decode(followed, |n| n as u64, vector)?;
        assert_eq!(length, code.len(), "{code:02x?}");
        Some(store.words().to_vec())
    }

    #[test]
    fn stores_give_their_value_and_length() {
        let cases: [(&str, &[u8], &[u64]); 11] = [
            ("mov %rdx,(%rax)", b"\x48\x89\x10", &[2]),
            (
                "mov %r9,0x230(%r12)",
                b"\x4d\x89\x8c\x24\x30\x02\x00\x00",
                &[9],
            ),
            ("mov %rsi,0x0(%r13)", b"\x49\x89\x75\x00", &[6]),
            (
                "mov %rcx,0x10(,%rbx,8)",
                b"\x48\x89\x0c\xdd\x10\x00\x00\x00",
                &[1],
            ),
            (
                "movq $-2,0x8(%rdi)",
                b"\x48\xc7\x47\x08\xfe\xff\xff\xff",
                &[u64::MAX - 1],
            ),
            ("movnti %rbx,(%rdi)", b"\x48\x0f\xc3\x1f", &[3]),
            ("movaps %xmm1,0x10(%rax)", b"\x0f\x29\x48\x10", &[101, 201]),
            ("movdqu %xmm10,(%rax)", b"\xf3\x44\x0f\x7f\x10", &[110, 210]),
            ("movq %xmm0,(%rax)", b"\x66\x0f\xd6\x00", &[100]),
            ("vmovups %xmm9,(%rdi)", b"\xc5\x78\x11\x0f", &[109, 209]),
            ("vmovdqa %xmm2,(%r8)", b"\xc4\xc1\x79\x7f\x10", &[102, 202]),
        ];
        for (text, code, words) in cases {
            assert_eq!(run(code).as_deref(), Some(words), "{text}");
        }
    }

    #[test]
    fn other_instructions_are_refused() {
        let cases: [(&str, &[u8]); 4] = [
            ("mov %edx,(%rax)", b"\x89\x10"),
            ("add %rdx,(%rax)", b"\x48\x01\x10"),
            ("rep movsb", b"\xf3\xa4"),
            ("vmovups %ymm0,(%rdi)", b"\xc5\xfc\x11\x07"),
        ];
        for (text, code) in cases {
            assert_eq!(run(code), None, "{text}");
        }
    }
}
