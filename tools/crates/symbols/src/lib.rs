// SPDX-License-Identifier: MIT OR Apache-2.0

//! Names the code in ELF files.
//!
//! A profile locates each sample by a file and a [`FileOffset`]. This crate turns such an offset
//! into a function, a source line and a chain of inlined calls. It never takes a name from a file
//! that is not the very build that was profiled: where that file cannot be found, the code stays
//! unnamed and the user gets a warning.
//!
//! - An [`Image`] is a snapshot of what it takes to name one file's code, and a [`Namer`] fills in
//!   a profile's functions from an image. The recorder needs nothing more.
//! - A [`Search`] finds a binary and its debug file afterwards, perhaps on another machine.
//!   [`name_profile`] uses a search to name what has no name yet, and [`Sources`] uses one to give
//!   lines and inlined calls.
//! - The [`Cache`] and a [`Bundle`] keep copies of binaries where a search finds them.
//! - [`Elf`] is the reader of ELF files on which the rest is built.
//!
//! # Examples
//!
//! Name a function of the running program from the program's own file:
//!
//! ```
//! use oxprof_symbols::{Elf, Image, demangle};
//!
//! let elf = Elf::open(&std::env::current_exe()?)?;
//! let image = Image::of(&elf)?;
//!
//! // The ELF header holds the address of the entry point at byte 24.
//! let entry = elf.read(oxprof_symbols::FileOffset(24), 8)?;
//! let entry = oxprof_symbols::ElfAddress(u64::from_ne_bytes(entry[..].try_into()?));
//! let offset = image.segments().offset(entry).expect("the entry point is in the file");
//! assert_eq!(image.symbol(offset).expect("the program has symbols").name, "_start");
//!
//! assert_eq!(*demangle(b"_ZN2ns3addEii"), *b"ns::add(int, int)");
//! # anyhow::Ok(())
//! ```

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
mod go;
mod host;
mod identity;
mod image;
mod kernel_search;
mod members;
mod modules;
mod naming;
mod placement;
mod plt;
mod search;
mod sources;
mod store;
mod table;
mod unwind_extras;
mod vdso;

pub use address::{ElfAddress, Segment, Segments};
pub use bundle::{BUNDLED_SOURCES, Bundle};
pub use cache::{Cache, Installed, Original, is_packaged};
pub use demangle::{demangle, folded_names};
pub use dwarf::with_dwarf;
pub use elf::{Blob, Elf, Section};
pub use frames::UnwindTables;
pub use go::{GoFunction, GoTable};
pub use host::{inode_generation, loaded_build_id, open_regular, stamp};
pub use image::{EntryPoint, Image, Symbol};
pub use modules::section_offset;
pub use naming::{Namer, name_profile};
pub use oxprof_abi::FileOffset;
pub use search::{Found, Search, beneath};
pub use sources::Sources;
pub use store::{by_build_id, hex};
pub use unwind_extras::{Landmark, UnwindExtras};
pub use vdso::{own_vdso, vdso_32};
