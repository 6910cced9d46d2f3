// SPDX-License-Identifier: MIT OR Apache-2.0

//! One run of the driver, from its settings to the end of its stream.

use crate::control::{self, Control, Earlier, explain};
use crate::events::{EventSpec, Source};
use crate::sampling::lacks;
use crate::{Pipeline, Sampling};
use anyhow::{Result, anyhow};
use oxprof_host::machine::Processor;
use oxprof_profile::{Profile, Sink};
use oxprof_symbols::Cache;
use rustix::event::{PollFd, PollFlags, poll};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

/// Sampling that is under way. Dropping it stops the driver.
///
/// Its descriptor becomes readable when [`Self::pump`] has something to do.
pub struct Session {
    /// What turns the stream into a profile.
    pub pipeline: Pipeline,
    /// Whether the timer is used because no event was named and cycles cannot be sampled.
    pub fell_back: bool,
    control: Control,
    stream: Arc<File>,
    _earlier: Earlier,
    /// Dropped last, when the driver is free again.
    _lock: File,
}

/// The machine cannot sample these events.
#[derive(Debug)]
struct Unsupported(String);

impl std::fmt::Display for Unsupported {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&lacks(&self.0))
    }
}

impl std::error::Error for Unsupported {}

impl Session {
    /// Fails, with the remedy, if no session can be started from here.
    pub fn check() -> Result<()> {
        control::check_rights()?;
        control::check_module()?;
        control::check_namespace()
    }

    /// Samples the process `pid` and those that it starts from now on, or else everything.
    pub fn start(sampling: &Sampling, pid: Option<u32>) -> Result<Self> {
        Self::check()?;
        let control = Control::mount()?;
        if !sampling.events.is_empty() {
            return Self::start_with(control, sampling, &sampling.events, pid);
        }
        if control.counters() > 0 {
            let cycles = [EventSpec::new("cycles", Source::Generic(0))];
            match Self::start_with(control.clone(), sampling, &cycles, pid) {
                Err(error) if error.is::<Unsupported>() => {}
                started => return started,
            }
        }
        let timer = [EventSpec::new("timer", Source::Timer)];
        let mut session = Self::start_with(control, sampling, &timer, pid)?;
        session.fell_back = true;
        Ok(session)
    }

    fn start_with(
        control: Control,
        sampling: &Sampling,
        events: &[EventSpec],
        pid: Option<u32>,
    ) -> Result<Self> {
        let settings = sampling.settings(&control, events)?;
        let lock = control.lock()?;
        let earlier = control.set_for_now(&settings.files)?;
        let refused = |error: io::Error| match error.raw_os_error() {
            Some(libc::ENOENT | libc::EOPNOTSUPP | libc::ENODEV) => {
                let names: Vec<_> = events.iter().map(|spec| &spec.name[..]).collect();
                Unsupported(names.join(" with ")).into()
            }
            _ => explain("start the driver", error),
        };
        let stream = Arc::new(control.open_stream().map_err(refused)?);
        let target = pid.unwrap_or(0);
        let aimed = control.try_set("target_pid", target.into());
        aimed.map_err(|error| match error.raw_os_error() {
            Some(libc::ESRCH) => anyhow!(oxprof_host::process::not_found(target)),
            _ => explain("choose the process", error),
        })?;
        let processor = Processor::first().identity();
        control.try_set("enable", 1).map_err(refused)?;

        let cache = (!sampling.no_cache).then(Cache::default);
        let mut pipeline = Pipeline::new(stream.clone(), cache);
        pipeline.event_names = settings.names;
        pipeline.unwinding.route = sampling.unwind_route;
        pipeline.arguments = !sampling.no_arguments;
        let about = &mut pipeline.decoder.profile.about;
        (about.call_graph, about.processor) = (sampling.method(), processor);
        Ok(Self {
            pipeline,
            fell_back: false,
            control,
            stream,
            _earlier: earlier,
            _lock: lock,
        })
    }

    /// Hands `sink` the samples that have arrived, without waiting. Returns whether more may come.
    pub fn pump<S: Sink + ?Sized>(&mut self, sink: &mut S) -> Result<bool> {
        self.pipeline.pump(&*self.stream, sink)
    }

    /// Has the driver send the samples that wait in its rings.
    pub fn hurry(&self) -> Result<()> {
        self.control.set("dump", 1)
    }

    /// Names the new locations. It passes over symbol tables, so call it seldom.
    pub fn name(&mut self) {
        self.pipeline.name();
    }

    /// What the samples so far refer to.
    pub fn profile(&self) -> &Profile {
        &self.pipeline.decoder.profile
    }

    /// Stops sampling. The stream ends once the samples taken have been read.
    pub fn stop(&self) -> Result<()> {
        if self.pipeline.decoder.has_ended() {
            return Ok(());
        }
        self.control.set("enable", 0)
    }

    /// Stops sampling, hands `sink` the last samples, and names all that can be named.
    pub fn finish<S: Sink + ?Sized>(mut self, sink: &mut S) -> Result<Profile> {
        self.stop()?;
        while self.pump(sink)? {
            rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&self, PollFlags::IN)], None))?;
        }
        self.pipeline.finish(sink)
    }
}

impl AsFd for Session {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
