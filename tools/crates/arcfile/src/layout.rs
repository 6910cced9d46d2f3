// SPDX-License-Identifier: MIT OR Apache-2.0

//! The layout of an arc table. Both the arcs library and the reader compile this file.
//!
//! A table is a row of 64-byte *cells*, each of eight little-endian words. The first four cells are
//! the [`Header`]. Each later cell is unused, or begins a record whose first word is its [`kind`],
//! or continues such a record. Records refer to each other by cell number, and 0 means none. A
//! field marked "Text" holds the cell number of a text record.
//!
//! The library writes a record's kind after its other fields (a text's, before its bytes). The file
//! is therefore readable at whatever moment its process dies.
//!
//! `W` is the type of a word: `u64` in the reader, and an atomic in the library.

/// The first bytes of a table.
pub const MAGIC: [u8; 8] = *b"OXARCS\0\x01";
/// The size of a cell, which is a cache line.
pub const CELL: usize = 64;
/// How many cells the header takes.
pub const HEADER_CELLS: usize = 4;
/// The size of the largest table, in bytes.
pub const MAX_BYTES: usize = 1 << 32;

/// A table's file name is this prefix, then the process ID, and then `.N` if that name was taken.
pub const NAME_PREFIX: &str = "oxprof.arcs.";
/// The environment variable that names the event.
pub const EVENT_VARIABLE: &str = "PROF_EVENT";
/// The environment variable that names the directory for tables.
pub const DIRECTORY_VARIABLE: &str = "PROF_DIR";

/// The kinds of record. A reader skips a cell of any other kind.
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

/// Declares records that consist only of words, and checks that each fits in its number of cells.
macro_rules! words {
    ($($(#[$doc:meta])* $name:ident[$cells:expr] { $($(#[$about:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default)]
        #[repr(C)]
        pub struct $name<W> {
            $($(#[$about])* pub $field: $type,)*
        }

        const _: () = assert!(size_of::<$name<u64>>() <= $cells * CELL);
        // SAFETY: Every field is a `W` or an array of `W`, so zeros are valid if they are valid for
        // `W`.
        unsafe impl<W: bytemuck::Zeroable> bytemuck::Zeroable for $name<W> {}
        // SAFETY: The struct is `repr(C)` and made only of `u64`, so it has no padding and any
        // bytes are valid.
        unsafe impl bytemuck::Pod for $name<u64> {}
    )*};
}

words! {
    /// Describes the run of one program in one process.
    Header[HEADER_CELLS] {
        /// [`MAGIC`].
        magic: W,
        /// The size that the file has reached.
        bytes: W,
        /// The process ID.
        pid: W,
        /// The parent's process ID.
        parent: W,
        /// Text: the process's name.
        name: W,
        /// Text: the program's arguments, each ended by a NUL.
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
        /// When counting began, in nanoseconds since 1970.
        wall_start: W,
        /// When counting began: ticks, and `CLOCK_MONOTONIC` nanoseconds.
        start: [W; 2],
        /// An earlier moment, in the same form as `start`. The reader works out the length of a
        /// tick from it.
        earlier: [W; 2],
        /// When the process called `exit`, `_exit` or `exec`, in the same form as `start`. Zeros if
        /// it has not.
        end: [W; 2],
        /// Calls that were not counted, for want of memory, disk space or a counter, or in a
        /// sandbox.
        lost_calls: W,
        /// Returns from calls that were not on the shadow stack.
        stray_returns: W,
        /// Calls that were found to have ended without a return or a visible jump.
        missed_returns: W,
        /// Text: what the hooks need and the program's sandbox forbids, if counting stopped for
        /// that reason.
        forbidden: W,
    }

    /// One shadow stack: that of a thread, or that of the signal handlers that interrupted the
    /// thread's hooks.
    Thread[2] {
        /// [`kind::THREAD`].
        kind: W,
        /// The thread ID.
        tid: W,
        /// The thread's name, padded with NULs.
        name: [W; 2],
        /// The counter's value at the last hook.
        counter: W,
        /// The sum of all costs charged so far, which leaves out the hooks' own overhead.
        clock: W,
        /// The running [`Function`] in the low half, and the [`Arc`] by which it was called in the
        /// high half.
        top: W,
        /// How long a hardware counter has been enabled, in nanoseconds.
        enabled: W,
        /// How many of those nanoseconds the counter has really counted.
        running: W,
    }

    /// One version of a program or library.
    File[1] {
        /// [`kind::FILE`].
        kind: W,
        /// Text: the file's path; none for code in memory without a file.
        path: W,
        /// Text: the file's build ID.
        build_id: W,
        /// The file's size; 0 if it could not be opened.
        size: W,
        /// The file's modification time, in seconds since 1970.
        seconds: W,
        /// The nanoseconds of the modification time.
        nanoseconds: W,
        /// 1 if the file had been deleted or replaced when it was first seen, and else 0.
        deleted: W,
    }

    /// A function that was called.
    Function[1] {
        /// [`kind::FUNCTION`].
        kind: W,
        /// The [`File`] that holds the function.
        file: W,
        /// The file offset of the function's first instruction.
        offset: W,
        /// The function's size in bytes; 0 if unknown.
        size: W,
        /// Text: the function's symbol, if the file has one.
        name: W,
    }

    /// The calls of one thread from one function to another.
    Arc[1] {
        /// [`kind::ARC`].
        kind: W,
        /// The [`Thread`] that made the calls.
        thread: W,
        /// The calling [`Function`] in the low half, and the called one in the high half.
        functions: W,
        /// How many calls there were.
        calls: W,
        /// The cost of the calls in the callee itself.
        self_cost: W,
        /// The whole cost of the calls that have returned. Recursive calls add nothing.
        total_cost: W,
        /// While a call that will add to `total_cost` is in progress, one more than the thread's
        /// clock when the call began. Otherwise 0.
        open_since: W,
        /// The library's running remainder from taking off the hooks' overhead. The reader ignores
        /// it.
        balance: W,
    }
}
