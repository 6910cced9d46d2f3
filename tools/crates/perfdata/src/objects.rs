// SPDX-License-Identifier: MIT OR Apache-2.0

//! The things that were mapped, and whether the files of today can be trusted to be those.
//!
//! Unless the kernel put a build ID in each mapping record, perf reads one for each *path* when the
//! recording ends. That says nothing about a file that was at the path earlier.

use crate::PerfFile;
use crate::clock::Clock;
use oxprof_profile::{BString, ByteSlice, File, FileId, FileKind, Profile};
use rustc_hash::FxHashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

/// The name that perf gives the kernel. A mapping's name goes on with a symbol.
pub(crate) const KERNEL: &[u8] = b"[kernel.kallsyms]";

/// Stands for an [`Object`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectId(usize);

/// A file or other memory that was mapped.
#[derive(Clone, Debug)]
pub struct Object {
    /// What is known of it.
    pub file: File,
    pub(crate) identity: Identity,
    /// When it was first mapped; 0 if before the recording.
    since: u64,
    /// Its row in the profile, once it has one.
    pub(crate) id: Option<FileId>,
}

/// What tells two objects of one name apart. What is not known is empty or 0.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Identity {
    pub build_id: Vec<u8>,
    pub inode: u64,
    pub generation: u64,
    /// The process that anonymous memory belongs to.
    pub pid: u32,
    /// The processes from which it came to that one through forks, the nearest first.
    pub forebears: Vec<u32>,
    /// Where kernel code was loaded.
    pub start: u64,
    /// The name and size of a BPF program.
    pub function: Option<(BString, u64)>,
}

impl Identity {
    /// perf gives no generation for what was mapped before it started.
    fn is(&self, other: &Self) -> bool {
        let generations = [self.generation, other.generation];
        (&self.build_id, self.inode) == (&other.build_id, other.inode)
            && (self.pid, self.start, &self.function) == (other.pid, other.start, &other.function)
            && self.forebears == other.forebears
            && (generations[0] == generations[1] || generations.contains(&0))
    }
}

pub(crate) struct Objects {
    pub all: Vec<Object>,
    /// By name, and process for anonymous memory; the one mapped last is last.
    by_name: FxHashMap<(BString, u32), Vec<ObjectId>>,
    /// Empty for a path that has several.
    build_ids: FxHashMap<BString, Vec<u8>>,
}

impl Objects {
    pub const UNKNOWN: ObjectId = ObjectId(0);

    pub fn new(perf: &PerfFile) -> Self {
        let mut objects = Self {
            all: Vec::new(),
            by_name: FxHashMap::default(),
            build_ids: FxHashMap::default(),
        };
        objects.add(FileKind::Unknown, b"[unknown]", Identity::default(), 0);
        for (path, build_id) in perf.build_ids() {
            objects.note_build_id(path, build_id);
        }
        objects
    }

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

    /// The object that a mapping record calls `name`.
    pub fn add(&mut self, kind: FileKind, name: &[u8], identity: Identity, since: u64) -> ObjectId {
        let alike = self.by_name.entry((name.into(), identity.pid)).or_default();
        let mut known = alike.iter();
        if let Some(at) = known.rposition(|id| self.all[id.0].identity.is(&identity)) {
            alike[at..].rotate_left(1);
            return alike[alike.len() - 1];
        }
        let build_id = Some(&identity.build_id).filter(|own| !own.is_empty());
        let build_id = build_id.or(self.build_ids.get(name.as_bstr()));
        let file = File {
            kind,
            path: label(kind, name),
            build_id: build_id.cloned().unwrap_or_default(),
            ..File::default()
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

    pub fn get(&self, id: ObjectId) -> &Object {
        &self.all[id.0]
    }

    #[inline]
    pub fn file_id(&mut self, profile: &mut Profile, id: ObjectId) -> FileId {
        let Object { file, id, .. } = &mut self.all[id.0];
        *id.get_or_insert_with(|| profile.files.push(file.clone()))
    }

    /// Marks each file that is known only by a path which may have led to another.
    pub fn settle(&self, profile: &mut Profile, clock: &Clock) {
        for alike in self.by_name.values() {
            for &id in alike {
                let object = self.get(id);
                let Some(file) = object.id.map(|id| &mut profile.files[id]) else {
                    continue;
                };
                file.build_id.clone_from(&object.file.build_id);
                if file.path == "[vdso]" && file.build_id.is_empty() {
                    file.build_id = crate::kernel::vdso_build_id(self).unwrap_or_default();
                }
                let by_inode = file.kind == FileKind::Elf && object.identity.inode != 0;
                if by_inode && !self.is_trusted(id, alike, clock) {
                    (file.build_id, file.deleted) = (Vec::new(), true);
                }
            }
        }
    }

    fn is_trusted(&self, id: ObjectId, alike: &[ObjectId], clock: &Clock) -> bool {
        let Object { file, since, .. } = self.get(id);
        let by_build_id = !file.build_id.is_empty() && alike.len() == 1;
        let path = Path::new(OsStr::from_bytes(&file.path));
        let now = path.metadata().ok();
        let Some((modified, now)) = now.and_then(|now| Some((now.modified().ok()?, now))) else {
            return by_build_id;
        };
        if clock.is_after_recording(modified) {
            return by_build_id;
        }
        if is_injected(&file.path) {
            return true;
        }
        if clock.same_host && clock.is_after(modified, *since) {
            return false;
        }
        let generation = oxprof_symbols::inode_generation(path);
        let is_there = |it: &&ObjectId| {
            let known = &self.get(**it).identity;
            let differs = |now: u32| known.generation != 0 && known.generation != u64::from(now);
            known.inode == now.ino() && !generation.is_some_and(differs)
        };
        if alike.iter().rfind(is_there) == Some(&id) {
            return true;
        }
        // Another inode took its place, or has been there all along: outside its container, say.
        let placed = UNIX_EPOCH + Duration::from_secs(now.ctime().clamp(0, 1 << 40) as u64);
        let meanwhile = !clock.is_before(placed, *since) && !clock.is_after_recording(placed);
        by_build_id && !(clock.same_host && meanwhile)
    }
}

/// Whether `perf inject --jit` made the file, as it wrote perf.data: long after the code ran.
fn is_injected(path: &[u8]) -> bool {
    let name = path.rsplit_str("/").next().unwrap_or(path);
    let numbers = name.strip_prefix(b"jitted-");
    let numbers = numbers.and_then(|rest| rest.strip_suffix(b".so"));
    numbers.is_some_and(|it| it.iter().all(|&byte| byte == b'-' || byte.is_ascii_digit()))
}

/// The name that profiles give it.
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
