// SPDX-License-Identifier: MIT OR Apache-2.0

//! The description of an event: what it counts, and which fields its records have.

use crate::bytes::{Bytes, put};
use oxprof_counter::Event;
use oxprof_profile::Unit;
use perf_event_open_sys::bindings::*;

/// perf's `dummy` event.
const DUMMY: Event = Event::Perf(PERF_TYPE_SOFTWARE, PERF_COUNT_SW_DUMMY as u64);
/// The event through which `perf record --off-cpu` reports, if it has the name [`OFF_CPU_NAME`].
const BPF_OUTPUT: Event = Event::Perf(PERF_TYPE_SOFTWARE, PERF_COUNT_SW_BPF_OUTPUT as u64);
const OFF_CPU_NAME: &str = "offcpu-time";
/// The depth at which the BPF program of `--off-cpu` cuts a stack off.
const OFF_CPU_MAX_STACK: usize = 32;
/// The `PERF_SAMPLE_BRANCH_` bits that each select one kind of branch: calls, returns and so on.
const SOME_BRANCHES: u32 = 0x3c70;

/// An event, as the `struct perf_event_attr` that was given to `perf_event_open` describes it.
///
/// A record does not say which fields it has. The event that wrote the record decides that, so a
/// [`Parser`](crate::Parser) needs the `Attr` of every event.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attr {
    /// The whole structure, including the fields that are not parsed.
    pub(crate) bytes: Vec<u8>,
    /// The IDs by which records refer to the event. The kernel gives out an ID for each CPU or
    /// thread that the event is opened on.
    pub ids: Vec<u64>,
    /// The name that `perf record -e` was given. If the file lacks it, a name is made from `pmu`
    /// and `config`.
    pub name: String,
    /// The structure's `type` field, which is the number of the PMU that counts the event.
    pub pmu: u32,
    /// Tells the PMU what to count.
    pub config: u64,
    /// The number of events between samples, or `None` if the kernel varied it to keep a frequency.
    pub period: Option<u64>,
    /// The fields of a sample, as `PERF_SAMPLE_` bits.
    pub sample_type: u32,
    /// The `PERF_FORMAT_` bits, which give the layout of the counter values in a sample.
    pub read_format: u32,
    /// The `PERF_SAMPLE_BRANCH_` bits, which say what kinds of branches a branch stack holds.
    pub branch_sample_type: u32,
    /// Which of the user registers a sample holds.
    pub(crate) user_registers: u64,
    /// Whether records other than samples end with a task, a time and a CPU too.
    pub sample_id_all: bool,
    /// Whether new threads get counters of their own, which report under the same IDs.
    pub(crate) inherit: bool,
    /// Whether call chains leave out the frames in user space.
    pub(crate) no_user_chain: bool,
    /// The depth at which the kernel cuts a call chain off.
    pub(crate) max_stack: usize,
    /// Whether the samples are those of `perf record --off-cpu`, whose periods are waiting times.
    pub(crate) is_off_cpu: bool,
    /// Whether the event writes a record at each task switch.
    pub(crate) has_switches: bool,
}

/// Where an event's samples have the callers in user space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum UserCallers {
    /// The samples have none.
    Absent,
    /// The kernel has followed frame pointers, at once or on its return to user space.
    Chain,
    /// The branch stack holds the calls that have not returned, as with `--call-graph lbr`.
    Branches,
    /// The sample holds registers and a copy of the stack, as with `--call-graph dwarf`.
    Copy,
}

impl Attr {
    /// The size of the oldest `perf_event_attr` that has `branch_sample_type`.
    pub(crate) const LEAST_SIZE: usize = 80;

    /// Parses the structure in `bytes`. `ids` holds the event's IDs as little-endian 64-bit words.
    /// The structure has grown over time, and the fields that `bytes` is too short for are 0.
    pub fn parse(bytes: &[u8], ids: &[u8]) -> Self {
        // The numbers below are the byte offsets of the structure's fields, and the bits of its
        // word of flags: `inherit` is 1, `freq` 10, `sample_id_all` 18, `exclude_callchain_user` 22
        // and `context_switch` 26.
        let word = |offset| Bytes::at(bytes, offset).u64().unwrap_or(0);
        let flag = |bit: u32| word(40) >> bit & 1 != 0;
        let (pmu, config) = (word(0) as u32, word(8));
        let max_stack = Bytes::at(bytes, 108).u16().filter(|&depth| depth > 0);
        Self {
            bytes: bytes.to_vec(),
            ids: Bytes(ids).words().collect(),
            name: Event::Perf(pmu, config).to_string(),
            pmu,
            config,
            period: (!flag(10)).then_some(word(16)),
            sample_type: word(24) as u32,
            read_format: word(32) as u32,
            branch_sample_type: word(72) as u32,
            user_registers: word(80),
            sample_id_all: flag(18),
            inherit: flag(1),
            no_user_chain: flag(22),
            max_stack: max_stack.unwrap_or(127).into(),
            is_off_cpu: false,
            has_switches: flag(26),
        }
    }

