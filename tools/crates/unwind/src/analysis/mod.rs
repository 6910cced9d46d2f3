// SPDX-License-Identifier: MIT OR Apache-2.0

//! Works out the frames of code that has no unwind rules, from its instructions.
//!
//! A *trial* starts at one instruction with an assumed [`Frame`], and follows every path from there
//! while it keeps track of the stack pointer and the saved registers. Its result counts only if
//! nothing contradicts the assumption, and something proves it:
//!
//! - The start is the entry of a function, because a symbol says so or a call leads there.
//! - A path returns, with the stack pointer and the saved registers as the ABI demands.
//! - A path runs into code whose frame is known already, and agrees with it.
//! - A path sets up a frame record, which only a prologue does.
//!
//! Entries are tried first. Any instruction that is left is either the entry of a function without a
//! symbol or the target of a computed jump, and both are tried. Code for which no trial succeeds gets
//! no rule.
//!
//! Nothing shows whether a call returns. If the code after a call leads to a contradiction, or may be
//! another function, the trial is repeated without that code; see [`stretches`].

mod frame;
mod stretches;

use crate::instructions::{self, Effect, Flow, Instruction};
use crate::rule::Machine;
pub use frame::Frame;
use std::collections::VecDeque;
use stretches::{FIRST, Stretch, Stretches};

/// How often each instruction may be visited on average. Compiled code needs two or three visits.
const MAX_VISITS: usize = 40;

/// How much a trial may take for granted.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Start {
    /// The start is a function's entry.
    Entry,
    /// The start is the file's entry point, which is the outermost frame unless it returns.
    Program,
    /// The start's frame needs proof.
    Assumed,
    /// As `Assumed`, but an x86-64 call with the stack aligned as the ABI demands is proof too. That
    /// is all that an unnamed function offers if it never returns.
    Aligned,
}

/// Why a trial has failed.
enum Failure {
    /// The failure may come from the assumption that the calls at these indices return.
    Calls(Vec<usize>),
    Other,
}

/// An instruction that a trial has yet to visit.
#[derive(Clone, Copy)]
struct Visit {
    index: usize,
    frame: Frame,
    stretch: usize,
}

struct Analysis {
    machine: Machine,
    code: Vec<Instruction>,
    /// The rest has an element for each instruction.
    is_entry: Vec<bool>,
    never_returns: Vec<bool>,
    /// The calls that have been blamed for a contradiction whose cause may lie before them.
    is_doubtful: Vec<bool>,
    known: Vec<Option<Frame>>,
    /// The frames and the stretches of the present trial, which `touched` lists.
    trial: Vec<Option<(Frame, usize)>>,
    touched: Vec<usize>,
    stretches: Stretches,
    /// The present trial has popped its return address, and then pushed the frame pointer.
    frames_its_caller: bool,
    visits_left: usize,
}

/// Decodes `code`, and gives each instruction the frame that it runs in, if that is certain.
/// `entries` are the offsets at which functions are known to begin, in rising order, and `program`
/// is that of the file's entry point.
pub fn analyse(
    machine: Machine,
    code: &[u8],
    entries: &[u32],
    program: Option<u32>,
) -> Vec<(Instruction, Option<Frame>)> {
    let code = instructions::decode(machine, code, entries);
    let count = code.len();
    let mut analysis = Analysis {
        machine,
        code,
        is_entry: vec![false; count],
        never_returns: vec![false; count],
        is_doubtful: vec![false; count],
        known: vec![None; count],
        trial: vec![None; count],
        touched: Vec::new(),
        stretches: Stretches::default(),
        frames_its_caller: false,
        visits_left: MAX_VISITS * count,
    };
    analysis.mark_entries(entries);
    if let Some(index) = program.and_then(|it| analysis.index_of(it.into())) {
        analysis.attempt(index, Frame::outermost(), Start::Program);
    }
    for index in 0..count {
        if analysis.is_entry[index] && analysis.known[index].is_none() {
            analysis.attempt(index, Frame::entry(machine), Start::Entry);
        }
    }
    // The second pass finds the code whose only proof is code that the first has found after it.
    analysis.try_the_rest(Start::Assumed);
    analysis.try_the_rest(Start::Aligned);
    analysis.code.into_iter().zip(analysis.known).collect()
}

