// SPDX-License-Identifier: MIT OR Apache-2.0

//! Folded stacks: one line of the form `process;outer;...;leaf count` for each distinct stack.

use super::labels::{Labels, named_tree};
use crate::View;
use std::borrow::Cow;
use std::io::{self, Write};

pub(super) fn write(view: &View<'_>, out: &mut dyn Write) -> io::Result<()> {
    // `line` is the path to the current branch, and `ends` holds its length at each depth.
    let (mut line, mut ends) = (String::new(), Vec::new());
    let all = |_| true;
    named_tree(
        view,
        &Labels::by_program(view),
        one_frame,
        all,
        |branch, name| {
            ends.truncate(branch.depth);
            line.truncate(ends.last().copied().unwrap_or(0));
            if branch.depth > 0 {
                line.push(';');
            }
            line += name;
            ends.push(line.len());
            match branch.own.count {
                0 => Ok(()),
                count => writeln!(out, "{line} {count}"),
            }
        },
    )
}

/// Changes `name` so that readers take it for exactly one frame.
///
/// The format has no escapes. A semicolon would end the frame, and a last word that is a number
/// would be read as the first of the two counts of a differential line.
fn one_frame(name: &str) -> Cow<'_, str> {
    let mut name = Cow::from(name);
    if name.contains(';') {
        name = name.replace(';', ":").into();
    }
    match name.rsplit_once(' ') {
        Some((head, last)) if last.chars().all(|c| c.is_ascii_digit() || c == '.') => {
            format!("{head}_{last}").into()
        }
        _ => name,
    }
}
