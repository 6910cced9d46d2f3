// SPDX-License-Identifier: MIT OR Apache-2.0

//! Opens the perf events of a run, and their rings.
//!
//! Each CPU has two rings. One takes samples. The other takes the side-band records of a dummy event:
//! mappings, names, forks and exits. A burst of samples thus cannot push out the records on which all
//! later names depend.

use super::cpus::{self, HybridPmus};
use super::event::{self, Event, Reading};
use super::ring::Ring;
use super::{Access, MACHINE};
use crate::sampling::Unsupported;
use crate::{EventSpec, SampleSource, SamplingConfig, Target};
use anyhow::{Context, Result, anyhow, bail, ensure};
use oxprof_host::{cpus::CpuList, machine, process};
use oxprof_perfdata::{Attr, Parser, unwinding_registers};
use oxprof_profile::CallGraph;
use perf_event_open_sys::bindings::*;
use rustc_hash::{FxHashMap, FxHashSet};
use std::os::fd::AsFd;
use std::{fs, io};

/// The sizes of a CPU's ring of samples, with copies of stacks and without. A user who may not lock
/// that much memory gets less.
const RING_BYTES: [usize; 2] = [4 << 20, 512 << 10];
const MIN_RING_BYTES: usize = 32 << 10;
/// The most that the rings of samples take together by default.
const ALL_RINGS_BYTES: usize = 256 << 20;
/// The bounds on a copy of a stack. The kernel allows no more, and perf copies no less.
const COPY_BYTES: [usize; 2] = [8 << 10, 65_528];
/// A sample takes the room of a whole copy even if its stack is small. Copies are therefore so short
/// that a ring holds this many, which last for 16 ms at the default rate.
const COPIES_PER_RING: usize = 32;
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
    names: Vec<String>,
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
}

