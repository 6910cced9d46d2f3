// SPDX-License-Identifier: MIT OR Apache-2.0

//! Names and lines, against what compilers, linkers and binutils say.

mod damage;
mod debug_files;
mod go;
mod identity;
mod lines;
mod members;
mod names;
mod stubs;
mod support;
