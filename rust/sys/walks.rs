// SPDX-License-Identifier: GPL-2.0

//! Takes many steps of a user stack within one access to user memory.
//!
//! The loops themselves are in `ffi/walks.h`. They are only a faster way to take the usual steps:
//! they stop before any other, and never say why a stack ends. Their caller then takes one step in the
//! general way.

use super::mapping_cache::Span;
use super::shared::large;
use super::uaccess::UserMemory;
use crate::ffi;
use core::ops::Range;
use kernel::prelude::*;

const STEPS: usize = 1 << ffi::OPROFILE_STEP_BITS;

/// How to get from a frame to its caller's. Distances are in bytes.
pub(crate) struct Step {
    /// Whether the CFA is `size` above the frame pointer, rather than above the stack pointer.
    pub(crate) from_pointer: bool,
    pub(crate) size: i64,
    /// The distance from the CFA to the return address.
    pub(crate) link: i64,
    /// The distances from the CFA to the frame pointer and to the other followed register, if the
    /// function has saved them.
    pub(crate) saved: [Option<i64>; 2],
}

/// A direct-mapped cache of the steps from frames.
///
/// # Invariants
///
/// There are [`STEPS`] entries. Each has a size that is a multiple of 8, and reads only aligned words
/// between its base and its CFA.
pub(crate) struct Steps(KVVec<ffi::oprofile_step>);

impl Steps {
    pub(crate) fn new() -> Result<Self> {
        let mut entries = KVVec::with_capacity(STEPS, large())?;
        for index in 0..STEPS {
            // An empty entry has a frame that belongs elsewhere. The frame 0 belongs in the first.
            entries.push_within_capacity(ffi::oprofile_step {
                frame: (index == 0).into(),
                size: 8,
                link: -8,
                ..Default::default()
            })?;
        }
        Ok(Self(entries))
    }

    /// Keeps `step` as the step from `frame`. Returns false if the loop cannot take such a step.
    pub(crate) fn insert(&mut self, frame: u64, step: Step) -> bool {
        let within = |distance: i64| {
            let is_within = (-step.size..0).contains(&distance) && (distance | step.size) % 8 == 0;
            i16::try_from(distance).ok().filter(|_| is_within)
        };
        let words = |distance: i64| i8::try_from(distance / 8).ok().filter(|&it| it != 0);
        let base = match (step.from_pointer, step.size, step.link, step.saved[0]) {
            (true, 16, -8, Some(-16)) => ffi::OPROFILE_FROM_RECORD,
            (true, ..) => ffi::OPROFILE_FROM_POINTER,
            (false, ..) => ffi::OPROFILE_FROM_SP,
        };
        let pack = || {
            Some(ffi::oprofile_step {
                frame,
                size: step.size.try_into().ok()?,
                link: within(step.link)?,
                pointer: step.saved[0].map_or(Some(0), within)?,
                other: step.saved[1].map_or(Some(0), words)?,
                base: base as u8,
            })
        };
        // SAFETY: The function only computes a hash.
        let index = unsafe { ffi::oprofile_step_index(frame) };
        // INVARIANT: `within` has checked the size and both distances that are read.
        pack().map(|packed| self.0[index] = packed).is_some()
    }
}

/// The position of a walk, and the spans of code that it knows. It is large, so it is kept from one
/// sample to the next.
///
/// # Invariants
///
/// `sp` is at most `end`, and the addresses between them lie within the bounds that [`Self::begin`]
/// was given. `spans_len` is at least 1, and at most the length of `spans`.
pub(crate) struct Walk(ffi::oprofile_walk);

impl Default for Walk {
    fn default() -> Self {
        Self(ffi::oprofile_walk {
            spans_len: 1,
            ..Default::default()
        })
    }
}

// SAFETY: The structure's two pointers are set anew before each use.
unsafe impl Send for Walk {}

/// Where a [`Walk`] is.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    /// The latest frame.
    pub(crate) frame: u64,
    /// The value of that frame's stack pointer, and of its frame pointer.
    pub(crate) sp: u64,
    pub(crate) pointer: u64,
    /// The address at which the other followed register is saved. Steps only ever set it.
    pub(crate) other: u64,
}

#[inline(always)]
fn raw(span: Span) -> ffi::oprofile_span {
    let [start, len, first] = span.words();
    // A return address lies one byte after its call.
    let start = start.wrapping_add(1);
    ffi::oprofile_span { start, len, first }
}

impl Walk {
    /// Begins a walk `at` a frame in `span`, which reads nothing outside `bounds`. Saved return
    /// addresses are masked with `address_mask`. Returns false if the stack pointer is unusable.
    #[inline(always)]
    pub(crate) fn begin(
        &mut self,
        at: Position,
        span: Span,
        bounds: Range<u64>,
        address_mask: u64,
    ) -> bool {
        if !bounds.contains(&at.sp) || at.sp % 8 != 0 {
            return false;
        }
        let it = &mut self.0;
        // INVARIANT: `at.sp` has just been checked.
        (it.sp, it.end) = (at.sp, bounds.end);
        (it.frame, it.pointer, it.other) = (at.frame, at.pointer, at.other);
        (it.span, it.spans[0], it.spans_len) = (raw(span), raw(span), 1);
        it.address_mask = address_mask;
        true
    }

    /// Lets the walk go on into `span`. Returns false if it knows too many already.
    #[inline(always)]
    pub(crate) fn add_span(&mut self, span: Span) -> bool {
        let free = self.0.spans.get_mut(self.0.spans_len);
        let is_added = free.map(|free| *free = raw(span)).is_some();
        self.0.spans_len = self.0.spans_len.wrapping_add(is_added.into());
        is_added
    }

    /// Where the walk is. Following frame pointers changes only `pointer`.
    #[inline(always)]
    pub(crate) fn position(&self) -> Position {
        Position {
            frame: self.0.frame,
            sp: self.0.sp,
            pointer: self.0.pointer,
            other: self.0.other,
        }
    }

    /// The span of the latest frame.
    #[inline(always)]
    pub(crate) fn span(&self) -> Span {
        let ffi::oprofile_span { start, len, first } = self.0.span;
        let start = start.wrapping_sub(1);
        Span::new(start..start.wrapping_add(len), first)
    }

    /// Takes `steps`, or else follows frame pointers, and stores the callers' frames in `out`.
    ///
    /// Returns their number, and the address of the next call if the walk lacks only its span.
    #[inline(always)]
    pub(crate) fn run(
        &mut self,
        memory: &mut UserMemory<'_>,
        steps: Option<&Steps>,
        out: &mut [u64],
    ) -> (usize, Option<u64>) {
        if !memory.is_loaded(self.0.sp) {
            return (0, None);
        }
        let Range { start, end } = out.as_mut_ptr_range();
        (self.0.out, self.0.out_end) = (start, end);
        // SAFETY: The loops write only between the two pointers, which span `out`. They confine their
        // reads to user space and catch a fault. `memory` shows that page faults are disabled, so they
        // do not sleep, and that the CPU is not switching page tables. By the invariants `steps` has
        // an entry for each index, and `spans_len` is in bounds.
        let wanted = unsafe {
            match steps {
                Some(steps) => ffi::oprofile_take_steps(&mut self.0, steps.0.as_ptr()),
                None => ffi::oprofile_follow_pointers(&mut self.0),
            }
        };
        // INVARIANT: A step raises `sp` to a CFA that lies below `end`.
        let stored = self.0.out.addr().wrapping_sub(start.addr()) / size_of::<u64>();
        (stored, (wanted != 0).then_some(wanted))
    }
}
