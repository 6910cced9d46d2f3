// SPDX-License-Identifier: MIT OR Apache-2.0

//! The folder of a rotating recorder, and which of its pieces are kept.

use anyhow::{Context, Result, ensure};
use oxprof_host::sudo;
use oxprof_recording::PieceName;
use rustix::fs::{FlockOperation, flock};
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

/// An amount of recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bound {
    /// So much of the run.
    Time(Duration),
    /// So many bytes.
    Size(u64),
}

/// A folder that no other recorder is using.
pub struct Folder {
    pub path: PathBuf,
    lock: File,
}

impl Folder {
    /// Opens the folder `path`, and makes it if need be.
    pub fn open(path: &Path) -> Result<Self> {
        let shown = path.display();
        let is_new = DirBuilder::new().mode(0o700).create(path);
        if let (Ok(()), Some((user, group))) = (&is_new, sudo::caller()) {
            let _ = rustix::fs::chown(path, Some(user), Some(group));
        }
        let lock = path
            .read_dir()
            .and_then(|_| File::open(path))
            .or_else(|error| is_new.and(Err(error)));
        let lock =
            lock.with_context(|| format!("cannot use {shown} for the pieces; give -o a folder"))?;
        let locked = flock(&lock, FlockOperation::NonBlockingLockExclusive);
        ensure!(
            locked != Err(rustix::io::Errno::WOULDBLOCK),
            "another recorder is writing to {shown}; stop it, or give -o another folder"
        );
        Ok(Self {
            path: path.to_owned(),
            lock,
        })
    }

    /// A name for a piece that begins now. It is not in use.
    pub fn new_name(&self, is_unsent: bool) -> PathBuf {
        let name = |late: u64, pushed| {
            let name = PieceName::new(SystemTime::now() + Duration::from_millis(late), pushed);
            self.path.join(name.to_string())
        };
        let mut names = (0..).map(|late| name(late, is_unsent.then_some(0)));
        names
            .find(|it| PieceName::find_again(it).is_none())
            .unwrap_or_default()
    }

    /// The pieces, the oldest first. Any other file is left alone.
    pub fn pieces(&self) -> Vec<(PathBuf, fs::Metadata)> {
        let is_piece = |entry: &fs::DirEntry| PieceName::of(&entry.path()).is_some();
        let entries = self
            .path
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .filter(is_piece);
        let mut pieces =
            Vec::from_iter(entries.filter_map(|it| Some((it.path(), it.metadata().ok()?))));
        pieces.sort_by(|a, b| a.0.cmp(&b.0));
        pieces
    }

    /// Deletes the oldest pieces until the others are within `keep`, with `room` more bytes to spare. Those that
    /// are `open` stay.
    pub fn prune(&self, keep: Bound, room: u64, open: &[&Path]) {
        let pieces = self.pieces();
        let mut bytes = room + pieces.iter().map(|it| it.1.len()).sum::<u64>();
        for (path, facts) in pieces.iter().filter(|it| !open.contains(&&*it.0)) {
            let age = facts.modified().ok().and_then(|it| it.elapsed().ok());
            let goes = match keep {
                Bound::Time(most) => age > Some(most),
                Bound::Size(most) => bytes > most,
            };
            if goes && remove(path) {
                bytes -= facts.len();
            }
        }
    }

    /// Deletes the oldest piece that is not `open`, and returns whether there was one.
    pub fn drop_oldest(&self, open: &[&Path]) -> bool {
        let mut closed = self
            .pieces()
            .into_iter()
            .filter(|it| !open.contains(&&*it.0));
        closed.next().is_some_and(|(path, _)| remove(&path))
    }

    /// The bytes that can still be written to the folder's file system.
    pub fn free_bytes(&self) -> u64 {
        let facts = rustix::fs::fstatvfs(&self.lock)
            .ok()
            .filter(|it| it.f_blocks > 0);
        facts.map_or(u64::MAX, |it| it.f_bavail.saturating_mul(it.f_frsize))
    }
}

/// Deletes a piece, which may just have been renamed.
fn remove(piece: &Path) -> bool {
    fs::remove_file(piece).is_ok()
        || PieceName::find_again(piece).is_some_and(|it| fs::remove_file(it).is_ok())
}
