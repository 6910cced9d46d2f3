// SPDX-License-Identifier: MIT OR Apache-2.0

//! A comparison as text and as JSON.

use super::change::Change;
use super::{By, Comparison, Options, Row};
use crate::View;
use crate::health::{Health, run_notes};
use crate::report::{JSON_VERSION, summary};
use crate::text::{Cell, Column, Screen, Style, Table, duration, number, percent, shorten};
use serde_json::{Value, json};
use std::io::{self, Write};

/// Spells the values of a [`Change`].
#[derive(Clone, Copy)]
pub(super) struct Speller<'a> {
    pub view: &'a View<'a>,
    pub shares: bool,
}

impl Speller<'_> {
    pub fn value(self, value: f64) -> String {
        match self.shares {
            true => percent(value),
            false => self.view.cost(value.round() as u64),
        }
    }

    pub fn amount(self, change: &Change) -> String {
        match change.amount {
            0.0 => "0".to_owned(),
            ..0.0 => format!("-{}", self.value(-change.amount)),
            amount => format!("+{}", self.value(amount)),
        }
    }

    /// As in `+1.20 s (+35%)`.
    pub fn sentence(self, change: &Change) -> String {
        let noise = if change.noise {
            ", within sampling noise"
        } else {
            ""
        };
        format!("{} ({}{noise})", self.amount(change), relative(change))
    }
}

fn relative(change: &Change) -> String {
    match change.relative() {
        _ if change.weights[0].is_zero() => "new".to_owned(),
        _ if change.weights[1].is_zero() => "gone".to_owned(),
        Some(percent) => format!("{percent:+.0}%"),
        None => String::new(),
    }
}

pub(super) fn text(
    comparisons: &[Comparison<'_>],
    options: &Options,
    screen: &Screen,
    out: &mut dyn Write,
) -> io::Result<()> {
    for (index, comparison) in comparisons.iter().enumerate() {
        if index > 0 {
            writeln!(out)?;
        }
        for (side, view) in ["Old", "New"].iter().zip(&comparison.views) {
            let mut line = format!("{side}: {}", shorten(&summary::subject(view.profile), 60));
            line.extend(
                summary::wall_time(view.profile).map(|it| format!(", {} wall", duration(it))),
            );
            screen.paragraph(out, Style::Bold, &line)?;
            screen.paragraph(out, Style::Plain, &summary::total(view))?;
            summary::write_notes(&run_notes(view.profile), screen, out)?;
            summary::write_notes(&Health::of(view).notes(view), screen, out)?;
        }
        let view = &comparison.views[1];
        let whole = super::Scale::new(&comparison.views, false).whole();
        let sentence = Speller {
            view,
            shares: false,
        }
        .sentence(&whole);
        screen.paragraph(out, Style::Bold, &format!("Change: {sentence}"))?;
        writeln!(out)?;
        let (rows, hidden) = comparison.rows(options);
        table(view, &rows, options).write(out, screen)?;
        if hidden > 0 {
            let text = format!(
                "{} more; --threshold and -n show them",
                number(hidden as u64)
            );
            screen.paragraph(out, Style::Dim, &text)?;
        }
    }
    Ok(())
}

fn table(view: &View<'_>, rows: &[Row], options: &Options) -> Table {
    let speller = Speller {
        view,
        shares: options.shares,
    };
    let mut columns = ["Change", "", "Old", "New"].map(Column::Figure).to_vec();
    columns.extend_from_slice(match view {
        _ if view.has_arcs() => &[Column::Figure("Old calls"), Column::Figure("New calls")],
        _ if view.is_exact() => &[],
        _ => &[Column::Figure("Verdict")],
    });
    columns.extend_from_slice(match options.by {
        By::Function => &[Column::Text("File"), Column::Text("Function")],
        By::File => &[Column::Text("File")],
        By::Program => &[Column::Text("Program")],
    });
    let cells = |Row { item, change }: &Row| {
        let (verdict, style) = match change.amount {
            _ if change.noise => ("noise", Style::Dim),
            0.0 => ("", Style::Plain),
            ..0.0 => ("shrank", Style::Good),
            _ => ("grew", Style::Hot),
        };
        let mut cells = vec![
            Cell::styled(speller.amount(change), style),
            Cell::styled(relative(change), style),
        ];
        cells.extend(change.values.map(|value| speller.value(value).into()));
        if view.has_arcs() {
            cells.extend(change.weights.map(|weight| number(weight.count).into()));
        } else if !view.is_exact() {
            cells.push(Cell::styled(verdict, style));
        }
        cells.extend((options.by != By::Program).then(|| item.file.as_str().into()));
        cells.extend((options.by != By::File).then(|| item.name.as_str().into()));
        cells
    };
    let rows = rows.iter().map(cells).collect();
    Table { columns, rows }
}

pub(super) fn json(
    comparisons: &[Comparison<'_>],
    options: &Options,
    out: &mut dyn Write,
) -> io::Result<()> {
    let row = |Row { item, change }: &Row| {
        let mut value = json!({
            "old": Value::from(change.weights[0]),
            "new": Value::from(change.weights[1]),
            "change": change.amount,
            "margin": change.margin,
            "noise": change.noise,
        });
        let fields = match options.by {
            By::Function => vec![("file", &item.file), ("function", &item.name)],
            By::File => vec![("file", &item.file)],
            By::Program => vec![("program", &item.name)],
        };
        fields
            .into_iter()
            .for_each(|(key, text)| value[key] = text.as_str().into());
        value
    };
    let event = |comparison: &Comparison<'_>| {
        let [old, new] = comparison.views.map(|view| {
            let mut value = view.to_json();
            value["lost"] = view.profile.counts.lost().into();
            value
        });
        let rows: Value = comparison.rows(options).0.iter().map(row).collect();
        json!({"old": old, "new": new, "rows": rows})
    };
    let events: Value = comparisons.iter().map(event).collect();
    serde_json::to_writer(
        &mut *out,
        &json!({"version": JSON_VERSION, "events": events}),
    )?;
    writeln!(out)
}
