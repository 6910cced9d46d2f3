// SPDX-License-Identifier: MIT OR Apache-2.0

//! Follows threads, their names and their mappings through a file's records.

use crate::objects::{Identity, KERNEL, Objects};
use crate::provenance::Provenance;
use crate::space::Space;
use crate::{Fork, Mapping, Mmap, Mode, ObjectId, PerfFile, RawRecord, Record, Task, jit, kernel};
use oxprof_abi::{FileOffset, RuntimeAddress};
use oxprof_profile::{
    BString, File, FileId, FileKind, Process, ProcessId, Profile, Thread, ThreadId,
};
use oxprof_symbols::Search;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// JIT code is looked up in the perf maps of at most this many ancestors of a process.
const MAX_ANCESTORS: usize = 16;

/// The name of memory that has no file.
const ANONYMOUS: &[u8] = b"[anon]";

#[derive(Default)]
struct ProcessState {
    space: Space,
    /// How many forks lie between the first known ancestor and this process.
    generation: u32,
    /// The nearest of those ancestors, the parent first.
    ancestors: Vec<u32>,
    /// The objects for inherited anonymous memory, each with how many ancestors have had it.
    inherited: Vec<(usize, ObjectId)>,
    parent: Option<u32>,
    /// The time of the fork, if that happened during the recording.
    born: Option<u64>,
    /// The process's row in the profile. A change of name clears it, so that a new row is made.
    id: Option<ProcessId>,
}

#[derive(Default)]
struct ThreadState {
    name: Option<BString>,
    id: Option<ThreadId>,
}

/// The threads, processes and mappings at one moment of a recording.
///
/// Give every record to [`apply`](Self::apply) in the order of time. Between records, ask what is
/// mapped at an address, or for the row of a thread or a file in a [`Profile`]. The rows are
/// remembered, so every call must be given the same profile. At the end, [`name`](Self::name) fills
/// in the functions.
///
/// A task is kept after its exit record, because the kernel can sample it for a while longer.
pub struct Tasks<'a> {
    perf: &'a PerfFile,
    processes: FxHashMap<u32, ProcessState>,
    threads: FxHashMap<u32, ThreadState>,
    /// The former mappings of each process that may still be in the middle of an exec.
    before_exec: FxHashMap<u32, Space>,
    pub(crate) kernel_space: Space,
    /// The kernel itself. Its addresses that are in no mapping count as its own, because perf's
    /// mapping leaves out some code, such as that which started the idle tasks.
    pub(crate) kernel: ObjectId,
    /// A symbol of the kernel and its recorded address, which together reveal the KASLR offset.
    anchor: (BString, u64),
    pub(crate) objects: Objects,
    /// Rises whenever an address may have changed its meaning.
    pub(crate) version: u64,
}

impl<'a> Tasks<'a> {
    /// The state before the first record of `perf`, in which nothing is mapped.
    pub fn new(perf: &'a PerfFile) -> Self {
        Self {
            perf,
            processes: FxHashMap::default(),
            threads: FxHashMap::default(),
            before_exec: FxHashMap::default(),
            kernel_space: Space::default(),
            kernel: Objects::UNMAPPED_KERNEL,
            anchor: Default::default(),
            objects: Objects::new(perf),
            version: 0,
        }
    }

