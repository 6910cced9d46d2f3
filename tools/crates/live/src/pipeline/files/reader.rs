// SPDX-License-Identifier: MIT OR Apache-2.0

//! Has helpers read the symbols and unwind rules of sampled files, and copy the files to the cache.
//!
//! A file takes up to three steps: it is read, its debug file is searched for, and it is copied.
//! Each step has lanes of its own, for each device and user, so a step that hangs holds up only the
//! same step of the same user's files on the same device.

use super::budget::Budget;
use super::jobs::{COPY, Contents, READ, Request, Stripped, Verdict};
use crate::CookieFiles;
use anyhow::{Result, anyhow, bail, ensure};
use oxprof_abi::cookie;
use oxprof_helper::{Lane, Lanes, Link, MAX_MESSAGE_BYTES, Pool, UNUSED_USER, User};
use oxprof_helper::{lock, message_bytes, own_user};
use oxprof_host::{machine, sudo};
use oxprof_profile::{BString, ByteSlice, Cookie, FileId};
use oxprof_stream::CookieRecord;
use oxprof_symbols::{Image, Original};
use rustc_hash::FxHashMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

/// The most memory that the images of one user's files may take.
const MAX_IMAGE_BYTES: usize = 1 << 30;
/// How many files may wait to be copied, each of which takes a descriptor.
const MAX_WAITING_COPIES: usize = 64;
/// For how long after a time-out the other files of the same lane fail at once.
const PAUSE: Duration = Duration::from_secs(30);

/// The reason for a file that has not been read in time.
pub const STALLED: &str = "it could not be read in time; check its file system";

/// A file that is to be read.
pub struct FileRequest {
    pub cookie: Cookie,
    /// The row that the cookie was given in the profile.
    pub file: FileId,
    /// The user who answers for the file: its owner, unless a FUSE server claims that.
    pub account: u32,
    path: BString,
    flags: u64,
    device: u64,
    opener: User,
    owner: User,
}

impl FileRequest {
    pub fn new(record: &CookieRecord<'_>, file: FileId) -> Self {
        let is_fuse = record.flags & cookie::FUSE != 0;
        let owner = if is_fuse { record.opener } else { record.owner };
        Self {
            cookie: record.cookie,
            file,
            account: owner.uid,
            path: record.path.into(),
            flags: record.flags,
            device: record.device,
            opener: record.opener,
            owner,
        }
    }

    fn lane(&self, step: Step) -> Lane {
        Lane {
            account: self.account,
            resource: (self.device << 1) | step as u64,
        }
    }
}

#[derive(Clone, Copy)]
enum Step {
    Read,
    Search,
}

/// What a cookie's file turned out to be.
pub enum Finding {
    /// An ELF file that has not been seen before, with the warnings about its debug file.
    New(Arc<Image>, Vec<String>),
    /// Such a file, whose debug file is still being searched for. `New` follows.
    Stripped(Arc<Image>),
    /// The same file as that of an earlier cookie, which has this row.
    Same(FileId),
    /// A file that holds code but is not an ELF file, such as a JIT's code cache.
    NotElf,
}

/// A request with its result.
pub type Reply = (Arc<FileRequest>, Result<Finding>);

/// The producer's hold on a cookie's file, and our descriptor of it. Dropping this ends both.
struct Hold {
    /// The reference is weak, so that a thread that hangs does not keep the producer busy.
    files: Weak<dyn CookieFiles>,
    cookie: Cookie,
    located: Option<File>,
}

impl Hold {
    fn files(&self) -> io::Result<Arc<dyn CookieFiles>> {
        Ok(self.files.upgrade().ok_or(ErrorKind::NotConnected)?)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.located = None;
        let _ = self.files().map(|files| files.release(self.cookie));
    }
}

/// What the threads share.
struct Shared {
    files: Weak<dyn CookieFiles>,
    lanes: Weak<Lanes>,
    replies: Sender<Reply>,
    readers: Pool,
    copiers: Pool,
    cache: Option<PathBuf>,
    /// The user who ran `sudo`, or else our own.
    caller: User,
    symbol_dirs: Vec<PathBuf>,
    /// The devices that were mounted when the run began. No path is followed to a file on another
    /// device, because the program that has mounted it may be about to unmount it.
    old_devices: Vec<u64>,
    /// The row of each version of each file that has been read, by its account and path.
    known: Mutex<FxHashMap<(u32, BString, Contents), FileId>>,
    budget: Mutex<Budget>,
    /// When each lane last timed out.
    timeouts: Mutex<std::collections::BTreeMap<Lane, Instant>>,
    waiting_copies: AtomicUsize,
}

