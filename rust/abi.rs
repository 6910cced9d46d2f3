// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Record codes and layouts, compiled by both the driver and the tools.
//!
//! This file depends on nothing but `core`. `Documentation/streams.rst` describes the same formats
//! in prose, and the tests hold bytes written from that page.
//!
//! A version 2 stream is [`MAGIC`] and then records. A record is a whole number of little-endian
//! 64-bit words, and the first is a [`Head`]. Later releases may add kinds, and words at the end of
//! a record; a reader skips both. A *text* is a word with a length in bytes, and then those bytes,
//! padded with zeros to a whole word. Times are `CLOCK_MONOTONIC` nanoseconds. `a:b` is a word with
//! `a` in its low half and `b` in its high half.

#[path = "abi/codes.rs"] // This file is a module in the driver, and a crate's root in the tools.
mod codes;
#[path = "abi/numbers.rs"]
mod numbers;
#[path = "abi/periods.rs"]
mod periods;

pub use codes::{Loss, StackEnd, ThreadState};
pub use numbers::{Cookie, FileOffset, RuntimeAddress, User};
pub use periods::Periods;

/// The first bytes of a version 2 stream.
pub const MAGIC: [u8; 8] = *b"OXSTRM\0\x02";

/// What `statfs` reports for oprofilefs.
pub const FS_MAGIC: u32 = 0x6f70_726f;

/// The kinds of record, each with its [`Head::detail`] and the words that follow its head.
pub mod kind {
    /// Opens the stream. Detail: ELF machine. Words: the number of possible CPUs, text kernel
    /// release, text kernel version, text host name.
    pub const HEADER: u8 = 1;
    /// Sampling began. Words: time, `CLOCK_REALTIME` nanoseconds at that time.
    pub const START: u8 = 2;
    /// Describes a sample source. Detail: event number. Words: period, text name.
    pub const EVENT: u8 = 3;
    /// The samples that follow were taken on this CPU. Detail: the CPU. A [`TASK`] comes before
    /// the next sample.
    pub const CPU: u8 = 4;
    /// The samples that follow belong to this task. Words: a [`Task`](super::Task).
    pub const TASK: u8 = 5;
    /// Detail: a [`Sample`](super::Sample). Words: time, the kernel frames, the user frames, and
    /// then [`attachment`](super::attachment)s up to the end of the record.
    ///
    /// Frames run from the innermost outwards. A kernel frame is an address, and a user frame a
    /// [`Frame`](super::Frame). Each points into the instruction to blame, so a caller is its
    /// return address minus one.
    pub const SAMPLE: u8 = 6;
    /// Defines a cookie, before its first use. Detail: the cookie. Words:
    /// [`cookie`](super::cookie) flags, device, inode, size, modification time in seconds, its
    /// nanoseconds, text path, the [`User`](super::User) who opened the file, the one who owns it.
    pub const COOKIE: u8 = 7;
    /// Names kernel code, before its first use, and replaces every earlier symbol that it
    /// overlaps. Words: address, size, text name (empty if unknown), text module (empty for the
    /// kernel itself).
    pub const SYMBOL: u8 = 8;
    /// A process was created. Words: time, `pid:parent pid`, its start time, the parent's start
    /// time, the exec count of both.
    pub const FORK: u8 = 9;
    /// A process began a new program. Words: time, `pid:parent pid`, its start time, its new exec
    /// count, text arguments. Each argument ends in a NUL. The text is cut at
    /// [`MAX_ARGUMENT_BYTES`](super::limit::MAX_ARGUMENT_BYTES), and empty unless `arguments` is
    /// set.
    pub const EXEC: u8 = 10;
    /// The last thread of a process exited. Words: time, pid, its start time.
    pub const EXIT: u8 = 11;
    /// Detail: 1 if a module was loaded, 0 if it was unloaded. Words: time, text name.
    pub const MODULE: u8 = 12;
    /// Samples were lost. Detail: a [`Loss`](super::Loss). Words: time, how many more.
    pub const LOSS: u8 = 13;
    /// How long a hardware counter counted, summed over CPUs. Detail: event number. Words:
    /// nanoseconds enabled, nanoseconds running.
    pub const EVENT_TIME: u8 = 14;
    /// Sampling stopped, and nothing follows. Words: a [`Totals`](super::Totals).
    pub const END: u8 = 15;
    /// A process has run code from too many new files. Its frames in further new files are
    /// [unknown](super::Frame::Unknown) for a while. Words: pid, text process name.
    pub const OVER_QUOTA: u8 = 16;
    /// Names the cgroup of a process that has just begun a new program. Words: time, the cgroup's ID, text
    /// path from the root of the hierarchy.
    pub const CGROUP: u8 = 17;
}

