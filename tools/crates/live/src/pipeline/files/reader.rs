// SPDX-License-Identifier: MIT OR Apache-2.0

//! Has helpers read the symbols and unwind rules of sampled files, and copy the files to the cache.
//!
//! A file takes up to three steps: it is read, its debug file is searched for, and it is copied.
//! Each step has strands of its own, for each device and user, so a step that hangs holds up only the
//! same step of the same user's files on the same device.

use super::budget::Budget;
use super::jobs::{COPY, Contents, READ, Request, Stripped, Verdict};
use crate::CookieFiles;
use anyhow::{Result, anyhow, bail, ensure};
use oxprof_abi::cookie;
use oxprof_helper::{Link, MAX_MESSAGE_BYTES, Pool, Strand, Strands, UNUSED_USER, User};
use oxprof_helper::{lock, message_bytes, own_user};
use oxprof_host::{machine, sudo};
use oxprof_profile::{BString, ByteSlice, Cookie};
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
/// For how long after a time-out the other files of the same strand fail at once.
const PAUSE: Duration = Duration::from_secs(30);

/// The reason for a file that has not been read in time.
pub const STALLED: &str = "it could not be read in time; check its file system";

/// The user who ran `sudo`, or else our own. The cache belongs to this user.
pub fn caller() -> User {
    let caller = sudo::caller().map(|(uid, gid)| (uid.as_raw(), gid.as_raw()));
    caller.map_or_else(own_user, |(uid, gid)| User { uid, gid })
}

/// A file that is to be read.
pub struct FileRequest {
    pub cookie: Cookie,
    /// The user who answers for the file: its owner, unless a FUSE server claims that.
    pub account: u32,
    /// Whether the file's steps begin only when they are asked for, and not one after the other.
    pub may_wait: bool,
    path: BString,
    flags: u64,
    device: u64,
    opener: User,
    owner: User,
}

impl FileRequest {
    pub fn new(record: &CookieRecord<'_>) -> Self {
        let is_fuse = record.flags & cookie::FUSE != 0;
        let owner = if is_fuse { record.opener } else { record.owner };
        Self {
            cookie: record.cookie,
            account: owner.uid,
            may_wait: false,
            path: record.path.into(),
            flags: record.flags,
            device: record.device,
            opener: record.opener,
            owner,
        }
    }

    /// The strand in which a helper of `user` takes `step`. A user can stop a helper of their own, so
    /// such a step counts against that user.
    fn strand(&self, step: Step, user: User) -> Strand {
        Strand {
            account: if user == UNUSED_USER {
                self.account
            } else {
                user.uid
            },
            resource: (self.device << 1) | step as u64,
        }
    }

    /// Who tries to read the file, from the least privileged on. A user's FUSE mount, for example, is
    /// closed to everybody else, and even to root.
    fn readers(&self) -> Vec<User> {
        let mut readers = vec![UNUSED_USER, self.opener, self.owner];
        readers.dedup();
        readers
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
    /// The same file as that of this earlier cookie.
    Same(Cookie),
    /// A file that holds code but is not an ELF file, such as a JIT's code cache.
    NotElf,
}

/// A request with its result.
pub type Reply = (Arc<FileRequest>, Result<Finding>);

/// The producer's hold on a cookie's file. Dropping this releases the cookie.
struct Hold {
    /// The reference is weak, so that a thread that hangs does not keep the producer busy.
    files: Weak<dyn CookieFiles>,
    cookie: Cookie,
}

impl Hold {
    fn files(&self) -> io::Result<Arc<dyn CookieFiles>> {
        Ok(self.files.upgrade().ok_or(ErrorKind::NotConnected)?)
    }

