// SPDX-License-Identifier: MIT OR Apache-2.0

//! Runs the program of a frame description entry, and makes a rule of each of its states.
//!
//! gimli decodes the instructions. Its own evaluator follows every register, which is slow, and
//! does not tell a link register that is still in place from one that is undefined.

use crate::rule::{Machine, Rule, form, slot};
use gimli::{BaseAddresses, CallFrameInstruction as Instruction, EhFrame, EndianSlice};
use gimli::{LittleEndian, Operation, Register, UnwindExpression, UnwindSection};
use std::cell::Cell;
use std::ops::Range;

type Reader<'a> = EndianSlice<'a, LittleEndian>;
pub type Entry<'a> = gimli::FrameDescriptionEntry<Reader<'a>>;
type Common<'a> = gimli::CommonInformationEntry<Reader<'a>>;

/// Compilers remember one state at a time.
const MAX_REMEMBERED: usize = 64;
/// A PLT of this many bytes would have a million stubs.
const MAX_PLT_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy, Default)]
enum Cfa {
    #[default]
    Unknown,
    Sum,
    /// The word at `base + offset`, plus this.
    Loaded(i64),
    /// `base + offset`, and 8 more from this byte of each 16 on: a lazy stub has pushed its number.
    Stub(u64),
}

/// Where the caller's value of a register is.
#[derive(Clone, Copy, Default, PartialEq)]
enum Place {
    #[default]
    Same,
    Undefined,
    NearCfa(i64),
    NearPointer(i64),
    Register(u16),
    Elsewhere,
}

/// The indices of [`State::places`] that come after those of the followed registers.
const LINK: usize = 2;
const SP: usize = 3;

#[derive(Clone, Copy, Default)]
struct State {
    cfa: Cfa,
    base: u16,
    offset: i64,
    places: [Place; 4],
}

impl State {
    /// `None` if no rule can say it.
    fn rule(&self, machine: Machine, link_register: u16) -> Option<Rule> {
        let (shape, link) = match (self.cfa, self.places[LINK]) {
            (_, Place::Undefined) => return Some(Rule::bare(form::OUTERMOST)),
            // `longjmp` and its like, while they change stacks.
            _ if self.places[SP] != Place::Same => return None,
            (Cfa::Sum | Cfa::Stub(_), Place::NearCfa(at)) => (form::PLAIN, at),
            (Cfa::Loaded(more), Place::NearCfa(-8)) => (form::INDIRECT, more),
            (Cfa::Sum, Place::Same) => (form::IN_REGISTER, link_register.into()),
            (Cfa::Sum, Place::Register(register)) => (form::IN_REGISTER, register.into()),
            _ => return None,
        };
        let anchor = match self.places[LINK] {
            Place::NearCfa(at) => at,
            _ => 0,
        };
        let words = |bytes: i64| i8::try_from(bytes / 8).ok().filter(|_| bytes % 8 == 0);
        let slot = |index: usize| {
            let found = match self.places[index] {
                Place::Same => Some((slot::NEAR_LINK, 0)),
                Place::NearCfa(at) if at != anchor => {
                    words(at.wrapping_sub(anchor)).map(|words| (slot::NEAR_LINK, words))
                }
                Place::NearPointer(at) => words(at).map(|words| (slot::NEAR_POINTER, words)),
                _ => None,
            };
            found.unwrap_or((slot::LOST, 0))
        };
        let slots = [slot(0), slot(1)];
        let rule = Rule {
            offset: self.offset.try_into().ok()?,
            link: link.try_into().ok()?,
            slots: [slots[0].1, slots[1].1],
            base: self.base.try_into().ok()?,
            form: shape | (slots[0].0 << 4) | (slots[1].0 << 6),
        };
        rule.is_valid(machine).then_some(rule)
    }
}

/// An `.eh_frame` section.
pub struct Section<'a> {
    machine: Machine,
    section: EhFrame<Reader<'a>>,
    bases: BaseAddresses,
    /// The latest common entry, which the next entry is likely to share.
    common: Option<Common<'a>>,
    /// The offset of the latest one that was run, and the state that it gave.
    initial: Cell<Option<(usize, State)>>,
}

impl<'a> Section<'a> {
    pub fn new(machine: Machine, bytes: &'a [u8], address: u64) -> Self {
        let mut section = EhFrame::new(bytes, LittleEndian);
        section.set_address_size(8);
        if machine == Machine::Arm64 {
            section.set_vendor(gimli::Vendor::AArch64);
        }
        Self {
            machine,
            section,
            bases: BaseAddresses::default().set_eh_frame(address),
            common: None,
            initial: Cell::new(None),
        }
    }

