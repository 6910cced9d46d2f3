// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the file that a process has mapped, given its path and its inode number.
//!
//! A path is only a claim: the file may have been replaced, and the process may have another root
//! directory. A file is accepted only if it has the inode number that the kernel reported.

use oxprof_helper::{Job, Rights};
use oxprof_host::maps;
use oxprof_host::path::{locate, locate_cached, locate_inside};
use oxprof_host::process::ProcDir;
use oxprof_profile::{ByteSlice, FileStamp};
use rustix::fs::{AtFlags, CWD, StatxFlags, fstatfs, makedev, statx};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsFd;
use std::time::Duration;

/// Takes a [`Claim`] and a [`Lead`]. Replies with the [`Found`] file and its descriptor, if there is one.
pub static LOCATE: Job = Job {
    name: c"oxprof-locate",
    rights: Rights::Inspect,
    is_urgent: true,
    timeout: Duration::from_secs(30),
    serve: |link| loop {
        let (claim, lead): (Claim, Lead) = link.receive()?;
        let (file, found) = claim.search(&lead).unzip();
        link.send_with(&found, file.as_ref().map(File::as_fd))?;
    },
};

/// What the kernel has said about a mapped file.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Claim {
    pub device: u64,
    pub inode: u64,
    pub path: Vec<u8>,
    /// The device was mounted before the run began. Any other may have been given another image
    /// since the mapping was made, with the same inode number at the same path.
    pub is_on_old_device: bool,
}

/// A process through which a file may be reached.
#[derive(Clone, Serialize, Deserialize)]
pub enum Lead {
    /// The process that has mapped the file, at `range`.
    Mapper { pid: u32, range: Range<u64> },
    /// An ancestor of that process, such as the shell of its container, which had earlier mapped the file
    /// `inode` of the same device at `address`. While that mapping lasts, the device cannot be given another
    /// image.
    Ancestor { pid: u32, address: u64, inode: u64 },
}

/// What changes when a file is written.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Version {
    pub stamp: FileStamp,
    /// The change time, in seconds and nanoseconds.
    pub changed: (i64, u32),
    pub links: u32,
    /// On tmpfs, when a writer was last found to have closed the file.
    pub closed: Option<u64>,
}

impl Version {
    /// Whether a file that was at this version has the same contents at version `now`. Linking or
    /// deleting a file advances its change time, as a write does.
    pub fn same_contents(&self, now: &Self) -> bool {
        (self.stamp, self.closed) == (now.stamp, now.closed)
            && (self.changed == now.changed || self.links != now.links)
    }
}

/// A file's attributes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Found {
    pub mount: u64,
    pub device: u64,
    pub inode: u64,
    pub owner: (u32, u32),
    pub version: Version,
    pub is_fuse: bool,
    pub is_tmpfs: bool,
}

impl Found {
    /// Reads the attributes of a regular file that the kernel has cached, without asking a server.
    pub fn of(file: &File) -> Option<Self> {
        /// `STATX_MNT_ID_UNIQUE`. A kernel before 6.8 gives an ID that it may reuse.
        const UNIQUE_MOUNT: StatxFlags = StatxFlags::from_bits_retain(0x4000);
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let stat = statx(file, "", flags, StatxFlags::BASIC_STATS | UNIQUE_MOUNT).ok()?;
        let stamp = FileStamp {
            size: stat.stx_size,
            seconds: stat.stx_mtime.tv_sec,
            nanoseconds: stat.stx_mtime.tv_nsec,
        };
        (u32::from(stat.stx_mode) & libc::S_IFMT == libc::S_IFREG).then_some(Self {
            mount: stat.stx_mnt_id,
            device: makedev(stat.stx_dev_major, stat.stx_dev_minor),
            inode: stat.stx_ino,
            owner: (stat.stx_uid, stat.stx_gid),
            version: Version {
                stamp,
                changed: (stat.stx_ctime.tv_sec, stat.stx_ctime.tv_nsec),
                links: stat.stx_nlink,
                closed: None,
            },
            is_fuse: false,
            is_tmpfs: false,
        })
    }
}

impl Claim {
    /// Finds the file under our own `root`, if that is possible without asking a file system. The
    /// file has just been mapped, so this nearly always works.
    pub fn find_at_once(&self, root: &File) -> Option<(File, Found)> {
        let path = self.path.to_path().ok().filter(|_| self.is_on_old_device)?;
        let file = locate_cached(root, path).ok()?;
        let found = Found::of(&file)?;
        ((found.device, found.inode) == (self.device, self.inode)).then_some((file, found))
    }

    /// Tries every way to the file that `lead` offers. This can hang, and so runs in a helper.
    fn search(&self, lead: &Lead) -> Option<(File, Found)> {
        let (Lead::Mapper { pid, .. } | Lead::Ancestor { pid, .. }) = *lead;
        let (process, path) = (ProcDir::open(pid).ok(), self.path.to_path().ok()?);
        let link = |name: &str| process.as_ref()?.locate(name).ok();
        let under_root = || locate_inside(link("root")?, path).ok();
        match *lead {
            Lead::Mapper { ref range, .. } => {
                let ways: [&dyn Fn() -> Option<File>; 4] = [
                    &|| link(&format!("map_files/{:x}-{:x}", range.start, range.end)),
                    &under_root,
                    &|| link("exe"),
                    &|| locate(CWD, path).ok().filter(|_| self.is_on_old_device),
                ];
                ways.into_iter().find_map(|way| self.accept(way()?))
            }
            Lead::Ancestor { address, inode, .. } => {
                let found = self.accept(under_root()?)?;
                let text = process.as_ref()?.read("maps");
                let has_lasted = maps::parse(&text).any(|it| {
                    (it.range.start.0, it.device, it.inode) == (address, self.device, inode)
                });
                has_lasted.then_some(found)
            }
        }
    }

    /// Returns `file` with its attributes, if it is the one that was mapped.
    fn accept(&self, file: File) -> Option<(File, Found)> {
        let (mut found, kind) = (Found::of(&file)?, fstatfs(&file).ok()?.f_type);
        // These two show other devices to `stat` than they do in a list of mappings.
        let hides_device = [libc::BTRFS_SUPER_MAGIC, libc::OVERLAYFS_SUPER_MAGIC].contains(&kind);
        let is_same = found.inode == self.inode && (found.device == self.device || hides_device);
        found.is_fuse = kind == libc::FUSE_SUPER_MAGIC;
        found.is_tmpfs = kind == libc::TMPFS_MAGIC;
        is_same.then_some((file, found))
    }
}
