// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The reasons for which a sample is lost or a stack ends.

/// Declares a one-byte code whose values count from 0, each with the name that users see.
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

            /// The value that `code` stands for, if this release knows it.
            #[inline]
            pub fn from_code(code: u8) -> Option<Self> {
                Self::ALL.get(usize::from(code)).copied()
            }

            /// A stable name, for files and JSON.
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
        /// The CPU's ring was full: the worker fell behind.
        RingFull => "ring_full",
        /// The event buffer was full: the reader fell behind.
        BufferFull => "buffer_full",
        /// Sampling had used up its share of the CPU's time.
        Budget => "time_budget",
        /// The sample needed a new cookie, and too many were live.
        CookiesFull => "cookies_full",
        /// An allocation failed.
        NoMemory => "no_memory",
        /// The source had no usable registers, or interrupted a sample of its own kind.
        Invalid => "invalid",
    }
}

codes! {
    /// Why a stack ends where it does.
    StackEnd {
        /// No callers were asked for.
        NotWalked => "not_walked",
        /// The walk reached the outermost frame.
        Whole => "whole",
        /// The depth limit was reached.
        DepthLimit => "depth_limit",
        /// The frame pointer was missing or misaligned, or lay outside the stack.
        BadPointer => "bad_pointer",
        /// A frame could not be read without a page fault.
        Unreadable => "unreadable",
        /// The next frame was not above this one.
        Loop => "loop",
        /// A return address pointed at no code.
        NotCode => "not_code",
        /// The task was between two programs, or its user registers were half saved.
        NoUserState => "no_user_state",
        /// The kernel's unwinder gave up.
        KernelUnwinder => "kernel_unwinder",
        /// The mapping of a frame was being changed, so its unwind rules could not be found.
        UnknownMapping => "unknown_mapping",
        /// No unwind rule covers the frame.
        NoRule => "no_rule",
        /// The stack is deeper than the piece that was copied.
        CopyExhausted => "copy_exhausted",
    }
}
