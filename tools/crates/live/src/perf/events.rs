// SPDX-License-Identifier: MIT OR Apache-2.0

//! Opens the perf events of a run, and their rings.
//!
//! Each CPU has two rings. One takes samples. The other takes the side-band records of a dummy event:
//! mappings, names, forks and exits. A burst of samples thus cannot push out the records on which all
//! later names depend.

use super::Access;
use super::attributes::{self, Code, is_per_cpu};
use super::cpus::{self, HybridPmus};
use super::event::{self, Event, Reading, Tasks};
use super::ring::Ring;
use crate::sampling::Unsupported;
use crate::{EventSpec, SamplingConfig, Target, probes};
use anyhow::{Context, Result, anyhow, ensure};
use oxprof_host::{cpus::CpuList, machine};
use oxprof_perfdata::{Attr, Parser};
use oxprof_profile::CallGraph;
use perf_event_open_sys::bindings::*;
use rustc_hash::{FxHashMap, FxHashSet};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

/// The sizes of a CPU's ring of samples, with copies of stacks and without. A user who may not lock
/// that much memory gets less.
const RING_BYTES: [usize; 2] = [4 << 20, 512 << 10];
const MIN_RING_BYTES: usize = 32 << 10;
/// The most that the rings of samples take together by default, in bytes and as a share of the memory.
const ALL_RINGS_BYTES: usize = 256 << 20;
const MEMORY_SHARE: usize = 16;
/// The size of a ring with probes, whose hits come in bursts.
const PROBE_RING_BYTES: usize = 128 << 20;
/// How often the threads of a process are listed, in case more have started meanwhile.
const MAX_LISTINGS: usize = 16;

/// The events and rings of one CPU.
pub struct Cpu {
    pub number: u32,
    pub side_band: Ring,
    /// `None` if the CPU is not sampled. Code can be mapped from there all the same.
    pub samples: Option<Ring>,
    /// For each thread that has been attached to, its dummy event and then the sampled ones.
    events: Vec<Vec<Event>>,
    /// How long the first dummy event had run when it was last looked at.
    running: Option<u64>,
}

impl Cpu {
    /// The two events that own the rings, and that become readable when those should be drained.
    pub fn owners(&self) -> impl Iterator<Item = &Event> {
        self.events.iter().take(1).flatten().take(2)
    }
}

/// All that a run has opened.
pub struct Events {
    /// The attributes of the dummy event, and then of each sampled one.
    attrs: Vec<perf_event_attr>,
    specs: Vec<EventSpec>,
    ring_bytes: usize,
    target: Target,
    /// The CPUs that are sampled, unless all are.
    chosen: Option<CpuList>,
    pmus: HybridPmus,
    pub cpus: Vec<Cpu>,
    /// For the ID of each event, its index in `attrs`.
    ids: FxHashMap<u64, usize>,
    /// What the events of CPUs that have gone offline had counted.
    closed: Vec<Reading>,
    /// This comes after `cpus`, because a probe can be removed only when its events are closed.
    _codes: Arc<[Code]>,
}

impl Events {
    /// Opens `specs`. Side-band records come at once, and samples after [`Self::switch`] or after the
    /// exec of a command.
    pub fn open(
        config: &SamplingConfig,
        specs: &[EventSpec],
        target: &Target,
        access: Access,
    ) -> Result<Self> {
        let cpus = cpus::listed(if is_per_cpu(target) {
            "online"
        } else {
            "present"
        });
        let usual = RING_BYTES[usize::from(config.call_graph != CallGraph::Table)];
        let usual = if config.has_probes() {
            PROBE_RING_BYTES
        } else {
            usual
        };
        let all = ALL_RINGS_BYTES.min(machine::memory() as usize / MEMORY_SHARE);
        let usual = usual.min(1 << (all / cpus.len()).max(1).ilog2());
        let codes = specs.iter().map(|it| Code::of(it, access));
        let codes: Arc<[Code]> = codes.collect::<Result<_>>()?;
        let mut ring_bytes = config.ring_bytes.map_or(usual, |it| it as usize);
        ring_bytes = ring_bytes.max(MIN_RING_BYTES).next_power_of_two();
        loop {
            let sampled = specs
                .iter()
                .zip(&*codes)
                .map(|it| attributes::sampled(config, it, target, access, ring_bytes));
            let attrs = [attributes::dummy(target)].into_iter().chain(sampled);
            let mut this = Self {
                attrs: attrs.collect(),
                specs: specs.to_vec(),
                _codes: codes.clone(),
                ring_bytes,
                target: target.clone(),
                chosen: config.cpus.clone(),
                pmus: HybridPmus::read("/sys/bus/event_source/devices".as_ref()),
                cpus: Vec::new(),
                ids: FxHashMap::default(),
                closed: vec![Reading::default(); 1 + specs.len()],
            };
            match this.attach(&cpus) {
                Err(error) if error.is::<NoLockedMemory>() && ring_bytes > MIN_RING_BYTES => {
                    ring_bytes /= 2;
                }
                attached => return attached.map(|()| this),
            }
        }
    }

