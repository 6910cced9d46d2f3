// SPDX-License-Identifier: MIT OR Apache-2.0

//! Acts on the records that are not samples: events, files, tasks, losses and the final totals.

use super::Decoder;
use crate::{Malformed, Record};
use oxprof_abi::{Totals, event};
use oxprof_profile::{Event, EventId, Loss, Unit};

impl Decoder {
    #[inline(never)]
    pub(super) fn other(&mut self, record: &Record<'_>) -> Result<(), Malformed> {
        let profile = &mut self.profile;
        match *record {
            // The first sample adds the first thread.
            Record::Header { .. } if self.ended || !profile.threads.is_empty() => {
                return Err(Malformed("a second stream begins"));
            }
            Record::Header {
                machine,
                cpus,
                release,
                host,
                ..
            } => {
                let about = &mut profile.about;
                (about.machine, about.cpus) = (machine, cpus);
                (about.kernel, about.host) = (release.into(), host.into());
            }
            Record::Start { time, wall_time } => {
                let about = &mut profile.about;
                (about.start, about.end, about.wall_start) = (time, time, wall_time);
                self.tasks.sampling_began = if self.live { time } else { 0 };
            }
            Record::Event {
                number,
                period,
                name,
            } => self.describe_event(number, period, name.to_string()),
            Record::Cpu(cpu) => (self.cpu, self.task, self.thread) = (Some(cpu), None, None),
            Record::Task(task) => (self.task, self.thread) = (Some(task), None),
            Record::Cookie(record) => self.locations.define(profile, &record)?,
            Record::Symbol {
                address,
                size,
                name,
                module,
            } => {
                if self
                    .locations
                    .add_symbol(profile, address, size, name, module)
                {
                    self.stack_cache.clear();
                }
            }
            Record::Fork {
                time,
                child,
                parent,
            } => self.tasks.fork(profile, time, child, parent),
            Record::Exec {
                program,
                parent,
                arguments,
                ..
            } => self.tasks.exec(profile, program, parent, arguments),
            Record::Cgroup { id, path } => self.name_cgroup(id, path),
            Record::Exit { time, process } => self.tasks.exit(profile, time, process),
            Record::Loss { cause, count, .. } => {
                let total = match Loss::from_code(cause) {
                    Some(cause) => profile.counts.lost.entry(cause).or_default(),
                    None => &mut profile.counts.lost_elsewhere,
                };
                *total = total.saturating_add(count);
            }
            Record::EventTime {
                number,
                enabled,
                running,
            } => {
                if let Some(id) = self.event(number) {
                    let event = &mut self.profile.events[id];
                    (event.enabled, event.running) = (enabled, running);
                }
            }
            Record::End(totals) => self.end(&totals),
            Record::OverQuota { pid, name } => profile.warn(format!(
                "some frames of {name} ({pid}) are unknown, because it or its user ran code from \
                 thousands of new or changed files"
            )),
            Record::Sample(_) | Record::Module { .. } | Record::Other(_) => {}
        }
        Ok(())
    }

    /// The row of the event that the stream calls `number`.
    fn event(&self, number: u8) -> Option<EventId> {
        Some((*self.events.get(usize::from(number))?)?.0)
    }

    /// Adds an event, or changes its period. The row of an event whose period varies says 0.
    fn describe_event(&mut self, number: u8, period: u64, name: String) {
        let id = self.event(number).unwrap_or_else(|| {
            self.profile.events.push(Event {
                name,
                unit: match number {
                    event::TIMER | event::WALL => Unit::Nanoseconds,
                    _ => Unit::Count,
                },
                period,
                ..Event::default()
            })
        });
        if self.profile.events[id].period != period {
            self.profile.events[id].period = 0;
        }
        self.events.resize(256, None);
        self.events[usize::from(number)] = Some((id, period));
    }

    fn end(&mut self, totals: &Totals) {
        self.ended = true;
        let profile = &mut self.profile;
        profile.about.end = profile.about.end.max(totals.time);
        let counts = &mut profile.counts;
        (counts.idle, counts.unrelated) = (totals.idle, totals.unrelated);
        counts.overruns = totals.overruns;
        counts.taken_by_producer = Some(totals.taken);
        if totals.lost_side_band > 0 {
            profile.warn(format!(
                "{} notices of forks, execs and exits were lost, so some command lines are \
                 missing; raise --buffer-size",
                totals.lost_side_band
            ));
        }
    }
}
