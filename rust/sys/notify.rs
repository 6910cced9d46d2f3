// SPDX-License-Identifier: GPL-2.0

//! Notices, through fsnotify, that a file is written or that an inode or a mount goes away.
//!
//! A [`Group`] makes [`Mark`]s, each of which reports on one object to an [`Observer`]. A mark holds
//! no reference to its object, so it delays neither a deletion nor an unmount.

use crate::ffi;
use core::marker::PhantomData;
use core::ptr::NonNull;
use kernel::error::{from_err_ptr, to_result};
use kernel::fs::file::File;
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Atomic, Relaxed, Release};
use kernel::sync::Arc;
use kernel::time::{delay::fsleep, Delta};
use kernel::types::Opaque;

/// How many marks have not been freed yet. fsnotify frees a mark some time after it is dropped.
static MARKS: Atomic<usize> = Atomic::new(0);

/// Is told what becomes of the object of a [`Mark`].
pub(crate) trait Observer: Send + Sync + 'static {
    /// The file may have been written. The caller is the writer, and may hold the file's locks.
    fn written(&self) {}

    /// The object is going away, or the mark is being dropped. This is called once.
    ///
    /// For an inode the caller may be reclaiming memory, so this must not wait for anything that
    /// allocates. For a mount the caller is usually `umount`, which returns only afterwards.
    fn gone(&self);
}

/// The allocation behind a [`Mark`]. fsnotify counts the references to it.
#[repr(C)]
struct Inner<T> {
    mark: Opaque<ffi::fsnotify_mark>,
    observer: Arc<T>,
}

/// An fsnotify group whose marks all report to a `T`.
///
/// # Invariants
///
/// The value owns a reference to a group whose operations are `Self::OPERATIONS`. Every mark of that
/// group is the first field of a boxed `Inner<T>`.
pub(crate) struct Group<T>(NonNull<ffi::fsnotify_group>, PhantomData<fn(T)>);

// SAFETY: A group has its own lock and an atomic reference count, so any thread may use it.
unsafe impl<T> Send for Group<T> {}

