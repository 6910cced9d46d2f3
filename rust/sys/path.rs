// SPDX-License-Identifier: GPL-2.0

//! The name and the users of a sampled file, and a reference that keeps the file reachable.

use super::file::{own_file, Version};
use crate::abi::User;
use crate::ffi;
use kernel::error::{from_err_ptr, to_result};
use kernel::fs::file::{File, FileDescriptorReservation};
use kernel::prelude::*;

/// What user space needs to know in order to read a file with the least privilege.
#[derive(Clone, Copy)]
pub(crate) struct Access {
    /// Whose credentials the file was opened with.
    pub(crate) opener: User,
    pub(crate) owner: User,
    pub(crate) is_fuse: bool,
}

impl Access {
    pub(crate) fn of(file: &File) -> Self {
        // SAFETY: An open file holds references to its credentials, which never change, and to its
        // inode, which keeps its superblock. A racing `chown` gives either owner.
        unsafe {
            let (cred, inode) = ((*file.as_ptr()).f_cred, (*file.as_ptr()).f_inode);
            Self {
                opener: User {
                    uid: (*cred).fsuid.val,
                    gid: (*cred).fsgid.val,
                },
                owner: User {
                    uid: super::read_once!((*inode).i_uid.val),
                    gid: super::read_once!((*inode).i_gid.val),
                },
                is_fuse: (*(*inode).i_sb).s_magic == ffi::OPROFILE_FUSE_MAGIC as usize,
            }
        }
    }
}

/// Tells apart the file systems that are mounted at one time. It is the address of a superblock, and
/// is only compared.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct FileSystemId(usize);

/// The size of the buffer that [`name`] needs, in bytes.
pub(crate) const MAX_PATH: usize = ffi::PATH_MAX as usize;

/// Returns the path under which the user opened `file`, and whether the file has been deleted.
///
/// The path is relative to the root directory of the calling task. It is empty if it does not fit
/// into `buffer`, or if the calling task is exiting and has no root directory any more. Must be
/// called in process context.
pub(crate) fn name<'a>(file: &File, buffer: &'a mut [u8; MAX_PATH]) -> (&'a [u8], bool) {
    // SAFETY: `file` is an open file, which holds references to its inode and to the path that the
    // user opened. They stay valid for as long as `file` is borrowed.
    let (path, deleted) = unsafe {
        let path = ffi::oprofile_file_user_path(file.as_ptr());
        let links = ffi::oprofile_inode_nlink((*file.as_ptr()).f_inode);
        (path, ffi::oprofile_d_unlinked((*path).dentry) || links == 0)
    };
    // An exiting task closes its files after `exit_fs()`, and a last close drains the rings.
    // SAFETY: The current task is alive, and no other task changes its `fs` pointer.
    if unsafe { (*current!().as_ptr()).fs }.is_null() {
        return (&[], deleted);
    }
    // SAFETY: `file` keeps `path` valid, `buffer` is writable for `MAX_PATH` bytes, and
    // `current->fs`, from which `d_path()` takes the root directory, is not null.
    let text = from_err_ptr(unsafe { ffi::d_path(path, buffer.as_mut_ptr(), MAX_PATH as c_int) });
    // SAFETY: On success `d_path()` returns a NUL-terminated string inside `buffer`, which stays
    // borrowed for `'a`.
    let text = text.map_or(c"", |text| unsafe { CStr::from_char_ptr(text) });
    // `d_path()` adds this suffix to a deleted file, but a file that exists may really be so named.
    match text.to_bytes().strip_suffix(b" (deleted)") {
        Some(text) if deleted => (text, true),
        _ => (text.to_bytes(), deleted),
    }
}

