// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the file that a process has mapped, given its path and its inode number.
//!
//! A path is only a claim: the file may have been replaced, and the process may have another root
//! directory. A file is accepted only if it has the inode number that the kernel reported.

use oxprof_helper::{Job, Rights};
use oxprof_host::path::{locate, locate_cached, locate_inside};
use oxprof_host::process::ProcDir;
use oxprof_profile::{ByteSlice, FileStamp};
use rustix::fs::{AtFlags, CWD, StatxFlags, fstatfs, makedev, statx};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::os::fd::AsFd;
use std::time::Duration;

/// Takes a [`Claim`] with the ID of the process and the name of the mapping in `map_files`. Replies
/// with the [`Found`] file and its descriptor, if there is one.
pub static LOCATE: Job = Job {
    name: c"oxprof-locate",
    rights: Rights::Inspect,
    is_urgent: true,
    timeout: Duration::from_secs(30),
    serve: |link| loop {
        let (claim, pid, mapping): (Claim, u32, String) = link.receive()?;
        let (file, found) = claim.search(pid, &mapping).unzip();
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

    /// Tries every way to the file. This can hang, and so runs in a helper.
    fn search(&self, pid: u32, mapping: &str) -> Option<(File, Found)> {
        let (process, path) = (ProcDir::open(pid).ok(), self.path.to_path().ok()?);
        let link = |name: &str| process.as_ref()?.locate(name).ok();
        let ways: [&dyn Fn() -> Option<File>; 4] = [
            &|| link(&format!("map_files/{mapping}")),
            &|| locate_inside(link("root")?, path).ok(),
            &|| link("exe"),
            &|| locate(CWD, path).ok().filter(|_| self.is_on_old_device),
        ];
        ways.into_iter().find_map(|way| {
            let file = way()?;
            let (mut found, kind) = (Found::of(&file)?, fstatfs(&file).ok()?.f_type);
            // These two show other devices to `stat` than they do in a list of mappings.
            let hides_device =
                [libc::BTRFS_SUPER_MAGIC, libc::OVERLAYFS_SUPER_MAGIC].contains(&kind);
            let is_same =
                found.inode == self.inode && (found.device == self.device || hides_device);
            found.is_fuse = kind == libc::FUSE_SUPER_MAGIC;
            found.is_tmpfs = kind == libc::TMPFS_MAGIC;
            is_same.then_some((file, found))
        })
    }
}
