// SPDX-License-Identifier: MIT OR Apache-2.0

//! Copies the names, lines and inlined methods of a compiled method out of the JVM.

use crate::jvmti::{Env, Error, InlineStack, Line, MapEntry, Method};
use crate::names;
use std::collections::HashMap;
use std::ops::Range;

/// A method's name, source file and lines. Whatever the JVM does not tell is empty.
#[derive(Default)]
pub struct MethodInfo {
    pub name: String,
    pub path: String,
    /// Sorted by bytecode index.
    lines: Vec<Line>,
}

impl MethodInfo {
    fn new(env: Env, method: Method) -> Result<Self, Error> {
        let (name, descriptor) = env.method_name(method)?;
        let class = env.class_of(method)?;
        let signature = env.class_signature(class)?;
        // Native methods, and classes compiled without debug information, may lack a file and
        // lines.
        let file = env.source_file(class);
        let mut lines = env.lines(method).unwrap_or_default();
        lines.sort_by_key(|line| line.bytecode);
        Ok(Self {
            name: names::method(&signature, &name, &descriptor),
            path: file.map_or(String::new(), |file| names::source_path(&signature, &file)),
            lines,
        })
    }

    /// The line of a bytecode, or 0. A method's entry has the index -1, and gets its first line.
    fn line(&self, bytecode: i64) -> u32 {
        let before = |line: &Line| line.bytecode <= bytecode.max(0);
        let lines = &self.lines[..self.lines.partition_point(before)];
        lines.last().map_or(0, |line| line.number.max(0) as u32)
    }
}

/// A line of a method, and where that method was inlined.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Frame {
    /// The caller's index in [`LineTable::frames`] plus one, or 0.
    pub caller: u32,
    /// An index in [`LineTable::methods`].
    pub method: u32,
    pub line: u32,
}

/// Says for each offset in one compiled method which line, of which inlined method, the code is
/// from.
///
/// A row points to a frame, and each frame points to the frame that it was inlined in. Frames and
/// methods are stored once each.
#[derive(Default)]
pub struct LineTable {
    /// The compiled method is the first.
    pub methods: Vec<MethodInfo>,
    pub frames: Vec<Frame>,
    /// Rising offsets in the code, each with the index of the innermost frame from there on.
    pub rows: Vec<(u32, u32)>,
    method_index: HashMap<Method, u32>,
    frame_index: HashMap<Frame, u32>,
}

impl LineTable {
    /// Describes `method`, which was compiled to the addresses `code`.
    ///
    /// `stacks` is HotSpot's record of inlining. If it is empty, the standard `map` is used, which
    /// knows only the outermost method.
    pub fn new(
        env: Env,
        method: Method,
        code: Range<usize>,
        stacks: &[InlineStack],
        map: &[MapEntry],
    ) -> Result<Self, Error> {
        let mut source = Self::default();
        source.methods.push(MethodInfo::new(env, method)?);
        source.method_index.insert(method, 0);

        // HotSpot gives each stack the address at which its instructions end, not begin.
        let mut start = code.start;
        for stack in stacks {
            if start < stack.end && stack.end <= code.end {
                source.add_row(env, start - code.start, stack.frames());
                start = stack.end;
            }
        }
        if !stacks.is_empty() {
            // The rest of the code is stubs and exception handlers, which belong to no line.
            let frame = source.intern(Frame {
                caller: 0,
                method: 0,
                line: 0,
            });
            source.rows.push(((start - code.start) as u32, frame));
            return Ok(source);
        }
        for entry in map {
            if (start..code.end).contains(&entry.address) {
                let frames = [(method, entry.bytecode)];
                source.add_row(env, entry.address - code.start, frames.into_iter());
                start = entry.address + 1;
            }
        }
        Ok(source)
    }

    /// Adds a row at `offset` for `frames`, outermost first, unless the previous row says the same.
    fn add_row(&mut self, env: Env, offset: usize, frames: impl Iterator<Item = (Method, i64)>) {
        let mut caller = 0;
        for (id, bytecode) in frames {
            let method = *self.method_index.entry(id).or_insert_with(|| {
                self.methods
                    .push(MethodInfo::new(env, id).unwrap_or_default());
                self.methods.len() as u32 - 1
            });
            let line = self.methods[method as usize].line(bytecode);
            caller = 1 + self.intern(Frame {
                caller,
                method,
                line,
            });
        }
        let previous = self.rows.last().map(|&(_, frame)| frame);
        if let Some(frame) = caller.checked_sub(1).filter(|&new| Some(new) != previous) {
            self.rows.push((offset as u32, frame));
        }
    }

    /// The index of `frame`, which is added if it is new.
    fn intern(&mut self, frame: Frame) -> u32 {
        *self.frame_index.entry(frame).or_insert_with(|| {
            self.frames.push(frame);
            self.frames.len() as u32 - 1
        })
    }
}
