// SPDX-License-Identifier: MIT OR Apache-2.0

//! What a JIT reports about one piece of code: its name, size, source lines and unwind information.
//!
//! The code's address is not here but in the [history](crate::history), because code can move.

use oxprof_profile::{ByteSlice, SourceFrame};
use rustc_hash::{FxBuildHasher, FxHashSet};
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::hash::BuildHasher;
use std::sync::Arc;

/// A longer name or path is cut to this length, so that a JIT cannot fill a recording with a few
/// names.
const MAX_TEXT_BYTES: usize = 1024;

/// A function name or a source path, shared by all the code that uses it.
pub type Text = Arc<[u8]>;

/// The distinct names and paths in one jitdump or perf map, so that each is stored only once.
#[derive(Default)]
pub struct Texts(FxHashSet<Text>);

impl Texts {
    /// Returns the shared copy of `text`, and makes that copy if the text is new.
    ///
    /// A text of over [`MAX_TEXT_BYTES`] is cut between two characters. It then ends with a hash of
    /// the whole text, so that functions whose names begin alike stay apart.
    pub fn intern(&mut self, text: &[u8]) -> Text {
        if text.len() > MAX_TEXT_BYTES {
            let mark = format!("...[{:016x}]", FxBuildHasher.hash_one(text));
            let starts = text.char_indices().map(|(start, ..)| start);
            let end = starts
                .take_while(|start| start + mark.len() <= MAX_TEXT_BYTES)
                .last();
            return self.intern(&[&text[..end.unwrap_or(0)], mark.as_bytes()].concat());
        }
        self.0.get(text).cloned().unwrap_or_else(|| {
            let text = Text::from(text);
            self.0.insert(text.clone());
            text
        })
    }

    /// Interns the name of a function, [`without_tier`].
    pub fn function(&mut self, name: &[u8]) -> Text {
        self.intern(&without_tier(name))
    }
}

/// Drops the mark with which V8 shows the compiler tier in a name, so that all compilations of a
/// function count as one function.
///
/// The tier is one of `~^+*`, as in `JS:*f`. An `o` before it marks code for on-stack replacement,
/// and a `'` after it marks code that is specialised for one closure.
pub fn without_tier(name: &[u8]) -> Cow<'_, [u8]> {
    const V8: [&[u8]; 5] = [b"JS", b"Script", b"Eval", b"Function", b"LazyCompile"];
    match name.split_once_str(":") {
        Some((kind, [b'~' | b'^' | b'+' | b'*', rest @ ..] | [b'o', b'+' | b'*', rest @ ..]))
            if V8.contains(&kind) =>
        {
            let rest = rest.strip_prefix(b"'").unwrap_or(rest);
            [kind, b":", rest].concat().into()
        }
        _ => name.into(),
    }
}

/// A piece of compiled code, usually one compilation of one function.
#[derive(Debug, Default, Serialize, Deserialize)]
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
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unwind {
    /// An `.eh_frame` section. Empty if the code keeps a frame pointer instead.
    pub eh_frame: Box<[u8]>,
    /// An `.eh_frame_hdr` section.
    pub eh_frame_hdr: Box<[u8]>,
}

/// A source line in a function, with a link to the call at which that function was inlined.
#[derive(Debug, Serialize, Deserialize)]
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
#[derive(Debug, Default, Serialize, Deserialize)]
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
    /// The same goes for an instruction whose frames have more bytes of names and paths than this,
    /// because each location holds its own copy of them.
    const MAX_SOURCE_BYTES: usize = 32 << 10;

    /// Makes the code share its names and paths with other code again, after it has been sent from
    /// one process to another.
    pub(crate) fn share_texts(&mut self, texts: &mut Texts) {
        let functions = self.lines.iter_mut().flat_map(|it| &mut it.functions);
        let others = functions.flat_map(|(name, path)| [name, path]);
        for text in others.chain([&mut self.name]) {
            *text = texts.intern(text);
        }
    }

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
        let texts = chain
            .clone()
            .map(|frame| &lines.functions[frame.function as usize]);
        if chain.clone().nth(Self::MAX_INLINED).is_some()
            || texts
                .map(|(name, path)| name.len() + path.len())
                .sum::<usize>()
                > Self::MAX_SOURCE_BYTES
        {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_tier_of_a_function_has_the_same_name() {
        for mark in ["", "~", "^", "+", "*", "+'", "*'", "o+", "o*", "o+'", "o*'"] {
            let name = format!("JS:{mark}open a.js:1:2");
            assert_eq!(*without_tier(name.as_bytes()), *b"JS:open a.js:1:2");
        }
        assert_eq!(*without_tier(b"RegExp:o+k"), *b"RegExp:o+k");
    }

    #[test]
    fn long_names_are_cut_between_characters_and_stay_apart() {
        let mut texts = Texts::default();
        let longest = [b'x'; MAX_TEXT_BYTES];
        assert_eq!(*texts.function(&longest), longest);
        let [one, other, again] =
            ["1", "2", "1"].map(|end| texts.function(("€".repeat(100_000) + end).as_bytes()));
        assert!(one != other && one == again && one.len() <= MAX_TEXT_BYTES);
        assert!(one.to_str().unwrap().starts_with(&"€".repeat(300)));
    }

    #[test]
    fn deep_inlining_does_not_multiply_long_names() {
        let text = Text::from([b'x'; MAX_TEXT_BYTES]);
        let frame = |caller| Frame {
            function: 0,
            line: 1,
            caller,
        };
        let lines = Lines {
            functions: vec![(text.clone(), text)],
            frames: (0..1000).map(frame).collect(),
            rows: vec![(0, 15), (1, 999)],
        };
        let code = Code {
            lines: Some(lines.into()),
            ..Code::default()
        };
        assert_eq!([0, 1].map(|offset| code.source(offset).len()), [16, 0]);
    }
}
