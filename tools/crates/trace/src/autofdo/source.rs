// SPDX-License-Identifier: MIT OR Apache-2.0

//! The profile as compilers see it: counts by function, inlined call and line.
//!
//! A line's count is that of its most executed instruction. Where a compiler made several
//! functions of one, their counts are added.

use super::counts::Coverage;
use super::dwarf::{Function, Line, Producer, Scope};
use super::{Format, discriminator};
use oxprof_profile::BString;
use std::collections::BTreeMap;

/// The bodies of the functions that ran, by name.
pub type Source = BTreeMap<BString, Body>;

/// A line, counted from its function's first so that edits elsewhere do not move it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub line: u16,
    pub discriminator: u32,
}

/// A function, or one inlined copy of it.
#[derive(Debug, Default)]
pub struct Body {
    /// How often it was called. Only counted if it was not inlined.
    pub entries: u64,
    /// Bytes of code executed, with those of inlined calls.
    pub total: u64,
    pub lines: BTreeMap<Position, Count>,
    pub inlined: BTreeMap<(Position, BString), Body>,
}

#[derive(Debug, Default)]
pub struct Count {
    pub count: u64,
    /// What was called from the line, and how often.
    pub calls: BTreeMap<BString, u64>,
}

impl Body {
    fn add(&mut self, other: Self) {
        add(&mut self.entries, other.entries);
        add(&mut self.total, other.total);
        for (position, theirs) in other.lines {
            let ours = self.lines.entry(position).or_default();
            add(&mut ours.count, theirs.count);
            for (callee, count) in theirs.calls {
                add(ours.calls.entry(callee).or_default(), count);
            }
        }
        for (call, body) in other.inlined {
            self.inlined.entry(call).or_default().add(body);
        }
    }

    /// Calls `visit` with this body and each that is inlined in it, at any depth.
    pub fn visit<'a>(&'a self, visit: &mut impl FnMut(&'a Self)) {
        visit(self);
        self.inlined.values().for_each(|body| body.visit(visit));
    }
}

fn add(sum: &mut u64, count: u64) {
    *sum = sum.saturating_add(count);
}

/// What the binary says beside its debug information.
pub struct Program<'a> {
    pub format: Format,
    /// It was built with LLVM's flow-sensitive discriminators.
    pub flow_sensitive: bool,
    /// Whether the instruction at an address is a call.
    pub is_call: &'a dyn Fn(u64) -> bool,
}

pub fn build(functions: &[Function], coverage: &Coverage, program: &Program<'_>) -> Source {
    // A jump back to a function's own first instruction is a loop, and the way from one half of a
    // split function to the other is no call either.
    let entries_of = |function: &'_ Function| {
        let holds = |it: &Function, from| it.pieces.iter().any(|it| it.addresses.contains(&from));
        let is_loop = |from| !(program.is_call)(from) && holds(function, from);
        let mut halves = Vec::new();
        if function.is_part {
            let name = &function.scopes[0].name;
            halves.extend(functions.iter().filter(|it| it.scopes[0].name == *name));
        }
        let is_within = |from| is_loop(from) || halves.iter().any(|it| holds(it, from));
        let arrivals = coverage.arrivals(function.entry).iter().copied();
        let calls = arrivals.filter(|(from, _)| !from.is_some_and(is_within));
        calls.collect::<Vec<_>>()
    };
    let mut bodies: Vec<Body> = functions.iter().map(|_| Body::default()).collect();
    let mut calls = BTreeMap::<u64, BTreeMap<u64, (&BString, u64)>>::new();
    for (function, body) in functions.iter().zip(&mut bodies) {
        for (from, count) in entries_of(function) {
            add(&mut body.entries, count);
            if let Some(from) = from.filter(|_| !function.is_part) {
                let callee = (&function.scopes[0].name, count);
                let targets = calls.entry(from).or_default();
                targets.entry(function.entry).or_insert(callee);
            }
        }
    }
    let mut source = Source::new();
    for (function, mut body) in functions.iter().zip(bodies) {
        for piece in &function.pieces {
            let Some(path) = path(function, piece.scope, piece.line, program) else {
                continue;
            };
            let (mut most, mut total) = (0, 0);
            for (bytes, count) in coverage.parts(piece.addresses.clone()) {
                most = count.max(most);
                add(&mut total, count.saturating_mul(bytes));
            }
            let mut body = &mut body;
            add(&mut body.total, total);
            for call in path.calls.into_iter().rev() {
                body = body.inlined.entry(call).or_default();
                add(&mut body.total, total);
            }
            let line = body.lines.entry(path.position).or_default();
            line.count = line.count.max(most.saturating_mul(path.copies.into()));
            let sources = calls.range(piece.addresses.clone());
            for &(callee, count) in sources.flat_map(|(_, targets)| targets.values()) {
                add(line.calls.entry(callee.clone()).or_default(), count);
            }
        }
        if !body.lines.is_empty() || !body.inlined.is_empty() {
            let name = function.scopes[0].name.clone();
            source.entry(name).or_default().add(body);
        }
    }
    source
}

