// SPDX-License-Identifier: MIT OR Apache-2.0

//! A living process, as its directory in `/proc` shows it.

use crate::clock::{self, SECOND};
use crate::path::locate;
use anyhow::{Context, Result};
use bstr::{BString, ByteSlice};
use oxprof_abi::User;
use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::process::{Pid, PidfdFlags, Resource, getrlimit, pidfd_open, setrlimit};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

/// The kernel's task flag `PF_FORKNOEXEC`.
const FORKED_WITHOUT_EXEC: u64 = 0x40;

/// The open directory `/proc/PID`.
///
/// The directory belongs to one process for good. If that process exits and its ID is given to
/// another, reads fail instead of describing the newcomer. So several reads through one `ProcDir`
/// are always about the same process.
///
/// Most entries can hang for as long as a file system that the process waits for. [`Self::status`]
/// cannot, and is the only read that the recorder's main thread may make.
pub struct ProcDir(OwnedFd);

/// Some fields of `/proc/PID/stat`.
pub struct Stat {
    /// The name of the process's first thread.
    pub name: BString,
    /// Whether all its threads have exited, so that it only waits to be reaped.
    pub is_zombie: bool,
    /// The ID of its parent.
    pub parent: u32,
    /// Whether it still runs the program that it was forked from.
    pub is_fork: bool,
    /// When it was created, on the clock of [`clock::since_boot`], rounded down to a clock tick.
    pub start: u64,
    /// The addresses of its executable's code. The range is empty if the caller may not know them.
    pub text: std::ops::Range<u64>,
}

/// Some fields of `/proc/PID/status`.
pub struct Status {
    /// The ID of the process. It differs from the directory's name if that is a thread's ID.
    pub pid: u32,
    /// The ID of the process in its own PID namespace.
    pub inner_pid: u32,
    /// The real, effective, saved and file-system user IDs.
    pub uids: Vec<u32>,
    /// The real, effective, saved and file-system group IDs.
    pub gids: Vec<u32>,
    /// Bit `n - 1` is set if the process has a handler for signal `n`.
    pub caught: u64,
    /// Whether the process has an address space, which it loses as it exits.
    pub has_memory: bool,
}

impl Status {
    /// The user and group as whom the process acts.
    pub fn user(&self) -> User {
        User {
            uid: self.uids[1],
            gid: self.gids[1],
        }
    }
}

/// The unit of the times in `/proc/PID/stat`, in nanoseconds.
fn tick() -> u64 {
    SECOND / rustix::param::clock_ticks_per_second()
}

impl ProcDir {
    /// Opens the directory of whichever process or thread has this ID at present.
    pub fn open(pid: u32) -> io::Result<Self> {
        Ok(Self(locate(CWD, format!("/proc/{pid}"))?.into()))
    }

    /// Opens the directory of the process that had the ID `pid` at `start_time`, if it is still there.
    /// That is the time of its creation, or any later time of its life, on the clock of the samples.
    pub fn open_exactly(pid: u32, start_time: u64) -> Option<Self> {
        let process = Self::open(pid).ok()?;
        (process.stat()?.start <= start_time + clock::suspended() + tick()).then_some(process)
    }

    /// [Locates](crate::path) an entry of the directory, such as `root` or `exe`.
    pub fn locate(&self, name: impl AsRef<Path>) -> io::Result<File> {
        locate(&self.0, name)
    }

    /// The contents of a file in the directory. They are empty if the process is gone.
    pub fn read(&self, name: &str) -> Vec<u8> {
        self.read_at_most(name, u64::MAX)
    }

    /// Like [`Self::read`], but stops after `limit` bytes.
    pub fn read_at_most(&self, name: &str, limit: u64) -> Vec<u8> {
        let mut bytes = Vec::new();
        if let Ok(file) = openat(&self.0, name, OFlags::CLOEXEC, Mode::empty()) {
            let _ = File::from(file).take(limit).read_to_end(&mut bytes);
        }
        bytes
    }

    /// Whether any thread of the process has yet to exit.
    pub fn is_alive(&self) -> bool {
        self.stat().is_some_and(|stat| !stat.is_zombie)
    }

    /// Reads `stat`. Returns `None` if the process is gone.
    pub fn stat(&self) -> Option<Stat> {
        let text = self.read("stat");
        // The name may itself contain parentheses and spaces.
        let (name, fields) = text.split_once_str("(")?.1.rsplit_once_str(")")?;
        let fields: Vec<_> = fields.to_str().ok()?.split_ascii_whitespace().collect();
        // proc_pid_stat(5) numbers the fields from 1, and the first two have been cut off.
        let number = |field: usize| fields.get(field - 3)?.parse::<u64>().ok();
        Some(Stat {
            name: name.into(),
            is_zombie: matches!(*fields.first()?, "Z" | "X") && number(20)? <= 1,
            parent: number(4)? as u32,
            is_fork: number(9)? & FORKED_WITHOUT_EXEC != 0,
            start: number(22)? * tick(),
            text: number(26)?..number(27)?,
        })
    }