impl<T: Observer> Group<T> {
    const OPERATIONS: &'static ffi::fsnotify_ops = &ffi::fsnotify_ops {
        handle_event: None,
        handle_inode_event: Some(Self::handle),
        free_group_priv: None,
        freeing_mark: Some(Self::freeing),
        free_event: None,
        free_mark: Some(Self::free),
    };

    /// A group for [`Self::watch_file`], which may watch one file several times.
    pub(crate) fn for_files() -> Result<Self> {
        Self::new(ffi::FSNOTIFY_GROUP_DUPS)
    }

    /// A group for [`Self::watch_mount`].
    pub(crate) fn for_mounts() -> Result<Self> {
        Self::new(0)
    }

    fn new(flags: u32) -> Result<Self> {
        // SAFETY: The operations are static data of this module, and `UnloadBarrier` keeps the module
        // until the last mark, and so the last group, has been freed.
        let group = unsafe { ffi::fsnotify_alloc_group(Self::OPERATIONS, flags as c_int) };
        let group = NonNull::new(from_err_ptr(group)?).ok_or(ENOMEM)?;
        // INVARIANT: The group is new, has these operations, and comes with one reference.
        Ok(Self(group, PhantomData))
    }

    /// Watches the inode of `file` for writes, and until it leaves memory.
    ///
    /// Returns `None` if the file system has a `backing_dev_info` of its own, as network file
    /// systems do. Those may drop an inode after each use, and do not see all writes.
    pub(crate) fn watch_file(&self, file: &File, observer: &Arc<T>) -> Result<Option<Mark>> {
        // SAFETY: An open file holds a reference to its inode, and keeps its superblock active.
        let (inode, is_in_memory, is_remote) = unsafe {
            let inode = (*file.as_ptr()).f_inode;
            let sb = (*inode).i_sb;
            (inode, (*sb).s_bdev.is_null(), ffi::oprofile_sb_owns_bdi(sb))
        };
        if is_remote {
            return Ok(None);
        }
        // On tmpfs and the like, a write through a mapping changes no time. All that can be seen of
        // it is that a file which was open for writing is closed.
        let mask = ffi::FS_MODIFY | (u32::from(is_in_memory) * ffi::FS_CLOSE_WRITE);
        let kind = ffi::fsnotify_obj_type_FSNOTIFY_OBJ_TYPE_INODE;
        // SAFETY: The borrowed file keeps the inode alive.
        unsafe { self.watch(inode.cast(), kind, mask, observer) }.map(Some)
    }

    /// Watches the mount through which `file` was opened. Returns `None` if that is watched already,
    /// or if its file system needs no device.
    pub(crate) fn watch_mount(&self, file: &File, observer: &Arc<T>) -> Result<Option<Mark>> {
        // SAFETY: An open file holds a reference to its mount, which keeps its superblock and the
        // type of that.
        let (mount, flags) = unsafe {
            let mount = (*ffi::oprofile_file_path(file.as_ptr())).mnt;
            (mount, (*(*(*mount).mnt_sb).s_type).fs_flags as u32)
        };
        if flags & ffi::FS_REQUIRES_DEV == 0 {
            return Ok(None);
        }
        let kind = ffi::fsnotify_obj_type_FSNOTIFY_OBJ_TYPE_VFSMOUNT;
        // SAFETY: The borrowed file keeps the mount alive.
        match unsafe { self.watch(mount.cast(), kind, 0, observer) } {
            Err(error) if error == EEXIST => Ok(None),
            mark => mark.map(Some),
        }
    }

    /// # Safety
    ///
    /// `object` must point at an object of this `kind`, which stays referenced during the call.
    unsafe fn watch(
        &self,
        object: *mut c_void,
        kind: ffi::fsnotify_obj_type,
        mask: u32,
        observer: &Arc<T>,
    ) -> Result<Mark> {
        let inner = Inner {
            mark: Opaque::uninit(),
            observer: observer.clone(),
        };
        let mark: *mut ffi::fsnotify_mark = KBox::into_raw(KBox::new(inner, GFP_KERNEL)?).cast();
        MARKS.add(1, Relaxed);
        // SAFETY: `mark` is the first field of a new box, which nothing else can see yet. By the
        // type invariant the group is referenced, and it frees marks as such boxes.
        unsafe {
            ffi::fsnotify_init_mark(mark, self.0.as_ptr());
            (*mark).mask = mask;
            (*mark).flags |= ffi::FSNOTIFY_MARK_FLAG_NO_IREF;
        }
        // INVARIANT: `fsnotify_init_mark()` has given the mark one reference.
        let owner = Mark(mark);
        // SAFETY: The mark is initialised, and the caller keeps the object alive.
        to_result(unsafe { ffi::fsnotify_add_mark(mark, object, kind as c_uint, 0) })?;
        Ok(owner)
    }

    /// # Safety
    ///
    /// `mark` must be a mark of a `Group<T>`, and must not be freed during `'a`.
    unsafe fn observer<'a>(mark: *mut ffi::fsnotify_mark) -> &'a T {
        // SAFETY: By the type invariant the mark is the first field of an `Inner<T>`, whose
        // observer does not change until the mark is freed.
        unsafe { &(*mark.cast::<Inner<T>>()).observer }
    }

    /// # Safety
    ///
    /// `mark` must be a mark of a `Group<T>`, and must not be freed during the call.
    unsafe extern "C" fn handle(
        mark: *mut ffi::fsnotify_mark,
        _: u32,
        _: *mut ffi::inode,
        _: *mut ffi::inode,
        _: *const ffi::qstr,
        _: u32,
    ) -> c_int {
        // SAFETY: Our caller gives the same guarantee.
        unsafe { Self::observer(mark) }.written();
        0
    }

    /// # Safety
    ///
    /// `mark` must be a mark of a `Group<T>`, and must not be freed during the call.
    unsafe extern "C" fn freeing(mark: *mut ffi::fsnotify_mark, _: *mut ffi::fsnotify_group) {
        // SAFETY: Our caller gives the same guarantee.
        unsafe { Self::observer(mark) }.gone();
    }

    /// # Safety
    ///
    /// `mark` must be a mark of a `Group<T>` that nothing uses any more.
    unsafe extern "C" fn free(mark: *mut ffi::fsnotify_mark) {
        // SAFETY: By the type invariant the mark is the first field of a box that `watch` leaked,
        // and the caller gives up the last use of it.
        drop(unsafe { KBox::from_raw(mark.cast::<Inner<T>>()) });
        MARKS.fetch_sub(1, Release);
    }
}

impl<T> Drop for Group<T> {
    fn drop(&mut self) {
        // SAFETY: By the type invariant we own a reference. Each mark has another of its own.
        unsafe { ffi::fsnotify_put_group(self.0.as_ptr()) };
    }
}

/// Watches one object until it is dropped. Dropping it may sleep.
///
/// # Invariants
///
/// The value owns a reference to the mark, which is initialised.
pub(crate) struct Mark(*mut ffi::fsnotify_mark);

// SAFETY: fsnotify locks a mark itself, so any thread may remove it. Its observer is `Send`.
unsafe impl Send for Mark {}

impl Mark {
    /// Whether the object has gone away.
    pub(crate) fn is_gone(&self) -> bool {
        // SAFETY: By the type invariant the mark is allocated. Its flags are read with one load.
        let flags = unsafe { super::read_once!((*self.0).flags) };
        flags & ffi::FSNOTIFY_MARK_FLAG_ALIVE == 0
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        // SAFETY: By the type invariant we own a reference, as removing a mark requires, and the mark
        // keeps its group. Removal does nothing if the mark is not attached. The pointer is not used
        // after the reference has been dropped.
        unsafe {
            ffi::fsnotify_destroy_mark(self.0, (*self.0).group);
            ffi::fsnotify_put_mark(self.0);
        }
    }
}

/// Waits, when it is dropped, until fsnotify will call nothing in this module any more.
///
/// The module must drop this last, when every [`Mark`] has been dropped.
pub(crate) struct UnloadBarrier;

impl Drop for UnloadBarrier {
    fn drop(&mut self) {
        // An unmount that is still calling an observer holds on to its mark.
        while MARKS.load(Acquire) != 0 {
            fsleep(Delta::from_millis(1));
        }
        // SAFETY: This only waits for the work item that frees marks, which may still be in `free`.
        unsafe { ffi::fsnotify_wait_marks_destroyed() };
    }
}