/// A reference to a `struct path`, which keeps a file reachable without keeping it open.
///
/// Holding on to a program's own `struct file` would keep its `flock` locks held, and could make an
/// exec of the file fail with `ETXTBSY`. A path has neither effect, and can still be
/// [opened](Self::open) after the file has been deleted, or from another mount namespace.
///
/// Holding on to the program's mount would make `umount` fail with `EBUSY`. So each path has a
/// read-only mount of its own, which is in no namespace. That does keep the file system active
/// after its last `umount`. Dropping a `Path` may sleep.
///
/// # Invariants
///
/// The value owns a reference to the mount and to the dentry of the path. The dentry has an inode.
pub(crate) struct Path(ffi::path);

// SAFETY: The reference counts of mounts and dentries are not tied to a thread, so any thread may
// use the path and drop its references.
unsafe impl Send for Path {}

impl Path {
    /// Returns the path of the file that holds the contents of `file`.
    ///
    /// For a mapping on overlayfs this is the file in the underlying layer, which keeps the mapped
    /// contents even after a copy-up.
    pub(crate) fn of(file: &File) -> Result<Self> {
        const FLAGS: ffi::mount_flags = ffi::mount_flags_MNT_READONLY
            | ffi::mount_flags_MNT_NOATIME
            | ffi::mount_flags_MNT_NOEXEC
            | ffi::mount_flags_MNT_NOSUID;
        // SAFETY: An open file holds a reference to its `f_path`, which does not change.
        let dentry = unsafe { (*ffi::oprofile_file_path(file.as_ptr())).dentry };
        // SAFETY: The borrowed file keeps the dentry referenced, and its mount keeps the dentry's
        // superblock active, which is all that `vfs_create_mount()` needs of a root.
        let mnt = from_err_ptr(unsafe { ffi::oprofile_internal_mount(dentry) })?;
        // SAFETY: The mount is new and in no namespace, so nothing else uses its flags.
        unsafe { (*mnt).mnt_flags |= FLAGS as c_int };
        // SAFETY: The mount and the dentry are referenced, and the dentry of a file has an inode.
        let this = unsafe { Self::get(ffi::path { mnt, dentry }) };
        // SAFETY: This drops the reference that the new mount came with. `this` has its own.
        unsafe { ffi::mntput(mnt) };
        Ok(this)
    }

    pub(crate) fn file_system(&self) -> FileSystemId {
        // SAFETY: By the type invariant we hold a reference to the mount.
        FileSystemId(unsafe { (*self.0.mnt).mnt_sb } as usize)
    }

    /// Whether the file system is on a device.
    pub(crate) fn needs_device(&self) -> bool {
        // SAFETY: By the type invariant our mount keeps its superblock, and that keeps its type.
        unsafe { (*(*(*self.0.mnt).mnt_sb).s_type).fs_flags as u32 & ffi::FS_REQUIRES_DEV != 0 }
    }

    /// Writes the file system's dirty data to its device, and waits for that.
    pub(crate) fn sync_file_system(&self) {
        // SAFETY: By the type invariant our mount keeps the superblock active. `sync_filesystem()`
        // needs `s_umount`, which is held around it.
        unsafe {
            let sb = (*self.0.mnt).mnt_sb;
            ffi::down_read(&raw mut (*sb).s_umount);
            ffi::sync_filesystem(sb);
            ffi::up_read(&raw mut (*sb).s_umount);
        }
    }

    /// Counts the mounts of the file system, those of paths included. The count can be too high,
    /// because a few operations keep a file system active as a mount does.
    pub(crate) fn mounts(&self) -> usize {
        // SAFETY: By the type invariant our mount keeps its superblock allocated, and the counter
        // is read with a single load.
        unsafe { super::read_once!((*(*self.0.mnt).mnt_sb).s_active.counter) as usize }
    }

    /// Takes a new reference to `path`.
    ///
    /// # Safety
    ///
    /// The mount and the dentry of `path` must stay referenced during the call, and the dentry must
    /// have an inode.
    unsafe fn get(path: ffi::path) -> Self {
        // SAFETY: `path_get()` needs both reference counts to be nonzero, which the caller ensures.
        unsafe { ffi::path_get(&path) };
        // INVARIANT: `path_get()` took our references, and the caller promises the inode.
        Self(path)
    }

