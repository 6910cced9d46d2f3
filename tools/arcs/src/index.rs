// SPDX-License-Identifier: MIT OR Apache-2.0

//! The hash table in which the fast path finds a call that it has seen before.

use crate::heap;
use crate::layout::Arc;
use crate::table::Word;
use rustc_hash::FxHashMap;
use std::ptr::NonNull;

/// What the compiler tells the enter hook.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Site {
    /// The function.
    pub address: usize,
    /// Where it returns to. If it was inlined, where the function that it is in returns to.
    pub return_address: usize,
    /// Where the hook returns to, which tells the inlined copies of a function apart.
    pub hook: usize,
}

/// A kind of call: one site, under one caller.
#[derive(Clone, Copy)]
pub struct Call {
    pub site: Site,
    pub arc: &'static Arc<Word>,
    /// The callee and the arc, as [`Thread::top`](crate::layout::Thread::top) has them.
    pub numbers: u64,
    /// The calling function's record.
    pub caller: u32,
    /// The callee's place in its shadow stack's list of functions.
    pub callee_index: u32,
    /// It has no stack frame of its own.
    pub inlined: bool,
}

impl Call {
    /// The called function's record.
    #[inline(always)]
    pub fn callee(&self) -> u32 {
        self.numbers as u32
    }
}

/// Owns one shadow stack's calls, so that its frames and slots can be mere pointers.
#[derive(Default)]
pub struct Calls(FxHashMap<(Site, u64, u32, bool), NonNull<Call>>);

impl Calls {
    /// The lasting copy of `call`.
    ///
    /// # Safety
    ///
    /// The reference is not used once this has been dropped.
    pub unsafe fn keep(&mut self, call: Call) -> Option<&'static Call> {
        self.0.try_reserve(1).ok()?;
        let kept = self
            .0
            .entry((call.site, call.numbers, call.caller, call.inlined));
        // SAFETY: It is freed only by `drop`, and never changed.
        Some(unsafe {
            kept.or_insert_with(|| Box::leak(Box::new(call)).into())
                .as_ref()
        })
    }
}

impl Drop for Calls {
    fn drop(&mut self) {
        for call in self.0.values() {
            // SAFETY: `keep` leaked it, and its callers are done with it.
            drop(unsafe { Box::from_raw(call.as_ptr()) });
        }
    }
}

/// Open addressing, at most an eighth full so that nearly every search ends at its first slot.
pub struct Index {
    /// A power of two of them.
    slots: Box<[Option<&'static Call>]>,
    used: usize,
}

impl Index {
    pub fn new() -> Option<Self> {
        Some(Self {
            slots: heap::filled(None, 128)?,
            used: 0,
        })
    }

    #[inline(always)]
    fn hash(caller: u32, site: &Site) -> usize {
        let mixed = site.hook ^ site.return_address.rotate_left(17) ^ ((caller as usize) << 8);
        mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 36
    }

    #[inline(always)]
    pub fn find(&self, caller: u32, site: &Site) -> Option<&'static Call> {
        let mut at = Self::hash(caller, site);
        loop {
            let call = (*self.slots.get(at & self.slots.len().wrapping_sub(1))?)?;
            if call.site == *site && call.caller == caller {
                return Some(call);
            }
            at += 1;
        }
    }

    /// Adds or replaces `call`. Returns the old slots if it has outgrown them.
    pub fn insert(&mut self, call: &'static Call) -> Option<Box<[Option<&'static Call>]>> {
        let mut outgrown = None;
        if self.used * 8 >= self.slots.len() {
            let larger = heap::filled(None, self.slots.len() * 2)?;
            let old = std::mem::replace(&mut self.slots, larger);
            self.used = 0;
            old.iter().flatten().for_each(|&call| self.place(call));
            outgrown = Some(old);
        }
        self.place(call);
        outgrown
    }

    fn place(&mut self, call: &'static Call) {
        let mask = self.slots.len() - 1;
        let mut at = Self::hash(call.caller, &call.site) & mask;
        while self.slots[at]
            .is_some_and(|other| (other.site, other.caller) != (call.site, call.caller))
        {
            at = (at + 1) & mask;
        }
        self.used += usize::from(self.slots[at].replace(call).is_none());
    }

    pub fn clear(&mut self) {
        self.slots.fill(None);
        self.used = 0;
    }
}
