// SPDX-License-Identifier: MIT OR Apache-2.0

//! Follows threads, their names and their mappings through a file's records.

use crate::bytes::Bytes;
use crate::clock::Clock;
use crate::features::build_id_entry;
use crate::objects::{Identity, KERNEL, Objects};
use crate::space::Space;
use crate::{Mapping, Object, ObjectId, PerfFile, Record, jit, kernel, kind};
use oxprof_profile::{BString, FileId, FileKind, Process, ProcessId, Profile, Thread, ThreadId};
use oxprof_symbols::Search;
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// In `misc`: the processor's mode.
pub(crate) const MODE: u16 = 7;
pub(crate) const MODE_KERNEL: u16 = 1;
pub(crate) const MODE_USER: u16 = 2;
/// In `misc`: a `COMM` comes from an exec, or a `FORK` is perf's account of an older task.
const EXEC: u16 = 1 << 13;
/// In `misc`: an `MMAP2` has a build ID in place of an inode.
const HAS_BUILD_ID: u16 = 1 << 14;
/// Through how many forks JIT code keeps its name.
const MAX_FOREBEARS: usize = 16;

#[derive(Default)]
struct ProcessState {
    /// Shared with its parent until either maps something.
    space: Rc<Space>,
    parent: Option<u32>,
    /// When it was forked, if during the recording.
    born: Option<u64>,
    id: Option<ProcessId>,
}

#[derive(Default)]
struct ThreadState {
    name: Option<BString>,
    id: Option<ThreadId>,
}

/// The threads and mappings at one moment of a recording, for use with one [`Profile`].
///
/// A task is kept after its exit, since the kernel samples it for a while longer.
pub struct Tasks<'a> {
    perf: &'a PerfFile,
    processes: FxHashMap<u32, ProcessState>,
    threads: FxHashMap<u32, ThreadState>,
    pub(crate) kernel_space: Space,
    /// A symbol of the kernel, and its address.
    anchor: (BString, u64),
    pub(crate) objects: Objects,
    /// Rises whenever an address may have changed its meaning.
    pub(crate) version: u64,
}

impl<'a> Tasks<'a> {
    /// The moment before the first record of `perf`.
    pub fn new(perf: &'a PerfFile) -> Self {
        Self {
            perf,
            processes: FxHashMap::default(),
            threads: FxHashMap::default(),
            kernel_space: Space::default(),
            anchor: Default::default(),
            objects: Objects::new(perf),
            version: 0,
        }
    }

    /// Takes note of a record of any kind. Returns false if it is damaged.
    pub fn apply(&mut self, record: &Record<'_>) -> bool {
        let applied = match record.kind {
            kind::MMAP | kind::MMAP2 => self.map(record),
            kind::COMM => self.rename(record),
            kind::FORK => self.fork(record),
            kind::KSYMBOL => self.kernel_symbol(record),
            kind::BUILD_ID => build_id_entry(record.bytes)
                .map(|(path, build_id)| self.objects.note_build_id(path, build_id)),
            _ => return true,
        };
        self.version += 1;
        applied.is_some()
    }

    fn time(&self, record: &Record<'_>) -> u64 {
        let time = self.perf.sample_id(record).and_then(|id| id.time);
        time.filter(|&time| time != u64::MAX).unwrap_or(0)
    }