impl Analysis {
    fn index_of(&self, offset: i64) -> Option<usize> {
        let offset = u32::try_from(offset).ok()?;
        self.code.binary_search_by_key(&offset, |it| it.start).ok()
    }

    /// Whether the instruction before `index`, apart from padding, may never go on to it.
    fn follows_an_end(&self, index: usize) -> bool {
        let mut before = self.code[..index].iter().rev().take(64);
        let before = before.find(|it| it.flow != Flow::Padding);
        before.is_none_or(|it| !matches!(it.flow, Flow::Next | Flow::Branch(_)))
    }

    fn mark_entries(&mut self, entries: &[u32]) {
        let named = entries.iter().filter_map(|&it| self.index_of(it.into()));
        // Data that has been decoded as a call may point anywhere, so the target is checked.
        let called = self.code.iter().filter_map(|it| match it.flow {
            Flow::Call(Some(target)) => self.index_of(target).filter(|&it| self.follows_an_end(it)),
            _ => None,
        });
        for index in named.chain(called).collect::<Vec<_>>() {
            self.is_entry[index] = true;
        }
    }

    /// Starts trials at each run of instructions that has no frames yet.
    fn try_the_rest(&mut self, start: Start) {
        // The frames at the latest two computed jumps of the present function.
        let mut jumps = [None; 2];
        for index in 0..self.code.len() {
            let flow = self.code[index].flow;
            if self.is_entry[index] {
                jumps = [None; 2];
            }
            let is_filler = matches!(flow, Flow::Padding | Flow::Stop | Flow::Invalid);
            if self.known[index].is_none() && !is_filler && self.follows_an_end(index) {
                let inside = [jumps[0], jumps[1], Frame::with_pointer(self.machine)];
                let mut inside = inside.into_iter().flatten();
                if !inside.any(|frame| self.attempt(index, frame, Start::Assumed)) {
                    self.attempt(index, Frame::entry(self.machine), start);
                }
            }
            if flow == Flow::IndirectJump
                && self.known[index].is_some_and(|it| Some(it) != jumps[0])
            {
                jumps = [self.known[index], jumps[0]];
            }
        }
    }

    /// Makes trials from `index` with `frame`, and keeps the result if one succeeds.
    fn attempt(&mut self, index: usize, frame: Frame, start: Start) -> bool {
        let mut blamed = Vec::new();
        loop {
            let outcome = self.run(index, frame, start);
            for index in self.touched.drain(..) {
                let frame = self.trial[index].take().map(|it| it.0);
                self.known[index] = frame.filter(|_| outcome.is_ok());
            }
            if std::mem::take(&mut self.frames_its_caller) && outcome.is_ok() {
                self.disown(index);
            }
            let Err(Failure::Calls(calls)) = outcome else {
                // The blamed calls may have been in another function, whose frames were wrong.
                for call in blamed {
                    (self.never_returns[call], self.is_doubtful[call]) = (false, false);
                }
                return outcome.is_ok();
            };
            for call in calls {
                self.never_returns[call] = true;
                blamed.push(call);
            }
        }
    }

    /// Leaves the function at `entry` without rules, because it is a prologue that others call, as in
    /// V8's baseline code. Its caller has no frame yet, so a walk through it would skip the next one.
    fn disown(&mut self, entry: usize) {
        let end = (entry + 1..self.code.len()).find(|&it| self.is_entry[it]);
        let frames = &mut self.known[entry..end.unwrap_or(self.code.len())];
        for frame in frames.iter_mut().flatten() {
            *frame = Frame::unknown();
        }
    }

