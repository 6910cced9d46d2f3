// SPDX-License-Identifier: MIT OR Apache-2.0

//! Where a recorder puts its samples: in a growing recording, in a series of pieces, or in the flight
//! recorder.

mod copier;
mod flight;
mod kept;
mod pieces;
mod rotation;

pub use pieces::Bound;
pub use rotation::Rotation;

use crate::Pipeline;
use anyhow::Result;
use flight::FlightRecorder;
use oxprof_profile::{Profile, Repeat, Sample, Sink};
use oxprof_recording::Writer;
use rotation::Rotator;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The most stacks that a recorder keeps, which take about 20 MB. Beyond this it forgets them all,
/// and stores again those that recur.
const MAX_STACKS: usize = 900_000;

/// What a recorder keeps of a run.
#[derive(Clone, Debug, Default)]
pub enum Keeping {
    /// All of it, in one file.
    #[default]
    All,
    /// Only this much of its end, in memory until that is asked for.
    Last(Duration),
    /// Its pieces, in a folder.
    Pieces(Rotation),
}

/// The [`Sink`] of a recorder.
///
/// Taking a sample only puts it in memory. The recorder's loop calls [`Self::tidy`] after each
/// batch of samples and [`Self::flush`] from time to time, and only those calls write. That way
/// locations are named in bulk, just before the samples that need them are written.
pub struct Store(Kind);

// A run has only one store, so its size does not matter, and a box would slow each sample.
#[allow(clippy::large_enum_variant)]
enum Kind {
    /// Every sample is appended to the recording.
    Growing(Writer),
    /// The latest samples are kept in memory, to be written to this path. If the path is a pipe or
    /// a device, its writer stays open: the reader has had the first bytes, and would take a close
    /// for the end of the recording.
    FlightRecorder(FlightRecorder, PathBuf, Option<Writer>),
    Rotating(Rotator),
}

impl Store {
    /// A store for the recording or the folder `path`.
    pub fn create(path: &Path, keeping: Keeping) -> Result<Self> {
        Ok(Self(match keeping {
            Keeping::Last(window) => {
                // A flight recorder writes only at the end, but the user should hear at once if it cannot.
                let writer = Writer::create(path)?;
                // A temporary file is not kept, so that a recorder that is killed leaves none
                // behind.
                let open = Some(writer).filter(Writer::is_in_place);
                Kind::FlightRecorder(FlightRecorder::new(window), path.to_owned(), open)
            }
            Keeping::All => Kind::Growing(Writer::create(path)?),
            Keeping::Pieces(plan) => Kind::Rotating(Rotator::new(path, plan)?),
        }))
    }

    /// Gives the recording its real name, once sampling has begun. From here on, a recorder that is
    /// killed leaves behind what it has flushed.
    pub fn begin(&mut self, profile: &Profile) -> Result<()> {
        match &mut self.0 {
            Kind::Growing(writer) => {
                writer.yield_to_ending()?;
                writer.flush(profile).and_then(|()| writer.publish())
            }
            Kind::FlightRecorder(_, _, Some(writer)) => writer.yield_to_ending(),
            Kind::FlightRecorder(..) => Ok(()),
            Kind::Rotating(rotator) => {
                rotator.begin(profile.about.start);
                Ok(())
            }
        }
    }

    /// When [`Self::cut`] is to be called, on the clock of the samples.
    pub fn due(&self) -> u64 {
        match &self.0 {
            Kind::Rotating(rotator) => rotator.due(),
            _ => u64::MAX,
        }
    }

    /// Takes the messages for the user that have come up since the last call.
    pub fn take_messages(&mut self) -> Vec<String> {
        match &mut self.0 {
            Kind::Rotating(rotator) => std::mem::take(&mut rotator.messages),
            _ => Vec::new(),
        }
    }

    /// Whether samples wait for a [`Self::flush`].
    pub fn is_behind(&self) -> bool {
        match &self.0 {
            Kind::Growing(writer) => writer.is_behind(),
            Kind::Rotating(rotator) => rotator.is_behind(),
            Kind::FlightRecorder(..) => false,
        }
    }

    /// Keeps the memory in bounds. Call this after each [`Pipeline::poll`].
    pub fn tidy(&mut self, pipeline: &mut Pipeline) -> Result<()> {
        match &mut self.0 {
            Kind::Growing(writer) => {
                if writer.is_full() || pipeline.profile().stacks.len() > MAX_STACKS {
                    self.flush(pipeline)?;
                }
            }
            Kind::FlightRecorder(flight, ..) => flight.age(pipeline),
            Kind::Rotating(rotator) => rotator.tidy(pipeline),
        }
        Ok(())
    }

