// SPDX-License-Identifier: MIT OR Apache-2.0

//! Acts on the records that are not samples: events, files, tasks, losses and the final totals.

use super::Decoder;
use crate::{Cookie, Malformed, ProgramKey, Record};
use oxprof_abi::{Head, Totals, event};
use oxprof_profile::{Event, Loss, Unit};

impl Decoder {
    #[inline(never)]
    pub(super) fn other(
        &mut self,
        head: Head,
        body: &[u64],
        watch: &mut dyn FnMut(&mut Self, &Record<'_>),
    ) -> Result<(), Malformed> {
        let record = Record::parse(head, body)?;
        let profile = &mut self.profile;
        let key = |pid, start_time, exec_count| ProgramKey {
            pid,
            start_time,
            exec_count,
        };
        match record {
            Record::Header { .. } if self.ended || self.samples > 0 => {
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
                self.tasks.strangers_before = if self.live { time } else { 0 };
            }
            Record::Event {
                number,
                period,
                name,
            } => self.describe_event(number, period, name.to_string()),
            Record::Cpu(cpu) => (self.cpu, self.task, self.thread) = (Some(cpu), None, None),
            Record::Task(task) => (self.task, self.thread) = (Some(task), None),
            Record::Cookie(cookie) => self.define(&cookie)?,
            Record::Symbol {
                address,
                size,
                name,
                module,
            } => {
                if self.code.name(profile, (address, size), name, module) {
                    self.interner.clear();
                }
            }
            Record::Fork {
                time,
                pid,
                parent,
                start_time,
                parent_start_time,
                exec_count,
            } => {
                let child = key(pid, start_time, exec_count);
                let parent = key(parent, parent_start_time, exec_count);
                self.tasks.fork(profile, time, child, parent);
            }
            Record::Exec {
                pid,
                parent,
                start_time,
                exec_count,
                arguments,
                ..
            } => {
                let key = key(pid, start_time, exec_count);
                self.tasks.exec(profile, key, parent, arguments);
            }
            Record::Exit {
                time,
                pid,
                start_time,
            } => self.tasks.exit(profile, time, pid, start_time),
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
            Record::Sample(_) | Record::Module { .. } | Record::Other(_) => {}
        }
        watch(self, &record);
        Ok(())
    }

    fn describe_event(&mut self, number: u8, period: u64, name: String) {
        let id = self.event(number).unwrap_or_else(|| {
            self.profile.events.push(Event {
                name,
                unit: match number {
                    event::TIMER => Unit::Nanoseconds,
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

    fn define(&mut self, cookie: &Cookie<'_>) -> Result<(), Malformed> {
        if self.code.file(cookie.number).is_some() {
            return Err(Malformed("a cookie is defined twice"));
        }
        self.code.define(&mut self.profile, cookie);
        Ok(())
    }

    fn end(&mut self, totals: &Totals) {
        self.ended = true;
        let profile = &mut self.profile;
        profile.about.end = profile.about.end.max(totals.time);
        let counts = &mut profile.counts;
        (counts.idle, counts.unrelated) = (totals.idle, totals.unrelated);
        counts.overruns = totals.overruns;
        let (taken, found) = (totals.taken, self.samples.saturating_add(counts.lost()));
        if found != taken {
            counts.lost_elsewhere += taken.saturating_sub(found);
            profile.warn(format!(
                "the driver took {taken} samples, but its stream accounts for {found}; unless a \
                 part of the stream was removed, please report this as a bug"
            ));
        }
        if totals.lost_notices > 0 {
            profile.warn(format!(
                "{} notices of forks, execs and exits were lost, so some command lines are \
                 missing; raise --buffer-size",
                totals.lost_notices
            ));
        }
    }
}
