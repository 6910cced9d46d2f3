// SPDX-License-Identifier: MIT OR Apache-2.0

//! The call graph in Graphviz's language. Cheap functions are left out, and colours show the cost.

use crate::report::summary;
use crate::text::{number, percent, shorten};
use crate::{Grouping, Key, Order, View, flat, graph};
use std::io::{self, Write};

/// The default for the least total share of a node, in per cent. An edge needs a fifth as much.
const THRESHOLD: f64 = 0.5;

/// The most nodes in a graph for which the user gave no threshold. Graphviz needs minutes to lay
/// out many more, and nobody can read the result.
const MOST_NODES: usize = 80;

pub(super) fn write(view: &View, threshold: Option<f64>, out: &mut dyn Write) -> io::Result<()> {
    let grouping = Grouping::new(&[Key::Function]);
    let mut rows = flat::sums(view, grouping);
    let all = rows.len();
    let least = threshold.unwrap_or(THRESHOLD);
    rows.retain(|row| view.share(row.total) >= least);
    flat::sort(view, grouping, Order::Total, &mut rows, usize::MAX);
    if threshold.is_none() {
        // Own cost gets extra weight, because the functions in which time is spent matter more than
        // those that it passes through.
        rows.sort_by_key(|row| std::cmp::Reverse(row.own + row.own + row.own + row.total));
        rows.truncate(MOST_NODES);
    }
    let mut shown = vec![false; view.code.routines.len()];
    let subject = summary::subject(view.profile);
    let title = quote(&[
        shorten(&subject, 100).into_owned(),
        summary::total(view),
        format!("{} of {all} functions", rows.len()),
    ]);
    writeln!(
        out,
        r#"digraph profile {{
  graph [label={title}, labelloc=t, fontname=Helvetica];
  node [shape=box, style="filled,rounded", fontname=Helvetica];
  edge [fontname=Helvetica];"#
    )?;
    for row in &rows {
        shown[row.place as usize] = true;
        let routine = view.code.routine(row.place);
        let (total, own) = (view.share(row.total), view.share(row.own));
        let mut lines = vec![
            shorten(&routine.name, 60).into_owned(),
            shorten(view.code.file_name(routine.file), 40).into_owned(),
            format!("{} total, {} self", percent(total), percent(own)),
        ];
        lines.extend(calls(view, row.own.count));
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
    let wanted = |caller: Option<u32>, callee| caller.is_some_and(is_shown) && is_shown(callee);
    for edge in graph::edges(view, wanted) {
        let share = view.share(edge.weight);
        let kept = share >= view.noise_floor(least / 5.0);
        let Some(caller) = edge.caller.filter(|_| kept) else {
            continue;
        };
        let mut lines = vec![format!(" {}", percent(share))];
        lines.extend(calls(view, edge.weight.count).map(|calls| format!(" {calls}")));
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

/// Words `count` as a number of calls, or returns `None` if `view` counts something else.
fn calls(view: &View<'_>, count: u64) -> Option<String> {
    let plural = if count == 1 { "" } else { "s" };
    (view.counts_calls()).then(|| format!("{} call{plural}", number(count)))
}

/// Returns a quoted HSV colour for `share`: blue for 0%, then green and yellow, and red for 100%.
fn heat(share: f64, saturation: f64, value: f64) -> String {
    let hue = 0.62 * (1.0 - (share / 100.0).min(1.0).sqrt());
    format!("\"{hue:.3} {saturation:.3} {value:.3}\"")
}

/// Joins lines of printable text into one quoted label. Graphviz expands both backslash escapes and
/// HTML entities in a label, so both are escaped.
fn quote(lines: &[String]) -> String {
    let escape = |line: &String| {
        let line = line.replace('\\', r"\\").replace('"', "\\\"");
        let line = line.replace('&', "&amp;");
        // Graphviz copies labels into SVG, which cannot hold these two characters.
        line.replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
    };
    let lines = Vec::from_iter(lines.iter().map(escape));
    format!("\"{}\"", lines.join(r"\n"))
}
