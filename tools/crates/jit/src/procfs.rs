// SPDX-License-Identifier: MIT OR Apache-2.0

//! A living process, as `/proc` shows it, and paths as that process sees them.

use crate::clock::{self, SECOND};
use oxprof_profile::ByteSlice;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat, openat2};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

/// `PF_FORKNOEXEC`.
const FORKED_WITHOUT_EXEC: u64 = 0x40;

/// A directory in `/proc`. It stays that of one process, even if the ID is given to another.
pub struct Proc(OwnedFd);

/// Some of `/proc/PID/stat`.
pub struct Stat {
    pub is_zombie: bool,
    pub parent: u32,
    /// It still runs the program that it was forked from.
    pub is_fork: bool,
    /// In nanoseconds since the boot, suspensions included, rounded down to a clock tick.
    pub start: u64,
}

/// Some of `/proc/PID/status`.
pub struct Status {
    /// Its ID in its own namespace.
    pub inner_pid: u32,
    /// Real, effective, saved and file-system.
    pub uids: Vec<u32>,
    /// Likewise.
    pub gids: Vec<u32>,
    /// Bit `n - 1` is set if it has a handler for signal `n`.
    pub caught: u64,
}

fn tick() -> u64 {
    SECOND / rustix::param::clock_ticks_per_second()
}

/// Names a file without opening it, so a device or a FIFO is not disturbed.
pub fn locate(directory: impl AsFd, path: impl AsRef<Path>) -> io::Result<File> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    Ok(openat(directory, path.as_ref(), flags, Mode::empty())?.into())
}

/// Likewise, but no link leads out of `root`, and a link at the end is not followed at all.
pub fn locate_inside(root: impl AsFd, path: impl AsRef<Path>) -> io::Result<File> {
    let flags = OFlags::PATH | OFlags::CLOEXEC | OFlags::NOFOLLOW;
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    Ok(openat2(root, path.as_ref(), flags, Mode::empty(), resolve)?.into())
}

/// A path that leads to what `file` names, and to nothing else.
pub fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

impl Proc {
    /// Whichever process has this ID now.
    pub fn open(pid: u32) -> io::Result<Self> {
        Ok(Self(locate(CWD, format!("/proc/{pid}"))?.into()))
    }

    /// The process with this ID, if it is the one that began at `start_time`.
    pub fn open_exactly(pid: u32, start_time: u64) -> Option<Self> {
        let process = Self::open(pid).ok()?;
        let possible = start_time.saturating_sub(tick())..=start_time + clock::suspended() + tick();
        possible.contains(&process.stat()?.start).then_some(process)
    }

    pub fn locate(&self, name: impl AsRef<Path>) -> io::Result<File> {
        locate(&self.0, name)
    }

    /// The contents of one of its files; empty if the process is gone.
    pub fn read(&self, name: &str) -> Vec<u8> {
        let mut bytes = Vec::new();
        if let Ok(file) = openat(&self.0, name, OFlags::CLOEXEC, Mode::empty()) {
            let _ = File::from(file).read_to_end(&mut bytes);
        }
        bytes
    }

    pub fn is_alive(&self) -> bool {
        self.stat().is_some_and(|stat| !stat.is_zombie)
    }

    pub fn stat(&self) -> Option<Stat> {
        let text = self.read("stat");
        let fields = text[text.rfind_byte(b')')? + 1..].to_str().ok()?;
        let fields: Vec<_> = fields.split_ascii_whitespace().collect();
        // The manual counts from 1, and the first two fields were cut off.
        let number = |field: usize| fields.get(field - 3)?.parse::<u64>().ok();
        Some(Stat {
            is_zombie: matches!(*fields.first()?, "Z" | "X") && number(20)? <= 1,
            parent: number(4)? as u32,
            is_fork: number(9)? & FORKED_WITHOUT_EXEC != 0,
            start: number(22)? * tick(),
        })
    }

    pub fn status(&self) -> Option<Status> {
        let text = self.read("status");
        let text = text.to_str_lossy();
        let value = |key| text.lines().find_map(|line| line.strip_prefix(key));
        let numbers = |key| -> Option<Vec<u32>> {
            let words = value(key)?.split_ascii_whitespace();
            words.map(|word| word.parse().ok()).collect()
        };
        Some(Status {
            inner_pid: *numbers("NStgid:").or_else(|| numbers("Tgid:"))?.last()?,
            uids: numbers("Uid:").filter(|ids| ids.len() == 4)?,
            gids: numbers("Gid:").filter(|ids| ids.len() == 4)?,
            caught: u64::from_str_radix(value("SigCgt:")?.trim(), 16).ok()?,
        })
    }

    /// What its time namespace adds to `CLOCK_MONOTONIC`.
    pub fn clock_offset(&self) -> Option<i64> {
        let text = String::from_utf8(self.read("timens_offsets")).ok()?;
        let line = text
            .lines()
            .find_map(|line| line.strip_prefix("monotonic"))?;
        let mut numbers = line.split_ascii_whitespace().map(str::parse::<i64>);
        let seconds = numbers.next()?.ok()?.checked_mul(SECOND as i64)?;
        seconds.checked_add(numbers.next()?.ok()?)
    }
}

/// A jitdump file that a process has mapped.
pub struct MappedDump<'a> {
    /// Its link in `/proc/PID`.
    pub link: String,
    pub path: &'a [u8],
    pub inode: u64,
    /// The ID in its name.
    pub pid: u32,
    pub is_deleted: bool,
}

/// The paths in the text of `/proc/PID/maps`.
pub fn mapped_paths(maps: &[u8]) -> impl Iterator<Item = &[u8]> {
    maps.lines().filter_map(|line| {
        let line = line.strip_suffix(b" (deleted)").unwrap_or(line);
        Some(&line[line.find_byte(b'/')?..])
    })
}

/// The jitdump files in the text of `/proc/PID/maps`.
pub fn mapped_dumps(maps: &[u8]) -> impl Iterator<Item = MappedDump<'_>> {
    maps.lines().filter_map(|line| {
        let whole = line.strip_suffix(b" (deleted)");
        let (_, pid) = (whole.unwrap_or(line).strip_suffix(b".dump")?).rsplit_once_str("/jit-")?;
        let mut fields = whole.unwrap_or(line).splitn_str(6, " ");
        let (start, end) = fields.next()?.to_str().ok()?.split_once('-')?;
        let [start, end] = [start, end].map(|address| address.trim_start_matches('0'));
        Some(MappedDump {
            link: format!("map_files/{start}-{end}"),
            inode: fields.nth(3)?.to_str().ok()?.parse().ok()?,
            path: fields.next()?.trim_ascii_start(),
            pid: pid.to_str().ok()?.parse().ok()?,
            is_deleted: whole.is_some(),
        })
    })
}
