// SPDX-License-Identifier: MIT OR Apache-2.0

//! The effects of arm64 instructions.
//!
//! Only the class of an instruction matters here, and every class has its registers in the same
//! bits. The masks follow the index by encoding in Arm's Architecture Reference Manual.

use super::Effect::{self, Change, Clear, Load, Nothing, Set, Store};
use super::{Flow, Instruction};

/// Register 31, which is the stack pointer in some operands and zero in the others.
const SP: u8 = 31;

pub fn decode(code: &[u8]) -> Vec<Instruction> {
    let words = code.chunks_exact(4).zip((0..).step_by(4));
    let decoded = words.map(|(bytes, start)| {
        let word = Word(u32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]));
        Instruction {
            start,
            end: start + 4,
            effects: word.effects(),
            flow: word.flow(start.into()),
            uses_pointer: word.is_transfer() && word.register(5) == 29,
        }
    });
    decoded.collect()
}

#[derive(Clone, Copy)]
struct Word(u32);

impl Word {
    fn is(self, mask: u32, value: u32) -> bool {
        self.0 & mask == value
    }

    fn bits(self, low: u32, count: u32) -> u32 {
        (self.0 >> low) & ((1 << count) - 1)
    }

    fn signed(self, low: u32, count: u32) -> i32 {
        ((self.0 << (32 - low - count)) as i32) >> (32 - count)
    }

    fn register(self, low: u32) -> u8 {
        self.bits(low, 5) as u8
    }

    /// A change of the register at bit `low`, where 31 is the zero register.
    fn change(self, low: u32) -> Effect {
        match self.register(low) {
            SP => Nothing,
            register => Change(register),
        }
    }

    /// Whether the instruction is a load or a store with a base register.
    fn is_transfer(self) -> bool {
        self.is(0x0a00_0000, 0x0800_0000) && !self.is(0x3b00_0000, 0x1800_0000)
    }

    fn flow(self, start: i64) -> Flow {
        let target = |low, count| start + 4 * i64::from(self.signed(low, count));
        match self.0 {
            0xd503_201f => Flow::Padding,
            _ if self.is(0xfc00_0000, 0x1400_0000) => Flow::Jump(target(0, 26)),
            _ if self.is(0xfc00_0000, 0x9400_0000) => Flow::Call(Some(target(0, 26))),
            // b.cond; cbz and cbnz; tbz and tbnz.
            _ if self.is(0xff00_0000, 0x5400_0000) => Flow::Branch(target(5, 19)),
            _ if self.is(0x7e00_0000, 0x3400_0000) => Flow::Branch(target(5, 19)),
            _ if self.is(0x7e00_0000, 0x3600_0000) => Flow::Branch(target(5, 14)),
            // ret, retaa and retab.
            0xd65f_03c0 | 0xd65f_0bff | 0xd65f_0fff => Flow::Return,
            _ if self.is(0xfeff_f000, 0xd63f_0000) => Flow::Call(None),
            _ if self.is(0xfe00_0000, 0xd600_0000) => Flow::IndirectJump,
            // udf; brk and hlt.
            ..0x1_0000 => Flow::Stop,
            _ if self.is(0xff80_001f, 0xd400_0000) => Flow::Stop,
            _ => Flow::Next,
        }
    }

