// SPDX-License-Identifier: MIT OR Apache-2.0

//! Follows the processes, their threads and their mappings from one side-band record to the next.

use super::files::{MappedFile, MappedFiles, Mapper};
use super::locate::Lead;
use super::lookup::{Facts, Lookups};
use super::output::{Output, Outputs};
use oxprof_abi::User;
use oxprof_host::clock::{self, SECOND};
use oxprof_host::maps;
use oxprof_host::process::ProcDir;
use oxprof_perfdata::{Fork, Mmap, Task};
use oxprof_profile::{ByteSlice, ProcessKey, ProgramKey};
use oxprof_stream::{Record, until_nul};
use rangemap::RangeMap;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

/// How long a process is remembered after its exit, or after a gap in which it may have exited.
const EXPIRY: u64 = 5 * SECOND;
/// The least time between two look-ups of one process.
const LOOKUP_PAUSE: u64 = SECOND / 10;
/// How many generations are searched for a [`Lead::Ancestor`], and how many mappings of each.
const MAX_ANCESTORS: usize = 32;
const MAX_MAPPINGS: usize = 64;

type Name = [u8; 16];

fn name(text: &[u8]) -> Name {
    std::array::from_fn(|at| text.get(at).copied().filter(|_| at < 15).unwrap_or(0))
}

/// What lies behind some executable memory.
#[derive(Clone)]
pub enum Backing {
    Anonymous,
    Vdso,
    File(Rc<MappedFile>),
}

/// A mapping of code.
#[derive(Clone)]
pub struct Mapping {
    pub backing: Backing,
    /// The addresses and the first offset with which it was made. Other mappings may hide parts of it.
    pub range: Range<u64>,
    pub offset: u64,
    /// When it was reported.
    pub since: u64,
}

impl PartialEq for Mapping {
    fn eq(&self, other: &Self) -> bool {
        (&self.range, self.since) == (&other.range, other.since)
    }
}

impl Eq for Mapping {}

pub struct Process {
    /// The ID of the cgroup that its latest sample was in, or 0.
    pub cgroup: u64,
    pub program: ProgramKey,
    /// Whether the start time in `program` is settled. It may be later than the true one.
    has_start: bool,
    parent: u32,
    name: Name,
    /// The threads that are known to be alive.
    threads: FxHashMap<u32, Name>,
    /// Whether those are all, which is not so for threads that began before the run or in a gap.
    has_all_threads: bool,
    /// The mappings, which a child shares with its parent until either changes them. An unmapping is
    /// not reported, but no code runs there until the next mapping is.
    pub space: Rc<RangeMap<u64, Mapping>>,
    /// Whether `space` is complete. If not, it holds only the mappings that are newer than `began`.
    is_known: bool,
    /// When the program began, or when the latest gap ended. Older facts are of no use.
    began: u64,
    /// When the process last called exec, until its arguments are known.
    exec_time: Option<u64>,
    /// The process has called exec, and has not been sampled in user space since.
    pub may_be_in_exec: bool,
    /// Its ID in its own PID namespace and its user, and whether those are more than inherited.
    inner_pid: u32,
    pub user: User,
    has_status: bool,
    looked_up: u64,
    /// When it was last heard of.
    seen: u64,
    has_exited: bool,
}

impl Process {
    /// A process of which no fork has been seen.
    fn unknown(pid: u32, time: u64) -> Self {
        Self {
            cgroup: 0,
            program: ProcessKey::new(pid, time * u64::from(pid != 0)).program(0),
            has_start: false,
            parent: 0,
            name: name(if pid == 0 { b"swapper" } else { b"[unknown]" }),
            threads: FxHashMap::default(),
            has_all_threads: false,
            space: Rc::default(),
            is_known: pid == 0,
            began: 0,
            exec_time: None,
            may_be_in_exec: false,
            inner_pid: pid,
            user: oxprof_helper::own_user(),
            has_status: pid == 0,
            looked_up: 0,
            seen: time,
            has_exited: false,
        }
    }

    /// Reads the process's status, which cannot hang.
    fn read_status(&mut self) {
        if !std::mem::replace(&mut self.has_status, true) {
            let process = ProcDir::open(self.program.process.pid).ok();
            if let Some(status) = process.and_then(|it| it.status()) {
                (self.inner_pid, self.user) = (status.inner_pid, status.user());
            }
        }
    }

