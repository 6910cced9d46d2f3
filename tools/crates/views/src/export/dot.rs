// SPDX-License-Identifier: MIT OR Apache-2.0

//! The call graph for Graphviz, pruned and coloured by heat.

use crate::report::summary;
use crate::text::{number, percent, shorten};
use crate::{Grouping, Key, Order, View, flat, graph};
use std::io::{self, Write};

/// In per cent of the whole, for nodes. Edges may have a fifth of it.
const THRESHOLD: f64 = 0.5;

/// Without a given threshold. Graphviz needs minutes for many more, and nobody can read them.
const MOST_NODES: usize = 80;

pub(super) fn write(
    view: &View<'_>,
    threshold: Option<f64>,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut rows = flat::rows(view, Grouping::new(&[Key::Function]), Order::Total);
    let all = rows.len();
    let least = threshold.unwrap_or(THRESHOLD);
    rows.retain(|row| view.share(row.total) >= least);
    if threshold.is_none() {
        // Where time is spent matters more than what it passes through.
        rows.sort_by_key(|row| std::cmp::Reverse(row.own + row.own + row.own + row.total));
        rows.truncate(MOST_NODES);
    }
    let mut shown = vec![false; view.code.routines.len()];
    let subject = summary::subject(view.profile);
    let title = [
        shorten(&subject, 100).into_owned(),
        summary::total(view),
        format!("{} of {all} functions", rows.len()),
    ];
    writeln!(out, "digraph profile {{")?;
    writeln!(
        out,
        "  graph [label={}, labelloc=t, fontname=Helvetica];",
        quote(&title)
    )?;
    writeln!(
        out,
        "  node [shape=box, style=\"filled,rounded\", fontname=Helvetica];"
    )?;
    writeln!(out, "  edge [fontname=Helvetica];")?;
    for row in &rows {
        shown[row.place as usize] = true;
        let routine = view.code.routine(row.place);
        let (total, own) = (view.share(row.total), view.share(row.own));
        let mut lines = vec![
            shorten(&routine.name, 60).into_owned(),
            shorten(view.code.file_name(routine.file), 40).into_owned(),
            format!("{} total, {} self", percent(total), percent(own)),
        ];
        lines.extend(view.has_arcs().then(|| calls(row.own.count)));
        writeln!(
            out,
            "  n{} [label={}, fontsize={:.0}, color={}, fillcolor={}];",
            row.place,
            quote(&lines),
            12.0 + 1.4 * own.sqrt(),
            heat(total, 0.9, 0.7),
            heat(total, 0.15 + 0.004 * total.min(100.0), 1.0),
        )?;
    }
    let is_shown = |routine: u32| shown[routine as usize];
    for edge in graph::edges(view, |caller, callee| {
        caller.is_some_and(is_shown) && is_shown(callee)
    }) {
        let share = view.share(edge.weight);
        let Some(caller) = edge
            .caller
            .filter(|_| view.has_arcs() || share >= least / 5.0)
        else {
            continue;
        };
        let mut lines = vec![format!(" {}", percent(share))];
        lines.extend(
            view.has_arcs()
                .then(|| format!(" {}", calls(edge.weight.count))),
        );
        writeln!(
            out,
            "  n{caller} -> n{} [label={}, color={}, penwidth={:.1}, weight={:.0}];",
            edge.callee,
            quote(&lines),
            heat(share, 0.9, 0.7),
            1.0 + share.min(100.0) / 25.0,
            1.0 + share.min(100.0),
        )?;
    }
    writeln!(out, "}}")
}

fn calls(count: u64) -> String {
    format!(
        "{} call{}",
        number(count),
        if count == 1 { "" } else { "s" }
    )
}

/// From blue for nothing, through green and yellow, to red for everything.
fn heat(share: f64, saturation: f64, value: f64) -> String {
    let hue = 0.62 * (1.0 - (share / 100.0).min(1.0).sqrt());
    format!("\"{hue:.3} {saturation:.3} {value:.3}\"")
}

/// Lines of printable text as one label. Graphviz expands both escapes and HTML entities in those.
fn quote(lines: &[String]) -> String {
    let escape = |line: &String| {
        let line = line
            .replace('\\', r"\\")
            .replace('"', "\\\"")
            .replace('&', "&amp;");
        line.replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
    };
    format!(
        "\"{}\"",
        lines.iter().map(escape).collect::<Vec<_>>().join(r"\n")
    )
}
