// SPDX-License-Identifier: GPL-2.0

//! Reads a VMA while another CPU may be changing or freeing it.
//!
//! RCU keeps the memory of a VMA readable, but the VMA may be changed, freed or reused at any time.
//! So it is read as if under a seqlock: the reader copies the fields, and then checks that no
//! writer can have touched them. The sequence comes from the kernel's per-VMA locks. A writer holds
//! the `mmap_lock`, which makes the address space's sequence count odd, and locks a VMA by copying
//! that count into the VMA's `vm_lock_seq`. Releasing the `mmap_lock` advances the count, which
//! unlocks all VMAs at once.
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
//! - A writer that locked the VMA before (A) either has finished, or is seen as `locked`.
//! - A writer that locks the VMA after (A) changes `vm_lock_seq` before it changes the fields, so
//!   the check at (B) fails if the reader saw any new field. For a file mapping, the writer takes
//!   the file's `i_mmap` lock between the two stores, which orders them.
//!
//! The reader dereferences an inode only after (B) has shown that the inode was mapped during this
//! interrupt. Inodes are freed a grace period after their last use, so it is then still allocated.

use super::{AddressSpace, Backing, LookupError, MappedFile, Mapping};
use crate::ffi;
use crate::sys::file::Reference;
use crate::sys::read_once;
use crate::sys::shared::read_barrier;
use core::ops::Range;
use core::ptr::{null_mut, NonNull};
use kernel::page::{PAGE_SHIFT, PAGE_SIZE};

/// A fingerprint by which a later interrupt can recognise a VMA that has not changed.
///
/// A change to the VMA, or a new VMA in the same memory, gets a later lock sequence and so another
/// fingerprint. That holds only within one address space, and only until its 32-bit sequence count
/// wraps, which can take as little as minutes, so a fingerprint must not be kept for long. The
/// addresses in a fingerprint are only compared, and never dereferenced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct VmaFingerprint {
    vma: usize,
    file: usize,
    page: u64,
    lock: u32,
}

/// A copy of the fields of a VMA. They may come from different states of the VMA, or even from
/// different VMAs, until [`Vma::is_confirmed`] has checked them.
#[derive(PartialEq, Eq)]
struct Fields {
    range: Range<u64>,
    /// The offset in the file at which the range starts, in pages (`vm_pgoff`).
    page: u64,
    /// The bits of `vm_flags` that the methods below examine.
    flags: usize,
    /// Null for anonymous memory.
    file: *mut ffi::file,
}

impl Fields {
    const EXECUTABLE: usize = ffi::OPROFILE_VM_EXEC as usize;
    const SHARED: usize = ffi::OPROFILE_VM_MAYSHARE as usize;
    const HUGE: usize = ffi::OPROFILE_VM_HUGETLB as usize;
    const DEVICE: usize = ffi::OPROFILE_VM_DEVICE as usize;

    fn is_executable(&self) -> bool {
        self.flags & Self::EXECUTABLE != 0
    }

    /// What the code in this VMA comes from, given its `file` and the `offset` in that file.
    ///
    /// A file that has no name, and that is mapped shared or in huge pages, is only a way to get
    /// memory: a memfd that a JIT maps twice, or the file that the kernel makes for shared
    /// anonymous memory. Its code is known by its address. A loader maps a program privately, even
    /// from a memfd.
    fn backing<'a>(&self, file: Option<MappedFile<'a>>, offset: u64) -> Backing<'a> {
        let may_be_memory = self.flags & (Self::SHARED | Self::HUGE) != 0;
        match file {
            Some(file) if !(may_be_memory && file.is_unlinked()) => Backing::File(file, offset),
            _ => Backing::Anonymous,
        }
    }
}

/// One attempt to read a VMA, by the protocol in the [module documentation](self).
///
/// [`Vma::find`] performs step (A) and copies the fields. [`Vma::is_confirmed`] performs step (B).
///
/// # Invariants
///
/// `vma` was in the tree of `space` during the current interrupt. VMAs are type-stable, so it
/// points at the memory of a `vm_area_struct` for `'a`.
pub(super) struct Vma<'a> {
    space: AddressSpace<'a>,
    vma: *mut ffi::vm_area_struct,
    /// The `vm_lock_seq` that was read at (A).
    lock: u32,
    /// Whether a writer had the VMA locked at (A).
    locked: bool,
    fields: Fields,
}

