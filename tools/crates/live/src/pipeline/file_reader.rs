// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads the symbols and unwind rules of sampled files, on background threads.

use crate::CookieFiles;
use anyhow::{Result, anyhow};
use oxprof_profile::{BString, Cookie, FileId, FileStamp};
use oxprof_symbols::{Cache, Image, Search};
use rustc_hash::FxHashMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// There are several threads so that one file system that hangs does not hold up all other files.
const MAX_THREADS: usize = 4;
/// How long dropping the reader waits for each file that is still being read.
const DROP_TIMEOUT: Duration = Duration::from_millis(200);
/// The largest file without a build ID that is read whole, to recognise it under another cookie.
const MAX_SUMMED_BYTES: u64 = 64 << 20;
/// The same limit for a file with a build ID. Most sampled files have one, so this limit is low.
const MAX_SUMMED_BYTES_WITH_ID: u64 = 1 << 20;

/// Asks for the file of a cookie to be read.
pub struct FileRequest {
    pub cookie: Cookie,
    /// The row that the cookie was given in the profile.
    pub file: FileId,
    pub path: BString,
}

/// What a cookie's file turned out to be.
pub enum Finding {
    /// An ELF file that has not been seen before, with the warnings about its debug file.
    New(Arc<Image>, Vec<String>),
    /// The same file as that of an earlier cookie, which has this row.
    Same(FileId),
    /// A file that holds code but is not an ELF file, such as a JIT's code cache.
    NotElf,
}

/// A request with its result.
pub type Reply = (FileRequest, Result<Finding>);

/// Tells the versions of the file at one path apart.
///
/// The build ID is not enough. A file keeps it when it is stripped or patched, or when it is linked
/// again with a static function renamed.
#[derive(PartialEq, Eq, Hash)]
struct Contents {
    /// Another user can forge all the other fields, and in a mount namespace the path too.
    owner: u32,
    build_id: Vec<u8>,
    /// The checksum of the symbol table.
    symbols: u32,
    /// The size and the checksum of the file, unless it is too large to be read whole.
    whole: Option<(u64, u32)>,
    /// The stamp, unless the file has both a build ID and a checksum. Such a file stays the same
    /// file when it is touched or installed again.
    stamp: Option<FileStamp>,
}

/// What the threads share.
struct Shared {
    files: Arc<dyn CookieFiles>,
    requests: Mutex<Receiver<FileRequest>>,
    replies: Sender<Reply>,
    cache: Option<Mutex<Cache>>,
    /// Finds the debug files of stripped files.
    search: Search,
    /// The row of each version of each file that has been read.
    known: Mutex<FxHashMap<(BString, Contents), FileId>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A small pool of threads that read sampled files.
///
/// Reading a file can take long, or hang on a network file system. The thread that drains the
/// producer must not wait for that, or samples would be lost. So it only sends requests, and picks
/// up the replies later. The threads are started as they are needed.
pub struct FileReader {
    shared: Arc<Shared>,
    requests: Sender<FileRequest>,
    replies: Receiver<Reply>,
    threads: Vec<std::thread::JoinHandle<()>>,
    /// How many requests have not been answered.
    pending: usize,
}

impl FileReader {
    pub fn new(
        files: Arc<dyn CookieFiles>,
        cache: Option<Cache>,
        symbol_dirs: Vec<PathBuf>,
    ) -> Self {
        let (requests, request_receiver) = mpsc::channel();
        let (reply_sender, replies) = mpsc::channel();
        let shared = Arc::new(Shared {
            files,
            requests: Mutex::new(request_receiver),
            replies: reply_sender,
            cache: cache.map(Mutex::new),
            // No server is asked: other files would have to wait, and could change meanwhile.
            search: Search {
                symbol_dirs,
                debuginfod: false,
            },
            known: Mutex::default(),
        });
        Self {
            shared,
            requests,
            replies,
            threads: Vec::new(),
            pending: 0,
        }
    }

    /// Asks a background thread to read a file.
    pub fn request(&mut self, request: FileRequest) {
        self.pending += 1;
        // The send cannot fail, because `shared` keeps the receiver.
        let _ = self.requests.send(request);
        if self.threads.len() < self.pending.min(MAX_THREADS) {
            let shared = Arc::clone(&self.shared);
            let thread = std::thread::Builder::new().name("oxprof-files".into());
            self.threads.extend(thread.spawn(move || shared.serve()));
        }
    }