    /// Reads `status`. Returns `None` if the process is gone.
    pub fn status(&self) -> Option<Status> {
        let text = self.read("status");
        let text = text.to_str_lossy();
        let value = |key| text.lines().find_map(|line| line.strip_prefix(key));
        let numbers = |key| -> Option<Vec<u32>> {
            let words = value(key)?.split_ascii_whitespace();
            words.map(|word| word.parse().ok()).collect()
        };
        let pid = *numbers("Tgid:")?.first()?;
        Some(Status {
            pid,
            inner_pid: numbers("NStgid:").map_or(Some(pid), |mut ids| ids.pop())?,
            uids: numbers("Uid:").filter(|ids| ids.len() == 4)?,
            gids: numbers("Gid:").filter(|ids| ids.len() == 4)?,
            caught: u64::from_str_radix(value("SigCgt:")?.trim(), 16).ok()?,
            has_memory: value("VmSize:").is_some(),
        })
    }

    /// How many nanoseconds the process's time namespace adds to `CLOCK_MONOTONIC`.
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

/// The ID of the process that has the thread `tid`.
pub fn of_thread(tid: u32) -> Result<u32> {
    let status = ProcDir::open(tid).ok().and_then(|thread| thread.status());
    Ok(status.with_context(|| not_found(tid))?.pid)
}

/// Whether some process has the ID `pid`, and has not exited.
pub fn is_running(pid: u32) -> bool {
    let has_exited = |exit: OwnedFd| crate::wait_readable(&[exit.as_fd()], Some(Duration::ZERO));
    watch_exit(pid).is_ok_and(|exit| has_exited(exit).is_ok_and(|ready| !ready[0]))
}

/// Whether it is certain that no process has the ID `pid`. A process that we may not see is not gone.
pub fn is_gone(pid: u32) -> bool {
    let id = i32::try_from(pid).ok().and_then(Pid::from_raw);
    id.is_some_and(|id| rustix::process::test_kill_process(id) == Err(rustix::io::Errno::SRCH))
}

/// A descriptor that becomes readable when the process `pid` has exited.
pub fn watch_exit(pid: u32) -> Result<OwnedFd> {
    let id = i32::try_from(pid).ok().and_then(Pid::from_raw);
    let id = id.with_context(|| not_found(pid))?;
    pidfd_open(id, PidfdFlags::empty()).with_context(|| not_found(pid))
}

/// Like [`watch_exit`], for one thread. Before Linux 6.9 only its whole process can be watched.
pub fn watch_thread(tid: u32) -> Result<OwnedFd> {
    let (id, flags) = (
        Pid::from_raw(tid as i32),
        PidfdFlags::from_bits_retain(libc::PIDFD_THREAD),
    );
    let own = id.and_then(|id| pidfd_open(id, flags).ok());
    own.map_or_else(|| watch_exit(of_thread(tid)?), Ok)
}

fn numbers_in(directory: &str) -> Vec<u32> {
    let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    (entries.filter_map(|it| it.file_name().to_str()?.parse().ok())).collect()
}

/// The ID of every process.
pub fn all() -> Vec<u32> {
    numbers_in("/proc")
}

/// The ID of each thread of the process `pid`.
pub fn threads(pid: u32) -> Vec<u32> {
    numbers_in(&format!("/proc/{pid}/task"))
}

/// Raises this process's soft limit on descriptors to its hard limit. Processes that are forked
/// afterwards inherit that, and some programs break with descriptors above 1,023.
pub fn raise_descriptor_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Nofile, limit);
}

/// The message for a process ID that the user gave and that no process has.
pub fn not_found(pid: u32) -> String {
    format!("no process has the ID {pid}; find the right one with `ps` or `pgrep`")
}

/// Makes `command` start in a session of its own, as the child of a process that exits at once.
pub fn as_daemon(command: &mut std::process::Command) -> &mut std::process::Command {
    use std::os::unix::process::CommandExt;
    // SAFETY: With both arguments set, `daemon` only forks and calls `setsid`. The new process has one
    // thread, and the C library's locks were reset when it was forked.
    let detach = || nix::errno::Errno::result(unsafe { libc::daemon(1, 1) });
    // SAFETY: `detach` does not allocate, and uses nothing of the parent's.
    unsafe {
        command
            .current_dir("/")
            .pre_exec(move || Ok(detach().map(drop)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn this_process_is_described_as_the_kernel_knows_it() {
        let pid = std::process::id();
        let own = ProcDir::open(pid).unwrap();
        let parent = std::os::unix::process::parent_id();
        assert_eq!(own.stat().unwrap().parent, parent);
        let program = std::env::args().next().unwrap();
        assert!(own.read("cmdline").starts_with(program.as_bytes()));
        let tid = std::thread::spawn(|| of_thread(rustix::thread::gettid().as_raw_pid() as u32));
        assert_eq!(tid.join().unwrap().unwrap(), pid);
    }
}
