// SPDX-License-Identifier: GPL-2.0

//! The file behind a mapping, as an interrupt sees it without holding a reference.
//!
//! Taking a reference for each sample would be slow, and an NMI could not drop it again. So an
//! interrupt relies on RCU to read the file's identity into a [`MappedFile`], and takes a reference
//! only if the file is new to it. A [`WriteWatch`] lets a later interrupt check cheaply that the
//! file has not been written since.

use super::AddressSpace;
use crate::ffi;
use crate::sys::file::{own_file, FileId, Reference, WrongFile};
use crate::sys::read_once;
use core::marker::PhantomData;
use kernel::sync::atomic::{atomic_load, Relaxed};

/// A regular file that was mapped at some moment during the current interrupt, which lasts for
/// `'a`.
///
/// Another CPU may unmap and close the file at any time, and the memory of its `struct file` may
/// then be reused for another file at once. The inode is freed only after an RCU grace period, so
/// [`Self::id`] is right in any case.
///
/// # Invariants
///
/// For `'a`, `file` points at the memory of a `struct file`, and `slot` at the file pointer in the
/// memory of a VMA or an `mm_struct`. The file and the VMA may have been freed and reused.
pub(crate) struct MappedFile<'a> {
    /// Which file was mapped, and which version of it.
    pub(crate) id: FileId,
    /// Detects writes to the file that were made after `id` was read.
    pub(crate) watch: WriteWatch,
    /// The field from which `file` was read: `vm_file` or `exe_file`.
    slot: *mut *mut ffi::file,
    file: *mut ffi::file,
    /// The inode that `id` describes.
    inode: *mut ffi::inode,
    space: PhantomData<&'a ()>,
}

impl MappedFile<'_> {
    /// Reads the identity of `file`. Returns `None` unless it is a regular file.
    ///
    /// # Safety
    ///
    /// The result must not outlive the caller's RCU read-side section. At some moment during that
    /// section:
    ///
    /// - `slot` must have been the `vm_file` of a live VMA, or the `exe_file` of the current task's
    ///   address space;
    /// - `file` must have been a live file;
    /// - `inode` must have been an inode that was in use.
    pub(super) unsafe fn new(
        slot: *mut *mut ffi::file,
        file: *mut ffi::file,
        inode: *mut ffi::inode,
    ) -> Option<Self> {
        // SAFETY: The file and the inode were live during the caller's RCU read-side section. So
        // the file's memory stays a `struct file` (`SLAB_TYPESAFE_BY_RCU`), and the inode and its
        // superblock stay allocated, until that section ends.
        let id = unsafe { FileId::of(file, inode) }?;
        let version = &id.version;
        let stamp = (
            version.counter,
            version.modified_seconds,
            version.modified_nanoseconds,
        );
        // INVARIANT: VMAs and files are type-stable until the caller's RCU read-side section ends,
        // and the current task keeps its address space.
        Some(Self {
            id,
            watch: WriteWatch { inode, stamp },
            slot,
            file,
            inode,
            space: PhantomData,
        })
    }

    /// Returns whether the file is in no directory: it has been deleted, or never had a name.
    pub(super) fn is_unlinked(&self) -> bool {
        // SAFETY: The inode was in use during this interrupt, and is freed only after an RCU grace
        // period. The count of links is an integer that is read with a single load.
        unsafe { ffi::oprofile_inode_nlink(self.inode) == 0 }
    }

    /// Takes a reference to the file. Returns `None` if the file has been closed meanwhile, or if the
    /// task is exiting: the reference could outlive the task, and keep the file's mount busy.
    ///
    /// If the file was closed and its memory reused, the reference is to another file. The result
    /// is then a [`Reference::WrongFile`], and the caller must still have the reference
    /// dropped outside an NMI. This is the protocol of `get_file_rcu()`, which an NMI cannot call
    /// because it drops a wrong reference itself.
    pub(crate) fn reference(&self) -> Option<Reference> {
        // SAFETY: The current task is alive, and only it changes its flags.
        if unsafe { (*kernel::current!().as_ptr()).flags } & ffi::PF_EXITING != 0 {
            return None;
        }
        // SAFETY: By the type invariant the memory is that of a `struct file`. `file_ref_get()` is
        // made for files that may have been freed, and fails for those.
        if !unsafe { ffi::oprofile_file_ref_get(self.file) } {
            return None;
        }
        // SAFETY: `file_ref_get()` has just given us a reference, which the result takes over.
        let file = unsafe { own_file(self.file) };
        // Taking the reference was a full barrier, so these loads see the file that we now hold.
        // SAFETY: `slot` is readable by the type invariant, and the file through our reference. The
        // three fields are aligned and no larger than a word, so the kernel's stores do not tear.
        let (mapped, mode, inode) = unsafe {
            let mode = atomic_load(&raw mut (*self.file).f_mode, Relaxed);
            let inode = atomic_load(&raw mut (*self.file).f_inode, Relaxed);
            (atomic_load(self.slot, Relaxed), mode, inode)
        };
        if mapped == self.file && mode & ffi::OPROFILE_FMODE_OPENED != 0 && inode == self.inode {
            return Some(Reference::File(file));
        }
        Some(Reference::WrongFile(WrongFile(file)))
    }
}

/// Detects that a mapped file has been written.
///
/// A file can be rewritten while it stays mapped, so a cached mapping needs this check on each use.
/// A watch holds no reference and may be kept from one interrupt to the next. Its inode may be
/// freed in between, so the user must first show that the file is still mapped.
#[derive(Clone, Copy)]
pub(crate) struct WriteWatch {
    inode: *const ffi::inode,
    /// The change counter, and the seconds and nanoseconds of the modification time, from the
    /// [`Version`](crate::sys::file::Version) that the file had when the watch was made.
    stamp: (u64, i64, u32),
}

// SAFETY: A watch owns nothing. Only `unchanged` dereferences the pointer, and its safety
// requirement does not depend on the thread that made the watch.
unsafe impl Send for WriteWatch {}

impl WriteWatch {
    /// Returns whether the file's modification time, and its change counter if it has one, are as
    /// they were when the watch was made. The address space proves that interrupts are off.
    ///
    /// # Safety
    ///
    /// The file that the watch was made for must have been mapped at some moment since interrupts
    /// were last disabled on this CPU.
    #[inline(always)]
    pub(in crate::sys) unsafe fn unchanged(&self, _: AddressSpace<'_>) -> bool {
        let (counter, seconds, nanoseconds) = self.stamp;
        // SAFETY: The caller guarantees that a mapping kept the inode in use during this interrupt.
        // An inode is freed a grace period after its last use, and no grace period can end while
        // interrupts are off here. The fields are integers, each read with a single load.
        unsafe {
            read_once!((*self.inode).i_mtime_nsec) == nanoseconds
                && read_once!((*self.inode).i_mtime_sec) == seconds
                && (counter == 0 || read_once!((*self.inode).i_version.counter) as u64 == counter)
        }
    }
}
