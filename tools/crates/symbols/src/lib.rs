// SPDX-License-Identifier: MIT OR Apache-2.0

//! Names the code in ELF files.
//!
//! - An [`Image`] is a snapshot of what it takes to name one file's code, and a [`Namer`] fills in
//!   a profile's functions from it. That is all that a recorder needs.
//! - A [`Search`] finds a binary and its debug file later, and refuses those of another build.
//!   [`name_profile`] names what it can with them, and [`Sources`] gives lines and inlined calls.

mod address;
mod demangle;
mod dwarf;
mod elf;
mod frames;
mod image;
mod naming;
mod plt;
mod search;
mod sources;
mod table;

pub use address::{ElfAddress, FileOffset, Segment, Segments};
pub use demangle::demangle;
pub use dwarf::with_dwarf;
pub use elf::{Blob, Elf, Section, open_regular, own_vdso, stamp};
pub use frames::UnwindTables;
pub use image::{Image, Symbol};
pub use naming::{Namer, name_profile};
pub use search::{Found, Search, by_build_id, hex};
pub use sources::Sources;
