// SPDX-License-Identifier: MIT OR Apache-2.0

//! The callgrind format, with source files and lines.
//!
//! Readers of this format take a function's total cost to be the sum of the calls to it, which has
//! two consequences. Each program gets a made-up function that calls its outermost frames, so that
//! those have a total too. And if a stack has several calls to one function, only the outermost
//! call carries the cost, so that recursion does not count a sample twice.

use super::labels::Labels;
use crate::code::Frame;
use crate::group::name;
use crate::report::summary;
use crate::tally::Entry;
use crate::walk::{self, Nesting, Step, walk};
use crate::{Grouping, IndexSet, Key, View, Weight};
use oxprof_profile::text::printable;
use oxprof_profile::{ProcessId, Unit};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::io::{self, Write};

/// A function of the exported file.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Function {
    /// The made-up caller of a program's outermost frames.
    Program(Option<ProcessId>),
    Routine(u32),
}

/// Where a cost arises: a function, the index of a [`Line`](crate::code::Line) in it, and the
/// routine that is called there. Without a routine, the cost is the line's own.
type Position = (Function, Option<u32>, Option<u32>);

#[derive(Clone, Copy, Default)]
struct Cost {
    /// The number of calls. Samples do not tell it, so the number of samples stands in.
    calls: u64,
    weight: Weight,
}

/// Sums `view` by position. The result is sorted by function, as the file must be.
fn costs(view: &View<'_>) -> BTreeMap<Position, Cost> {
    let program_of = Grouping::new(&[Key::Program]).tasks(view);
    let mut costs = FxHashMap::<Position, Cost>::default();
    let mut add = |program, at: Option<Frame>, callee, calls: u64, weight| {
        let position = match at {
            Some(frame) => (Function::Routine(frame.routine), Some(frame.line), callee),
            None => (Function::Program(program), None, callee),
        };
        let cost = costs.entry(position).or_default();
        cost.calls = cost.calls.saturating_add(calls);
        cost.weight += weight;
    };
    let mut nesting = Nesting::default();
    let program = |entry: &Entry| program_of(view.context(entry).thread, None).process;
    for (program, entries) in walk::split(view, program) {
        walk(view, entries, |step, call| {
            let (callee, total) = (call.frame.routine, call.total);
            let outermost = nesting.ends_outermost(step, callee as usize);
            if step == Step::Leave {
                let weight = if outermost { total } else { Weight::default() };
                add(program, call.caller, Some(callee), total.count, weight);
            }
            if !call.own.is_zero() {
                add(program, Some(call.frame), None, 0, call.own);
            }
        });
    }
    for arc in view.arcs {
        let frame = |location| view.code.all_frames(location)[0];
        let (caller, callee) = (arc.caller.map(frame), frame(arc.callee));
        let (program, total) = (program_of(arc.thread, None).process, Weight::total(arc));
        add(program, caller, Some(callee.routine), arc.calls, total);
        add(program, Some(callee), None, 0, Weight::own(arc));
    }
    costs.into_iter().collect()
}

/// Spells `name` in the format's compressed way: as `(1) name` the first time, and as `(1)` after
/// that. `known` holds the names of the same kind that were spelt before.
fn compress(known: &mut IndexSet<String>, name: &str) -> String {
    match known.get_index_of(name) {
        Some(index) => format!("({})", index + 1),
        None => format!("({}) {name}", known.insert_full(name.to_owned()).0 + 1),
    }
}

/// Returns, for each routine, the index of its source file and the lowest line seen in that file.
///
/// A routine can have lines in several files, but readers would split it in two if the export said
/// so. It therefore gets the first file seen, and its lines in other files are written as 0.
fn definitions(view: &View<'_>) -> Vec<(u32, u32)> {
    let mut definitions = vec![(0, 0); view.code.routines.len()];
    let lines = view.code.lines.iter();
    for line in lines.filter(|line| line.source != 0 && line.number != 0) {
        let (source, number) = &mut definitions[line.routine as usize];
        if *source == 0 || (*source == line.source && line.number < *number) {
            (*source, *number) = (line.source, line.number);
        }
    }
    definitions
}

pub(super) fn write(view: &View<'_>, out: &mut dyn Write) -> io::Result<()> {
    let (code, labels, definitions) = (view.code, Labels::global(view), definitions(view));
    let source_of = |routine: u32| definitions[routine as usize].0;
    let [mut objects, mut sources, mut names] = Default::default();
    let mut refer = |function| {
        let (object, source, name) = match function {
            Function::Program(id) => {
                let program = id.map(|id| name(&view.profile.processes[id].name));
                let name = format!("[process {}]", program.unwrap_or_default());
                ("???".into(), "", name.into())
            }
            Function::Routine(index) => (
                printable(&view.profile.files[code.routine(index).file].path),
                code.source(source_of(index)),
                labels.of(None, index),
            ),
        };
        let source = compress(&mut sources, if source.is_empty() { "???" } else { source });
        let object = compress(&mut objects, &object);
        (object, source, compress(&mut names, &name))
    };
    // The format has its own field for calls, so only a count of samples needs a column.
    let count_column = (!view.counts_calls()).then_some("Samples ");
    let figures = |weight: Weight| match count_column {
        Some(_) => format!("{} {}", weight.count, weight.cost),
        None => weight.cost.to_string(),
    };
    let unit = match view.event.unit {
        Unit::Nanoseconds => "Nanoseconds",
        Unit::Count => "Events",
    };
    let event = printable(view.event.name.as_bytes());
    writeln!(out, "# callgrind format\nversion: 1\ncreator: oxprof")?;
    writeln!(out, "cmd: {}", summary::subject(view.profile))?;
    writeln!(out, "desc: Event: {event}\npositions: line")?;
    writeln!(out, "events: {}{unit}", count_column.unwrap_or_default())?;
    writeln!(out, "summary: {}", figures(view.whole))?;
    let mut current = None;
    for ((function, line, callee), cost) in costs(view) {
        if current.replace(function) != Some(function) {
            let (object, source, name) = refer(function);
            writeln!(out, "\nob={object}\nfl={source}\nfn={name}")?;
        }
        if let Some(callee) = callee {
            let (object, source, name) = refer(Function::Routine(callee));
            writeln!(out, "cob={object}")?;
            // `cfi=` is left out within one file. callgrind_annotate shortens the paths in `fl=`
            // but not those in `cfi=`, and would list the callee under both.
            if !matches!(function, Function::Routine(it) if source_of(it) == source_of(callee)) {
                writeln!(out, "cfi={source}")?;
            }
            // The count is at least 1, because readers take the cost after `calls=0` for the
            // caller's own.
            let (calls, first_line) = (cost.calls.max(1), definitions[callee as usize].1);
            writeln!(out, "cfn={name}\ncalls={calls} {first_line}")?;
        }
        let line = line.map(|line| code.lines[line as usize]);
        let line = line.filter(|line| line.source == source_of(line.routine));
        let number = line.map_or(0, |line| line.number);
        writeln!(out, "{number} {}", figures(cost.weight))?;
    }
    Ok(())
}
