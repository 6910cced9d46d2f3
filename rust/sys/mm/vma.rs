// SPDX-License-Identifier: GPL-2.0

//! Reads a VMA while another CPU may be changing or freeing it.
//!
//! VMAs and files are type-stable under RCU but not alive, so each is read like a seqlock:
//!
//! ```text
//! writer                                  reader (`Vma`)
//!   mm sequence += 1 (odd)                  lock = vm_lock_seq         (A)
//!   vm_lock_seq = mm sequence               rmb
//!   change, detach or free the VMA          locked = lock == mm sequence, and odd
//!   mm sequence += 1                        read the fields
//!                                           rmb                        (B)
//!                                           attached, ours, `lock` and the fields the same?
//! ```
//!
//! A writer that began after (A) changes `vm_lock_seq` first, so (B) sees it: it takes the file's
//! `i_mmap` lock, which orders the two, before it moves a file's range. One that began before is
//! either seen as `locked`, or has finished. An inode is followed only after (B) has shown that
//! it was mapped during this interrupt, and inodes are freed a grace period later.

use super::{AddressSpace, Backing, MappedFile, Mapping, Miss};
use crate::ffi;
use crate::sys::file::{Folio, Reference};
use crate::sys::read_once;
use crate::sys::shared::read_barrier;
use core::ops::Range;
use core::ptr::{null_mut, NonNull};
use kernel::page::{PAGE_SHIFT, PAGE_SIZE};

/// Recognises a VMA that has not been changed. A change, or a new VMA in its memory, would have a
/// later lock sequence, until that comes round. The addresses in it are only compared.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Mark {
    vma: usize,
    file: usize,
    page: u64,
    lock: u32,
}

/// The fields of a VMA, which may be torn.
#[derive(PartialEq, Eq)]
struct Fields {
    range: Range<u64>,
    page: u64,
    executable: bool,
    file: *mut ffi::file,
}

/// A VMA that is being read as the module's documentation describes.
///
/// # Invariants
///
/// `vma` was in the tree of `space` during this interrupt, so it is readable.
pub(super) struct Vma<'a> {
    space: AddressSpace<'a>,
    vma: *mut ffi::vm_area_struct,
    lock: u32,
    locked: bool,
    fields: Fields,
}

impl<'a> Vma<'a> {
    #[inline(always)]
    pub(super) fn find(space: AddressSpace<'a>, address: u64) -> Option<Self> {
        // SAFETY: The address space is alive, and its tree allows RCU readers beside a writer.
        let (vma, lock) = unsafe {
            let tree = &raw mut (*space.0).__bindgen_anon_1.mm_mt;
            let vma = ffi::mtree_load(tree, address as usize).cast::<ffi::vm_area_struct>();
            (vma, read_once!((*NonNull::new(vma)?.as_ptr()).vm_lock_seq))
        };
        read_barrier();
        let locked = lock == space.sequence() && lock % 2 == 1;
        Some(Self {
            space,
            vma,
            lock,
            locked,
            // SAFETY: It has just come from the tree.
            fields: unsafe { Self::fields(vma) },
        })
    }

    /// # Safety
    ///
    /// `vma` must be readable.
    #[inline(always)]
    unsafe fn fields(vma: *mut ffi::vm_area_struct) -> Fields {
        // SAFETY: As the caller says.
        unsafe {
            Fields {
                range: ffi::oprofile_vma_start(vma) as u64..ffi::oprofile_vma_end(vma) as u64,
                page: read_once!((*vma).vm_pgoff) as u64,
                executable: ffi::oprofile_vma_exec(vma),
                file: read_once!((*vma).vm_file),
            }
        }
    }

    /// Whether a writer held it when it was found.
    pub(super) fn is_locked(&self) -> bool {
        self.locked
    }

    /// Step (B): whether the VMA is in this address space, with the fields that were read.
    pub(super) fn is_confirmed(&self) -> bool {
        read_barrier();
        // SAFETY: By the invariant, the VMA is readable.
        unsafe {
            ffi::oprofile_vma_is_attached(self.vma)
                && read_once!((*self.vma).vm_mm) == self.space.0
                && Self::fields(self.vma) == self.fields
                && {
                    read_barrier();
                    read_once!((*self.vma).vm_lock_seq) == self.lock
                }
        }
    }

