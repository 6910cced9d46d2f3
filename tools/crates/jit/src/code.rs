// SPDX-License-Identifier: MIT OR Apache-2.0

//! What a JIT reports about one piece of code: its name, size, source lines and unwind information.
//!
//! The code's address is not here but in the [history](crate::history), because code can move.

use oxprof_profile::{ByteSlice, SourceFrame};
use rustc_hash::FxHashSet;
use std::sync::Arc;

/// A function name or a source path, shared by all the code that uses it.
pub type Text = Arc<[u8]>;

/// The distinct names and paths in one jitdump or perf map, so that each is stored only once.
#[derive(Default)]
pub struct Texts(FxHashSet<Text>);

impl Texts {
    /// Returns the shared copy of `text`, and makes that copy if the text is new.
    pub fn intern(&mut self, text: &[u8]) -> Text {
        self.0.get(text).cloned().unwrap_or_else(|| {
            let text = Text::from(text);
            self.0.insert(text.clone());
            text
        })
    }

    /// Interns the name of a function. V8 marks the compiler tier in a name, as in `JS:~f` and
    /// `JS:*f`. The mark is dropped, so that all tiers count as one function.
    pub fn function(&mut self, name: &[u8]) -> Text {
        const V8: [&[u8]; 5] = [b"JS", b"Script", b"Eval", b"Function", b"LazyCompile"];
        match name.split_once_str(":") {
            Some((kind, [b'~' | b'^' | b'+' | b'*', rest @ ..])) if V8.contains(&kind) => {
                let rest = rest.strip_prefix(b"'").unwrap_or(rest);
                self.intern(&[kind, b":", rest].concat())
            }
            _ => self.intern(name),
        }
    }
}

/// A piece of compiled code, usually one compilation of one function.
#[derive(Debug, Default)]
pub struct Code {
    /// The function's name. It is empty if the JIT's record was cut off before the name, or if the
    /// JIT moved code that it had never reported.
    pub name: Text,
    /// The length of the code in bytes.
    pub size: u64,
    /// The code's call frame information, if the JIT gave any.
    pub unwind: Option<Unwind>,
    /// The code's source lines, if the JIT gave any.
    pub(crate) lines: Option<Box<Lines>>,
}

/// The contents of a jitdump unwind record.
///
/// The pointers in both sections are relative to their own position. To resolve them, take
/// `.eh_frame` to begin at the code's address plus the code's size rounded up to 8, with
/// `.eh_frame_hdr` right after it.
#[derive(Debug, PartialEq, Eq)]
pub struct Unwind {
    /// An `.eh_frame` section. Empty if the code keeps a frame pointer instead.
    pub eh_frame: Box<[u8]>,
    /// An `.eh_frame_hdr` section.
    pub eh_frame_hdr: Box<[u8]>,
}

/// A source line in a function, with a link to the call at which that function was inlined.
#[derive(Debug)]
pub struct Frame {
    /// An index in [`Lines::functions`].
    pub function: u32,
    pub line: u32,
    /// The caller's index in [`Lines::frames`] plus one, or 0 if the function was not inlined.
    pub caller: u32,
}

/// The line table of one piece of code, which gives the source of each instruction.
///
/// # Invariants
///
/// Every index is in range, a caller comes before its callees in `frames`, and `rows` is sorted by
/// offset.
#[derive(Debug, Default)]
pub struct Lines {
    /// The name and the source path of each function. An empty name stands for [`Code::name`].
    pub functions: Vec<(Text, Text)>,
    pub frames: Vec<Frame>,
    /// Pairs of an offset in the code and an index in `frames`. That frame is the innermost one for
    /// the instructions from the offset up to the next row.
    pub rows: Vec<(u32, u32)>,
}

impl Code {
    /// An instruction with more source frames than this is shown without any. HotSpot stops
    /// inlining at a depth of 15 by default, or 100 if forced.
    const MAX_INLINED: usize = 1024;

    /// Estimates the memory that this value takes, for the limit on the size of a history.
    pub(crate) fn bytes(&self) -> usize {
        let unwind = self.unwind.iter();
        let unwind = unwind.map(|it| it.eh_frame.len() + it.eh_frame_hdr.len());
        let lines = self.lines.iter().map(|lines| {
            // A text is counted only if this code is its sole user. It then has two references:
            // this code's, and the one in `Texts`.
            let texts = lines.functions.iter().flat_map(|(name, path)| [name, path]);
            let own = texts.filter(|text| Arc::strong_count(text) <= 2);
            own.map(|text| text.len()).sum::<usize>()
                + size_of_val(&lines.functions[..])
                + size_of_val(&lines.frames[..])
                + size_of_val(&lines.rows[..])
        });
        size_of::<Self>() + self.name.len() + unwind.chain(lines).sum::<usize>()
    }

    /// Returns the source frames of the instruction `offset` bytes into the code, innermost first.
    /// The result is empty if the JIT gave no line for that instruction.
    pub fn source(&self, offset: u64) -> Box<[SourceFrame]> {
        let Some(lines) = &self.lines else {
            return Box::default();
        };
        let rows = lines.rows.partition_point(|row| u64::from(row.0) <= offset);
        let frame = |index: u32| &lines.frames[index as usize];
        let innermost = lines.rows[..rows].last().map(|row| frame(row.1));
        let chain = std::iter::successors(innermost, |at| at.caller.checked_sub(1).map(frame));
        if chain.clone().nth(Self::MAX_INLINED).is_some() {
            return Box::default();
        }
        let frames = chain.map(|frame| {
            let (name, path) = &lines.functions[frame.function as usize];
            let is_own = name.is_empty() && frame.caller == 0;
            SourceFrame {
                function: if is_own { &self.name } else { name }[..].into(),
                path: path[..].into(),
                line: frame.line,
            }
        });
        frames.collect()
    }
}
