// SPDX-License-Identifier: GPL-2.0

//! The file operations of a control file.

use crate::ffi;
use core::marker::PhantomData;
use kernel::error::{from_result, VTABLE_DEFAULT_ERROR};
use kernel::fs::file::{File, LocalFile, Offset};
use kernel::prelude::*;
use kernel::sync::poll::PollTable;
use kernel::types::ForeignOwnable;
use kernel::uaccess::{UserSlice, UserSliceReader, UserSliceWriter};

/// A regular file. An operation that it leaves out fails as the VFS sees fit.
#[vtable]
pub(crate) trait Node: Send + Sync + Sized + 'static {
    /// What an open file keeps. It is dropped at the last close.
    type Open: ForeignOwnable + Send + Sync;

    /// Whether the file has no position.
    const STREAM: bool = false;

    /// The file system has got a new superblock.
    fn mounted(&self) {}

    fn open(&self, writing: bool) -> Result<Self::Open>;

    fn read(
        &self,
        _: Opened<'_, Self>,
        _: &LocalFile,
        _: &mut UserSliceWriter,
        _: &mut Offset,
    ) -> Result<usize> {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    fn write(&self, _: &mut UserSliceReader, _: Offset) -> Result {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Returns the `POLL` bits that hold.
    fn poll(&self, _: Opened<'_, Self>, _: &File, _: &PollTable<'_>) -> u32 {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    fn ioctl(&self, _: Opened<'_, Self>, _request: u32, _argument: usize) -> Result<isize> {
        build_error!(VTABLE_DEFAULT_ERROR)
    }
}

/// What an open `T` keeps, on loan.
pub(crate) type Opened<'a, T> = <<T as Node>::Open as ForeignOwnable>::Borrowed<'a>;

/// The C side of a `T`. Its functions are for the VFS alone, and for inodes whose private data is
/// a `T` that outlives them.
pub(super) struct Operations<T>(PhantomData<T>);

impl<T: Node> Operations<T> {
    pub(super) const TABLE: &'static ffi::file_operations = &ffi::file_operations {
        owner: kernel::module::this_module::<crate::LocalModule>().as_ptr(),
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

    /// # Safety
    ///
    /// `file` must have been opened by [`Self::open`], and stay open for `'a`.
    unsafe fn parts<'a>(file: *mut ffi::file) -> (&'a T, Opened<'a, T>) {
        // SAFETY: The inode's data is a `T`, and `open` put a `T::Open` into the file.
        unsafe {
            (
                &*(*(*file).f_inode).i_private.cast(),
                T::Open::borrow((*file).private_data),
            )
        }
    }

    /// # Safety
    ///
    /// See [`Operations`].
    unsafe extern "C" fn open(inode: *mut ffi::inode, file: *mut ffi::file) -> c_int {
        // SAFETY: The inode's data is a `T`, and no one else has the file yet.
        from_result(|| unsafe {
            let writing = (*file).f_flags & ffi::O_ACCMODE != ffi::O_RDONLY;
            (*file).private_data = T::open(&*(*inode).i_private.cast(), writing)?.into_foreign();
            Ok(if T::STREAM {
                ffi::stream_open(inode, file)
            } else {
                0
            })
        })
    }

    /// # Safety
    ///
    /// See [`Operations`].
    unsafe extern "C" fn release(_: *mut ffi::inode, file: *mut ffi::file) -> c_int {
        // SAFETY: `open` put it there, and this is the file's last operation.
        drop(unsafe { T::Open::from_foreign((*file).private_data) });
        0
    }

    /// # Safety
    ///
    /// See [`Operations`].
    unsafe extern "C" fn read(
        file: *mut ffi::file,
        to: *mut c_char,
        len: usize,
        offset: *mut Offset,
    ) -> isize {
        let mut none = 0;
        // SAFETY: The file is open during the call, and the offset is ours. A stream has none.
        let ((node, open), file, offset) = unsafe {
            (
                Self::parts(file),
                LocalFile::from_raw_file(file),
                offset.as_mut().unwrap_or(&mut none),
            )
        };
        let mut to = UserSlice::new(UserPtr::from_ptr(to.cast()), len).writer();
        from_result(|| Ok(node.read(open, file, &mut to, offset)? as isize))
    }

    /// # Safety
    ///
    /// See [`Operations`].
    unsafe extern "C" fn write(
        file: *mut ffi::file,
        from: *const c_char,
        len: usize,
        offset: *mut Offset,
    ) -> isize {
        // SAFETY: As in `read`.
        let ((node, _), offset) =
            unsafe { (Self::parts(file), offset.as_ref().map_or(0, |at| *at)) };
        let mut from = UserSlice::new(UserPtr::from_ptr(from.cast_mut().cast()), len).reader();
        from_result(|| node.write(&mut from, offset).map(|()| len as isize))
    }

    /// # Safety
    ///
    /// See [`Operations`].
    unsafe extern "C" fn poll(file: *mut ffi::file, table: *mut ffi::poll_table) -> ffi::__poll_t {
        // SAFETY: The file is open and the table valid during the call, and polling does not use
        // `fdget_pos`.
        let ((node, open), file, table) = unsafe {
            (
                Self::parts(file),
                File::from_raw_file(file),
                PollTable::from_raw(table),
            )
        };
        node.poll(open, file, &table)
    }

    /// # Safety
    ///
    /// See [`Operations`].
    unsafe extern "C" fn ioctl(file: *mut ffi::file, request: c_uint, argument: c_ulong) -> c_long {
        // SAFETY: The file is open during the call.
        let (node, open) = unsafe { Self::parts(file) };
        from_result(|| node.ioctl(open, request, argument))
    }
}
