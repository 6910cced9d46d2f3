// SPDX-License-Identifier: GPL-2.0

//! Control files that are implemented in safe Rust.
//!
//! A type implements [`Node`] to say what opening, reading, writing and polling its file do, and is
//! then added to a [`Directory`](super::fs::Directory). [`Operations`] builds the C
//! `struct file_operations` for that type, whose functions turn the raw arguments of the VFS into
//! references and call the trait.

use crate::ffi;
use core::marker::PhantomData;
use kernel::error::{from_result, VTABLE_DEFAULT_ERROR};
use kernel::fs::file::{File, LocalFile, Offset};
use kernel::prelude::*;
use kernel::sync::poll::PollTable;
use kernel::types::ForeignOwnable;
use kernel::uaccess::{UserSlice, UserSliceReader, UserSliceWriter};

/// The behaviour of one regular file.
///
/// There is one node for each file in the tree, shared by everyone who opens the file. State that
/// belongs to a single open file goes into [`Node::Open`]. All methods run in process context, may
/// sleep, and may be called by several tasks at once.
///
/// An operation that the type does not implement gets the default of the VFS: `read` and `write`
/// fail with `EINVAL`, `ioctl` fails with `ENOTTY`, and `poll` reports that the file is ready.
#[vtable]
pub(crate) trait Node: Send + Sync + Sized + 'static {
    /// The state of one open file. It is dropped at the last close, possibly by an exiting task.
    type Open: ForeignOwnable + Send + Sync;

    /// Whether the file is a stream, like a pipe: it has no position, and cannot seek.
    const STREAM: bool = false;

    /// Called when the file system gets a new superblock, that is, when it is mounted while no
    /// other mount of it exists.
    fn mounted(&self) {}

    /// Opens the file. `writing` is true unless the access mode is `O_RDONLY`.
    fn open(&self, writing: bool) -> Result<Self::Open>;

    /// Copies data to the user's buffer, advances the offset, and returns the number of bytes
    /// copied. For a stream, the offset is always 0 and changes to it are ignored.
    fn read(
        &self,
        _: Opened<'_, Self>,
        _: &LocalFile,
        _: &mut UserSliceWriter,
        _: &mut Offset,
    ) -> Result<usize> {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Handles a write at the given offset. On success the user is told that all bytes were
    /// written, and the file position stays where it was.
    fn write(&self, _: &mut UserSliceReader, _: Offset) -> Result {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Registers with the poll table, and returns the `POLL*` events for which the file is ready.
    fn poll(&self, _: Opened<'_, Self>, _: &File, _: &PollTable<'_>) -> u32 {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Handles an `ioctl(2)`, and returns the result of the system call.
    fn ioctl(&self, _: Opened<'_, Self>, _request: u32, _argument: usize) -> Result<isize> {
        build_error!(VTABLE_DEFAULT_ERROR)
    }
}

/// The [state of an open file](Node::Open), borrowed for one operation.
pub(crate) type Opened<'a, T> = <<T as Node>::Open as ForeignOwnable>::Borrowed<'a>;

/// The C file operations for nodes of type `T`.
///
/// The functions find the node in the inode's `i_private`, and the state of the open file in the
/// file's `private_data`.
pub(super) struct Operations<T>(PhantomData<T>);

impl<T: Node> Operations<T> {
    /// The table for an inode whose `i_private` points at a `T` that outlives the inode. For such
    /// an inode, the VFS meets the safety requirements of each function in the table.
    pub(super) const TABLE: &'static ffi::file_operations = &ffi::file_operations {
        owner: super::compat::THIS_MODULE,
        open: Some(Self::open),
        release: Some(Self::release),
        llseek: if T::STREAM {
            None
        } else {
            Some(ffi::default_llseek)
        },
        read: if T::HAS_READ { Some(Self::read) } else { None },
        write: if T::HAS_WRITE {
            Some(Self::write)
        } else {
            None
        },
        poll: if T::HAS_POLL { Some(Self::poll) } else { None },
        unlocked_ioctl: if T::HAS_IOCTL {
            Some(Self::ioctl)
        } else {
            None
        },
        ..pin_init::zeroed()
    };

    /// Returns the node behind `file`, and the state of the open file.
    ///
    /// # Safety
    ///
    /// [`Self::open`] must have succeeded for `file`, and the file must stay open for `'a`.
    unsafe fn parts<'a>(file: *mut ffi::file) -> (&'a T, Opened<'a, T>) {
        // SAFETY: `open` was called for the file's inode, so `i_private` points at a `T` that
        // outlives the inode, and the open file keeps the inode alive for `'a`.
        let node = unsafe { &*(*(*file).f_inode).i_private.cast() };
        // SAFETY: `open` set `private_data` to the result of `into_foreign`. Only `release` calls
        // `from_foreign` on it, after the file has been closed and so after `'a`.
        (node, unsafe { T::Open::borrow((*file).private_data) })
    }

    /// # Safety
    ///
    /// - `inode` must be valid, and its `i_private` must point at a `T` that outlives it.
    /// - `file` must be a file that is being opened for `inode`, and that no other task uses yet.
    unsafe extern "C" fn open(inode: *mut ffi::inode, file: *mut ffi::file) -> c_int {
        // SAFETY: The caller guarantees that `i_private` points at a live `T`, and that no other
        // task can change the file's flags.
        let (node, flags) = unsafe { (&*(*inode).i_private.cast(), (*file).f_flags) };
        from_result(|| {
            let open = T::open(node, flags & ffi::O_ACCMODE != ffi::O_RDONLY)?.into_foreign();
            // SAFETY: No other task uses the file yet, and `private_data` belongs to its driver.
            unsafe { (*file).private_data = open };
            if T::STREAM {
                // SAFETY: No other task uses the file yet, so its mode may be changed. The function
                // cannot fail, so `release` will be called to free `open`.
                unsafe { ffi::stream_open(inode, file) };
            }
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// [`Self::open`] must have succeeded for `file`, and this must be the last operation on the
    /// file: no other may be running or follow.
    unsafe extern "C" fn release(_: *mut ffi::inode, file: *mut ffi::file) -> c_int {
        // SAFETY: `open` set `private_data` to the result of `into_foreign`. This is the last
        // operation, so no borrow of the value is left and it is taken back only once.
        drop(unsafe { T::Open::from_foreign((*file).private_data) });
        0
    }

    /// # Safety
    ///
    /// - [`Self::open`] must have succeeded for `file`, and the file must stay open during the
    ///   call.
    /// - No other thread may be using the file's position without holding `f_pos_lock`.
    /// - `offset` must be null, as it is for a stream, or point at an offset that nothing else
    ///   accesses during the call.
    unsafe extern "C" fn read(
        file: *mut ffi::file,
        to: *mut c_char,
        len: usize,
        offset: *mut Offset,
    ) -> isize {
        // SAFETY: `open` succeeded for the file, and the caller keeps it open, and so referenced,
        // during this call. The caller also rules out an unlocked use of the position by another
        // thread, which is what a `LocalFile` must not race with.
        let ((node, open), file) = unsafe { (Self::parts(file), LocalFile::from_raw_file(file)) };
        let mut none = 0;
        // SAFETY: The caller passes null, or an offset that is ours alone during this call.
        let offset = unsafe { offset.as_mut() }.unwrap_or(&mut none);
        let mut to = UserSlice::new(UserPtr::from_ptr(to.cast()), len).writer();
        from_result(|| Ok(node.read(open, file, &mut to, offset)? as isize))
    }

    /// # Safety
    ///
    /// - [`Self::open`] must have succeeded for `file`, and the file must stay open during the
    ///   call.
    /// - `offset` must be null, as it is for a stream, or point at an offset that nothing else
    ///   changes during the call.
    unsafe extern "C" fn write(
        file: *mut ffi::file,
        from: *const c_char,
        len: usize,
        offset: *mut Offset,
    ) -> isize {
        // SAFETY: `open` succeeded for the file, and the caller keeps it open during this call.
        let (node, _) = unsafe { Self::parts(file) };
        // SAFETY: The caller passes null, or an offset that does not change during this call.
        let offset = unsafe { offset.as_ref() }.map_or(0, |at| *at);
        let mut from = UserSlice::new(UserPtr::from_ptr(from.cast_mut().cast()), len).reader();
        from_result(|| node.write(&mut from, offset).map(|()| len as isize))
    }

    /// # Safety
    ///
    /// - [`Self::open`] must have succeeded for `file`, and the file must stay open during the
    ///   call.
    /// - No thread may be using the file's position without holding `f_pos_lock`.
    /// - `table` must be null, or point at a poll table that is valid during the call.
    unsafe extern "C" fn poll(file: *mut ffi::file, table: *mut ffi::poll_table) -> ffi::__poll_t {
        // SAFETY: `open` succeeded for the file, and the caller keeps it open, and so referenced,
        // during this call. The caller also rules out any unlocked use of the position, as `File`
        // requires: polling does not use `fdget_pos()`, and a stream has no position.
        let ((node, open), file) = unsafe { (Self::parts(file), File::from_raw_file(file)) };
        // SAFETY: The caller passes null, or a table that stays valid until this call returns.
        node.poll(open, file, &unsafe { PollTable::from_raw(table) })
    }

    /// # Safety
    ///
    /// [`Self::open`] must have succeeded for `file`, and the file must stay open during the call.
    unsafe extern "C" fn ioctl(file: *mut ffi::file, request: c_uint, argument: c_ulong) -> c_long {
        // SAFETY: `open` succeeded for the file, and the caller keeps it open during this call.
        let (node, open) = unsafe { Self::parts(file) };
        from_result(|| node.ioctl(open, request, argument))
    }
}