    fn map(&mut self, record: &Record<'_>) -> Option<()> {
        let mut body = Bytes(record.body());
        let (pid, _tid) = (body.u32()?, body.u32()?);
        let (start, size, offset) = (body.u64()?, body.u64()?, body.u64()?);
        let mut identity = Identity::default();
        if record.kind == kind::MMAP2 {
            let file = body.take(32)?;
            if record.misc & HAS_BUILD_ID != 0 {
                identity.build_id = file[4..][..file[0].min(20).into()].to_vec();
            } else {
                let mut file = Bytes::at(file, 8);
                (identity.inode, identity.generation) = (file.u64()?, file.u64()?);
            }
        }
        let (mut name, mode) = (body.text(), record.misc & MODE);
        let kind = match name {
            _ if mode > MODE_USER || size == 0 => return Some(()),
            _ if mode == MODE_KERNEL && name.starts_with(KERNEL) => {
                self.anchor = (name[KERNEL.len()..].into(), offset);
                name = KERNEL;
                FileKind::Kernel
            }
            [b'/' | b'[', ..] if mode == MODE_KERNEL => FileKind::Module,
            _ if mode == MODE_KERNEL => return Some(()),
            // A 32-bit task has another vDSO, of which perf notes nothing.
            b"[vdso]" if start < 1 << 32 && self.is_wide() => {
                name = b"[vdso32]";
                FileKind::Vdso
            }
            b"[vdso]" => FileKind::Vdso,
            _ if is_anonymous(name) => {
                (name, identity) = (b"[anon]", Identity::default());
                identity.pid = pid;
                FileKind::Anonymous
            }
            _ => FileKind::Elf,
        };
        if kind == FileKind::Module {
            identity.start = start;
        }
        let since = self.time(record);
        let mapping = Mapping {
            start,
            end: start.saturating_add(size),
            offset: match kind {
                FileKind::Elf => offset,
                FileKind::Vdso => 0,
                _ => start,
            },
            object: self.objects.add(kind, name, identity, since),
            since,
        };
        if kind.is_kernel() {
            self.kernel_space.insert(mapping);
        } else {
            Rc::make_mut(&mut self.processes.entry(pid).or_default().space).insert(mapping);
        }
        Some(())
    }

    fn is_wide(&self) -> bool {
        let last = self.kernel_space.mappings().next_back();
        last.is_none_or(|last| last.start >= 1 << 32)
    }

    /// A BPF program or a trampoline. Each is an object of its own, as another may take its place.
    fn kernel_symbol(&mut self, record: &Record<'_>) -> Option<()> {
        const UNREGISTER: u16 = 1;
        let mut body = Bytes(record.body());
        let (start, size, _, flags) = (body.u64()?, body.u32()?, body.u16()?, body.u16()?);
        if flags & UNREGISTER != 0 || size == 0 {
            return Some(());
        }
        let identity = Identity {
            start,
            function: Some((body.text().into(), size.into())),
            ..Identity::default()
        };
        let object = self.objects.add(FileKind::Kernel, b"[bpf]", identity, 0);
        self.kernel_space.insert(Mapping {
            start,
            end: start.saturating_add(size.into()),
            offset: start,
            object,
            since: self.time(record),
        });
        Some(())
    }

    fn rename(&mut self, record: &Record<'_>) -> Option<()> {
        let mut body = Bytes(record.body());
        let (pid, tid) = (body.u32()?, body.u32()?);
        let (name, id) = (Some(body.text().into()), None);
        self.threads.insert(tid, ThreadState { name, id });
        let process = self.processes.entry(pid).or_default();
        if pid == tid {
            process.id = None;
        }
        if record.misc & EXEC != 0 {
            process.space = Rc::default();
        }
        Some(())
    }

    fn fork(&mut self, record: &Record<'_>) -> Option<()> {
        let mut body = Bytes(record.body());
        let (pid, parent) = (body.u32()?, body.u32()?);
        let (tid, parent_tid) = (body.u32()?, body.u32()?);
        let name = self.threads.get(&parent_tid).and_then(|it| it.name.clone());
        self.threads.insert(tid, ThreadState { name, id: None });
        if pid == tid {
            let inherited = self.processes.get(&parent);
            let inherited = inherited.filter(|_| record.misc & EXEC == 0);
            let space = inherited.map(|it| it.space.clone()).unwrap_or_default();
            let process = ProcessState {
                space: self.inherit(space, pid),
                parent: Some(parent),
                born: Some(self.time(record)).filter(|&time| time != 0),
                id: None,
            };
            self.processes.insert(pid, process);
        }
        Some(())
    }

    /// Makes the anonymous memory in `space` that of `heir`, which may put other code there.
    fn inherit(&mut self, mut space: Rc<Space>, heir: u32) -> Rc<Space> {
        let is_own = |it: &&Mapping| self.object(it.object).file.kind == FileKind::Anonymous;
        let own: Vec<_> = space.mappings().filter(is_own).copied().collect();
        for mapping in own {
            let Object { file, identity, .. } = self.object(mapping.object).clone();
            let forebears = [identity.pid].into_iter().chain(identity.forebears);
            let identity = Identity {
                pid: heir,
                forebears: forebears.take(MAX_FOREBEARS).collect(),
                ..Identity::default()
            };
            let object = (self.objects).add(file.kind, &file.path, identity, mapping.since);
            Rc::make_mut(&mut space).insert(Mapping { object, ..mapping });
        }
        space
    }

