// SPDX-License-Identifier: MIT OR Apache-2.0

//! Follows A64 code through the packets of a trace unit that does not speculate.
//!
//! OpenCSD's own follower fetches and decodes every instruction each time it runs. This one
//! decodes a block once, and checks the trace against the code as it goes.

use super::a64::End;
use super::opencsd::Packet;
use super::walker::Walker;
use crate::flow::{Exit, Flow, Run};

/// No trace unit remembers more calls than this.
const RETURN_STACK: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Phase {
    /// Waiting for an alignment packet.
    #[default]
    Unaligned,
    /// Likewise, after a packet that made no sense.
    Damaged,
    /// Waiting for a trace-info packet.
    Aligned,
    Following,
}

/// Where execution is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Position {
    /// Not known, until the next address.
    #[default]
    Lost,
    /// Likewise, as the trace and the code have disagreed.
    Refuted,
    /// Worked out from the code, so an address packet must agree.
    Reached(u64),
    /// Given by the trace, which may yet give another.
    Given(u64),
    /// Interrupted here. The next address is the handler's.
    Interrupted(u64),
    /// Just past an indirect branch.
    Branching,
}

#[derive(Default)]
pub struct Follower {
    lane: usize,
    waits: bool,
    uses_return_stack: bool,
    phase: Phase,
    position: Position,
    /// The next address is where an exception returns to; `true` if also a branch's target.
    exception: Option<bool>,
    returns: Vec<u64>,
    /// After a trace-info packet, calls are not remembered until an address has come.
    returns_suspended: bool,
}

impl Follower {
    pub fn new(lane: usize, unit: &crate::units::Unit) -> Self {
        Self {
            lane,
            waits: unit.traces_waits(),
            uses_return_stack: unit.has_return_stack(),
            ..Self::default()
        }
    }

    /// Where execution is, if that is known.
    pub fn next(&self) -> Option<u64> {
        match self.position {
            Position::Reached(address) | Position::Given(address) => Some(address),
            _ => None,
        }
    }

    /// Forgets everything, as what comes next does not continue what came before.
    pub fn reset<F: Flow>(&mut self, walker: &mut Walker<'_, F>) {
        self.lose(walker);
        self.phase = Phase::Unaligned;
    }

    #[inline]
    pub fn packet<F: Flow>(&mut self, walker: &mut Walker<'_, F>, packet: Packet) {
        walker.health.packets += 1;
        match (self.phase, packet) {
            (Phase::Following, Packet::Atoms { bits, count }) if self.exception.is_none() => {
                walker.health.skipped += u64::from(self.position == Position::Refuted);
                for n in 0..count.min(32) {
                    self.atom(walker, bits >> n & 1 != 0);
                }
            }
            (Phase::Following, packet) => self.follow(walker, packet),
            (Phase::Aligned, Packet::Info) => {
                self.phase = Phase::Following;
                self.follow(walker, packet);
            }
            (_, Packet::Alignment) => self.phase = Phase::Aligned,
            (Phase::Damaged, _) => walker.health.skipped += 1,
            _ => {}
        }
    }

    fn follow<F: Flow>(&mut self, walker: &mut Walker<'_, F>, packet: Packet) {
        match packet {
            Packet::Info => {
                walker.health.in_sync += 1;
                self.returns.clear();
                self.returns_suspended = true;
                if let Position::Reached(address) = self.position {
                    self.position = Position::Given(address);
                }
            }
            Packet::On => self.lose(walker),
            Packet::Context(context) => walker.context(self.lane, context),
            Packet::Address(address, context) => {
                if let Some(context) = context {
                    walker.context(self.lane, context);
                }
                self.address(walker, address);
            }
            Packet::Source(address) => self.source(walker, address),
            Packet::Exception { at_target } => self.exception = Some(at_target),
            Packet::ExceptionReturn => walker.exception(self.lane, None),
            Packet::Timestamp(ticks) => walker.timestamp(self.lane, ticks),
            Packet::Overflow => {
                walker.health.overflows += 1;
                self.reset(walker);
            }
            Packet::Discard => self.reset(walker),
            // Atoms get here only in place of an exception's address.
            Packet::Bad | Packet::Atoms { .. } => {
                walker.health.damaged += 1;
                walker.health.skipped += 1;
                self.lose(walker);
                self.phase = Phase::Damaged;
            }
            Packet::Alignment | Packet::Other => {}
        }
    }

