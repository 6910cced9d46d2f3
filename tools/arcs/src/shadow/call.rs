// SPDX-License-Identifier: MIT OR Apache-2.0

//! Describes calls, and finds the description of a call that has been made before.

use crate::heap;
use crate::layout::Arc;
use crate::table::Word;
use rustc_hash::FxHashMap;
use std::ptr::NonNull;

/// The addresses by which the enter hook recognises a place in the code where a function begins.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Site {
    /// The address of the function.
    pub address: usize,
    /// Where the function returns to. For an inlined function, this is where the function that
    /// contains it returns to.
    pub return_address: usize,
    /// Where the hook returns to, which tells the inlined copies of a function apart.
    pub hook: usize,
}

/// All that the fast path needs in order to count a call of one [`Site`] from one caller.
#[derive(Clone, Copy)]
pub struct Call {
    pub site: Site,
    /// The arc from the caller to the callee. Several sites may share an arc.
    pub arc: &'static Arc<Word>,
    /// The cell numbers of the callee and of the arc, packed as in
    /// [`Thread::top`](crate::layout::Thread::top).
    pub numbers: u64,
    /// The cell number of the calling function's record.
    pub caller: u32,
    /// A small number for the callee, by which the shadow stack detects recursion.
    pub callee_index: u32,
    /// The callee was inlined here, so it has no stack frame of its own.
    pub inlined: bool,
}

impl Call {
    /// The cell number of the called function's record.
    #[inline(always)]
    pub fn callee(&self) -> u32 {
        self.numbers as u32
    }
}

/// Owns one shadow stack's calls, so that its frames and its [`Index`] can hold plain references.
#[derive(Default)]
pub struct Calls(FxHashMap<(Site, u64, u32, bool), NonNull<Call>>);

impl Calls {
    /// A copy of `call` that stays at one address. Equal calls share a copy.
    ///
    /// # Safety
    ///
    /// The reference is not used after `self` has been dropped.
    pub unsafe fn keep(&mut self, call: Call) -> Option<&'static Call> {
        self.0.try_reserve(1).ok()?;
        let key = (call.site, call.numbers, call.caller, call.inlined);
        let leak = || Box::leak(Box::new(call)).into();
        // SAFETY: The box is never changed, and only `drop` frees it. The caller promises not to
        // use the reference after that.
        Some(unsafe { self.0.entry(key).or_insert_with(leak).as_ref() })
    }
}

impl Drop for Calls {
    fn drop(&mut self) {
        for call in self.0.values() {
            // SAFETY: `keep` leaked this box, and its callers promised to be done with their
            // references.
            drop(unsafe { Box::from_raw(call.as_ptr()) });
        }
    }
}

/// The hash table in which the fast path finds a [`Call`] by its caller and its site.
///
/// The table uses open addressing. It is kept about an eighth full at most, so that nearly every
/// search ends at its first slot.
pub struct Index {
    /// The number of slots is a power of two.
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

    /// Adds or replaces `call`. If the table had to grow, returns the old slots for the caller to
    /// keep alive.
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
