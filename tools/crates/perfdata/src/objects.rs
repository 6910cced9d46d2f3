// SPDX-License-Identifier: MIT OR Apache-2.0

//! The files and other objects that were mapped, and whether the files on this machine are still
//! the same.
//!
//! Unless the kernel put a build ID into each mapping record, perf reads one for each *path* when
//! the recording ends. That build ID says nothing about a file that was at the path earlier. So
//! inodes and modification times are compared too, and a file that may have been replaced gets no
//! names.

use crate::PerfFile;
use crate::provenance::Provenance;
use oxprof_abi::RuntimeAddress;
use oxprof_profile::{BString, ByteSlice, File, FileId, FileKind, Profile};
use rustc_hash::FxHashMap;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, UNIX_EPOCH};

/// The name that perf gives the kernel. In a mapping record, the name of a symbol follows it.
pub(crate) const KERNEL: &[u8] = b"[kernel.kallsyms]";

/// Identifies a file or other memory that was mapped. [`Tasks::object`](crate::Tasks::object)
/// describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectId(usize);

/// A file or other memory that was mapped.
#[derive(Clone, Debug)]
pub(crate) struct Object {
    /// The object as a profile describes it.
    pub file: File,
    pub(crate) identity: Identity,
    /// The time at which the object was first mapped, or 0 if that was before the recording.
    since: u64,
    /// The object's row in the profile, once something has needed the row.
    pub(crate) id: Option<FileId>,
}

/// The facts that tell two objects of the same name apart. A field that is not known, or does not
/// apply, is empty or 0.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Identity {
    pub build_id: Vec<u8>,
    pub inode: u64,
    pub generation: u64,
    /// The process that anonymous memory belongs to.
    pub pid: u32,
    /// The processes from which `pid` inherited the anonymous memory, its parent first.
    pub ancestors: Vec<u32>,
    /// The address at which a module or a BPF program was loaded.
    pub start: RuntimeAddress,
    /// The name and size of a BPF program.
    pub function: Option<(BString, u64)>,
}

impl Identity {
    /// Whether both describe the same object. A generation of 0 matches any other, because perf
    /// records none for what was mapped before it started.
    fn is(&self, other: &Self) -> bool {
        let generations = [self.generation, other.generation];
        (&self.build_id, self.inode) == (&other.build_id, other.inode)
            && (self.pid, self.start, &self.function) == (other.pid, other.start, &other.function)
            && self.ancestors == other.ancestors
            && (generations[0] == generations[1] || generations.contains(&0))
    }

    /// Whether the recorded inode is the one with this number and generation. A file system reuses
    /// the numbers of deleted files, and only the generation, where both sides have one, shows that.
    fn is_inode(&self, number: u64, generation: Option<u32>) -> bool {
        let differs = |now: u32| self.generation != 0 && self.generation != u64::from(now);
        self.inode == number && !generation.is_some_and(differs)
    }
}

/// Every object that was mapped during a recording, each listed once.
#[derive(Clone, Default)]
pub(crate) struct Objects {
    pub all: Vec<Object>,
    /// The objects that share a name and, for anonymous memory, a process, or for a BPF program, an
    /// address. The one that was mapped most recently is last.
    by_name: FxHashMap<(BString, u64), Vec<ObjectId>>,
    /// The build ID that perf read from each path. It is empty if perf gave different ones for the
    /// path.
    build_ids: FxHashMap<BString, Vec<u8>>,
}

impl Objects {
    /// The object of the addresses that are in no mapping.
    pub const UNKNOWN: ObjectId = ObjectId(0);
    /// Stands for the kernel if the file has no mapping of it. perf records none for a user from whom
    /// the kernel's addresses are hidden.
    pub const UNMAPPED_KERNEL: ObjectId = ObjectId(1);

    pub fn new(perf: &PerfFile) -> Self {
        let mut objects = Self::default();
        objects.add(FileKind::Unknown, b"[unknown]", Identity::default(), 0);
        objects.add(FileKind::Kernel, b"[kernel]", Identity::default(), 0);
        for (path, build_id) in perf.build_ids() {
            objects.note_build_id(path, build_id);
        }
        objects
    }

    /// Notes the build ID that perf read from `path`. It applies to the objects of that path whose
    /// mapping records had no build ID.
    pub fn note_build_id(&mut self, path: &[u8], build_id: &[u8]) {
        let known = self.build_ids.entry(path.into());
        let known = known.or_insert_with(|| build_id.to_vec());
        if known != build_id {
            known.clear();
        }
        for id in self.by_name.get(&(path.into(), 0)).into_iter().flatten() {
            let object = &mut self.all[id.0];
            if object.identity.build_id.is_empty() {
                object.file.build_id.clone_from(known);
            }
        }
    }

    /// Finds the object that has this name and identity, or adds it as first mapped at the time
    /// `since`.
    pub fn add(&mut self, kind: FileKind, name: &[u8], identity: Identity, since: u64) -> ObjectId {
        let place = match identity.function {
            Some(_) => identity.start.0,
            None => identity.pid.into(),
        };
        let alike = self.by_name.entry((name.into(), place)).or_default();
        let mut known = alike.iter();
        if let Some(at) = known.rposition(|id| self.all[id.0].identity.is(&identity)) {
            alike[at..].rotate_left(1);
            return alike[alike.len() - 1];
        }
        let build_id = Some(&identity.build_id).filter(|own| !own.is_empty());
        let build_id = build_id.or(self.build_ids.get(name.as_bstr()));
        let file = File {
            build_id: build_id.cloned().unwrap_or_default(),
            ..File::new(kind, label(kind, name))
        };
        alike.push(ObjectId(self.all.len()));
        self.all.push(Object {
            file,
            identity,
            since,
            id: None,
        });
        ObjectId(self.all.len() - 1)
    }

