// SPDX-License-Identifier: MIT OR Apache-2.0

//! Evaluates DWARF call frame information (CFI), and converts the result to [`Rule`]s.
//!
//! `.eh_frame` or `.debug_frame` has a frame description entry (FDE) for each function, and a few common information
//! entries (CIEs) that the FDEs share. Both hold instructions. Running the CIE's and then the FDE's
//! gives a state for each range of the function's code. The state says how to compute the canonical
//! frame address (CFA), which is the caller's stack pointer, and where registers are saved.
//!
//! gimli decodes the instructions, but its evaluator is not used. That evaluator tracks every
//! register, which is slow, and does not tell a link register that is unchanged from one that is
//! undefined.

use crate::rule::{Machine, Rule, form, slot};
use gimli::{BaseAddresses, CallFrameInstruction as Instruction, DebugFrame, EhFrame, EndianSlice};
use gimli::{LittleEndian, Operation, Register, UnwindExpression, UnwindSection};
use std::cell::Cell;
use std::ops::Range;

pub type Reader<'a> = EndianSlice<'a, LittleEndian>;
pub type Fde<'a> = gimli::FrameDescriptionEntry<Reader<'a>>;
type Cie<'a> = gimli::CommonInformationEntry<Reader<'a>>;

/// The deepest nesting of `DW_CFA_remember_state` that is accepted. Compilers need only one level.
const MAX_REMEMBERED: usize = 64;
/// The longest PLT that gets rules. Each stub takes two rules, so a damaged length must not be
/// believed. A PLT of this size would have a million stubs.
const MAX_PLT_BYTES: u64 = 16 << 20;

/// How the CFA is computed from [`State::base`] and [`State::offset`].
#[derive(Clone, Copy, Default)]
enum Cfa {
    /// The CFA is not defined, or is defined by an expression that no rule can represent.
    #[default]
    Unknown,
    /// The CFA is `base + offset`.
    Sum,
    /// The CFA is the word stored at `base + offset`, plus this number.
    Loaded(i64),
    /// The code is an x86 PLT of 16-byte stubs. The CFA is `base + offset` up to this byte of
    /// each stub, and a word more from there on, because the stub has pushed its relocation index.
    Stub(u64),
}

/// Where the caller's value of a register is found.
#[derive(Clone, Copy, Default, PartialEq)]
enum Place {
    /// The register still holds the value.
    #[default]
    Same,
    /// The value cannot be recovered. For the return address, this marks the outermost frame.
    Undefined,
    /// The value is stored this many bytes from the CFA.
    NearCfa(i64),
    /// The value is stored this many bytes from where the frame pointer points.
    NearPointer(i64),
    /// The value is in this other register.
    Register(u16),
    /// The value is given in a way that no rule can represent.
    Elsewhere,
}

/// The index of the return address in [`State::places`].
const LINK: usize = 2;
/// The index of the stack pointer in [`State::places`].
const SP: usize = 3;

/// The CFI for one range of code, reduced to the registers that a [`Rule`] describes.
#[derive(Clone, Copy, Default)]
struct State {
    cfa: Cfa,
    base: u16,
    offset: i64,
    /// The places of the two [followed](Machine::followed) registers, the return address and the
    /// stack pointer.
    places: [Place; 4],
}

impl State {
    /// Converts the state to a rule. Returns `None` if no rule can represent it.
    #[inline(always)]
    fn rule(&self, machine: Machine, link_register: u16) -> Option<Rule> {
        self.usual_rule(machine)
            .or_else(|| self.any_rule(machine, link_register))
    }

    /// The quick way to [`Self::rule`], for 64-bit code that saves registers only near the CFA.
    #[inline(always)]
    fn usual_rule(&self, machine: Machine) -> Option<Rule> {
        let (Cfa::Sum, [pointer, other, Place::NearCfa(link), Place::Same], 8) =
            (self.cfa, self.places, machine.word_size())
        else {
            return None;
        };
        let slot = |place| match place {
            Place::Same => Some(0),
            Place::NearCfa(at) if at != link && at % 8 == 0 => {
                i8::try_from(at.wrapping_sub(link) >> 3).ok()
            }
            _ => None,
        };
        let is_valid = link % 8 == 0 && self.base < machine.registers().into();
        is_valid.then_some(Rule {
            offset: self.offset.try_into().ok()?,
            link: link.try_into().ok()?,
            slots: [slot(pointer)?, slot(other)?],
            base: self.base as u8,
            form: form::PLAIN,
        })
    }

