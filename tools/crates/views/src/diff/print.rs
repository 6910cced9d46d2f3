// SPDX-License-Identifier: MIT OR Apache-2.0

//! Writes a comparison as text or as JSON.

use super::change::{Change, Scale};
use super::{By, Comparison, Row, Settings};
use crate::quality::{Quality, run_notes};
use crate::report::{JSON_VERSION, summary, with_caveats};
use crate::text::{Cell, Column, Printer, Style, TextTable, duration, number, percent, shorten};
use crate::view::Counted;
use serde_json::{Value, json};
use std::io;

impl Scale<'_> {
    /// Formats one of the values of a [`Change`], as a cost or as a percentage.
    pub fn value(&self, value: f64) -> String {
        if self.shares {
            return percent(value);
        }
        self.views[1].cost(value.round() as u64)
    }

    /// Formats the amount of `change` with its sign, as in `+1.20 s`.
    fn amount(&self, change: &Change) -> String {
        match change.amount {
            0.0 => "0".to_owned(),
            ..0.0 => format!("-{}", self.value(-change.amount)),
            amount => format!("+{}", self.value(amount)),
        }
    }

    /// Describes `change`, as in `+1.20 s (+35%)`, and says so if it is within the noise.
    pub fn sentence(&self, change: &Change) -> String {
        let kind = if self.runs.iter().sum::<u32>() >= 4 {
            ", within the spread of the runs"
        } else {
            ", within sampling noise"
        };
        let noise = change.noise.then_some(kind);
        let (amount, relative) = (self.amount(change), relative(change));
        format!("{amount} ({relative}{})", noise.unwrap_or_default())
    }
}

/// Formats `change` as a percentage of the old value, or as `new` or `gone`.
pub(super) fn relative(change: &Change) -> String {
    match change.relative() {
        _ if change.weights[0].is_zero() => "new".to_owned(),
        _ if change.weights[1].is_zero() => "gone".to_owned(),
        Some(percent) => format!("{percent:+.0}%"),
        None => String::new(),
    }
}

/// Writes, for each event, a summary of both profiles and a table of the changes.
pub(super) fn text(
    all: &[Comparison],
    settings: &Settings,
    printer: &mut Printer,
) -> io::Result<()> {
    for (index, comparison) in all.iter().enumerate() {
        printer.section(index)?;
        for (side, view) in ["Old", "New"].iter().zip(&comparison.views) {
            let mut line = format!("{side}: {}", shorten(&summary::subject(view.profile), 60));
            let wall = summary::wall_time(view.profile).map(duration);
            match view.profile.about.runs {
                0 | 1 => line.extend(wall.map(|wall| format!(", {wall} wall"))),
                runs => line += &format!(", {runs} runs, whose mean is compared"),
            }
            printer.paragraph(Style::Bold, &line)?;
            printer.paragraph(Style::Plain, &summary::total(view))?;
            summary::write_notes(&run_notes(view.profile), printer)?;
            summary::write_notes(&Quality::of(view).notes(view), printer)?;
        }
        // The change of the whole is always given as a cost, because its share cannot change.
        let costs = Scale::new(comparison.views, false);
        let sentence = costs.sentence(&comparison.whole(settings));
        printer.paragraph(Style::Bold, &format!("Change: {sentence}"))?;
        printer.line("")?;
        let (rows, hidden) = comparison.rows(settings);
        printer.table(&table(comparison, &rows, settings))?;
        if hidden > 0 {
            let text = number(hidden as u64) + " more; --threshold and -n show them";
            printer.paragraph(Style::Dim, &text)?;
        }
    }
    Ok(())
}

pub(super) fn table(comparison: &Comparison<'_>, rows: &[Row], settings: &Settings) -> TextTable {
    let scale = Scale::new(comparison.views, settings.shares);
    let counted = comparison.views[1].counted;
    let mut columns = ["Change", "", "Old", "New"].map(Column::Figure).to_vec();
    columns.extend_from_slice(match counted {
        Counted::Calls => &[Column::Figure("Old calls"), Column::Figure("New calls")],
        Counted::Executions => &[],
        Counted::Samples => &[Column::Figure("Verdict")],
    });
    columns.extend_from_slice(match settings.by {
        By::Function => &[Column::Text("File"), Column::Text("Function")],
        By::File => &[Column::Text("File")],
        By::Program => &[Column::Text("Program")],
        By::State => &[Column::Text("State")],
    });
    let cells = |Row { item, change }: &Row| {
        let (verdict, style) = match change.amount {
            _ if change.noise => ("noise", Style::Dim),
            0.0 => ("", Style::Plain),
            ..0.0 => ("shrank", Style::Good),
            _ => ("grew", Style::Hot),
        };
        let amounts = [scale.amount(change), relative(change)];
        let mut cells = Vec::from(amounts.map(|text| Cell::styled(text, style)));
        cells.extend(change.values.map(|value| scale.value(value).into()));
        match counted {
            Counted::Calls => cells.extend(change.weights.map(|it| number(it.count).into())),
            Counted::Executions => {}
            Counted::Samples => cells.push(Cell::styled(verdict, style)),
        }
        cells.extend(
            matches!(settings.by, By::Function | By::File).then(|| item.file.as_str().into()),
        );
        cells.extend((settings.by != By::File).then(|| item.name.as_str().into()));
        cells
    };
    let rows = rows.iter().map(cells).collect();
    TextTable { columns, rows }
}

/// Writes the changes of all events as one JSON object on one line.
pub(super) fn json(
    all: &[Comparison],
    settings: &Settings,
    printer: &mut Printer,
) -> io::Result<()> {
    let row = |Row { item, change }: &Row| {
        let mut value = json!({
            "old": Value::from(change.weights[0]),
            "new": Value::from(change.weights[1]),
            "change": change.amount,
            "margin": change.margin,
            "noise": change.noise,
        });
        if matches!(settings.by, By::Function | By::File) {
            value["file"] = item.file.as_str().into();
        }
        match settings.by {
            By::Function => value["function"] = item.name.as_str().into(),
            By::Program => value["program"] = item.name.as_str().into(),
            By::State => value["state"] = item.name.as_str().into(),
            By::File => {}
        }
        value
    };
    let event = |comparison: &Comparison<'_>| {
        let [old, new] = comparison.views.map(|view| {
            let mut value = with_caveats(view.to_json(), view.profile);
            value["runs"] = view.profile.about.runs.max(1).into();
            value["lost"] = view.profile.counts.lost().into();
            value
        });
        let rows: Value = comparison.rows(settings).0.iter().map(row).collect();
        json!({"old": old, "new": new, "rows": rows})
    };
    let events: Value = all.iter().map(event).collect();
    let found = settings
        .fail_above
        .map(|percent| super::regressions(all, settings, percent));
    let names = found.map(|it| Value::from_iter(it.into_iter().map(|(name, _)| name)));
    printer.json(&json!({"version": JSON_VERSION, "events": events, "regressions": names}))
}
