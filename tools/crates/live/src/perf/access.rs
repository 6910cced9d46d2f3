// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds out what this process may sample with perf events, and explains the kernel's refusals.

use super::event::{Event, Tasks, attributes};
use crate::EventSpec;
use crate::sampling::Unsupported;
use anyhow::{Result, anyhow};
use oxprof_counter::HARDWARE;
use perf_event_open_sys::bindings::*;
use std::{fs, io};

/// What this process may sample besides the user code of its own user's processes.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    /// It may sample the kernel's code.
    pub kernel: bool,
    /// It may sample every process.
    pub machine: bool,
    /// Samples can say which cgroup of the unified hierarchy they are from.
    pub cgroups: bool,
}

impl Access {
    /// Asks the kernel. Fails, with the remedy, if this process may sample nothing at all.
    pub fn probe() -> Result<Self> {
        let mut attr = attributes(
            PERF_TYPE_SOFTWARE,
            PERF_COUNT_SW_CPU_CLOCK.into(),
            1_000_000,
        );
        Event::open(attr, Tasks::Thread(0), None).map_err(explain)?;
        let cpu = rustix::thread::sched_getcpu() as u32;
        let machine = Event::open(attr, Tasks::All, Some(cpu)).is_ok();
        let sample_type = PERF_SAMPLE_CGROUP.into();
        let cgroups = Event::open(
            perf_event_attr {
                sample_type,
                ..attr
            },
            Tasks::Thread(0),
            None,
        );
        // The controller can be part of a hierarchy of version 1, whose IDs mean something else.
        let is_unified =
            fs::read_to_string("/proc/self/cgroup").is_ok_and(|it| !it.contains("perf_event:"));
        let cgroups = cgroups.is_ok() && is_unified && oxprof_host::cgroup::has_controllers();
        attr.set_exclude_kernel(0);
        let kernel = Event::open(attr, Tasks::Thread(0), None).is_ok();
        Ok(Self {
            kernel,
            machine,
            cgroups,
        })
    }
}

/// Whether the entry `index` of [`HARDWARE`] can be sampled on this machine.
pub fn can_sample(index: usize) -> bool {
    debug_assert!(index < HARDWARE.len());
    Event::open(
        attributes(PERF_TYPE_HARDWARE, index as u64, 1_000_000),
        Tasks::Thread(0),
        None,
    )
    .is_ok()
}

/// The event that tells the driver which tracepoint or software event `spec` is, and what its filter.
pub fn template(spec: &EventSpec, pmu: u32, config: u64) -> Result<Event> {
    let mut attr = attributes(pmu, config, 1);
    attr.set_exclude_user((!spec.modes.user).into());
    attr.set_exclude_kernel((!spec.modes.kernel).into());
    let event =
        Event::open(attr, Tasks::Thread(0), None).map_err(|_| Unsupported(spec.name.clone()))?;
    event.filter(spec).map(|()| event)
}

/// Says why even the timer cannot be opened for this very thread.
fn explain(error: io::Error) -> anyhow::Error {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let paranoid = read("/proc/sys/kernel/perf_event_paranoid").trim().parse();
    let is_filtered = read("/proc/self/status").contains("\nSeccomp:\t2");
    anyhow!(remedy(&error, paranoid.ok(), is_filtered))
}

fn remedy(error: &io::Error, paranoid: Option<i32>, is_filtered: bool) -> String {
    match (error.raw_os_error(), paranoid) {
        (Some(libc::EACCES), Some(level @ 3..)) => format!(
            "kernel.perf_event_paranoid is {level}, which lets only root profile; run `sudo sysctl \
             kernel.perf_event_paranoid=2`"
        ),
        _ if is_filtered => "a seccomp filter forbids perf events; start the container with \
                             `--cap-add PERFMON`"
            .into(),
        (_, None) => "this kernel has no perf events; boot one with CONFIG_PERF_EVENTS=y".into(),
        _ => format!("perf events are refused ({error}), perhaps by a security module; use sudo"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_refusal_gets_its_own_remedy() {
        let said = |code, level, is_filtered| {
            remedy(&io::Error::from_raw_os_error(code), level, is_filtered)
        };
        assert!(said(libc::EACCES, Some(3), true).contains("sysctl kernel.perf_event_paranoid=2"));
        assert!(said(libc::EPERM, Some(3), true).contains("--cap-add PERFMON"));
        assert!(said(libc::ENOSYS, None, false).contains("CONFIG_PERF_EVENTS"));
    }
}