/// The kinds of record nested in a sample.
pub mod attachment {
    /// An architecture record. Detail: its type, from [`arch_record`](super::arch_record). Words:
    /// as that type says.
    pub const ARCH: u8 = 32;
    /// The link register, which names the caller of the innermost user frame if that function has
    /// not saved it yet. Words: a [`Frame`](super::Frame).
    pub const LINK: u8 = 33;
    /// The registers of the last user frame, whose callers the reader is to find. Detail: a bit for
    /// each register that is known, by its DWARF number, and [`registers`](super::registers) flags.
    /// Words: the PC, the bits of a return address that are no signature, how many more frames the
    /// depth limit allows, the known registers. The next three attachments come with it.
    pub const REGISTERS: u8 = 34;
    /// Words: the address of the copy, the end of the stack, the stack pointer with which the
    /// program began, the copy. What could not be read is [`HOLE`](super::HOLE).
    pub const STACK: u8 = 35;
    /// The code that those registers and that copy point into. Words, for each range: its address,
    /// its length, the [`Frame`](super::Frame) of its first byte.
    pub const CODE: u8 = 36;
    /// The instructions that those registers and that copy point at in the vDSO or in anonymous
    /// code. Words, for each pointer: the pointer, the 8 bytes that it points at.
    pub const TEXT: u8 = 37;
    /// What tells whether the innermost user frame, which is in generated code, has set up its
    /// frame pointer. Words: [`LEAF_TEXT_WORDS`] of instructions from its PC on, and then a
    /// [`Frame`](super::Frame) for each place that may hold its return address, or 0 if that place
    /// does not point into code. The places are the words from the stack pointer upwards, or on
    /// arm64 the link register.
    pub const LEAF: u8 = 38;
    /// The stack that a signal interrupted, if [`STACK`] is an alternate signal stack. Words: as in
    /// [`STACK`].
    pub const OTHER_STACK: u8 = 39;
    /// The [`Periods`](super::Periods) that a sample of the wall clock stands for, unless that is one
    /// period of running. It is the sample's last attachment.
    pub const PERIODS: u8 = 40;

    /// How many words of instructions are sent for an interrupted frame in generated code.
    pub const LEAF_TEXT_WORDS: usize = 12;
    /// The most places that a [`LEAF`] has.
    pub const LEAF_PLACES: usize = 16;
    /// The length of the longest [`LEAF`], its head included.
    pub const LEAF_WORDS: usize = 1 + LEAF_TEXT_WORDS + LEAF_PLACES;
}

/// The flags of [`attachment::REGISTERS`].
pub mod registers {
    /// The PC is an instruction that was interrupted, rather than a return address.
    pub const INTERRUPTED: u64 = 1 << 32;
    /// The frame was reached through a frame pointer.
    pub const BY_POINTER: u64 = 1 << 33;
    /// The registers are those of the first user frame, whose callers the sample already has. This
    /// is the extra copy of [`user_unwind::BOTH`](super::user_unwind::BOTH).
    pub const REPEAT: u64 = 1 << 34;
    /// The registers are those of 32-bit x86 code.
    pub const COMPAT: u64 = 1 << 35;
    /// An earlier step of the walk was a guess, so the stack cannot be called whole.
    pub const GUESSED: u64 = 1 << 36;
}

/// Stands for a word of a stack that was not in memory.
pub const HOLE: u64 = u64::MAX;

