// SPDX-License-Identifier: MIT OR Apache-2.0

//! Parses the body of a jitdump debug record into a line table.
//!
//! A record with any invalid part gives no lines at all. Node 20 writes stray memory in place of
//! file names, and the entries after such a name cannot be located.

use super::fields::Fields;
use crate::code::{Frame, Lines, Text, Texts};
use crate::format;

/// Reads `count` entries, and turns their addresses into offsets from `base`. If the agent's tables
/// of inlined methods follow, they replace the entries. Returns `None` if the record is invalid.
pub fn read(mut body: Fields<'_>, base: u64, count: u64, texts: &mut Texts) -> Option<Lines> {
    let mut lines = Lines::default();
    let mut last_path = None;
    for left in (0..count).rev() {
        let ([address], [line, _column], path) = (body.u64s()?, body.u32s()?, body.text()?);
        // Erlang marks the end of the code with a last entry that has neither line nor path.
        if left == 0 && line == 0 && path.is_empty() {
            break;
        }
        // A path that is the single byte 0xff stands for the path of the previous entry.
        if path != b"\xff" && last_path.replace(path) != Some(path) {
            if path.is_empty() || path.iter().any(|&byte| byte < b'\t') {
                return None;
            }
            lines.functions.push((Text::default(), texts.intern(path)));
        }
        // Erlang's first line begins in a function's header, which it reports as separate code.
        let offset = u32::try_from(address.saturating_sub(base)).ok()?;
        // INVARIANT: The row refers to the frame that is pushed next, and that frame refers to the
        // last function.
        lines.rows.push((offset, lines.frames.len() as u32));
        lines.frames.push(Frame {
            function: lines.functions.len().checked_sub(1)? as u32,
            line,
            caller: 0,
        });
    }
    match body.bytes() {
        Some(format::INLINE_TAG) => lines = inline_table(body, texts)?,
        // More bytes are left than padding explains, so the entries were misread.
        Some(_) => return None,
        None => {}
    }
    // INVARIANT: The rows are sorted.
    lines.rows.sort_by_key(|row| row.0);
    Some(lines)
}

/// Reads the three tables that follow [`format::INLINE_TAG`]: methods, frames and ranges.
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
        // INVARIANT: The function is in range, and the caller is an earlier frame.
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
        // INVARIANT: A row whose frame is out of range fails the whole table.
        lines
            .rows
            .push((frame < frames).then_some((offset, frame))?);
    }
    Some(lines)
}