    pub fn has(&self, id: ObjectId) -> bool {
        id.0 < self.all.len()
    }

    pub fn get(&self, id: ObjectId) -> &Object {
        &self.all[id.0]
    }

    #[inline]
    pub fn file_id(&mut self, profile: &mut Profile, id: ObjectId) -> FileId {
        let Object { file, id, .. } = &mut self.all[id.0];
        *id.get_or_insert_with(|| profile.files.push(file.clone()))
    }

    /// Replaces the files of `profile` by their [verified](Self::verified) forms.
    pub fn verify(&self, profile: &mut Profile, origin: &Provenance) {
        for (index, object) in self.all.iter().enumerate() {
            if let Some(file) = object.id {
                profile.files[file] = self.verified(ObjectId(index), origin);
            }
        }
    }

    /// The file of the object `id` with its final build ID, which is known once all mappings are. A
    /// file whose path may have led to other contents when it was mapped is marked as deleted
    /// instead, so that neither names nor unwind rules are taken from it.
    pub fn verified(&self, id: ObjectId, origin: &Provenance) -> File {
        let object = self.get(id);
        let mut file = object.file.clone();
        if file.kind == FileKind::Vdso && file.build_id.is_empty() {
            file.build_id = crate::kernel::vdso_build_id(self, &file.path).unwrap_or_default();
        }
        if file.kind == FileKind::Elf && object.identity.inode != 0 {
            let alike = self.by_name.get(&(file.path.clone(), 0));
            if !alike.is_some_and(|alike| self.is_trusted(id, alike, origin)) {
                (file.build_id, file.deleted) = (Vec::new(), true);
            }
        }
        file
    }

    /// Whether the build ID of the object `id`, or the file now at its path, describes what was
    /// mapped. `alike` lists all the objects that had the path.
    fn is_trusted(&self, id: ObjectId, alike: &[ObjectId], origin: &Provenance) -> bool {
        let Object { file, since, .. } = self.get(id);
        let by_build_id = !file.build_id.is_empty() && alike.len() == 1;
        let path = file.path.to_path_lossy();
        let now = path.metadata().ok();
        let Some((modified, now)) = now.and_then(|now| Some((now.modified().ok()?, now))) else {
            return by_build_id;
        };
        // A file that changed after the recording is of no use, but perf had read the build ID by
        // then.
        if origin.is_after_recording(modified) {
            return by_build_id;
        }
        if is_injected(&file.path) {
            return true;
        }
        // The file was written while the recording ran, after it had been mapped.
        if origin.same_host && origin.is_after(modified, *since) {
            return false;
        }
        let generation = oxprof_symbols::inode_generation(&path);
        let is_there = |it: &&ObjectId| self.get(**it).identity.is_inode(now.ino(), generation);
        if alike.iter().rfind(is_there) == Some(&id) {
            return true;
        }
        // The path leads to another inode. If that inode was put there during the recording, perf
        // read the wrong build ID. Otherwise the build ID stands: the process may have been in a
        // container, where the path led elsewhere.
        let placed = UNIX_EPOCH + Duration::from_secs(now.ctime().clamp(0, 1 << 40) as u64);
        let meanwhile = !origin.is_before(placed, *since) && !origin.is_after_recording(placed);
        by_build_id && !(origin.same_host && meanwhile)
    }
}

/// Whether `perf inject --jit` made the file. Such a file is written together with perf.data, long
/// after its code ran, so its time proves nothing.
fn is_injected(path: &[u8]) -> bool {
    let name = path.rsplit_str("/").next().unwrap_or(path);
    let numbers = name.strip_prefix(b"jitted-");
    let numbers = numbers.and_then(|rest| rest.strip_suffix(b".so"));
    numbers.is_some_and(|it| it.iter().all(|&byte| byte == b'-' || byte.is_ascii_digit()))
}

/// The name under which a profile shows the object: `[kernel]` for the kernel, `[name]` for a
/// module, and else the recorded name.
fn label(kind: FileKind, name: &[u8]) -> BString {
    match kind {
        FileKind::Kernel if name == KERNEL => "[kernel]".into(),
        FileKind::Module if !name.starts_with(b"[") => {
            let base = name.rsplit_str("/").next().unwrap_or(name);
            let module = base.split_str(".ko").next().unwrap_or(base);
            [b"[", &module.replace("-", "_")[..], b"]"].concat().into()
        }
        _ => name.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::Identity;

    #[test]
    fn a_reused_inode_number_is_told_by_its_generation() {
        let recorded = |generation| Identity {
            inode: 5,
            generation,
            ..Identity::default()
        };
        assert!(recorded(8).is_inode(5, Some(8)));
        assert!(!recorded(8).is_inode(5, Some(9)));
        assert!(!recorded(8).is_inode(6, Some(8)));
        assert!(recorded(8).is_inode(5, None) && recorded(0).is_inode(5, Some(9)));
    }
}
