// SPDX-License-Identifier: MIT OR Apache-2.0

//! The numbers of the jitdump format and of the agent's additions to it.
//!
//! Both the agent and the reader compile this file. `Documentation/jit.rst` describes the
//! additions. All fields have the machine's byte order, and none is aligned.

/// The first field of the file header.
pub const MAGIC: u32 = 0x4a69_5444;
/// The length of the file header.
pub const HEADER_BYTES: usize = 40;
/// The length of a record's head: its kind, its length and its time.
pub const HEAD_BYTES: usize = 16;

/// Code was placed at an address.
pub const LOAD: u32 = 0;
/// Code went to another address.
pub const MOVE: u32 = 1;
/// The source lines of the next load.
pub const DEBUG_INFO: u32 = 2;
/// The JIT reports nothing further.
pub const CLOSE: u32 = 3;
/// The unwind tables of the next load.
pub const UNWIND_INFO: u32 = 4;

/// What the agent puts in the header's padding.
pub const AGENT: u32 = u32::from_ne_bytes(*b"OXP1");
/// Follows the entries of a debug record, of which there are none: the code is gone.
pub const UNLOAD_TAG: [u8; 8] = *b"OXunload";
/// Follows the entries of a debug record, and precedes a table of inlined methods.
pub const INLINE_TAG: [u8; 8] = *b"OXinline";
/// Follows the entries of a debug record, of which there are none, and precedes a time: from then
/// on the code of the next load may have run.
pub const EARLIEST_TAG: [u8; 8] = *b"OXearly\0";

/// How many nanoseconds the JVM is allowed from queueing an event to reporting it, if no other
/// event is waiting.
pub const WAKE_TIME: u64 = 100_000_000;
