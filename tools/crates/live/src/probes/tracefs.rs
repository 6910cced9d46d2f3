// SPDX-License-Identifier: MIT OR Apache-2.0

//! The kernel's list of tracepoints, and the probes that can be added to it.

use super::{Place, refused};
use anyhow::{Context, Result, anyhow};
use oxprof_host::{path, process};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};

/// The files through which probes are defined.
const KPROBES: &str = "kprobe_events";
const UPROBES: &str = "uprobe_events";
/// A recorder's probes are in a group of their own, whose name is this and its process ID.
const GROUP: &str = "oxprof_";

/// The root of tracefs.
pub struct Tracefs(File);

impl Tracefs {
    /// Opens the usual mount, or else makes one that no other process can see.
    pub fn open() -> Result<Self> {
        let private = || -> io::Result<File> {
            let context = fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
            fsconfig_create(&context)?;
            Ok(fsmount(
                &context,
                FsMountFlags::FSMOUNT_CLOEXEC,
                MountAttrFlags::empty(),
            )?
            .into())
        };
        let usual = fs::metadata("/sys/kernel/tracing/events");
        let root = usual
            .and_then(|_| File::open("/sys/kernel/tracing"))
            .or_else(|_| private());
        root.map(Self).map_err(|error| match error.kind() {
            io::ErrorKind::PermissionDenied => {
                anyhow!("tracepoints and probes need root; use sudo")
            }
            _ => anyhow!("this kernel has no tracepoints ({error}); boot one with CONFIG_FTRACE=y"),
        })
    }

    fn path(&self, inner: &str) -> PathBuf {
        path::path_of(&self.0).join(inner)
    }

    /// Every tracepoint as `GROUP:NAME`, sorted.
    pub fn tracepoints(&self) -> Vec<String> {
        let list = fs::read_to_string(self.path("available_events")).unwrap_or_default();
        let mut names = Vec::from_iter(list.lines().map(str::to_owned));
        names.sort_unstable();
        names
    }

    fn read(&self, name: &str, file: &str) -> io::Result<String> {
        fs::read_to_string(self.path(&format!("events/{}/{file}", name.replacen(':', "/", 1))))
    }

    /// The `config` of the tracepoint `GROUP:NAME`.
    pub(crate) fn id(&self, name: &str) -> Result<u64> {
        let id = self
            .read(name, "id")
            .ok()
            .and_then(|it| it.trim().parse().ok());
        id.with_context(|| {
            format!("there is no tracepoint {name}; `oxprof list WORD` searches them")
        })
    }

    /// The names of the fields that a filter of the tracepoint can test.
    pub fn fields(&self, name: &str) -> Vec<String> {
        let format = self.read(name, "format").unwrap_or_default();
        let declarations = format
            .lines()
            .filter_map(|it| it.trim().strip_prefix("field:")?.split(';').next());
        let names = declarations.filter_map(|it| it.rsplit(' ').next()?.split('[').next());
        names
            .filter(|it| !it.starts_with("common_") && !it.starts_with("__"))
            .map(str::to_owned)
            .collect()
    }

    /// Writes one command. Opening the file without appending would delete everybody's probes.
    fn command(&self, file: &str, line: &str) -> io::Result<()> {
        File::options()
            .append(true)
            .open(self.path(file))?
            .write_all(line.as_bytes())
    }

    /// Removes the probes of recorders that have been killed. The kernel keeps any that is in use.
    fn remove_orphans(&self, file: &str) {
        let list = fs::read_to_string(self.path(file)).unwrap_or_default();
        for name in list
            .lines()
            .filter_map(|it| it.strip_prefix("p:")?.split(' ').next())
        {
            let owner = name
                .strip_prefix(GROUP)
                .and_then(|it| it.split('/').next()?.parse().ok());
            if owner.is_some_and(|pid| !process::is_running(pid)) {
                let _ = self.command(file, &format!("-:{name}"));
            }
        }
    }
}

/// A kprobe or a uprobe that is a tracepoint until this is dropped.
///
/// perf events can also probe a function directly, but a child cannot inherit such an event.
pub(crate) struct Defined {
    tracefs: Tracefs,
    file: &'static str,
    name: String,
}

impl Defined {
    /// Defines a probe at `place`, and returns it with its `config`. `spelling` is the user's.
    ///
    /// On arm64 a kprobe's record also holds the link register, which is all that knows the caller.
    pub fn new(place: &Place, spelling: &str) -> Result<(Self, u64)> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let tracefs = Tracefs::open()?;
        let (file, place) = match place {
            Place::Kernel(name) if cfg!(target_arch = "aarch64") => {
                (KPROBES, format!("{name} %x30"))
            }
            Place::Kernel(name) => (KPROBES, name.clone()),
            Place::User(file, at) => (
                UPROBES,
                format!("{}:{:#x}", path::path_of(file).display(), at.0),
            ),
            Place::Event(..) => return Err(anyhow!("{spelling} is an event already")),
        };
        tracefs.remove_orphans(file);
        let name = format!(
            "{GROUP}{}/p{}",
            std::process::id(),
            COUNT.fetch_add(1, Ordering::Relaxed)
        );
        let defined = tracefs.command(file, &format!("p:{name} {place}"));
        defined.map_err(|error| refused(spelling, &error))?;
        let this = Self {
            tracefs,
            file,
            name,
        };
        let id = this.tracefs.id(&this.name)?;
        Ok((this, id))
    }
}

impl Drop for Defined {
    fn drop(&mut self) {
        let _ = self.tracefs.command(self.file, &format!("-:{}", self.name));
    }
}
