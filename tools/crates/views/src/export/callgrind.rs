// SPDX-License-Identifier: MIT OR Apache-2.0

//! The callgrind format, with source files and lines.
//!
//! Its readers take a function's total to be the sum of the calls to it. So each program gets a
//! function that calls its outermost frames, and of the calls to one function on one stack, only
//! the outermost carries the cost.

use super::labels::Labels;
use crate::code::Site;
use crate::data::{own_weight, total_weight};
use crate::group::name;
use crate::report::summary;
use crate::{Grouping, Key, View, Weight};
use oxprof_profile::text::printable;
use oxprof_profile::{ProcessId, Unit};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::io::{self, Write};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Owner {
    Program(Option<ProcessId>),
    Routine(u32),
}

/// A function, an index of [`Code::lines`](crate::Code), and the routine that it calls there.
type Position = (Owner, Option<u32>, Option<u32>);

#[derive(Clone, Copy, Default)]
struct Cost {
    calls: u64,
    weight: Weight,
}

fn costs(view: &View<'_>) -> BTreeMap<Position, Cost> {
    let program_of = Grouping::new(&[Key::Program]).tasks(view);
    let mut costs = FxHashMap::<Position, Cost>::default();
    let mut add = |thread, site: Option<Site>, callee, calls: u64, weight| {
        let program = || Owner::Program(program_of(thread, None).process);
        let owner = site.map_or_else(program, |site| Owner::Routine(site.routine));
        let cost = costs
            .entry((owner, site.map(|site| site.line), callee))
            .or_default();
        cost.calls = cost.calls.saturating_add(calls);
        cost.weight += weight;
    };
    let mut latest = vec![usize::MAX; view.code.routines.len()];
    let mut frames = Vec::new();
    for (index, entry) in view.entries.iter().enumerate() {
        let (thread, mut caller) = (view.context(entry).thread, None);
        frames.extend(view.frames(entry.stack));
        while let Some(site) = frames.pop() {
            let outermost = std::mem::replace(&mut latest[site.routine as usize], index) != index;
            let weight = if outermost {
                entry.weight
            } else {
                Weight::default()
            };
            add(
                thread,
                caller,
                Some(site.routine),
                entry.weight.count,
                weight,
            );
            caller = Some(site);
        }
        add(thread, caller, None, 0, entry.weight);
    }
    for arc in view.arcs {
        let site = |location| view.code.all_sites(location)[0];
        let callee = site(arc.callee);
        add(
            arc.thread,
            arc.caller.map(site),
            Some(callee.routine),
            arc.calls,
            total_weight(arc),
        );
        add(arc.thread, Some(callee), None, 0, own_weight(arc));
    }
    costs.into_iter().collect()
}

/// Spells each name out once, and as a number after that.
#[derive(Default)]
struct Names(FxHashMap<String, usize>);

impl Names {
    fn refer(&mut self, name: &str) -> String {
        if let Some(number) = self.0.get(name) {
            return format!("({number})");
        }
        let number = self.0.len() + 1;
        self.0.insert(name.to_owned(), number);
        format!("({number}) {name}")
    }
}

pub(super) fn write(view: &View<'_>, out: &mut dyn Write) -> io::Result<()> {
    let (code, labels) = (view.code, Labels::global(view));
    // A function's source file and the first line seen of it. Readers split a function that has two.
    let mut homes = vec![(0, 0); code.routines.len()];
    for line in code
        .lines
        .iter()
        .filter(|line| line.source != 0 && line.number != 0)
    {
        let home = &mut homes[line.routine as usize];
        if home.0 == 0 || (home.0 == line.source && line.number < home.1) {
            *home = (line.source, line.number);
        }
    }
    let (mut objects, mut sources, mut functions) = <(Names, Names, Names)>::default();
    let mut refer = |owner| {
        let (object, source, function) = match owner {
            Owner::Program(id) => {
                let program = id.map(|id| name(&view.profile.processes[id].name));
                (
                    "???".into(),
                    "",
                    format!("[process {}]", program.unwrap_or_default()).into(),
                )
            }
            Owner::Routine(index) => (
                printable(&view.profile.files[code.routine(index).file].path),
                &*code.sources[homes[index as usize].0 as usize],
                labels.of(None, index),
            ),
        };
        let source = if source.is_empty() { "???" } else { source };
        (
            objects.refer(&object),
            sources.refer(source),
            functions.refer(&function),
        )
    };
    let figures = |weight: Weight| match view.has_arcs() {
        true => weight.cost.to_string(),
        false => format!("{} {}", weight.count, weight.cost),
    };
    let unit = match view.event.unit {
        Unit::Nanoseconds => "Nanoseconds",
        Unit::Count => "Events",
    };
    writeln!(out, "# callgrind format\nversion: 1\ncreator: oxprof")?;
    writeln!(out, "cmd: {}", summary::subject(view.profile))?;
    writeln!(
        out,
        "desc: Event: {}\npositions: line",
        printable(view.event.name.as_bytes())
    )?;
    writeln!(
        out,
        "events: {}{unit}",
        if view.has_arcs() { "" } else { "Samples " }
    )?;
    writeln!(out, "summary: {}", figures(view.whole))?;
    let mut current = None;
    for ((owner, line, callee), cost) in costs(view) {
        if current.replace(owner) != Some(owner) {
            let (object, source, function) = refer(owner);
            writeln!(out, "\nob={object}\nfl={source}\nfn={function}")?;
        }
        if let Some(callee) = callee {
            let (object, source, function) = refer(Owner::Routine(callee));
            writeln!(out, "cob={object}")?;
            // callgrind_annotate shortens the paths in `fl=` but not in `cfi=`, and lists both.
            if !matches!(owner, Owner::Routine(it) if homes[it as usize].0 == homes[callee as usize].0)
            {
                writeln!(out, "cfi={source}")?;
            }
            writeln!(out, "cfn={function}")?;
            // Readers take the cost after `calls=0` for the caller's own.
            writeln!(
                out,
                "calls={} {}",
                cost.calls.max(1),
                homes[callee as usize].1
            )?;
        }
        let line = line.map(|line| code.lines[line as usize]);
        let line = line.filter(|line| line.source == homes[line.routine as usize].0);
        writeln!(
            out,
            "{} {}",
            line.map_or(0, |line| line.number),
            figures(cost.weight)
        )?;
    }
    Ok(())
}
