// SPDX-License-Identifier: GPL-2.0

//! Finds what is mapped at a user address, from an interrupt or an NMI, without a lock.
//!
//! An address has a meaning only at the moment of the sample, so the interrupt must turn it into a
//! file and an offset. It cannot take the `mmap_lock`. The kernel's own speculative look-up gives
//! up whenever that lock is held for writing, which is most of the time if another thread of the
//! process keeps mapping memory or forking. [`AddressSpace::find`] works in that case too:
//!
//! 1. It reads the VMA (the kernel's record of one mapping) under RCU, and then checks that the VMA
//!    did not change meanwhile. The [`vma`] module describes the protocol.
//! 2. If that very VMA is write-locked, as all are during a fork, it takes the file and the offset
//!    from the page that is mapped at the address.
//! 3. If that fails too, it reports [`LookupError::Unknown`] and does not guess.
//!
//! Code that runs with interrupts off is an RCU reader, and everything here relies on that. Inodes
//! are freed only after a grace period. VMAs and files are merely *type-stable*
//! (`SLAB_TYPESAFE_BY_RCU`): one may be freed and reused at any time, but until the interrupt ends,
//! its memory remains that of an object of the same type, and so can be read.

mod mapped_file;
mod vma;

pub(crate) use mapped_file::{MappedFile, WriteWatch};
pub(crate) use vma::VmaFingerprint;

use super::file::Reference;
use super::read_once;
use super::shared::read_barrier;
use crate::ffi;
use core::marker::PhantomData;
use core::ops::Range;
use core::ptr::NonNull;
use kernel::sync::atomic::{atomic_load, Relaxed};
use vma::Vma;

/// The address space of the interrupted task, during an interrupt that lasts for `'a`.
///
/// The task cannot run before the interrupt ends, but other threads of its process can, and they
/// may change the mappings at any time. So each answer describes some moment during the interrupt.
/// All methods may be called in an NMI.
///
/// # Invariants
///
/// The pointer is `current->mm` and is not null, and interrupts are off for `'a`. So the
/// `mm_struct` stays alive for `'a`, and `'a` lies within an RCU read-side section.
#[derive(Clone, Copy)]
pub(crate) struct AddressSpace<'a>(*mut ffi::mm_struct, PhantomData<&'a ()>);

/// Why an address has no [`Mapping`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LookupError {
    /// Nothing is mapped at the address, or the mapping is not executable.
    NotCode,
    /// The mapping could not be identified, as happens while another thread is changing it.
    Unknown,
}

/// An executable mapping, as it was at some moment during the current interrupt.
pub(crate) struct Mapping<'a> {
    /// The addresses of the whole VMA, or of a single page if the mapping was found by its page.
    pub(crate) range: Range<u64>,
    pub(crate) backing: Backing<'a>,
    /// Lets [`AddressSpace::still_has`] recognise the VMA in a later interrupt. It is `None` if the
    /// VMA was being changed, and the mapping must then not be used after this interrupt.
    pub(crate) fingerprint: Option<VmaFingerprint>,
}

/// A mapping of any kind, or the gap between two mappings, as it was at some moment during the
/// current interrupt. It is cheaper to find than a [`Mapping`], because it is not checked.
pub(crate) struct Region {
    pub(crate) range: Range<u64>,
    /// False for a gap.
    mapped: bool,
    /// Whether the mapping may hold a device's memory, for which even a read can have effects.
    device: bool,
    /// Whether the mapping is executable. This is only a hint, because the VMA may have been reused
    /// for another mapping before the flag was read.
    pub(crate) executable: bool,
}

/// Where the code in a [`Mapping`] comes from.
pub(crate) enum Backing<'a> {
    /// Memory without a regular file behind it, or shared memory without a name, such as the output
    /// of a JIT compiler. It is not a device's memory, so its instructions may be read.
    Anonymous,
    /// The vDSO, which the kernel maps into every process.
    Vdso,
    /// A regular file, and the offset in bytes at which the mapping's range starts in that file.
    File(MappedFile<'a>, u64),
}

impl<'a> AddressSpace<'a> {
    /// Wraps the current task's address space.
    ///
    /// # Safety
    ///
    /// `mm` must be `current->mm` and not null. For `'a`, interrupts must be off, RCU must be
    /// watching, and the current task must not replace or drop its address space.
    #[inline(always)]
    pub(super) unsafe fn current(mm: *mut ffi::mm_struct) -> Self {
        // INVARIANT: The safety requirements include the type invariant.
        Self(mm, PhantomData)
    }

    /// Returns the address of the `mm_struct`, which differs from that of any other address space
    /// that exists now. A later address space can get the same address, and often does in an exec.
    #[inline(always)]
    pub(crate) fn address(self) -> usize {
        self.0 as usize
    }

    /// Returns the sequence count of the `mmap_lock`. Later loads are ordered after this one.
    ///
    /// The count rises when a writer takes the lock and again when the writer releases it. So it is
    /// odd while mappings may be changing, and two equal even counts show that none changed in
    /// between, unless the count has wrapped.
    #[inline(always)]
    pub(crate) fn sequence(self) -> u32 {
        // SAFETY: By the type invariant the `mm_struct` is alive. The helper reads the count once
        // and does not wait for a writer, so it cannot deadlock with the interrupted code.
        unsafe { ffi::oprofile_mm_seq(self.0) }
    }

