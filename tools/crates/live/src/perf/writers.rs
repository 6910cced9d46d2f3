// SPDX-License-Identifier: MIT OR Apache-2.0

//! Notices the writes to files on tmpfs that change none of their times.
//!
//! A write through a shared mapping is such a write. It needs a descriptor that is open for writing,
//! and inotify reports when that has been closed and unmapped. Other file systems advance a file's
//! times when a page becomes writable, and are not watched, because adding a watch can hang on them.

use oxprof_host::{clock, path::path_of};
use rustc_hash::FxHashMap;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

/// Knows when each watched file was last found to have been closed by a writer.
#[derive(Default)]
pub struct Writers {
    inotify: Option<OwnedFd>,
    closed: FxHashMap<i32, u64>,
    /// When events were last lost, which counts as a close of every file.
    overflowed: u64,
}

impl Writers {
    /// That time for `file`, or 0. The file is watched from now on. Returns `None` if the user may
    /// watch no more files.
    pub fn closed(&mut self, file: &File) -> Option<u64> {
        if self.inotify.is_none() {
            self.inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        }
        let inotify = self.inotify.as_ref()?;
        let watch = inotify::add_watch(inotify, path_of(file), WatchFlags::CLOSE_WRITE).ok()?;
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        while let Ok(event) = reader.next() {
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                self.overflowed = clock::now();
            } else if event.events().contains(ReadFlags::IGNORED) {
                self.closed.remove(&event.wd());
            } else {
                self.closed.insert(event.wd(), clock::now());
            }
        }
        Some(self.overflowed.max(*self.closed.get(&watch).unwrap_or(&0)))
    }
}
