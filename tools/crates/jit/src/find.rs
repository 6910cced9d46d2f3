// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the jitdump file and perf map of a process, and decides whether to believe them.

use crate::clock;
use oxprof_host::maps::{self, Mapping};
use oxprof_host::path::{Identity, identity, locate, locate_inside, path_of};
use oxprof_host::process::ProcDir;
use oxprof_profile::{ByteSlice, Runtime};
use rustix::fs::CWD;
use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Decides whether a perf map or jitdump file with these `metadata` may name a process's code.
///
/// Anyone can create such a file in `/tmp`, so the file is believed only if it belongs to root or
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

/// The jitdump files in the text of `/proc/PID/maps`, each with the process ID in its name.
pub fn mapped_dumps(text: &[u8]) -> impl Iterator<Item = (Mapping<'_>, u32)> {
    maps::parse(text).filter_map(|mapping| {
        let (_, pid) = (mapping.path.strip_suffix(b".dump")?).rsplit_once_str("/jit-")?;
        Some((mapping, pid.to_str().ok()?.parse().ok()?))
    })
}

/// A file that may be believed.
pub struct Opened {
    pub file: File,
    pub identity: Identity,
    /// As the process knows it.
    pub path: PathBuf,
    /// It bears another process's ID, and came to this one by a fork.
    pub is_inherited: bool,
}

/// Where one process keeps its files, and whose they must be.
pub struct Finder {
    /// `None` if it had exited before it was looked for.
    pub process: Option<ProcDir>,
    pub inner_pid: u32,
    pub runtime: Runtime,
    /// Why a file was last refused.
    pub refusal: Option<String>,
    /// It had exited before it was last looked for, and its container with it.
    pub is_out_of_reach: bool,
    /// Where it or its parent has had a jitdump file, and so where another is likely to be.
    pub dump_directory: Option<PathBuf>,
    start_time: u64,
    /// It is in our PID namespace, so a file under our root that has its ID is not another's.
    is_local: bool,
    users: Vec<u32>,
}

impl Finder {
    /// `inner_pid` and `name` may be missing for a process that was never sampled itself.
    pub fn new(pid: u32, start_time: u64, inner_pid: Option<u32>, name: &[u8]) -> Self {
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
            users: status.map_or(vec![rustix::process::geteuid().as_raw()], |it| it.uids),
        }
    }

    /// Its `root` or `cwd`, or ours once it is gone.
    fn directory(&self, link: &str, ours: &str) -> Option<File> {
        let theirs = self.process.as_ref().and_then(|it| it.locate(link).ok());
        theirs.or_else(|| self.is_local.then(|| locate(CWD, ours).ok())?)
    }

    /// Its perf map. One that an earlier process left is told by the age of its lines.
    pub fn map(&mut self) -> Option<Opened> {
        let path = format!("/tmp/perf-{}.map", self.inner_pid);
        let file = locate_inside(self.directory("root", "/")?, &path).ok()?;
        self.open(&file, path.as_ref())
    }

    /// Its jitdump file. If it maps none, as after its exit, the usual places and `elsewhere` are
    /// tried.
    pub fn dump(&mut self, elsewhere: Option<&Path>) -> Option<Opened> {
        let maps = self.process.as_ref().map(|it| it.read("maps"));
        let maps = maps.unwrap_or_default();
        let paths = maps::parse(&maps).map(|mapping| mapping.path);
        self.runtime = Runtime::of_paths(paths).unwrap_or(self.runtime);
        let root = self.directory("root", "/");
        self.is_out_of_reach |= root.is_none();
        let root = root?;
        let mapped = mapped_dumps(&maps);
        let best = mapped.min_by_key(|(dump, pid)| (*pid != self.inner_pid, dump.is_deleted));
        if let Some((dump, pid)) = best {
            let path = dump.path.to_path().ok()?;
            self.dump_directory = path.parent().map(Path::to_owned);
            // The link needs privilege, but leads to the very file that is mapped.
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
        let cwd = self.directory("cwd", ".");
        let dump_directory = self.dump_directory.clone();
        let places = [
            (Some(&root), dump_directory.as_deref()),
            (Some(&root), elsewhere),
            (Some(&root), Some(Path::new("/tmp"))),
            (cwd.as_ref(), Some(Path::new(""))),
        ];
        places.into_iter().find_map(|(base, directory)| {
            let path = directory?.join(&name);
            let file = locate_inside(base?, &path).ok()?;
            let written = clock::modified(&file.metadata().ok()?) + clock::STAMP_ERROR;
            (written >= self.start_time).then(|| self.open(&file, &path))?
        })
    }

    fn open(&mut self, located: &File, path: &Path) -> Option<Opened> {
        let stat = located.metadata().ok()?;
        // It may have changed its user since it was first seen, and made the file before or after.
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