    /// One trial. The code after calls is visited last, so that it is the one to meet a
    /// contradiction.
    fn run(&mut self, index: usize, frame: Frame, start: Start) -> Result<(), Failure> {
        self.stretches.restart();
        let mut is_proven = matches!(start, Start::Entry | Start::Program);
        let stretch = FIRST;
        let mut visits = VecDeque::from([Visit {
            index,
            frame,
            stretch,
        }]);
        while let Some(visit) = visits.pop_front() {
            self.visits_left = self.visits_left.checked_sub(1).ok_or(Failure::Other)?;
            if let Some(frame) = self.arrive(visit, start, &mut is_proven)? {
                is_proven |= self.leave(Visit { frame, ..visit }, start, &mut visits)?;
            }
        }
        match self.stretches.doubtful_calls() {
            _ if !is_proven => Err(Failure::Other),
            calls if calls.is_empty() => Ok(()),
            calls => Err(Failure::Calls(calls)),
        }
    }

    /// Deals with a contradiction in `stretch`. Before the first call of a known function it shows
    /// only that the code does something unusual there, which leaves the earlier frames right.
    fn contradict(&mut self, stretch: usize, start: Start) -> Result<(), Failure> {
        match (stretch, start) {
            (FIRST, Start::Entry) => Ok(()),
            (FIRST, _) => Err(Failure::Other),
            _ => {
                let Stretch {
                    call, is_suspect, ..
                } = self.stretches.all[stretch];
                self.is_doubtful[call] = !is_suspect;
                Err(Failure::Calls(vec![call]))
            }
        }
    }

    /// Notes the frame of `visit`. Returns the instruction's frame if that has changed, so that the
    /// trial must go on from there.
    fn arrive(
        &mut self,
        visit: Visit,
        start: Start,
        is_proven: &mut bool,
    ) -> Result<Option<Frame>, Failure> {
        let Visit {
            index,
            mut frame,
            mut stretch,
        } = visit;
        if let Some(known) = self.known[index] {
            match known.agrees(&frame) {
                Some(true) => (*is_proven, self.stretches.all[stretch].is_confirmed) = (true, true),
                Some(false) => self.contradict(stretch, start)?,
                None => {}
            }
            return Ok(None);
        }
        // The outermost frame may jump to a function that others call.
        if frame.is_outermost && self.is_entry[index] && !self.touched.is_empty() {
            return Ok(None);
        }
        if frame.has_underflowed(self.machine) {
            let pointer = self.machine.followed()[0];
            let push = Effect::Store(pointer, self.machine.sp(), 0);
            self.frames_its_caller |=
                frame.has_callers_pointer() && self.code[index].effects.contains(&push);
            self.contradict(stretch, start)?;
            frame = Frame::unknown();
        }
        if let Some((earlier, other)) = self.trial[index] {
            match earlier.agrees(&frame) {
                Some(true) => self.stretches.meetings.push([stretch, other]),
                Some(false) => self.contradict(stretch, start)?,
                None => {}
            }
            (frame, stretch) = (earlier.join(&frame), other);
            if frame == earlier {
                return Ok(None);
            }
        } else {
            self.touched.push(index);
        }
        self.trial[index] = Some((frame, stretch));
        Ok(Some(frame))
    }