    /// Names and writes the samples so far, unless this is a flight recorder.
    pub fn flush(&mut self, pipeline: &mut Pipeline) -> Result<()> {
        if let Kind::Rotating(rotator) = &mut self.0 {
            rotator.flush(pipeline);
        }
        let Kind::Growing(writer) = &mut self.0 else {
            return Ok(());
        };
        if pipeline.name().stacks.len() > MAX_STACKS {
            writer.forget_stacks(pipeline.profile_mut())?;
            // This also empties the pipeline's cache of the stacks that have just been forgotten.
            pipeline.take_stacks();
        } else {
            writer.flush(pipeline.profile())?;
        }
        // The command lines of exited processes are in the file, and need not stay in memory.
        for process in pipeline.take_exited() {
            pipeline.profile_mut().processes[process].arguments = Vec::new();
        }
        Ok(())
    }

    /// Ends the present piece, if the store has pieces. Returns whether it does.
    pub fn cut(&mut self, pipeline: &mut Pipeline) -> bool {
        let Kind::Rotating(rotator) = &mut self.0 else {
            return false;
        };
        rotator.rotate(pipeline);
        true
    }

    /// Writes what the flight recorder has up to the time `end` to the first of `PATH.1`,
    /// `PATH.2` and so on that does not exist. Returns that path, or `None` in another mode.
    pub fn snapshot(&self, pipeline: &mut Pipeline, end: u64) -> Result<Option<PathBuf>> {
        let Kind::FlightRecorder(flight, path, _) = &self.0 else {
            return Ok(None);
        };
        let numbered = |number: u32| oxprof_host::path::with_suffix(path, &format!(".{number}"));
        let is_free = |path: &PathBuf| path.symlink_metadata().is_err();
        let free = (1..).map(numbered).find(is_free);
        if let Some(path) = &free {
            flight.write(pipeline.name(), end, Writer::create(path)?)?;
        }
        Ok(free)
    }

    /// Completes the recording. Returns the profile that it holds, and its size in bytes. In that
    /// profile, a sample that was taken but is not in the file counts as lost.
    pub fn finish(self, profile: Profile) -> Result<(Profile, u64)> {
        match self.0 {
            Kind::Growing(writer) => close(writer, profile),
            Kind::Rotating(mut rotator) => Ok((rotator.finish(profile), rotator.bytes)),
            Kind::FlightRecorder(flight, path, open) => {
                let writer = open.map_or_else(|| Writer::create(&path), Ok)?;
                flight.write(&profile, profile.about.end, writer)
            }
        }
    }
}

/// Counts the samples that `writer` really has, compares that with the samples taken, and completes
/// the recording. Returns the profile with those counts, and the recording's size in bytes.
fn close(writer: Writer, mut profile: Profile) -> Result<(Profile, u64)> {
    profile.counts.recorded = writer.samples();
    profile.check_counts("the recording");
    writer.finish(&profile).map(|bytes| (profile, bytes))
}

impl Sink for Store {
    fn sample(&mut self, profile: &Profile, sample: &Sample<'_>) -> Result<()> {
        match &mut self.0 {
            Kind::Growing(writer) => writer.push(profile, sample),
            Kind::FlightRecorder(flight, ..) => flight.push(sample),
            Kind::Rotating(rotator) => rotator.waiting.push(sample),
        }
        Ok(())
    }

    fn repeats(&mut self, profile: &Profile, model: &Sample<'_>, repeats: &[Repeat]) -> Result<()> {
        match &mut self.0 {
            Kind::Growing(writer) => writer.extend(profile, model, repeats),
            Kind::FlightRecorder(flight, ..) => {
                repeats.iter().for_each(|it| flight.push(&model.with(it)))
            }
            Kind::Rotating(rotator) => {
                (repeats.iter()).for_each(|it| rotator.waiting.push(&model.with(it)))
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Read;
    use std::os::fd::AsRawFd;

    const WINDOW: Keeping = Keeping::Last(Duration::from_secs(5));

    fn read(input: impl Read) -> Profile {
        let mut sink = |_: &Profile, _: &Sample<'_>| Ok(());
        oxprof_recording::read_from(input, &mut sink).unwrap()
    }

    #[test]
    fn a_flight_recorder_writes_one_whole_recording_to_a_pipe() {
        let (reading, writing) = rustix::pipe::pipe().unwrap();
        let path = PathBuf::from(format!("/proc/self/fd/{}", writing.as_raw_fd()));
        let store = Store::create(&path, WINDOW).unwrap();
        // As with a FIFO, the store is the only writer from here on.
        drop(writing);
        store.finish(Profile::default()).unwrap();
        let profile = read(std::fs::File::from(reading));
        assert!(!profile.counts.cut && profile.warnings.is_empty());
    }

    #[test]
    fn a_flight_recorder_makes_no_file_until_the_end_and_keeps_its_share_of_overruns() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("data");
        let store = Store::create(&path, WINDOW).unwrap();
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
        let mut profile = Profile::default();
        (profile.about.end, profile.counts.overruns) = (20_000_000_000, 400);
        store.finish(profile).unwrap();
        let profile = read(std::fs::File::open(path).unwrap());
        assert_eq!(profile.counts.overruns, 100);
    }
}
