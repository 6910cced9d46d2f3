// SPDX-License-Identifier: MIT OR Apache-2.0

//! The cgroups of the unified hierarchy. A cgroup's ID is the inode number of its directory.

use anyhow::{Context, Result, bail};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// One cgroup of this machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cgroup {
    /// The number by which samples refer to it.
    pub id: u64,
    /// Its path from the root of the hierarchy, such as `/system.slice/ssh.service`.
    pub path: PathBuf,
    /// Its directory.
    pub directory: PathBuf,
}

/// Where the hierarchy is mounted. systemd uses the second place beside cgroup v1.
fn root() -> Option<&'static Path> {
    let is_unified = |place: &&Path| {
        rustix::fs::statfs(*place).is_ok_and(|it| it.f_type == libc::CGROUP2_SUPER_MAGIC)
    };
    (["/sys/fs/cgroup", "/sys/fs/cgroup/unified"]
        .map(Path::new)
        .into_iter())
    .find(is_unified)
}

/// Whether a controller is enabled below the root. Until one has been, perf events take every task to be in the
/// root, because their own controller is handed down only with another.
pub fn has_controllers() -> bool {
    let list =
        root().and_then(|it| std::fs::read_to_string(it.join("cgroup.subtree_control")).ok());
    list.is_some_and(|it| !it.trim().is_empty())
}

/// Every cgroup that this user can see, each before those inside it.
pub fn all() -> Vec<Cgroup> {
    let entries = root().map(|root| walkdir::WalkDir::new(root).same_file_system(true));
    let entries = entries.into_iter().flatten().flatten();
    let describe = |entry: walkdir::DirEntry| {
        let depth = entry.path().components().count() - entry.depth();
        let inner = entry.path().components().skip(depth);
        Some(Cgroup {
            id: entry.metadata().ok()?.ino(),
            path: Path::new("/").join(PathBuf::from_iter(inner)),
            directory: entry.into_path(),
        })
    };
    (entries
        .filter(|it| it.file_type().is_dir())
        .filter_map(describe))
    .collect()
}

impl Cgroup {
    /// The cgroup with that path or directory, or else the only one whose path `is_called` so.
    pub fn find(name: &str, is_called: impl Fn(&Path) -> bool) -> Result<Self> {
        root().context("cgroup v2 is not mounted; mount it on /sys/fs/cgroup")?;
        let (all, path) = (all(), Path::new("/").join(name));
        if let Some(exact) = all
            .iter()
            .find(|it| it.path == path || it.directory == path)
        {
            return Ok(exact.clone());
        }
        let mut called = Vec::<Self>::new();
        for cgroup in all {
            if is_called(&cgroup.path) && !called.iter().any(|outer| outer.holds(&cgroup)) {
                called.push(cgroup);
            }
        }
        match &called[..] {
            [] => bail!("there is no cgroup {name}; `systemd-cgls` or /proc/PID/cgroup names them"),
            [one] => Ok(one.clone()),
            [first, second, ..] => bail!(
                "{name} can mean {} or {}; give the whole path",
                first.path.display(),
                second.path.display()
            ),
        }
    }

    /// Whether `other` is this cgroup, or lies inside it.
    pub fn holds(&self, other: &Self) -> bool {
        other.path.starts_with(&self.path)
    }

    /// The processes that are in this cgroup, or in one inside it.
    pub fn processes(&self) -> Vec<u32> {
        let inside = all().into_iter().filter(|it| self.holds(it));
        let read = |it: Self| std::fs::read_to_string(it.directory.join("cgroup.procs")).ok();
        let lists = inside.filter_map(read).collect::<String>();
        lists.lines().filter_map(|it| it.parse().ok()).collect()
    }
}
