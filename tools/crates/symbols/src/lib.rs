// SPDX-License-Identifier: MIT OR Apache-2.0

//! Names the code in ELF files.
//!
//! - An [`Image`] is a snapshot of what it takes to name one file's code, and a [`Namer`] fills in
//!   a profile's functions from it. That is all that a recorder needs.
//! - A [`Search`] finds a binary and its debug file later, and refuses those of another build.
//!   [`name_profile`] names what it can with them, and [`Sources`] gives lines and inlined calls.
//! - The [`Cache`] and a [`Bundle`] keep binaries where a search finds them.

mod address;
mod bundle;
mod cache;
mod debuginfod;
mod demangle;
mod dropped;
mod dwarf;
mod dwz;
mod elf;
mod embedded;
mod frames;
mod host;
mod image;
mod naming;
mod placement;
mod plt;
mod search;
mod sources;
mod store;
mod table;

pub use address::{ElfAddress, FileOffset, Segment, Segments};
pub use bundle::{BUNDLED_SOURCES, Bundle};
pub use cache::Cache;
pub use demangle::demangle;
pub use dwarf::with_dwarf;
pub use elf::{Blob, Elf, Section};
pub use frames::UnwindTables;
pub use host::{inode_generation, loaded_build_id, open_regular, own_vdso, stamp};
pub use image::{Image, Symbol};
pub use naming::{Namer, name_profile};
pub use search::{Found, Search, beneath, directory};
pub use sources::Sources;
pub use store::{by_build_id, hex};
