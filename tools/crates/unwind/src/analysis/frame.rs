// SPDX-License-Identifier: MIT OR Apache-2.0

//! What is known of a function's frame before one of its instructions.

use crate::instructions::{Effect, Flow, Instruction, LINK_REGISTER};
use crate::rule::{Machine, Rule, form, slot};

/// The indices in [`Frame::places`].
const POINTER: usize = 0;
const OTHER: usize = 1;
const LINK: usize = 2;

/// Where the caller's value of a register is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Place {
    /// The register still has it.
    #[default]
    Same,
    /// It is saved this many bytes below the CFA.
    Saved(i32),
    Lost,
}

/// The state of a frame. The *height* of a register is how many bytes below the CFA it points.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Frame {
    /// The height of the stack pointer.
    pub sp: Option<i32>,
    /// The height of the frame pointer.
    pub pointer: Option<i32>,
    /// One more register that points into the frame, with its height.
    copy: Option<(u8, i32)>,
    /// The places of the two followed registers, and of arm64's link register.
    places: [Place; 3],
    /// The function has cleared the frame pointer without saving it, which is the ABI's mark of
    /// the outermost frame.
    pub is_outermost: bool,
}

/// The height of the stack pointer at the first instruction of a function.
fn entry_height(machine: Machine) -> i32 {
    match machine {
        Machine::Arm64 => 0,
        _ => machine.word_size().into(),
    }
}

impl Frame {
    /// The frame of a function that has just been called.
    pub fn entry(machine: Machine) -> Self {
        Self {
            sp: Some(entry_height(machine)),
            ..Self::default()
        }
    }

    /// A frame of which nothing is known.
    pub fn unknown() -> Self {
        Self {
            places: [Place::Lost; 3],
            ..Self::default()
        }
    }

    /// The frame of a program's entry point.
    pub fn outermost() -> Self {
        Self {
            is_outermost: true,
            ..Self::unknown()
        }
    }

    /// The frame of an x86 function that has run `push %rbp; mov %rsp, %rbp`, and then anything.
    pub fn with_pointer(machine: Machine) -> Option<Self> {
        let height = 2 * i32::from(machine.word_size());
        (machine != Machine::Arm64).then_some(Self {
            pointer: Some(height),
            places: [Place::Saved(height), Place::Lost, Place::Same],
            ..Self::default()
        })
    }

    /// Whether the frame pointer points at the caller's frame pointer and the return address.
    pub fn has_record(&self, machine: Machine) -> bool {
        let word = i32::from(machine.word_size());
        self.pointer.is_some_and(|height| {
            self.places[POINTER] == Place::Saved(height)
                && self.link(machine) == Place::Saved(height - word)
        })
    }

    /// Whether the frame pointer still has the caller's value.
    pub fn has_callers_pointer(&self) -> bool {
        self.places[POINTER] == Place::Same
    }

    /// Whether a call is possible: it would not destroy the return address.
    pub fn may_call(&self, machine: Machine) -> bool {
        self.is_outermost || matches!(self.link(machine), Place::Saved(_))
    }

    /// Whether the function has taken more from the stack than it has put there.
    pub fn has_underflowed(&self, machine: Machine) -> bool {
        !self.is_outermost && self.sp.is_some_and(|sp| sp < entry_height(machine))
    }

    /// Whether a return would leave the caller as the ABI demands, if that can be told.
    ///
    /// Go and V8 need not restore the second followed register, which counts only if `is_strict`.
    pub fn may_return(&self, machine: Machine, is_strict: bool) -> Option<bool> {
        let [pointer, other, link] = self.places;
        let is_restored =
            [pointer, link] == [Place::Same; 2] && !(is_strict && matches!(other, Place::Saved(_)));
        Some(self.sp? == entry_height(machine) && is_restored)
    }

    /// Whether both states put the CFA in the same place, if that can be told.
    pub fn agrees(&self, other: &Self) -> Option<bool> {
        let is_blind = |it: &Self| it.sp.is_none() && it.pointer.is_none();
        if self.is_outermost != other.is_outermost {
            return Some(false);
        }
        if is_blind(self) || is_blind(other) {
            return None;
        }
        let same = |a: Option<i32>, b| a.is_some() && a == b;
        Some(same(self.pointer, other.pointer) || same(self.sp, other.sp))
    }

    /// What holds in both states.
    pub fn join(&self, other: &Self) -> Self {
        let place = |index: usize| match self.places[index] {
            place if place == other.places[index] => place,
            _ => Place::Lost,
        };
        Self {
            sp: self.sp.filter(|_| self.sp == other.sp),
            pointer: self.pointer.filter(|_| self.pointer == other.pointer),
            copy: self.copy.filter(|_| self.copy == other.copy),
            places: [POINTER, OTHER, LINK].map(place),
            is_outermost: self.is_outermost && other.is_outermost,
        }
    }