    /// Gives the event the name that the file has for it. perf marks its off-CPU event by that alone.
    pub(crate) fn set_name(&mut self, name: String) {
        if name == OFF_CPU_NAME && Event::Perf(self.pmu, self.config) == BPF_OUTPUT {
            (self.is_off_cpu, self.period, self.max_stack) = (true, None, OFF_CPU_MAX_STACK);
        }
        self.name = name;
    }

    /// Whether a sample is taken as a thread leaves its CPU, and so has the stack of the wait that follows.
    pub(crate) fn samples_switches(&self) -> bool {
        let counter = (PERF_TYPE_SOFTWARE, PERF_COUNT_SW_CONTEXT_SWITCHES.into());
        self.name == "sched:sched_switch" || (self.pmu, self.config) == counter
    }

    /// Where the event's samples have the callers in user space.
    #[inline]
    pub(crate) fn user_callers(&self) -> UserCallers {
        const USER_CALLS: u32 = PERF_SAMPLE_BRANCH_CALL_STACK | PERF_SAMPLE_BRANCH_USER;
        let branches = self.branch_sample_type & (USER_CALLS | PERF_SAMPLE_BRANCH_KERNEL);
        if self.is_off_cpu && self.has(PERF_SAMPLE_RAW | PERF_SAMPLE_CALLCHAIN) {
            UserCallers::Chain
        } else if !self.has(PERF_SAMPLE_CALLCHAIN) {
            UserCallers::Absent
        } else if self.has(PERF_SAMPLE_BRANCH_STACK) && branches == USER_CALLS {
            UserCallers::Branches
        } else if !self.no_user_chain {
            UserCallers::Chain
        } else if self.has(PERF_SAMPLE_STACK_USER) && self.has(PERF_SAMPLE_REGS_USER) {
            UserCallers::Copy
        } else {
            UserCallers::Absent
        }
    }

    /// Describes a new hardware event, for samples that are made from the output of this event.
    ///
    /// The new event excludes the same privilege levels as this one. If `sample_type` has a branch
    /// stack, that holds branches of any kind.
    pub fn derive(&self, config: u32, period: u64, sample_type: u32) -> Self {
        /// `exclude_user`, `_kernel` and `_hv`; `sample_id_all`, `exclude_host` and `_guest`.
        const INHERITED_FLAGS: u64 = 7 << 4 | 7 << 18;
        let flags = Bytes::at(&self.bytes, 40).u64().unwrap_or(0) & INHERITED_FLAGS;
        let has_stack = sample_type & PERF_SAMPLE_BRANCH_STACK != 0;
        let branches = if has_stack { PERF_SAMPLE_BRANCH_ANY } else { 0 };
        let (size, mut bytes) = (self.bytes.len().max(Self::LEAST_SIZE), Vec::new());
        // The first word holds the type, which is 0 for hardware, and the size.
        put(&mut bytes, [(size as u64) << 32, config.into(), period]);
        put(&mut bytes, [sample_type, self.read_format].map(u64::from));
        put(&mut bytes, [flags, 0, 0, 0, branches.into()]);
        bytes.resize(size, 0);
        Self::parse(&bytes, &[])
    }

    /// Whether the branch stacks hold only some kinds of branches, such as calls. The code between
    /// two entries of such a stack did not necessarily run straight through.
    pub fn filters_branches(&self) -> bool {
        let filter = self.branch_sample_type;
        filter & PERF_SAMPLE_BRANCH_ANY == 0 && filter & SOME_BRANCHES != 0
    }

    /// Whether the event's samples have any of the fields in `bits`.
    #[inline]
    pub fn has(&self, bits: u32) -> bool {
        self.sample_type & bits != 0
    }

    /// Whether this is perf's `dummy` event, which takes no samples and exists only to report
    /// mappings and task names.
    pub fn is_dummy(&self) -> bool {
        Event::Perf(self.pmu, self.config) == DUMMY
    }

    /// The unit of the event's periods. `cpu-clock`, `task-clock` and `offcpu-time` count time.
    pub(crate) fn unit(&self) -> Unit {
        match Event::Perf(self.pmu, self.config).unit() {
            oxprof_counter::Unit::Nanoseconds => Unit::Nanoseconds,
            _ if self.is_off_cpu => Unit::Nanoseconds,
            _ => Unit::Count,
        }
    }
}
