// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the regressions of a comparison, and writes a comparison as Markdown for a pull request.

use super::change::{Change, Scale};
use super::print::{relative, table};
use super::{Comparison, Settings};
use crate::quality::{Quality, run_notes};
use crate::text::{Column, number, shorten};
use std::io::{self, Write};

/// The most regressions that are named.
const MAX_NAMED: usize = 10;

/// Describes each row, and each whole, that has grown by more than `percent` and by more than the noise.
///
/// Growth is measured against the row's own old value. A row that is new is measured against the whole.
pub fn regressions(
    all: &[Comparison<'_>],
    settings: &Settings,
    percent: f64,
) -> Vec<(String, String)> {
    let mut found = Vec::new();
    for comparison in all {
        let (scale, event) = (
            Scale::new(comparison.views, settings.shares),
            &comparison.views[1].event.name,
        );
        let has_grown = |change: &Change| {
            let old = if change.values[0] > 0.0 {
                change.values[0]
            } else {
                scale.whole().values[0]
            };
            !change.noise && change.amount > old * percent / 100.0
        };
        let whole = Some(comparison.whole(settings)).filter(|it| !settings.shares && has_grown(it));
        found.extend(whole.map(|change| (format!("all of {event}"), scale.sentence(&change))));
        let threshold = Some(settings.threshold.unwrap_or(0.1));
        let every_row = Settings {
            threshold,
            limit: Some(usize::MAX),
            ..settings.clone()
        };
        let rows = comparison
            .rows(&every_row)
            .0
            .into_iter()
            .filter(|it| has_grown(&it.change));
        found.extend(rows.map(|row| {
            let name = if row.item.name.is_empty() {
                row.item.file
            } else {
                row.item.name
            };
            (shorten(&name, 200).into(), scale.sentence(&row.change))
        }));
    }
    if found.len() > MAX_NAMED {
        let more = format!("{} more", found.split_off(MAX_NAMED).len());
        found.push((more, "smaller changes".into()));
    }
    found
}

/// `text` as a code span, in which Markdown sees no markup, mention or link. It is also fit for a table.
fn code(text: &str) -> String {
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let (fence, pad) = ("`".repeat(longest + 1), if longest > 0 { " " } else { "" });
    match text {
        "" => String::new(),
        _ => format!(
            "{fence}{pad}{}{pad}{fence}",
            shorten(text, 200).replace('|', "\\|")
        ),
    }
}

pub(super) fn markdown(
    all: &[Comparison<'_>],
    settings: &Settings,
    out: &mut dyn Write,
) -> io::Result<()> {
    if let Some(percent) = settings.fail_above {
        let found = regressions(all, settings, percent);
        let verdict = if found.is_empty() {
            "No regression"
        } else {
            "Regression"
        };
        writeln!(out, "### {verdict} above {percent}%\n")?;
        for (name, change) in &found {
            writeln!(out, "- {}: {change}", code(name))?;
        }
        write!(out, "{}", if found.is_empty() { "" } else { "\n" })?;
    }
    for comparison in all {
        let (costs, whole) = (
            Scale::new(comparison.views, false),
            comparison.whole(settings),
        );
        let [old, new] = whole.values.map(|it| costs.value(it));
        let noise = if whole.noise {
            ", within the noise"
        } else {
            ""
        };
        let ([before, after], event) = (costs.runs, code(&comparison.views[1].event.name));
        writeln!(
            out,
            "{event}: {old} before and {new} after ({}{noise}). Runs: {before} and {after}.\n",
            relative(&whole)
        )?;
        for (side, view) in ["Old", "New"].iter().zip(&comparison.views) {
            for note in run_notes(view.profile)
                .into_iter()
                .chain(Quality::of(view).notes(view))
            {
                writeln!(out, "> {side}: {}\n", code(&note.to_string()))?;
            }
        }
        let (rows, hidden) = comparison.rows(settings);
        let table = table(comparison, &rows, settings);
        let columns = table.columns.iter().map(|column| match column {
            Column::Figure(heading) => (*heading, "--:"),
            Column::Text(heading) => (*heading, ":--"),
        });
        let (headings, rules): (Vec<_>, Vec<_>) = columns.unzip();
        writeln!(
            out,
            "| {} |\n| {} |",
            headings.join(" | "),
            rules.join(" | ")
        )?;
        for row in &table.rows {
            let cells = row
                .iter()
                .zip(&table.columns)
                .map(|(cell, column)| match column {
                    Column::Figure(_) => cell.text.clone(),
                    Column::Text(_) => code(&cell.text),
                });
            writeln!(out, "| {} |", Vec::from_iter(cells).join(" | "))?;
        }
        if hidden > 0 {
            writeln!(
                out,
                "\n{} smaller changes are left out.",
                number(hidden as u64)
            )?;
        }
        writeln!(out)?;
    }
    Ok(())
}
