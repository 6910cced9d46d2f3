// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tells the driver's open stream which tasks and which probes are to be sampled.

use super::control::{Control, explain};
use super::ioctl::StreamFile;
use crate::probes::Place;
use crate::sampling::Unsupported;
use crate::{EventSpec, Target, perf};
use anyhow::{Result, anyhow};
use oxprof_abi::{limit, probe, scope};
use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

pub fn set_target(control: &Control, stream: &StreamFile, target: &Target) -> Result<()> {
    let explain = |id: u64, error: io::Error| match error.raw_os_error() {
        Some(libc::ESRCH) => anyhow!(oxprof_host::process::not_found(id as u32)),
        Some(libc::E2BIG) => anyhow!("name at most {} processes or threads", limit::MAX_SCOPE),
        _ => explain("choose whom to sample", error),
    };
    let widen = |ids: &[u32]| Vec::from_iter(ids.iter().copied().map(u64::from));
    let (command, kind, ids) = match target {
        Target::Machine => (0, 0, Vec::new()),
        &Target::Command(pid) => (pid, 0, Vec::new()),
        Target::Processes(pids) => (0, scope::PROCESS, widen(pids)),
        Target::Threads(tids) => (0, scope::THREAD, widen(tids)),
        &Target::User(uid) => (0, scope::USER, widen(&[uid])),
        Target::Cgroups(all) => (0, scope::CGROUP, all.iter().map(|it| it.id).collect()),
    };
    (control.try_set("target_pid", command)).map_err(|error| explain(command.into(), error))?;
    (ids.into_iter()).try_for_each(|id| {
        stream
            .add_scope(kind, id)
            .map_err(|error| explain(id, error))
    })
}

/// Adds the probe `spec`, which is at `place`, and returns its event number.
pub fn add_probe(stream: &StreamFile, spec: &EventSpec, place: &Place, period: u64) -> Result<u8> {
    let number = |file: &dyn AsFd| file.as_fd().as_raw_fd() as u64;
    let added = match place {
        &Place::Event(pmu, config) => {
            let template = perf::template(spec, pmu, config)?;
            stream.add_probe([probe::EVENT, period, number(&template), 0])
        }
        Place::Kernel(name) => {
            let name = CString::new(name.as_str())?;
            stream.add_probe([probe::KERNEL, period, 0, name.as_ptr() as u64])
        }
        Place::User(file, offset) => {
            stream.add_probe([probe::USER, period, number(file), offset.0])
        }
    };
    added.map_err(|error| match error.raw_os_error() {
        Some(libc::EOPNOTSUPP) => Unsupported(spec.name.clone()).into(),
        _ => explain(&format!("add {}", spec.name), error),
    })
}
