// SPDX-License-Identifier: GPL-2.0

//! The identity of a mapped file, and references that keep the file reachable.
//!
//! A sample names code by a file and an offset, and the file may be rewritten, renamed or deleted
//! before user space reads its symbols. The types here follow a file along that way:
//!
//! - [`FileId`] says which file was mapped, and its [`Version`] says which contents the file had.
//!   An interrupt reads both without a lock or a reference.
//! - [`Reference`] carries a reference from the interrupt that took it to process context, where it
//!   can be used and dropped.
//! - A [`Path`](super::path::Path) keeps the file reachable for longer, so that user space can open
//!   it.

use super::{machine, read_once};
use crate::ffi;
use core::mem::ManuallyDrop;
use core::ptr::NonNull;
use kernel::fs::file::File;
use kernel::prelude::*;
use kernel::sync::aref::ARef;
use zerocopy_derive::Immutable;

const NANOSECONDS: i64 = 1_000_000_000;

/// The fields of an inode that change when the file is written, as they were at one moment.
///
/// No single field is enough. File times advance only with the scheduler tick, so two quick writes
/// can share a time, and user space can set the modification time back. The change counter misses
/// no write, but not every file system has one, and it also advances when the file is deleted.
/// [`Version::same_contents`] weighs the fields against each other.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Version {
    /// The size in bytes.
    pub(crate) size: u64,
    /// The seconds of the modification time (`mtime`).
    pub(crate) modified_seconds: i64,
    /// The change time (`ctime`) in nanoseconds. It may wrap, and is only compared for equality.
    pub(crate) changed: i64,
    /// The change counter: the raw `i_version`, with its "queried" bit set. It is 0 if the file
    /// system keeps no counter.
    pub(crate) counter: u64,
    /// The nanoseconds of the modification time.
    pub(crate) modified_nanoseconds: u32,
    /// The low 16 bits of the number of hard links.
    pub(crate) links: u16,
    /// Nonzero if the file was modified so recently that another write could get the same
    /// modification time.
    pub(crate) fresh: u8,
    /// Nonzero if a shared mapping could write the file. Such a write need change no other field.
    pub(crate) writable: u8,
}

impl Version {
    /// Reads the current version of `inode`. May be called in any context, including NMIs.
    ///
    /// # Safety
    ///
    /// `inode` must point at an initialised inode, and neither the inode nor its superblock may be
    /// freed during the call.
    pub(super) unsafe fn of(inode: *mut ffi::inode) -> Self {
        // SAFETY: The caller keeps the inode and its superblock allocated. These are loads of
        // integers, for which a racing write can only make the version differ from later ones.
        let (counted, granularity) = unsafe {
            let granularity = (*(*inode).i_sb).s_time_gran;
            (ffi::oprofile_inode_has_version(inode), granularity)
        };
        // The query sets the "queried" bit, which makes the next write advance the counter.
        // SAFETY: The caller keeps the inode allocated. The query is an atomic update of
        // `i_version` and needs no lock.
        let counter = counted.then(|| unsafe { ffi::inode_query_iversion(inode) });
        // SAFETY: The caller keeps the inode allocated, and each field is an integer that is read
        // with a single load, so a racing write cannot produce an invalid value.
        let (size, modified_seconds, modified_nanoseconds, ctime, ctime_nsec, links) = unsafe {
            (
                read_once!((*inode).i_size),
                read_once!((*inode).i_mtime_sec),
                read_once!((*inode).i_mtime_nsec),
                read_once!((*inode).i_ctime_sec),
                ffi::oprofile_inode_ctime_nsec(inode),
                ffi::oprofile_inode_nlink(inode),
            )
        };
        let modified = nanoseconds(modified_seconds, modified_nanoseconds);
        let age = modified.abs_diff(machine::wall_time() as i64);
        Self {
            size: size as u64,
            modified_seconds,
            changed: nanoseconds(ctime, ctime_nsec),
            counter: counter.map_or(0, |counter| (counter << 1) | 1),
            modified_nanoseconds,
            links: links as u16,
            // File times advance with the tick, and the file system may round them further.
            fresh: u8::from(age < 2 * machine::TICK + u64::from(granularity)),
            // SAFETY: The caller keeps the inode allocated, and the helper loads a counter in it.
            writable: unsafe { ffi::oprofile_inode_writably_mapped(inode) }.into(),
        }
    }

    /// Returns whether a file that was at this version has the same contents at version `now`.
    ///
    /// The answer is false whenever the fields cannot rule out a write.
    pub(crate) fn same_contents(&self, now: &Self) -> bool {
        let written = |v: &Self| (v.size, v.modified_seconds, v.modified_nanoseconds);
        let times_tell = self.fresh == 0;
        let no_hidden_write = if (self.counter, self.changed) == (now.counter, now.changed) {
            // A write within the same tick changes no time, so only a counter can exclude it.
            times_tell || self.counter != 0
        } else {
            // Deleting or linking a file advances its counter and change time just as writing
            // does. Any other change may be a write whose modification time was set back.
            times_tell && self.links != now.links
        };
        written(self) == written(now) && no_hidden_write && (self.writable | now.writable) == 0
    }
}