    #[inline(never)]
    fn any_rule(&self, machine: Machine, link_register: u16) -> Option<Rule> {
        let word = i64::from(machine.word_size());
        let (shape, link) = match (self.cfa, self.places[LINK]) {
            (_, Place::Undefined) => return Some(Rule::bare(form::OUTERMOST)),
            // The caller's stack pointer is not the CFA, as in `longjmp` while it switches stacks.
            _ if self.places[SP] != Place::Same => return None,
            (Cfa::Sum | Cfa::Stub(_), Place::NearCfa(at)) => (form::PLAIN, at),
            (Cfa::Loaded(more), Place::NearCfa(at)) if at == -word => (form::INDIRECT, more),
            (Cfa::Sum, Place::Same) => (form::IN_REGISTER, link_register.into()),
            (Cfa::Sum, Place::Register(register)) => (form::IN_REGISTER, register.into()),
            _ => return None,
        };
        let anchor = match self.places[LINK] {
            Place::NearCfa(at) => at,
            _ => 0,
        };
        let words = |bytes: i64| {
            i8::try_from(bytes / word)
                .ok()
                .filter(|_| bytes % word == 0)
        };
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

/// An `.eh_frame` or `.debug_frame` section, from which the rules of one function at a time can be computed.
///
/// The section caches the last CIE, both parsed and evaluated, because consecutive FDEs nearly
/// always share their CIE.
pub struct Section<'a, S> {
    machine: Machine,
    section: S,
    bases: BaseAddresses,
    /// The CIE that was parsed last.
    cie: Option<Cie<'a>>,
    /// The offset of the CIE that was evaluated last, and the state that it gave.
    initial: Cell<Option<(usize, State)>>,
}

fn vendor(machine: Machine) -> gimli::Vendor {
    match machine {
        Machine::Arm64 => gimli::Vendor::AArch64,
        _ => gimli::Vendor::Default,
    }
}

impl<'a> Section<'a, EhFrame<Reader<'a>>> {
    /// Wraps the `bytes` of a section that lies at `address`, which its relative pointers count
    /// from.
    pub fn eh_frame(machine: Machine, bytes: &'a [u8], address: u64) -> Self {
        let mut section = EhFrame::new(bytes, LittleEndian);
        section.set_address_size(machine.word_size());
        section.set_vendor(vendor(machine));
        let bases = BaseAddresses::default().set_eh_frame(address);
        Self::new(machine, section, bases)
    }
}

impl<'a> Section<'a, DebugFrame<Reader<'a>>> {
    /// Wraps the decompressed `bytes` of a section, whose pointers are absolute.
    pub fn debug_frame(machine: Machine, bytes: &'a [u8]) -> Self {
        let mut section = DebugFrame::new(bytes, LittleEndian);
        section.set_address_size(machine.word_size());
        section.set_vendor(vendor(machine));
        Self::new(machine, section, BaseAddresses::default())
    }
}

