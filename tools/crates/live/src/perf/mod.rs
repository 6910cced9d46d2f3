// SPDX-License-Identifier: MIT OR Apache-2.0

//! The producer for `perf_event_open`, which needs neither the driver nor root.
//!
//! The driver looks up each address while it takes the sample. The kernel's perf events give bare
//! addresses instead, and separate records of the mappings. This module does in user space what the
//! driver does in the kernel, and yields the same typed records:
//!
//! ```text
//! events, rings --> collector --> inbox --> translator --> output
//!                   (a thread)    (sorts)   processes, files, kernel
//! ```

mod access;
mod attributes;
mod collector;
mod cpus;
mod event;
mod events;
mod files;
mod inbox;
mod kernel;
mod locate;
mod lookup;
mod output;
mod peek;
mod processes;
mod repeats;
mod ring;
mod translate;
mod waits;
mod writers;

pub(crate) use access::template;
pub use access::{Access, can_sample};

use crate::{CookieFiles, EventSpec, Filled, Producer, SampleSource, SamplingConfig};
use crate::{Target, UnwindRoute};
use anyhow::{Result, anyhow, ensure};
use collector::{Collector, LATENESS, Summary};
use events::Events;
use files::MappedFiles;
use inbox::{Inbox, Item};
use kernel::KernelSymbols;
use lookup::Lookups;
use output::{Output, Outputs};
use oxprof_abi::{Totals, event as number};
use oxprof_host::clock::{self, SECOND};
use oxprof_host::machine;
use oxprof_host::process::ProcDir;
use oxprof_stream::{Malformed, Record, Records};
use processes::Processes;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, SystemTime};
use translate::{Settings, Translator};
use waits::Waits;

/// The ELF machine of this kernel.
pub(crate) const MACHINE: u16 = if cfg!(target_arch = "aarch64") {
    183
} else {
    62
};
/// The most records that one [`Producer::fill`] yields.
const MAX_RECORDS: usize = 512;
/// How long the start of a run waits for the mappings of the processes that are running, and for the
/// kernel's symbols.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

/// A background thread has yet to find something out. It rings the inbox when it has.
struct Pending;

type Waited<T> = Result<T, Pending>;

/// Perf events while they sample for us.
pub(crate) struct PerfEvents {
    translator: Translator,
    /// An item that has had to wait, with its time. It comes before all others.
    held: Option<(u64, Item)>,
    /// The period of the timer, if that is sampled, with its index among the sampled events.
    timer: Option<(usize, u64)>,
    access: Access,
    is_of_cgroups: bool,
    has_ended: bool,
}