    pub fn mapper(&self, mapping: &Mapping) -> Mapper {
        Mapper {
            pid: self.program.process.pid,
            user: self.user,
            range: mapping.range.clone(),
        }
    }
}

pub struct Processes {
    all: FxHashMap<u32, Process>,
    pub lookups: Lookups,
    /// The files of the mappings whose records are still waiting, by their times, threads and addresses.
    foreseen: BTreeMap<(u64, u32, u64), Rc<MappedFile>>,
    /// When the latest gap in the side-band records ends.
    gap_end: u64,
    swept: u64,
    /// The processes whose events have been closed, with their names and when that was.
    closed: Vec<(u32, Name, u64)>,
    /// Whether the events belong to tasks, rather than to CPUs.
    is_per_task: bool,
}

impl Processes {
    pub fn new(lookups: Lookups, is_per_task: bool) -> Self {
        Self {
            all: FxHashMap::default(),
            lookups,
            foreseen: BTreeMap::new(),
            gap_end: 0,
            swept: 0,
            closed: Vec::new(),
            is_per_task,
        }
    }

    fn get(&mut self, pid: u32, time: u64) -> &mut Process {
        let process = (self.all.entry(pid)).or_insert_with(|| Process::unknown(pid, time));
        process.seen = time;
        process
    }

    /// Describes a sampled thread, and has whatever is missing about its process looked up.
    pub fn sampled(&mut self, task: Task, time: u64) -> (oxprof_abi::Task, &mut Process) {
        self.get(task.pid, time);
        let process = self.all.get_mut(&task.pid).expect("it has just been added");
        process.read_status();
        let is_due = time > process.looked_up + LOOKUP_PAUSE && time >= self.gap_end;
        let lacks_arguments = process.exec_time.is_some() && self.lookups.wants_arguments;
        if is_due && (!process.is_known || lacks_arguments) {
            process.looked_up = time;
            (self.lookups).request(task.pid, process.user.uid, !process.is_known, None);
        }
        let thread_name = process.threads.get(&task.tid).copied().unwrap_or_else(|| {
            let comm = std::fs::read(format!("/proc/{}/task/{}/comm", task.pid, task.tid)).ok();
            let comm = comm
                .filter(|_| !process.has_exited)
                .map(|it| name(it.trim_ascii_end()));
            process.threads.extend(comm.map(|comm| (task.tid, comm)));
            comm.unwrap_or(process.name)
        });
        let task = oxprof_abi::Task {
            pid: task.pid,
            tid: task.tid,
            start_time: process.program.process.start_time,
            exec_count: process.program.exec_count,
            inner_pid: process.inner_pid,
            thread_name,
            process_name: process.name,
            user: process.user,
            ..Default::default()
        };
        (task, process)
    }

    pub fn fork(&mut self, Fork { child, parent, .. }: Fork, time: u64, out: &mut Outputs) {
        let from = self.get(parent.pid, time);
        let name = *from.threads.get(&parent.tid).unwrap_or(&from.name);
        if child.pid == parent.pid {
            from.threads.insert(child.tid, name);
            return;
        }
        let key = ProcessKey::new(child.pid, time);
        out.push(Output::Plain(Record::Fork {
            time,
            child: key,
            parent: from.program,
        }));
        let process = Process {
            program: key.program(from.program.exec_count),
            has_start: true,
            parent: parent.pid,
            name,
            threads: FxHashMap::from_iter([(child.tid, name)]),
            has_all_threads: true,
            space: Rc::clone(&from.space),
            is_known: from.is_known,
            began: time,
            user: from.user,
            // The ID in a container is known only from the process's own status.
            inner_pid: child.pid * u32::from(from.inner_pid == parent.pid),
            ..Process::unknown(child.pid, time)
        };
        self.all.insert(child.pid, process);
    }

    pub fn exec(&mut self, task: Task, text: &[u8], time: u64, out: &mut Outputs) {
        let is_complete = time >= self.gap_end;
        let process = self.get(task.pid, time);
        process.program.exec_count += 1;
        (process.has_start, process.has_all_threads) = (true, is_complete);
        process.name = name(text);
        process.threads = FxHashMap::from_iter([(task.pid, process.name)]);
        (process.space, process.is_known, process.began) = (Rc::default(), is_complete, time);
        (process.exec_time, process.may_be_in_exec, process.looked_up) = (Some(time), true, 0);
        (process.has_status, process.has_exited) = (false, false);
        out.push(Output::Exec(
            time,
            process.program,
            process.parent,
            Vec::new(),
        ));
    }

