// SPDX-License-Identifier: MIT OR Apache-2.0

//! Code: files, the functions in them, and the instructions in those.
//!
//! An *offset* is a file offset in an ELF file or the vDSO, and a run-time address elsewhere.

use crate::{FileId, FunctionId};
use bstr::BString;

/// One version of something that holds code. Two files may have the same path.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct File {
    /// What it is.
    pub kind: FileKind,
    /// A path, or a label in brackets: `[kernel]`, `[ext4]`, `[vdso]`, `[jit]`, `[anon]`.
    pub path: BString,
    /// Empty if it has none, or if that is not known.
    pub build_id: Vec<u8>,
    /// Recognises a file that has no build ID.
    pub stamp: Option<FileStamp>,
    /// The path no longer led to it when it was sampled.
    pub deleted: bool,
}

/// What a [`File`] is.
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
    /// Whether its code runs in the kernel.
    pub fn is_kernel(self) -> bool {
        matches!(self, Self::Kernel | Self::Module)
    }
}

/// A file's size and modification time when it was sampled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct FileStamp {
    /// In bytes.
    pub size: u64,
    /// Since the epoch.
    pub seconds: i64,
    /// Within that second.
    pub nanoseconds: u32,
}

/// A range of code. Two functions of one file may have the same name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Function {
    /// Where it is.
    pub file: FileId,
    /// As the file spells it, so not demangled. Empty in stripped code, which is shown as
    /// `file+0xSTART`.
    pub name: BString,
    /// The offset of its first byte.
    pub start: u64,
    /// In bytes.
    pub size: u64,
}

/// An instruction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    /// Where it is.
    pub file: FileId,
    /// The offset of one of its bytes. For a caller, that is the return address minus one.
    pub offset: u64,
    /// `None` if no function is known to hold it.
    pub function: Option<FunctionId>,
    /// Its source, innermost first, where no binary could tell it later: in JIT code.
    pub source: Box<[SourceFrame]>,
}

impl Location {
    /// A location that has not been named.
    pub fn new(file: FileId, offset: u64) -> Self {
        Self {
            file,
            offset,
            function: None,
            source: Box::default(),
        }
    }
}

/// A line in a function, which may have been inlined into the next frame.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct SourceFrame {
    /// Not demangled; empty if unknown.
    pub function: BString,
    /// The source file; empty if unknown.
    pub path: BString,
    /// 0 if unknown.
    pub line: u32,
}
