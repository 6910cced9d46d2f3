// SPDX-License-Identifier: MIT OR Apache-2.0

//! Text for people: numbers, names that fit, and tables on a terminal or in a pipe.

mod command;
mod fit;
mod table;
mod units;

pub(crate) use command::{Commands, command_line};
pub use fit::{clip, shorten, width};
pub use table::{Cell, Column, Table};
pub use units::{duration, magnitude, number, percent};

use std::borrow::Cow;
use std::io::{self, IsTerminal, Write};

/// Where text is going.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Screen {
    /// In columns. Without one, names are never shortened.
    pub width: Option<usize>,
    /// In lines.
    pub height: Option<usize>,
    /// Whether to use colours.
    pub colour: bool,
}

/// How text stands out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Style {
    /// It does not.
    #[default]
    Plain,
    /// A heading.
    Bold,
    /// What matters less.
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
    /// The style for a share of `percent` per cent.
    pub fn heat(percent: f64) -> Self {
        match percent {
            10.0.. => Self::Hot,
            2.0.. => Self::Warm,
            _ => Self::Plain,
        }
    }
}

impl Screen {
    /// Standard output, as the terminal, `COLUMNS`, `LINES`, `TERM` and `NO_COLOR` describe it.
    pub fn of_stdout() -> Self {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let window = rustix::termios::tcgetwinsize(io::stdout()).ok();
        let size = |name, actual: Option<u16>| {
            let given = variable(name).and_then(|value| value.parse().ok());
            given.or(actual).filter(|&size| size > 0).map(usize::from)
        };
        Self {
            width: size("COLUMNS", window.map(|window| window.ws_col)),
            height: size("LINES", window.map(|window| window.ws_row)),
            colour: io::stdout().is_terminal()
                && variable("NO_COLOR").is_none()
                && variable("TERM").as_deref() != Some("dumb"),
        }
    }

    /// `text` in `style`.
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

    /// `pieces` as one line, cut at the screen's edge.
    pub(crate) fn line(&self, pieces: &[Cell]) -> String {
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

    /// Writes `text`, broken at spaces into indented lines if it is too wide.
    pub fn paragraph(&self, out: &mut dyn Write, style: Style, text: &str) -> io::Result<()> {
        let limit = self.width.unwrap_or(usize::MAX);
        let mut line = String::new();
        for word in text.split(' ') {
            let word = shorten(word, limit.saturating_sub(2));
            if !line.is_empty() && width(&line) + 1 + width(&word) > limit {
                writeln!(out, "{}", self.paint(style, &line))?;
                line = " ".to_owned();
            }
            if !line.is_empty() {
                line.push(' ');
            }
            line += &word;
        }
        writeln!(out, "{}", self.paint(style, &line))
    }
}
