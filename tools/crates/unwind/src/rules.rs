// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the unwind rule for each file offset of an ELF file, in the first of its
//! [`sources`](crate::sources) that has one.

use crate::cfi::Section;
use crate::rows::Rows;
use crate::rule::{MAX_ROWS, Machine, Row, Rule, form, slot};
use crate::sources::{All, File, Source};
use oxprof_abi::{FileOffset, RuntimeAddress};
use oxprof_symbols::Image;
use std::sync::Arc;

/// Analysing a byte of code is about as much work as compiling this many bytes of `.eh_frame`.
const CODE_EFFORT: usize = 4;

/// Returns the architecture whose ELF `e_machine` is `number`, if its stacks can be unwound.
pub fn machine(number: u16) -> Option<Machine> {
    match number {
        3 => Some(Machine::X86),
        62 => Some(Machine::X86_64),
        183 => Some(Machine::Arm64),
        _ => None,
    }
}

/// Sets up the decoder of this machine's instructions. That takes a millisecond, which the first table
/// would otherwise spend.
pub fn prepare() {
    if cfg!(target_arch = "x86_64") {
        crate::analysis::analyse(Machine::X86_64, &[0xc3], &[0], None);
    }
}

/// Returns the rule for `address` from the `.eh_frame` that a JIT gave for a piece of its code.
/// `section` is the address from which the relative pointers in `eh_frame` count.
pub fn jit_rule(
    machine: Machine,
    eh_frame: &[u8],
    RuntimeAddress(section): RuntimeAddress,
    RuntimeAddress(address): RuntimeAddress,
) -> Rule {
    let section = Section::eh_frame(machine, eh_frame, section);
    let entry = section.entries().find(|entry| entry.contains(address));
    let rule = entry.map(|entry| section.rule(&entry, address - entry.initial_address()));
    rule.unwrap_or_default()
}

/// The unwind rules of one ELF file.
///
/// Creating this value only indexes the file's functions. [`Self::at`] then works out the rules of
/// one function or a few, which is cheap enough for unwinding a stack copy. [`Self::table`] works out
/// all of them, to make an unwind table for the driver. Both give the same rule for an offset.
#[derive(Debug)]
pub struct Rules {
    image: Arc<Image>,
    machine: Machine,
    sources: All,
}

impl Rules {
    /// Indexes the functions of `image`. Returns `None` unless it is a file for x86 or arm64.
    pub fn new(image: Arc<Image>) -> Option<Self> {
        let file = File::of(&image)?;
        let (machine, sources) = (file.machine, All::new(file));
        Some(Self {
            image,
            machine,
            sources,
        })
    }

    fn file(&self) -> File<'_> {
        File {
            image: &self.image,
            machine: self.machine,
        }
    }

    /// Returns how much work [`Self::table`] is, as the size of an `.eh_frame` that would take as
    /// long to compile.
    pub fn bytes(&self) -> usize {
        let members = self.image.members().iter().map(|it| &it.1);
        let efforts = members.chain([&*self.image]).map(|image| {
            let (extras, eh_frame) = (image.unwind_extras(), &image.unwind_tables().eh_frame);
            let code: usize = extras.code.iter().map(|it| it.bytes.len()).sum();
            eh_frame.bytes.len() + extras.debug_frame.len() + CODE_EFFORT * code
        });
        efforts.sum()
    }

    /// Returns whether the file's stacks often go on in another stack, as Go's do. A copy has only
    /// one stack, so such a file needs its table at once.
    pub fn switches_stacks(&self) -> bool {
        self.image.go_table().is_some()
    }

    /// Returns the rule for the byte at `offset`. Its form is [`form::NONE`] if nothing is known.
    pub fn at(&self, FileOffset(offset): FileOffset) -> Rule {
        self.sources.at(self.file(), offset).unwrap_or_default()
    }

    /// Returns whether the frame pointer leads to the caller of the code at `offset`, whose rule is
    /// `rule`. If it does not, a walk by frame pointers skips that caller.
    pub fn has_frame_record(&self, offset: FileOffset, rule: &Rule) -> bool {
        let (machine, word) = (self.machine, i32::from(self.machine.word_size()));
        let from_pointer = rule.base == machine.followed()[0];
        let is_saved_as_record = (rule.slot_kind(0), rule.slots[0]) == (slot::NEAR_LINK, -1);
        // Rules from the stack pointer do not say where the frame pointer points. But Go code, and
        // by its ABI all arm64 code, points it at the record as soon as that is saved.
        let is_go = || {
            let address = self.image.segments().address(offset);
            address
                .and_then(|it| self.image.go_table()?.find(it))
                .is_some()
        };
        match rule.kind() {
            form::PLAIN if from_pointer => {
                is_saved_as_record && rule.offset.wrapping_add(rule.link) == word
            }
            form::PLAIN => is_saved_as_record && (machine == Machine::Arm64 || is_go()),
            form::INDIRECT => from_pointer,
            _ => false,
        }
    }

    /// Compiles the file's unwind table. Returns `None` if the table would have more than
    /// [`MAX_ROWS`] rows, or an offset that does not fit in 32 bits.
    pub fn table(&self) -> Option<Vec<Row>> {
        let Rows(mut rows) = self.sources.rows(self.file());
        if rows.is_empty() {
            rows.push((0, Rule::default()));
        }
        let row = |&(start, rule): &(u64, Rule)| {
            let start = start.try_into().ok()?;
            Some(Row { start, rule })
        };
        (rows.len() <= MAX_ROWS).then(|| rows.iter().map(row).collect())?
    }
}
