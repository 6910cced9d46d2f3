// SPDX-License-Identifier: MIT OR Apache-2.0

//! Follows A64 code through the packets of a trace unit that does not speculate.
//!
//! OpenCSD's own follower fetches and decodes an instruction each time that it runs. This follower
//! decodes each block only once. It also checks the trace against the code as it goes, which
//! exposes a binary that is not the one that was traced.

use super::a64::End;
use super::opencsd::Packet;
use super::walker::Walker;
use crate::flow::{Exit, Flow, Run};
use oxprof_abi::RuntimeAddress;

/// No trace unit remembers more calls than this.
const RETURN_STACK: usize = 16;

/// How far the follower is in finding a sync point, which is an alignment packet and then a
/// trace-info packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Phase {
    /// Waiting for an alignment packet.
    #[default]
    Unaligned,
    /// Waiting for an alignment packet after an invalid packet. The packets until then count as
    /// skipped.
    Damaged,
    /// Waiting for a trace-info packet.
    Aligned,
    /// In sync, so that packets are acted on.
    Following,
}

/// What the follower knows about the address of the next instruction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Position {
    /// The address is unknown until the next address packet.
    #[default]
    Lost,
    /// The address is unknown because the trace contradicted the code. The atoms until the next
    /// address packet count as skipped.
    Contradicted,
    /// The address was worked out from the code, so an address packet must agree with it.
    Reached(RuntimeAddress),
    /// The address came from the trace. A different address packet may follow, and is a gap rather
    /// than a contradiction.
    Given(RuntimeAddress),
    /// An exception was taken at this address. The next address packet may lead anywhere.
    Interrupted(RuntimeAddress),
    /// An indirect branch was taken, and its target is yet to come.
    Branching,
}

/// The state of following one lane's packets. The runs that result go to the [`Walker`].
#[derive(Default)]
pub struct Follower {
    lane: usize,
    /// Whether WFI and WFE have atoms.
    waits: bool,
    uses_return_stack: bool,
    phase: Phase,
    position: Position,
    /// Set after an exception packet, whose address comes next and says where the exception returns
    /// to. The value is true if that address is also the target of the preceding branch.
    exception: Option<bool>,
    /// A copy of the trace unit's return stack, the latest call last.
    returns: Vec<RuntimeAddress>,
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

    /// The address of the next instruction, if that is known.
    pub fn next(&self) -> Option<RuntimeAddress> {
        match self.position {
            Position::Reached(address) | Position::Given(address) => Some(address),
            _ => None,
        }
    }

    /// Forgets the position and waits for a sync point, because the next packet does not continue
    /// the previous ones.
    pub fn reset<F: Flow>(&mut self, walker: &mut Walker<'_, F>) {
        self.lose(walker);
        self.phase = Phase::Unaligned;
    }

    /// Acts on the lane's next packet.
    #[inline]
    pub fn packet<F: Flow>(&mut self, walker: &mut Walker<'_, F>, packet: Packet) {
        walker.diagnostics.packets += 1;
        match (self.phase, packet) {
            (Phase::Following, Packet::Atoms { bits, count }) if self.exception.is_none() => {
                walker.diagnostics.skipped += u64::from(self.position == Position::Contradicted);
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
            (Phase::Damaged, _) => walker.diagnostics.skipped += 1,
            _ => {}
        }
    }

    /// Acts on a packet other than ordinary atoms, while in sync.
    fn follow<F: Flow>(&mut self, walker: &mut Walker<'_, F>, packet: Packet) {
        match packet {
            Packet::Info => {
                walker.diagnostics.in_sync += 1;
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
                walker.diagnostics.overflows += 1;
                self.reset(walker);
            }
            Packet::Discard => self.reset(walker),
            // Atoms reach this place only if they come where an exception's address should.
            Packet::Bad | Packet::Atoms { .. } => {
                walker.diagnostics.damaged += 1;
                walker.diagnostics.skipped += 1;
                self.lose(walker);
                self.phase = Phase::Damaged;
            }
            Packet::Alignment | Packet::Other => {}
        }
    }

    /// Forgets the position, and reports a gap.
    fn lose<F: Flow>(&mut self, walker: &mut Walker<'_, F>) {
        self.position = Position::Lost;
        self.exception = None;
        self.returns.clear();
        walker.gap(self.lane);
    }

    /// Reports that the trace says something that the code cannot do, and forgets the position.
    #[cold]
    fn contradict<F: Flow>(&mut self, walker: &mut Walker<'_, F>) {
        walker.contradiction(self.lane);
        self.lose(walker);
        self.position = Position::Contradicted;
    }

    /// Acts on an address packet.
    fn address<F: Flow>(&mut self, walker: &mut Walker<'_, F>, address: RuntimeAddress) {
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

    /// The address of the next instruction, for a packet that needs it. If an indirect branch has
    /// had no address packet, it must be a return that the trace unit predicted.
    #[inline]
    fn here<F: Flow>(&mut self, walker: &mut Walker<'_, F>) -> Option<RuntimeAddress> {
        match self.position {
            Position::Reached(at) | Position::Given(at) | Position::Interrupted(at) => Some(at),
            Position::Lost | Position::Contradicted => None,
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

    /// Reports the instructions before `address`, at which an exception was taken. They must be in
    /// the current block, because a branch would have had an atom.
    fn run_until<F: Flow>(&mut self, walker: &mut Walker<'_, F>, address: RuntimeAddress) {
        let Some(start) = self.here(walker).filter(|&start| start != address) else {
            return;
        };
        let Some((site, block)) = walker.block(self.lane, start, self.waits) else {
            return self.lose(walker);
        };
        match u32::try_from(address.0.wrapping_sub(start.0) / 4) {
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

    /// Acts on a source-address packet of an ETE, which says that the branch at `source` was taken
    /// and that no branch before it was.
    fn source<F: Flow>(&mut self, walker: &mut Walker<'_, F>, source: RuntimeAddress) {
        let start = self.here(walker).unwrap_or(source);
        self.position = Position::Given(start);
        while let Some(start) = self.next() {
            let Some((_, block)) = walker.block(self.lane, start, self.waits) else {
                return self.lose(walker);
            };
            let last = RuntimeAddress(
                start
                    .0
                    .saturating_add(4 * u64::from(block.instructions - 1)),
            );
            if last > source {
                return self.contradict(walker);
            }
            self.atom(walker, last == source);
            if last == source {
                return;
            }
        }
    }

    /// Reports the block at the current position, and moves on as its last branch was `taken` or
    /// not.
    #[inline(always)]
    fn atom<F: Flow>(&mut self, walker: &mut Walker<'_, F>, taken: bool) {
        let Some(start) = self.here(walker) else {
            return;
        };
        let Some((site, block)) = walker.block(self.lane, start, self.waits) else {
            return self.lose(walker);
        };
        let size = 4 * i64::from(block.instructions);
        let at = |distance| RuntimeAddress(start.0.wrapping_add_signed(distance));
        let next = at(size);
        let target = |reach: i32| Position::Reached(at(size - 4 + i64::from(reach)));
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
