// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof dump`, which prints an input record by record.
//!
//! [`stream`] dumps the records of a raw stream, and [`model`] dumps the named samples of any
//! input. Both turn each record into a JSON object, which this module prints as JSON or as text.

mod model;
mod stream;

use crate::input::{self, Format, Input};
use anyhow::Result;
use oxprof_profile::ArchRecord;
use oxprof_profile::text::printable;
use serde_json::{Value, json};
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

/// Print every sample with its named frames, or every record of a raw stream
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: input::Choice,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// Print a raw stream as a recording is printed: only its samples, with names
    #[arg(long)]
    samples: bool,
    #[command(flatten)]
    search: crate::options::SearchOptions,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut inputs = args.input.files()?;
    let single = inputs.single().map(Path::to_owned);
    let input = single.as_deref().map(Input::open).transpose()?;
    let search = args.search.get();
    crate::output::print(|out| {
        let mut print = |record: &Value| {
            if args.json {
                oxprof_views::text::write_json(out, record)?;
                return Ok(writeln!(out)?);
            }
            Ok(write_text(out, record)?)
        };
        match input {
            Some(input) if input.format == Format::Stream && !args.samples => {
                stream::dump(input, &mut print)
            }
            Some(input) => model::dump(|kept| input.read(Some(&search), kept), &mut print),
            None => model::dump(|kept| inputs.read(Some(&search), kept), &mut print),
        }
    })
}

/// Writes one line with the type and the fields of `record`, and then a line for each of its
/// frames.
fn write_text(out: &mut dyn Write, record: &Value) -> io::Result<()> {
    let fields = |object: &Value| {
        let fields = object.as_object().into_iter().flatten();
        let shown = fields.filter(|(key, it)| *key != "type" && *key != "frames" && !it.is_null());
        let fields: Vec<_> = shown.map(|(key, it)| format!("{key}={it}")).collect();
        printable(fields.join(" ").as_bytes()).into_owned()
    };
    let kind = record["type"].as_str().unwrap_or_default();
    writeln!(out, "{kind} {}", fields(record))?;
    for frame in record["frames"].as_array().into_iter().flatten() {
        let text = |key| printable(frame[key].as_str().unwrap_or("?").as_bytes());
        let [function, file, offset] = ["function", "file", "offset"].map(text);
        // Only a named frame has a file. A frame of a raw stream is shown field by field.
        match frame.get("file") {
            Some(_) => writeln!(out, "\t{function} ({file}+{offset})")?,
            None => writeln!(out, "\t{}", fields(frame))?,
        }
    }
    Ok(())
}

/// Formats an address as a JSON string, because many readers of JSON round numbers above 2^53.
fn hex(number: u64) -> Value {
    format!("{number:#x}").into()
}

/// Adds a sample's architecture record to its JSON object: the raw words, and their meaning if they
/// are AMD IBS registers.
fn add_arch_record(sample: &mut Value, record: ArchRecord<'_>) {
    let words: Vec<_> = record.words.iter().copied().map(hex).collect();
    sample["arch"] = json!({ "kind": record.kind, "words": words });
    if let Some(ibs) = oxprof_ibs::Record::new(record.kind, record.words) {
        sample["ibs"] = ibs.to_json();
    }
}