/// The values of the control file `user_unwind`.
pub mod user_unwind {
    /// Follow frame pointers.
    pub const FRAME_POINTERS: u64 = 0;
    /// Use the tables that have been loaded, and copy the stack where one is missing.
    pub const TABLES: u64 = 1;
    /// Use the tables, and also copy every stack, so that the reader can check the driver's walk.
    pub const BOTH: u64 = 2;
}

/// The types of architecture record.
pub mod arch_record {
    /// AMD IBS fetch: `capabilities:processor`, then the registers in the order that perf stores
    /// them. The processor is its family times 256 plus its model.
    pub const IBS_FETCH: u8 = 13;
    /// AMD IBS op, laid out as [`IBS_FETCH`] is.
    pub const IBS_OP: u8 = 14;
    /// The wait that a sample of [`WAKEUP`](super::event::WAKEUP) has ended: the ID of the waiting
    /// thread, and the [`begin`](super::Periods::begin) of that wait's sample.
    pub const WAKEUP: u8 = 15;
}

/// Event numbers. Those below [`event::TIMER`] are the numbered counter directories.
pub mod event {
    /// The timer, whose period is in nanoseconds.
    pub const TIMER: u8 = 8;
    /// AMD IBS fetch sampling.
    pub const IBS_FETCH: u8 = 9;
    /// AMD IBS op sampling.
    pub const IBS_OP: u8 = 10;
    /// The wall clock, which samples each thread whether it runs or not. Its period is in nanoseconds.
    pub const WALL: u8 = 11;
    /// The end of a wait that the wall clock has sampled. The stack is that of the waker.
    pub const WAKEUP: u8 = 12;
    /// The first probe that was [added](super::ioctl::ADD_PROBE). The others follow it.
    pub const PROBE: u8 = 16;
}

/// The flags of a [`kind::COOKIE`] record.
pub mod cookie {
    /// The path no longer led to the file when the cookie was made.
    pub const DELETED: u64 = 1;
    /// The file had just been written, so an equal modification time proves nothing.
    pub const FRESH: u64 = 2;
    /// The file is on FUSE, where the server can claim any owner for it.
    pub const FUSE: u64 = 4;
    /// A shared mapping could write the file, so its contents can change without a trace.
    pub const WRITABLE: u64 = 8;
}

/// The ioctls of an open `stream` or `buffer`. The argument is a cookie, unless said otherwise.
///
/// `include/uapi/linux/oprofile.h` has the same numbers for C.
pub mod ioctl {
    const fn request(number: u32) -> u32 {
        (0xbc << 8) | number
    }

    /// Returns a read-only descriptor of the cookie's file. `ESTALE`: its contents have changed.
    pub const OPEN_COOKIE: u32 = request(1);
    /// Succeeds if the contents are still those that were sampled, else `ESTALE`.
    pub const CHECK_COOKIE: u32 = request(2);
    /// Drops the driver's reference to the file. The cookie keeps its meaning, but cannot be
    /// opened again.
    pub const RELEASE_COOKIE: u32 = request(3);
    /// Gives a cookie its unwind table. The argument points at words: the cookie, the number of
    /// rows, and two for each row.
    pub const LOAD_TABLE: u32 = request(4);
    /// Returns an `O_PATH` descriptor of the cookie's file, without asking its file system.
    pub const LOCATE_COOKIE: u32 = request(5);
    /// Stops the use of some cookies, so that their files get new ones. The argument points at
    /// 32-bit words: a count, and that many cookies in rising order.
    pub const FORGET_COOKIES: u32 = request(6);
    /// The most cookies in one such request.
    pub const MAX_FORGOTTEN: usize = 16_384;
    /// Says that a program's generated code keeps frame pointers, so that the driver can walk
    /// through it. The argument points at three words: the pid, the start time and the exec count.
    pub const TRUST_FRAMES: u32 = request(7);
    /// Adds a probe to the next run, and returns its event number. The argument points at four words: a
    /// [`probe`](super::probe) kind, the period, a descriptor, and what else that kind needs.
    pub const ADD_PROBE: u32 = request(8);
    /// Adds to the tasks that the next run samples. The argument points at two words: a
    /// [`scope`](super::scope) kind, and an ID of that kind.
    pub const ADD_SCOPE: u32 = request(9);
}

