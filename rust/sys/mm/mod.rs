// SPDX-License-Identifier: GPL-2.0

//! Finds what is mapped at an address, from an interrupt, without a lock.
//!
//! The kernel's own speculative look-up gives up whenever the address space is write-locked, which
//! beside a thread that maps memory or forks is most of the time. Here only the lock of the VMA
//! itself is in the way, and even then the page that is mapped can vouch for the file.

mod mapped_file;
mod vma;

pub(crate) use mapped_file::{MappedFile, Watch};
pub(crate) use vma::Mark;

use super::file::Reference;
use super::read_once;
use super::shared::read_barrier;
use crate::ffi;
use core::marker::PhantomData;
use core::ops::Range;
use core::ptr::NonNull;
use vma::Vma;

/// The current task's address space.
///
/// # Invariants
///
/// The pointer is `current->mm`, and interrupts are off for `'a`.
#[derive(Clone, Copy)]
pub(crate) struct AddressSpace<'a>(*mut ffi::mm_struct, PhantomData<&'a ()>);

/// Why an address has no [`Mapping`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Miss {
    /// There is no code there.
    NotCode,
    /// It is being changed.
    Unknown,
}

/// A range of code.
pub(crate) struct Mapping<'a> {
    pub(crate) range: Range<u64>,
    pub(crate) backing: Backing<'a>,
    /// `None` unless the VMA was stable. The mapping may then be just one page of it.
    pub(crate) mark: Option<Mark>,
}

/// A mapping or a gap between two, as it was at some moment during this interrupt.
pub(crate) struct Region {
    pub(crate) range: Range<u64>,
    mapped: bool,
    /// Only a hint: it may be that of another mapping by now.
    pub(crate) executable: bool,
}

/// What is behind a [`Mapping`].
pub(crate) enum Backing<'a> {
    Anonymous,
    Vdso,
    /// A file, and the offset in it at which the range starts.
    File(MappedFile<'a>, u64),
}

impl<'a> AddressSpace<'a> {
    /// # Safety
    ///
    /// `mm` must be `current->mm`, and interrupts must be off for `'a`.
    #[inline(always)]
    pub(super) unsafe fn current(mm: *mut ffi::mm_struct) -> Self {
        Self(mm, PhantomData)
    }

    /// Tells it from any other that exists at the same time.
    #[inline(always)]
    pub(crate) fn address(self) -> usize {
        self.0 as usize
    }

    /// Rises when a writer takes or drops the lock, so it is odd while mappings may be changing.
    /// Later reads are ordered after this one.
    #[inline(always)]
    pub(crate) fn sequence(self) -> u32 {
        // SAFETY: The address space is alive.
        unsafe { ffi::oprofile_mm_seq(self.0) }
    }

    /// The code at `address`. `put` may be given one reference, to be dropped outside an NMI.
    pub(crate) fn find(
        self,
        address: u64,
        put: impl FnOnce(Reference),
    ) -> Result<Mapping<'a>, Miss> {
        let mut last = None;
        for _ in 0..2 {
            let Some(vma) = Vma::find(self, address) else {
                return Err(Miss::NotCode);
            };
            if let Some(found) = vma.mapping(address) {
                return found;
            }
            if last.insert(vma).is_locked() {
                break;
            }
        }
        last.and_then(|vma| vma.mapping_by_page(address, put))
            .ok_or(Miss::Unknown)
    }

    /// Whether the VMA with that `mark` is at `address` now.
    #[inline(never)]
    pub(crate) fn still_has(self, address: u64, mark: &Mark) -> bool {
        Vma::find(self, address).is_some_and(|vma| vma.mark() == Some(*mark) && vma.is_confirmed())
    }

    /// The region that holds `address`.
    pub(crate) fn region(self, address: u64) -> Region {
        let (mut first, mut last) = (0, 0);
        // SAFETY: The address space is alive, and its tree allows RCU readers beside a writer. VMAs
        // are type-stable.
        let (mapped, executable) = unsafe {
            let vma = ffi::oprofile_vma_walk(self.0, address as usize, &mut first, &mut last);
            (
                !vma.is_null(),
                !vma.is_null() && ffi::oprofile_vma_exec(vma),
            )
        };
        Region {
            range: first as u64..(last as u64).saturating_add(1),
            mapped,
            executable,
        }
    }

    /// The mapping of the stack that `sp` points into.
    #[inline(never)]
    pub(crate) fn stack(self, sp: u64) -> Option<Range<u64>> {
        let mut region = self.region(sp);
        if !region.mapped {
            // The first thread's stack grows only when its new frame is touched.
            region = self.region(region.range.end);
            let origin = self.first_stack_pointer();
            region.mapped &= region.range.contains(&origin);
        }
        region.mapped.then_some(region.range)
    }

    /// The stack pointer with which its program began.
    #[inline(always)]
    pub(crate) fn first_stack_pointer(self) -> u64 {
        // SAFETY: The address space is alive.
        unsafe { read_once!((*self.0).__bindgen_anon_1.start_stack) as u64 }
    }

    /// The program that it runs.
    pub(crate) fn executable(self) -> Option<MappedFile<'a>> {
        // SAFETY: The address space is alive and holds the file, which is type-stable. It still
        // held it after the inode was read, so that inode was in use.
        unsafe {
            let slot = &raw const (*self.0).__bindgen_anon_1.exe_file;
            let file = NonNull::new(slot.read_volatile())?.as_ptr();
            let inode = read_once!((*file).f_inode);
            read_barrier();
            (slot.read_volatile() == file).then(|| MappedFile::new(slot, file, inode))?
        }
    }

    /// Where its command line is.
    pub(crate) fn arguments(self) -> Range<u64> {
        // SAFETY: The address space is alive.
        unsafe {
            let mm = &raw const (*self.0).__bindgen_anon_1;
            read_once!((*mm).arg_start) as u64..read_once!((*mm).arg_end) as u64
        }
    }

    /// Whether it belongs to a 32-bit program.
    pub(crate) fn is_32_bit(self) -> bool {
        // SAFETY: The address space is alive.
        unsafe { read_once!((*self.0).__bindgen_anon_1.task_size) <= 1 << 32 }
    }
}
