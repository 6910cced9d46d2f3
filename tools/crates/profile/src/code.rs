// SPDX-License-Identifier: MIT OR Apache-2.0

//! The code that samples point into: files, their functions, and single instructions.
//!
//! Positions in code are called *offsets*. In an ELF file or the vDSO, an offset is a file offset,
//! which is the same in every process that maps the file. In every other [kind](FileKind) of file,
//! it is a run-time address.

use crate::{FileId, FunctionId};
use bstr::BString;
use serde::{Deserialize, Serialize};

/// One version of a program or library, or another container of code such as the kernel.
///
/// A program that is rebuilt during a run gives two files with the same path, so a path does not
/// identify a file. Before a tool takes symbols or instructions from a file on disk, it can compare
/// the build ID, the stamp and the checksum of the code.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct File {
    /// The kind of container, which also decides what the offsets in it mean.
    pub kind: FileKind,
    /// A path, or a label in brackets: `[kernel]`, `[ext4]`, `[vdso]`, `[jit]`, `[anon]`.
    pub path: BString,
    /// The file's build ID. Empty if the file has none, or if it is not known.
    pub build_id: Vec<u8>,
    /// The size and modification time, by which a file without a build ID is recognised.
    pub stamp: Option<FileStamp>,
    /// A checksum of the file's code, if the recorder has read the file. Unlike the build ID, it
    /// cannot be chosen when the file is linked, and unlike the stamp, it survives stripping.
    pub code_sum: Option<u32>,
    /// The file had been deleted or replaced when it was sampled.
    pub deleted: bool,
}

impl File {
    /// A file of which only the kind and the path are known. For code that is in no real file, the
    /// path is a label such as `[jit]`.
    pub fn new(kind: FileKind, path: impl Into<BString>) -> Self {
        Self {
            kind,
            path: path.into(),
            ..Self::default()
        }
    }
}

/// The kinds of [`File`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum FileKind {
    /// A program or library.
    #[default]
    Elf,
    /// The vDSO.
    Vdso,
    /// The kernel itself, or its BPF programs.
    Kernel,
    /// A kernel module.
    Module,
    /// Code that a JIT has named.
    Jit,
    /// User memory without a file.
    Anonymous,
    /// Addresses whose mapping could not be known.
    Unknown,
}

impl FileKind {
    /// Returns whether code of this kind runs in the kernel.
    pub fn is_kernel(self) -> bool {
        matches!(self, Self::Kernel | Self::Module)
    }
}

/// A file's size and modification time when it was sampled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileStamp {
    /// The file's size in bytes.
    pub size: u64,
    /// The modification time, in whole seconds since the epoch.
    pub seconds: i64,
    /// The nanoseconds to add to `seconds`.
    pub nanoseconds: u32,
}

/// A function: a range of code in one file. Two functions of a file may have the same name, as
/// static functions in C can.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Function {
    /// The file that holds the function.
    pub file: FileId,
    /// The symbol's name, not demangled. It is empty for a function in stripped code, which views
    /// show as `file+0xSTART`.
    pub name: BString,
    /// The offset of the function's first byte.
    pub start: u64,
    /// The function's length in bytes.
    pub size: u64,
}

impl Function {
    /// A function that a JIT compiled. All compilations of a function count as one function, so its
    /// range is the whole address space.
    pub fn compiled(file: FileId, name: &[u8]) -> Self {
        Self {
            file,
            name: name.into(),
            start: 0,
            size: u64::MAX,
        }
    }
}

/// One instruction in a file. Each frame of a stack is a location.
///
/// A location does not belong to a process, so all the samples at one instruction of a shared
/// library can use the same location. A reader may add a location without a function, and name it
/// later.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Location {
    /// The file that holds the instruction.
    pub file: FileId,
    /// The offset of one of the instruction's bytes. For a caller's frame, this is the return
    /// address minus one, which lies inside the call instruction.
    pub offset: u64,
    /// The function that holds the instruction, or `None` if none is known.
    pub function: Option<FunctionId>,
    /// The instruction's source lines, innermost first. They are stored only for JIT code, which
    /// has no binary from which a view could read them later.
    pub source: Box<[SourceFrame]>,
}

impl Location {
    /// Makes a location that has no function yet.
    pub fn new(file: FileId, offset: u64) -> Self {
        Self {
            file,
            offset,
            function: None,
            source: Box::default(),
        }
    }
}

/// A source line in a function. An instruction in inlined code has a list of these, in which each
/// function was inlined into the next.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct SourceFrame {
    /// The function's name, not demangled; empty if unknown.
    pub function: BString,
    /// The path of the source file; empty if unknown.
    pub path: BString,
    /// The line number; 0 if unknown.
    pub line: u32,
}