    pub fn rename(&mut self, task: Task, text: &[u8], time: u64) {
        let process = self.get(task.pid, time);
        process.threads.insert(task.tid, name(text));
        if task.tid == task.pid {
            process.name = name(text);
        }
    }

    pub fn exit(&mut self, task: Task, time: u64, out: &mut Outputs) {
        let Some(process) = self.all.get_mut(&task.pid) else {
            return;
        };
        process.threads.remove(&task.tid);
        let is_last =
            process.threads.is_empty() && (process.has_all_threads || !has_other_thread(task));
        if is_last && !std::mem::replace(&mut process.has_exited, true) {
            // This closes the files that no other process has mapped.
            (process.space, process.is_known, process.seen) = (Rc::default(), false, time);
            let (key, name) = (process.program.process, process.name);
            out.push(Output::Plain(Record::Exit { time, process: key }));
            self.closed
                .extend(self.is_per_task.then_some((task.pid, name, time)));
        }
    }

    /// Begins to look for the file of `mmap`, before [`Self::map`] is given that record.
    pub fn foresee(&mut self, mmap: &Mmap<'_>, time: u64, files: &mut MappedFiles) {
        let Backing::File(file) = backing(files, mmap.device, mmap.inode.0, mmap.path, mmap.shared)
        else {
            return;
        };
        let (pid, start) = (mmap.task.pid, mmap.start.0);
        if !files.find_at_once(&file) {
            // The user of a process that has exited is known only from the records before this one.
            let Some(status) = ProcDir::open(pid).ok().and_then(|it| it.status()) else {
                return;
            };
            let (user, range) = (status.user(), start..start.saturating_add(mmap.size));
            files.seek(&file, &Mapper { pid, user, range });
        }
        self.foreseen.insert((time, mmap.task.tid, start), file);
    }

    pub fn map(&mut self, mmap: &Mmap<'_>, time: u64, files: &mut MappedFiles) {
        // A record that was lost just after this one may have replaced the mapping.
        if time < self.gap_end || mmap.size == 0 {
            return;
        }
        let backing = match self.foreseen.remove(&(time, mmap.task.tid, mmap.start.0)) {
            Some(file) => Backing::File(file),
            None => backing(files, mmap.device, mmap.inode.0, mmap.path, mmap.shared),
        };
        match &backing {
            Backing::File(file) if !file.is_open() => {
                let lead = self.ancestor_on(mmap.device, mmap.task.pid, time);
                file.second_lead.set(lead);
            }
            _ => {}
        }
        let process = self.get(mmap.task.pid, time);
        let mapping = Mapping {
            // For memory without a file the kernel reports the address as the offset.
            offset: mmap.offset.0 * u64::from(matches!(backing, Backing::File(_))),
            backing,
            range: mmap.start.0..mmap.start.0.saturating_add(mmap.size),
            since: time,
        };
        if let Backing::File(file) = &mapping.backing {
            process.read_status();
            files.seek(file, &process.mapper(&mapping));
        }
        Rc::make_mut(&mut process.space).insert(mapping.range.clone(), mapping);
    }

    /// Finds an ancestor of `pid` that had code from `device` mapped at `time`. The most distant one is the
    /// likeliest to be still alive.
    fn ancestor_on(&self, device: u64, pid: u32, time: u64) -> Option<Lead> {
        let line = std::iter::successors(self.all.get(&pid), |it| {
            self.all.get(&it.parent).filter(|_| it.parent != 0)
        });
        let lead = |process: &Process| {
            let mut mappings = process.space.iter().take(MAX_MAPPINGS);
            mappings.find_map(|(_, mapping)| {
                let Backing::File(file) = &mapping.backing else {
                    return None;
                };
                let (its_device, inode) = file.identity();
                (its_device == device && mapping.since <= time).then_some(Lead::Ancestor {
                    pid: process.program.process.pid,
                    address: mapping.range.start,
                    inode,
                })
            })
        };
        line.skip(1).take(MAX_ANCESTORS).filter_map(lead).last()
    }

