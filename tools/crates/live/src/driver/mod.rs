// SPDX-License-Identifier: MIT OR Apache-2.0

//! The producer for `oprofile.ko`. Nothing outside this module knows about oprofilefs.
//!
//! The driver is set up by writing numbers to the control files of oprofilefs. A run locks out
//! other recorders, writes the settings, opens the file `stream`, and writes 1 to `enable`. The
//! samples are then read from `stream`, and requests on that same descriptor open the sampled
//! files. Closing the stream stops the driver, after which the earlier settings are put back.

mod control;
mod ioctl;
mod settings;

pub use control::{Control, MOUNT_POINT, check_module, check_namespace, check_rights};
pub use settings::{MAX_HERTZ, parse_ring_bytes};

use crate::sampling::Unsupported;
use crate::{CookieFiles, EventSpec, Filled, Producer, SamplingConfig, Target};
use anyhow::{Context, Result, anyhow};
use control::{SavedSettings, explain};
use ioctl::StreamFile;
use oxprof_stream::{Buffer, Malformed, Record, Records, SampleRun};
use settings::Settings;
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
    stream: Arc<StreamFile>,
    _saved: SavedSettings,
    _lock: File,
}

impl Driver {
    /// Starts sampling `events` in `target`.
    pub fn start(config: &SamplingConfig, events: &[EventSpec], target: Target) -> Result<Self> {
        let control = Control::mount()?;
        let settings = Settings::new(config, &control, events, target)?;
        let lock = control.lock()?;
        let saved = control.apply(&settings.files)?;
        let refused = |error: io::Error| match error.raw_os_error() {
            Some(libc::ENOENT | libc::EOPNOTSUPP | libc::ENODEV) => {
                let names: Vec<_> = events.iter().map(|spec| &spec.name[..]).collect();
                Unsupported(names.join(" with ")).into()
            }
            _ => explain("start the driver", error),
        };
        let stream = control.open_stream().map_err(refused)?;
        let target = match target {
            Target::Machine => 0,
            Target::Process(pid) | Target::Command(pid) => pid,
        };
        let aimed = control.try_set("target_pid", target.into());
        aimed.map_err(|error| match error.raw_os_error() {
            Some(libc::ESRCH) => anyhow!(oxprof_host::process::not_found(target)),
            _ => explain("choose the process", error),
        })?;
        control.try_set("enable", 1).map_err(refused)?;
        Ok(Self {
            control,
            buffer: Buffer::default(),
            event_names: settings.names,
            stream: Arc::new(StreamFile(stream)),
            _saved: saved,
            _lock: lock,
        })
    }
}

impl Records for Driver {
    #[inline(always)]
    fn next_record(&mut self) -> Result<Option<Record<'_>>, Malformed> {
        let mut record = self.buffer.next_record();
        // The driver knows a counter only by its number, so the user's spelling is put in here.
        if let Ok(Some(Record::Event { number, name, .. })) = &mut record {
            let spelling = self.event_names.iter().find(|(known, _)| known == number);
            *name = spelling.map_or(*name, |(_, spelling)| spelling.as_str().into());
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
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(Filled::Nothing),
            Err(error) if error.kind() != ErrorKind::Interrupted => {
                Err(error).context("cannot read the driver's stream")
            }
            _ => Ok(Filled::Records),
        }
    }

    fn flush(&self) -> Result<()> {
        self.control.set("dump", 1)
    }

    fn stop(&self) -> Result<()> {
        self.control.set("enable", 0)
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
