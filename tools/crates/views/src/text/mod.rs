// SPDX-License-Identifier: MIT OR Apache-2.0

//! Text for people to read: numbers, names that fit, paragraphs and tables.
//!
//! The caller describes its output with a [`Screen`], and views write through a [`Printer`]. Text
//! that comes from a profile must be made [printable](oxprof_profile::text::printable) before it is
//! passed to this module, which does not escape control characters.
//!
//! # Examples
//!
//! ```
//! use oxprof_views::text::{duration, shorten};
//!
//! assert_eq!(duration(1_234_567), "1.23 ms");
//! let name = "std::vector<std::pair<long, long>>::push_back(int)";
//! assert_eq!(shorten(name, 30), "std::vector<…>::push_back(int)");
//! ```

mod command;
mod fit;
mod json;
mod table;
mod units;

pub(crate) use command::{Commands, command_line};
pub(crate) use fit::clip;
pub use fit::{shorten, width};
pub use json::write_json;
pub use table::{Cell, Column, TextTable};
pub use units::duration;
pub(crate) use units::{magnitude, number, percent};

use std::borrow::Cow;
use std::io::{self, Write};

/// The size and the abilities of the place where text is shown. The default suits a pipe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Screen {
    /// The width in columns. If it is `None`, lines are neither wrapped nor shortened.
    pub width: Option<usize>,
    /// The height in lines, if there is a limit.
    pub height: Option<usize>,
    /// Whether to show styles, by means of ANSI escape sequences.
    pub colour: bool,
}

/// How text stands out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Style {
    /// Ordinary text.
    #[default]
    Plain,
    /// A heading.
    Bold,
    /// A hint, or a detail that matters less.
    Dim,
    /// A large or growing cost.
    Hot,
    /// A middling cost, or a warning.
    Warm,
    /// A shrinking cost.
    Good,
    /// Kernel code.
    Kernel,
}

impl Style {
    /// Returns the style for a cost that is `percent` per cent of the whole.
    pub fn heat(percent: f64) -> Self {
        match percent {
            10.0.. => Self::Hot,
            2.0.. => Self::Warm,
            _ => Self::Plain,
        }
    }
}

impl Screen {
    /// Wraps `text` in the escape sequences for `style`, if the screen has colours.
    pub fn paint<'a>(&self, style: Style, text: &'a str) -> Cow<'a, str> {
        let code = match style {
            _ if !self.colour || text.is_empty() => return text.into(),
            Style::Plain => return text.into(),
            Style::Bold => 1,
            Style::Dim => 2,
            Style::Hot => 31,
            Style::Good => 32,
            Style::Warm => 33,
            Style::Kernel => 36,
        };
        format!("\x1b[{code}m{text}\x1b[0m").into()
    }

    /// Joins `pieces` into one line, and shortens those that would pass the screen's edge.
    pub fn line(&self, pieces: &[Cell]) -> String {
        let mut room = self.width.unwrap_or(usize::MAX);
        let mut line = String::new();
        for piece in pieces {
            let text = shorten(&piece.text, room);
            room -= width(&text);
            line += &self.paint(piece.style, &text);
        }
        line.truncate(line.trim_end().len());
        line
    }

    /// Breaks `text` at spaces into lines that fit. All lines but the first are indented.
    pub(crate) fn wrap(&self, text: &str) -> Vec<String> {
        let limit = self.width.unwrap_or(usize::MAX);
        let (mut lines, mut line) = (Vec::new(), String::new());
        for word in text.split(' ') {
            let word = shorten(word, limit.saturating_sub(2));
            if !line.is_empty() && width(&line) + 1 + width(&word) > limit {
                lines.push(std::mem::replace(&mut line, " ".to_owned()));
            }
            if !line.is_empty() {
                line.push(' ');
            }
            line += &word;
        }
        lines.push(line);
        lines
    }
}

/// Writes paragraphs and tables to an output, and fits them to a [`Screen`].
pub struct Printer<'a> {
    pub(crate) out: &'a mut dyn Write,
    pub(crate) screen: Screen,
    /// The number of lines that the methods of this printer have written.
    pub(crate) lines: usize,
}

impl<'a> Printer<'a> {
    /// Makes a printer that writes to `out`.
    pub fn new(out: &'a mut dyn Write, screen: Screen) -> Self {
        let lines = 0;
        Self { out, screen, lines }
    }

    /// Writes `text` as it is, and ends the line.
    pub(crate) fn line(&mut self, text: &str) -> io::Result<()> {
        self.lines += 1;
        writeln!(self.out, "{text}")
    }

    /// Writes `value` as one line of JSON.
    pub(crate) fn json(&mut self, value: &impl serde::Serialize) -> io::Result<()> {
        write_json(self.out, value)?;
        self.line("")
    }

    /// Begins one of several sections. A blank line precedes all but the one whose `index` is 0.
    pub(crate) fn section(&mut self, index: usize) -> io::Result<()> {
        if index > 0 { self.line("") } else { Ok(()) }
    }

    /// Writes `text` in `style`, on as many lines as it needs.
    pub(crate) fn paragraph(&mut self, style: Style, text: &str) -> io::Result<()> {
        let lines = self.screen.wrap(text);
        (lines.iter()).try_for_each(|line| self.line(&self.screen.paint(style, line)))
    }

    /// Writes the headings and the rows of `table`.
    pub(crate) fn table(&mut self, table: &TextTable) -> io::Result<()> {
        let mut lines = table.lay_out(self.screen.width, 0);
        lines.try_for_each(|pieces| self.line(&self.screen.line(&pieces)))
    }
}