    fn link(&self, machine: Machine) -> Place {
        match machine {
            Machine::Arm64 => self.places[LINK],
            _ => Place::Saved(machine.word_size().into()),
        }
    }

    fn height(&self, machine: Machine, register: u8) -> Option<i32> {
        match register {
            _ if register == machine.sp() => self.sp,
            _ if register == machine.followed()[0] => self.pointer,
            _ => self.copy.filter(|it| it.0 == register).map(|it| it.1),
        }
    }

    fn place(&mut self, machine: Machine, register: u8) -> Option<&mut Place> {
        let [pointer, other] = machine.followed();
        let index = [pointer, other, LINK_REGISTER]
            .iter()
            .position(|&it| it == register);
        Some(&mut self.places[index?])
    }

    /// Gives `register` a new value, which has `height` if it points into the frame.
    fn write(&mut self, machine: Machine, register: u8, height: Option<i32>) {
        if let Some(place @ Place::Same) = self.place(machine, register) {
            *place = Place::Lost;
        }
        // x86 has instructions that write the other registers without naming them.
        let is_watched = machine == Machine::Arm64 || is_preserved(machine, register);
        if register == machine.sp() {
            self.sp = height;
        } else if register == machine.followed()[0] {
            self.pointer = height;
        } else if is_watched && self.copy.is_none_or(|copy| copy.0 == register) {
            self.copy = height.map(|height| (register, height));
        }
    }

    /// The state after `instruction`.
    pub fn after(mut self, machine: Machine, instruction: &Instruction) -> Self {
        for effect in instruction.effects {
            let height = |base, add: i32| self.height(machine, base)?.checked_sub(add);
            match effect {
                Effect::Nothing => {}
                Effect::Set(to, from, add) => self.write(machine, to, height(from, add)),
                Effect::Store(from, base, at) => {
                    let slot = height(base, at).filter(|&slot| slot > entry_height(machine));
                    if let (Some(place @ Place::Same), Some(slot)) =
                        (self.place(machine, from), slot)
                    {
                        *place = Place::Saved(slot);
                    }
                }
                Effect::Load(to, base, at) => {
                    let slot = height(base, at).map(Place::Saved);
                    self.write(machine, to, None);
                    if let Some(place) = self.place(machine, to).filter(|it| Some(**it) == slot) {
                        *place = Place::Same;
                    }
                }
                Effect::Clear(to) | Effect::Change(to) => {
                    let clears_pointer = effect == Effect::Clear(machine.followed()[0]);
                    self.is_outermost |= clears_pointer && self.has_callers_pointer();
                    self.write(machine, to, None);
                }
            }
        }
        if matches!(instruction.flow, Flow::Call(_)) {
            self.copy.take_if(|copy| !is_preserved(machine, copy.0));
            if machine == Machine::Arm64 {
                self.write(machine, LINK_REGISTER, None);
            }
        }
        self
    }

    /// The rule that finds the caller of this frame.
    pub fn rule(&self, machine: Machine) -> Option<Rule> {
        if self.is_outermost {
            return Some(Rule::bare(form::OUTERMOST));
        }
        let pointer = self.pointer.map(|height| (machine.followed()[0], height));
        let sp = self.sp.map(|height| (machine.sp(), height));
        let record = pointer.filter(|_| self.has_record(machine));
        let (base, offset) = record.or(sp).or(pointer).or(self.copy)?;
        let (shape, link, anchor) = match self.link(machine) {
            Place::Saved(height) => (form::PLAIN, height.checked_neg()?, height),
            Place::Same => (form::IN_REGISTER, LINK_REGISTER.into(), 0),
            Place::Lost => return None,
        };
        let word = i32::from(machine.word_size());
        let slots = [POINTER, OTHER].map(|index| match self.places[index] {
            Place::Same => Some(0),
            Place::Saved(height) => {
                let bytes = anchor
                    .checked_sub(height)
                    .filter(|&it| it != 0 && it % word == 0)?;
                i8::try_from(bytes / word).ok()
            }
            Place::Lost => None,
        });
        let kinds = slots.map(|words| words.map_or(slot::LOST, |_| slot::NEAR_LINK));
        let rule = Rule {
            offset,
            link,
            slots: slots.map(|words| words.unwrap_or(0)),
            base,
            form: shape | (kinds[0] << 4) | (kinds[1] << 6),
        };
        rule.is_valid(machine).then_some(rule)
    }
}

/// Whether a call leaves `register` as it is.
fn is_preserved(machine: Machine, register: u8) -> bool {
    match machine {
        Machine::X86_64 => matches!(register, 3 | 12..=15),
        Machine::X86 => register == 3,
        Machine::Arm64 => matches!(register, 19..=28),
    }
}
