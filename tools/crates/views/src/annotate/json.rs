// SPDX-License-Identifier: MIT OR Apache-2.0

//! Writes listings as JSON. `Documentation/annotate.rst` lists the keys.

use super::listing::{Instruction, Lines, Listing, Spent};
use crate::report::with_caveats;
use crate::text::Printer;
use oxprof_profile::SourceFrame;
use oxprof_profile::text::printable;
use oxprof_symbols::{demangle, hex};
use serde_json::{Value, json};
use std::io;

/// The version of the JSON format. Raise it when a key is removed or changes its meaning.
const VERSION: u32 = 1;

/// Writes each listing as one JSON object on a line of its own, with every line and instruction.
pub fn write_json(listings: &[Listing<'_>], printer: &mut Printer) -> io::Result<()> {
    (listings.iter()).try_for_each(|listing| printer.json(&object(listing)))
}

fn object(listing: &Listing<'_>) -> Value {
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
        "instructions": listing.instructions.iter().map(|it| instruction(it, listing.start)).collect::<Value>(),
    });
    costed(with_caveats(object, view.profile), listing.spent)
}

/// Adds the keys for `spent` to `object`.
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

fn instruction(instruction: &Instruction, start: Option<u64>) -> Value {
    let frame = |frame: &SourceFrame| {
        json!({
            "function": printable(&demangle(&frame.function)),
            "path": printable(&frame.path),
            "line": frame.line,
        })
    };
    // The address is a string, because many readers of JSON would round a kernel address.
    let object = json!({
        "address": format!("{:#x}", instruction.address),
        "offset": start.map(|start| format!("{:#x}", instruction.address.wrapping_sub(start))),
        "text": Some(&instruction.text).filter(|text| !text.is_empty()),
        "source": instruction.frames.iter().map(frame).collect::<Value>(),
    });
    costed(object, instruction.spent)
}
