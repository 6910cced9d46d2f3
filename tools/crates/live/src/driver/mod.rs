// SPDX-License-Identifier: MIT OR Apache-2.0

//! The producer for `oprofile.ko`. Nothing outside this module knows about oprofilefs.
//!
//! The driver is set up by writing numbers to the control files of oprofilefs. A run locks out
//! other recorders, writes the settings, opens the file `stream`, and writes 1 to `enable`. The
//! samples are then read from `stream`, and requests on that same descriptor open the sampled
//! files. Closing the stream stops the driver, after which the earlier settings are put back.

mod choices;
mod control;
pub mod dcookies;
mod ioctl;
mod settings;

pub use control::{Control, MOUNT_POINT, check_module, check_namespace, check_rights};
pub use settings::{MAX_HERTZ, parse_ring_bytes};

use crate::probes::{self, Place};
use crate::sampling::Unsupported;
use crate::{CookieFiles, EventSpec, Filled, Producer, SampleSource, SamplingConfig, Target};
use anyhow::{Context, Result, anyhow};
use control::{SavedSettings, explain};
use ioctl::StreamFile;
use oxprof_abi::{Totals, collect_waits};
use oxprof_stream::{Buffer, Malformed, Record, Records, SampleRun};
use settings::Settings;
use std::cell::Cell;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

/// Fails, with the remedy, if this process cannot use the driver.
pub fn check() -> Result<()> {
    check_rights()?;
    check_module()?;
    check_namespace()
}

/// Whether this process can use the driver, and no other is using it.
pub fn is_available() -> bool {
    let is_free = |control: Control| control.lock().and_then(|_lock| control.check_free());
    check().and_then(|()| is_free(Control::mount()?)).is_ok()
}

/// The driver while it samples for us. The fields are dropped in order, which undoes the start.
pub(crate) struct Driver {
    control: Control,
    buffer: Buffer,
    /// What the user calls each of the driver's event numbers.
    event_names: Vec<(u8, String)>,
    has_wall: bool,
    /// The nanoseconds by which the sampling begins after the run.
    delay: u64,
    /// What has to be written to `collect_waits` again, once the stream has been read.
    collecting: Cell<Option<u64>>,
    /// Whether the stream has yet to be emptied since the latest collection.
    is_flushing: Cell<bool>,
    stream: Arc<StreamFile>,
    _saved: SavedSettings,
    _lock: File,
}

impl Driver {
    /// Starts sampling `events` in `target`.
    pub fn start(config: &SamplingConfig, events: &[EventSpec], target: &Target) -> Result<Self> {
        let control = Control::mount()?;
        let places = events.iter().map(Place::of).collect::<Result<Vec<_>>>()?;
        let mut settings = Settings::new(config, &control, events, target)?;
        let lock = control.lock()?;
        let saved = control.apply(&settings.files)?;
        // The driver forgets this choice, like that of the process, when the stream is closed.
        let cpus = config
            .cpus
            .as_ref()
            .map_or("all".into(), ToString::to_string);
        (control.try_set("cpus", cpus)).map_err(|error| explain("choose the CPUs", error))?;
        let refused = |error: io::Error| match error.raw_os_error() {
            Some(libc::ENOENT | libc::EOPNOTSUPP | libc::ENODEV) => {
                let names: Vec<_> = events.iter().map(|spec| &spec.name[..]).collect();
                Unsupported(names.join(" with ")).into()
            }
            _ => explain("start the driver", error),
        };
        let stream = control
            .open_stream()
            .inspect_err(|_| _ = control.try_set("cpus", "all"));
        let stream = StreamFile(stream.map_err(refused)?);
        choices::set_target(&control, &stream, target)?;
        let mut probed = Vec::new();
        for (spec, place) in events.iter().zip(&places) {
            if let Some(place) = place {
                let number = choices::add_probe(&stream, spec, place, config.period_of(spec))?;
                settings.names.push((number, spec.name.clone()));
                probed.extend((!matches!(place, Place::Event(..))).then_some(&spec.name[..]));
            }
        }
        control
            .try_set("enable", 1)
            .map_err(|error| match error.raw_os_error() {
                // 524 is the kernel's own ENOTSUPP, for an instruction that a uprobe cannot step over.
                Some(libc::EINVAL | libc::EILSEQ | libc::ENOEXEC | libc::EOPNOTSUPP | 524)
                    if !probed.is_empty() =>
                {
                    probes::refused(&probed.join(" or "), &error)
                }
                _ => refused(error),
            })?;
        Ok(Self {
            control,
            buffer: Buffer::default(),
            event_names: settings.names,
            has_wall: events.iter().any(|it| it.source == SampleSource::Wall),
            delay: config.delay.as_nanos() as u64,
            collecting: Cell::new(None),
            is_flushing: Cell::new(false),
            stream: Arc::new(stream),
            _saved: saved,
            _lock: lock,
        })
    }

