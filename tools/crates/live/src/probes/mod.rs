// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds what the name of a probe means on this machine: a software event, a tracepoint, or the entry to a
//! function. Both producers start from that.

mod functions;
mod tracefs;

pub use functions::{kernel_functions, user_functions};
pub(crate) use tracefs::Defined;
pub use tracefs::Tracefs;

use crate::{EventSpec, SampleSource};
use anyhow::Result;
use oxprof_symbols::FileOffset;
use perf_event_open_sys::bindings::{PERF_TYPE_SOFTWARE, PERF_TYPE_TRACEPOINT};
use std::fs::File;

/// Where a probe is.
pub(crate) enum Place {
    /// At the perf event with this `type` and `config`.
    Event(u32, u64),
    /// At the entry to the only kernel function of this name.
    Kernel(String),
    /// At the entry to a function of this file.
    User(File, FileOffset),
}

impl Place {
    /// The place of `spec`, or `None` if that is no probe.
    pub fn of(spec: &EventSpec) -> Result<Option<Self>> {
        Ok(Some(match &spec.source {
            &SampleSource::Software(config) => Self::Event(PERF_TYPE_SOFTWARE, config),
            SampleSource::Tracepoint(name) => {
                Self::Event(PERF_TYPE_TRACEPOINT, Tracefs::open()?.id(name)?)
            }
            SampleSource::Kprobe(name) => functions::in_kernel(name)?,
            SampleSource::Uprobe(file, name) => functions::in_file(file, name)?,
            _ => return Ok(None),
        }))
    }
}

/// The error for a function on which the kernel will not put a probe.
pub(crate) fn refused(name: &str, error: &std::io::Error) -> anyhow::Error {
    anyhow::anyhow!(
        "the kernel refuses to probe {name} ({error}), as it does for code that probes themselves \
         need and for some instructions; probe a caller instead"
    )
}
