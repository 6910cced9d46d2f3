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
use crate::walk::{Nesting, Step, walk};
use crate::{Grouping, IndexSet, Key, View, Weight};
use oxprof_profile::text::printable;
use oxprof_profile::{ProcessId, Unit};
use rustc_hash::FxHashMap;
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

impl Cost {
    fn add(&mut self, other: Self) {
        self.calls = self.calls.saturating_add(other.calls);
        self.weight += other.weight;
    }
}

/// Sums `view` by position. The result is sorted by function, as the file must be.
fn costs(view: &View<'_>) -> Vec<(Position, Cost)> {
    let program_of = Grouping::new(&[Key::Program]).tasks(view);
    let (mut costs, mut by_program) = (Vec::new(), FxHashMap::<Position, Cost>::default());
    let mut add = |program, at: Option<Frame>, callee, calls: u64, weight| {
        let cost = Cost { calls, weight };
        match at {
            Some(at) => costs.push(((Function::Routine(at.routine), Some(at.line), callee), cost)),
            None => by_program
                .entry((Function::Program(program), None, callee))
                .or_default()
                .add(cost),
        }
    };
    for entry in view.entries {
        let program = program_of(view.context(entry).thread, None).process;
        let callee = view.layout.root(entry).frame.routine;
        add(
            program,
            None,
            Some(callee),
            entry.weight.count,
            entry.weight,
        );
    }
    let mut nesting = Nesting::default();
    walk(view, view.entries, |step, call| {
        let (callee, total) = (call.frame.routine, call.total);
        let outermost = nesting.ends_outermost(step, callee as usize);
        if step == Step::Leave && call.caller.is_some() {
            let weight = if outermost { total } else { Weight::default() };
            add(None, call.caller, Some(callee), total.count, weight);
        }
        if !call.own.is_zero() {
            add(None, Some(call.frame), None, 0, call.own);
        }
    });
    for arc in view.arcs {
        let frame = |location| view.code.all_frames(location)[0];
        let (caller, callee) = (arc.caller.map(frame), frame(arc.callee));
        let (program, total) = (program_of(arc.thread, None).process, Weight::total(arc));
        add(program, caller, Some(callee.routine), arc.calls, total);
        add(program, Some(callee), None, 0, Weight::own(arc));
    }
    costs.extend(by_program);
    costs.sort_unstable_by_key(|it| it.0);
    costs.dedup_by(|next, first| (next.0 == first.0).then(|| first.1.add(next.1)).is_some());
    costs
}

/// A name in the format's compressed spelling: `(1) name` the first time, and `(1)` after that.
struct Compressed(u32, Option<String>);

impl Compressed {
    /// `known` holds the names of the same kind that were spelt before.
    fn new(known: &mut IndexSet<String>, name: &str) -> Self {
        match known.get_index_of(name) {
            Some(index) => Self(index as u32 + 1, None),
            None => Self(
                known.insert_full(name.into()).0 as u32 + 1,
                Some(name.into()),
            ),
        }
    }
}

impl std::fmt::Display for Compressed {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self(number, None) => write!(out, "({number})"),
            Self(number, Some(name)) => write!(out, "({number}) {name}"),
        }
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
    // The numbers of the object, the source and the name of each routine that has been spelt.
    let mut numbers = vec![None::<[u32; 3]>; code.routines.len()];
    let mut refer = |function| {
        let known = match function {
            Function::Routine(index) => &mut numbers[index as usize],
            Function::Program(_) => &mut None,
        };
        if let Some(numbers) = known {
            return numbers.map(|number| Compressed(number, None));
        }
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
        let spelt = [
            Compressed::new(&mut objects, &object),
            Compressed::new(&mut sources, if source.is_empty() { "???" } else { source }),
            Compressed::new(&mut names, &name),
        ];
        *known = Some(spelt.each_ref().map(|it| it.0));
        spelt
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
            let [object, source, name] = refer(function);
            writeln!(out, "\nob={object}\nfl={source}\nfn={name}")?;
        }
        if let Some(callee) = callee {
            let [object, source, name] = refer(Function::Routine(callee));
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