    /// Has the threads that are still waiting sampled, and then stops the driver or has it deliver, as
    /// `request` says. The stacks of many threads may not fit in the stream at once. [`Producer::fill`]
    /// then calls this again whenever it has emptied the stream.
    fn collect(&self, request: u64) -> Result<()> {
        let request = request.max(self.collecting.take().unwrap_or(0));
        self.is_flushing.set(self.has_wall);
        let collected = self
            .has_wall
            .then(|| self.control.try_set("collect_waits", request));
        match collected {
            Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {
                self.collecting.set(Some(request));
                Ok(())
            }
            Some(Err(error)) => Err(explain("sample the waiting threads", error)),
            _ if request == collect_waits::LAST => self.control.set("enable", 0),
            _ => self.control.set("dump", 1),
        }
    }
}

impl Records for Driver {
    #[inline(always)]
    fn next_record(&mut self) -> Result<Option<Record<'_>>, Malformed> {
        let mut record = self.buffer.next_record();
        // The driver knows a counter only by its number, so the user's spelling is put in here.
        match &mut record {
            Ok(Some(Record::Event { number, name, .. })) => {
                let spelling = self.event_names.iter().find(|(known, _)| known == number);
                *name = spelling.map_or(*name, |(_, spelling)| spelling.as_str().into());
            }
            Ok(Some(Record::Start { time, wall_time })) => {
                (*time, *wall_time) = (*time + self.delay, *wall_time + self.delay);
            }
            _ => {}
        }
        record
    }

    fn sample_run(&mut self) -> Option<SampleRun<'_>> {
        self.buffer.sample_run()
    }
}

impl Producer for Driver {
    fn fill(&mut self) -> Result<Filled> {
        match self.buffer.fill(&self.stream.0) {
            Ok(0) => Ok(Filled::End),
            Err(error) if error.kind() == ErrorKind::WouldBlock => match self.collecting.get() {
                Some(request) => self.collect(request).map(|()| Filled::Records),
                None => {
                    self.is_flushing.set(false);
                    Ok(Filled::Nothing)
                }
            },
            Err(error) if error.kind() != ErrorKind::Interrupted => {
                Err(error).context("cannot read the driver's stream")
            }
            _ => Ok(Filled::Records),
        }
    }

    fn flush(&self) -> Result<()> {
        self.collect(collect_waits::SO_FAR)
    }

    fn is_flushing(&self) -> bool {
        self.is_flushing.get()
    }

    fn totals(&self) -> Option<Totals> {
        Some(Totals {
            idle: self.control.sum_of_cpus("sample_idle"),
            unrelated: self.control.sum_of_cpus("sample_unrelated"),
            overruns: self.control.sum_of_cpus("timer_overruns"),
            ..Totals::default()
        })
    }

    fn stop(&self) -> Result<()> {
        self.collect(collect_waits::LAST)
    }

    fn files(&self) -> Arc<dyn CookieFiles> {
        self.stream.clone()
    }

    fn explain(&self, fault: Malformed) -> anyhow::Error {
        anyhow!("the driver's stream is faulty; load the module of this oxprof: {fault}")
    }
}

impl AsFd for Driver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.0.as_fd()
    }
}
