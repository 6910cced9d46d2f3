// SPDX-License-Identifier: GPL-2.0

//! Finds what is mapped at an address, from an interrupt, without a lock.
//!
//! The kernel's own speculative look-up gives up whenever the address space is write-locked, which
//! beside a thread that maps memory or forks is most of the time. Here only the lock of the VMA
//! itself is in the way, and even then the page that is mapped can vouch for the file.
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

use super::file::{FileId, Folio, Reference};
use super::read_once;
use super::shared::read_barrier;
use crate::ffi;
use core::marker::PhantomData;
use core::ops::Range;
use core::ptr::{null_mut, NonNull};
use kernel::page::{PAGE_SHIFT, PAGE_SIZE};
use kernel::sync::aref::ARef;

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

/// Recognises a VMA that has not been changed. A change, or a new VMA in its memory, would have a
/// later lock sequence, until that comes round. The addresses in it are only compared.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Mark {
    vma: usize,
    file: usize,
    page: u64,
    lock: u32,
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

/// A regular file that was mapped during this interrupt.
///
/// # Invariants
///
/// `slot` and `file` point into type-stable objects that RCU keeps readable for `'a`, and `inode`
/// was in use during `'a`.
pub(crate) struct MappedFile<'a> {
    pub(crate) id: FileId,
    /// Notices writes made after `id` was read.
    pub(crate) watch: Watch,
    /// Where `file` was found.
    slot: *const *mut ffi::file,
    file: *mut ffi::file,
    inode: *mut ffi::inode,
    space: PhantomData<&'a ()>,
}

impl MappedFile<'_> {
    /// # Safety
    ///
    /// The arguments must meet the type's invariants.
    unsafe fn new(
        slot: *const *mut ffi::file,
        file: *mut ffi::file,
        inode: *mut ffi::inode,
    ) -> Option<Self> {
        // SAFETY: As the caller says.
        let id = unsafe { FileId::of(file, inode) }?;
        let version = &id.version;
        let stamp = (
            version.counter,
            version.modified_seconds,
            version.modified_nanoseconds,
        );
        Some(Self {
            id,
            watch: Watch { inode, stamp },
            slot,
            file,
            inode,
            space: PhantomData,
        })
    }

    /// Takes a reference, and says whether it is to the right file. If the file has just been
    /// closed it may be to another, which someone must drop all the same.
    pub(crate) fn reference(&self) -> Option<(Reference, bool)> {
        // SAFETY: The file is type-stable, and this is the protocol of `get_file_rcu()`, which we
        // cannot call because it drops a wrong reference itself. Taking one is a full barrier.
        unsafe {
            if !ffi::oprofile_file_ref_get(self.file) {
                return None;
            }
            let right = self.slot.read_volatile() == self.file
                && read_once!((*self.file).f_mode) & ffi::OPROFILE_FMODE_OPENED != 0
                && read_once!((*self.file).f_inode) == self.inode;
            let file = ARef::from_raw(NonNull::new_unchecked(self.file.cast()));
            Some((Reference::File(file), right))
        }
    }
}

/// Notices writes to a mapped file.
#[derive(Clone, Copy)]
pub(crate) struct Watch {
    inode: *const ffi::inode,
    /// The counter and the modification time of a [`Version`](super::file::Version).
    stamp: (u64, i64, u32),
}

// SAFETY: It is only an address, which `unchanged` follows on its caller's word.
unsafe impl Send for Watch {}

impl Watch {
    /// # Safety
    ///
    /// The file must have been mapped at some moment during the caller's interrupt.
    #[inline(always)]
    pub(crate) unsafe fn unchanged(&self, _: AddressSpace<'_>) -> bool {
        // SAFETY: The mapping held the inode, which RCU keeps until the interrupt ends.
        unsafe {
            let (counter, seconds, nanoseconds) = self.stamp;
            read_once!((*self.inode).i_mtime_nsec) == nanoseconds
                && read_once!((*self.inode).i_mtime_sec) == seconds
                && (counter == 0 || read_once!((*self.inode).i_version.counter) as u64 == counter)
        }
    }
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
struct Vma<'a> {
    space: AddressSpace<'a>,
    vma: *mut ffi::vm_area_struct,
    lock: u32,
    locked: bool,
    fields: Fields,
}

impl<'a> Vma<'a> {
    #[inline(always)]
    fn find(space: AddressSpace<'a>, address: u64) -> Option<Self> {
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

    /// Step (B): whether the VMA is in this address space, with the fields that were read.
    fn is_confirmed(&self) -> bool {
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
    fn mark(&self) -> Option<Mark> {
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
    fn mapping(&self, address: u64) -> Option<Result<Mapping<'a>, Miss>> {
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
    fn mapping_by_page(&self, address: u64, put: impl FnOnce(Reference)) -> Option<Mapping<'a>> {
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
            if last.insert(vma).locked {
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