impl Events {
    /// Opens `specs`. Side-band records come at once, and samples after [`Self::switch`] or after the
    /// exec of a command.
    pub fn open(
        config: &SamplingConfig,
        specs: &[EventSpec],
        target: Target,
        access: Access,
    ) -> Result<Self> {
        let cpus = cpus::listed(if target == Target::Machine {
            "online"
        } else {
            "present"
        });
        let usual = RING_BYTES[usize::from(config.call_graph != CallGraph::Table)];
        let usual = usual.min(1 << (ALL_RINGS_BYTES / cpus.len()).ilog2());
        let mut ring_bytes = config.ring_bytes.map_or(usual, |it| it as usize);
        ring_bytes = ring_bytes.max(MIN_RING_BYTES).next_power_of_two();
        loop {
            let sampled = specs
                .iter()
                .map(|it| sampled(config, it, target, access, ring_bytes));
            let attrs = [Ok(dummy(target))].into_iter().chain(sampled);
            let mut this = Self {
                attrs: attrs.collect::<Result<_>>()?,
                names: specs.iter().map(|it| it.name.clone()).collect(),
                ring_bytes,
                target,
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
        let (Target::Process(pid) | Target::Command(pid)) = self.target else {
            return cpus.iter().try_for_each(|&cpu| self.add(None, cpu));
        };
        let mut attached = FxHashSet::default();
        for _ in 0..MAX_LISTINGS {
            let threads = fs::read_dir(format!("/proc/{pid}/task"))
                .into_iter()
                .flatten();
            let threads = threads.filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
            let new = Vec::<u32>::from_iter(threads.filter(|&tid| attached.insert(tid)));
            if new.is_empty() {
                break;
            }
            for tid in new {
                cpus.iter().try_for_each(|&cpu| self.add(Some(tid), cpu))?;
            }
        }
        ensure!(!self.cpus.is_empty(), process::not_found(pid));
        Ok(())
    }

    /// Opens the events of one thread, or of all tasks, on one CPU. Does nothing if the thread or the
    /// CPU has gone.
    fn add(&mut self, tid: Option<u32>, number: u32) -> Result<()> {
        let mut events = Vec::new();
        let is_sampled = self.chosen.as_ref().is_none_or(|it| it.0.contains(&number));
        for index in 0..if is_sampled { self.attrs.len() } else { 1 } {
            match self.open_one(index, tid, number) {
                Ok(event) => events.push(event),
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
        events[0].switch(true)?;
        cpu.events.push(events);
        Ok(())
    }

    fn open_one(&self, index: usize, tid: Option<u32>, cpu: u32) -> io::Result<Event> {
        let attr = self.attrs[index];
        let mut on_pmu = attr;
        match (attr.type_, self.pmus.of(cpu)) {
            (PERF_TYPE_HARDWARE, Some(pmu)) => {
                on_pmu.config |= u64::from(pmu) << PERF_PMU_TYPE_SHIFT
            }
            (PERF_TYPE_RAW, Some(pmu)) => on_pmu.type_ = pmu,
            _ => return Event::open(attr, tid, Some(cpu)),
        }
        // Before Linux 6.6, arm64 finds the CPU's PMU itself, and refuses to be told.
        Event::open(on_pmu, tid, Some(cpu)).or_else(|_| Event::open(attr, tid, Some(cpu)))
    }

    fn explain(&self, error: io::Error, index: usize) -> anyhow::Error {
        let name = index.checked_sub(1).map(|index| self.names[index].clone());
        match (error.raw_os_error(), self.target, name) {
            (
                Some(libc::ENOENT | libc::EOPNOTSUPP | libc::ENODEV | libc::EINVAL),
                _,
                Some(name),
            ) => Unsupported(name).into(),
            (Some(libc::EACCES | libc::EPERM), Target::Process(pid), _) => anyhow!(
                "the process {pid} belongs to another user, or has changed its user; use sudo"
            ),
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
        self.cpus.iter().any(|cpu| cpu.events.len() > 1)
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
                (closed.iter_mut().zip(&cpu.events[0])).for_each(|(sum, it)| *sum += it.read());
            }
            is_alive
        });
        let mut new = cpus::listed("online");
        new.retain(|&number| self.cpus.iter().all(|cpu| cpu.number != number));
        new.iter().try_for_each(|&cpu| self.add(None, cpu))?;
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

/// What all events share: the fields that date a record and say whose it is.
fn common(
    pmu: u32,
    config: u64,
    period: u64,
    target: Target,
    wake_bytes: usize,
) -> perf_event_attr {
    let mut attr = event::attributes(pmu, config, period);
    attr.sample_type = (PERF_SAMPLE_IDENTIFIER | PERF_SAMPLE_TID | PERF_SAMPLE_TIME).into();
    attr.clockid = libc::CLOCK_MONOTONIC;
    attr.set_use_clockid(1);
    attr.set_sample_id_all(1);
    attr.set_inherit((target != Target::Machine).into());
    attr.set_watermark(1);
    attr.__bindgen_anon_2.wakeup_watermark = wake_bytes as u32;
    attr
}

/// The dummy event. Each of its records wakes the collector, so that a mapped file is opened soon.
fn dummy(target: Target) -> perf_event_attr {
    let mut attr = common(PERF_TYPE_SOFTWARE, PERF_COUNT_SW_DUMMY.into(), 1, target, 1);
    attr.set_mmap(1);
    attr.set_mmap2(1);
    attr.set_comm(1);
    attr.set_comm_exec(1);
    attr.set_task(1);
    attr.set_ksymbol((target == Target::Machine).into());
    attr
}

fn sampled(
    config: &SamplingConfig,
    spec: &EventSpec,
    target: Target,
    access: Access,
    ring_bytes: usize,
) -> Result<perf_event_attr> {
    let (pmu, code) = match spec.source {
        SampleSource::Timer | SampleSource::Wall => {
            (PERF_TYPE_SOFTWARE, PERF_COUNT_SW_CPU_CLOCK.into())
        }
        SampleSource::Generic(index) => (PERF_TYPE_HARDWARE, index.into()),
        SampleSource::Raw(code) => (PERF_TYPE_RAW, code),
        SampleSource::IbsOp | SampleSource::IbsFetch => {
            bail!("only the driver samples {}; see `oxprof doctor`", spec.name)
        }
    };
    ensure!(
        spec.modes.user || access.kernel,
        "this user may not sample the kernel; use sudo, or run `sudo sysctl \
         kernel.perf_event_paranoid=1`"
    );
    let mut attr = common(pmu, code, config.period_of(spec), target, ring_bytes / 4);
    attr.sample_type |= u64::from(PERF_SAMPLE_IP);
    attr.set_exclude_user((!spec.modes.user).into());
    attr.set_exclude_kernel((!spec.modes.kernel || !access.kernel).into());
    let in_guests =
        attr.exclude_user() + attr.exclude_kernel() == 0 && !machine::has_mediated_pmu();
    attr.set_exclude_guest((pmu != PERF_TYPE_SOFTWARE && !in_guests).into());
    attr.set_context_switch((spec.source == SampleSource::Wall).into());
    attr.set_enable_on_exec(matches!(target, Target::Command(_)).into());
    if config.call_graph != CallGraph::None {
        attr.sample_type |= u64::from(PERF_SAMPLE_CALLCHAIN);
        attr.set_exclude_callchain_kernel((!access.kernel).into());
        attr.sample_max_stack = chain_limit(config) as u16;
    }
    if config.call_graph == CallGraph::Table {
        attr.sample_type |= u64::from(PERF_SAMPLE_REGS_USER | PERF_SAMPLE_STACK_USER);
        attr.sample_regs_user = unwinding_registers(MACHINE);
        let copy = (ring_bytes / COPIES_PER_RING).clamp(COPY_BYTES[0], COPY_BYTES[1]);
        attr.sample_stack_user = copy as u32;
        attr.set_exclude_callchain_user(1);
    }
    Ok(attr)
}

/// The most frames that the kernel puts into the call chain of a sample.
pub fn chain_limit(config: &SamplingConfig) -> u64 {
    let allowed = machine::number("/proc/sys/kernel/perf_event_max_stack");
    allowed.unwrap_or(127).min(config.depth() + 1)
}