    #[inline(always)]
    pub(super) fn mark(&self) -> Option<Mark> {
        (!self.locked).then_some(Mark {
            vma: self.vma as usize,
            file: self.fields.file as usize,
            page: self.fields.page,
            lock: self.lock,
        })
    }

    fn file_slot(&self) -> *const *mut ffi::file {
        // SAFETY: By the invariant, the VMA is there.
        unsafe { &raw const (*self.vma).vm_file }
    }

    /// `None` if the VMA changed meanwhile.
    pub(super) fn mapping(&self, address: u64) -> Option<Result<Mapping<'a>, Miss>> {
        let Fields { range, file, .. } = &self.fields;
        if !(range.contains(&address) && self.is_confirmed()) {
            return None;
        }
        if !self.fields.executable {
            return Some(Err(if self.locked {
                Miss::Unknown
            } else {
                Miss::NotCode
            }));
        }
        let backing = if file.is_null() {
            // The kernel remembers where the vDSO was even after it has been unmapped.
            // SAFETY: The address space is alive, and by the invariant the VMA is readable.
            let is_vdso = unsafe {
                range.start == ffi::oprofile_mm_vdso(self.space.0) as u64
                    && !ffi::oprofile_vma_is_anonymous(self.vma)
            };
            match is_vdso {
                true => Backing::Vdso,
                false => Backing::Anonymous,
            }
        } else if self.locked {
            // A split leaves the start and the offset torn for a while.
            return None;
        } else {
            // SAFETY: The VMA held the file during this interrupt, and files are type-stable.
            let inode = unsafe { read_once!((**file).f_inode) };
            if !self.is_confirmed() {
                return None;
            }
            // SAFETY: The VMA held the file all along, so the inode was in use.
            match unsafe { MappedFile::new(self.file_slot(), *file, inode) } {
                Some(file) => Backing::File(file, self.fields.page << PAGE_SHIFT),
                None => Backing::Anonymous,
            }
        };
        Some(Ok(Mapping {
            range: range.clone(),
            backing,
            mark: self.mark(),
        }))
    }

    /// Takes the VMA's file as a guess, and asks the page at `address` whether it is right.
    pub(super) fn mapping_by_page(
        &self,
        address: u64,
        put: impl FnOnce(Reference),
    ) -> Option<Mapping<'a>> {
        let file = self.fields.file;
        // A VMA lets go of its file after it is detached, so the file was alive in this interrupt.
        if file.is_null() || !self.fields.executable || !self.is_confirmed() {
            return None;
        }
        let start = address & !(PAGE_SIZE as u64 - 1);
        let mut page = null_mut();
        // SAFETY: It neither sleeps nor faults anything in, and perf calls it from NMIs too.
        if unsafe { ffi::get_user_pages_fast_only(start as usize, 1, 0, &mut page) } != 1 {
            return None;
        }
        // SAFETY: We hold a reference to the page, and the file is type-stable. No file has the
        // tagged pointer of an anonymous folio as its mapping, so one that is equal was this
        // folio's during this interrupt, and its inode was in use.
        let (folio, backing) = unsafe {
            let folio = ffi::oprofile_page_folio(page);
            let mapping = ffi::oprofile_folio_mapping(folio);
            let offset = (ffi::oprofile_page_pgoff(folio, page) as u64) << PAGE_SHIFT;
            let found = match !mapping.is_null() && mapping == read_once!((*file).f_mapping) {
                true => MappedFile::new(self.file_slot(), file, read_once!((*mapping).host)),
                false => None,
            };
            (folio, found.map(|file| Backing::File(file, offset)))
        };
        // SAFETY: The reference is ours to drop, or else to hand on.
        unsafe {
            if !ffi::oprofile_folio_put_unless_last(folio) {
                put(Reference::Folio(Folio(NonNull::new_unchecked(folio))));
            }
        }
        Some(Mapping {
            range: start..start + PAGE_SIZE as u64,
            backing: backing?,
            mark: None,
        })
    }
}