fn is_described(scope: &Scope) -> bool {
    scope.first_line != 0 && !scope.name.is_empty()
}

/// The percentage of the executed bytes that [`build`] leaves out for want of a function's name or
/// first line, and the function that has most of them.
pub fn left_out<'a>(functions: &'a [Function], coverage: &Coverage) -> Option<(u64, &'a BString)> {
    let (mut all, mut missing) = (0, BTreeMap::new());
    for function in functions {
        for piece in &function.pieces {
            let caller = |scope: &&Scope| Some(&function.scopes[scope.call?.0]);
            let mut scopes = std::iter::successors(Some(&function.scopes[piece.scope]), caller);
            let culprit = scopes.find(|scope| !is_described(scope));
            for (bytes, count) in coverage.parts(piece.addresses.clone()) {
                let work = u128::from(bytes) * u128::from(count);
                all += work;
                if let Some(scope) = culprit {
                    *missing.entry(&scope.name).or_insert(0) += work;
                }
            }
        }
    }
    let percent = (missing.values().sum::<u128>().saturating_mul(100)).checked_div(all)?;
    Some((percent as u64, missing.into_iter().max_by_key(|it| it.1)?.0))
}

/// The way to a line.
struct Path {
    /// The inlined calls, innermost first.
    calls: Vec<(Position, BString)>,
    position: Position,
    /// How many passes through the source one pass through the code stands for.
    copies: u32,
}

/// `None` if the line, or a function on the way to it, is not described.
fn path(function: &Function, scope: usize, line: Line, program: &Program<'_>) -> Option<Path> {
    let place = |scope: usize, line: Line| {
        let scope = &function.scopes[scope];
        let decoded = decode(line.discriminator, function.producer, program);
        let position = Position {
            line: line.number.wrapping_sub(scope.first_line) as u16,
            discriminator: decoded.base,
        };
        is_described(scope).then_some((position, decoded.copies))
    };
    // clang gives line 0 to what it has merged, and looks that up like any other.
    let has_line = line.number != 0 || program.format == Format::Llvm;
    let (position, copies) = place(scope, line).filter(|_| has_line)?;
    let mut calls = Vec::new();
    let mut scope = &function.scopes[scope];
    while let Some((caller, line)) = scope.call {
        calls.push((place(caller, line)?.0, scope.name.clone()));
        scope = &function.scopes[caller];
    }
    Some(Path {
        calls,
        position,
        copies,
    })
}

fn decode(raw: u32, producer: Producer, program: &Program<'_>) -> discriminator::Decoded {
    use discriminator::{Decoded, gcc, llvm};
    let plain = |base| Decoded { base, copies: 1 };
    match (producer, program.format) {
        (Producer::Llvm, Format::Llvm) if program.flow_sensitive => plain(raw),
        (Producer::Llvm, _) => llvm(raw),
        // clang reads what it is given as its own, and so does llvm-profgen.
        (_, Format::Llvm) => plain(llvm(raw).base),
        (Producer::Gcc(16..), _) => gcc(raw),
        _ => plain(raw & 0xffff),
    }
}