/// Reads sampled files in the background.
///
/// The thread that drains the producer only sends requests, and picks up the replies later.
pub struct FileReader {
    shared: Arc<Shared>,
    lanes: Arc<Lanes>,
    pub replies: Receiver<Reply>,
    /// Keeps the files within reach for as long as the reader lives.
    _files: Arc<dyn CookieFiles>,
}

impl FileReader {
    /// `cache` is the directory of the cache, if files are to be copied there.
    pub fn new(
        files: Arc<dyn CookieFiles>,
        cache: Option<PathBuf>,
        symbol_dirs: Vec<PathBuf>,
    ) -> Self {
        let (lanes, (sender, replies)) = (Arc::default(), mpsc::channel());
        let caller = sudo::caller().map(|(uid, gid)| (uid.as_raw(), gid.as_raw()));
        let shared = Arc::new(Shared {
            files: Arc::downgrade(&files),
            lanes: Arc::downgrade(&lanes),
            replies: sender,
            readers: Pool::new(&READ),
            copiers: Pool::new(&COPY),
            cache,
            caller: caller.map_or_else(own_user, |(uid, gid)| User { uid, gid }),
            symbol_dirs,
            old_devices: machine::mounted_devices(),
            known: Mutex::default(),
            budget: Mutex::new(Budget::new(MAX_IMAGE_BYTES)),
            timeouts: Mutex::default(),
            waiting_copies: AtomicUsize::new(0),
        });
        Self {
            shared,
            lanes,
            replies,
            _files: files,
        }
    }

    pub fn request(&self, request: FileRequest) {
        let (shared, request) = (Arc::clone(&self.shared), Arc::new(request));
        let lane = request.lane(Step::Read);
        self.lanes.run(lane, move || shared.serve(request));
    }

    /// Whether any file has yet to be copied to the cache.
    pub fn is_copying(&self) -> bool {
        self.shared.waiting_copies.load(Relaxed) > 0
    }
}

impl Shared {
    /// Reads a file, and begins its further steps.
    fn serve(self: Arc<Self>, request: Arc<FileRequest>) {
        let mut hold = Hold {
            files: self.files.clone(),
            cookie: request.cookie,
            located: None,
        };
        let finding = self.read(&request, &mut hold);
        let Ok(Finding::New(image, _)) = &finding else {
            drop(hold);
            return drop(self.replies.send((request, finding)));
        };
        self.copy(&request, image, hold);
        if !image.is_stripped() {
            return drop(self.replies.send((request, finding)));
        }
        let image = Arc::clone(image);
        let interim = Finding::Stripped(Arc::clone(&image));
        let _ = self.replies.send((Arc::clone(&request), Ok(interim)));
        if let Some(lanes) = self.lanes.upgrade() {
            lanes.run(request.lane(Step::Search), move || {
                let finding = self.add_debug_file(&request, image);
                let _ = self.replies.send((request, Ok(finding)));
            });
        }
    }