    fn effects(self) -> [Effect; 3] {
        if self.is_transfer() {
            return self.transfer();
        }
        let (to, from) = (self.register(0), self.register(5));
        let single = match self.0 {
            // add and sub with a number, of 64 bits.
            _ if self.is(0xbf80_0000, 0x9100_0000) => {
                let number = (self.bits(10, 12) << (12 * self.bits(22, 1))) as i32;
                Set(
                    to,
                    from,
                    if self.bits(30, 1) == 0 {
                        number
                    } else {
                        -number
                    },
                )
            }
            // mov from zero, or from another register.
            _ if to != SP && matches!(self.0 & !31, 0xd280_0000 | 0xaa1f_03e0) => Clear(to),
            _ if to != SP && self.is(0xffe0_ffe0, 0xaa00_03e0) => Set(to, self.register(16), 0),
            // The others that can write the stack pointer: add and sub with a number or an extended
            // register, and the logical instructions with a number, unless they set the flags.
            _ if self.is(0x3f00_0000, 0x1100_0000) || self.is(0x3fe0_0000, 0x0b20_0000) => {
                Change(to)
            }
            _ if self.is(0x1f80_0000, 0x1200_0000) && self.bits(29, 2) != 3 => Change(to),
            // A conditional comparison has flags in the bits of the register.
            _ if self.is(0x1fe0_0000, 0x1a40_0000) => Nothing,
            // All other processing of general registers.
            _ if self.is(0x1c00_0000, 0x1000_0000) || self.is(0x0e00_0000, 0x0a00_0000) => {
                self.change(0)
            }
            // A load relative to the PC; mrs; smov and umov.
            _ if self.is(0x3f00_0000, 0x1800_0000) || self.is(0xfff0_0000, 0xd530_0000) => {
                self.change(0)
            }
            _ if self.is(0xbfe0_ec00, 0x0e00_2c00) => self.change(0),
            // Conversions from floating point to an integer.
            _ if self.is(0x7f20_fc00, 0x1e20_0000) && !matches!(self.bits(16, 3), 2 | 3 | 7) => {
                self.change(0)
            }
            _ if self.is(0x7f3e_0000, 0x1e18_0000) => self.change(0),
            // addvl and addpl, which make room for scalable vectors.
            _ if self.is(0xffa0_f800, 0x0420_5000) => Change(to),
            _ => Nothing,
        };
        [single, Nothing, Nothing]
    }

    /// The effects of a load or a store.
    fn transfer(self) -> [Effect; 3] {
        let (base, is_vector) = (self.register(5), self.bits(26, 1) == 1);
        // What happens to the register at bit `low`, whose place is `at` bytes from the base.
        let moved = |low, is_load, is_word, at| match (self.register(low), is_load, is_word) {
            _ if is_vector => Nothing,
            (SP, ..) | (_, false, false) => Nothing,
            (register, false, true) => Store(register, base, at),
            (register, true, true) => Load(register, base, at),
            (register, true, false) => Change(register),
        };
        // Modes 1 and 3 add the number to the base register, after and before the access.
        let indexed = |mode, number| match mode {
            1 => (0, Set(base, base, number)),
            3 => (number, Set(base, base, number)),
            _ => (number, Nothing),
        };
        let size = self.bits(30, 2);
        if self.is(0x3a00_0000, 0x2800_0000) {
            let scale = if is_vector {
                4 << size
            } else {
                4 << (size / 2)
            };
            let (at, update) = indexed(self.bits(23, 2), scale * self.signed(15, 7));
            let moved = |low, at| moved(low, self.bits(22, 1) == 1, size == 2, at);
            return [moved(0, at), moved(10, at + 8), update];
        }
        let (is_load, is_word) = (self.bits(22, 2) != 0, size == 3);
        if is_word && self.bits(22, 2) == 2 && self.is(0x3800_0000, 0x3800_0000) {
            // A prefetch, or an atomic operation that acquires.
            let is_atomic = self.is(0x0120_0c00, 0x0020_0000);
            return [
                if is_atomic { self.change(0) } else { Nothing },
                Nothing,
                Nothing,
            ];
        }
        if self.is(0x3b00_0000, 0x3900_0000) {
            let at = (self.bits(10, 12) << size) as i32;
            return [moved(0, is_load, is_word, at), Nothing, Nothing];
        }
        if self.is(0x3b20_0000, 0x3800_0000) {
            let (at, update) = indexed(self.bits(10, 2), self.signed(12, 9));
            return [moved(0, is_load, is_word, at), update, Nothing];
        }
        if self.is(0x3b20_0c00, 0x3820_0800) {
            // The offset is in a register.
            return [moved(0, is_load, false, 0), Nothing, Nothing];
        }
        if is_vector {
            let updates_base = self.bits(23, 1) == 1;
            return [
                if updates_base { Change(base) } else { Nothing },
                Nothing,
                Nothing,
            ];
        }
        // Atomic and exclusive accesses may write any of their registers.
        [self.change(0), self.change(16), Nothing]
    }
}