/// Combines the two parts of a file time into nanoseconds, wrapping on overflow.
fn nanoseconds(seconds: i64, nanoseconds: u32) -> i64 {
    seconds
        .wrapping_mul(NANOSECONDS)
        .wrapping_add(nanoseconds.into())
}

/// Identifies one version of one file, opened under one name.
///
/// The ID is plain data and holds no reference, so an interrupt can make one, use it as the key of
/// a lockless cache, or copy it into a ring as [words](Self::words).
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct FileId {
    /// The address of the dentry, which tells hard links apart. The address is only compared: it is
    /// never dereferenced or shown to user space.
    name: u64,
    /// The inode number.
    pub(crate) inode: u64,
    /// The device of the file system, encoded by `new_encode_dev()`.
    pub(crate) device: u32,
    /// Tells apart files that have had the same inode number.
    generation: u32,
    /// Tells apart file systems that have had the same device number; see [`medium`].
    medium: u64,
    pub(crate) version: Version,
}

/// Returns a number for the medium that holds `inode`, which is never reused until a reboot.
///
/// Device numbers are reused, and two reproducible images can agree in everything else that an
/// inode shows. A block device has a sequence number that changes with its medium, as when a loop
/// device is attached to another image. FUSE and network file systems have a `backing_dev_info` of
/// their own, with a unique ID. The remaining file systems, such as tmpfs, get 0: they do not
/// repeat an inode's number and generation. A FUSE submount, as in virtiofs, borrows its parent's
/// `backing_dev_info`, which RCU does not protect for it, so it gets 0 too.
///
/// # Safety
///
/// `inode` must have been in use during the caller's RCU read-side section, or be referenced.
unsafe fn medium(inode: *mut ffi::inode) -> u64 {
    // SAFETY: The superblock was active while the inode was in use, and then held its block device
    // and its `backing_dev_info`. The superblock, a block device and its disk are freed a grace
    // period later, and a superblock waits for a grace period in `bdi_unregister()` before it drops
    // a `backing_dev_info` that it owns.
    unsafe {
        let sb = (*inode).i_sb;
        if !(*sb).s_bdev.is_null() {
            ffi::oprofile_sb_diskseq(sb)
        } else if ffi::oprofile_sb_owns_bdi(sb) {
            ffi::oprofile_sb_bdi_id(sb)
        } else {
            0
        }
    }
}

impl FileId {
    /// The size of an ID in 64-bit words.
    pub(crate) const WORDS: usize = size_of::<Self>() / size_of::<u64>();

    /// Identifies `file`, whose inode is `inode`. Returns `None` unless the inode is that of a
    /// regular file. May be called in any context, including NMIs.
    ///
    /// # Safety
    ///
    /// - `file` must point at the memory of a `struct file` during the call. The file may have been
    ///   closed or reused.
    /// - `inode` must point at an initialised inode, and neither the inode nor its superblock may
    ///   be freed during the call. A reference ensures that. So does an RCU read-side section
    ///   during which the inode was in use, because both objects are freed only after a grace
    ///   period.
    pub(super) unsafe fn of(file: *mut ffi::file, inode: *mut ffi::inode) -> Option<Self> {
        // SAFETY: The caller keeps the inode allocated, and the mode is an integer.
        let mode = unsafe { read_once!((*inode).i_mode) };
        // SAFETY: The caller keeps the file's memory, the inode and its superblock allocated, as
        // these loads, `medium` and `Version::of` require. The dentry may be stale, but is not
        // dereferenced.
        (u32::from(mode) & ffi::S_IFMT == ffi::S_IFREG).then(|| unsafe {
            Self {
                name: read_once!((*ffi::oprofile_file_path(file)).dentry) as u64,
                inode: read_once!((*inode).i_ino),
                device: ffi::oprofile_inode_dev(inode),
                generation: read_once!((*inode).i_generation),
                medium: medium(inode),
                version: Version::of(inode),
            }
        })
    }

    /// Returns the ID as words, which are equal exactly if the IDs are.
    #[inline]
    pub(crate) fn words(self) -> [u64; Self::WORDS] {
        zerocopy::transmute!(self)
    }

    /// Rebuilds an ID from the result of [`Self::words`].
    pub(crate) fn from_words(words: [u64; Self::WORDS]) -> Self {
        zerocopy::transmute!(words)
    }
}

