// SPDX-License-Identifier: MIT OR Apache-2.0

//! Where a recorder puts its samples: in a growing recording, or in the flight recorder.

use crate::Pipeline;
use crate::flight::Flight;
use anyhow::Result;
use oxprof_profile::{Profile, Repeat, Sample, Sink};
use oxprof_recording::Writer;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// So many stacks take about 20 MB. Then they are forgotten, and stored again if they recur.
const MAX_STACKS: usize = 900_000;

/// The [`Sink`] of a recorder. It writes only when it is told to.
pub struct Store(Kind);

// There is only one, and a box would cost each sample a step.
#[allow(clippy::large_enum_variant)]
enum Kind {
    Growing(Writer),
    Flight(Flight, PathBuf),
}

impl Store {
    /// For the recording `path`, which will hold only the `last` of the run if that is given.
    pub fn create(path: &Path, last: Option<Duration>) -> Result<Self> {
        // A flight recorder too should learn now, and not in some hours, that it cannot write.
        let writer = Writer::create(path)?;
        Ok(Self(match last {
            Some(window) => Kind::Flight(Flight::new(window), path.to_owned()),
            None => Kind::Growing(writer),
        }))
    }

    /// Marks the run as begun: from here on, a killed recorder leaves what it has flushed.
    pub fn begin(&mut self, profile: &Profile) -> Result<()> {
        match &mut self.0 {
            Kind::Growing(writer) => writer.flush(profile).and_then(|()| writer.publish()),
            Kind::Flight(..) => Ok(()),
        }
    }

    /// Whether samples wait for a [`Self::flush`].
    pub fn is_behind(&self) -> bool {
        matches!(&self.0, Kind::Growing(writer) if writer.is_behind())
    }

    /// Keeps the memory in bounds. Call it after each [`Pipeline::pump`].
    pub fn tidy(&mut self, pipeline: &mut Pipeline) -> Result<()> {
        let decoder = &mut pipeline.decoder;
        match &mut self.0 {
            Kind::Growing(writer) => {
                if writer.is_full() || decoder.profile.stacks.len() > MAX_STACKS {
                    self.flush(pipeline)?;
                }
            }
            Kind::Flight(flight, _) => {
                let gone = decoder.take_gone();
                if flight.age(&mut decoder.profile, gone) {
                    decoder.stacks_were_taken();
                }
            }
        }
        Ok(())
    }

    /// Names and writes the samples so far, unless this is a flight recorder.
    pub fn flush(&mut self, pipeline: &mut Pipeline) -> Result<()> {
        let Kind::Growing(writer) = &mut self.0 else {
            return Ok(());
        };
        pipeline.name();
        let decoder = &mut pipeline.decoder;
        if decoder.profile.stacks.len() > MAX_STACKS {
            writer.forget_stacks(&mut decoder.profile)?;
            decoder.stacks_were_taken();
        } else {
            writer.flush(&decoder.profile)?;
        }
        for process in decoder.take_gone() {
            decoder.profile.processes[process].arguments = Vec::new();
        }
        Ok(())
    }

    /// Writes what the flight recorder has up to the time `end` to the first of `PATH.1`,
    /// `PATH.2` and so on that does not exist. Returns that path, or `None` in another mode.
    pub fn snapshot(&self, pipeline: &mut Pipeline, end: u64) -> Result<Option<PathBuf>> {
        let Kind::Flight(flight, path) = &self.0 else {
            return Ok(None);
        };
        let numbered = |number: u32| {
            let mut path = path.clone().into_os_string();
            path.push(format!(".{number}"));
            PathBuf::from(path)
        };
        let is_free = |path: &PathBuf| path.symlink_metadata().is_err();
        let free = (1..).map(numbered).find(is_free);
        if let Some(path) = &free {
            pipeline.name();
            flight.write(&pipeline.decoder.profile, end, Writer::create(path)?)?;
        }
        Ok(free)
    }

    /// Completes the recording. Returns the profile that it holds, and its size in bytes.
    pub fn finish(self, profile: Profile) -> Result<(Profile, u64)> {
        match self.0 {
            Kind::Growing(writer) => writer.finish(&profile).map(|bytes| (profile, bytes)),
            Kind::Flight(flight, path) => {
                flight.write(&profile, profile.about.end, Writer::create(&path)?)
            }
        }
    }
}

impl Sink for Store {
    #[inline(always)]
    fn sample(&mut self, profile: &Profile, sample: &Sample<'_>) -> Result<()> {
        match &mut self.0 {
            Kind::Growing(writer) => writer.push(profile, sample),
            Kind::Flight(flight, _) => flight.push(sample),
        }
        Ok(())
    }

    fn repeats(&mut self, profile: &Profile, model: &Sample<'_>, repeats: &[Repeat]) -> Result<()> {
        match &mut self.0 {
            Kind::Growing(writer) => writer.extend(profile, model, repeats),
            Kind::Flight(flight, _) => repeats.iter().for_each(|it| flight.push(&model.with(it))),
        }
        Ok(())
    }
}
