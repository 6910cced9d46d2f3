// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reduces machine instructions to what they do to the stack, in the same terms for every machine.

mod arm64;
mod x86;

use crate::rule::Machine;

/// The DWARF number of arm64's link register.
pub const LINK_REGISTER: u8 = 30;

/// One thing that an instruction does to a register. Registers have their DWARF numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Effect {
    #[default]
    Nothing,
    /// The first register becomes the second plus the number.
    Set(u8, u8, i32),
    /// The first register is stored at the address that the second plus the number gives.
    Store(u8, u8, i32),
    /// The first register is loaded from such an address.
    Load(u8, u8, i32),
    /// The register becomes zero.
    Clear(u8),
    /// The register gets some other value.
    Change(u8),
}

impl Effect {
    /// The register that gets a new value.
    pub fn written(self) -> Option<u8> {
        match self {
            Self::Nothing | Self::Store(..) => None,
            Self::Set(to, ..) | Self::Load(to, ..) | Self::Clear(to) | Self::Change(to) => Some(to),
        }
    }
}

/// Where execution goes after an instruction. A target is an offset in the decoded bytes, and may
/// lie outside them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Flow {
    #[default]
    Next,
    /// Like `Next`, for an instruction that does nothing and may lie between functions.
    Padding,
    Branch(i64),
    Jump(i64),
    /// A jump to a computed address.
    IndirectJump,
    /// A jump through a field of a record, as in the stub of a virtual call.
    FieldJump,
    /// A call, with its target if it is direct.
    Call(Option<i64>),
    Return,
    /// A trap.
    Stop,
    /// The bytes are no instruction.
    Invalid,
}

/// A decoded instruction.
#[derive(Clone, Copy, Debug, Default)]
pub struct Instruction {
    /// Its offset in the decoded bytes.
    pub start: u32,
    pub end: u32,
    /// What it does, in order.
    pub effects: [Effect; 3],
    pub flow: Flow,
    /// Whether it addresses memory through the frame pointer.
    pub uses_pointer: bool,
}

/// Decodes `code` from its first byte on. `starts` are offsets at which an instruction is known to
/// begin, in rising order. They put the decoder back in step after data among x86 instructions.
pub fn decode(machine: Machine, code: &[u8], starts: &[u32]) -> Vec<Instruction> {
    match machine {
        Machine::X86_64 | Machine::X86 => x86::decode(machine, code, starts),
        Machine::Arm64 => arm64::decode(code),
    }
}
