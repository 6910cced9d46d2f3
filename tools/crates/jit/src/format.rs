// SPDX-License-Identifier: MIT OR Apache-2.0

//! The constants of the jitdump format, and of the additions that our JVMTI agent makes to it.
//!
//! A jitdump is a file header followed by records. Each record begins with a head that gives its
//! kind, its length and its time. All fields have the machine's byte order, and none is aligned.
//!
//! Both the agent and the reader compile this file. `Documentation/jit.rst` describes the
//! additions.

/// The first field of the file header.
pub const MAGIC: u32 = 0x4a69_5444;
/// The length of the file header.
pub const HEADER_BYTES: usize = 40;
/// The length of a record's head: its kind, its length and its time.
pub const HEAD_BYTES: usize = 16;

/// The kind of record that says that code was placed at an address.
pub const LOAD: u32 = 0;
/// The kind of record that says that code was moved to another address.
pub const MOVE: u32 = 1;
/// The kind of record that holds the source lines of the next load: a debug record.
pub const DEBUG_INFO: u32 = 2;
/// The kind of record that says that the JIT will report nothing further.
pub const CLOSE: u32 = 3;
/// The kind of record that holds the `.eh_frame` of the next load.
pub const UNWIND_INFO: u32 = 4;

/// The value in the header's padding field that marks a file as written by the agent.
pub const AGENT: u32 = u32::from_ne_bytes(*b"OXP1");
/// In a debug record without entries, this tag says that the code at the record's address was
/// unloaded.
pub const UNLOAD_TAG: [u8; 8] = *b"OXunload";
/// After the entries of a debug record, this tag introduces the tables of inlined methods.
pub const INLINE_TAG: [u8; 8] = *b"OXinline";
/// In a debug record without entries, this tag introduces the earliest time at which the code of
/// the next load may have run.
pub const EARLIEST_TAG: [u8; 8] = *b"OXearly\0";

/// The longest that an idle JVM is assumed to take from queueing an event to reporting it to the
/// agent, in nanoseconds.
pub const WAKE_TIME: u64 = 100_000_000;
