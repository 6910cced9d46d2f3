// SPDX-License-Identifier: GPL-2.0

//! Turns a mapping into the [`Frame`] of its first byte, which for a file means finding its cookie.
//!
//! The frames of a mapping's other bytes follow by addition, so this runs only when the mapping
//! cache misses.

use super::config::Config;
use crate::abi::{Cookie, FileOffset, Frame, RuntimeAddress};
use crate::channel::Notes;
use crate::sys::file::Reference;
use crate::sys::mapping_cache::Translator;
use crate::sys::mm::{AddressSpace, Backing, MappedFile};
use core::ops::Range;

/// Makes the frames of one sample in one address space.
pub(super) struct Frames<'a> {
    config: &'a Config,
    notes: &'a mut Notes,
    space: AddressSpace<'a>,
}

impl<'a> Frames<'a> {
    #[inline(always)]
    pub(super) fn new(config: &'a Config, notes: &'a mut Notes, space: AddressSpace<'a>) -> Self {
        Self {
            config,
            notes,
            space,
        }
    }

    /// The cookie of `file`. A file that is not in the cookie cache is sent to the worker, and gets
    /// a provisional cookie. Returns `None` if that is not possible.
    pub(super) fn cookie(&mut self, file: &MappedFile<'_>) -> Option<Cookie> {
        let cached = self.config.cookies.get(&file.id.words());
        if cached.is_some() || !self.notes.has_room_for_file() {
            return cached;
        }
        match file.reference()? {
            reference @ Reference::File(_) => Some(self.notes.new_file(reference, file.id)),
            wrong => {
                self.notes.release(wrong);
                None
            }
        }
    }
}

impl Translator for Frames<'_> {
    fn has_room(&self) -> bool {
        self.notes.has_room()
    }

    fn release(&mut self, reference: Reference) {
        self.notes.release(reference);
    }

    fn first(&mut self, range: &Range<u64>, backing: &Backing<'_>) -> Option<(u64, bool)> {
        let (cookie, offset, lasts) = match *backing {
            Backing::File(ref file, offset) => {
                if offset.saturating_add(range.end.wrapping_sub(range.start)) > Frame::MAX_OFFSET {
                    return None;
                }
                let cookie = self.cookie(file)?;
                // A file that has just been written could be written again without its time
                // changing. It gets another cookie once that danger has passed.
                let settled = file.id.version.fresh == 0;
                (cookie, offset, settled && cookie <= Cookie::LAST)
            }
            Backing::Vdso if self.config.content.vdso_cookie => {
                let compat = self.space.is_32_bit();
                (if compat { Cookie::VDSO32 } else { Cookie::VDSO }, 0, true)
            }
            Backing::Anonymous | Backing::Vdso => {
                return Some((Frame::Anonymous(RuntimeAddress(range.start)).word(), true));
            }
        };
        let offset = FileOffset(offset);
        Some((Frame::File { cookie, offset }.word(), lasts))
    }
}
