// SPDX-License-Identifier: MIT OR Apache-2.0

//! Writes LLVM's text format for sample profiles, which `clang -fprofile-sample-use` reads.

use super::source::{Body, Position, SourceProfile};
use oxprof_profile::text::printable;
use std::cmp::Reverse;
use std::fmt;
use std::io::{Result, Write};

/// Writes each function as `name:total:entries` and then its body, the hottest function first.
pub fn write(source: &SourceProfile, out: &mut dyn Write) -> Result<()> {
    let mut functions: Vec<_> = source.iter().collect();
    functions.sort_by_key(|(_, body)| Reverse(body.total));
    for (name, body) in functions {
        writeln!(out, "{}:{}:{}", printable(name), body.total, body.entries)?;
        write_body(body, 1, out)?;
    }
    Ok(())
}

/// Writes the lines of `body` and then its inlined calls, indented by `depth` spaces.
fn write_body(body: &Body, depth: usize, out: &mut dyn Write) -> Result<()> {
    for (position, line) in &body.lines {
        write!(out, "{:depth$}{position}: {}", "", line.count)?;
        let mut calls: Vec<_> = line.calls.iter().collect();
        calls.sort_by_key(|&(_, count)| Reverse(count));
        for (callee, count) in calls {
            write!(out, " {}:{count}", printable(callee))?;
        }
        writeln!(out)?;
    }
    for ((position, name), body) in &body.inlined {
        let name = printable(name);
        writeln!(out, "{:depth$}{position}: {name}:{}", "", body.total)?;
        write_body(body, depth + 1, out)?;
    }
    Ok(())
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.discriminator {
            0 => write!(f, "{}", self.line),
            discriminator => write!(f, "{}.{discriminator}", self.line),
        }
    }
}
