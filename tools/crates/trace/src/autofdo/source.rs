// SPDX-License-Identifier: MIT OR Apache-2.0

//! Adds the counts up as compilers want them: by function, inlined call and line.
//!
//! The count of a line is that of its most executed instruction. If the compiler made several
//! copies of a function, such as specialised clones, their counts are added.

use super::counts::Coverage;
use super::dwarf::{Compiler, Function, Line, Scope};
use super::{Format, discriminator};
use oxprof_profile::BString;
use oxprof_symbols::ElfAddress;
use std::collections::BTreeMap;

/// The bodies of the functions that ran, by name.
pub type SourceProfile = BTreeMap<BString, Body>;

/// A line and its discriminator. The line is counted from the first line of its function, so that
/// the profile still fits after edits elsewhere in the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub line: u16,
    pub discriminator: u32,
}

/// A function, or one inlined copy of it.
#[derive(Debug, Default)]
pub struct Body {
    /// How often the function was called. This stays 0 for an inlined copy.
    pub entries: u64,
    /// How many bytes of code were executed, including those of inlined calls.
    pub total: u64,
    pub lines: BTreeMap<Position, Count>,
    /// The inlined calls, by the position of the call and the name of the callee.
    pub inlined: BTreeMap<(Position, BString), Body>,
}

/// How often a line ran.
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

/// What [`build`] must know besides the debug information.
pub struct Program<'a> {
    pub format: Format,
    /// Whether the binary was built with LLVM's flow-sensitive discriminators.
    pub flow_sensitive: bool,
    /// Whether the instruction at an address is a call.
    pub is_call: &'a dyn Fn(ElfAddress) -> bool,
}

/// Makes the profile of `functions` from the counts in `coverage`.
pub fn build(functions: &[Function], coverage: &Coverage, program: &Program<'_>) -> SourceProfile {
    // The branches that call a function. Not every branch to its first instruction does: a jump
    // from within the function is a loop, and a branch between the halves of a split function is no
    // call in the source.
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
    // The callee's name and the count, by the address of the call and then by that of the callee.
    let mut calls = BTreeMap::<ElfAddress, BTreeMap<ElfAddress, (&BString, u64)>>::new();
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
    let mut source = SourceProfile::new();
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

/// Whether DWARF gives the name and the first line of `scope`, without which a compiler cannot look
/// its counts up.
fn is_described(scope: &Scope) -> bool {
    scope.first_line != 0 && !scope.name.is_empty()
}

/// How much [`build`] leaves out because a function lacks its name or its first line. Returns the
/// percentage of all executed bytes, and the name of the function that has most of them.
pub fn left_out<'a>(functions: &'a [Function], coverage: &Coverage) -> Option<(u64, &'a BString)> {
    let (mut all, mut missing) = (0, BTreeMap::new());
    for function in functions {
        for piece in &function.pieces {
            let caller = |scope: &&Scope| Some(&function.scopes[scope.call?.0]);
            let mut scopes = std::iter::successors(Some(&function.scopes[piece.scope]), caller);
            let undescribed = scopes.find(|scope| !is_described(scope));
            for (bytes, count) in coverage.parts(piece.addresses.clone()) {
                let work = u128::from(bytes) * u128::from(count);
                all += work;
                if let Some(scope) = undescribed {
                    *missing.entry(&scope.name).or_insert(0) += work;
                }
            }
        }
    }
    let percent = (missing.values().sum::<u128>().saturating_mul(100)).checked_div(all)?;
    Some((percent as u64, missing.into_iter().max_by_key(|it| it.1)?.0))
}

/// The place of a line in a function's [`Body`], under the inlined calls that lead to it.
struct Path {
    /// The inlined calls, innermost first.
    calls: Vec<(Position, BString)>,
    position: Position,
    /// How many passes through the source one pass through the code stands for.
    copies: u32,
}

/// The path to `line` in the scope number `scope` of `function`. Returns `None` if DWARF does not
/// describe the line, or one of the functions that lead to it.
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
    // clang gives line 0 to code that it has merged from several lines, and looks that line up like
    // any other.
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

/// Decodes a discriminator that `producer` wrote, in the way that the profile's reader expects.
fn decode(raw: u32, producer: Compiler, program: &Program<'_>) -> discriminator::Decoded {
    use discriminator::{Decoded, gcc, llvm};
    let plain = |base| Decoded { base, copies: 1 };
    match (producer, program.format) {
        (Compiler::Llvm, Format::Llvm) if program.flow_sensitive => plain(raw),
        (Compiler::Llvm, _) => llvm(raw),
        // clang and llvm-profgen decode every discriminator as LLVM's, whichever compiler wrote it.
        (_, Format::Llvm) => plain(llvm(raw).base),
        (Compiler::Gcc(16..), _) => gcc(raw),
        _ => plain(raw & 0xffff),
    }
}
