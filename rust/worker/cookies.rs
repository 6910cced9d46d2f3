// SPDX-License-Identifier: GPL-2.0

//! Gives each version of each sampled file a cookie, and keeps the file within the reader's reach.
//!
//! A cookie is *live* from when it is made until the reader releases it. While it is live, the
//! driver holds the file's path, so the reader can open the file even if it has been deleted or
//! lies in another mount namespace. It holds a path rather than the program's open file, which
//! would keep that program's locks held.

use crate::abi::{Cookie, Loss};
use crate::channel::{cookie_cache::CacheWriter, FileCookies};
use crate::sys::file::{self, FileId, Path, Version, MAX_PATH};
use kernel::fs::file::File;
use kernel::prelude::*;
use kernel::rbtree::{RBTree, RBTreeNodeReservation};
use kernel::sync::Arc;

/// The size of the cache in which interrupts look up cookies.
const CACHED_FILES: usize = 4096;

/// The file behind a cookie that has not been released.
pub(crate) struct LiveCookie {
    path: Path,
    pub(super) id: FileId,
    /// The file's path as text, and whether it had been deleted, when the cookie was made.
    pub(crate) name: KVec<u8>,
    pub(crate) deleted: bool,
}

impl LiveCookie {
    /// Another reference to the file, which can be used after the session's lock is dropped.
    pub(crate) fn contents(&self) -> Contents {
        Contents(self.path.clone(), self.id.version)
    }
}

/// A file, and the version of it that was sampled.
pub(crate) struct Contents(Path, Version);

impl Contents {
    /// Fails with `ESTALE` unless the file still has the contents that were sampled.
    pub(crate) fn check(&self) -> Result {
        let unchanged = self.1.same_contents(&self.0.version());
        unchanged.then_some(()).ok_or(ESTALE)
    }

    /// Opens the file, if it is unchanged, and returns a new descriptor of the calling task.
    pub(crate) fn open(&self) -> Result<u32> {
        self.check()?;
        self.0.open()
    }
}

/// The cookies of one open stream.
pub(crate) struct Cookies {
    live: RBTree<Cookie, LiveCookie>,
    /// How many more cookies may be live.
    room: usize,
    next: Cookie,
    cache: CacheWriter<{ FileId::WORDS }>,
    path_buffer: KBox<[u8; MAX_PATH]>,
}

impl Cookies {
    /// A table in which `limit` cookies may be live.
    pub(crate) fn new(limit: usize) -> Result<Self> {
        Ok(Self {
            live: RBTree::new(),
            room: limit,
            next: Cookie::FIRST,
            cache: CacheWriter::new(CACHED_FILES)?,
            path_buffer: KBox::zeroed(GFP_KERNEL)?,
        })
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
        let (path, deleted) = file::name(file, &mut self.path_buffer);
        let mut name = KVec::new();
        name.extend_from_slice(path, GFP_KERNEL)
            .map_err(|_| Loss::NoMemory)?;
        let live = LiveCookie {
            path: Path::of(file),
            id,
            name,
            deleted,
        };
        let number = self.next;
        announce(number, &live)?;
        self.next.0 += 1;
        self.room -= 1;
        self.live.insert(node.into_node(number, live));
        self.cache.insert(&key, number);
        Ok(number)
    }

    pub(crate) fn get(&self, number: Cookie) -> Option<&LiveCookie> {
        self.live.get(&number)
    }

    /// The live cookie with the lowest number from `number` on.
    pub(crate) fn first_from(&self, number: Cookie) -> Option<(Cookie, &LiveCookie)> {
        let number = *self.live.cursor_lower_bound(&number)?.current().0;
        Some((number, self.get(number)?))
    }

    /// Ends the life of a cookie, and returns its file for the caller to drop. Samples in that file
    /// go on using the same number.
    pub(crate) fn release(&mut self, number: Cookie) -> Option<LiveCookie> {
        self.live.remove(&number).inspect(|_| self.room += 1)
    }
}