    /// The descriptor keeps the file system active, so it is kept only while a helper uses it.
    fn locate(&self) -> Result<File> {
        self.files()?.locate(self.cookie).map_err(explain)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let _ = self.files().map(|files| files.release(self.cookie));
    }
}

/// What the threads share.
struct Shared {
    files: Weak<dyn CookieFiles>,
    strands: Weak<Strands>,
    replies: Sender<Reply>,
    readers: Pool,
    copiers: Pool,
    cache: Option<PathBuf>,
    caller: User,
    symbol_dirs: Vec<PathBuf>,
    /// The devices that were mounted when the run began. No path is followed to a file on another
    /// device, because the program that has mounted it may be about to unmount it.
    old_devices: Vec<u64>,
    /// The first cookie of each version of each file that has been read, by its account and path.
    known: Mutex<FxHashMap<(u32, BString, Contents), Cookie>>,
    budget: Mutex<Budget>,
    /// When each strand last timed out.
    timeouts: Mutex<std::collections::BTreeMap<Strand, Instant>>,
    waiting_copies: AtomicUsize,
}

/// Reads sampled files in the background.
///
/// The thread that drains the producer only sends requests, and picks up the replies later.
pub struct FileReader {
    shared: Arc<Shared>,
    /// The tasks refer to this weakly, so that dropping the reader discards them.
    _strands: Arc<Strands>,
    pub replies: Receiver<Reply>,
    /// Keeps the files within reach for as long as the reader lives.
    files: Arc<dyn CookieFiles>,
}

impl FileReader {
    /// `cache` is the directory of the cache, if files are to be copied there.
    pub fn new(
        files: Arc<dyn CookieFiles>,
        cache: Option<PathBuf>,
        symbol_dirs: Vec<PathBuf>,
    ) -> Self {
        let (strands, (sender, replies)) = (Arc::default(), mpsc::channel());
        let shared = Arc::new(Shared {
            files: Arc::downgrade(&files),
            strands: Arc::downgrade(&strands),
            replies: sender,
            readers: Pool::new(&READ),
            copiers: Pool::new(&COPY),
            cache,
            caller: caller(),
            symbol_dirs,
            old_devices: machine::mounted_devices(),
            known: Mutex::default(),
            budget: Mutex::new(Budget::new(MAX_IMAGE_BYTES)),
            timeouts: Mutex::default(),
            waiting_copies: AtomicUsize::new(0),
        });
        Self {
            shared,
            _strands: strands,
            replies,
            files,
        }
    }

    /// Starts the helpers that the first file will need, so that a command need not compete with that.
    pub fn prepare(&self) {
        let shared = &self.shared;
        // This helper has the lowest priority, and on a busy machine its reply would take long.
        if shared.cache.is_some() && machine::has_spare_cpu() {
            let _ = shared.copiers.ask(shared.caller, |link| {
                link.send(&None::<()>)?;
                link.receive::<()>()
            });
        }
        let _ = (shared.readers).ask(UNUSED_USER, |link| {
            link.send(&Request::Greet)?;
            link.receive::<()>()
        });
    }

    pub fn request(&self, request: FileRequest) {
        self.request_from(request, self.shared.files.clone());
    }

    /// Like [`Self::request`], for a cookie whose file `files` has instead of the producer.
    pub fn request_from(&self, request: FileRequest, files: Weak<dyn CookieFiles>) {
        let hold = Hold {
            files,
            cookie: request.cookie,
        };
        Arc::clone(&self.shared).begin(Arc::new(request), hold, 0);
    }

    /// Has the debug file of a stripped `image` searched for, if its request [may wait](FileRequest::may_wait).
    pub fn search(&self, request: Arc<FileRequest>, image: Arc<Image>) {
        Arc::clone(&self.shared).search(request, image);
    }

    /// Has the producer forget `cookies`, which are sorted. Their files are read afresh if they come
    /// back under new cookies.
    pub fn retire(&self, cookies: &[Cookie]) -> io::Result<()> {
        self.files.forget(cookies)?;
        lock(&self.shared.known).retain(|_, first| cookies.binary_search(first).is_err());
        Ok(())
    }

    /// How many bytes the images take.
    pub fn bytes(&self) -> usize {
        lock(&self.shared.budget).total()
    }

    /// Notes that an image of the user `account` is no longer kept.
    pub fn refund(&self, account: u32, image: &Image) {
        lock(&self.shared.budget).refund(account, message_bytes(image));
    }

    /// Whether any file has yet to be copied to the cache.
    pub fn is_copying(&self) -> bool {
        self.shared.waiting_copies.load(Relaxed) > 0
    }
}

impl Shared {
    fn run(&self, strand: Strand, task: impl FnOnce() + Send + 'static) {
        if let Some(strands) = self.strands.upgrade() {
            strands.run(strand, task);
        }
    }

    /// Has a file read by the reader with the index `attempt`, or else by a later one.
    fn begin(self: Arc<Self>, request: Arc<FileRequest>, hold: Hold, attempt: usize) {
        let readers = request.readers();
        let (user, is_last) = (readers[attempt], attempt + 1 == readers.len());
        Arc::clone(&self).run(request.strand(Step::Read, user), move || {
            let finding = match self.read(&request, &hold, user) {
                Ok(Some(finding)) => Ok(finding),
                Ok(None) if is_last => Err(anyhow!(
                    "neither its owner nor the user who ran it may read it; make it readable"
                )),
                // Whatever a user does to their own helper must not spoil the file for others.
                Err(error) if is_last || user == UNUSED_USER => Err(error),
                _ => return self.begin(request, hold, attempt + 1),
            };
            self.go_on(request, hold, finding);
        });
    }

    /// Reports what a file has turned out to be, and begins its further steps.
    fn go_on(self: Arc<Self>, request: Arc<FileRequest>, hold: Hold, finding: Result<Finding>) {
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
        if !request.may_wait {
            self.search(request, image);
        }
    }