impl<'a> Vma<'a> {
    /// Finds the VMA at `address` and copies its fields. Returns `None` if nothing is mapped there.
    #[inline(always)]
    pub(super) fn find(space: AddressSpace<'a>, address: u64) -> Option<Self> {
        // SAFETY: By the invariant of `AddressSpace` the `mm_struct` is alive, so its field is in
        // bounds.
        let tree = unsafe { &raw mut (*space.0).__bindgen_anon_1.mm_mt };
        // SAFETY: The tree is alive and in RCU mode, so it may be searched while a writer changes
        // it. The search takes no lock but the RCU read lock.
        let entry = unsafe { ffi::mtree_load(tree, address as usize) };
        let vma = NonNull::new(entry)?.cast::<ffi::vm_area_struct>().as_ptr();
        // SAFETY: The entries of this tree are VMAs, and this one was in the tree during this
        // interrupt. VMAs are type-stable, so the integer can be read even if the VMA was freed.
        let lock = unsafe { read_once!((*vma).vm_lock_seq) };
        read_barrier();
        let locked = lock == space.sequence() && lock % 2 == 1;
        // INVARIANT: `mtree_load()` has just found `vma` in the tree of `space`.
        Some(Self {
            space,
            vma,
            lock,
            locked,
            // SAFETY: The VMA was in the tree during this interrupt, and VMAs are type-stable.
            fields: unsafe { Self::fields(vma) },
        })
    }

    /// Copies the fields of `vma`.
    ///
    /// # Safety
    ///
    /// `vma` must point at the memory of a `vm_area_struct` during the call. The VMA may be
    /// changing, or have been freed or reused.
    #[inline(always)]
    unsafe fn fields(vma: *mut ffi::vm_area_struct) -> Fields {
        // SAFETY: The caller keeps the memory readable. Each field is a word that is read with a
        // single load, so a racing store gives a valid value. The file pointer is not dereferenced.
        unsafe {
            Fields {
                range: ffi::oprofile_vma_start(vma) as u64..ffi::oprofile_vma_end(vma) as u64,
                page: read_once!((*vma).vm_pgoff) as u64,
                flags: ffi::oprofile_vma_flags(vma)
                    & (Fields::EXECUTABLE | Fields::SHARED | Fields::HUGE | Fields::DEVICE),
                file: read_once!((*vma).vm_file),
            }
        }
    }

    /// Returns whether a writer had the VMA locked when it was found.
    pub(super) fn is_locked(&self) -> bool {
        self.locked
    }

    /// Step (B): returns whether the VMA is still in this address space, with the same fields and
    /// the same lock sequence.
    ///
    /// That proves the fields consistent only if the VMA was not [locked](Self::is_locked).
    pub(super) fn is_confirmed(&self) -> bool {
        read_barrier();
        // SAFETY: By the type invariant the memory is that of a VMA, which is all that these loads
        // and `fields` need. The pointers that they return are only compared.
        let same = unsafe {
            ffi::oprofile_vma_is_attached(self.vma)
                && read_once!((*self.vma).vm_mm) == self.space.0
                && Self::fields(self.vma) == self.fields
        };
        same && {
            read_barrier();
            // SAFETY: By the type invariant the memory is that of a VMA, and the field is an
            // integer.
            unsafe { read_once!((*self.vma).vm_lock_seq) == self.lock }
        }
    }

    /// Returns the VMA's fingerprint, or `None` if the VMA was locked: its writer can then still
    /// change it without changing its lock sequence.
    #[inline(always)]
    pub(super) fn fingerprint(&self) -> Option<VmaFingerprint> {
        (!self.locked).then_some(VmaFingerprint {
            vma: self.vma as usize,
            file: self.fields.file as usize,
            page: self.fields.page,
            lock: self.lock,
        })
    }

    /// Returns the address of the VMA's `vm_file` field.
    fn file_slot(&self) -> *mut *mut ffi::file {
        // SAFETY: By the type invariant the memory is that of a VMA, so the field is in bounds.
        unsafe { &raw mut (*self.vma).vm_file }
    }

