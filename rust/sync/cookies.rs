// SPDX-License-Identifier: GPL-2.0

//! Gives each version of each file a small number, and keeps the file within the reader's reach.

use crate::abi::{cookie, kind, Loss};
use crate::known::{Known, Publisher};
use crate::record::Writer;
use crate::sampler::notes::FIRST_STAND_IN;
use crate::sys::file::{self, FileId, Path, Version, MAX_PATH};
use kernel::fs::file::File;
use kernel::prelude::*;
use kernel::rbtree::{RBTree, RBTreeNodeReservation};
use kernel::sync::Arc;

/// How many files interrupts can find the cookies of.
const KNOWN_FILES: usize = 4096;

pub(crate) type KnownFiles = Known<{ FileId::WORDS }>;

/// A cookie that has not been released.
pub(crate) struct Cookie {
    path: Path,
    id: FileId,
    pub(crate) name: KVec<u8>,
    pub(crate) deleted: bool,
}

impl Cookie {
    /// Writes the record that defines it as `number`.
    pub(super) fn write(&self, number: u32, out: &mut Writer<'_>) {
        let version = &self.id.version;
        let flags = (u64::from(self.deleted) * cookie::DELETED)
            | (u64::from(version.fresh) * cookie::FRESH);
        out.record(kind::COOKIE, number.into(), |out| {
            out.words(&[flags, self.id.device.into(), self.id.inode, version.size]);
            out.words(&[
                version.modified_seconds as u64,
                version.modified_nanoseconds.into(),
            ]);
            out.text(&self.name);
        });
    }

    /// The file, for use without the session's lock.
    pub(crate) fn contents(&self) -> Contents {
        Contents(self.path.clone(), self.id.version)
    }
}

/// A file, and the version of it that was sampled.
pub(crate) struct Contents(Path, Version);

impl Contents {
    pub(crate) fn check(&self) -> Result {
        match self.1.still_holds(&self.0.version()) {
            true => Ok(()),
            false => Err(ESTALE),
        }
    }

    /// Returns a new descriptor of the calling task.
    pub(crate) fn open(&self) -> Result<u32> {
        self.check()?;
        self.0.open()
    }
}

pub(crate) struct Cookies {
    live: RBTree<u32, Cookie>,
    /// How many more may be live.
    room: usize,
    next: u32,
    publisher: Publisher<{ FileId::WORDS }>,
    path_buffer: KBox<[u8; MAX_PATH]>,
}

impl Cookies {
    /// A table in which `limit` cookies may be live.
    pub(crate) fn new(limit: usize) -> Result<Self> {
        Ok(Self {
            live: RBTree::new(),
            room: limit,
            next: cookie::FIRST,
            publisher: Publisher::new(KNOWN_FILES)?,
            path_buffer: KBox::zeroed(GFP_KERNEL)?,
        })
    }

    pub(crate) fn known(&self) -> &Arc<KnownFiles> {
        self.publisher.known()
    }

    /// The cookie of `file`, which was `id` when it was sampled.
    ///
    /// A new cookie comes to be only if `announce` succeeds, so none is used before the reader can
    /// know it.
    pub(crate) fn of(
        &mut self,
        file: &File,
        id: FileId,
        announce: impl FnOnce(u32, &Cookie) -> Result<(), Loss>,
    ) -> Result<u32, Loss> {
        let key = id.words();
        if let Some(number) = self.known().get(&key) {
            return Ok(number);
        }
        if self.room == 0 || self.next == FIRST_STAND_IN {
            return Err(Loss::CookiesFull);
        }
        let node = RBTreeNodeReservation::new(GFP_KERNEL).map_err(|_| Loss::NoMemory)?;
        let (path, deleted) = file::name(file, &mut self.path_buffer);
        let mut name = KVec::new();
        name.extend_from_slice(path, GFP_KERNEL)
            .map_err(|_| Loss::NoMemory)?;
        let cookie = Cookie {
            path: Path::of(file),
            id,
            name,
            deleted,
        };
        let number = self.next;
        announce(number, &cookie)?;
        self.next += 1;
        self.room -= 1;
        self.live.insert(node.into_node(number, cookie));
        self.publisher.publish(&key, number);
        Ok(number)
    }

    pub(crate) fn get(&self, number: u32) -> Option<&Cookie> {
        self.live.get(&number)
    }

    /// The live cookie with the lowest number from `number` on.
    pub(crate) fn first_from(&self, number: u32) -> Option<(u32, &Cookie)> {
        let number = *self.live.cursor_lower_bound(&number)?.current().0;
        Some((number, self.get(number)?))
    }

    /// Takes a cookie out. Samples go on using its number.
    pub(crate) fn release(&mut self, number: u32) -> Option<Cookie> {
        self.live.remove(&number).inspect(|_| self.room += 1)
    }
}