    fn search(self: Arc<Self>, request: Arc<FileRequest>, image: Arc<Image>) {
        let user = match request.account {
            _ if !self.symbol_dirs.is_empty() => own_user(),
            // Everybody runs root's files, so their names must not depend on one user's helper.
            0 if request.opener.uid != 0 => UNUSED_USER,
            _ => request.opener,
        };
        Arc::clone(&self).run(request.strand(Step::Search, user), move || {
            let finding = self.add_debug_file(&request, image, user);
            let _ = self.replies.send((request, Ok(finding)));
        });
    }

    /// Runs `exchange` with a helper of `user`, unless `strand` has just timed out.
    fn ask<T>(
        &self,
        strand: Strand,
        user: User,
        exchange: impl FnOnce(&mut Link) -> io::Result<T>,
    ) -> Result<T> {
        let timeout = lock(&self.timeouts).get(&strand).copied();
        ensure!(timeout.is_none_or(|it| it.elapsed() > PAUSE), STALLED);
        match self.readers.ask(user, exchange) {
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                lock(&self.timeouts).insert(strand, Instant::now());
                bail!(STALLED)
            }
            result => Ok(result?),
        }
    }

    /// Has a helper of `user` read the file. Returns `None` if that user may not.
    fn read(&self, request: &FileRequest, hold: &Hold, user: User) -> Result<Option<Finding>> {
        // A file that keeps changing has thousands of cookies, and reading it for each would hold up the
        // other files of its strand.
        if request.flags & cookie::WRITABLE == 0 {
            hold.files()?.check(request.cookie).map_err(explain)?;
        }
        let located = hold.locate()?;
        self.ask(request.strand(Step::Read, user), user, |link| {
            link.send_with(&Request::Read, Some(located.as_fd()))?;
            drop(located);
            let verdict = link.receive()?;
            // What was read counts only if the file is unchanged. A change would also explain a
            // failure to read it.
            let unchanged = hold.files()?.check(request.cookie).map_err(explain);
            let finding = match verdict {
                Verdict::Denied => return Ok(Ok(None)),
                Verdict::Failed(why) => unchanged.and(Err(anyhow!(why))),
                // A JIT writes its code cache all the time.
                Verdict::NotElf if request.flags & cookie::WRITABLE != 0 => Ok(Finding::NotElf),
                Verdict::NotElf => unchanged.map(|()| Finding::NotElf),
                Verdict::Elf(contents, bytes) => {
                    let key = contents.map(|it| (request.account, request.path.clone(), it));
                    let first = key
                        .as_ref()
                        .and_then(|it| lock(&self.known).get(it).copied());
                    let first = unchanged.and_then(|()| match first {
                        Some(_) => Ok(first),
                        None => self.charge(request, bytes).map(|()| None),
                    });
                    link.send(&matches!(first, Ok(None)))?;
                    match first {
                        Ok(None) => {
                            let image = Arc::new(link.receive()?);
                            lock(&self.known).extend(key.map(|key| (key, request.cookie)));
                            Ok(Finding::New(image, Vec::new()))
                        }
                        Ok(Some(first)) => Ok(Finding::Same(first)),
                        Err(error) => Err(error),
                    }
                }
            };
            Ok(finding.map(Some))
        })?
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

    /// Has a helper of `user` complete a stripped image with its debug file, if there is one.
    fn add_debug_file(&self, request: &FileRequest, image: Arc<Image>, user: User) -> Finding {
        let name = request.path.rsplit_str("/").next().unwrap_or_default();
        let is_old = self.old_devices.contains(&request.device);
        let wanted = Request::AddDebugFile(Stripped {
            code_sum: image.code_sum(),
            path: if is_old { &request.path } else { name }.into(),
            build_id: image.build_id().into(),
            stamp: image.stamp(),
            symbol_dirs: self.symbol_dirs.iter().map(Into::into).collect(),
            trusted: [0, request.account, self.caller.uid],
        });
        let mut warnings = Vec::new();
        let completed = self.ask(request.strand(Step::Search, user), user, |link| {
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
        let (Some(mut original), Some(root)) = (original, self.cache.clone()) else {
            return;
        };
        if self.waiting_copies.load(Relaxed) >= MAX_WAITING_COPIES {
            return;
        }
        self.waiting_copies.fetch_add(1, Relaxed);
        original.may_follow_path = self.old_devices.contains(&request.device);
        // Copies have an account of their own, because names must not wait for them.
        let (account, resource, shared) = (UNUSED_USER.uid, request.device, Arc::clone(self));
        self.run(Strand { account, resource }, move || {
            if let Ok(located) = hold.locate() {
                let _ = shared.copiers.ask(shared.caller, |link| {
                    link.send_with(&Some((root.as_os_str(), original)), Some(located.as_fd()))?;
                    drop(located);
                    link.receive::<()>()
                });
            }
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
