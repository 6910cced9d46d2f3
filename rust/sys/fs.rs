// SPDX-License-Identifier: GPL-2.0

//! A file system with one superblock and a fixed tree of control files.

use super::node::{Node, Operations};
use crate::ffi;
use core::ptr::{null_mut, NonNull};
use kernel::error::{from_result, to_result};
use kernel::fmt::Arguments;
use kernel::prelude::*;
use kernel::str::CString;
use kernel::types::{Opaque, ScopeGuard};

/// A [`Node`] of any type.
trait AnyNode: Send + Sync {
    fn operations(&self) -> *const ffi::file_operations;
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

enum Entry {
    File(u16, KBox<dyn AnyNode>),
    Directory(Directory),
}

/// The description of a directory.
#[derive(Default)]
pub(crate) struct Directory(KVVec<(CString, Entry)>);

impl Directory {
    pub(crate) fn file(&mut self, name: Arguments<'_>, mode: u16, node: impl Node) -> Result {
        self.add(name, Entry::File(mode, KBox::new(node, GFP_KERNEL)?))
    }

    pub(crate) fn directory(&mut self, name: Arguments<'_>, directory: Self) -> Result {
        self.add(name, Entry::Directory(directory))
    }

    fn add(&mut self, name: Arguments<'_>, entry: Entry) -> Result {
        Ok(self
            .0
            .push((CString::try_from_fmt(name)?, entry), GFP_KERNEL)?)
    }

    /// # Safety
    ///
    /// `parent` must be a directory of a superblock that is not visible yet and that `self`
    /// outlives.
    unsafe fn create(&self, parent: *mut ffi::dentry) -> Result {
        for (name, entry) in &self.0 {
            // SAFETY: No one else sees the superblock, so there is nothing to lock. The inode is
            // ours until `d_make_persistent` takes it, and that keeps the entry until the unmount.
            unsafe {
                let dentry = ffi::d_alloc_name(parent, name.as_char_ptr());
                let dentry = NonNull::new(dentry).ok_or(ENOMEM)?.as_ptr();
                let _put = ScopeGuard::new(|| ffi::dput(dentry));
                let inode = NonNull::new(ffi::new_inode((*parent).d_sb))
                    .ok_or(ENOMEM)?
                    .as_ptr();
                (*inode).i_ino = ffi::get_next_ino().into();
                ffi::simple_inode_init_ts(inode);
                match entry {
                    Entry::File(mode, node) => {
                        node.mounted();
                        (*inode).i_mode = ffi::S_IFREG as u16 | mode;
                        (*inode).i_private = core::ptr::from_ref(&**node).cast_mut().cast();
                        ffi::oprofile_inode_set_fop(inode, node.operations());
                        ffi::d_make_persistent(dentry, inode);
                    }
                    Entry::Directory(directory) => {
                        (*inode).i_mode = ffi::S_IFDIR as u16 | 0o755;
                        (*inode).i_op = &raw const ffi::simple_dir_inode_operations;
                        ffi::oprofile_inode_set_fop(inode, &raw const ffi::simple_dir_operations);
                        ffi::inc_nlink(inode);
                        ffi::inc_nlink((*parent).d_inode);
                        ffi::d_make_persistent(dentry, inode);
                        directory.create(dentry)?;
                    }
                }
            }
        }
        Ok(())
    }
}

/// The module's one file system. It is static because lockdep wants its keys to be.
struct Registry {
    kind: Opaque<ffi::file_system_type>,
    /// Set while a [`FileSystem`] lives.
    contents: Opaque<*const Contents>,
}

// SAFETY: `register` writes it before the VFS can see it, and the VFS locks what it changes.
unsafe impl Sync for Registry {}

static REGISTRY: Registry = Registry {
    kind: Opaque::zeroed(),
    contents: Opaque::zeroed(),
};

struct Contents {
    magic: u32,
    root: Directory,
}

/// A registered file system. A mount holds the module, so none is left when this is dropped.
pub(crate) struct FileSystem {
    _contents: KBox<Contents>,
}

impl FileSystem {
    const CONTEXT: &'static ffi::fs_context_operations = &ffi::fs_context_operations {
        get_tree: Some(Self::get_tree),
        // SAFETY: The other fields are function pointers that may be null.
        ..unsafe { core::mem::zeroed() }
    };

    /// # Safety
    ///
    /// Only the module's initialisation may call it, once, as its last step that can fail. The
    /// result must be kept until the module is unloaded.
    pub(crate) unsafe fn register(
        name: &'static CStr,
        magic: u32,
        root: Directory,
    ) -> Result<Self> {
        let contents = KBox::new(Contents { magic, root }, GFP_KERNEL)?;
        // SAFETY: This is the only call, so no one else uses the registry yet.
        to_result(unsafe {
            *REGISTRY.contents.get() = &*contents;
            let kind = REGISTRY.kind.get();
            (*kind).name = name.as_char_ptr();
            (*kind).owner = kernel::module::this_module::<crate::LocalModule>().as_ptr();
            (*kind).init_fs_context = Some(Self::init_context);
            (*kind).kill_sb = Some(ffi::kill_anon_super);
            ffi::register_filesystem(kind)
        })?;
        Ok(Self {
            _contents: contents,
        })
    }

    /// # Safety
    ///
    /// Only the VFS may call it.
    unsafe extern "C" fn init_context(context: *mut ffi::fs_context) -> c_int {
        // SAFETY: The context is ours to set up, and the operations are static.
        unsafe { ffi::oprofile_fc_set_ops(context, Self::CONTEXT) };
        0
    }

    /// # Safety
    ///
    /// Only the VFS may call it.
    unsafe extern "C" fn get_tree(context: *mut ffi::fs_context) -> c_int {
        // SAFETY: The context is valid during the call.
        unsafe { ffi::get_tree_single(context, Some(Self::fill_super)) }
    }

    /// # Safety
    ///
    /// Only the VFS may call it.
    unsafe extern "C" fn fill_super(sb: *mut ffi::super_block, _: *mut ffi::fs_context) -> c_int {
        let no_files = ffi::tree_descr {
            name: c"".as_char_ptr(),
            ops: null_mut(),
            mode: 0,
        };
        // SAFETY: The superblock is new, and holds the module and so the contents. An empty name
        // ends the list of files. After a failure, `kill_sb` frees what was made.
        from_result(|| unsafe {
            let contents = &**REGISTRY.contents.get();
            to_result(ffi::simple_fill_super(
                sb,
                contents.magic as usize,
                &no_files,
            ))?;
            contents.root.create((*sb).s_root).map(|()| 0)
        })
    }
}

impl Drop for FileSystem {
    fn drop(&mut self) {
        // SAFETY: `register` registered it.
        unsafe { ffi::unregister_filesystem(REGISTRY.kind.get()) };
    }
}