impl PerfEvents {
    /// Starts sampling `specs` in `target`.
    pub fn start(config: &SamplingConfig, specs: &[EventSpec], target: &Target) -> Result<Self> {
        let access = Access::probe()?;
        let is_machine = attributes::is_per_cpu(target);
        ensure!(
            access.machine || !is_machine,
            "only root may profile the whole machine or a cgroup; use sudo, or name a command or a process"
        );
        // The kernel gives every task outside our PID namespace the ID of the idle task.
        ensure!(
            !is_machine || machine::in_initial_pid_namespace(),
            "the whole machine cannot be profiled from inside a PID namespace; name a command or a \
             process, or run oxprof on the host"
        );
        ensure!(
            config.unwind_route == UnwindRoute::Auto,
            "--unwind-route is about the driver's tables; give --backend driver too"
        );
        ensure!(
            access.cgroups || !matches!(target, Target::Cgroups(_)),
            "this kernel's perf events do not follow cgroup v2; load the driver, or use -a"
        );
        let wall = specs.iter().position(|it| it.source == SampleSource::Wall);
        ensure!(
            wall.is_none() || config.delay.is_zero(),
            "only the driver can delay the wall clock; leave out -D, and report with --time"
        );
        let events = Events::open(config, specs, target, access)?;
        let inbox = Inbox::new()?;
        let mut translator = Translator {
            settings: Settings {
                numbers: Vec::new(),
                call_graph: config.call_graph,
                depth: config.depth(),
                chain_limit: attributes::chain_limit(config) as usize,
                keeps_idle: config.idle,
            },
            processes: Processes::new(Lookups::new(inbox.clone(), config.arguments), !is_machine),
            files: MappedFiles::new(inbox.clone())?,
            kernel: access
                .kernel
                .then(|| KernelSymbols::new(inbox.clone(), is_machine)),
            out: Outputs::default(),
            inbox: inbox.clone(),
            latest: None,
            idle: 0,
            repeats: events.may_repeat().then(Default::default),
            repeated: 0,
        };
        look_up(&translator.processes.lookups, &target.running_processes());
        if let Some(kernel) = &mut translator.kernel {
            kernel.wait(LOOKUP_TIMEOUT);
        }
        translator.settings.numbers = begin(&mut translator.out, config, specs)?;
        let is_command = matches!(target, Target::Command(_));
        if !is_command && config.delay.is_zero() {
            events.switch(true)?;
        }
        let waits = wall.map(|index| {
            let running = if is_command {
                Vec::new()
            } else {
                target.running_threads()
            };
            Waits::new(index, config.period_of(&specs[index]), &running)
        });
        let mut collector = Collector::new(events, inbox, is_machine, waits.transpose()?)?;
        collector.begins =
            (!config.delay.is_zero()).then(|| clock::now() + config.delay.as_nanos() as u64);
        let thread = std::thread::Builder::new().name("oxprof-collect".into());
        thread.spawn(|| collector.run())?;
        // The periods in which the other mode ran have no samples either.
        let timer = specs
            .iter()
            .position(|it| it.source.is_clock() && it.modes.user && it.modes.kernel);
        Ok(Self {
            translator,
            held: None,
            timer: timer.map(|index| (index, config.period_of(&specs[index]))),
            access,
            is_of_cgroups: matches!(target, Target::Cgroups(_)),
            has_ended: false,
        })
    }

    /// Adds the records that end the run.
    fn end(&mut self, summary: &Summary) {
        let Translator {
            out,
            processes,
            settings,
            idle,
            repeated,
            ..
        } = &mut self.translator;
        processes.sweep(summary.time, true, out);
        // The dummy event runs whenever a counter could, unless the counters are those of cgroups.
        let (enabled, sampled) = (summary.events[0].reading.running, &summary.events[1..]);
        for (&number, tally) in settings.numbers.iter().zip(sampled) {
            if number < number::TIMER && !self.is_of_cgroups {
                let running = tally.reading.running.min(enabled);
                out.push(Output::Plain(Record::EventTime {
                    number,
                    enabled,
                    running,
                }));
            }
        }
        let mut overruns = 0;
        if let Some((index, period)) = self.timer {
            let tally = &sampled[index];
            let periods = tally.reading.running / period;
            let missed = periods.saturating_sub(tally.received + tally.reading.lost);
            if self.access.kernel {
                overruns = missed;
            } else if missed > periods / 20 && missed * period > SECOND / 100 {
                out.warn(&format!(
                    "{}% of the CPU time has no samples: it was spent in the kernel, which this \
                     user may not sample, or by very short threads; use sudo to see the kernel",
                    100 * missed / periods
                ));
            }
        }
        if summary.throttles > 0 {
            out.warn("the kernel throttled the sampling, so some time has no samples; lower -F");
        }
        if summary.hotplugs > 0 {
            out.warn("a CPU came online, and had no samples for up to a second");
        }
        out.push(Output::Plain(Record::End(Totals {
            time: summary.time,
            taken: summary.taken - *idle - *repeated,
            idle: *idle,
            overruns,
            ..Totals::default()
        })));
        self.has_ended = true;
    }
}

