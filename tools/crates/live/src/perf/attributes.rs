// SPDX-License-Identifier: MIT OR Apache-2.0

//! What the perf events of a run are asked to count, and what their records are to hold.

use super::{Access, MACHINE, event};
use crate::probes::{Defined, Place};
use crate::{EventSpec, SampleSource, SamplingConfig, Target};
use anyhow::{Result, bail, ensure};
use oxprof_host::machine;
use oxprof_perfdata::unwinding_registers;
use oxprof_profile::CallGraph;
use perf_event_open_sys::bindings::*;

/// The bounds on a copy of a stack. The kernel allows no more, and perf copies no less.
const COPY_BYTES: [usize; 2] = [8 << 10, 65_528];
/// A sample takes the room of a whole copy even if its stack is small. Copies are therefore so short
/// that a ring holds this many, which last for 16 ms at the default rate.
const COPIES_PER_RING: usize = 32;
/// The same with probes, whose hits come in bursts.
const COPIES_PER_RING_OF_PROBES: usize = 4096;

/// The `type` and the `config` of an event, and the probe that has been defined for it, if any.
pub struct Code(
    u32,
    u64,
    #[allow(dead_code, reason = "it is kept for its drop")] Option<Defined>,
);

impl Code {
    pub fn of(spec: &EventSpec, access: Access) -> Result<Self> {
        // A page fault has the registers of the code that caused it. Other probes have the kernel's.
        let faults = [
            PERF_COUNT_SW_PAGE_FAULTS,
            PERF_COUNT_SW_PAGE_FAULTS_MIN,
            PERF_COUNT_SW_PAGE_FAULTS_MAJ,
        ];
        let is_fault = faults
            .iter()
            .any(|&it| spec.source == SampleSource::Software(it.into()));
        ensure!(
            access.kernel || (spec.modes.user && (is_fault || !spec.source.is_probe())),
            "{} happens in the kernel, which this user may not sample; use sudo",
            spec.name
        );
        Ok(match (&spec.source, Place::of(spec)?) {
            (_, Some(Place::Event(pmu, config))) => Self(pmu, config, None),
            (_, Some(place)) => {
                let (probe, config) = Defined::new(&place, &spec.name)?;
                Self(PERF_TYPE_TRACEPOINT, config, Some(probe))
            }
            (SampleSource::Timer | SampleSource::Wall, _) => {
                Self(PERF_TYPE_SOFTWARE, PERF_COUNT_SW_CPU_CLOCK.into(), None)
            }
            (&SampleSource::Generic(index), _) => Self(PERF_TYPE_HARDWARE, index.into(), None),
            (&SampleSource::Raw(code), _) => Self(PERF_TYPE_RAW, code, None),
            _ => bail!("only the driver samples {}; see `oxprof doctor`", spec.name),
        })
    }
}

/// Whether the events of `target` belong to CPUs rather than to threads.
pub fn is_per_cpu(target: &Target) -> bool {
    matches!(target, Target::Machine | Target::Cgroups(_))
}

/// What all events share: the fields that date a record and say whose it is.
fn common(
    pmu: u32,
    config: u64,
    period: u64,
    target: &Target,
    wake_bytes: usize,
) -> perf_event_attr {
    let mut attr = event::attributes(pmu, config, period);
    attr.sample_type = (PERF_SAMPLE_IDENTIFIER | PERF_SAMPLE_TID | PERF_SAMPLE_TIME).into();
    attr.clockid = libc::CLOCK_MONOTONIC;
    attr.set_use_clockid(1);
    attr.set_sample_id_all(1);
    attr.set_inherit((!is_per_cpu(target) && !matches!(target, Target::Threads(_))).into());
    attr.set_watermark(1);
    attr.__bindgen_anon_2.wakeup_watermark = wake_bytes as u32;
    attr
}

/// The dummy event. Each of its records wakes the collector, so that a mapped file is opened soon.
pub fn dummy(target: &Target) -> perf_event_attr {
    let mut attr = common(PERF_TYPE_SOFTWARE, PERF_COUNT_SW_DUMMY.into(), 1, target, 1);
    attr.set_mmap(1);
    attr.set_mmap2(1);
    attr.set_comm(1);
    attr.set_comm_exec(1);
    attr.set_task(1);
    attr.set_ksymbol(is_per_cpu(target).into());
    attr
}

/// The event that samples `spec`.
pub fn sampled(
    config: &SamplingConfig,
    (spec, &Code(pmu, code, _)): (&EventSpec, &Code),
    target: &Target,
    access: Access,
    ring_bytes: usize,
) -> perf_event_attr {
    let mut attr = common(pmu, code, config.period_of(spec), target, ring_bytes / 4);
    attr.sample_type |= u64::from(PERF_SAMPLE_IP);
    if access.cgroups {
        attr.sample_type |= u64::from(PERF_SAMPLE_CGROUP);
    }
    // A tracepoint that counts for many, as `sched_stat_runtime` does, then gives only one sample.
    if config.period_of(spec) == 1 {
        attr.sample_type |= u64::from(PERF_SAMPLE_PERIOD);
    }
    if matches!(spec.source, SampleSource::Kprobe(_)) && cfg!(target_arch = "aarch64") {
        attr.sample_type |= u64::from(PERF_SAMPLE_RAW);
    }
    attr.set_exclude_user((!spec.modes.user).into());
    attr.set_exclude_kernel((!spec.modes.kernel || !access.kernel).into());
    let in_guests =
        attr.exclude_user() + attr.exclude_kernel() == 0 && !machine::has_mediated_pmu();
    attr.set_exclude_guest(
        (matches!(pmu, PERF_TYPE_HARDWARE | PERF_TYPE_RAW) && !in_guests).into(),
    );
    attr.set_context_switch((spec.source == SampleSource::Wall).into());
    attr.set_enable_on_exec(
        (matches!(target, Target::Command(_)) && config.delay.is_zero()).into(),
    );
    if config.call_graph != CallGraph::None {
        attr.sample_type |= u64::from(PERF_SAMPLE_CALLCHAIN);
        attr.set_exclude_callchain_kernel((!access.kernel).into());
        attr.sample_max_stack = chain_limit(config) as u16;
    }
    if config.call_graph == CallGraph::Table {
        attr.sample_type |= u64::from(PERF_SAMPLE_REGS_USER | PERF_SAMPLE_STACK_USER);
        attr.sample_regs_user = unwinding_registers(MACHINE);
        let copies = if config.has_probes() {
            COPIES_PER_RING_OF_PROBES
        } else {
            COPIES_PER_RING
        };
        let copy = (ring_bytes / copies).clamp(COPY_BYTES[0], COPY_BYTES[1]);
        attr.sample_stack_user = copy as u32;
        attr.set_exclude_callchain_user(1);
    }
    attr
}

/// The most frames that the kernel puts into the call chain of a sample.
pub fn chain_limit(config: &SamplingConfig) -> u64 {
    let allowed = machine::number("/proc/sys/kernel/perf_event_max_stack");
    allowed.unwrap_or(127).min(config.depth() + 1)
}