/// The kinds of probe.
pub mod probe {
    /// The tracepoint or software event that the descriptor is a perf event of, with that event's filter.
    pub const EVENT: u64 = 1;
    /// The entry to a kernel function. The last word points at its name.
    pub const KERNEL: u64 = 2;
    /// An instruction of the descriptor's file. The last word is its offset.
    pub const USER: u64 = 3;
}

/// The kinds of ID by which tasks are chosen.
pub mod scope {
    /// A process, and those that it starts.
    pub const PROCESS: u64 = 1;
    /// One thread.
    pub const THREAD: u64 = 2;
    /// The tasks with a real user ID.
    pub const USER: u64 = 3;
    /// The tasks in or below a cgroup of the unified hierarchy.
    pub const CGROUP: u64 = 4;
}

/// The values that can be written to the control file `collect_waits`.
pub mod collect_waits {
    /// Sample the waits that are still going on, as far as they have come.
    pub const SO_FAR: u64 = 1;
    /// The same, and stop the wall clock for good.
    pub const LAST: u64 = 2;
}

/// The words of the classic stream, version 1.
pub mod classic {
    /// Precedes each code.
    pub const ESCAPE: u64 = u64::MAX;
    /// The cookie of an address that lies in no mapping.
    pub const INVALID_COOKIE: u64 = u64::MAX;
    /// Followed by a thread ID and the cookie of its executable.
    pub const CONTEXT_SWITCH: u64 = 1;
    /// Followed by a CPU number.
    pub const CPU_SWITCH: u64 = 2;
    /// Followed by a cookie.
    pub const COOKIE_SWITCH: u64 = 3;
    /// The samples that follow are in the kernel.
    pub const ENTER_KERNEL: u64 = 4;
    /// The samples that follow are in user space.
    pub const ENTER_USER: u64 = 5;
    /// A module was loaded.
    pub const MODULE_LOADED: u64 = 6;
    /// Followed by a process ID.
    pub const THREAD_GROUP: u64 = 7;
    /// The next sample is followed by its callers.
    pub const TRACE_BEGIN: u64 = 8;
}

/// The limits of the control files.
pub mod limit {
    /// The shortest `timer_period`, in nanoseconds.
    pub const MIN_TIMER_PERIOD: u64 = 20_000;
    /// The longest `timer_period`, in nanoseconds.
    pub const MAX_TIMER_PERIOD: u64 = 60_000_000_000;
    /// The greatest `overflow_time`, in nanoseconds.
    pub const MAX_OVERFLOW_TIME: u64 = 1_000_000_000;
    /// The greatest `backtrace_depth`.
    pub const MAX_DEPTH: u64 = 1024;
    /// The smallest `buffer_size`, in words.
    pub const MIN_BUFFER_WORDS: u64 = 1 << 12;
    /// The greatest `buffer_size`, in words.
    pub const MAX_BUFFER_WORDS: u64 = 1 << 27;
    /// The bytes in one unit of `cpu_buffer_size`: a sample without callers.
    pub const RING_UNIT_BYTES: u64 = 24;
    /// The smallest `cpu_buffer_size`.
    pub const MIN_RING_UNITS: u64 = 1 << 7;
    /// The greatest `cpu_buffer_size`.
    pub const MAX_RING_UNITS: u64 = 1 << 22;
    /// The bytes of a command line that an exec record keeps.
    pub const MAX_ARGUMENT_BYTES: usize = 4096;
    /// The most words of a stack that one sample copies.
    pub const MAX_COPY_WORDS: usize = 1 << 15;
    /// The most unwind tables that one stream can have.
    pub const MAX_TABLES: usize = 4096;
    /// The most bytes that the rows of those tables can take together.
    pub const MAX_TABLE_BYTES: u64 = 512 << 20;
    /// The most probes of one stream.
    pub const MAX_PROBES: usize = 8;
    /// The most bytes in the name of a probed function, with its NUL.
    pub const MAX_PROBE_NAME: usize = 512;
    /// The most IDs that can be added to a stream's scope.
    pub const MAX_SCOPE: usize = 4096;
    /// The greatest `start_delay`, in nanoseconds.
    pub const MAX_START_DELAY: u64 = 86_400_000_000_000;
}

