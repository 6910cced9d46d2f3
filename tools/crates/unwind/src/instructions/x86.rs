// SPDX-License-Identifier: MIT OR Apache-2.0

//! The effects of x86 instructions, of 32 or 64 bits.

use super::Effect::{self, Change, Clear, Load, Nothing, Set, Store};
use super::{Flow, Instruction};
use crate::rule::Machine;
use iced_x86::{Decoder, DecoderOptions, Mnemonic, OpKind, Register};

pub fn decode(machine: Machine, code: &[u8], starts: &[u32]) -> Vec<Instruction> {
    let bits = 8 * u32::from(machine.word_size());
    let mut decoder = Decoder::new(bits, code, DecoderOptions::NONE);
    let (mut all, mut decoded) = (Vec::new(), iced_x86::Instruction::default());
    let mut starts = starts.iter().peekable();
    while decoder.can_decode() {
        let start = decoder.position() as u32;
        decoder.decode_out(&mut decoded);
        let mut end = decoder.position() as u32;
        while starts.next_if(|&&next| next <= start).is_some() {}
        let it = Operands(machine, &decoded);
        let (mut effects, mut flow) = (it.effects(), it.flow(start));
        if machine == Machine::X86
            && flow == Flow::Call(Some(end.into()))
            && starts.peek() != Some(&&end)
        {
            // A call of the next instruction only pushes that address.
            (effects[0], flow) = (it.move_sp(-it.word()), Flow::Next);
        }
        if let Some(&next) = starts.next_if(|&&next| next < end) {
            (end, flow) = (next, Flow::Invalid);
            // The position is within the code, so this cannot fail.
            let _ = decoder.set_position(next as usize);
        }
        let is_pointer = it.word_register(decoded.memory_base()) == Some(machine.followed()[0]);
        all.push(Instruction {
            start,
            end,
            effects,
            flow,
            uses_pointer: is_pointer && flow != Flow::Padding,
        });
    }
    all
}

/// A decoded instruction, seen with the register numbers of a machine.
struct Operands<'a>(Machine, &'a iced_x86::Instruction);

