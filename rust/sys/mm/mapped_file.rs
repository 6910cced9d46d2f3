// SPDX-License-Identifier: GPL-2.0

//! The file behind a mapping, which an interrupt may use without a reference.

use super::AddressSpace;
use crate::ffi;
use crate::sys::file::{FileId, Reference};
use crate::sys::read_once;
use core::marker::PhantomData;
use core::ptr::NonNull;
use kernel::sync::aref::ARef;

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
    pub(super) unsafe fn new(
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
    /// The counter and the modification time of a [`Version`](crate::sys::file::Version).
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