    /// The entry that lies `offset` bytes into the section.
    pub fn entry(&mut self, offset: usize) -> Option<Entry<'a>> {
        let common = |section: &EhFrame<_>, bases: &_, at: gimli::EhFrameOffset| {
            let known = self.common.clone().filter(|it| it.offset() == at.0);
            let new = || {
                Ok(self
                    .common
                    .insert(section.cie_from_offset(bases, at)?)
                    .clone())
            };
            known.map_or_else(new, Ok)
        };
        let entry = (self.section).fde_from_offset(&self.bases, offset.into(), common);
        entry.ok()
    }

    /// The entries that cover any code, up to the first that is damaged.
    pub fn entries(&self) -> impl Iterator<Item = Entry<'a>> {
        let mut entries = self.section.entries(&self.bases);
        std::iter::from_fn(move || entries.next().ok()?)
            .filter_map(|entry| match entry {
                gimli::CieOrFde::Fde(entry) => entry.parse(EhFrame::cie_from_offset).ok(),
                gimli::CieOrFde::Cie(_) => None,
            })
            .filter(|entry| entry.len() > 0)
    }

    /// The rule for the byte that lies `distance` into the code of `entry`.
    pub fn rule(&self, entry: &Entry<'a>, distance: u64) -> Rule {
        let mut found = Rule::default();
        self.rules(entry, distance.saturating_add(1), |range, rule| {
            if range.contains(&distance) {
                found = rule;
            }
        });
        found
    }

    /// Gives `emit` the rules of `entry` for its first `len` bytes, in order and without gaps. They
    /// end early if its program is faulty.
    pub fn rules(&self, entry: &Entry<'a>, len: u64, mut emit: impl FnMut(Range<u64>, Rule)) {
        let len = len.min(entry.len());
        if entry.is_signal_trampoline() && self.is_kernels_frame(entry) {
            return emit(0..len, Rule::bare(form::SIGNAL));
        }
        let link_register = entry.cie().return_address_register().0;
        self.run(entry, len, |range, state| {
            let rule = state.rule(self.machine, link_register).unwrap_or_default();
            match state.cfa {
                Cfa::Stub(_) if entry.len() > MAX_PLT_BYTES => emit(range, Rule::default()),
                Cfa::Stub(pushed) if rule.kind() == form::PLAIN => {
                    let mut at = range.start;
                    while at < range.end {
                        let byte = entry.initial_address().wrapping_add(at) % 16;
                        let (end, more) = if byte < pushed { (pushed, 0) } else { (16, 8) };
                        let next = range.end.min(at + end - byte);
                        let offset = rule.offset.wrapping_add(more);
                        emit(at..next, Rule { offset, ..rule });
                        at = next;
                    }
                }
                _ => emit(range, rule),
            }
        });
    }

    /// Whether the entry of a signal trampoline describes the frame that Linux builds. Some
    /// assembly code is marked as one only so that its caller's address is taken as it is.
    fn is_kernels_frame(&self, entry: &Entry<'a>) -> bool {
        let mut found = false;
        self.run(entry, 1, |_, state| {
            found = matches!(
                (state.cfa, state.base, state.offset),
                (Cfa::Loaded(0), 7, 160)
            );
        });
        found && self.machine == Machine::X86_64
    }

    fn run(
        &self,
        entry: &Entry<'a>,
        len: u64,
        mut emit: impl FnMut(Range<u64>, &State),
    ) -> Option<()> {
        let common = entry.cie();
        let [pointer, other] = self.machine.followed().map(u16::from);
        let link = common.return_address_register().0;
        let mut program = Program {
            section: self,
            common,
            registers: [pointer, other, link, self.machine.sp().into()],
            state: State::default(),
            initial: Default::default(),
            remembered: Vec::new(),
        };
        if let Some((_, state)) = self.initial.get().filter(|it| it.0 == common.offset()) {
            program.state = state;
        } else {
            let mut instructions = common.instructions(&self.section, &self.bases);
            while let Some(instruction) = instructions.next().ok()? {
                program.apply(instruction)?;
            }
            program.remembered.clear();
            self.initial.set(Some((common.offset(), program.state)));
        }
        program.initial = program.state.places;

        let mut at = 0u64;
        let mut instructions = entry.instructions(&self.section, &self.bases);
        while at < len {
            let next = match instructions.next().ok()? {
                None => len,
                Some(Instruction::AdvanceLoc { delta }) => {
                    at.checked_add(common.code_alignment_factor().checked_mul(delta.into())?)?
                }
                Some(Instruction::SetLoc { address }) => {
                    let next = address.checked_sub(entry.initial_address());
                    next.filter(|&next| next >= at)?
                }
                Some(instruction) => {
                    program.apply(instruction)?;
                    continue;
                }
            };
            if next > at {
                emit(at..next.min(len), &program.state);
            }
            at = next;
        }
        Some(())
    }
}

struct Program<'a, 'b> {
    section: &'b Section<'a>,
    common: &'b Common<'a>,
    /// Whose places the state has.
    registers: [u16; 4],
    state: State,
    initial: [Place; 4],
    remembered: Vec<State>,
}