    /// The next reply, if a request is pending and its reply comes within `timeout`.
    pub fn reply(&mut self, timeout: Duration) -> Option<Reply> {
        if self.pending == 0 {
            return None;
        }
        let reply = self.replies.recv_timeout(timeout).ok()?;
        self.pending -= 1;
        Some(reply)
    }
}

impl Drop for FileReader {
    /// Waits for the threads to end, because they keep the producer busy through its files. A
    /// thread that hangs is left behind.
    fn drop(&mut self) {
        while self.reply(DROP_TIMEOUT).is_some() {}
        // Closing the channel ends the threads.
        self.requests = mpsc::channel().0;
        if self.pending == 0 {
            self.threads
                .drain(..)
                .for_each(|thread| drop(thread.join()));
        }
    }
}

impl Shared {
    /// The work of one thread: answers requests until the channel is closed.
    fn serve(&self) {
        let next = || lock(&self.requests).recv();
        while let Ok(request) = next() {
            let read = self.read(&request);
            self.files.release(request.cookie);
            let finding = read.map(|read| match read {
                Ok(image) => self.add_debug_file(&request, image),
                Err(finding) => finding,
            });
            let _ = self.replies.send((request, finding));
        }
    }

    /// Reads the file into an image. The inner error is not a failure: it is the finding for a file
    /// that needs no image.
    fn read(&self, request: &FileRequest) -> Result<Result<Image, Finding>> {
        let mut file = self.files.open(request.cookie).map_err(explain)?;
        let mut magic = [0; 4];
        if file.read_exact(&mut magic).is_err() || magic != *b"\x7fELF" {
            self.files.check(request.cookie).map_err(explain)?;
            return Ok(Err(Finding::NotElf));
        }
        let read = Image::read(&file).and_then(|image| Ok((contents(&file, &image)?, image)));
        // What was read counts only if the file is unchanged. A change would also explain a failure
        // to read it, so the change is reported first.
        self.files.check(request.cookie).map_err(explain)?;
        let (contents, image) = read?;
        if let Some(contents) = contents {
            let key = (request.path.clone(), contents);
            let first = *lock(&self.known).entry(key).or_insert(request.file);
            if first != request.file {
                return Ok(Err(Finding::Same(first)));
            }
        }
        if let Some(cache) = &self.cache {
            lock(cache).keep(&request.path, &file, &image);
        }
        Ok(Ok(image))
    }

    /// Completes a new image: if it is stripped, adds the symbols of its debug file.
    fn add_debug_file(&self, request: &FileRequest, mut image: Image) -> Finding {
        let mut warnings = Vec::new();
        if image.is_stripped() {
            let found = self.search.find_symbols(&oxprof_profile::File {
                path: request.path.clone(),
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

/// Identifies the ELF file of `image`, whose first four bytes have been read. `None` if that would
/// cost too much.
fn contents(mut file: &File, image: &Image) -> Result<Option<Contents>> {
    let (metadata, has_id) = (file.metadata()?, !image.build_id().is_empty());
    let mut whole = None;
    if metadata.len() <= MAX_SUMMED_BYTES_WITH_ID || (!has_id && metadata.len() <= MAX_SUMMED_BYTES)
    {
        let (mut sum, mut piece) = (crc32fast::Hasher::new(), vec![0; 1 << 16]);
        while let read @ 1.. = file.read(&mut piece)? {
            sum.update(&piece[..read]);
        }
        whole = Some((metadata.len(), sum.finalize()));
    }
    Ok((has_id || whole.is_some()).then(|| Contents {
        owner: metadata.uid(),
        build_id: image.build_id().to_vec(),
        symbols: image.symbols_checksum(),
        whole,
        stamp: image.stamp().filter(|_| !has_id || whole.is_none()),
    }))
}

fn explain(error: io::Error) -> anyhow::Error {
    match error.raw_os_error() {
        Some(libc::ESTALE) => anyhow!("it was rewritten right after it ran"),
        _ => error.into(),
    }
}