/// Has the mappings of `pids` read, and waits for that. The side-band records have begun, so no later
/// change is missed.
fn look_up(lookups: &Lookups, pids: &[u32]) {
    let (done, all_done) = mpsc::channel();
    for &pid in pids {
        let owner = ProcDir::open(pid).ok().and_then(|it| it.status());
        lookups.request(
            pid,
            owner.map_or(0, |it| it.user().uid),
            true,
            Some(done.clone()),
        );
    }
    drop(done);
    let _ = all_done.recv_timeout(LOOKUP_TIMEOUT);
}

/// Adds the records that begin a run, and returns the number of each event.
fn begin(out: &mut Outputs, config: &SamplingConfig, specs: &[EventSpec]) -> Result<Vec<u8>> {
    let names = rustix::system::uname();
    let names = [names.release(), names.version(), names.nodename()].map(|it| it.to_bytes().into());
    out.push(Output::Header(machine::cpus() as u32, names));
    let wall_time = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_nanos() as u64;
    let [time, wall_time] = [clock::now(), wall_time].map(|it| it + config.delay.as_nanos() as u64);
    out.push(Output::Plain(Record::Start { time, wall_time }));
    let (mut counters, mut probes, mut numbers) = (0..number::TIMER, number::PROBE.., Vec::new());
    for spec in specs {
        let name = &spec.name;
        let number = match &spec.source {
            SampleSource::Timer => Some(number::TIMER),
            SampleSource::Wall => Some(number::WALL),
            source if source.is_probe() => probes.next(),
            _ => counters.next(),
        };
        let number = number.ok_or_else(|| anyhow!("give -e at most {} counters", number::TIMER))?;
        out.push(Output::Event(number, config.period_of(spec), name.clone()));
        numbers.push(number);
    }
    Ok(numbers)
}

impl Records for PerfEvents {
    fn next_record(&mut self) -> Result<Option<Record<'_>>, Malformed> {
        Ok(self.translator.out.next_record())
    }
}

impl Producer for PerfEvents {
    fn fill(&mut self) -> Result<Filled> {
        let inbox = self.translator.inbox.clone();
        inbox.silence();
        self.translator.files.forget_retired();
        self.translator.open_new_files();
        while !self.has_ended && self.translator.out.len() < MAX_RECORDS {
            let Some((time, item)) = self.held.take().or_else(|| inbox.take()) else {
                let Translator { processes, out, .. } = &mut self.translator;
                processes.sweep(clock::now(), false, out);
                inbox.take_summary().inspect(|summary| self.end(summary));
                break;
            };
            if self.translator.translate(time, &item).is_err() {
                self.held = Some((time, item));
                break;
            }
        }
        if self.translator.out.len() == 0 {
            return Ok(if self.has_ended {
                Filled::End
            } else {
                Filled::Nothing
            });
        }
        // More may be ready.
        if self.held.is_none() {
            inbox.ring();
        }
        Ok(Filled::Records)
    }

    fn flush(&self) -> Result<()> {
        let (inbox, now) = (&self.translator.inbox, clock::now());
        let deadline = Instant::now() + Duration::from_millis(200);
        inbox.ask_for_waits();
        while !inbox.has_reached(now + LATENESS) && Instant::now() < deadline {
            inbox.wake_collector(false);
            std::thread::sleep(Duration::from_nanos(LATENESS));
        }
        Ok(())
    }

    fn is_flushing(&self) -> bool {
        self.held.is_none() && self.translator.inbox.has_due()
    }

    fn stop(&self) -> Result<()> {
        self.translator.inbox.wake_collector(true);
        Ok(())
    }

    fn files(&self) -> Arc<dyn CookieFiles> {
        self.translator.files.live.clone()
    }

    fn explain(&self, fault: Malformed) -> anyhow::Error {
        anyhow!("the records of perf events were translated wrongly, which is a bug: {fault}")
    }

    fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.translator.out.warnings)
    }
}

impl Drop for PerfEvents {
    fn drop(&mut self) {
        self.translator.inbox.wake_collector(true);
    }
}

impl AsFd for PerfEvents {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.translator.inbox.as_fd()
    }
}
