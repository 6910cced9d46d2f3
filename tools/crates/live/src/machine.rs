// SPDX-License-Identifier: MIT OR Apache-2.0

//! What `/proc` and `/sys` say about this machine and its processes.

use anyhow::{Context, Result};
use oxprof_profile::{BString, ByteSlice};
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::MetadataExt;

/// The inode number of the initial PID namespace, which is part of the kernel's interface.
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;

/// The first processor's entry in `/proc/cpuinfo`.
pub struct Processor(Vec<String>);

impl Processor {
    /// Reads that entry alone, as the whole file is slow on a large machine.
    pub fn first() -> Self {
        let file = File::open("/proc/cpuinfo").into_iter();
        let lines = file.flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
        Self(lines.take_while(|line| !line.is_empty()).collect())
    }

    fn field(&self, name: &str) -> Option<&str> {
        let mut fields = self.0.iter().filter_map(|line| line.split_once(':'));
        Some(fields.find(|(key, _)| key.trim() == name)?.1.trim())
    }

    /// `vendor,family,model`; empty where the architecture has no such thing.
    pub fn identity(&self) -> String {
        let parts = ["vendor_id", "cpu family", "model"].map(|name| self.field(name));
        let parts: Option<Vec<_>> = parts.into_iter().collect();
        parts.unwrap_or_default().join(",")
    }

    /// Its greatest clock rate; 2 GHz if the machine does not say.
    pub fn hertz(&self) -> u64 {
        let kilohertz = number("/sys/devices/system/cpu/cpu0/cpufreq/cpuinfo_max_freq");
        let megahertz = || self.field("cpu MHz")?.parse::<f64>().ok();
        let hertz = kilohertz.map(|rate| rate.saturating_mul(1000));
        let hertz = hertz.or_else(|| Some((megahertz()? * 1e6) as u64));
        hertz.filter(|&rate| rate > 0).unwrap_or(2_000_000_000)
    }
}

/// The decimal number that a file holds.
pub fn number(path: &str) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// How many CPUs are online.
pub fn cpus() -> u64 {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as u64
}

/// Whether the process IDs that we see are those that the driver uses.
pub fn in_initial_pid_namespace() -> bool {
    fs::metadata("/proc/self/ns/pid").map_or(true, |it| it.ino() == INITIAL_PID_NAMESPACE)
}

/// Whether the kernel is locked down so far that it forbids profiling.
pub fn is_locked_down() -> bool {
    let modes = fs::read_to_string("/sys/kernel/security/lockdown");
    modes.is_ok_and(|modes| modes.contains("[confidentiality]"))
}

/// The process that has the thread `tid`.
pub fn process_of(tid: u32) -> Result<u32> {
    let status = fs::read(format!("/proc/{tid}/status")).unwrap_or_default();
    let pid = ByteSlice::lines(&status[..]).find_map(|line| line.strip_prefix(b"Tgid:"));
    pid.and_then(|pid| pid.to_str().ok()?.trim().parse().ok())
        .with_context(|| no_such_process(tid))
}

pub(crate) fn no_such_process(pid: u32) -> String {
    format!("no process has the ID {pid}; find the right one with `ps` or `pgrep`")
}

/// A process as it is now.
pub(crate) struct Running {
    pub name: BString,
    pub parent: u32,
    /// When it was created, in nanoseconds of `CLOCK_BOOTTIME`, rounded down to a clock tick.
    pub created: u64,
}

impl Running {
    pub fn of(pid: u32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let (name, rest) = stat.split_once_str("(")?.1.rsplit_once_str(") ")?;
        let field = |index| {
            rest.to_str()
                .ok()?
                .split(' ')
                .nth(index)?
                .parse::<u64>()
                .ok()
        };
        Some(Self {
            name: name.into(),
            parent: field(1)?.try_into().ok()?,
            created: field(19)? * (1_000_000_000 / rustix::param::clock_ticks_per_second()),
        })
    }
}

/// As much of a process's command line as the driver would keep.
pub(crate) fn command_line(pid: u32) -> Option<Vec<u8>> {
    let file = File::open(format!("/proc/{pid}/cmdline")).ok()?;
    let mut line = Vec::new();
    let mut start = file.take(oxprof_abi::limit::MAX_ARGUMENT_BYTES as u64);
    start.read_to_end(&mut line).ok().map(|_| line)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn this_process_is_described_as_the_kernel_knows_it() {
        let pid = std::process::id();
        assert_eq!(
            Running::of(pid).unwrap().parent,
            std::os::unix::process::parent_id()
        );
        let program = std::env::args().next().unwrap();
        assert!(command_line(pid).unwrap().starts_with(program.as_bytes()));
        let tid = std::thread::spawn(|| process_of(rustix::thread::gettid().as_raw_pid() as u32));
        assert_eq!(tid.join().unwrap().unwrap(), pid);
    }
}
