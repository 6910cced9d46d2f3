// SPDX-License-Identifier: MIT OR Apache-2.0

//! Folded stacks: one line of the form `process;outer;...;leaf count` for each distinct stack.

use super::labels::named_tree;
use crate::View;
use std::io::{self, Write};

pub(super) fn write(view: &View<'_>, out: &mut dyn Write) -> io::Result<()> {
    let (tree, frames) = named_tree(view);
    let names: Vec<String> = frames.iter().map(|frame| one_frame(&frame.name)).collect();
    let name = |index: usize| &names[tree.nodes[index].label as usize];
    // `line` is the path to the current node, and `ends` holds its length at each depth.
    let (mut line, mut ends) = (String::new(), Vec::new());
    for (depth, index) in tree.walk(|_| true, name) {
        ends.truncate(depth);
        line.truncate(ends.last().copied().unwrap_or(0));
        if depth > 0 {
            line.push(';');
        }
        line += name(index);
        ends.push(line.len());
        if let count @ 1.. = tree.nodes[index].own.count {
            writeln!(out, "{line} {count}")?;
        }
    }
    Ok(())
}

/// Changes `name` so that readers take it for exactly one frame.
///
/// The format has no escapes. A semicolon would end the frame, and a last word that is a number
/// would be read as the first of the two counts of a differential line.
fn one_frame(name: &str) -> String {
    let name = name.replace(';', ":");
    match name.rsplit_once(' ') {
        Some((head, last)) if last.chars().all(|c| c.is_ascii_digit() || c == '.') => {
            format!("{head}_{last}")
        }
        _ => name,
    }
}
