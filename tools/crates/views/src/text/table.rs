// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tables whose columns line up and fit the screen.

use super::{Style, percent, shorten, width};

/// The space between two columns.
const GAP: &str = "  ";

/// A text column is never narrowed to fewer characters than this.
const NARROWEST: usize = 8;

/// The most spaces that pad a cell, so that one huge name does not make every row as wide.
const MOST_PADDING: usize = 120;

/// A column, with its heading.
#[derive(Clone, Copy, Debug)]
pub enum Column {
    /// A column of numbers, which are aligned to the right and never shortened.
    Figure(&'static str),
    /// A column of names, which are aligned to the left and shortened if the table is too wide.
    Text(&'static str),
}

/// A piece of printable text with its style: a cell of a table, or part of a line.
#[derive(Clone, Debug, Default)]
pub struct Cell {
    /// A dim prefix, such as the lines of a tree. If it takes too much room, it loses its start.
    pub guide: String,
    /// The text itself.
    pub text: String,
    /// The style of the text.
    pub style: Style,
}

impl Cell {
    /// Makes a cell that shows `text` in `style`.
    pub fn styled(text: impl Into<String>, style: Style) -> Self {
        let (guide, text) = (String::new(), text.into());
        Self { guide, text, style }
    }

    /// Makes a cell that shows the percentage `share`, coloured by its size.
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
pub struct TextTable {
    /// The columns, from left to right.
    pub columns: Vec<Column>,
    /// The rows. A row without cells is a blank line.
    pub rows: Vec<Vec<Cell>>,
}

impl TextTable {
    /// Makes a table that has no rows yet.
    pub fn new(columns: Vec<Column>) -> Self {
        let rows = Vec::new();
        Self { columns, rows }
    }

    /// Lays the table out in at most `limit` columns of the screen.
    ///
    /// Returns the line of headings, and then a line for each row from the one with the index
    /// `first`. Each line is a list of pieces for [`Screen::line`](super::Screen::line).
    pub fn lay_out(&self, limit: Option<usize>, first: usize) -> impl Iterator<Item = Vec<Cell>> {
        let heading =
            |&(Column::Figure(text) | Column::Text(text)): &Column| Cell::styled(text, Style::Bold);
        let headings: Vec<Cell> = self.columns.iter().map(heading).collect();
        let mut widths = vec![0; self.columns.len()];
        for row in std::iter::once(&headings).chain(&self.rows) {
            for (most, cell) in widths.iter_mut().zip(row) {
                *most = cell.width().max(*most);
            }
        }
        if let Some(limit) = limit {
            self.squeeze(&mut widths, limit);
        }
        let headings = self.lay_out_row(&headings, &widths);
        let rows = self.rows.iter().skip(first);
        std::iter::once(headings).chain(rows.map(move |row| self.lay_out_row(row, &widths)))
    }

    /// Narrows the text columns until the table fits in `limit`. The last column holds the most
    /// important name, so it may stay three times as wide as the others.
    fn squeeze(&self, widths: &mut [usize], limit: usize) {
        let last = widths.len().saturating_sub(1);
        let is_text = |index: &usize| matches!(self.columns[*index], Column::Text(_));
        for index in (0..widths.len()).filter(is_text) {
            widths[index] = widths[index].min(limit.max(NARROWEST));
        }
        while widths.iter().sum::<usize>() + GAP.len() * last > limit {
            let wide = (0..widths.len()).filter(|it| is_text(it) && widths[*it] > NARROWEST);
            match wide.max_by_key(|&it| widths[it] * if it == last { 1 } else { 3 }) {
                Some(widest) => widths[widest] -= 1,
                None => break,
            }
        }
    }

    /// Shortens and pads each cell of `row` to the width of its column.
    fn lay_out_row(&self, row: &[Cell], widths: &[usize]) -> Vec<Cell> {
        let mut pieces = Vec::new();
        for (index, (cell, &room)) in row.iter().zip(widths).enumerate() {
            let mut guide = cell.guide.clone();
            let spare = room.saturating_sub(width(&cell.text)).max(room / 2);
            if let Some(excess @ 1..) = width(&guide).checked_sub(spare) {
                guide = format!("…{}", String::from_iter(guide.chars().skip(excess + 1)));
            }
            let text = shorten(&cell.text, room.saturating_sub(width(&guide)));
            let unused = room.saturating_sub(width(&guide) + width(&text));
            let padding = " ".repeat(unused.min(MOST_PADDING));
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
