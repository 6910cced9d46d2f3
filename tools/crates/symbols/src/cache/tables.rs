// SPDX-License-Identifier: MIT OR Apache-2.0

//! Keeps the compiled unwind tables of the system's own files, so that each is compiled only once.
//!
//! The cache has one entry for each path. An entry begins with a key, which holds all that tells its
//! file and its compiler from any other, and ends with a checksum.

use super::Cache;
use crate::{Elf, identity, open_regular, search, stamp};
use oxprof_profile::FileStamp;
use serde::{Deserialize, Serialize};
use std::fs::{self, FileTimes};
use std::io::{Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;
use std::time::SystemTime;

/// The largest table that is kept, in bytes. No valid table is larger.
const MAX_TABLE: u64 = 128 << 20;

/// A file of root's that a package manager has installed, as a sample found it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Installed {
    /// The file's path.
    pub path: Vec<u8>,
    /// Its inode number.
    pub inode: u64,
    /// Its size and modification time.
    pub stamp: FileStamp,
    /// A time before the sample, in seconds since 1970. A file that has changed since is not cached.
    pub since: i64,
}

impl Installed {
    /// The key of this file's table. `None` unless this process can read the very file at its path.
    ///
    /// Nobody can set a file's change time, so it shows any write. The build ID and the checksum of the
    /// code tell apart the files of machines that share a cache.
    fn key(&self) -> Option<Vec<u8>> {
        let file = open_regular(search::path(&self.path)).ok()?;
        let it = file.metadata().ok()?;
        let is_same = (it.ino(), stamp(&it), it.uid()) == (self.inode, self.stamp, 0);
        let elf = (is_same && it.ctime() < self.since).then(|| Elf::new(file).ok())??;
        let version = (it.ino(), self.stamp, it.ctime(), it.ctime_nsec());
        let contents = (elf.build_id(), identity::code_sum(&elf).ok()?);
        // Some package managers give every file the same modification time.
        let own = fs::metadata("/proc/self/exe").ok()?;
        let compiler = (own.ino(), own.size(), own.ctime(), own.ctime_nsec());
        Some(format!("{version:?} {contents:?} {compiler:?}\n").into_bytes())
    }
}

impl Cache {
    fn table_place(&self, file: &Installed) -> PathBuf {
        let sum = crc32fast::hash(&file.path);
        (self.root).join(format!(".tables/{:02x}/{sum:08x}", sum >> 24))
    }

    /// The table that [`Self::keep_table`] was given for this very `file`, by this very program.
    pub fn table(&self, file: &Installed) -> Option<Vec<u8>> {
        let mut entry = open_regular(&self.table_place(file)).ok()?;
        // Anyone can compute a key, so an entry that another user could have written proves nothing.
        let about = entry.metadata().ok()?;
        let is_own =
            about.uid() == rustix::process::geteuid().as_raw() && about.mode() & 0o022 == 0;
        let key = file.key().filter(|_| is_own)?;
        let (mut found, mut sum) = (vec![0; key.len()], [0; 4]);
        entry
            .read_exact(&mut found)
            .ok()
            .filter(|()| found == key)?;
        let len = about.len().checked_sub((key.len() + sum.len()) as u64)?;
        let mut table = Vec::with_capacity(len.min(MAX_TABLE) as usize);
        let mut body = (&entry).take(len.min(MAX_TABLE));
        body.read_to_end(&mut table).ok()?;
        entry.read_exact(&mut sum).ok()?;
        let _ = entry.set_times(FileTimes::new().set_accessed(SystemTime::now()));
        (crc32fast::hash(&table).to_le_bytes() == sum).then_some(table)
    }

    /// Keeps the `table` of `file`, if the cache's owner can read that file. Returns `None` if it is not
    /// kept.
    pub fn keep_table(&mut self, file: &Installed, table: &[u8]) -> Option<()> {
        let (key, place) = (file.key()?, self.table_place(file));
        let mut private = fs::DirBuilder::new();
        (private.recursive(true).mode(0o700).create(place.parent()?)).ok()?;
        let mut entry = tempfile::NamedTempFile::new_in(place.parent()?).ok()?;
        for part in [&key, table, &crc32fast::hash(table).to_le_bytes()] {
            entry.write_all(part).ok()?;
        }
        self.added += table.len() as u64;
        entry.persist(place).ok().map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::{FileExt, PermissionsExt};
    use std::path::Path;

    fn installed(path: &Path) -> Installed {
        let metadata = path.metadata().unwrap();
        Installed {
            path: path.as_os_str().as_encoded_bytes().into(),
            inode: metadata.ino(),
            stamp: stamp(&metadata),
            since: i64::MAX,
        }
    }

    #[test]
    fn a_table_serves_only_its_own_file_and_only_while_it_is_whole() {
        let root = tempfile::tempdir().unwrap();
        let (mut cache, file) = (Cache::at(root.path()), installed("/usr/bin/env".as_ref()));
        cache.keep_table(&file, b"rows").unwrap();
        assert_eq!(cache.table(&file).unwrap(), b"rows");
        let changes: [fn(&mut Installed); 3] = [
            |it| it.inode += 1,
            |it| it.stamp.seconds += 1,
            |it| it.since = 0,
        ];
        for change in changes {
            let mut other = file.clone();
            change(&mut other);
            assert!(cache.table(&other).is_none() && cache.keep_table(&other, b"").is_none());
        }

        let (place, other) = (cache.table_place(&file), installed("/usr/bin/cat".as_ref()));
        cache.keep_table(&other, b"").unwrap();
        fs::copy(&place, cache.table_place(&other)).unwrap();
        assert_eq!(cache.table(&other), None);

        for (mode, serves) in [(0o606, false), (0o660, false), (0o600, true)] {
            fs::set_permissions(&place, fs::Permissions::from_mode(mode)).unwrap();
            assert_eq!(cache.table(&file).is_some(), serves);
        }

        let entry = fs::File::options().write(true).open(place).unwrap();
        let in_rows = entry.metadata().unwrap().len() - 5;
        entry.write_all_at(b"?", in_rows).unwrap();
        assert_eq!(cache.table(&file), None);
    }

    #[test]
    fn only_roots_unchanged_files_have_tables() {
        let root = tempfile::tempdir().unwrap();
        let (mut cache, path) = (Cache::at(root.path()), root.path().join("program"));
        fs::copy("/usr/bin/env", &path).unwrap();
        let (file, before) = (installed(&path), path.metadata().unwrap());
        let is_kept = cache.keep_table(&file, b"rows").is_some();
        assert_eq!(is_kept, before.uid() == 0);

        // The last byte is no code, and the write leaves no trace but the change time.
        let program = fs::File::options().write(true).open(&path).unwrap();
        let changed = |it: &fs::Metadata| (it.ctime(), it.ctime_nsec());
        while changed(&path.metadata().unwrap()) == changed(&before) {
            program.write_all_at(b"?", before.len() - 1).unwrap();
            program.set_modified(before.modified().unwrap()).unwrap();
        }
        assert_eq!(cache.table(&file), None);
    }
}
