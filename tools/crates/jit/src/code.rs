// SPDX-License-Identifier: MIT OR Apache-2.0

//! What a JIT says about one piece of code, wherever that lies.

use oxprof_profile::{ByteSlice, SourceFrame};
use rustc_hash::FxHashSet;
use std::sync::Arc;

/// A name or a path, stored once.
pub type Text = Arc<[u8]>;

/// The texts of one file.
#[derive(Default)]
pub struct Texts(FxHashSet<Text>);

impl Texts {
    pub fn intern(&mut self, text: &[u8]) -> Text {
        self.0.get(text).cloned().unwrap_or_else(|| {
            let text = Text::from(text);
            self.0.insert(text.clone());
            text
        })
    }

    /// Interns the name of a function. V8 marks each tier of one, as in `JS:~f` and `JS:*f`; the
    /// mark is dropped.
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

/// A piece of compiled code.
#[derive(Debug, Default)]
pub struct Code {
    /// Empty if the JIT's record was cut off before it.
    pub name: Text,
    /// Its length in bytes.
    pub size: u64,
    /// How to step out of it, if the JIT said.
    pub unwind: Option<Unwind>,
    pub(crate) lines: Option<Box<Lines>>,
}

/// The contents of a jitdump unwind record.
///
/// Its pointers are relative. They hold if `.eh_frame` is taken to begin at the code's address
/// plus its size rounded up to 8, with `.eh_frame_hdr` right after it.
#[derive(Debug, PartialEq, Eq)]
pub struct Unwind {
    /// An `.eh_frame` section. Empty if the code keeps a frame pointer instead.
    pub eh_frame: Box<[u8]>,
    /// An `.eh_frame_hdr` section.
    pub eh_frame_hdr: Box<[u8]>,
}

/// A line, and where its function was inlined.
#[derive(Debug)]
pub struct Frame {
    /// An index in [`Lines::functions`].
    pub function: u32,
    pub line: u32,
    /// The caller's index in [`Lines::frames`] plus one, or 0.
    pub caller: u32,
}

/// The source of each instruction.
///
/// # Invariants
///
/// Every index is in range, a caller comes before its callees, and the rows are sorted.
#[derive(Debug, Default)]
pub struct Lines {
    /// Each name and path. An empty name stands for that of the code.
    pub functions: Vec<(Text, Text)>,
    pub frames: Vec<Frame>,
    /// Offsets in the code, each with the innermost frame from there on.
    pub rows: Vec<(u32, u32)>,
}

impl Code {
    /// Inlining deeper than this is not shown. HotSpot stops at 15 by default, or 100 if forced.
    const MAX_INLINED: usize = 1024;

    /// An estimate of the memory that it takes.
    pub(crate) fn bytes(&self) -> usize {
        let unwind = self.unwind.iter();
        let unwind = unwind.map(|it| it.eh_frame.len() + it.eh_frame_hdr.len());
        let lines = self.lines.iter().map(|lines| {
            // A text that others have too is held by more than this and its file's `Texts`.
            let texts = lines.functions.iter().flat_map(|(name, path)| [name, path]);
            let own = texts.filter(|text| Arc::strong_count(text) <= 2);
            own.map(|text| text.len()).sum::<usize>()
                + size_of_val(&lines.functions[..])
                + size_of_val(&lines.frames[..])
                + size_of_val(&lines.rows[..])
        });
        size_of::<Self>() + self.name.len() + unwind.chain(lines).sum::<usize>()
    }

    /// The source of the instruction `offset` bytes into the code, innermost first.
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
