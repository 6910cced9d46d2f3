// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the jitdump and the perf map of a process, and decides whether to trust them.
//!
//! Paths and process IDs are taken as the process sees them, through `/proc/PID/root`, so a process
//! in a container needs no special handling while it runs.

use crate::clock;
use oxprof_host::maps::{self, Mapping};
use oxprof_host::path::{Identity, identity, locate, locate_cached, locate_inside, path_of};
use oxprof_host::process::ProcDir;
use oxprof_profile::{ByteSlice, Runtime};
use rustix::fs::{CWD, OFlags};
use std::fs::{self, File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// How many of a process's descriptors are searched for its perf map. A JIT opens its map early.
const MAX_DESCRIPTORS: usize = 4096;

/// Decides whether a perf map or jitdump file with these `metadata` may name a process's code.
///
/// Anyone can create such a file in `/tmp`, so the file is trusted only if it belongs to root or
/// to one of `users`, the users that the process has run as. The error says why the file is
/// refused, in words that follow the file's path.
pub fn check_owner(metadata: &Metadata, users: &[u32]) -> Result<(), String> {
    let user = metadata.uid();
    if !metadata.is_file() {
        Err("is a link or a special file".into())
    } else if user != 0 && !users.contains(&user) {
        Err(format!(
            "belongs to user {user}, who is neither the process's user nor root"
        ))
    } else {
        Ok(())
    }
}

/// Lists the jitdumps in `text`, the contents of `/proc/PID/maps`, each with the process ID in its
/// name. A JIT maps its jitdump so that profilers can find the file in this way.
pub fn mapped_dumps(text: &[u8]) -> impl Iterator<Item = (Mapping<'_>, u32)> {
    maps::parse(text).filter_map(|mapping| {
        let (_, pid) = (mapping.path.strip_suffix(b".dump")?).rsplit_once_str("/jit-")?;
        Some((mapping, pid.to_str().ok()?.parse().ok()?))
    })
}

/// A perf map or jitdump that has passed [`check_owner`] and is open for reading.
pub struct Opened {
    pub file: File,
    /// The file's device and inode.
    pub identity: Identity,
    /// The file's path as the process sees it.
    pub path: PathBuf,
    /// The file is named after another process, and this process got its mapping through a fork.
    pub is_inherited: bool,
}

/// Searches for the files of one process.
///
/// A finder remembers what the search needs: the process's `/proc` directory, its ID inside its PID
/// namespace, and the users that it has run as. The search can be repeated, because a JIT may
/// create its files at any time. The finder also keeps the reason for a failure, for the warning
/// about unnamed frames.
pub struct Finder {
    /// The process's `/proc` directory. `None` if the process had exited before the finder was
    /// made, or once its files have been read to the end.
    pub process: Option<ProcDir>,
    /// The process's ID in its own PID namespace, which is the ID in the names of its files.
    pub inner_pid: u32,
    /// The kind of JIT, judged by the process's name and its mappings.
    pub runtime: Runtime,
    /// The path of the last file that was refused, and the reason.
    pub refusal: Option<String>,
    /// The process ran in a container and exited before a search, so its root directory could not
    /// be reached.
    pub is_out_of_reach: bool,
    /// The directory of a jitdump that the process or its parent has mapped. A search tries this
    /// directory first when no jitdump is mapped.
    pub dump_directory: Option<PathBuf>,
    start_time: u64,
    /// The process is in our PID namespace. A file under our own root that is named after its ID is
    /// then really its file.
    is_local: bool,
    /// The user IDs that the process has been seen with.
    users: Vec<u32>,
}

impl Finder {
    /// Makes a finder for the process `pid` that was created at `start_time`. For a parent that was
    /// never sampled itself, `inner_pid` is `None` and `name` is empty. `user` is the ID with which
    /// the process was sampled.
    pub fn new(pid: u32, start_time: u64, inner_pid: Option<u32>, name: &[u8], user: u32) -> Self {
        let process = ProcDir::open_exactly(pid, start_time);
        let status = process.as_ref().and_then(ProcDir::status);
        let inner_pid = inner_pid.or(status.as_ref().map(|status| status.inner_pid));
        let is_local = inner_pid.is_none_or(|inner| inner == pid);
        Self {
            is_out_of_reach: process.is_none() && !is_local,
            process,
            inner_pid: inner_pid.unwrap_or(pid),
            runtime: Runtime::of_paths([name]).unwrap_or(Runtime::Other),
            refusal: None,
            dump_directory: None,
            start_time,
            is_local,
            users: status.map_or(vec![user], |it| it.uids),
        }
    }

    /// Locates the process's root directory. If that fails, as after an exit, our own stands in,
    /// provided that the process was in our PID namespace.
    fn root(&self) -> Option<File> {
        let theirs = self.process.as_ref().and_then(|it| it.locate("root").ok());
        theirs.or_else(|| self.is_local.then(|| locate(CWD, "/").ok())?)
    }

    /// Opens the process's perf map. The map may have been left by an earlier process with the same
    /// ID; see [`Self::stale_bytes`].
    pub fn map(&mut self) -> Option<Opened> {
        let path = format!("/tmp/perf-{}.map", self.inner_pid);
        let file = locate_inside(self.root()?, &path).ok()?;
        self.open(&file, path.as_ref())
    }

    /// Returns how many bytes at the start of `map`, which has just been opened, may have been
    /// written by an earlier process or an earlier program of this one. `exec_time` is the time of
    /// the process's latest exec, or 0.
    ///
    /// Nothing in a map marks where one writer stopped and the next began to append. So all that an
    /// older file holds is suspect, unless the process can be seen to have rewritten the file.
    pub fn stale_bytes(&mut self, map: &Opened, exec_time: u64) -> u64 {
        let Ok(stat) = map.file.metadata() else {
            return u64::MAX;
        };
        // A file's age includes the time that the machine was suspended, so the process's must too.
        let age = match self.process.as_ref().and_then(ProcDir::stat) {
            Some(process) => clock::since_boot().saturating_sub(process.start),
            None => clock::now().saturating_sub(self.start_time),
        };
        let file_age = stat.created().ok().and_then(|time| time.elapsed().ok());
        let is_older = file_age.is_none_or(|it| it.as_nanos() > (age + clock::STAMP_ERROR).into());
        let modified = clock::modified(&stat);
        let spans_exec =
            (clock::created(&map.file) + clock::STAMP_ERROR..modified).contains(&exec_time);
        // A position does not show that the writer began at 0, as it may have sought the end. Node is
        // known to empty its map.
        let is_rewritten = || {
            self.runtime == Runtime::Node && self.written_from_start(&map.file) >= Some(stat.len())
        };
        if !(is_older || spans_exec) || is_rewritten() {
            return 0;
        }
        if stat.len() > 0 && modified + clock::STAMP_ERROR >= self.start_time {
            self.refusal = Some(format!(
                "{} may begin with the lines of an earlier program; delete it before the JIT starts",
                map.path.display()
            ));
        }
        stat.len()
    }

    /// Returns the position of the descriptor through which the process writes `file` without
    /// appending. Such a writer begins at the start of the file, so the bytes up to that position
    /// are its own.
    fn written_from_start(&self, file: &File) -> Option<u64> {
        let process = self.process.as_ref()?;
        // Paths are compared, because a `stat` of the process's other files could block.
        let path = fs::read_link(path_of(file)).ok()?;
        let directory = process.locate("fd").ok()?;
        let descriptors = fs::read_dir(path_of(&directory)).ok()?;
        descriptors
            .take(MAX_DESCRIPTORS)
            .flatten()
            .find_map(|entry| {
                fs::read_link(entry.path()).ok().filter(|it| *it == path)?;
                let info = process.read(&format!("fdinfo/{}", entry.file_name().to_str()?));
                let info = info.to_str().ok()?;
                let number = |key, radix| {
                    let value = info.lines().find_map(|it| it.strip_prefix(key))?;
                    u64::from_str_radix(value.trim(), radix).ok()
                };
                let flags = OFlags::from_bits_retain(number("flags:", 8)? as u32);
                let writes = flags.intersects(OFlags::WRONLY | OFlags::RDWR);
                number("pos:", 10).filter(|_| writes && !flags.contains(OFlags::APPEND))
            })
    }

    /// Opens the process's jitdump.
    ///
    /// A jitdump that the process has mapped is preferred. If there is none, as after an exit, the
    /// search tries [`Self::dump_directory`], `elsewhere`, `/tmp` and the current directory. A file
    /// in those places is skipped if it was last written before the process began.
    pub fn dump(&mut self, elsewhere: Option<&Path>) -> Option<Opened> {
        let maps = self.process.as_ref().map(|it| it.read("maps"));
        let maps = maps.unwrap_or_default();
        let paths = maps::parse(&maps).map(|mapping| mapping.path);
        self.runtime = Runtime::of_paths(paths).unwrap_or(self.runtime);
        let root = self.root();
        self.is_out_of_reach |= root.is_none();
        let root = root?;
        let mapped = mapped_dumps(&maps);
        let best = mapped.min_by_key(|(dump, pid)| (*pid != self.inner_pid, dump.is_deleted));
        if let Some((dump, pid)) = best {
            let path = dump.path.to_path().ok()?;
            self.dump_directory = path.parent().map(Path::to_owned);
            // Following a `map_files` link needs privilege, but leads to the very file that is
            // mapped. Without privilege, the path is used if it still leads to the same inode.
            let link = format!("map_files/{:x}-{:x}", dump.range.start.0, dump.range.end.0);
            let file = self.process.as_ref()?.locate(link).ok().or_else(|| {
                let file = locate_inside(&root, path).ok()?;
                (identity(&file)?.1 == dump.inode).then_some(file)
            })?;
            let mut opened = self.open(&file, path)?;
            opened.is_inherited = pid != self.inner_pid;
            return Some(opened);
        }

        let name = PathBuf::from(format!("jit-{}.dump", self.inner_pid));
        let cwd = self.process.as_ref().and_then(|it| it.locate("cwd").ok());
        // After an exit our own directory stands in for the process's.
        let ours = std::env::current_dir()
            .ok()
            .filter(|_| cwd.is_none() && self.is_local);
        let dump_directory = self.dump_directory.clone();
        let places = [
            dump_directory.as_deref(),
            elsewhere,
            Some(Path::new("/tmp")),
            ours.as_deref(),
        ];
        let elsewhere = places.into_iter().filter_map(|directory| {
            let path = directory?.join(&name);
            Some((locate_inside(&root, &path).ok()?, path))
        });
        // Any process has a current directory, and it may be on a mount that no longer answers.
        let here = std::iter::once_with(|| Some((locate_cached(cwd?, &name).ok()?, name.clone())));
        elsewhere.chain(here.flatten()).find_map(|(file, path)| {
            let written = clock::modified(&file.metadata().ok()?) + clock::STAMP_ERROR;
            (written >= self.start_time).then(|| self.open(&file, &path))?
        })
    }

    /// Checks the owner of a located file and opens the file. A failure is kept in
    /// [`Self::refusal`].
    fn open(&mut self, located: &File, path: &Path) -> Option<Opened> {
        let stat = located.metadata().ok()?;
        // The process may have changed its user since it was first seen, and may have created the
        // file under either user.
        if let Some(status) = self.process.as_ref().and_then(ProcDir::status) {
            self.users.retain(|user| !status.uids.contains(user));
            self.users.extend(status.uids);
        }
        let opened = check_owner(&stat, &self.users).and_then(|()| {
            File::open(path_of(located)).map_err(|error| format!("cannot be opened: {error}"))
        });
        let refuse = |why| self.refusal = Some(format!("{} {why}", path.display()));
        Some(Opened {
            file: opened.map_err(refuse).ok()?,
            identity: (stat.dev(), stat.ino()),
            path: path.into(),
            is_inherited: false,
        })
    }
}