impl Operands<'_> {
    fn word(&self) -> i32 {
        self.0.word_size().into()
    }

    fn move_sp(&self, bytes: i32) -> Effect {
        Set(self.0.sp(), self.0.sp(), bytes)
    }

    /// The DWARF number of the general register that `part` is a part of, and whether it is all of it.
    fn register(&self, part: Register) -> Option<(u8, bool)> {
        /// x86-64's DWARF numbers, in the order in which instructions encode the registers.
        const X86_64: [u8; 16] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];
        // iced lists 20 registers of 8 bits, with AH to BH after BL, and 16 of each larger size.
        let (index, bytes) = match (part as usize).checked_sub(Register::AL as usize)? {
            index @ ..4 => (index, 1),
            index @ ..20 => (index - 4, 1),
            index @ ..68 => ((index - 20) % 16, 2 << ((index - 20) / 16)),
            _ => return None,
        };
        let number = match self.0 {
            Machine::X86 => index as u8,
            _ => X86_64[index],
        };
        Some((number, bytes == self.word()))
    }

    fn word_register(&self, register: Register) -> Option<u8> {
        self.register(register).filter(|it| it.1).map(|it| it.0)
    }

    /// The register and the displacement of a memory operand that has no more than those two.
    fn address(&self) -> Option<(u8, i32)> {
        let it = self.1;
        let is_simple =
            it.memory_index() == Register::None && it.segment_prefix() == Register::None;
        let base = self.word_register(it.memory_base()).filter(|_| is_simple)?;
        Some((base, it.memory_displacement32() as i32))
    }

    fn effects(&self) -> [Effect; 3] {
        use Mnemonic as M;
        let (it, word, sp) = (self.1, self.word(), self.0.sp());
        let [pointer, other] = self.0.followed();
        let change = |register| self.register(register).map_or(Nothing, |it| Change(it.0));
        let [first, second] = [it.op0_register(), it.op1_register()];
        let (to, from) = (self.word_register(first), self.word_register(second));
        let number = || it.try_immediate(1).ok().map(|number| number as i32);
        let is_short = || {
            matches!(it.op0_kind(), OpKind::Immediate16 | OpKind::Immediate8to16)
                || (Register::AX..=Register::R15W).contains(&first)
        };
        let single = match it.mnemonic() {
            M::Push | M::Pop if is_short() => return [change(first), Change(sp), Nothing],
            M::Push | M::Pushfd | M::Pushfq => {
                let store = to.map_or(Nothing, |from| Store(from, sp, 0));
                return [self.move_sp(-word), store, Nothing];
            }
            M::Pop | M::Popfd | M::Popfq => {
                let load = to.map_or(Nothing, |to| Load(to, sp, 0));
                return [load, self.move_sp(word), Nothing];
            }
            M::Leave => {
                return [
                    Set(sp, pointer, 0),
                    Load(pointer, sp, 0),
                    self.move_sp(word),
                ];
            }
            M::Enter | M::Pushf | M::Popf | M::Pusha | M::Pushad | M::Popa | M::Popad => {
                return [Change(sp), Change(pointer), Change(other)];
            }
            M::Xchg | M::Xadd | M::Mulx => return [change(first), change(second), Nothing],
            M::Cpuid => Some(Change(other)),
            M::Mov if it.op0_kind() == OpKind::Memory => {
                (from.zip(self.address())).map(|(from, (base, at))| Store(from, base, at))
            }
            M::Mov if it.op1_kind() == OpKind::Memory => {
                (to.zip(self.address())).map(|(to, (base, at))| Load(to, base, at))
            }
            M::Mov => to.zip(from).map(|(to, from)| Set(to, from, 0)),
            M::Lea => (to.zip(self.address())).map(|(to, (base, at))| Set(to, base, at)),
            M::Add => to.zip(number()).map(|(to, number)| Set(to, to, number)),
            M::Sub => (to.zip(number())).map(|(to, number)| Set(to, to, number.wrapping_neg())),
            M::Xor if first == second => self.register(first).map(|it| Clear(it.0)),
            // These only read their first operand.
            M::Cmp | M::Test | M::Bt | M::Call | M::Jmp | M::Nop | M::Mul | M::Div | M::Idiv => {
                Some(Nothing)
            }
            M::Imul if it.op_count() == 1 => Some(Nothing),
            _ => None,
        };
        [single.unwrap_or_else(|| change(first)), Nothing, Nothing]
    }

    /// Where execution goes after the instruction, which lies at `start`.
    fn flow(&self, start: u32) -> Flow {
        use Mnemonic as M;
        let it = self.1;
        let is_direct = matches!(it.op0_kind(), OpKind::NearBranch32 | OpKind::NearBranch64);
        let target = is_direct.then(|| {
            let distance = it.near_branch_target().wrapping_sub(it.ip()) as i32;
            i64::from(start) + i64::from(distance)
        });
        match (it.mnemonic(), target) {
            (M::INVALID, _) => Flow::Invalid,
            (M::Nop, _) => Flow::Padding,
            // 32-bit assemblers pad with `lea 0(%esi), %esi`.
            (M::Lea, _) if matches!(self.effects()[0], Set(to, from, 0) if to == from) => {
                Flow::Padding
            }
            (M::Ret, _) => Flow::Return,
            (M::Int3 | M::Hlt | M::Ud0 | M::Ud1 | M::Ud2 | M::Retf | M::Iretd | M::Iretq, _) => {
                Flow::Stop
            }
            (M::Call, _) => Flow::Call(target),
            (M::Jmp, Some(target)) => Flow::Jump(target),
            (M::Jmp, None) if self.address().is_some() => Flow::FieldJump,
            (M::Jmp, None) => Flow::IndirectJump,
            (_, Some(target)) => Flow::Branch(target),
            (_, None) => Flow::Next,
        }
    }
}
