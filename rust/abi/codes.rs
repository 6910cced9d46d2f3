// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The reasons for which a sample is lost ([`Loss`]) or a stack ends ([`StackEnd`]), and what a sampled
//! thread was doing ([`ThreadState`]).
//!
//! The driver and the tools both compile this file. A variant's position is its code in streams and
//! recordings, and its name appears in files and JSON. So variants may be added at the end of an
//! enum, but never reordered, removed or given another name string.

/// Declares an enum whose variants have one-byte codes, counted from 0, and names that users see.
macro_rules! codes {
    ($(#[$doc:meta])* $type:ident { $($(#[$about:meta])* $code:ident => $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(u8)]
        pub enum $type {
            $($(#[$about])* $code,)*
        }

        impl $type {
            /// Every value, in the order of their codes.
            pub const ALL: &'static [Self] = &[$(Self::$code),*];

            /// Returns the value that `code` stands for, or `None` if this release does not know
            /// it.
            #[inline]
            pub fn from_code(code: u8) -> Option<Self> {
                Self::ALL.get(usize::from(code)).copied()
            }

            /// Returns the name for files and JSON, which stays the same from release to release.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$code => $name,)*
                }
            }
        }
    };
}

codes! {
    /// Why a sample that was taken was not recorded.
    Loss {
        /// The CPU's ring was full, because the driver's worker did not empty it in time.
        RingFull => "ring_full",
        /// The event buffer was full, because user space did not read the stream in time.
        BufferFull => "buffer_full",
        /// Taking samples had used up the share of the CPU's time that the driver allows itself.
        Budget => "time_budget",
        /// The sample was in a file that had no cookie yet, and the limit on cookies was reached.
        CookiesFull => "cookies_full",
        /// The driver could not allocate the memory that the sample needed.
        NoMemory => "no_memory",
        /// The sample source had no usable registers, the sample interrupted another that was being
        /// written to the same ring, or the sample's record was malformed.
        Invalid => "invalid",
        /// A rotating recorder could not write the sample to its folder.
        DiskFull => "disk_full",
    }
}

codes! {
    /// Why the walk of a stack ended where it did.
    ///
    /// Only [`StackEnd::Whole`] says that the stack is complete. With any other value, the
    /// outermost recorded frame may have callers that are missing.
    StackEnd {
        /// The stack was not walked, because no callers were asked for.
        NotWalked => "not_walked",
        /// The walk reached the outermost frame.
        Whole => "whole",
        /// The stack has more frames than the depth limit allows.
        DepthLimit => "depth_limit",
        /// The frame pointer was missing or misaligned, or lay outside the stack.
        BadPointer => "bad_pointer",
        /// A frame could not be read without a page fault.
        Unreadable => "unreadable",
        /// The caller's frame did not lie above its callee's, so the walk might never have ended.
        Loop => "loop",
        /// A return address did not point into an executable mapping.
        NotCode => "not_code",
        /// The task was in the middle of an exec, or had not finished saving its user registers.
        NoUserState => "no_user_state",
        /// The kernel's unwinder gave up.
        KernelUnwinder => "kernel_unwinder",
        /// The mapping of a frame was being changed, so its unwind rules could not be found.
        UnknownMapping => "unknown_mapping",
        /// No unwind rule covers the frame, or its rule needs a register whose value is not known.
        NoRule => "no_rule",
        /// The walk needed a part of the stack that the driver had not copied into the sample.
        CopyExhausted => "copy_exhausted",
        /// The walk followed a frame pointer through code that may have no frame, so callers may be
        /// missing from the middle of the stack.
        Guessed => "guessed",
    }
}

codes! {
    /// What a thread was doing when it was sampled.
    ThreadState {
        /// The thread was on a CPU.
        Running => "running",
        /// The thread could run, and was waiting for a CPU.
        Runnable => "runnable",
        /// The thread was in a wait that a signal can end, such as that for a lock, a socket or a timer.
        Sleeping => "sleeping",
        /// The thread was in a wait that a signal cannot end, as for a disk or for one of the kernel's
        /// locks. `ps` shows this as `D`.
        Uninterruptible => "uninterruptible",
        /// The thread had given up its CPU, and the source cannot tell which kind of wait that was.
        Blocked => "blocked",
    }
}
