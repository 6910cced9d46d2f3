// SPDX-License-Identifier: MIT OR Apache-2.0

//! Where a recorder puts its samples: in a growing recording, or in the flight recorder.

use crate::Pipeline;
use crate::flight::Flight;
use anyhow::Result;
use oxprof_profile::{Profile, Sample, Sink};
use oxprof_recording::Writer;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// So many stacks take about 20 MB. Then they are forgotten, and stored again if they recur.
const MAX_STACKS: usize = 900_000;

/// The [`Sink`] of a recorder. It writes only when it is told to.
pub struct Store {
    writer: Writer,
    flight: Option<Flight>,
    path: PathBuf,
}

impl Store {
    /// For the recording `path`, which will hold only the `last` of the run if that is given.
    pub fn create(path: &Path, last: Option<Duration>) -> Result<Self> {
        Ok(Self {
            writer: Writer::create(path)?,
            flight: last.map(Flight::new),
            path: path.to_owned(),
        })
    }

    /// Marks the run as begun: from here on, a killed recorder leaves what it has flushed.
    pub fn begin(&mut self, profile: &Profile) -> Result<()> {
        if self.flight.is_some() {
            return Ok(());
        }
        self.writer.flush(profile)?;
        self.writer.publish()
    }

    /// Whether samples wait for a [`Self::flush`].
    pub fn is_behind(&self) -> bool {
        self.writer.is_behind()
    }

    /// Keeps the memory in bounds. Call it after each [`Pipeline::pump`].
    pub fn tidy(&mut self, pipeline: &mut Pipeline) -> Result<()> {
        let decoder = &mut pipeline.decoder;
        if let Some(flight) = &mut self.flight {
            let gone = decoder.take_gone();
            if flight.age(&mut decoder.profile, gone) {
                decoder.stacks_were_taken();
            }
        } else if self.writer.is_full() || decoder.profile.stacks.len() > MAX_STACKS {
            self.flush(pipeline)?;
        }
        Ok(())
    }

    /// Names and writes the samples so far.
    pub fn flush(&mut self, pipeline: &mut Pipeline) -> Result<()> {
        pipeline.name();
        let decoder = &mut pipeline.decoder;
        if decoder.profile.stacks.len() > MAX_STACKS {
            self.writer.forget_stacks(&mut decoder.profile)?;
            decoder.stacks_were_taken();
        } else {
            self.writer.flush(&decoder.profile)?;
        }
        for process in decoder.take_gone() {
            decoder.profile.processes[process].arguments = Vec::new();
        }
        Ok(())
    }

    /// Writes what the flight recorder has up to the time `end` to the first of `PATH.1`,
    /// `PATH.2` and so on that does not exist. Returns that path, or `None` in another mode.
    pub fn snapshot(&self, pipeline: &mut Pipeline, end: u64) -> Result<Option<PathBuf>> {
        let numbered = |number: u32| {
            let mut path = self.path.clone().into_os_string();
            path.push(format!(".{number}"));
            PathBuf::from(path)
        };
        let is_free = |path: &PathBuf| path.symlink_metadata().is_err();
        let (Some(flight), Some(path)) = (&self.flight, (1..).map(numbered).find(is_free)) else {
            return Ok(None);
        };
        pipeline.name();
        flight.write(&pipeline.decoder.profile, end, Writer::create(&path)?)?;
        Ok(Some(path))
    }

    /// Completes the recording. Returns the profile that it holds, and its size in bytes.
    pub fn finish(self, profile: Profile) -> Result<(Profile, u64)> {
        match self.flight {
            Some(flight) => flight.write(&profile, profile.about.end, self.writer),
            None => self.writer.finish(&profile).map(|bytes| (profile, bytes)),
        }
    }
}

impl Sink for Store {
    #[inline(always)]
    fn sample(&mut self, profile: &Profile, sample: &Sample<'_>) -> Result<()> {
        match &mut self.flight {
            Some(flight) => flight.push(sample),
            None => self.writer.push(profile, sample),
        }
        Ok(())
    }
}