/// The first word of a record: its kind in bits 0-7, its length in bits 8-23, a detail above.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head(pub u64);

impl Head {
    /// The length of the longest record, in words.
    pub const MAX_WORDS: usize = 0xffff;

    /// The head of a record of `words` words, itself included. `detail` has 40 bits.
    #[inline]
    pub const fn new(kind: u8, words: usize, detail: u64) -> Self {
        Self(kind as u64 | (((words & Self::MAX_WORDS) as u64) << 8) | (detail << 24))
    }

    /// One of [`kind`] or [`attachment`].
    #[inline]
    pub const fn kind(self) -> u8 {
        self.0 as u8
    }

    /// The record's length in words, the head included.
    #[inline]
    pub const fn words(self) -> usize {
        (self.0 >> 8) as usize & Self::MAX_WORDS
    }

    /// The upper 40 bits, whose meaning depends on the kind.
    #[inline]
    pub const fn detail(self) -> u64 {
        self.0 >> 24
    }
}

/// The detail of a sample's head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample {
    /// Bits 0-7: the event number.
    pub event: u8,
    /// Bits 8-15: a [`StackEnd`].
    pub end: u8,
    /// Bits 16-27: the number of kernel frames. The sample was taken in the kernel if it has any.
    pub kernel_frames: usize,
    /// Bits 28-39: the number of user frames.
    pub user_frames: usize,
}

impl Sample {
    /// Packs the fields for [`Head::new`].
    #[inline]
    pub const fn detail(self) -> u64 {
        self.event as u64
            | ((self.end as u64) << 8)
            | ((self.kernel_frames as u64) << 16)
            | ((self.user_frames as u64) << 28)
    }

    /// Unpacks the head of a sample.
    #[inline]
    pub const fn of(head: Head) -> Self {
        let detail = head.detail();
        Self {
            event: detail as u8,
            end: (detail >> 8) as u8,
            kernel_frames: (detail >> 16) as usize & 0xfff,
            user_frames: (detail >> 28) as usize & 0xfff,
        }
    }
}

/// An instruction in user space, as one word of a sample.
///
/// The driver looks up the mapping while the sample is being taken, so a frame in a file stays
/// meaningful after the process has unmapped the file or exited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    /// Bit 63 set: a cookie in bits 40-62 and a file offset below.
    File {
        /// Which version of which file.
        cookie: Cookie,
        /// Where in that file the instruction is.
        offset: FileOffset,
    },
    /// Bits 62 and 63 clear: an address in memory that has no file.
    Anonymous(RuntimeAddress),
    /// Bit 62 alone set: an address whose mapping could not be known.
    Unknown(RuntimeAddress),
}

impl Frame {
    /// The greatest file offset that a frame has room for.
    pub const MAX_OFFSET: u64 = (1 << 40) - 1;
    const FILE: u64 = 1 << 63;
    const UNKNOWN: u64 = 1 << 62;
    const ADDRESS: u64 = Self::UNKNOWN - 1;

    /// The frame as it stands in a sample.
    #[inline]
    pub const fn word(self) -> u64 {
        match self {
            Self::File { cookie, offset } => {
                Self::FILE | ((cookie.0 as u64) << 40) | (offset.0 & Self::MAX_OFFSET)
            }
            Self::Anonymous(address) => address.0 & Self::ADDRESS,
            Self::Unknown(address) => Self::UNKNOWN | (address.0 & Self::ADDRESS),
        }
    }

