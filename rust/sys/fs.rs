// SPDX-License-Identifier: GPL-2.0

//! A file system with one superblock and a fixed tree of control files.
//!
//! The module describes its tree once, as a [`Directory`] of [`Node`]s, and passes the description
//! to [`FileSystem::register`]. The first mount creates a superblock with an inode for each entry,
//! further mounts share that superblock, and the last unmount destroys it. The description outlives
//! every superblock, so inodes can point straight at their nodes. Users cannot add or remove files.
//!
//! Everything here runs in process context.

use super::node::{Node, Operations};
use crate::ffi;
use core::ptr::{null_mut, NonNull};
use kernel::error::{from_result, to_result};
use kernel::fmt::Arguments;
use kernel::prelude::*;
use kernel::str::CString;
use kernel::types::{Opaque, ScopeGuard};

/// A [`Node`] whose type has been erased, so that one directory can hold nodes of several types.
trait AnyNode: Send + Sync {
    /// Returns the static file operations for an inode whose `i_private` points at this node.
    fn operations(&self) -> *const ffi::file_operations;
    /// Calls [`Node::mounted`].
    fn mounted(&self);
}

impl<T: Node> AnyNode for T {
    fn operations(&self) -> *const ffi::file_operations {
        Operations::<T>::TABLE
    }

    fn mounted(&self) {
        Node::mounted(self);
    }
}

/// What a name in a [`Directory`] stands for.
enum Entry {
    /// A regular file: its `i_mode`, and the node that implements it.
    File(u16, KBox<dyn AnyNode>),
    Directory(Directory),
}

/// The description of a directory, from which each new superblock gets its dentries and inodes.
#[derive(Default)]
pub(crate) struct Directory(KVVec<(CString, Entry)>);

impl Directory {
    /// Adds a regular file that `node` implements, with the permission bits of `mode`.
    pub(crate) fn file(&mut self, name: Arguments<'_>, mode: u16, node: impl Node) -> Result {
        let mode = ffi::S_IFREG as u16 | (mode & 0o777);
        self.add(name, Entry::File(mode, KBox::new(node, GFP_KERNEL)?))
    }

    /// Adds a subdirectory, whose mode is 0755.
    pub(crate) fn directory(&mut self, name: Arguments<'_>, directory: Self) -> Result {
        self.add(name, Entry::Directory(directory))
    }

    fn add(&mut self, name: Arguments<'_>, entry: Entry) -> Result {
        let name = CString::try_from_fmt(name)?;
        Ok(self.0.push((name, entry), GFP_KERNEL)?)
    }

    /// Creates the entries of this directory, and of its subdirectories, below `parent`.
    ///
    /// The entries stay until the superblock is killed, which also cleans up after a failure.
    ///
    /// # Safety
    ///
    /// - `parent` must be the dentry of a directory, and stay referenced during the call.
    /// - Its superblock must still be under construction, so that no other task can use it.
    /// - `self` must stay alive and unchanged until that superblock is killed.
    unsafe fn create(&self, parent: *mut ffi::dentry) -> Result {
        for (name, entry) in &self.0 {
            // SAFETY: The caller keeps `parent` referenced, and `name` is NUL-terminated.
            let dentry = unsafe { ffi::d_alloc_name(parent, name.as_char_ptr()) };
            let dentry = NonNull::new(dentry).ok_or(ENOMEM)?.as_ptr();
            // SAFETY: The guard drops the reference that `d_alloc_name()` gave us, after our last
            // use of `dentry`. `d_make_persistent()` takes a reference of its own.
            let _put = ScopeGuard::new(|| unsafe { ffi::dput(dentry) });
            // SAFETY: The caller keeps `parent` referenced, so its superblock is valid.
            let inode = unsafe { ffi::new_inode((*parent).d_sb) };
            let inode = NonNull::new(inode).ok_or(ENOMEM)?.as_ptr();
            // SAFETY: The inode is new, so we can write to it without a lock. `get_next_ino()` has
            // no preconditions.
            unsafe { (*inode).i_ino = ffi::get_next_ino().into() };
            // SAFETY: The inode is valid, and no other task can reach it yet.
            unsafe { ffi::simple_inode_init_ts(inode) };
            match entry {
                Entry::File(mode, node) => {
                    node.mounted();
                    let data = core::ptr::from_ref(&**node).cast_mut().cast();
                    // SAFETY: No other task can reach the inode yet. The node's operations need
                    // `i_private` to point at that node for the life of the inode, and the caller
                    // keeps `self`, which owns the node, alive for longer. The dentry has no inode
                    // yet, and takes over our reference to this one.
                    unsafe {
                        ((*inode).i_mode, (*inode).i_private) = (*mode, data);
                        ffi::oprofile_inode_set_fop(inode, node.operations());
                        ffi::d_make_persistent(dentry, inode);
                    }
                }
                Entry::Directory(directory) => {
                    // SAFETY: No other task can reach this inode or its parent's yet, so neither
                    // needs a lock. Both tables of operations are static. The dentry has no inode
                    // yet, and takes over our reference to this one.
                    unsafe {
                        (*inode).i_mode = ffi::S_IFDIR as u16 | 0o755;
                        (*inode).i_op = &raw const ffi::simple_dir_inode_operations;
                        ffi::oprofile_inode_set_fop(inode, &raw const ffi::simple_dir_operations);
                        ffi::inc_nlink(inode);
                        ffi::inc_nlink((*parent).d_inode);
                        ffi::d_make_persistent(dentry, inode);
                    }
                    // SAFETY: `dentry` is now a directory that we hold a reference to, in the same
                    // unfinished superblock as `parent`, and `directory` is a part of `self`.
                    unsafe { directory.create(dentry) }?;
                }
            }
        }
        Ok(())
    }
}

