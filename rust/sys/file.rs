// SPDX-License-Identifier: GPL-2.0

//! Mapped files: which version of which file it is, and references that keep it within reach.

use super::{machine, read_once};
use crate::ffi;
use core::ptr::NonNull;
use kernel::error::{from_err_ptr, to_result};
use kernel::fs::file::{File, FileDescriptorReservation};
use kernel::prelude::*;
use kernel::sync::aref::ARef;
use zerocopy_derive::Immutable;

const NANOSECONDS: i64 = 1_000_000_000;

/// What an inode says about its contents at one moment.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Version {
    pub(crate) size: u64,
    pub(crate) modified_seconds: i64,
    /// The change time, in nanoseconds that wrap.
    pub(crate) changed: i64,
    /// `i_version` with its "queried" bit, or 0 if the file system keeps none.
    pub(crate) counter: u64,
    pub(crate) modified_nanoseconds: u32,
    pub(crate) links: u16,
    /// Not 0 if another write could still leave the modification time as it is.
    pub(crate) fresh: u16,
}

impl Version {
    /// # Safety
    ///
    /// `inode` and its superblock must be readable during the call, and the inode writable.
    unsafe fn of(inode: *mut ffi::inode) -> Self {
        // SAFETY: As the caller says. None of the functions takes a lock.
        let (mut this, granularity) = unsafe {
            let counted = ffi::oprofile_inode_has_version(inode);
            let this = Self {
                // Asking for the counter makes the next write advance it.
                counter: if counted {
                    (ffi::inode_query_iversion(inode) << 1) | 1
                } else {
                    0
                },
                size: read_once!((*inode).i_size) as u64,
                modified_seconds: read_once!((*inode).i_mtime_sec),
                modified_nanoseconds: read_once!((*inode).i_mtime_nsec),
                changed: nanoseconds(
                    read_once!((*inode).i_ctime_sec),
                    ffi::oprofile_inode_ctime_nsec(inode),
                ),
                links: ffi::oprofile_inode_nlink(inode) as u16,
                fresh: 0,
            };
            (this, (*(*inode).i_sb).s_time_gran)
        };
        // File times advance with the tick.
        let modified = nanoseconds(this.modified_seconds, this.modified_nanoseconds);
        let age = modified.abs_diff(machine::wall_time() as i64);
        this.fresh = u16::from(age < 2 * machine::TICK + u64::from(granularity));
        this
    }

    /// Whether a file that was at this version has the same contents at version `now`.
    pub(crate) fn still_holds(&self, now: &Self) -> bool {
        let written = |v: &Self| (v.size, v.modified_seconds, v.modified_nanoseconds);
        let untouched = (self.counter, self.changed) == (now.counter, now.changed);
        let times_tell = self.fresh == 0;
        // Deleting a file advances its counter just as writing does. Any other change with the
        // same modification time may be a write whose time was set back.
        written(self) == written(now)
            && match untouched {
                true => times_tell || self.counter != 0,
                false => times_tell && self.links != now.links,
            }
    }
}

fn nanoseconds(seconds: i64, nanoseconds: u32) -> i64 {
    seconds
        .wrapping_mul(NANOSECONDS)
        .wrapping_add(nanoseconds.into())
}

/// One version of one file under one name. It holds no reference.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct FileId {
    /// The address of the directory entry, which tells hard links apart. Never shown or followed.
    name: u64,
    pub(crate) inode: u64,
    pub(crate) device: u32,
    generation: u32,
    pub(crate) version: Version,
}

impl FileId {
    pub(crate) const WORDS: usize = size_of::<Self>() / size_of::<u64>();

    /// `None` unless it is a regular file.
    ///
    /// # Safety
    ///
    /// `file` must be readable. `inode` must have been in use during the caller's RCU read-side
    /// section, or be referenced.
    pub(super) unsafe fn of(file: *mut ffi::file, inode: *mut ffi::inode) -> Option<Self> {
        // SAFETY: Inodes and superblocks are freed a grace period after their last use.
        unsafe {
            (u32::from(read_once!((*inode).i_mode)) & ffi::S_IFMT == ffi::S_IFREG).then(|| Self {
                name: read_once!((*ffi::oprofile_file_path(file)).dentry) as u64,
                inode: read_once!((*inode).i_ino),
                device: ffi::oprofile_inode_dev(inode),
                generation: read_once!((*inode).i_generation),
                version: Version::of(inode),
            })
        }
    }

    #[inline]
    pub(crate) fn words(self) -> [u64; Self::WORDS] {
        zerocopy::transmute!(self)
    }

    pub(crate) fn from_words(words: [u64; Self::WORDS]) -> Self {
        zerocopy::transmute!(words)
    }
}

/// A reference that an interrupt took. An NMI must not drop it.
pub(crate) enum Reference {
    File(ARef<File>),
    Folio(Folio),
}

/// A reference to a folio.
///
/// # Invariants
///
/// It owns one count of the folio.
pub(crate) struct Folio(pub(super) NonNull<ffi::folio>);

impl Drop for Folio {
    fn drop(&mut self) {
        // SAFETY: By the invariant, the count is ours.
        unsafe { ffi::oprofile_folio_put(self.0.as_ptr()) };
    }
}

impl Reference {
    /// Both kinds of object are aligned, which leaves the low bit free.
    const FOLIO: u64 = 1;