    /// The inverse of [`Self::word`].
    #[inline]
    pub const fn of(word: u64) -> Self {
        if word & Self::FILE != 0 {
            Self::File {
                cookie: Cookie((word >> 40) as u32 & Cookie::MAX.0),
                offset: FileOffset(word & Self::MAX_OFFSET),
            }
        } else if word & Self::UNKNOWN != 0 {
            Self::Unknown(RuntimeAddress(word & Self::ADDRESS))
        } else {
            Self::Anonymous(RuntimeAddress(word))
        }
    }
}

/// The body of a task record. IDs are those of the initial PID namespace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Task {
    /// The process.
    pub pid: u32,
    /// The thread; 0 is the idle task.
    pub tid: u32,
    /// When the process was created. With `pid`, it tells processes apart.
    pub start_time: u64,
    /// A number that rises at each exec, and so tells the programs of one process apart.
    pub exec_count: u64,
    /// The process's ID in its own PID namespace.
    pub inner_pid: u32,
    /// The cookie of its executable. Only the classic stream fills it in.
    pub executable: Cookie,
    /// The thread's name, padded with NULs.
    pub thread_name: [u8; 16],
    /// The name of the process's first thread.
    pub process_name: [u8; 16],
    /// The user and group as whom the thread used files when the record was made.
    pub user: User,
    /// The ID of the thread's cgroup in the unified hierarchy, or 0 if that is not known.
    pub cgroup: u64,
}

impl Task {
    /// The length of the body.
    pub const WORDS: usize = 10;

    /// The body as it stands in the stream.
    pub const fn words(&self) -> [u64; Self::WORDS] {
        let thread = u128::from_le_bytes(self.thread_name);
        let process = u128::from_le_bytes(self.process_name);
        [
            pair(self.pid, self.tid),
            self.start_time,
            self.exec_count,
            pair(self.inner_pid, self.executable.0),
            thread as u64,
            (thread >> 64) as u64,
            process as u64,
            (process >> 64) as u64,
            self.user.word(),
            self.cgroup,
        ]
    }

    /// The inverse of [`Self::words`].
    pub const fn of(words: &[u64; Self::WORDS]) -> Self {
        const fn name(low: u64, high: u64) -> [u8; 16] {
            (low as u128 | ((high as u128) << 64)).to_le_bytes()
        }
        Self {
            pid: words[0] as u32,
            tid: (words[0] >> 32) as u32,
            start_time: words[1],
            exec_count: words[2],
            inner_pid: words[3] as u32,
            executable: Cookie((words[3] >> 32) as u32),
            thread_name: name(words[4], words[5]),
            process_name: name(words[6], words[7]),
            user: User::of(words[8]),
            cgroup: words[9],
        }
    }
}

/// The body of the end record. `taken` equals the stream's samples plus its losses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// When sampling stopped.
    pub time: u64,
    /// Calls of the sample handler, other than those counted in `idle` and `unrelated`. A sample with
    /// [`Periods`] counts once for each of them, here and in losses.
    pub taken: u64,
    /// Calls that found the CPU idle while `keep_idle` was clear.
    pub idle: u64,
    /// Calls that found a task or a mode that is not being sampled.
    pub unrelated: u64,
    /// Timer periods that passed without a call, because the interrupt came late.
    pub overruns: u64,
    /// Side-band records (fork, exec, exit and module) that found no room.
    pub lost_side_band: u64,
}

impl Totals {
    /// The length of the body.
    pub const WORDS: usize = 6;

    /// The body as it stands in the stream.
    pub const fn words(&self) -> [u64; Self::WORDS] {
        [
            self.time,
            self.taken,
            self.idle,
            self.unrelated,
            self.overruns,
            self.lost_side_band,
        ]
    }

    /// The inverse of [`Self::words`].
    pub const fn of(words: &[u64; Self::WORDS]) -> Self {
        let [time, taken, idle, unrelated, overruns, lost_side_band] = *words;
        Self {
            time,
            taken,
            idle,
            unrelated,
            overruns,
            lost_side_band,
        }
    }
}

/// The word `low:high`.
#[inline]
pub const fn pair(low: u32, high: u32) -> u64 {
    low as u64 | ((high as u64) << 32)
}