impl<'a, S: UnwindSection<Reader<'a>>> Section<'a, S> {
    fn new(machine: Machine, section: S, bases: BaseAddresses) -> Self {
        Self {
            machine,
            section,
            bases,
            cie: None,
            initial: Cell::new(None),
        }
    }

    /// Parses the FDE that lies `offset` bytes into the section.
    pub fn entry(&mut self, offset: usize) -> Option<Fde<'a>> {
        let cie = |section: &S, bases: &_, at: S::Offset| {
            let known = self
                .cie
                .clone()
                .filter(|it| it.offset() == gimli::UnwindOffset::into(at));
            let new = || Ok(self.cie.insert(section.cie_from_offset(bases, at)?).clone());
            known.map_or_else(new, Ok)
        };
        let entry = (self.section).fde_from_offset(&self.bases, offset.into(), cie);
        entry.ok()
    }

    /// Yields the FDEs that cover any code. An FDE that cannot be parsed is skipped, and the
    /// iteration ends where the next entry cannot be located.
    pub fn entries(&self) -> impl Iterator<Item = Fde<'a>> {
        let mut entries = self.section.entries(&self.bases);
        std::iter::from_fn(move || entries.next().ok()?)
            .filter_map(|entry| match entry {
                gimli::CieOrFde::Fde(entry) => entry.parse(S::cie_from_offset).ok(),
                gimli::CieOrFde::Cie(_) => None,
            })
            .filter(|entry| entry.len() > 0)
    }

    /// Returns the rule for the byte that lies `distance` bytes into the code of `entry`.
    pub fn rule(&self, entry: &Fde<'a>, distance: u64) -> Rule {
        let mut found = Rule::default();
        self.rules_from(
            entry,
            distance..distance.saturating_add(1),
            |range, rule| {
                if range.contains(&distance) {
                    found = rule;
                }
            },
        );
        found
    }

    /// Calls `emit` with each rule for the first `len` bytes of the code of `entry`. The ranges
    /// count from the start of that code, and come in order and without gaps. They end early if an
    /// instruction is invalid.
    pub fn rules(&self, entry: &Fde<'a>, len: u64, emit: impl FnMut(Range<u64>, Rule)) {
        self.rules_from(entry, 0..len, emit);
    }

    /// Like [`Self::rules`] for the end of `wanted`, but may leave out the ranges before its start.
    #[inline(always)]
    fn rules_from(
        &self,
        entry: &Fde<'a>,
        wanted: Range<u64>,
        mut emit: impl FnMut(Range<u64>, Rule),
    ) {
        let len = wanted.end.min(entry.len());
        if entry.is_signal_trampoline() && self.is_signal_frame(entry) {
            return emit(0..len, Rule::bare(form::SIGNAL));
        }
        let link_register = entry.cie().return_address_register().0;
        self.run(entry, len, |range, state| {
            if range.end <= wanted.start {
                return;
            }
            let rule = state.rule(self.machine, link_register).unwrap_or_default();
            match state.cfa {
                Cfa::Stub(_) if entry.len() > MAX_PLT_BYTES => emit(range, Rule::default()),
                Cfa::Stub(pushed) if rule.kind() == form::PLAIN => {
                    let mut at = range.start;
                    while at < range.end {
                        let byte = entry.initial_address().wrapping_add(at) % 16;
                        let (end, more) = if byte < pushed {
                            (pushed, 0)
                        } else {
                            (16, self.machine.word_size().into())
                        };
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

    /// Returns whether an FDE that is marked as a signal trampoline describes the signal frame of
    /// Linux on x86-64, in which the interrupted stack pointer is stored at `rsp + 160`. Some
    /// assembly code has the mark only to keep unwinders from subtracting one from its return
    /// address.
    fn is_signal_frame(&self, entry: &Fde<'a>) -> bool {
        let mut found = false;
        self.run(entry, 1, |_, state| {
            found = matches!(
                (state.cfa, state.base, state.offset),
                (Cfa::Loaded(0), 7, 160)
            );
        });
        found && self.machine == Machine::X86_64
    }

    /// Evaluates the CIE and the FDE of `entry`, and calls `emit` with the state for each range in
    /// the first `len` bytes of code. Returns `None` on meeting an invalid instruction.
    fn run(
        &self,
        entry: &Fde<'a>,
        len: u64,
        mut emit: impl FnMut(Range<u64>, &State),
    ) -> Option<()> {
        let cie = entry.cie();
        let [pointer, other] = self.machine.followed().map(u16::from);
        let link = cie.return_address_register().0;
        let mut evaluator = Evaluator {
            section: self,
            cie,
            registers: [pointer, other, link, self.machine.sp().into()],
            state: State::default(),
            initial: Default::default(),
            remembered: Vec::new(),
        };
        if let Some((_, state)) = self.initial.get().filter(|it| it.0 == cie.offset()) {
            evaluator.state = state;
        } else {
            let mut instructions = cie.instructions(&self.section, &self.bases);
            while let Some(instruction) = instructions.next().ok()? {
                evaluator.apply(instruction)?;
            }
            evaluator.remembered.clear();
            self.initial.set(Some((cie.offset(), evaluator.state)));
        }
        evaluator.initial = evaluator.state.places;

        let mut at = 0u64;
        let mut instructions = entry.instructions(&self.section, &self.bases);
        while at < len {
            let next = match instructions.next().ok()? {
                None => len,
                Some(Instruction::AdvanceLoc { delta }) => {
                    at.checked_add(cie.code_alignment_factor().checked_mul(delta.into())?)?
                }
                Some(Instruction::SetLoc { address }) => {
                    let next = address.checked_sub(entry.initial_address());
                    next.filter(|&next| next >= at)?
                }
                Some(instruction) => {
                    evaluator.apply(instruction)?;
                    continue;
                }
            };
            if next > at {
                emit(at..next.min(len), &evaluator.state);
            }
            at = next;
        }
        Some(())
    }
}

/// The evaluation of one FDE, while it is in progress.
struct Evaluator<'a, 'b, S> {
    section: &'b Section<'a, S>,
    cie: &'b Cie<'a>,
    /// The DWARF number of the register that each element of [`State::places`] describes.
    registers: [u16; 4],
    state: State,
    /// The places after the CIE's instructions, to which `DW_CFA_restore` returns.
    initial: [Place; 4],
    /// The stack of `DW_CFA_remember_state`.
    remembered: Vec<State>,
}

impl<'a, S: UnwindSection<Reader<'a>>> Evaluator<'a, '_, S> {
    /// Returns the index of `register` in [`State::places`], or `None` if it is not tracked.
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

    /// Decodes a DWARF expression. The result is empty if the expression is invalid, or longer than
    /// any that this module recognises.
    fn operations(&self, expression: UnwindExpression<usize>) -> Vec<Operation<Reader<'a>>> {
        let expression = expression.get(&self.section.section).ok();
        let operations = expression.filter(|it| it.0.len() <= 32).and_then(|it| {
            let mut operations = it.operations(self.cie.encoding());
            let operations = std::iter::from_fn(|| operations.next().transpose());
            operations.collect::<Result<_, _>>().ok()
        });
        operations.unwrap_or_default()
    }

    /// Defines the CFA by an expression. Expressions are not evaluated, but matched against the few
    /// patterns that compilers and linkers emit.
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
        let word = self.section.machine.word_size();
        let cfa = match *rest {
            [] => Cfa::Sum,
            [Deref { size, .. }] if size == word => Cfa::Loaded(0),
            [Deref { size, .. }, PlusConstant { value }] if size == word => {
                Cfa::Loaded(value as i64)
            }
            [
                RegisterOffset {
                    register: gimli::X86_64::RA | gimli::X86::RA,
                    offset: 0,
                    ..
                },
                Number { value: 15 },
                And,
                Number {
                    value: pushed @ ..16,
                },
                Ge,
                Number { value: shift },
                Shl,
                Plus,
            ] if shift == word.ilog2().into() => Cfa::Stub(pushed),
            _ => Cfa::Unknown,
        };
        self.set_cfa(cfa, register, offset);
    }

    /// Applies one instruction to the state. Returns `None` if the instruction is invalid or
    /// unknown.
    #[inline(always)]
    fn apply(&mut self, instruction: Instruction<usize>) -> Option<()> {
        let scaled = |factored: i64| factored.wrapping_mul(self.cie.data_alignment_factor());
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
            // These three change one part of a `base + offset` definition, so they cannot be
            // applied to a CFA of any other form.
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
            // The cursor strips arm64's pointer authentication code from every return address, so
            // it need not know which are signed. The other two instructions do not affect a rule.
            Instruction::NegateRaState | Instruction::ArgsSize { .. } | Instruction::Nop => {}
            _ => return None,
        }
        Some(())
    }
}
