// SPDX-License-Identifier: MIT OR Apache-2.0

//! Takes what naming needs from the files behind cookies, on threads that may block.

use anyhow::{Result, anyhow};
use oxprof_abi::ioctl;
use oxprof_profile::{BString, FileId, FileStamp};
use oxprof_symbols::{Cache, Elf, Image, Search};
use rustc_hash::FxHashMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// So that a file system that hangs does not keep other files from being named.
const MAX_THREADS: usize = 4;
/// How long a file that is no longer needed is waited for.
const PATIENCE: Duration = Duration::from_millis(200);
/// The largest file without a build ID that is read whole, to recognise it under another cookie.
const MAX_SUMMED_BYTES: u64 = 64 << 20;

/// What lends out the files behind cookies: the driver's stream.
pub trait Lender: Send + Sync {
    /// Opens the file, or fails with `ESTALE` if its contents have changed.
    fn open(&self, cookie: u32) -> io::Result<File>;
    /// Fails with `ESTALE` if its contents have changed.
    fn check(&self, cookie: u32) -> io::Result<()>;
    /// Lets go of the file.
    fn release(&self, cookie: u32);
    /// Takes an unwind table, laid out as [`ioctl::LOAD_TABLE`] says.
    fn load_table(&self, _words: &[u64]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

fn request(stream: &File, request: u32, cookie: u32) -> io::Result<libc::c_int> {
    // SAFETY: these requests take a number, and touch none of our memory.
    match unsafe {
        libc::ioctl(
            stream.as_raw_fd(),
            request as _,
            libc::c_ulong::from(cookie),
        )
    } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

impl Lender for File {
    fn open(&self, cookie: u32) -> io::Result<File> {
        let fd = request(self, ioctl::OPEN_COOKIE, cookie)?;
        // SAFETY: the request returns a new descriptor, which nothing else owns.
        Ok(unsafe { File::from_raw_fd(fd) })
    }

    fn check(&self, cookie: u32) -> io::Result<()> {
        request(self, ioctl::CHECK_COOKIE, cookie).map(drop)
    }

    fn release(&self, cookie: u32) {
        // It fails only if there is nothing to let go of.
        let _ = request(self, ioctl::RELEASE_COOKIE, cookie);
    }

    fn load_table(&self, words: &[u64]) -> io::Result<()> {
        // SAFETY: the request only reads our memory, and fails where it cannot.
        match unsafe { libc::ioctl(self.as_raw_fd(), ioctl::LOAD_TABLE as _, words.as_ptr()) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }
}

/// A cookie whose file is wanted.
pub(crate) struct Wanted {
    pub cookie: u32,
    /// The row that the cookie was given.
    pub file: FileId,
    pub path: BString,
}

/// What a cookie's file turned out to be.
pub(crate) enum Finding {
    /// A new file, and the warnings about its debug file.
    New(Arc<Image>, Vec<String>),
    /// The same as the file of an earlier cookie.
    Same(FileId),
    /// Code, but not in an ELF file.
    NotElf,
}

pub(crate) type Answer = (Wanted, Result<Finding>);

/// Tells the versions of the file at one path apart.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Contents {
    /// With the size, as stripping keeps a build ID.
    Build(Vec<u8>, u64),
    Summed(FileStamp, u32),
}

struct Shared {
    lender: Arc<dyn Lender>,
    wanted: Mutex<Receiver<Wanted>>,
    answers: Sender<Answer>,
    cache: Option<Mutex<Cache>>,
    /// Where debug files are looked for, besides the usual places.
    symbol_dirs: Mutex<Vec<PathBuf>>,
    known: Mutex<FxHashMap<(BString, Contents), FileId>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) struct Opener {
    shared: Arc<Shared>,
    wanted: Sender<Wanted>,
    answers: Receiver<Answer>,
    threads: Vec<std::thread::JoinHandle<()>>,
    /// The cookies that have been asked for and not answered.
    pub waiting: usize,
}

impl Opener {
    pub fn new(lender: Arc<dyn Lender>, cache: Option<Cache>) -> Self {
        let (wanted, wanted_end) = mpsc::channel();
        let (answers_end, answers) = mpsc::channel();
        let shared = Arc::new(Shared {
            lender,
            wanted: Mutex::new(wanted_end),
            answers: answers_end,
            cache: cache.map(Mutex::new),
            symbol_dirs: Mutex::default(),
            known: Mutex::default(),
        });
        Self {
            shared,
            wanted,
            answers,
            threads: Vec::new(),
            waiting: 0,
        }
    }

    pub fn set_symbol_dirs(&self, dirs: Vec<PathBuf>) {
        *lock(&self.shared.symbol_dirs) = dirs;
    }

    pub fn ask(&mut self, wanted: Wanted) {
        self.waiting += 1;
        // `shared` keeps the other end open.
        let _ = self.wanted.send(wanted);
        if self.threads.len() < self.waiting.min(MAX_THREADS) {
            let shared = Arc::clone(&self.shared);
            let thread = std::thread::Builder::new().name("oxprof-files".into());
            self.threads.extend(thread.spawn(move || shared.serve()));
        }
    }

    /// The next answer, if one comes within `patience`.
    pub fn answer(&mut self, patience: Duration) -> Option<Answer> {
        if self.waiting == 0 {
            return None;
        }
        let answer = self.answers.recv_timeout(patience).ok()?;
        self.waiting -= 1;
        Some(answer)
    }
}

impl Drop for Opener {
    /// Waits for the threads to let go of the stream, so that the driver is free again.
    fn drop(&mut self) {
        while self.answer(PATIENCE).is_some() {}
        self.wanted = mpsc::channel().0;
        if self.waiting == 0 {
            self.threads
                .drain(..)
                .for_each(|thread| drop(thread.join()));
        }
    }
}

impl Shared {
    fn serve(&self) {
        let next = || lock(&self.wanted).recv();
        while let Ok(wanted) = next() {
            let read = self.read(&wanted);
            self.lender.release(wanted.cookie);
            let finding = read.map(|read| match read {
                Ok((image, contents)) => self.enter(&wanted, image, contents),
                Err(finding) => finding,
            });
            let _ = self.answers.send((wanted, finding));
        }
    }

    /// The file's image, or why none is needed.
    fn read(&self, wanted: &Wanted) -> Result<Result<(Image, Option<Contents>), Finding>> {
        let mut file = self.lender.open(wanted.cookie).map_err(explain)?;
        let mut magic = [0; 4];
        if file.read_exact(&mut magic).is_err() || magic != *b"\x7fELF" {
            self.lender.check(wanted.cookie).map_err(explain)?;
            return Ok(Err(Finding::NotElf));
        }
        let read = contents(&file).and_then(|contents| {
            let key = contents.clone().map(|it| (wanted.path.clone(), it));
            match key.and_then(|key| lock(&self.known).get(&key).copied()) {
                Some(same) => Ok(Err(Finding::Same(same))),
                None => Ok(Ok((Image::read(&file)?, contents))),
            }
        });
        // A change explains any other failure, so it is asked about first.
        self.lender.check(wanted.cookie).map_err(explain)?;
        if let (Ok(Ok((image, _))), Some(cache)) = (&read, &self.cache) {
            lock(cache).keep(&wanted.path, &file, image);
        }
        read
    }

    fn enter(&self, wanted: &Wanted, mut image: Image, contents: Option<Contents>) -> Finding {
        if let Some(contents) = contents {
            let mut known = lock(&self.known);
            let key = (wanted.path.clone(), contents);
            let first = *known.entry(key).or_insert(wanted.file);
            if first != wanted.file {
                return Finding::Same(first);
            }
        }
        let mut warnings = Vec::new();
        if image.is_stripped() {
            // No server is asked: other files would wait, and could change meanwhile.
            let search = Search {
                symbol_dirs: lock(&self.symbol_dirs).clone(),
                debuginfod: false,
            };
            let found = search.find_symbols(&oxprof_profile::File {
                path: wanted.path.clone(),
                build_id: image.build_id().to_vec(),
                stamp: image.stamp(),
                ..Default::default()
            });
            warnings = found.warnings;
            if let Some((path, debug)) = found.debug {
                let failure = image.add_debug_file(&debug).err();
                warnings.extend(failure.map(|error| format!("{}: {error:#}", path.display())));
            }
        }
        Finding::New(Arc::new(image), warnings)
    }
}

/// Identifies an ELF file whose magic has been read.
fn contents(mut file: &File) -> Result<Option<Contents>> {
    let stamp = oxprof_symbols::stamp(&file.metadata()?);
    let elf = Elf::new(file.try_clone()?)?;
    if !elf.build_id().is_empty() {
        return Ok(Some(Contents::Build(elf.build_id().to_vec(), stamp.size)));
    }
    if stamp.size > MAX_SUMMED_BYTES {
        return Ok(None);
    }
    let (mut sum, mut piece) = (crc32fast::Hasher::new(), vec![0; 1 << 16]);
    while let read @ 1.. = file.read(&mut piece)? {
        sum.update(&piece[..read]);
    }
    Ok(Some(Contents::Summed(stamp, sum.finalize())))
}

fn explain(error: io::Error) -> anyhow::Error {
    match error.raw_os_error() {
        Some(libc::ESTALE) => anyhow!("it was rewritten right after it ran"),
        _ => error.into(),
    }
}