    /// The reference as a word, which now owns it.
    pub(crate) fn into_word(self) -> u64 {
        match self {
            Self::File(file) => ARef::into_raw(file).as_ptr() as u64,
            Self::Folio(folio) => {
                core::mem::ManuallyDrop::new(folio).0.as_ptr() as u64 | Self::FOLIO
            }
        }
    }

    /// # Safety
    ///
    /// `word` must come from [`Self::into_word`], and be given to this function only once.
    pub(crate) unsafe fn from_word(word: u64) -> Self {
        let object = (word & !Self::FOLIO) as *mut c_void;
        // SAFETY: The word holds a pointer that is not null and owns a count.
        unsafe {
            match word & Self::FOLIO {
                0 => Self::File(ARef::from_raw(NonNull::new_unchecked(object.cast()))),
                _ => Self::Folio(Folio(NonNull::new_unchecked(object.cast()))),
            }
        }
    }
}

/// The longest path that [`name`] gives, in bytes.
pub(crate) const MAX_PATH: usize = ffi::PATH_MAX as usize;

/// The path under which the user opened `file`, and whether it has since been deleted.
///
/// A path that is too long for `buffer` is empty.
pub(crate) fn name<'a>(file: &File, buffer: &'a mut [u8; MAX_PATH]) -> (&'a [u8], bool) {
    // SAFETY: The file keeps its path and inode alive. `d_path` writes a string into the buffer.
    let (path, deleted) = unsafe {
        let path = ffi::oprofile_file_user_path(file.as_ptr());
        let text = from_err_ptr(ffi::d_path(path, buffer.as_mut_ptr(), MAX_PATH as c_int));
        let deleted = ffi::oprofile_d_unlinked((*path).dentry)
            || ffi::oprofile_inode_nlink((*file.as_ptr()).f_inode) == 0;
        (
            text.map_or(&[][..], |text| CStr::from_char_ptr(text).to_bytes()),
            deleted,
        )
    };
    // A file that is still there may really be called so.
    match path.strip_suffix(b" (deleted)") {
        Some(path) if deleted => (path, true),
        _ => (path, deleted),
    }
}

/// Keeps a file within reach without keeping it open, so its locks and writers are not affected.
///
/// # Invariants
///
/// It owns a reference to the path, which leads to an inode.
pub(crate) struct Path(ffi::path);

// SAFETY: A path's references may be used and dropped by any thread.
unsafe impl Send for Path {}

impl Path {
    /// The file that really holds the contents: on overlayfs, that of the layer.
    pub(crate) fn of(file: &File) -> Self {
        // SAFETY: An open file owns a reference to its path.
        unsafe { Self::get(*ffi::oprofile_file_path(file.as_ptr())) }
    }

    /// # Safety
    ///
    /// The caller must hold a reference to `path`.
    unsafe fn get(path: ffi::path) -> Self {
        // SAFETY: As the caller says.
        unsafe { ffi::path_get(&path) };
        // INVARIANT: That took our reference.
        Self(path)
    }

    fn inode(&self) -> *mut ffi::inode {
        // SAFETY: A referenced entry keeps its inode.
        unsafe { (*self.0.dentry).d_inode }
    }

    /// The file's version now.
    pub(crate) fn version(&self) -> Version {
        // SAFETY: The path keeps the inode and its superblock alive.
        unsafe { Version::of(self.inode()) }
    }

    /// Opens the file for the calling task to read. On a remote file system that can block.
    pub(crate) fn open(&self) -> Result<u32> {
        let flags = ffi::O_RDONLY | ffi::O_LARGEFILE | ffi::O_NOATIME | ffi::O_NONBLOCK;
        let descriptor = FileDescriptorReservation::get_unused_fd_flags(ffi::O_CLOEXEC)?;
        // SAFETY: The path and the caller's credentials are alive. `dentry_open` checks no
        // permission itself, and returns a new file with one reference.
        let file = unsafe {
            let map = ffi::oprofile_mnt_idmap(self.0.mnt);
            to_result(ffi::inode_permission(
                map,
                self.inode(),
                ffi::MAY_READ as c_int,
            ))?;
            let file = ffi::dentry_open(&self.0, flags as c_int, ffi::oprofile_current_cred());
            ARef::from_raw(NonNull::new_unchecked(from_err_ptr(file)?.cast::<File>()))
        };
        let number = descriptor.reserved_fd();
        descriptor.fd_install(file);
        Ok(number)
    }
}

impl Clone for Path {
    fn clone(&self) -> Self {
        // SAFETY: By the invariant, we hold a reference.
        unsafe { Self::get(self.0) }
    }
}

impl Drop for Path {
    fn drop(&mut self) {
        // SAFETY: By the invariant, the reference is ours.
        unsafe { ffi::path_put(&self.0) };
    }
}

/// A file in memory, for tests.
#[cfg(CONFIG_KUNIT = "y")]
pub(crate) fn scratch_file(name: &CStr) -> Result<(ARef<File>, FileId)> {
    // SAFETY: The name is a string. The result is a new file with one reference.
    unsafe {
        let file = from_err_ptr(ffi::oprofile_shmem_file(name.as_char_ptr(), 4096))?;
        let id = FileId::of(file, (*file).f_inode);
        let file = ARef::from_raw(NonNull::new_unchecked(file.cast::<File>()));
        Ok((file, id.ok_or(EINVAL)?))
    }
}
