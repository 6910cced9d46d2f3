// SPDX-License-Identifier: MIT OR Apache-2.0

//! Chooses among aliases: the symbols of an ELF file that name the same address.
//!
//! A function often has several names, such as `malloc` and `__libc_malloc`. The rule here is
//! perf's, so that every oxprof command and `perf report` call a function the same. Both
//! `oxprof-symbols` and the arcs library use it. The arcs library runs inside the profiled program,
//! which is why the rule has a crate of its own that neither allocates nor depends on anything.
//!
//! # Examples
//!
//! ```
//! use oxprof_alias::rank;
//!
//! // The `st_info` of a function with each binding.
//! let (local, global, weak) = (0x02, 0x12, 0x22);
//! assert!(rank(b"malloc", global, 64) > rank(b"__libc_malloc", global, 64));
//! assert!(rank(b"__libc_malloc", global, 64) > rank(b"malloc", local, 64));
//! assert!(rank(b"__libc_malloc", local, 64) > rank(b"malloc", weak, 64));
//! ```

#![no_std]

const STT_NOTYPE: u8 = 0;
const STB_GLOBAL: u8 = 1;
const STB_WEAK: u8 = 2;

/// Ranks a symbol by its name, its `st_info` and its `st_size`.
///
/// The alias with the greatest rank names the function. Among equals, callers keep the one that
/// comes first in the symbol table. In order of importance, the better symbol has a size, has a
/// type, is not weak, is global, has fewer leading underscores, and has the longer name.
pub fn rank(name: &[u8], info: u8, size: u64) -> impl Ord + use<> {
    let underscores = name.iter().take_while(|&&byte| byte == b'_').count();
    let (binding, kind) = (info >> 4, info & 0xf);
    (
        size != 0,
        kind != STT_NOTYPE,
        binding != STB_WEAK,
        binding == STB_GLOBAL,
        core::cmp::Reverse(underscores),
        name.len(),
    )
}