    #[inline]
    pub(crate) fn space(&self, pid: u32) -> Option<&Space> {
        self.processes.get(&pid).map(|process| &*process.space)
    }

    /// What process `pid`, or else the kernel, has at `address`.
    pub fn mapping(&self, pid: u32, address: u64) -> Option<Mapping> {
        let own = self.space(pid).and_then(|space| space.find(address));
        own.or_else(|| self.kernel_space.find(address)).copied()
    }

    /// What a mapping refers to.
    pub fn object(&self, id: ObjectId) -> &Object {
        self.objects.get(id)
    }

    /// The row of an object in `profile`, added if it is new.
    pub fn file(&mut self, profile: &mut Profile, id: ObjectId) -> FileId {
        self.objects.file_id(profile, id)
    }

    /// The row of a thread in `profile`, under its present name and that of its process.
    #[inline]
    pub fn thread(&mut self, profile: &mut Profile, pid: u32, tid: u32) -> ThreadId {
        let process = self.processes.get(&pid).and_then(|process| process.id);
        let known = self.threads.get(&tid).and_then(|thread| thread.id);
        let known = known.filter(|&id| Some(profile.threads[id].process) == process);
        known.unwrap_or_else(|| self.add_thread(profile, pid, tid))
    }

    fn add_thread(&mut self, profile: &mut Profile, pid: u32, tid: u32) -> ThreadId {
        let name = |tid| {
            let known = self.threads.get(&tid).and_then(|it| it.name.clone());
            known.unwrap_or_else(|| match tid {
                0 => "swapper".into(),
                _ => format!(":{}", tid as i32).into(),
            })
        };
        let state = self.processes.entry(pid).or_default();
        let process = *state.id.get_or_insert_with(|| {
            profile.processes.push(Process {
                pid,
                name: name(pid),
                parent: state.parent,
                arguments: Vec::new(),
            })
        });
        let name = name(tid);
        let id = profile.threads.push(Thread { process, tid, name });
        self.threads.entry(tid).or_default().id = Some(id);
        id
    }

    /// Names the locations of `profile`, the kernel's too, once all records have been applied.
    pub fn name(&self, profile: &mut Profile, search: &Search) {
        let clock = Clock::new(self.perf, &profile.about);
        self.objects.settle(profile, &clock);
        // Where no ELF file holds the code, offsets are addresses.
        let mut addresses = FxHashMap::<FileId, Vec<_>>::default();
        for (id, location) in profile.locations.iter() {
            if profile.files[location.file].kind != FileKind::Elf {
                let list = addresses.entry(location.file).or_default();
                list.push((location.offset, id));
            }
        }
        addresses.values_mut().for_each(|list| list.sort_unstable());
        let mut in_kernel = Vec::new();
        for object in &self.objects.all {
            let Some(mut wanted) = object.id.and_then(|id| addresses.remove(&id)) else {
                continue;
            };
            if object.file.kind.is_kernel() {
                in_kernel.push((object, wanted));
            } else if object.file.kind == FileKind::Anonymous {
                let Identity { pid, forebears, .. } = &object.identity;
                for &pid in [pid].into_iter().chain(forebears) {
                    let born = self.processes.get(&pid).and_then(|process| process.born);
                    jit::name(profile, &clock, (pid, born), &wanted, search);
                    wanted.retain(|&(_, id)| profile.locations[id].function.is_none());
                }
            }
        }
        kernel::name(profile, &self.objects, in_kernel, &self.anchor, search);
        oxprof_symbols::name_profile(profile, search);
    }
}

fn is_anonymous(name: &[u8]) -> bool {
    let prefixes = ["//anon", "[", "/dev/zero", "/anon_hugepage", "/SYSV"];
    let mut prefixes = prefixes.iter();
    name.is_empty() || prefixes.any(|prefix| name.starts_with(prefix.as_bytes()))
}