    /// Returns the file's inode, which stays valid for as long as `self` lives.
    fn inode(&self) -> *mut ffi::inode {
        // SAFETY: By the type invariant we hold a reference to the dentry. The VFS does not take
        // the inode from a dentry that others refer to, even if the file is deleted.
        unsafe { (*self.0.dentry).d_inode }
    }

    /// Reads the file's current version.
    pub(crate) fn version(&self) -> Version {
        // SAFETY: By the type invariant, our dentry keeps the inode allocated, and our mount keeps
        // the superblock allocated.
        unsafe { Version::of(self.inode()) }
    }

    /// Opens the file for reading with the credentials of the calling task, and returns the new
    /// file descriptor.
    ///
    /// This can block for a long time on a remote file system, so the caller should hold no lock.
    pub(crate) fn open(&self) -> Result<u32> {
        // SAFETY: By the type invariant, we hold a reference to the mount.
        let map = unsafe { ffi::oprofile_mnt_idmap(self.0.mnt) };
        // `dentry_open()` does not check the file's permissions itself.
        // SAFETY: Our mount keeps its ID map valid, and our dentry keeps the inode valid.
        to_result(unsafe { ffi::inode_permission(map, self.inode(), ffi::MAY_READ as c_int) })?;
        self.install(ffi::O_RDONLY | ffi::O_LARGEFILE | ffi::O_NOATIME | ffi::O_NONBLOCK)
    }

    /// Returns a new `O_PATH` descriptor of the file. The file system takes no part in making or
    /// closing such a descriptor, so neither can block.
    pub(crate) fn locate(&self) -> Result<u32> {
        self.install(ffi::O_PATH)
    }

    fn install(&self, flags: u32) -> Result<u32> {
        let descriptor = FileDescriptorReservation::get_unused_fd_flags(ffi::O_CLOEXEC)?;
        let flags = flags as c_int;
        // SAFETY: By the type invariant the path is referenced and has an inode. The credentials
        // stay valid during the call, because only the current task can replace them.
        let file = unsafe { ffi::dentry_open(&self.0, flags, ffi::oprofile_current_cred()) };
        let (file, number) = (from_err_ptr(file)?, descriptor.reserved_fd());
        // SAFETY: On success `dentry_open()` returns a new file, whose only reference is ours.
        descriptor.fd_install(unsafe { own_file(file) });
        Ok(number)
    }
}

impl Clone for Path {
    fn clone(&self) -> Self {
        // SAFETY: By the type invariant, `self` keeps the path referenced and its dentry has an
        // inode.
        unsafe { Self::get(self.0) }
    }
}

impl Drop for Path {
    fn drop(&mut self) {
        // SAFETY: By the type invariant we own the two references, and the path is not used again.
        unsafe { ffi::path_put(&self.0) };
    }
}

#[kernel::macros::kunit_tests(oprofile_path)]
mod tests {
    use super::*;
    use crate::sys::file::scratch_file;

    #[test]
    fn a_task_without_a_root_directory_gets_an_empty_name() -> Result {
        let (file, _) = scratch_file(c"a")?;
        let mut buffer: KBox<[u8; MAX_PATH]> = KBox::zeroed(GFP_KERNEL)?;
        assert_eq!(name(&file, &mut buffer).0, b"/a");
        let task = current!().as_ptr();
        // SAFETY: The task is current, so it is alive, and only it changes its `fs`. Readers in
        // other tasks allow for null, which is what `exit_fs()` leaves.
        let fs = unsafe { (&raw mut (*task).fs).replace(core::ptr::null_mut()) };
        let length = name(&file, &mut buffer).0.len();
        // SAFETY: The task is still current, and gets back the pointer whose reference it owns.
        unsafe { (*task).fs = fs };
        assert_eq!(length, 0);
        Ok(())
    }
}