    /// Returns the mapping at `address` according to the VMA's fields, or the reason why there is
    /// none.
    ///
    /// Returns `None` if the fields cannot be trusted: the VMA does not contain `address`, changed
    /// while it was read, or is a locked, executable file mapping. The caller can then try again,
    /// or use [`Self::mapping_by_page`].
    pub(super) fn mapping(&self, address: u64) -> Option<Result<Mapping<'a>, LookupError>> {
        let Fields { range, file, .. } = &self.fields;
        if !(range.contains(&address) && self.is_confirmed()) {
            return None;
        }
        if !self.fields.is_executable() {
            // The writer of a locked VMA may be in the middle of changing its protection.
            return Some(Err(if self.locked {
                LookupError::Unknown
            } else {
                LookupError::NotCode
            }));
        }
        let backing = if file.is_null() {
            // SAFETY: By the invariant of `AddressSpace`, the `mm_struct` is alive.
            let vdso = unsafe { ffi::oprofile_mm_vdso(self.space.0) } as u64;
            // The kernel remembers where the vDSO was even after it has been unmapped, so anonymous
            // memory may have taken its place.
            // SAFETY: By the type invariant the memory is that of a VMA. The helper compares
            // `vm_ops` with null and does not dereference it.
            if range.start == vdso && !unsafe { ffi::oprofile_vma_is_anonymous(self.vma) } {
                Backing::Vdso
            } else {
                Backing::Anonymous
            }
        } else if self.locked {
            // Splitting a VMA changes its start and its file offset one after the other, so those
            // of a locked VMA may not match.
            return None;
        } else {
            // SAFETY: `is_confirmed` has shown that the VMA held the file during this interrupt.
            // Files are type-stable, so the field can be read even if the file was closed since.
            let inode = unsafe { read_once!((**file).f_inode) };
            if !self.is_confirmed() {
                return None;
            }
            // SAFETY: The second check has shown that the VMA was live and held the file while
            // `inode` was read, so the file was live and the inode in use. By the invariant of
            // `AddressSpace`, we are an RCU reader for `'a`.
            let file = unsafe { MappedFile::new(self.file_slot(), *file, inode) };
            self.fields.backing(file, self.fields.page << PAGE_SHIFT)
        };
        if self.fields.flags & Fields::DEVICE != 0 && matches!(backing, Backing::Anonymous) {
            return Some(Err(LookupError::Unknown));
        }
        Some(Ok(Mapping {
            range: range.clone(),
            backing,
            fingerprint: self.fingerprint(),
        }))
    }

    /// Returns a mapping of the one page at `address`, for a VMA whose fields cannot be trusted.
    ///
    /// The VMA's file serves as a guess. The guess is right if the page that is mapped at `address`
    /// belongs to that file's page cache, and the page's index then gives the offset. Returns
    /// `None` otherwise, as for a page that is not resident or is a private copy.
    ///
    /// If our reference to the page turns out to be the last, it is passed to `put`, because an NMI
    /// must not free a page.
    pub(super) fn mapping_by_page(
        &self,
        address: u64,
        put: impl FnOnce(Reference),
    ) -> Option<Mapping<'a>> {
        let file = self.fields.file;
        // A VMA drops its file only after it has been detached. So if it is still attached, the
        // file was live during this interrupt.
        if file.is_null() || !self.fields.is_executable() || !self.is_confirmed() {
            return None;
        }
        let start = address & !(PAGE_SIZE as u64 - 1);
        let mut page = null_mut();
        // SAFETY: `page` has room for the one page that is asked for, and the current task has an
        // address space. The function walks the page tables without a lock, and neither sleeps nor
        // faults a page in. perf also calls it from NMIs, in `perf_virt_to_phys()`.
        if unsafe { ffi::get_user_pages_fast_only(start as usize, 1, 0, &mut page) } != 1 {
            return None;
        }
        // SAFETY: We hold a reference to the page, so its folio can be neither freed nor split.
        let folio = unsafe { ffi::oprofile_page_folio(page) };
        // SAFETY: Our reference keeps the folio valid.
        let mapping = unsafe { ffi::oprofile_folio_mapping(folio) };
        // SAFETY: Our reference keeps the folio valid, and the page is a part of it.
        let offset = (unsafe { ffi::oprofile_page_pgoff(folio, page) } as u64) << PAGE_SHIFT;
        // SAFETY: The file was live during this interrupt, and files are type-stable.
        let in_file = !mapping.is_null() && mapping == unsafe { read_once!((*file).f_mapping) };
        let found = in_file.then(|| {
            // SAFETY: `mapping` equals a file's `f_mapping`, so it is a real `address_space` and
            // not the tagged pointer of an anonymous folio. It held the folio during this
            // interrupt, and an inode's pages are removed before the inode is freed, so its host
            // was in use. The check above has shown that the VMA and the file were live, and we are
            // an RCU reader.
            unsafe { MappedFile::new(self.file_slot(), file, read_once!((*mapping).host)) }
        });
        // SAFETY: We own a reference to the folio, and do not use the folio again if this drops it.
        if !unsafe { ffi::oprofile_folio_put_unless_last(folio) } {
            // SAFETY: The reference has not been dropped, so it is still ours to give away.
            put(unsafe { Reference::from_folio(folio) });
        }
        Some(Mapping {
            range: start..start + PAGE_SIZE as u64,
            backing: self.fields.backing(Some(found.flatten()?), offset),
            fingerprint: None,
        })
    }
}
