// SPDX-License-Identifier: GPL-2.0

//! Gives each version of each sampled file a cookie, and keeps the file within the reader's reach.
//!
//! A cookie is *live* from when it is made until the reader releases it. While it is live, the
//! driver holds the file's path, so the reader can open the file even if it has been deleted or
//! lies in another mount namespace. It holds a path rather than the program's open file, which
//! would keep that program's locks held.

use super::held_files::{HeldFiles, Holder};
use crate::abi::{Cookie, Loss};
use crate::channel::{cookie_cache::CacheWriter, FileCookies};
use crate::sys::file::{FileId, Version};
use crate::sys::notify::{Group, Mark, Observer};
use crate::sys::path::{self, Access, MAX_PATH};
use crate::sys::shared::{large, Word};
use crate::sys::work::Disposer;
use kernel::fs::file::File;
use kernel::prelude::*;
use kernel::rbtree::{RBTree, RBTreeNodeReservation};
use kernel::sync::Arc;

/// The size of the cache in which interrupts look up cookies.
const CACHED_FILES: usize = 16_384;

/// Takes a cookie out of the cache when its file is written or its inode leaves memory.
///
/// Afterwards another file could have the same [`FileId`]: some writes change none of its fields, and
/// a device can be given new contents between two mounts.
struct FileObserver {
    cache: Arc<FileCookies>,
    id: FileId,
    cookie: Cookie,
    /// Not 0 once the file has been written.
    written: Word,
}

impl Observer for FileObserver {
    fn written(&self) {
        if self.written.load() == 0 {
            self.written.store(1);
            self.gone();
        }
    }

    fn gone(&self) {
        self.cache.forget(&self.id.words(), self.cookie);
    }
}

/// What is known of the file behind a cookie that has not been released.
pub(crate) struct LiveCookie {
    observer: Arc<FileObserver>,
    pub(super) access: Access,
    /// The file's path as text, and whether it had been deleted, when the cookie was made.
    pub(crate) name: KVec<u8>,
    pub(crate) deleted: bool,
}

impl LiveCookie {
    pub(super) fn id(&self) -> &FileId {
        &self.observer.id
    }

    /// The version that was sampled, or `None` if the file is known to have been written since.
    pub(crate) fn version(&self) -> Option<Version> {
        (self.observer.written.load() == 0).then_some(self.id().version)
    }
}

/// The cookies of one open stream.
pub(crate) struct Cookies {
    live: RBTree<Cookie, LiveCookie>,
    holder: Holder,
    /// How many more cookies may be live.
    room: usize,
    next: Cookie,
    cache: CacheWriter<{ FileId::WORDS }>,
    group: Group<FileObserver>,
    /// The marks of the latest [`CACHED_FILES`] cookies. An older cookie loses its mark, and with
    /// that its place in the cache.
    marks: KVVec<Option<Mark>>,
    path_buffer: KBox<[u8; MAX_PATH]>,
}

impl Cookies {
    /// A table in which `limit` cookies may be live.
    pub(crate) fn new(limit: usize, disposer: Arc<Disposer>) -> Result<Self> {
        Ok(Self {
            live: RBTree::new(),
            holder: Holder::new(disposer)?,
            room: limit,
            next: Cookie::FIRST,
            cache: CacheWriter::new(CACHED_FILES)?,
            group: Group::for_files()?,
            marks: KVVec::with_capacity(CACHED_FILES, large())?,
            path_buffer: KBox::zeroed(GFP_KERNEL)?,
        })
    }

    /// The files of the live cookies, which can be used without the session's lock.
    pub(crate) fn files(&self) -> &Arc<HeldFiles> {
        &self.holder.held
    }

    /// The cache through which interrupts find these cookies.
    pub(crate) fn cache(&self) -> &Arc<FileCookies> {
        self.cache.cache()
    }

    /// Finds or makes the cookie of `file`, whose identity was `id` when it was sampled.
    ///
    /// `announce` is to tell the reader about a new cookie. If it fails, the cookie is not made, so
    /// no sample can use a cookie that the reader does not know.
    pub(crate) fn of(
        &mut self,
        file: &File,
        id: FileId,
        announce: impl FnOnce(Cookie, &LiveCookie) -> Result<(), Loss>,
    ) -> Result<Cookie, Loss> {
        let key = id.words();
        if let Some(number) = self.cache().get(&key) {
            return Ok(number);
        }
        if self.room == 0 || self.next > Cookie::LAST {
            return Err(Loss::CookiesFull);
        }
        let node = RBTreeNodeReservation::new(GFP_KERNEL).map_err(|_| Loss::NoMemory)?;
        let number = self.next;
        let live = self.describe(file, id).map_err(|_| Loss::NoMemory)?;
        self.holder.hold(number, file).map_err(|_| Loss::NoMemory)?;
        // The sampled file keeps its own mount, so releasing ours cannot block.
        announce(number, &live).inspect_err(|_| self.files().release(number))?;
        self.next.0 += 1;
        self.room -= 1;
        // The cookie enters the cache first, so that no event can come too early to remove it.
        self.cache.insert(&key, number);
        let mark = self.group.watch_file(file, &live.observer);
        let mark = mark.inspect_err(|_| live.observer.gone()).ok().flatten();
        if let Err(full) = self.marks.push_within_capacity(mark) {
            let oldest = (number.0 - Cookie::FIRST.0) as usize % self.marks.len();
            self.marks[oldest] = full.0;
        }
        self.live.insert(node.into_node(number, live));
        Ok(number)
    }

    /// Describes `file` for the next cookie.
    fn describe(&mut self, file: &File, id: FileId) -> Result<LiveCookie> {
        let (path, deleted) = path::name(file, &mut self.path_buffer);
        let mut name = KVec::new();
        name.extend_from_slice(path, GFP_KERNEL)?;
        let observer = FileObserver {
            cache: self.cache().clone(),
            id,
            cookie: self.next,
            written: Word::new(0),
        };
        Ok(LiveCookie {
            observer: Arc::new(observer, GFP_KERNEL)?,
            access: Access::of(file),
            name,
            deleted,
        })
    }

    pub(crate) fn get(&self, number: Cookie) -> Option<&LiveCookie> {
        self.live.get(&number)
    }

    /// The live cookie with the lowest number from `number` on.
    pub(crate) fn first_from(&self, number: Cookie) -> Option<(Cookie, &LiveCookie)> {
        let number = *self.live.cursor_lower_bound(&number)?.current().0;
        Some((number, self.get(number)?))
    }

    /// Ends the life of a cookie, whose file the caller must then release from [`Self::files`].
    /// Samples in that file go on using the same number.
    pub(crate) fn release(&mut self, number: Cookie) -> Option<LiveCookie> {
        self.live.remove(&number).inspect(|_| self.room += 1)
    }
}