    fn lose<F: Flow>(&mut self, walker: &mut Walker<'_, F>) {
        self.position = Position::Lost;
        self.exception = None;
        self.returns.clear();
        walker.gap(self.lane);
    }

    #[cold]
    fn contradict<F: Flow>(&mut self, walker: &mut Walker<'_, F>) {
        walker.contradiction(self.lane);
        self.lose(walker);
        self.position = Position::Refuted;
    }

    fn address<F: Flow>(&mut self, walker: &mut Walker<'_, F>, address: u64) {
        self.returns_suspended = false;
        if let Some(at_target) = self.exception.take() {
            if !at_target {
                self.run_until(walker, address);
            }
            walker.exception(self.lane, Some(address));
            self.position = Position::Interrupted(address);
            return;
        }
        match self.position {
            Position::Reached(reached) if reached != address => self.contradict(walker),
            Position::Given(given) if given != address => self.lose(walker),
            _ => {}
        }
        self.position = Position::Given(address);
    }

    /// The next instruction to run. A return that the trace unit predicted has no address packet.
    #[inline]
    fn here<F: Flow>(&mut self, walker: &mut Walker<'_, F>) -> Option<u64> {
        match self.position {
            Position::Reached(at) | Position::Given(at) | Position::Interrupted(at) => Some(at),
            Position::Lost | Position::Refuted => None,
            Position::Branching if self.uses_return_stack => self.returns.pop().or_else(|| {
                self.lose(walker);
                None
            }),
            Position::Branching => {
                self.contradict(walker);
                None
            }
        }
    }

    /// Runs up to where an exception struck, which is before the end of the block.
    fn run_until<F: Flow>(&mut self, walker: &mut Walker<'_, F>, address: u64) {
        let Some(start) = self.here(walker).filter(|&start| start != address) else {
            return;
        };
        let Some((site, block)) = walker.block(self.lane, start, self.waits) else {
            return self.lose(walker);
        };
        match u32::try_from(address.wrapping_sub(start) / 4) {
            Ok(instructions) if (1..block.instructions).contains(&instructions) => {
                let run = Run {
                    start,
                    site,
                    instructions,
                    narrow: 0,
                    exit: Exit::Next,
                };
                walker.run(self.lane, &run);
            }
            _ => self.contradict(walker),
        }
    }

    /// ETE: no branch was taken until the one at `source`.
    fn source<F: Flow>(&mut self, walker: &mut Walker<'_, F>, source: u64) {
        let start = self.here(walker).unwrap_or(source);
        self.position = Position::Given(start);
        while let Some(start) = self.next() {
            let Some((_, block)) = walker.block(self.lane, start, self.waits) else {
                return self.lose(walker);
            };
            let last = start.saturating_add(4 * u64::from(block.instructions - 1));
            if last > source {
                return self.contradict(walker);
            }
            self.atom(walker, last == source);
            if last == source {
                return;
            }
        }
    }

    #[inline(always)]
    fn atom<F: Flow>(&mut self, walker: &mut Walker<'_, F>, taken: bool) {
        let Some(start) = self.here(walker) else {
            return;
        };
        let Some((site, block)) = walker.block(self.lane, start, self.waits) else {
            return self.lose(walker);
        };
        let next = start.wrapping_add(4 * u64::from(block.instructions));
        let target = |reach: i32| Position::Reached(next.wrapping_add_signed(i64::from(reach) - 4));
        let (exit, position) = match (block.end, taken) {
            (End::Conditional(reach), true) => (Exit::Jump, target(reach)),
            (End::Direct(reach, exit), true) => (exit, target(reach)),
            (End::Indirect(exit), true) => (exit, Position::Branching),
            // Some trace units call a branch to the next instruction not taken.
            (End::Conditional(_) | End::Direct(4, _), false) | (End::Pause, _) => {
                (Exit::Next, Position::Reached(next))
            }
            (End::Direct(..) | End::Indirect(_), false) | (End::Undefined, _) => {
                return self.contradict(walker);
            }
        };
        self.position = position;
        if exit == Exit::Call && self.uses_return_stack && !self.returns_suspended {
            if self.returns.len() == RETURN_STACK {
                self.returns.remove(0);
            }
            self.returns.push(next);
        }
        let run = Run {
            start,
            site,
            instructions: block.instructions,
            narrow: 0,
            exit,
        };
        walker.run(self.lane, &run);
    }
}