/// A counted reference that an interrupt took, and that must not be dropped in an NMI.
///
/// Dropping the last reference to a file or a folio takes locks or queues work, which an NMI may
/// not do. The interrupt therefore turns the reference [into a word](Self::into_word) and passes it
/// to process context, even if the reference is unwanted and is only to be dropped there.
pub(crate) enum Reference {
    /// An open file that was mapped.
    File(ARef<File>),
    /// Another file, which had taken over the memory of the mapped one.
    WrongFile(WrongFile),
    /// A folio whose last reference the interrupt was left holding.
    Folio(Folio),
}

/// A reference to a file that can only be dropped.
///
/// The file may still be in the middle of being opened, without a path or an inode, so code outside
/// `sys` must not get a [`File`] for it.
pub(crate) struct WrongFile(pub(super) ARef<File>);

/// A reference to a folio, which can only be dropped.
///
/// # Invariants
///
/// The pointer refers to a folio, and this value owns one of the folio's references.
pub(crate) struct Folio(NonNull<ffi::folio>);

impl Drop for Folio {
    fn drop(&mut self) {
        // SAFETY: By the type invariant we own a reference, and the pointer is not used again.
        unsafe { ffi::oprofile_folio_put(self.0.as_ptr()) };
    }
}

impl Reference {
    // Files and folios are aligned to words, so the low bits of a pointer can hold the variant.
    const FOLIO: u64 = 1;
    const WRONG_FILE: u64 = 2;

    /// Takes over a reference to `folio`.
    ///
    /// # Safety
    ///
    /// `folio` must point at a folio, and the caller must own a reference to it and give that up.
    pub(super) unsafe fn from_folio(folio: *mut ffi::folio) -> Self {
        // SAFETY: A pointer to a folio is not null.
        // INVARIANT: The caller passes its reference to the new value.
        Self::Folio(Folio(unsafe { NonNull::new_unchecked(folio) }))
    }

    /// Turns the reference into a word, which leaks it unless [`Self::from_word`] gets the word.
    pub(crate) fn into_word(self) -> u64 {
        match self {
            Self::File(file) => ARef::into_raw(file).as_ptr() as u64,
            Self::WrongFile(file) => ARef::into_raw(file.0).as_ptr() as u64 | Self::WRONG_FILE,
            Self::Folio(folio) => ManuallyDrop::new(folio).0.as_ptr() as u64 | Self::FOLIO,
        }
    }

    /// Takes back the reference that `word` owns.
    ///
    /// # Safety
    ///
    /// `word` must be the result of a call of [`Self::into_word`], and each such result may be
    /// passed to this function only once.
    pub(crate) unsafe fn from_word(word: u64) -> Self {
        let tag = word & (Self::FOLIO | Self::WRONG_FILE);
        let object = (word - tag) as *mut c_void;
        match tag {
            // SAFETY: `into_word` gives this tag to a folio and leaves its reference in the word,
            // and the caller takes that reference back only once.
            Self::FOLIO => unsafe { Self::from_folio(object.cast()) },
            // SAFETY: `into_word` gives this tag to a file and leaves its reference in the word,
            // and the caller takes that reference back only once.
            Self::WRONG_FILE => Self::WrongFile(WrongFile(unsafe { own_file(object.cast()) })),
            // SAFETY: A word without a tag is the pointer of an `ARef<File>` that `into_word`
            // consumed, and the caller takes that reference back only once.
            _ => Self::File(unsafe { own_file(object.cast()) }),
        }
    }
}

/// Takes over a reference to `file`.
///
/// A task that believes itself the only user of a mapped file may be using the file position
/// without `f_pos_lock`. That does not race with the result, because this driver never uses the
/// position of such a file.
///
/// # Safety
///
/// `file` must point at a `struct file`, and the caller must own a reference to it and give that
/// up.
pub(super) unsafe fn own_file(file: *mut ffi::file) -> ARef<File> {
    // SAFETY: A pointer to a file is not null, `File` is a transparent wrapper of `struct file`,
    // and the caller passes its reference to the `ARef`.
    unsafe { ARef::from_raw(NonNull::new_unchecked(file.cast())) }
}

/// Creates a shmem file of 4,096 bytes for a test, and returns it with its ID.
#[cfg(CONFIG_KUNIT = "y")]
pub(crate) fn scratch_file(name: &CStr) -> Result<(ARef<File>, FileId)> {
    // SAFETY: `name` is NUL-terminated and valid during the call, and the kernel copies it.
    let file = unsafe { ffi::oprofile_shmem_file(name.as_char_ptr(), 4096) };
    let file = kernel::error::from_err_ptr(file)?;
    // SAFETY: We own the only reference to the new file, which keeps its inode and superblock
    // allocated for `FileId::of`. `own_file` then takes that reference over.
    let (id, file) = unsafe { (FileId::of(file, (*file).f_inode), own_file(file)) };
    Ok((file, id.ok_or(EINVAL)?))
}