    /// Returns the executable mapping that contains `address`.
    ///
    /// The look-up can be left with the last reference to a page. It then passes the reference to
    /// `put`, which must have it dropped outside an NMI.
    pub(crate) fn find(
        self,
        address: u64,
        put: impl FnOnce(Reference),
    ) -> Result<Mapping<'a>, LookupError> {
        let mut last = None;
        // A VMA that changed while it was read gets a second try. One that is still locked does
        // not, because its writer may be the very code that was interrupted.
        for _ in 0..2 {
            let Some(vma) = Vma::find(self, address) else {
                return Err(LookupError::NotCode);
            };
            if let Some(found) = vma.mapping(address) {
                return found;
            }
            if last.insert(vma).is_locked() {
                break;
            }
        }
        last.and_then(|vma| vma.mapping_by_page(address, put))
            .ok_or(LookupError::Unknown)
    }

    /// Returns whether the VMA that `fingerprint` was taken from is still at `address`, unchanged.
    #[inline(never)]
    pub(crate) fn still_has(self, address: u64, fingerprint: &VmaFingerprint) -> bool {
        Vma::find(self, address)
            .is_some_and(|vma| vma.fingerprint() == Some(*fingerprint) && vma.is_confirmed())
    }

    /// Returns the mapping or the gap that contains `address`.
    pub(crate) fn region(self, address: u64) -> Region {
        let (mut first, mut last) = (0, 0);
        // SAFETY: By the type invariant the `mm_struct` is alive. Its VMA tree is in RCU mode, so
        // it may be walked while a writer changes it. `first` and `last` are writable.
        let vma =
            unsafe { ffi::oprofile_vma_walk(self.0, address as usize, &mut first, &mut last) };
        let mapped = !vma.is_null();
        // SAFETY: The VMA was in the tree during this interrupt, and VMAs are type-stable, so its
        // flags can be read even if it has been freed since.
        let flags = mapped.then(|| unsafe { ffi::oprofile_vma_flags(vma) });
        let has = |wanted| flags.unwrap_or(0) & wanted as usize != 0;
        let (executable, device) = (has(ffi::OPROFILE_VM_EXEC), has(ffi::OPROFILE_VM_DEVICE));
        Region {
            device,
            range: first as u64..(last as u64).saturating_add(1),
            mapped,
            executable,
        }
    }

    /// Returns the addresses around `address` that an interrupt may read: those of its mapping,
    /// unless that may hold a device's memory. Every read of user memory is bounded by such a range.
    #[inline(never)]
    pub(crate) fn readable(self, address: u64) -> Option<Range<u64>> {
        let mut region = self.region(address);
        if !region.mapped {
            // The main thread's stack grows only when a new frame is touched, so a stack pointer
            // may lie in the gap below it. Accept the gap if the mapping above it is that stack.
            let gap = region.range;
            region = self.region(gap.end);
            region.mapped &= region.range.contains(&self.first_stack_pointer());
            region.range.start = gap.start;
        }
        (region.mapped && !region.device).then_some(region.range)
    }

    /// Returns the stack pointer with which the program began. The main thread's frames lie below
    /// it, and the program's arguments and environment above.
    #[inline(always)]
    pub(crate) fn first_stack_pointer(self) -> u64 {
        // SAFETY: By the type invariant the `mm_struct` is alive. The field is an aligned word, so
        // the load does not tear if `prctl(PR_SET_MM)` changes it meanwhile.
        unsafe { read_once!((*self.0).__bindgen_anon_1.start_stack) as u64 }
    }

    /// Returns the program's executable file, which `/proc/PID/exe` links to. Returns `None` if
    /// there is none, or if another thread is replacing it with `prctl(PR_SET_MM)`.
    pub(crate) fn executable(self) -> Option<MappedFile<'a>> {
        // SAFETY: By the type invariant the `mm_struct` is alive, so its field is in bounds.
        let slot = unsafe { &raw mut (*self.0).__bindgen_anon_1.exe_file };
        // SAFETY: `slot` is an aligned field of the live `mm_struct`, and the kernel stores to it
        // atomically, with `rcu_assign_pointer()`.
        let exe_file = || unsafe { atomic_load(slot, Relaxed) };
        let file = NonNull::new(exe_file())?.as_ptr();
        // SAFETY: The address space held the file during this interrupt, and files are type-stable.
        // The field is an aligned pointer, so a store by the memory's next user does not tear.
        let inode = unsafe { atomic_load(&raw mut (*file).f_inode, Relaxed) };
        read_barrier();
        // The inode is null if the file's memory is being reused for a file that is not open yet.
        if inode.is_null() || exe_file() != file {
            return None;
        }
        // SAFETY: `slot` is the `exe_file` of the current address space, and held `file` during
        // this interrupt. So `inode` belongs to that file or to a later one in the same memory, and
        // was in use during this interrupt. By the type invariant, we are an RCU reader for `'a`.
        unsafe { MappedFile::new(slot, file, inode) }
    }

    /// Returns the user addresses of the program's command line. The process can change both
    /// bounds, so the range may be empty, reversed or unreadable.
    pub(crate) fn arguments(self) -> Range<u64> {
        // SAFETY: By the type invariant the `mm_struct` is alive. The field is an aligned word, so
        // a store by `prctl(PR_SET_MM)` does not tear.
        let start = unsafe { atomic_load(&raw mut (*self.0).__bindgen_anon_1.arg_start, Relaxed) };
        // SAFETY: By the type invariant the `mm_struct` is alive. The field is an aligned word, so
        // a store by `prctl(PR_SET_MM)` does not tear.
        let end = unsafe { atomic_load(&raw mut (*self.0).__bindgen_anon_1.arg_end, Relaxed) };
        start as u64..end as u64
    }

    /// Returns whether the address space is that of a 32-bit program.
    pub(crate) fn is_32_bit(self) -> bool {
        // SAFETY: By the type invariant the `mm_struct` is alive. The field is an aligned word,
        // which is written only during an exec, by the current task.
        let size = unsafe { atomic_load(&raw mut (*self.0).__bindgen_anon_1.task_size, Relaxed) };
        size <= 1 << 32
    }
}