    /// Opens the events of every thread of the target on each of `cpus`.
    ///
    /// A thread that starts meanwhile inherits the events that its creator has by then, which may be
    /// all, some or none. It is attached to in any case, and what comes twice is dropped.
    fn attach(&mut self, cpus: &[u32]) -> Result<()> {
        if is_per_cpu(&self.target) {
            return cpus.iter().try_for_each(|&cpu| self.add_cpu(cpu));
        }
        let mut attached = FxHashSet::default();
        for _ in 0..MAX_LISTINGS {
            let threads = self.target.running_threads().into_iter().map(|it| it.1);
            let new = Vec::from_iter(threads.filter(|&tid| attached.insert(tid)));
            if new.is_empty() {
                break;
            }
            for tid in new {
                let of = Tasks::Thread(tid);
                cpus.iter().try_for_each(|&cpu| self.add(of, of, cpu))?;
            }
        }
        ensure!(
            !self.cpus.is_empty(),
            "none of those processes is running; `ps -e` lists those that are"
        );
        Ok(())
    }

    /// Opens the events of all tasks, or of each cgroup, on one CPU.
    fn add_cpu(&mut self, cpu: u32) -> Result<()> {
        let Target::Cgroups(cgroups) = self.target.clone() else {
            return self.add(Tasks::All, Tasks::All, cpu);
        };
        // A process can map its code first, and enter the cgroup later. So all mappings are followed.
        cgroups.iter().try_for_each(|cgroup| {
            let directory = File::open(&cgroup.directory)?;
            self.add(Tasks::All, Tasks::Cgroup(directory.as_fd()), cpu)
        })
    }

    /// Opens the dummy event of the tasks that are `followed`, and the events of those that are `sampled`, on
    /// one CPU. Does nothing if the thread or the CPU has gone.
    fn add(&mut self, followed: Tasks<'_>, sampled: Tasks<'_>, number: u32) -> Result<()> {
        let mut events = Vec::new();
        let is_sampled = self.chosen.as_ref().is_none_or(|it| it.0.contains(&number));
        for index in 0..if is_sampled { self.attrs.len() } else { 1 } {
            match self.open_one(index, if index == 0 { followed } else { sampled }, number) {
                Ok(event) => {
                    (index.checked_sub(1)).map_or(Ok(()), |it| event.filter(&self.specs[it]))?;
                    events.push(event);
                }
                // Some of a user's processes have changed their privileges, and are closed to that user.
                Err(error)
                    if error.kind() == io::ErrorKind::PermissionDenied
                        && matches!(self.target, Target::User(uid) if uid == rustix::process::geteuid().as_raw()) =>
                {
                    return Ok(());
                }
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => return Ok(()),
                Err(_) if !cpus::listed("online").contains(&number) => return Ok(()),
                Err(error) => return Err(self.explain(error, index)),
            }
        }
        let known = self.cpus.iter().position(|cpu| cpu.number == number);
        if known.is_none() {
            let ring = |index: usize, bytes| {
                Ring::new(events[index].as_fd(), bytes).map_err(|error| {
                    match error.raw_os_error() {
                        Some(libc::EPERM | libc::ENOMEM) => anyhow!(NoLockedMemory),
                        _ => anyhow!(error).context("cannot map the buffer of a perf event"),
                    }
                })
            };
            self.cpus.push(Cpu {
                number,
                side_band: ring(0, (self.ring_bytes / 8).max(MIN_RING_BYTES))?,
                samples: is_sampled.then(|| ring(1, self.ring_bytes)).transpose()?,
                events: Vec::new(),
                running: None,
            });
        }
        let index = known.unwrap_or(self.cpus.len() - 1);
        let cpu = &mut self.cpus[index];
        for (index, event) in events.iter().enumerate() {
            self.ids.insert(event.id()?, index);
            if known.is_some() || index > 1 {
                let owners = cpu.events.first().unwrap_or(&events);
                event.redirect(&owners[index.min(1)])?;
            }
        }
        // One dummy event reports all the tasks of a CPU.
        events[0].switch(known.is_none() || !is_per_cpu(&self.target))?;
        cpu.events.push(events);
        Ok(())
    }