impl<'a> Program<'a, '_> {
    fn index(&self, register: Register) -> Option<usize> {
        self.registers.iter().position(|&it| it == register.0)
    }

    fn set(&mut self, register: Register, place: Place) {
        if let Some(index) = self.index(register) {
            self.state.places[index] = place;
        }
    }

    fn set_cfa(&mut self, cfa: Cfa, base: Register, offset: i64) {
        (self.state.cfa, self.state.base, self.state.offset) = (cfa, base.0, offset);
    }

    /// The operations of an expression, or none if it is faulty or longer than any that we know.
    fn operations(&self, expression: UnwindExpression<usize>) -> Vec<Operation<Reader<'a>>> {
        let expression = expression.get(&self.section.section).ok();
        let operations = expression.filter(|it| it.0.len() <= 32).and_then(|it| {
            let mut operations = it.operations(self.common.encoding());
            let operations = std::iter::from_fn(|| operations.next().transpose());
            operations.collect::<Result<_, _>>().ok()
        });
        operations.unwrap_or_default()
    }

    fn set_cfa_expression(&mut self, expression: UnwindExpression<usize>) {
        use Operation::UnsignedConstant as Number;
        use Operation::{And, Deref, Ge, Plus, PlusConstant, RegisterOffset, Shl};
        let operations = self.operations(expression);
        let [
            RegisterOffset {
                register, offset, ..
            },
            ref rest @ ..,
        ] = operations[..]
        else {
            self.state.cfa = Cfa::Unknown;
            return;
        };
        let cfa = match *rest {
            [] => Cfa::Sum,
            [Deref { size: 8, .. }] => Cfa::Loaded(0),
            [Deref { size: 8, .. }, PlusConstant { value }] => Cfa::Loaded(value as i64),
            [
                RegisterOffset {
                    register: gimli::X86_64::RA,
                    offset: 0,
                    ..
                },
                Number { value: 15 },
                And,
                Number {
                    value: pushed @ ..16,
                },
                Ge,
                Number { value: 3 },
                Shl,
                Plus,
            ] => Cfa::Stub(pushed),
            _ => Cfa::Unknown,
        };
        self.set_cfa(cfa, register, offset);
    }

    /// `None` if the program is faulty.
    #[inline(always)]
    fn apply(&mut self, instruction: Instruction<usize>) -> Option<()> {
        let scaled = |factored: i64| factored.wrapping_mul(self.common.data_alignment_factor());
        match instruction {
            Instruction::DefCfa { register, offset } => {
                self.set_cfa(Cfa::Sum, register, offset as i64)
            }
            Instruction::DefCfaSf {
                register,
                factored_offset,
            } => {
                self.set_cfa(Cfa::Sum, register, scaled(factored_offset));
            }
            // After an expression, these three have nothing to amend.
            Instruction::DefCfaRegister { .. }
            | Instruction::DefCfaOffset { .. }
            | Instruction::DefCfaOffsetSf { .. }
                if !matches!(self.state.cfa, Cfa::Sum) =>
            {
                self.state.cfa = Cfa::Unknown
            }
            Instruction::DefCfaRegister { register } => self.state.base = register.0,
            Instruction::DefCfaOffset { offset } => self.state.offset = offset as i64,
            Instruction::DefCfaOffsetSf { factored_offset } => {
                self.state.offset = scaled(factored_offset)
            }
            Instruction::DefCfaExpression { expression } => self.set_cfa_expression(expression),
            Instruction::Undefined { register } => self.set(register, Place::Undefined),
            Instruction::SameValue { register } => self.set(register, Place::Same),
            Instruction::Offset {
                register,
                factored_offset,
            } => {
                self.set(register, Place::NearCfa(scaled(factored_offset as i64)));
            }
            Instruction::OffsetExtendedSf {
                register,
                factored_offset,
            } => {
                self.set(register, Place::NearCfa(scaled(factored_offset)));
            }
            Instruction::Register {
                dest_register,
                src_register,
            } => {
                self.set(dest_register, Place::Register(src_register.0));
            }
            Instruction::Expression {
                register,
                expression,
            } => {
                let place = match self.operations(expression)[..] {
                    [
                        Operation::RegisterOffset {
                            register, offset, ..
                        },
                    ] if register.0 == self.registers[0] => Place::NearPointer(offset),
                    _ => Place::Elsewhere,
                };
                self.set(register, place);
            }
            Instruction::ValOffset {
                register,
                factored_offset: 0,
            } if register.0 == self.registers[SP] => self.set(register, Place::Same),
            Instruction::ValOffset { register, .. }
            | Instruction::ValOffsetSf { register, .. }
            | Instruction::ValExpression { register, .. } => self.set(register, Place::Elsewhere),
            Instruction::Restore { register } => {
                if let Some(index) = self.index(register) {
                    self.state.places[index] = self.initial[index];
                }
            }
            Instruction::RememberState if self.remembered.len() < MAX_REMEMBERED => {
                self.remembered.push(self.state);
            }
            Instruction::RestoreState => self.state = self.remembered.pop()?,
            // Return addresses are stripped whether they are signed or not.
            Instruction::NegateRaState | Instruction::ArgsSize { .. } | Instruction::Nop => {}
            _ => return None,
        }
        Some(())
    }
}
