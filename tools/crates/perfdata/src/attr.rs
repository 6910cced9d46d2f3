// SPDX-License-Identifier: MIT OR Apache-2.0

//! An event as `perf_event_open` was given it.

use crate::bytes::Bytes;
use oxprof_profile::Unit;

/// The bits of [`Attr::sample_type`]: `PERF_SAMPLE_` in `linux/perf_event.h`.
#[allow(missing_docs)]
pub mod sample_type {
    pub const IP: u64 = 1 << 0;
    pub const TID: u64 = 1 << 1;
    pub const TIME: u64 = 1 << 2;
    pub const ADDR: u64 = 1 << 3;
    pub const READ: u64 = 1 << 4;
    pub const CALLCHAIN: u64 = 1 << 5;
    pub const ID: u64 = 1 << 6;
    pub const CPU: u64 = 1 << 7;
    pub const PERIOD: u64 = 1 << 8;
    pub const STREAM_ID: u64 = 1 << 9;
    pub const RAW: u64 = 1 << 10;
    pub const BRANCH_STACK: u64 = 1 << 11;
    pub const STACK_USER: u64 = 1 << 13;
    pub const IDENTIFIER: u64 = 1 << 16;
}

const HARDWARE: u32 = 0;
const SOFTWARE: u32 = 1;
const RAW: u32 = 4;

/// A `struct perf_event_attr`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attr {
    /// The whole structure, as stored.
    pub bytes: Vec<u8>,
    /// The IDs by which records refer to it.
    pub ids: Vec<u64>,
    /// As `perf record -e` spelled it, or else made from its numbers.
    pub name: String,
    /// Its `type`: the number of its PMU.
    pub pmu: u32,
    /// What that PMU counts.
    pub config: u64,
    /// Its period, unless the kernel varied that to keep a frequency.
    pub period: Option<u64>,
    /// What its samples hold.
    pub sample_type: u64,
    /// The layout of the counter values in them.
    pub read_format: u64,
    /// What its branch stacks hold.
    pub branch_sample_type: u64,
    /// Its other records end with the task, time and CPU.
    pub sample_id_all: bool,
    /// New threads get counters of their own, under the same IDs.
    pub(crate) inherit: bool,
    /// Its call chains leave out the user's frames.
    pub(crate) no_user_chain: bool,
    pub(crate) max_stack: usize,
}

impl Attr {
    /// Fields that an older perf did not know are 0.
    pub(crate) fn parse(bytes: &[u8], ids: &[u8]) -> Self {
        let word = |offset| Bytes::at(bytes, offset).u64().unwrap_or(0);
        let flag = |bit: u32| word(40) >> bit & 1 != 0;
        let (pmu, config) = (word(0) as u32, word(8));
        let max_stack = Bytes::at(bytes, 108).u16().filter(|&depth| depth > 0);
        Self {
            bytes: bytes.to_vec(),
            ids: Bytes(ids).words().collect(),
            name: usual_name(pmu, config),
            pmu,
            config,
            period: (!flag(10)).then_some(word(16)),
            sample_type: word(24),
            read_format: word(32),
            branch_sample_type: word(72),
            sample_id_all: flag(18),
            inherit: flag(1),
            no_user_chain: flag(22),
            max_stack: max_stack.unwrap_or(127).into(),
        }
    }

    /// Whether its samples have any of `bits`.
    #[inline]
    pub fn has(&self, bits: u64) -> bool {
        self.sample_type & bits != 0
    }

    /// Whether it only carries mappings and task names.
    pub fn is_dummy(&self) -> bool {
        (self.pmu, self.config) == (SOFTWARE, 9)
    }

    pub(crate) fn unit(&self) -> Unit {
        match (self.pmu, self.config) {
            (SOFTWARE, 0 | 1) => Unit::Nanoseconds,
            _ => Unit::Count,
        }
    }
}

fn usual_name(pmu: u32, config: u64) -> String {
    let name = match (pmu, config) {
        (HARDWARE, 0) => "cycles",
        (HARDWARE, 1) => "instructions",
        (HARDWARE, 2) => "cache-references",
        (HARDWARE, 3) => "cache-misses",
        (HARDWARE, 4) => "branches",
        (HARDWARE, 5) => "branch-misses",
        (SOFTWARE, 0) => "cpu-clock",
        (SOFTWARE, 1) => "task-clock",
        (SOFTWARE, 2) => "page-faults",
        (SOFTWARE, 3) => "context-switches",
        (RAW, _) => return format!("r{config:x}"),
        _ => return format!("{pmu}/config={config:#x}/"),
    };
    name.into()
}