    fn open_one(&self, index: usize, of: Tasks<'_>, cpu: u32) -> io::Result<Event> {
        let attr = self.attrs[index];
        let mut on_pmu = attr;
        match (attr.type_, self.pmus.of(cpu)) {
            (PERF_TYPE_HARDWARE, Some(pmu)) => {
                on_pmu.config |= u64::from(pmu) << PERF_PMU_TYPE_SHIFT
            }
            (PERF_TYPE_RAW, Some(pmu)) => on_pmu.type_ = pmu,
            _ => return Event::open(attr, of, Some(cpu)),
        }
        // Before Linux 6.6, arm64 finds the CPU's PMU itself, and refuses to be told.
        Event::open(on_pmu, of, Some(cpu)).or_else(|_| Event::open(attr, of, Some(cpu)))
    }

    fn explain(&self, error: io::Error, index: usize) -> anyhow::Error {
        let spec = index.checked_sub(1).map(|index| &self.specs[index]);
        let is_function =
            spec.is_some_and(|it| it.name.starts_with("kprobe:") || it.name.starts_with("uprobe:"));
        match (
            error.raw_os_error(),
            &self.target,
            spec.map(|it| it.name.clone()),
        ) {
            (Some(libc::EINVAL | libc::EOPNOTSUPP | 524), _, Some(name)) if is_function => {
                probes::refused(&name, &error)
            }
            (
                Some(libc::ENOENT | libc::EOPNOTSUPP | libc::ENODEV | libc::EINVAL),
                _,
                Some(name),
            ) => Unsupported(name).into(),
            (
                Some(libc::EACCES | libc::EPERM),
                Target::Processes(_) | Target::Threads(_) | Target::User(_),
                _,
            ) => anyhow!("the process belongs to another user, or has changed its user; use sudo"),
            (Some(libc::EMFILE | libc::ENFILE), ..) => anyhow!(
                "each thread takes {} descriptors for each CPU, which is more than `ulimit -Hn` \
                 allows; raise that, record with -a, or load the driver",
                self.attrs.len()
            ),
            _ => anyhow!(error).context("cannot open a perf event"),
        }
    }

    /// A parser for the records of the events that are open.
    pub fn parser(&self) -> Parser {
        let attrs = self
            .attrs
            .iter()
            .map(|it| Attr::parse(event::bytes_of(it), &[]));
        let mut attrs = Vec::from_iter(attrs);
        for (&id, &index) in &self.ids {
            attrs[index].ids.push(id);
        }
        Parser::new(attrs)
    }

    /// Whether a thread can have inherited events and have been given its own as well.
    pub fn may_repeat(&self) -> bool {
        self.attrs[0].inherit() != 0 && self.cpus.iter().any(|cpu| cpu.events.len() > 1)
    }

    /// Starts or stops the sampling.
    pub fn switch(&self, is_on: bool) -> Result<()> {
        let threads = self.cpus.iter().flat_map(|cpu| &cpu.events);
        let mut sampled = threads.flat_map(|events| &events[1..]);
        let switched = sampled.try_for_each(|event| event.switch(is_on));
        switched.context("cannot start or stop a perf event")
    }

    /// What the dummy event and each sampled event have counted on the sampled CPUs.
    pub fn read(&self) -> Vec<Reading> {
        let mut sums = self.closed.clone();
        let sampled = self.cpus.iter().filter(|cpu| cpu.samples.is_some());
        for events in sampled.flat_map(|cpu| &cpu.events) {
            sums.iter_mut()
                .zip(events)
                .for_each(|(sum, it)| *sum += it.read());
        }
        sums
    }

    /// Opens the events of the CPUs that have come online, and returns whether there were any. Drain
    /// the rings first.
    ///
    /// The events of a whole CPU stop for good when it goes offline, as happens in every suspend. The
    /// events of a thread need no such care.
    pub fn follow_hotplug(&mut self) -> Result<bool> {
        let closed = &mut self.closed;
        self.cpus.retain_mut(|cpu| {
            let running = Some(cpu.events[0][0].read().running);
            let is_alive = std::mem::replace(&mut cpu.running, running) != running;
            if !is_alive && cpu.samples.is_some() {
                for events in &cpu.events {
                    (closed.iter_mut().zip(events)).for_each(|(sum, it)| *sum += it.read());
                }
            }
            is_alive
        });
        let mut new = cpus::listed("online");
        new.retain(|&number| self.cpus.iter().all(|cpu| cpu.number != number));
        new.iter().try_for_each(|&cpu| self.add_cpu(cpu))?;
        if !new.is_empty() {
            self.switch(true)?;
        }
        Ok(!new.is_empty())
    }
}

#[derive(Debug)]
struct NoLockedMemory;

impl std::fmt::Display for NoLockedMemory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(
            "this user may lock no more memory for the buffers of perf events; stop other \
             profilers, or raise `ulimit -l`",
        )
    }
}