    /// Forgets all that records which are missing up to the time `end` may have changed.
    pub fn gap(&mut self, end: u64) {
        self.gap_end = self.gap_end.max(end);
        for (&pid, process) in &mut self.all {
            *process = Process {
                program: process.program,
                has_start: process.has_start,
                parent: process.parent,
                user: process.user,
                ..Process::unknown(pid, process.seen)
            };
        }
    }

    /// Takes in what `/proc` has shown, unless the process has changed since.
    pub fn learn(&mut self, facts: &Facts, time: u64, files: &mut MappedFiles, out: &mut Outputs) {
        let gap_end = self.gap_end;
        let process = self.get(facts.pid, time);
        if facts.since < process.began.max(gap_end) || facts.stat.is_zombie {
            return;
        }
        // The arguments are not there yet if the exec is still under way.
        if let Some(time) = process.exec_time.take_if(|_| !facts.arguments.is_empty()) {
            let (parent, arguments) = (facts.stat.parent, facts.arguments.clone());
            out.push(Output::Exec(time, process.program, parent, arguments));
        }
        let Some(text) = facts.maps.as_ref().filter(|_| !process.is_known) else {
            return;
        };
        let start = facts.stat.start.saturating_sub(clock::suspended());
        // Either nothing has told when the process began, or its ID has passed to another in a gap.
        let key = &mut process.program.process;
        if !process.has_start || start > key.start_time + SECOND / 50 {
            key.start_time = start;
        }
        process.has_start = true;
        (process.name, process.is_known, process.has_exited) =
            (name(&facts.stat.name), true, false);
        let listed = maps::parse(text)
            .filter(|it| it.is_executable)
            .map(|it| Mapping {
                backing: backing(files, it.device, it.inode, it.path, it.is_shared),
                range: it.range.start.0..it.range.end.0,
                offset: it.offset,
                since: facts.since,
            });
        let mut space = RangeMap::from_iter(listed.map(|it| (it.range.clone(), it)));
        let newer = process.space.iter().filter(|it| it.1.since >= facts.since);
        space.extend(newer.map(|(range, mapping)| (range.clone(), mapping.clone())));
        process.space = Rc::new(space);
    }

    /// Forgets the processes that are long gone.
    ///
    /// The kernel closes the events of a process that runs a set-user-ID program, with the record of
    /// an exit. So this also warns of each process that has outlived that record.
    pub fn sweep(&mut self, time: u64, is_last: bool, out: &mut Outputs) {
        if time < self.swept + SECOND / 10 && !is_last {
            return;
        }
        self.swept = time;
        if !is_last {
            self.foreseen = self
                .foreseen
                .split_off(&(time.saturating_sub(EXPIRY), 0, 0));
        }
        self.all
            .retain(|_, it| it.is_known || time < it.seen + EXPIRY);
        self.closed.retain(|&(pid, name, closed)| {
            let status = || ProcDir::open(pid).ok()?.status().filter(|it| it.has_memory);
            let is_due = time > closed + SECOND / 10;
            let is_same = self.all.get(&pid).is_some_and(|it| it.has_exited);
            if is_due && is_same && status().is_some() {
                out.warn(&format!(
                    "{} went on as a set-user-ID program, which perf events do not follow; \
                     record it as root with -a, or with the driver",
                    until_nul(&name)
                ));
            }
            !is_due
        });
    }
}

/// Whether the process of `task` has another thread that has not exited.
fn has_other_thread(task: Task) -> bool {
    let threads = std::fs::read_dir(format!("/proc/{}/task", task.pid));
    let tids = threads
        .into_iter()
        .flatten()
        .filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
    let mut others = tids
        .filter(|&tid| tid != task.tid)
        .filter_map(|tid| ProcDir::open(tid).ok()?.status());
    others.any(|status| status.has_memory)
}

fn backing(
    files: &mut MappedFiles,
    device: u64,
    inode: u64,
    path: &[u8],
    is_shared: bool,
) -> Backing {
    const MEMORY: [&str; 4] = ["/memfd:", "/dev/zero", "/SYSV", "/dev/shm/"];
    let is_memory = is_shared && MEMORY.iter().any(|it| path.starts_with_str(it));
    match path {
        b"[vdso]" => Backing::Vdso,
        _ if inode == 0 || is_memory || path.starts_with(b"/anon_hugepage") => Backing::Anonymous,
        _ => Backing::File(files.get(device, inode, path)),
    }
}
