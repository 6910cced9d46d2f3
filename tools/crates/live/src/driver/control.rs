// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads and writes the driver's control files, and explains the driver's refusals.

use anyhow::{Context, Result, anyhow, ensure};
use oxprof_host::{cpus::CpuList, machine};
use rustix::fs::{FlockOperation, flock};
use rustix::mount::MountFlags;
use rustix::thread::CapabilitySet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

/// Where oprofilefs is mounted.
pub const MOUNT_POINT: &str = "/dev/oprofile";

const BUSY: &str = "the driver is busy with another profiler; stop that one first (`fuser -v \
                    /dev/oprofile/stream /dev/oprofile/buffer` names it)";

/// Fails unless this process has the capability that the driver asks for.
pub fn check_rights() -> Result<()> {
    let capabilities = rustix::thread::capabilities(None)?.effective;
    ensure!(
        capabilities.contains(CapabilitySet::SYS_ADMIN),
        "profiling needs root (CAP_SYS_ADMIN); run this with sudo"
    );
    Ok(())
}

/// Fails unless the driver is in the kernel.
pub fn check_module() -> Result<()> {
    let known = fs::read_to_string("/proc/filesystems");
    let known = known.context("cannot read /proc/filesystems; mount /proc")?;
    ensure!(
        known.split_whitespace().any(|name| name == "oprofilefs"),
        "the oprofile module is not loaded; run `sudo modprobe oprofile`, or `sudo insmod \
         oprofile.ko`"
    );
    Ok(())
}

/// Fails inside a container that has process IDs of its own.
pub fn check_namespace() -> Result<()> {
    ensure!(
        machine::in_initial_pid_namespace(),
        "this is not the initial PID namespace, whose IDs the driver uses; run oxprof on the \
         host, which sees into containers, or share the host's (`--pid=host`)"
    );
    Ok(())
}

/// The values that control files had before a run. Dropping this writes them back, because the
/// driver's next client may rely on them.
pub(super) struct SavedSettings(Control, Vec<(String, u64)>);

impl Drop for SavedSettings {
    fn drop(&mut self) {
        for (name, value) in &self.1 {
            // A write fails only if the file system has been unmounted.
            let _ = self.0.try_set(name, *value);
        }
    }
}

/// A mounted oprofilefs, through which the driver is controlled.
///
/// Most control files hold one decimal number.
#[derive(Clone)]
pub struct Control(PathBuf);

impl Control {
    /// The oprofilefs at [`MOUNT_POINT`], if one is mounted there.
    pub fn find() -> Option<Self> {
        let found = rustix::fs::statfs(MOUNT_POINT).ok()?;
        (found.f_type as u32 == oxprof_abi::FS_MAGIC).then(|| Self(MOUNT_POINT.into()))
    }

    /// The oprofilefs at [`MOUNT_POINT`]. It is mounted first if need be.
    pub fn mount() -> Result<Self> {
        if let Some(control) = Self::find() {
            return Ok(control);
        }
        check_module()?;
        check_rights()?;
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        let mount = || rustix::mount::mount("nodev", MOUNT_POINT, "oprofilefs", flags, None);
        let mounted = fs::create_dir_all(MOUNT_POINT).and_then(|()| Ok(mount()?));
        mounted.map_err(|error| {
            anyhow!("cannot mount oprofilefs on {MOUNT_POINT}: {error}; run as root on the host")
        })?;
        Ok(Self(MOUNT_POINT.into()))
    }

    /// Whether the driver offers this file or directory.
    pub(crate) fn has(&self, name: impl AsRef<Path>) -> bool {
        self.0.join(name).exists()
    }

    /// The text of a control file, without its line end.
    fn read(&self, name: &str) -> Option<String> {
        let text = fs::read_to_string(self.0.join(name)).ok()?;
        Some(text.trim_end().to_owned())
    }

    /// The sum of one statistic over all CPUs.
    pub(super) fn sum_of_cpus(&self, name: &str) -> u64 {
        let cpus = CpuList::that_are("possible").0.into_iter();
        cpus.filter_map(|cpu| {
            self.read(&format!("stats/cpu{cpu}/{name}"))?
                .parse::<u64>()
                .ok()
        })
        .sum()
    }

    /// How many counters the driver offers. Each has a directory, named by its number.
    pub(crate) fn counters(&self) -> u8 {
        let numbers = 0..oxprof_abi::event::TIMER;
        numbers.take_while(|n| self.has(n.to_string())).count() as u8
    }

    /// Writes a value, and leaves the meaning of a failure to the caller.
    pub(super) fn try_set(&self, name: &str, value: impl ToString) -> io::Result<()> {
        let mut file = File::options().write(true).open(self.0.join(name))?;
        file.write_all(value.to_string().as_bytes())
    }

    /// Writes a number, and explains a failure.
    pub(super) fn set(&self, name: &str, value: u64) -> Result<()> {
        let written = self.try_set(name, value);
        written.map_err(|error| explain(&format!("write {value} to {MOUNT_POINT}/{name}"), error))
    }

    /// Writes `settings`. They stay in force until the returned value is dropped.
    pub(super) fn apply(&self, settings: &[(String, u64)]) -> Result<SavedSettings> {
        let mut saved = SavedSettings(self.clone(), Vec::new());
        for (name, value) in settings {
            let old = self.read(name).and_then(|text| text.parse().ok());
            if old != Some(*value) {
                self.set(name, *value)?;
                saved.1.extend(old.map(|old| (name.clone(), old)));
            }
        }
        Ok(saved)
    }

    /// Takes the lock that keeps two recorders from mixing their settings. The lock is held until
    /// the returned file is closed.
    pub(super) fn lock(&self) -> Result<File> {
        // Only those who may profile can open this file, so nobody else can hold the lock.
        let file = self
            .cookies()
            .map_err(|error| explain("use the driver", error))?;
        let locked = flock(&file, FlockOperation::NonBlockingLockExclusive);
        ensure!(locked != Err(rustix::io::Errno::WOULDBLOCK), BUSY);
        Ok(file)
    }

    /// Opens the list of the cookies that are live.
    pub(super) fn cookies(&self) -> io::Result<File> {
        File::open(self.0.join("cookies"))
    }

    /// Fails if another profiler is using the driver.
    pub fn check_free(&self) -> Result<()> {
        ensure!(self.read("enable").is_none_or(|state| state == "0"), BUSY);
        Ok(())
    }

    /// Opens the stream, which makes the driver allocate its buffers. Reads will not block.
    pub(super) fn open_stream(&self) -> io::Result<File> {
        let mut options = File::options();
        options.read(true).custom_flags(libc::O_NONBLOCK);
        options.open(self.0.join("stream"))
    }
}

/// The message for a failure to do `what`, with the remedy that the error number suggests.
pub(super) fn explain(what: &str, error: io::Error) -> anyhow::Error {
    let remedy = match error.raw_os_error().unwrap_or(0) {
        libc::EBUSY => return anyhow!(BUSY),
        libc::EPERM | libc::EACCES if machine::is_locked_down("confidentiality") => {
            "the kernel is locked down; boot it without lockdown=confidentiality"
        }
        libc::EPERM | libc::EACCES => "run as root, outside any user namespace",
        libc::ENOMEM | libc::E2BIG => "lower --buffer-size",
        libc::EINVAL | libc::ERANGE => "choose other values for -F, -c or --buffer-size",
        _ => "`oxprof doctor` may say why",
    };
    anyhow!("cannot {what}: {error}; {remedy}")
}
