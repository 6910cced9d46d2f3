// SPDX-License-Identifier: GPL-2.0

//! The files of the live cookies, and what happens when their file system is unmounted.
//!
//! A held file does not make `umount` fail, but it keeps its file system active. The user who has
//! unmounted a device expects it to be free and its contents to be written. So an unmount waits here
//! until the reader has released the files, which takes milliseconds. If the reader does not, and no
//! other mount is left, the files are taken from it.

use crate::abi::Cookie;
use crate::sys::notify::{Group, Mark, Observer};
use crate::sys::path::{FileSystemId, Path};
use crate::sys::work::{wait_until, Disposer};
use kernel::fs::file::File;
use kernel::prelude::*;
use kernel::rbtree::RBTree;
use kernel::sync::{new_mutex, Arc, Mutex};
use kernel::time::Delta;

/// How long the last unmount of a file system waits for the reader.
const LAST_UNMOUNT_WAIT: Delta = Delta::from_secs(2);
/// The same for any other unmount. The last one may come next, of a mount that is not watched.
const OTHER_UNMOUNT_WAIT: Delta = Delta::from_millis(100);
/// The most mounts that are watched at once.
const MAX_MOUNTS: usize = 4096;

/// A file, or `None` while it is being dropped.
type Held = (FileSystemId, Option<Path>);

/// The file of each live cookie.
///
/// It has a lock of its own, so that an unmount does not depend on the session's. That lock comes
/// after the session's, and no file is dropped while it is held.
#[pin_data]
pub(crate) struct HeldFiles {
    #[pin]
    files: Mutex<RBTree<Cookie, Held>>,
    disposer: Arc<Disposer>,
}

impl HeldFiles {
    /// Another reference to the file of `cookie`.
    pub(crate) fn get(&self, cookie: Cookie) -> Option<Path> {
        self.files.lock().get(&cookie)?.1.clone()
    }

    /// Lets go of the file of `cookie`. This can wait for a device, but not for a server.
    pub(crate) fn release(&self, cookie: Cookie) {
        let path = self
            .files
            .lock()
            .get_mut(&cookie)
            .and_then(|it| it.1.take());
        // The entry stays until the file has been dropped, or an unmount would go on too early.
        if let Some(path) = path {
            if path.needs_device() {
                drop(path);
            } else {
                // If this is the last mount, dropping it shuts the file system down. That waits for
                // a FUSE or NFS server, which may never answer.
                self.disposer.dispose(path);
            }
            self.files.lock().remove(&cookie);
        }
    }

    /// Releases the files for which `is_wanted` is true.
    fn release_all(&self, is_wanted: impl Fn(FileSystemId) -> bool) {
        let mut next = Cookie::NONE;
        loop {
            let files = self.files.lock();
            let found = files.cursor_lower_bound(&next);
            let Some((cookie, id)) = found.map(|it| (*it.current().0, it.current().1 .0)) else {
                return;
            };
            drop(files);
            if is_wanted(id) {
                self.release(cookie);
            }
            next = Cookie(cookie.0 + 1);
        }
    }
}

/// Watches a mount through which a held file was sampled.
struct MountObserver(Arc<HeldFiles>, FileSystemId);

impl Observer for MountObserver {
    fn gone(&self) {
        let Self(held, id) = self;
        let files = held.files.lock();
        let ours = || files.values().filter(|file| file.0 == *id);
        // Each held file has a mount of its own, and one more is the mount that is going.
        let path = ours().find_map(|file| file.1.as_ref());
        let is_last = path.is_some_and(|path| path.mounts() <= ours().count() + 1);
        let wait = if is_last {
            LAST_UNMOUNT_WAIT
        } else {
            OTHER_UNMOUNT_WAIT
        };
        drop(files);
        wait_until(wait, || {
            held.files.lock().values().all(|file| file.0 != *id)
        });
        if !is_last {
            return;
        }
        // A descriptor that the reader has of one of the files keeps the file system active even
        // after this, so its data is written here.
        let path = |file: &Held| file.1.as_ref().filter(|_| file.0 == *id).cloned();
        let left = held.files.lock().values().find_map(path);
        left.inspect(Path::sync_file_system);
        held.release_all(|other| other == *id);
    }
}

/// Adds files to a [`HeldFiles`], and watches their mounts. Dropping it releases all the files.
pub(super) struct Holder {
    pub(super) held: Arc<HeldFiles>,
    group: Group<MountObserver>,
    mounts: KVVec<Mark>,
}

impl Holder {
    pub(super) fn new(disposer: Arc<Disposer>) -> Result<Self> {
        let held = pin_init!(HeldFiles {
            files <- new_mutex!(RBTree::new()),
            disposer,
        });
        Ok(Self {
            held: Arc::pin_init(held, GFP_KERNEL)?,
            group: Group::for_mounts()?,
            mounts: KVVec::new(),
        })
    }

    /// Keeps `file` within reach, as the file of `cookie`.
    pub(super) fn hold(&mut self, cookie: Cookie, file: &File) -> Result {
        let path = Path::of(file)?;
        let id = path.file_system();
        self.mounts.retain(|mark| !mark.is_gone());
        if self.mounts.len() < MAX_MOUNTS {
            // Dropping a new mark for lack of room would make us wait as an unmount does.
            self.mounts.reserve(1, GFP_KERNEL)?;
            let observer = Arc::new(MountObserver(self.held.clone(), id), GFP_KERNEL)?;
            if let Some(mark) = self.group.watch_mount(file, &observer)? {
                self.mounts.push(mark, GFP_KERNEL)?;
            }
        }
        let node = kernel::rbtree::RBTreeNode::new(cookie, (id, Some(path)), GFP_KERNEL)?;
        self.held.files.lock().insert(node);
        Ok(())
    }
}

impl Drop for Holder {
    /// The files go before the marks, whose observers then have nothing to wait for.
    fn drop(&mut self) {
        self.held.release_all(|_| true);
    }
}
