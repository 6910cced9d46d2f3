// SPDX-License-Identifier: MIT OR Apache-2.0

//! The layout of an arc table, compiled by both the hooks and the reader.
//!
//! A table is a row of 64-byte cells of little-endian words. The first four are the [`Header`].
//! Each of the others is unused, or holds a record whose first word is its kind, or holds part of
//! a text. Records refer to each other by cell number, and 0 is none. A record's kind is written
//! last, so the file can be read whenever its process dies.
//!
//! `W` is the type of a word: `u64` to the reader, and an atomic to the hooks.

/// The first bytes of a table.
pub const MAGIC: [u8; 8] = *b"OXARCS\0\x01";
/// The size of a cell, which is a cache line.
pub const CELL: usize = 64;
/// The cells of the header.
pub const HEADER_CELLS: usize = 4;
/// The size of the largest table.
pub const MAX_BYTES: usize = 1 << 32;

/// Tables are called this, then the process ID, then `.N` if that name was taken.
pub const NAME_PREFIX: &str = "oxprof.arcs.";
/// The environment variable that names the event.
pub const EVENT_VARIABLE: &str = "PROF_EVENT";
/// The environment variable that names the directory for tables.
pub const DIRECTORY_VARIABLE: &str = "PROF_DIR";

/// The kinds of record. A reader skips others.
pub mod kind {
    /// A length in bytes, and then those bytes, which run on into the next cells.
    pub const TEXT: u64 = 1;
    /// A [`Thread`](super::Thread).
    pub const THREAD: u64 = 2;
    /// A [`File`](super::File).
    pub const FILE: u64 = 3;
    /// A [`Function`](super::Function).
    pub const FUNCTION: u64 = 4;
    /// An [`Arc`](super::Arc).
    pub const ARC: u64 = 5;
}

/// The units of costs.
pub mod unit {
    /// Ticks of the cycle clock.
    pub const TICKS: u64 = 0;
    /// Nanoseconds.
    pub const NANOSECONDS: u64 = 1;
    /// Occurrences.
    pub const COUNT: u64 = 2;
}

/// Declares a struct of nothing but words.
macro_rules! words {
    ($($(#[$doc:meta])* $name:ident[$cells:expr] { $($(#[$about:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default)]
        #[repr(C)]
        pub struct $name<W> {
            $($(#[$about])* pub $field: $type,)*
        }

        const _: () = assert!(size_of::<$name<u64>>() <= $cells * CELL);
        // SAFETY: Its fields are all words, so it has no padding and no invalid values.
        unsafe impl<W: bytemuck::Zeroable> bytemuck::Zeroable for $name<W> {}
        // SAFETY: As above.
        unsafe impl bytemuck::Pod for $name<u64> {}
    )*};
}

words! {
    /// One program in one process.
    Header[HEADER_CELLS] {
        /// [`MAGIC`].
        magic: W,
        /// The size that the file has reached.
        bytes: W,
        /// The process.
        pid: W,
        /// Its parent.
        parent: W,
        /// Text: its name.
        name: W,
        /// Text: its arguments, each ended by a NUL.
        arguments: W,
        /// Text: the name of the event.
        event: W,
        /// One of [`unit`](mod@unit).
        unit: W,
        /// The ELF machine.
        machine: W,
        /// Text: the host's name.
        host: W,
        /// Text: the kernel's release.
        kernel: W,
        /// When counting began, since the epoch, in nanoseconds.
        wall_start: W,
        /// When counting began: ticks, and `CLOCK_MONOTONIC` nanoseconds.
        start: [W; 2],
        /// An earlier moment, likewise, which gives the length of a tick.
        earlier: [W; 2],
        /// When the process called `exit`, `_exit` or `exec`, likewise; else zeros.
        end: [W; 2],
        /// Calls that were not counted, for want of memory, disk space or a counter.
        lost_calls: W,
        /// Returns from calls that were not on the shadow stack.
        stray_returns: W,
        /// Calls that were found to have ended without a return or a visible jump.
        missed_returns: W,
    }

    /// A thread, or the signal handlers that interrupted its hooks.
    Thread[2] {
        /// [`kind::THREAD`].
        kind: W,
        /// Its ID.
        tid: W,
        /// Its name, padded with NULs.
        name: [W; 2],
        /// The counter at the last hook.
        counter: W,
        /// The cost so far, without that of the hooks.
        clock: W,
        /// The running [`Function`] in the low half, and the [`Arc`] to it in the high half.
        top: W,
        /// How long a hardware counter has been enabled, in nanoseconds.
        enabled: W,
        /// How much of that it has counted.
        running: W,
    }

    /// One version of a program or library.
    File[1] {
        /// [`kind::FILE`].
        kind: W,
        /// Text: its path; none for memory without a file.
        path: W,
        /// Text: its build ID.
        build_id: W,
        /// Its size; 0 if it could not be opened.
        size: W,
        /// Its modification time.
        seconds: W,
        /// Within that second.
        nanoseconds: W,
        /// 1 if the path no longer led to it.
        deleted: W,
    }

    /// A function that was called.
    Function[1] {
        /// [`kind::FUNCTION`].
        kind: W,
        /// Its [`File`].
        file: W,
        /// The file offset of its entry.
        offset: W,
        /// In bytes; 0 if unknown.
        size: W,
        /// Text: its symbol, if the file has one for it.
        name: W,
    }

    /// The calls of one thread from one function to another.
    Arc[1] {
        /// [`kind::ARC`].
        kind: W,
        /// The [`Thread`].
        thread: W,
        /// The calling [`Function`] in the low half, and the called one in the high half.
        functions: W,
        /// How many calls.
        calls: W,
        /// Their cost in the callee itself.
        self_cost: W,
        /// The whole cost of those that have returned, unless they were recursive.
        total_cost: W,
        /// One more than the thread's clock when a call began that will add to `total_cost`, or 0.
        open_since: W,
        /// Working space of the hooks.
        balance: W,
    }
}
