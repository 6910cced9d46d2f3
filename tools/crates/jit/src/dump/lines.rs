// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads the body of a debug record. One that is not sound throughout gives no lines: node 20
//! writes stray memory in place of file names.

use super::fields::Fields;
use crate::code::{Frame, Lines, Text, Texts};
use crate::format;

/// Reads `count` entries, whose addresses count from `base`, and the agent's table if it follows.
pub fn read(mut body: Fields<'_>, base: u64, count: u64, texts: &mut Texts) -> Option<Lines> {
    let mut lines = Lines::default();
    let mut last_path = None;
    for _ in 0..count {
        let ([address], [line, _column], path) = (body.u64s()?, body.u32s()?, body.text()?);
        // A lone 0xff repeats the path before it.
        if path != b"\xff" && last_path.replace(path) != Some(path) {
            if path.is_empty() || path.iter().any(|&byte| byte < b'\t') {
                return None;
            }
            lines.functions.push((Text::default(), texts.intern(path)));
        }
        let offset = u32::try_from(address.checked_sub(base)?).ok()?;
        // INVARIANT: Both indices are those of the newest items.
        lines.rows.push((offset, lines.frames.len() as u32));
        lines.frames.push(Frame {
            function: lines.functions.len().checked_sub(1)? as u32,
            line,
            caller: 0,
        });
    }
    match body.bytes() {
        Some(format::INLINE_TAG) => lines = inline_table(body, texts)?,
        // More than padding is left, so the entries were not where they seemed to be.
        Some(_) => return None,
        None => {}
    }
    // INVARIANT: The rows are sorted.
    lines.rows.sort_by_key(|row| row.0);
    Some(lines)
}

fn inline_table(mut body: Fields<'_>, texts: &mut Texts) -> Option<Lines> {
    let mut lines = Lines::default();
    let [functions] = body.u32s()?;
    for _ in 0..functions {
        let (name, path) = (body.text()?, body.text()?);
        lines
            .functions
            .push((texts.intern(name), texts.intern(path)));
    }
    let [frames] = body.u32s()?;
    for index in 0..frames {
        let [caller, function, line] = body.u32s()?;
        // INVARIANT: Checked here.
        if caller > index || function >= functions {
            return None;
        }
        lines.frames.push(Frame {
            function,
            line,
            caller,
        });
    }
    let [rows] = body.u32s()?;
    for _ in 0..rows {
        let [offset, frame] = body.u32s()?;
        // INVARIANT: Checked here.
        lines
            .rows
            .push((frame < frames).then_some((offset, frame))?);
    }
    Some(lines)
}