    /// Adds the instructions that follow that of `visit` to `visits`. Returns whether it proves the
    /// trial's assumption.
    fn leave(
        &mut self,
        visit: Visit,
        start: Start,
        visits: &mut VecDeque<Visit>,
    ) -> Result<bool, Failure> {
        let (
            Visit {
                index,
                frame,
                stretch,
            },
            machine,
        ) = (visit, self.machine);
        let instruction = self.code[index];
        let next = frame.after(machine, &instruction);
        let makes_record = next.has_record(machine) && !frame.has_record(machine);
        let lowers_sp = frame.sp.zip(next.sp).is_some_and(|(old, new)| new > old);
        let moves_pointer = next.pointer.is_some() && next.pointer != frame.pointer;
        // Under a frame record the stack pointer does not matter, and another function would make a
        // record of its own.
        let is_bare = !(start == Start::Entry && frame.has_record(machine));
        self.stretches.all[stretch].is_suspect |= (lowers_sp && is_bare) || moves_pointer;
        let borrows_pointer = instruction.uses_pointer && frame.has_callers_pointer();
        if instruction.flow == Flow::Invalid || (borrows_pointer && start != Start::Entry) {
            self.contradict(stretch, start)?;
        }
        let (goes_on, target) = match instruction.flow {
            Flow::Next | Flow::Padding => (true, None),
            Flow::Branch(target) => (true, self.index_of(target)),
            Flow::Jump(target) => (false, self.index_of(target)),
            Flow::IndirectJump | Flow::FieldJump => (false, None),
            Flow::Stop | Flow::Invalid => return Ok(false),
            Flow::Return if frame.is_outermost => {
                return self.contradict(stretch, Start::Assumed).map(|()| false);
            }
            Flow::Return => {
                let may_return = frame.may_return(machine, start != Start::Entry);
                if may_return == Some(false) {
                    self.contradict(stretch, start)?;
                    self.trial[index] = Some((Frame::unknown(), stretch));
                }
                self.stretches.all[stretch].is_confirmed |= may_return == Some(true);
                return Ok(may_return == Some(true));
            }
            Flow::Call(_) => {
                // A function makes all its calls with the stack aligned alike.
                let height = frame.sp.filter(|_| frame.pointer.is_none());
                let heights = self.stretches.all[stretch].height.zip(height);
                // A 32-bit function may begin with a call that gives it its own address, to which it
                // then adds. It makes no other call before it has a frame.
                let following = self.code.get(index + 1).map(|it| it.effects[0]);
                let gets_pc = machine == Machine::X86
                    && matches!(following, Some(Effect::Set(to, from, 0x100..)) if to == from && to != machine.sp());
                let is_early = frame.sp == Frame::entry(machine).sp && !gets_pc;
                self.stretches.all[stretch].is_suspect |= gets_pc || self.is_doubtful[index];
                let is_misaligned = heights.is_some_and(|(a, b)| (a ^ b) & 15 != 0);
                if !frame.may_call(machine) || is_misaligned || (is_early && start != Start::Entry)
                {
                    self.contradict(stretch, start)?;
                }
                let height = height.filter(|height| height % 16 == 0);
                if self.may_return_to(index + 1) {
                    let (frame, parent, stretch) = (next, stretch, self.stretches.all.len());
                    visits.push_back(Visit {
                        index: index + 1,
                        frame,
                        stretch,
                    });
                    self.stretches.all.push(Stretch {
                        call: index,
                        parent,
                        height,
                        is_confirmed: false,
                        is_suspect: is_bare && self.code[index + 1].flow == Flow::Padding,
                    });
                }
                return Ok(start == Start::Aligned
                    && machine == Machine::X86_64
                    && height.is_some());
            }
        };
        if !goes_on && target.is_none() {
            // The jump leads out of sight. It is a tail call if the frame has been taken down.
            let stretch = &mut self.stretches.all[stretch];
            stretch.is_confirmed |= frame.may_return(machine, start != Start::Entry) == Some(true);
            stretch.is_suspect |= is_bare && !frame.is_outermost;
        }
        let following = Some(index + 1).filter(|&it| goes_on && it < self.code.len());
        for index in [target, following].into_iter().flatten() {
            visits.push_front(Visit {
                index,
                frame: next,
                stretch,
            });
        }
        Ok(makes_record)
    }

    /// Whether the call before `index` may return: it has not been blamed, and is not the last
    /// instruction before another function.
    fn may_return_to(&self, index: usize) -> bool {
        let mut rest = (index..self.code.len()).take(64);
        let next = rest.find(|&it| self.is_entry[it] || self.code[it].flow != Flow::Padding);
        !self.never_returns[index - 1] && next.is_some_and(|next| !self.is_entry[next])
    }
}