/// What the VFS and its callbacks need to know about the module's one file system.
///
/// It lives in a static because `struct file_system_type` contains lock class keys, which lockdep
/// expects to be in static memory.
struct Registry {
    kind: Opaque<ffi::file_system_type>,
    /// Points at the contents of the [`FileSystem`] for as long as `kind` is registered.
    contents: Opaque<*const Contents>,
}

// SAFETY: Our code writes to the registry only in `FileSystem::register`, which runs once and
// before the VFS knows of it. Afterwards `contents` is only read, `Contents` is `Sync`, and the VFS
// makes its changes to `kind` under its own locks.
unsafe impl Sync for Registry {}

static REGISTRY: Registry = Registry {
    kind: Opaque::zeroed(),
    contents: Opaque::zeroed(),
};

/// What a new superblock is filled with.
struct Contents {
    /// The file system type that `statfs(2)` reports.
    magic: u32,
    root: Directory,
}

/// The registration of the module's file system. Dropping it unregisters the file system.
///
/// Each superblock holds a reference to the module, and this value is dropped only when the module
/// is unloaded. So no superblock, inode or open file can outlive the nodes that it owns.
///
/// # Invariants
///
/// `REGISTRY.kind` is registered with the VFS, and `REGISTRY.contents` points at `_contents`.
pub(crate) struct FileSystem {
    _contents: KBox<Contents>,
}

impl FileSystem {
    const CONTEXT: &'static ffi::fs_context_operations = &ffi::fs_context_operations {
        get_tree: Some(Self::get_tree),
        // SAFETY: Every field is an `Option` of a function pointer, for which zero means `None`.
        ..unsafe { core::mem::zeroed() }
    };

    /// Registers a file system of type `name` that shows the tree `root`.
    ///
    /// # Safety
    ///
    /// - This function may be called only once, from the module's initialisation.
    /// - The result must be kept until the module is unloaded, and dropped then. So initialisation
    ///   must not fail after this call has succeeded: the file system could be mounted already.
    pub(crate) unsafe fn register(
        name: &'static CStr,
        magic: u32,
        root: Directory,
    ) -> Result<Self> {
        let contents = KBox::new(Contents { magic, root }, GFP_KERNEL)?;
        // SAFETY: This is the only call, and the VFS does not know the registry yet, so nothing
        // else accesses it. All zeroes are a valid `file_system_type`, and a null pointer.
        let (kind, slot) = unsafe { (&mut *REGISTRY.kind.get(), &mut *REGISTRY.contents.get()) };
        *slot = &*contents;
        kind.name = name.as_char_ptr();
        kind.owner = super::compat::THIS_MODULE;
        kind.init_fs_context = Some(Self::init_context);
        kind.kill_sb = Some(ffi::kill_anon_super);
        // SAFETY: The type and its name are static, and its callbacks are set. The caller drops the
        // result, which unregisters the type, before the module's memory is freed.
        to_result(unsafe { ffi::register_filesystem(REGISTRY.kind.get()) })?;
        // INVARIANT: The type has just been registered, and moving the box does not move its
        // contents.
        Ok(Self {
            _contents: contents,
        })
    }

    /// The `init_fs_context` callback, with which each mount begins.
    ///
    /// # Safety
    ///
    /// `context` must be a new context for our file system type, which only the caller can access.
    unsafe extern "C" fn init_context(context: *mut ffi::fs_context) -> c_int {
        // SAFETY: The caller lets us write to the context. The operations are static, and the
        // context holds a reference to the module that contains them.
        unsafe { ffi::oprofile_fc_set_ops(context, Self::CONTEXT) };
        0
    }

    /// The `get_tree` callback, which finds the one superblock or creates it.
    ///
    /// # Safety
    ///
    /// `context` must have been set up by [`Self::init_context`], and be valid during the call.
    unsafe extern "C" fn get_tree(context: *mut ffi::fs_context) -> c_int {
        // SAFETY: The caller keeps the context valid. `get_tree_single()` calls `fill_super` only
        // for a new superblock of the context's type, which is ours.
        unsafe { ffi::get_tree_single(context, Some(Self::fill_super)) }
    }

    /// Creates the whole tree in a new superblock. After a failure the VFS kills the superblock,
    /// which frees the part that was created.
    ///
    /// # Safety
    ///
    /// `sb` must be a new superblock of our file system type, which no other task can use yet.
    unsafe extern "C" fn fill_super(sb: *mut ffi::super_block, _: *mut ffi::fs_context) -> c_int {
        // `simple_fill_super()` cannot create subdirectories, so it is used for the root alone.
        let no_files = ffi::tree_descr {
            name: c"".as_char_ptr(),
            ops: null_mut(),
            mode: 0,
        };
        // SAFETY: `register` set the pointer before a superblock could exist. The superblock holds
        // a reference to the module, so the `FileSystem` that owns the contents is still alive.
        let Contents { magic, root } = unsafe { &**REGISTRY.contents.get() };
        from_result(|| {
            // SAFETY: The superblock is new, and the list of files ends, as it must, with an entry
            // whose name is empty.
            to_result(unsafe { ffi::simple_fill_super(sb, *magic as usize, &no_files) })?;
            // SAFETY: `simple_fill_super()` made `s_root` a directory, which the unfinished
            // superblock keeps referenced. `root` never changes, and is freed only with the module,
            // to which the superblock holds a reference.
            unsafe { root.create((*sb).s_root) }.map(|()| 0)
        })
    }
}

impl Drop for FileSystem {
    fn drop(&mut self) {
        // SAFETY: By the type invariant, this static type is registered.
        unsafe { ffi::unregister_filesystem(REGISTRY.kind.get()) };
    }
}
