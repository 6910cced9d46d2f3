// SPDX-License-Identifier: MIT OR Apache-2.0

//! Joins a producer to a pipeline.

use crate::driver::Driver;
use crate::perf::PerfEvents;
use crate::sampling::Unsupported;
use crate::{Backend, EventSpec, Filled, Pipeline, PipelineOptions, Producer};
use crate::{SamplingConfig, Target};
use anyhow::{Result, ensure};
use oxprof_abi::limit::MAX_PROBES;
use oxprof_host::machine::{Processor, SampleLimit};
use oxprof_profile::{Origin, Profile, Sink};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

/// How many reads one pump makes at most, so that its caller gets a turn however fast samples come.
const MAX_READS: usize = 8;

/// A producer whose type is chosen at run time. The pipeline's loop is compiled for each type, so
/// that there is one dynamic call for each read instead of one for each record.
trait AnyProducer: Producer {
    fn feed(&mut self, pipeline: &mut Pipeline, sink: &mut dyn Sink) -> Result<()>;
}

impl<P: Producer> AnyProducer for P {
    fn feed(&mut self, pipeline: &mut Pipeline, sink: &mut dyn Sink) -> Result<()> {
        pipeline.feed(self, sink)
    }
}

/// Sampling that is under way: a [`Producer`], and the [`Pipeline`] that it feeds.
///
/// Call [`Self::pump`] whenever the session's descriptor is readable, and at least as often as
/// [`Pipeline::poll_interval`] asks. [`Self::finish`] ends the run in good order. Dropping the
/// session stops the sampling too, but discards the samples that are still on their way.
pub struct LiveSession {
    /// The pipeline is dropped first, because its threads use the producer's files. It is boxed
    /// to keep the recorder's stack short, which is copied whenever the recorder itself is sampled.
    pipeline: Box<Pipeline>,
    producer: Box<dyn AnyProducer>,
    /// The limit on the rate of counters, as it was at the start.
    rate_limit: SampleLimit,
    /// Whether the timer is used because no event was named and cycles cannot be sampled.
    pub fell_back: bool,
}

impl LiveSession {
    /// Starts sampling `target`.
    pub fn start(
        config: &SamplingConfig,
        target: &Target,
        options: PipelineOptions,
    ) -> Result<Self> {
        // Each helper, and each file that waits for one, takes a descriptor. A command has been
        // forked by now, and keeps its limit.
        oxprof_host::process::raise_descriptor_limit();
        // This read can be slow, so it is done before it could show in the profile.
        let processor = Processor::first().identity();
        config.check_cpus()?;
        let probes = config
            .events
            .iter()
            .filter(|it| it.source.is_probe())
            .count();
        ensure!(
            probes <= MAX_PROBES,
            "that is {probes} tracepoints, probes and software events; give -e at most {MAX_PROBES}"
        );
        for (index, spec) in config.events.iter().enumerate() {
            let is_same = |it: &EventSpec| {
                it.source == spec.source && (it.modes == spec.modes || it.source.is_clock())
            };
            let name = &spec.name;
            ensure!(
                !config.events[..index].iter().any(is_same),
                "the event {name} is given twice; give it once"
            );
        }
        let rate_limit = SampleLimit::now();
        let backend = config.backend.choose()?;
        let start = |events: &[EventSpec]| -> Result<Box<dyn AnyProducer>> {
            events.iter().try_for_each(|it| config.check_period(it))?;
            Ok(match backend {
                Backend::Perf => Box::new(PerfEvents::start(config, events, target)?),
                _ => Box::new(Driver::start(config, events, target)?),
            })
        };
        let start_named = |name: &str| start(&[name.parse().map_err(anyhow::Error::msg)?]);
        let (producer, fell_back) = match &config.events[..] {
            [] => match start_named("cycles") {
                Err(error) if error.is::<Unsupported>() => (start_named("timer")?, true),
                started => (started?, false),
            },
            events => (start(events)?, false),
        };
        let mut pipeline = Box::new(Pipeline::new(producer.files(), config, options));
        let about = &mut pipeline.profile_mut().about;
        about.processor = processor;
        if backend == Backend::Perf {
            about.origin = Origin::PerfEvents;
        }
        Ok(Self {
            pipeline,
            producer,
            rate_limit,
            fell_back,
        })
    }

    /// The pipeline, which holds the profile.
    pub fn pipeline(&mut self) -> &mut Pipeline {
        &mut self.pipeline
    }

    /// Hands `sink` the samples that are ready, without waiting. Returns whether more may come.
    ///
    /// When the producer has ended, the pipeline is [drained](Pipeline::drain) before this returns.
    pub fn pump(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        for _ in 0..MAX_READS {
            let filled = self.producer.fill()?;
            for warning in self.producer.take_warnings() {
                self.pipeline.profile_mut().warn(warning);
            }
            match filled {
                Filled::Records => {}
                Filled::Nothing => break,
                Filled::End => return self.pipeline.drain(sink).map(|()| false),
            }
            if let Err(error) = self.producer.feed(&mut self.pipeline, sink) {
                return Err(self.producer.explain(error.downcast()?));
            }
        }
        self.pipeline.poll(sink).map(|()| true)
    }

    /// Has the producer deliver the samples that wait in the kernel, for the next [`Self::pump`].
    pub fn flush(&self) -> Result<()> {
        self.producer.flush()
    }

    /// Pumps until all that a [`Self::flush`] has asked for has been read.
    pub(crate) fn catch_up(&mut self, sink: &mut dyn Sink) -> Result<()> {
        while self.pump(sink)? && self.producer.is_flushing() {}
        if let Some(totals) = self.producer.totals() {
            let counts = &mut self.pipeline.profile_mut().counts;
            (counts.idle, counts.unrelated, counts.overruns) =
                (totals.idle, totals.unrelated, totals.overruns);
        }
        Ok(())
    }

    /// Stops sampling. The samples that have been taken still arrive.
    pub fn stop(&self) -> Result<()> {
        if self.pipeline.has_ended() {
            return Ok(());
        }
        self.producer.stop()
    }

    /// Stops sampling, hands `sink` the last samples, and returns the finished profile.
    pub fn finish(mut self, sink: &mut dyn Sink) -> Result<Profile> {
        self.drain(sink)?;
        let (before, after) = (self.rate_limit.hertz, SampleLimit::now().hertz);
        if after < before {
            self.pipeline.profile_mut().warn(format!(
                "the kernel has lowered its limit on the rate of counters to {after} a second, because \
                 their interrupts were slow; `sudo sysctl kernel.perf_event_max_sample_rate={before}` \
                 restores it"
            ));
        }
        self.pipeline.finish(sink)
    }

    /// Stops the sampling, and passes all remaining records through the pipeline.
    pub(crate) fn drain(&mut self, sink: &mut dyn Sink) -> Result<()> {
        self.stop()?;
        while self.pump(sink)? {
            oxprof_host::wait_readable(&[self.as_fd()], Some(Duration::from_millis(20)))?;
        }
        Ok(())
    }
}

impl AsFd for LiveSession {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.producer.as_fd()
    }
}