    /// Runs `exchange` with a helper of `user`, unless `lane` has just timed out.
    fn ask<T>(
        &self,
        lane: Lane,
        user: User,
        exchange: impl FnOnce(&mut Link) -> io::Result<T>,
    ) -> Result<T> {
        let timeout = lock(&self.timeouts).get(&lane).copied();
        ensure!(timeout.is_none_or(|it| it.elapsed() > PAUSE), STALLED);
        match self.readers.ask(user, exchange) {
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                lock(&self.timeouts).insert(lane, Instant::now());
                bail!(STALLED)
            }
            result => Ok(result?),
        }
    }

    /// Has the file read by the least privileged user who may open it. A user's FUSE mount, for
    /// example, is closed to everybody else, and even to root.
    fn read(&self, request: &FileRequest, hold: &mut Hold) -> Result<Finding> {
        hold.located = Some(hold.files()?.locate(request.cookie).map_err(explain)?);
        for user in [UNUSED_USER, request.opener, request.owner] {
            let finding = self.ask(request.lane(Step::Read), user, |link| {
                link.send_with(&Request::Read, hold.located.as_ref().map(File::as_fd))?;
                let verdict = link.receive()?;
                // What was read counts only if the file is unchanged. A change would also explain
                // a failure to read it.
                let unchanged = hold.files()?.check(request.cookie).map_err(explain);
                Ok(Some(match verdict {
                    Verdict::Denied => return Ok(None),
                    Verdict::Failed(why) => unchanged.and(Err(anyhow!(why))),
                    // A JIT writes its code cache all the time.
                    Verdict::NotElf if request.flags & cookie::WRITABLE != 0 => Ok(Finding::NotElf),
                    Verdict::NotElf => unchanged.map(|()| Finding::NotElf),
                    Verdict::Elf(contents, bytes) => {
                        let first = unchanged.and_then(|()| self.admit(request, contents, bytes));
                        link.send(&matches!(first, Ok(None)))?;
                        match first {
                            Ok(None) => Ok(Finding::New(Arc::new(link.receive()?), Vec::new())),
                            Ok(Some(first)) => Ok(Finding::Same(first)),
                            Err(error) => Err(error),
                        }
                    }
                }))
            })?;
            if let Some(finding) = finding {
                return finding;
            }
        }
        bail!("neither its owner nor the user who ran it may read it; make it readable")
    }

    /// Returns the row of an earlier file with these `contents`, or else makes room for a new image.
    fn admit(
        &self,
        request: &FileRequest,
        contents: Option<Contents>,
        bytes: usize,
    ) -> Result<Option<FileId>> {
        let key = contents.map(|it| (request.account, request.path.clone(), it));
        let mut known = lock(&self.known);
        if let Some(&first) = key.as_ref().and_then(|key| known.get(key)) {
            return Ok(Some(first));
        }
        self.charge(request, bytes)?;
        known.extend(key.map(|key| (key, request.file)));
        Ok(None)
    }

    fn charge(&self, request: &FileRequest, bytes: usize) -> Result<()> {
        ensure!(
            bytes <= MAX_MESSAGE_BYTES,
            "its symbols and unwind rules take over 512 MiB"
        );
        let mut budget = lock(&self.budget);
        ensure!(
            budget.allows(request.account, bytes),
            "the symbols of its owner's files have used up their share of the recorder's memory; \
             record fewer programs, or for less long"
        );
        budget.charge(request.account, bytes);
        Ok(())
    }

    /// Completes a stripped image with its debug file, if there is one. The search is made by the
    /// user who ran the file, unless our own user has named directories for it.
    fn add_debug_file(&self, request: &FileRequest, image: Arc<Image>) -> Finding {
        let name = request.path.rsplit_str("/").next().unwrap_or_default();
        let is_old = self.old_devices.contains(&request.device);
        let wanted = Request::AddDebugFile(Stripped {
            path: if is_old { &request.path } else { name }.into(),
            build_id: image.build_id().into(),
            stamp: image.stamp(),
            symbol_dirs: self.symbol_dirs.iter().map(Into::into).collect(),
            trusted: [0, request.account, self.caller.uid],
        });
        let is_ours = !self.symbol_dirs.is_empty();
        let user = if is_ours { own_user() } else { request.opener };
        let mut warnings = Vec::new();
        let completed = self.ask(request.lane(Step::Search), user, |link| {
            link.send(&wanted)?;
            let is_found: bool;
            (warnings, is_found) = link.receive()?;
            if !is_found {
                return Ok(None);
            }
            link.send(&*image)?;
            link.receive::<Result<Image, String>>().map(Some)
        });
        let completed = completed.and_then(|completed| {
            let completed = completed.transpose().map_err(anyhow::Error::msg)?;
            let bytes = completed.as_ref().map_or(0, message_bytes);
            self.charge(request, bytes.saturating_sub(message_bytes(&*image)))?;
            Ok(completed)
        });
        let completed = completed.unwrap_or_else(|error| {
            let path = &request.path;
            warnings.push(format!("the debug file of {path} is not used: {error:#}"));
            None
        });
        Finding::New(completed.map_or(image, Arc::new), warnings)
    }

    /// Queues a copy for the cache, which keeps `hold` until it is made.
    fn copy(self: &Arc<Self>, request: &FileRequest, image: &Image, hold: Hold) {
        let original = Original::of(&request.path, image);
        let (Some(mut original), Some(root), Some(lanes)) =
            (original, self.cache.clone(), self.lanes.upgrade())
        else {
            return;
        };
        if self.waiting_copies.load(Relaxed) >= MAX_WAITING_COPIES {
            return;
        }
        self.waiting_copies.fetch_add(1, Relaxed);
        original.may_follow_path = self.old_devices.contains(&request.device);
        // Copies have an account of their own, because names must not wait for them.
        let (account, resource, shared) = (UNUSED_USER.uid, request.device, Arc::clone(self));
        lanes.run(Lane { account, resource }, move || {
            let _ = shared.copiers.ask(shared.caller, |link| {
                let file = hold.located.as_ref().map(File::as_fd);
                link.send_with(&(root.as_os_str(), original), file)?;
                link.receive::<()>()
            });
            drop(hold);
            shared.waiting_copies.fetch_sub(1, Relaxed);
        });
    }
}

fn explain(error: io::Error) -> anyhow::Error {
    const REMEDY: &str = "to name it, keep the file unchanged for a moment after it has run";
    match error.raw_os_error() {
        Some(libc::ESTALE) => anyhow!("it was rewritten right after it ran; {REMEDY}"),
        Some(libc::ENOENT) => anyhow!("it was unmounted before it had been read; {REMEDY}"),
        _ => error.into(),
    }
}
