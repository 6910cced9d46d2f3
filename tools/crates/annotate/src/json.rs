// SPDX-License-Identifier: MIT OR Apache-2.0

//! A listing as JSON.

use crate::Listing;
use crate::listing::{Instruction, Lines, Spent};
use oxprof_profile::SourceFrame;
use oxprof_profile::text::printable;
use oxprof_symbols::{demangle, hex};
use serde_json::{Value, json};
use std::io::{self, Write};

const VERSION: u32 = 1;

/// Writes `listing` as one object on one line. Nothing is left out of it.
pub fn write_json(out: &mut dyn Write, listing: &Listing<'_>) -> io::Result<()> {
    let view = &listing.view;
    let file = &view.profile.files[listing.file];
    let object = json!({
        "version": VERSION,
        "event": view.event.name,
        "unit": view.event.unit.name(),
        "exact": view.is_exact(),
        "whole": Value::from(view.whole),
        "function": listing.target.function,
        "file": printable(&file.path),
        "build_id": hex(&file.build_id),
        "lines": lines(listing, &listing.lines),
        "inlined_lines": lines(listing, &listing.inlined),
        "instructions": listing.instructions.iter().map(instruction).collect::<Value>(),
    });
    writeln!(out, "{}", costed(object, listing.spent))
}

fn costed(mut object: Value, spent: Spent) -> Value {
    object["self"] = spent.own.into();
    object["calls"] = spent.calls.into();
    object
}

fn lines(listing: &Listing<'_>, files: &Lines) -> Value {
    let lines = files.iter().flat_map(|(path, lines)| {
        lines.iter().map(move |(&line, &spent)| {
            let text = listing.texts.line(path, line);
            let object = json!({"path": printable(path), "line": line, "text": text});
            costed(object, spent)
        })
    });
    lines.collect()
}

fn instruction(instruction: &Instruction) -> Value {
    let frame = |frame: &SourceFrame| {
        json!({
            "function": printable(&demangle(&frame.function)),
            "path": printable(&frame.path),
            "line": frame.line,
        })
    };
    // A string, since many readers of JSON would round a kernel address.
    let object = json!({
        "address": format!("{:#x}", instruction.address),
        "text": Some(&instruction.text).filter(|text| !text.is_empty()),
        "source": instruction.frames.iter().map(frame).collect::<Value>(),
    });
    costed(object, instruction.spent)
}
