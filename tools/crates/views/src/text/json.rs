// SPDX-License-Identifier: MIT OR Apache-2.0

//! Writes JSON that is safe to show on a terminal.

use oxprof_profile::text::is_control;
use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};
use std::io::{self, Write};

/// Writes `value` as compact JSON. All JSON that oxprof prints goes through this.
///
/// JSON itself escapes only the characters below U+0020. This also escapes the others that a
/// terminal obeys, such as U+009B. A reader of the JSON gets the same text either way.
pub fn write_json(out: &mut dyn Write, value: &impl Serialize) -> io::Result<()> {
    // The serialiser writes a few bytes at a time, which is slow through a `dyn Write`.
    let mut out = io::BufWriter::with_capacity(1 << 10, out);
    value.serialize(&mut Serializer::with_formatter(&mut out, Escaping))?;
    out.into_inner()?;
    Ok(())
}

struct Escaping;

impl Formatter for Escaping {
    fn write_string_fragment<W>(&mut self, out: &mut W, mut text: &str) -> io::Result<()>
    where
        W: ?Sized + Write,
    {
        while let Some((at, control)) = text.char_indices().find(|&(_, c)| is_control(c)) {
            write!(out, "{}\\u{:04x}", &text[..at], u32::from(control))?;
            text = &text[at + control.len_utf8()..];
        }
        out.write_all(text.as_bytes())
    }
}
