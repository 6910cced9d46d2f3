// SPDX-License-Identifier: GPL-2.0

//! Sets of CPUs, and a way to run code on another CPU without its scheduler.

use super::shared::{words, Word, Words};
use crate::ffi;
use kernel::cpu::nr_cpu_ids;
use kernel::error::to_result;
use kernel::prelude::*;

/// A set of CPUs that any context may read while it is being changed.
///
/// # Invariants
///
/// The words have a bit for each of `nr_cpu_ids`, laid out as in the kernel's bitmaps.
pub(crate) struct CpuSet(Words);

impl CpuSet {
    pub(crate) fn empty() -> Result<Self> {
        words(nr_cpu_ids().div_ceil(u64::BITS) as usize).map(Self)
    }

    pub(crate) fn full() -> Result<Self> {
        Self::parse(c"all")
    }

    /// Reads a list such as `0-3,8`, in the syntax of the kernel's own lists.
    pub(crate) fn parse(list: &CStr) -> Result<Self> {
        let mut this = Self::empty()?;
        let (list, bits) = (list.as_char_ptr(), this.0.as_mut_ptr().cast());
        // SAFETY: The list ends in a NUL. By the invariant there are that many bits, and we own them.
        to_result(unsafe { ffi::bitmap_parselist(list, bits, nr_cpu_ids() as c_int) })?;
        Ok(this)
    }

    /// The set as such a list, with a line end.
    pub(crate) fn list(&mut self) -> Result<KVVec<u8>> {
        let mut text = KVVec::from_elem(0, 6 * nr_cpu_ids() as usize + 2, GFP_KERNEL)?;
        let bits = self.0.as_ptr().cast();
        // SAFETY: The helper writes at most that many bytes. By the invariant it finds a bit for each CPU,
        // and our exclusive borrow keeps those from changing.
        let len = unsafe { ffi::oprofile_print_cpus(text.as_mut_ptr(), text.len(), bits) };
        text.truncate(len as usize);
        Ok(text)
    }

    #[inline]
    pub(crate) fn has(&self, cpu: u32) -> bool {
        let word = self.0.get((cpu / u64::BITS) as usize);
        word.is_some_and(|word| (word.load() >> (cpu % u64::BITS)) & 1 != 0)
    }

    pub(crate) fn insert(&self, cpu: u32) {
        self.add_words(|index| u64::from(index == cpu as usize / 64) << (cpu % u64::BITS));
    }

    /// Adds the CPUs of a bitmap, whose words `word_at` gives.
    pub(super) fn add_words(&self, word_at: impl Fn(usize) -> u64) {
        for (index, word) in self.0.iter().enumerate() {
            word.update(|old| old | word_at(index));
        }
    }

    /// Whether a bitmap, whose words `word_at` gives, has all CPUs of this set.
    pub(super) fn is_within(&self, word_at: impl Fn(usize) -> u64) -> bool {
        let mut words = self.0.iter().map(Word::load).enumerate();
        words.all(|(index, word)| word & !word_at(index) == 0)
    }

    /// Makes this set equal to `other`. A CPU that both have is never missing meanwhile.
    pub(crate) fn assign(&self, other: &Self) {
        (self.0.iter().zip(&other.0)).for_each(|(to, from)| to.store(from.load()));
    }

    /// Removes the CPUs that `other` lacks.
    pub(crate) fn keep_only(&self, other: &Self) {
        (self.0.iter().zip(&other.0)).for_each(|(to, from)| to.update(|old| old & from.load()));
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        (0..nr_cpu_ids()).filter(|&cpu| self.has(cpu))
    }
}

/// Runs `work` on `cpu` with interrupts off, and waits for it. Fails if that CPU is offline. Must be called
/// in process context.
///
/// No thread has to run there, so a real-time task that never yields the CPU delays nothing.
pub(super) fn call_on<F: FnOnce() + Send>(cpu: u32, work: F) -> Result {
    /// # Safety
    ///
    /// `work` must point at an `Option<F>` that nothing else uses during the call.
    unsafe extern "C" fn run<F: FnOnce()>(work: *mut c_void) {
        // SAFETY: The caller gives us the `Option<F>` for this call.
        if let Some(work) = unsafe { &mut *work.cast::<Option<F>>() }.take() {
            work();
        }
    }

    let (mut work, cpu) = (Some(work), cpu.try_into()?);
    let data = (&raw mut work).cast();
    // SAFETY: The last argument makes the function wait until `run` has returned, so `work` outlives that
    // call. `F` is `Send`.
    to_result(unsafe { ffi::oprofile_call_on(cpu, Some(run::<F>), data, true) })
}
