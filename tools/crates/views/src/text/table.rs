// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tables whose columns line up and fit the screen.

use super::{Screen, Style, percent, shorten, width};
use std::io::{self, Write};

const GAP: &str = "  ";

/// A text column is never squeezed below this.
const NARROWEST: usize = 8;

/// One huge name does not pad every other row of its column to match.
const MOST_PADDING: usize = 120;

/// A column, with its heading.
#[derive(Clone, Copy, Debug)]
pub enum Column {
    /// Set to the right, and never shortened.
    Figure(&'static str),
    /// Set to the left. The last one gets the room that the others leave.
    Text(&'static str),
}

/// Printable text in a table.
#[derive(Clone, Debug, Default)]
pub struct Cell {
    /// Lines of a tree, which go before the text.
    pub guide: String,
    /// What it says.
    pub text: String,
    /// How it stands out.
    pub style: Style,
}

impl Cell {
    /// A cell that stands out.
    pub fn styled(text: impl Into<String>, style: Style) -> Self {
        let (guide, text) = (String::new(), text.into());
        Self { guide, text, style }
    }

    /// A share in per cent, coloured by its size.
    pub fn share(share: f64) -> Self {
        Self::styled(percent(share), Style::heat(share))
    }

    fn width(&self) -> usize {
        width(&self.guide) + width(&self.text)
    }
}

impl<T: Into<String>> From<T> for Cell {
    fn from(text: T) -> Self {
        Self::styled(text, Style::Plain)
    }
}

/// Rows of cells under headings.
#[derive(Clone, Debug, Default)]
pub struct Table {
    /// Its columns.
    pub columns: Vec<Column>,
    /// Its rows. One without cells is a blank line.
    pub rows: Vec<Vec<Cell>>,
}

impl Table {
    /// A table without rows.
    pub fn new(columns: Vec<Column>) -> Self {
        let rows = Vec::new();
        Self { columns, rows }
    }

    /// Writes the headings and the rows.
    pub fn write(&self, out: &mut dyn Write, screen: &Screen) -> io::Result<()> {
        let mut lines = self.lay_out(screen.width, 0);
        lines.try_for_each(|pieces| writeln!(out, "{}", screen.line(&pieces)))
    }

    /// The headings and then each row from `first` on, as pieces that are padded and shortened.
    pub(crate) fn lay_out(
        &self,
        limit: Option<usize>,
        first: usize,
    ) -> impl Iterator<Item = Vec<Cell>> {
        let heading =
            |&(Column::Figure(text) | Column::Text(text)): &Column| Cell::styled(text, Style::Bold);
        let headings: Vec<Cell> = self.columns.iter().map(heading).collect();
        let mut widths = vec![0; self.columns.len()];
        for row in std::iter::once(&headings).chain(&self.rows) {
            widths
                .iter_mut()
                .zip(row)
                .for_each(|(most, cell)| *most = cell.width().max(*most));
        }
        if let Some(limit) = limit {
            self.squeeze(&mut widths, limit);
        }
        let headings = self.lay_out_row(&headings, &widths);
        let rows = self.rows.iter().skip(first);
        std::iter::once(headings).chain(rows.map(move |row| self.lay_out_row(row, &widths)))
    }

    /// Narrows text columns until the table fits, leaving the last three times as wide as others.
    fn squeeze(&self, widths: &mut [usize], limit: usize) {
        let last = widths.len().saturating_sub(1);
        let is_text = |index: &usize| matches!(self.columns[*index], Column::Text(_));
        for index in (0..widths.len()).filter(is_text) {
            widths[index] = widths[index].min(limit.max(NARROWEST));
        }
        while widths.iter().sum::<usize>() + GAP.len() * last > limit {
            let wide = (0..widths.len())
                .filter(is_text)
                .filter(|&it| widths[it] > NARROWEST);
            match wide.max_by_key(|&it| widths[it] * if it == last { 1 } else { 3 }) {
                Some(widest) => widths[widest] -= 1,
                None => break,
            }
        }
    }

    fn lay_out_row(&self, row: &[Cell], widths: &[usize]) -> Vec<Cell> {
        let mut pieces = Vec::new();
        for (index, (cell, &room)) in row.iter().zip(widths).enumerate() {
            let mut guide = cell.guide.clone();
            let spare = room.saturating_sub(width(&cell.text)).max(room / 2);
            if let Some(excess @ 1..) = width(&guide).checked_sub(spare) {
                guide = std::iter::once('…')
                    .chain(guide.chars().skip(excess + 1))
                    .collect();
            }
            let text = shorten(&cell.text, room.saturating_sub(width(&guide)));
            let padding = " ".repeat(
                room.saturating_sub(width(&guide) + width(&text))
                    .min(MOST_PADDING),
            );
            let (before, after) = match self.columns[index] {
                Column::Figure(_) => (padding, String::new()),
                Column::Text(_) => (String::new(), padding),
            };
            let text = Cell::styled(text, cell.style);
            pieces.extend([before.into(), Cell::styled(guide, Style::Dim), text]);
            if index + 1 < row.len() {
                pieces.push((after + GAP).into());
            }
        }
        pieces
    }
}