    /// Parses a record of any type, makes the change that it reports, and returns the parsed record
    /// for the caller's own use. Returns `None` if the record is damaged.
    #[inline]
    pub fn apply<'r>(&mut self, raw: &RawRecord<'r>) -> Option<Record<'r>> {
        let record = self.perf.parser.parse(raw);
        match &record {
            Some(Record::Mmap(mmap)) => self.map(mmap, self.time(raw)),
            Some(Record::Comm(task, name)) => _ = self.rename(*task, name),
            Some(Record::Exec(task, name)) => {
                let old = std::mem::take(&mut self.rename(*task, name).space);
                self.before_exec.insert(task.pid, old);
            }
            Some(Record::Exit(task)) => {
                self.before_exec.remove(&task.pid);
                return record;
            }
            Some(Record::Fork(fork)) => self.fork(fork, self.time(raw)),
            &Some(Record::Ksymbol(start, size @ 1.., name)) => {
                self.kernel_symbol(start, size, name, self.time(raw));
            }
            Some(Record::BuildId(path, build_id)) => self.objects.note_build_id(path, build_id),
            _ => return record,
        }
        self.version += 1;
        record
    }

    /// The time of a record, or 0 if it has none.
    fn time(&self, raw: &RawRecord<'_>) -> u64 {
        let time = self.perf.parser.sample_id(raw).and_then(|id| id.time);
        time.filter(|&time| time != u64::MAX).unwrap_or(0)
    }

    /// Works out from its name what kind of object `mmap` maps, and adds the mapping.
    fn map(&mut self, mmap: &Mmap<'_>, since: u64) {
        let (mut name, mode, start, pid) = (mmap.path, mmap.mode, mmap.start, mmap.task.pid);
        let mut identity = Identity::default();
        (identity.build_id, (identity.inode, identity.generation)) =
            (mmap.build_id.into(), mmap.inode);
        let kind = match name {
            _ if mode == Mode::Virtual || mmap.size == 0 => return,
            _ if mode == Mode::Kernel && name.starts_with(KERNEL) => {
                self.anchor = (name[KERNEL.len()..].into(), mmap.offset.0);
                name = KERNEL;
                FileKind::Kernel
            }
            [b'/' | b'[', ..] if mode == Mode::Kernel => FileKind::Module,
            _ if mode == Mode::Kernel => return,
            // A 32-bit task on a 64-bit kernel has a different vDSO, whose build ID perf does not
            // record.
            b"[vdso]" if start.0 < 1 << 32 && self.is_64_bit() => {
                name = b"[vdso32]";
                FileKind::Vdso
            }
            b"[vdso]" => FileKind::Vdso,
            // A JIT that maps its code twice, to write and to run, shares a file without a name.
            _ if is_anonymous(name) || mmap.shared && name.ends_with(b" (deleted)") => {
                (name, identity) = (ANONYMOUS, Identity::default());
                identity.pid = pid;
                FileKind::Anonymous
            }
            _ => FileKind::Elf,
        };
        if kind == FileKind::Module {
            identity.start = start;
        }
        let mut mapping = Mapping {
            generation: 0,
            is_code: !mmap.is_data,
            start,
            end: RuntimeAddress(start.0.saturating_add(mmap.size)),
            offset: match kind {
                FileKind::Elf => mmap.offset,
                FileKind::Vdso => FileOffset(0),
                _ => FileOffset(start.0),
            },
            object: self.objects.add(kind, name, identity, since),
            since,
        };
        if kind == FileKind::Kernel {
            self.kernel = mapping.object;
        }
        if kind.is_kernel() {
            self.kernel_space.insert(mapping);
        } else {
            let process = self.processes.entry(pid).or_default();
            mapping.generation = process.generation;
            process.space.insert(mapping);
        }
    }

    /// Whether the recorded kernel has 64-bit addresses. That is assumed until it is mapped.
    fn is_64_bit(&self) -> bool {
        let last = self.kernel_space.mappings().next_back();
        last.is_none_or(|last| last.start.0 >= 1 << 32)
    }

    /// Maps a BPF program or a trampoline. Each is an object of its own, because the kernel may
    /// later put other code at the same address.
    fn kernel_symbol(&mut self, start: RuntimeAddress, size: u64, name: &[u8], since: u64) {
        let identity = Identity {
            start,
            function: Some((name.into(), size)),
            ..Identity::default()
        };
        let object = self.objects.add(FileKind::Kernel, b"[bpf]", identity, 0);
        self.kernel_space.insert(Mapping {
            start,
            end: RuntimeAddress(start.0.saturating_add(size)),
            offset: FileOffset(start.0),
            object,
            since,
            is_code: true,
            generation: 0,
        });
    }

    /// Gives a thread a new name, and returns its process. A process has its main thread's name.
    fn rename(&mut self, Task { pid, tid }: Task, name: &[u8]) -> &mut ProcessState {
        let name = Some(name.into());
        self.threads.insert(tid, ThreadState { name, id: None });
        let process = self.processes.entry(pid).or_default();
        if pid == tid {
            process.id = None;
        }
        process
    }

    fn fork(&mut self, fork: &Fork, time: u64) {
        let (Task { pid, tid }, parent) = (fork.child, fork.parent);
        let name = self.threads.get(&parent.tid).and_then(|it| it.name.clone());
        self.threads.insert(tid, ThreadState { name, id: None });
        if pid == tid {
            let inherited = self.processes.get(&parent.pid);
            let inherited = inherited.filter(|_| !fork.is_synthesized);
            let earlier = inherited.into_iter().flat_map(|it| &it.ancestors).copied();
            let ancestors = [parent.pid].into_iter().chain(earlier);
            let process = ProcessState {
                space: inherited.map(|it| it.space.clone()).unwrap_or_default(),
                generation: inherited.map_or(0, |it| it.generation.saturating_add(1)),
                ancestors: ancestors.take(MAX_ANCESTORS).collect(),
                inherited: Vec::new(),
                parent: Some(parent.pid),
                born: Some(time).filter(|&time| time != 0),
                id: None,
            };
            self.processes.insert(pid, process);
        }
    }

    /// The object that `mapping` shows in the process `pid`. Anonymous memory that the process has
    /// inherited is an object of its own, because a JIT in the child may put other code there.
    #[inline]
    pub(crate) fn object_in(&mut self, pid: u32, mapping: &Mapping) -> ObjectId {
        if self.object(mapping.object).kind != FileKind::Anonymous {
            return mapping.object;
        }
        let process = self.processes.entry(pid).or_default();
        let forks = process.generation.saturating_sub(mapping.generation) as usize;
        let forks = forks.min(process.ancestors.len());
        if forks == 0 {
            return mapping.object;
        }
        if let Some(&(_, object)) = process.inherited.iter().find(|it| it.0 == forks) {
            return object;
        }
        let identity = Identity {
            pid,
            ancestors: process.ancestors[..forks].to_vec(),
            ..Identity::default()
        };
        let object = (self.objects).add(FileKind::Anonymous, ANONYMOUS, identity, mapping.since);
        process.inherited.push((forks, object));
        object
    }

    #[inline]
    pub(crate) fn space(&self, pid: u32) -> Option<&Space> {
        self.processes.get(&pid).map(|process| &process.space)
    }

    /// Whether a sample in `mode`, whose user registers point at `pc`, was taken in the middle of an
    /// exec. The registers are then still those of the old program, and the mappings are the new
    /// one's. The exec is over once the process is seen at an address that only the new program has.
    #[inline]
    pub(crate) fn is_in_exec(&mut self, pid: u32, mode: Mode, pc: RuntimeAddress) -> bool {
        let Some(old) = self.before_exec.get(&pid) else {
            return false;
        };
        let is_new = || self.space(pid).is_some_and(|new| new.find(pc).is_some());
        let is_over = mode == Mode::User || (old.find(pc).is_none() && is_new());
        if is_over {
            self.before_exec.remove(&pid);
        }
        !is_over
    }

    /// The mapping that holds `address` in the process `pid` or, failing that, in the kernel.
    pub fn mapping(&self, pid: u32, address: RuntimeAddress) -> Option<Mapping> {
        let own = self.space(pid).and_then(|space| space.find(address));
        own.or_else(|| self.kernel_space.find(address)).copied()
    }

    /// Describes the file or other memory that a mapping refers to.
    pub fn object(&self, id: ObjectId) -> &File {
        &self.objects.get(id).file
    }

    /// The row of an object in `profile`. The row is added on first use.
    pub fn file(&mut self, profile: &mut Profile, id: ObjectId) -> FileId {
        self.objects.file_id(profile, id)
    }

    /// The row of a thread in `profile`. A new row is added whenever the thread or its process has
    /// changed its name, so that each sample keeps the names of its own time.
    #[inline]
    pub fn thread(&mut self, profile: &mut Profile, Task { pid, tid }: Task) -> ThreadId {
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
                ..Process::default()
            })
        });
        let name = name(tid);
        let id = profile.threads.push(Thread { process, tid, name });
        self.threads.entry(tid).or_default().id = Some(id);
        id
    }

    /// Finds the function of each location in `profile`, in programs, JIT code and the kernel. Call
    /// this once, after the last record.
    pub fn name(&self, profile: &mut Profile, search: &Search) {
        let origin = Provenance::new(self.perf, &profile.about);
        self.objects.verify(profile, &origin);
        // The symbols crate names the code in ELF files. Gather the other locations by file; their
        // offsets are run-time addresses.
        let mut addresses = FxHashMap::<FileId, Vec<_>>::default();
        for (id, location) in profile.locations.iter() {
            if profile.files[location.file].kind != FileKind::Elf {
                let list = addresses.entry(location.file).or_default();
                list.push((location.offset, id));
            }
        }
        addresses.values_mut().for_each(|list| list.sort_unstable());
        if let Some(unmapped) = self.objects.get(Objects::UNMAPPED_KERNEL).id {
            addresses.remove(&unmapped);
        }
        let (mut in_kernel, mut anonymous) = (Vec::new(), Vec::new());
        for object in &self.objects.all {
            let Some(wanted) = object.id.and_then(|id| addresses.remove(&id)) else {
                continue;
            };
            if object.file.kind.is_kernel() {
                in_kernel.push((object, wanted));
            } else if object.file.kind == FileKind::Anonymous {
                anonymous.push((&object.identity, wanted));
            }
        }
        // Code that the process's own perf map does not name may have been compiled before a fork,
        // so the maps of its ancestors are tried next. In each round a map is read once, for all
        // the descendants that need it.
        for round in 0..=MAX_ANCESTORS {
            let mut by_pid = BTreeMap::<u32, Vec<_>>::new();
            for (Identity { pid, ancestors, .. }, wanted) in &anonymous {
                if let Some(&pid) = [pid].into_iter().chain(ancestors).nth(round) {
                    let unnamed =
                        (wanted.iter()).filter(|it| profile.locations[it.1].function.is_none());
                    by_pid.entry(pid).or_default().extend(unnamed);
                }
            }
            for (pid, mut wanted) in by_pid.into_iter().filter(|it| !it.1.is_empty()) {
                wanted.sort_unstable();
                let born = self.processes.get(&pid).and_then(|process| process.born);
                jit::name(profile, &origin, (pid, born), &wanted, search);
            }
        }
        kernel::name(profile, &self.objects, in_kernel, &self.anchor, search);
        oxprof_symbols::name_profile(profile, search);
    }
}

/// Whether a mapping of this name has no file that symbols could be read from.
fn is_anonymous(name: &[u8]) -> bool {
    let prefixes = ["//anon", "[", "/dev/zero", "/anon_hugepage", "/SYSV"];
    let mut prefixes = prefixes.iter();
    name.is_empty() || prefixes.any(|prefix| name.starts_with(prefix.as_bytes()))
}
