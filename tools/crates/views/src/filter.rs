// SPDX-License-Identifier: MIT OR Apache-2.0

//! The options that choose samples, and the tests that they stand for.

use crate::code::Code;
use crate::pattern::{matches, matches_path};
use anyhow::{Result, bail};
use oxprof_profile::text::printable;
use oxprof_profile::{EventId, Id, LocationId, Profile, Sample, StackId, ThreadId};
use std::ops::{Range, RangeInclusive};

/// Which samples to look at. A sample must pass every option, by any of the values given for it.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Filters (repeat one to allow more; * matches anything)")]
#[command(about = None, long_about = None)]
pub struct Filter {
    /// Only this event
    #[arg(short, long, value_name = "NAME")]
    pub event: Option<String>,
    /// Only these processes
    #[arg(short, long, value_name = "NAME|PID")]
    pub process: Vec<String>,
    /// Only these threads
    #[arg(long, value_name = "NAME|TID")]
    pub thread: Vec<String>,
    /// Only these CPUs, as in 0,2-3
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = cpus)]
    pub cpu: Vec<RangeInclusive<u32>>,
    /// Only this part of the run, as in 1.5s..3s, ..500ms or 2..
    #[arg(long, value_name = "FROM..TO", value_parser = times)]
    pub time: Vec<Range<u64>>,
    /// Only samples taken in this program or library, or in `kernel`
    #[arg(long, value_name = "NAME")]
    pub file: Vec<String>,
    /// Only samples taken in this function itself, or in what was inlined into it
    #[arg(long, value_name = "NAME")]
    pub function: Vec<String>,
    /// Only samples taken in this source file, or at these lines of it
    #[arg(long, value_name = "SOURCE[:FROM[-TO]]")]
    pub line: Vec<String>,
    /// Only samples taken in this function or in what it calls
    #[arg(long, value_name = "FUNCTION")]
    pub through: Vec<String>,
}

fn cpus(text: &str) -> Result<RangeInclusive<u32>, &'static str> {
    number_range(text).ok_or("expected a CPU or a range of them, as in 0,2-3")
}

fn number_range(text: &str) -> Option<RangeInclusive<u32>> {
    let (from, to) = text.split_once('-').unwrap_or((text, text));
    let range = from.trim().parse().ok()?..=to.trim().parse().ok()?;
    (!range.is_empty()).then_some(range)
}

fn times(text: &str) -> Result<Range<u64>, String> {
    let bound = |text: &str, open: u64| match (text.trim(), text.trim().parse::<f64>()) {
        ("", _) => Ok(open),
        (_, Ok(seconds)) if seconds >= 0.0 => Ok((seconds * 1e9).round() as u64),
        (text, _) => humantime::parse_duration(text)
            .map(|time| u64::try_from(time.as_nanos()).unwrap_or(u64::MAX))
            .map_err(|_| format!("`{text}` is not a time such as 1.5s or 200ms")),
    };
    let (from, to) = text
        .split_once("..")
        .ok_or("expected FROM..TO, as in 1.5s..3s")?;
    let range = bound(from, 0)?..bound(to, u64::MAX)?;
    if range.is_empty() {
        return Err("the range must end after it begins".to_owned());
    }
    Ok(range)
}

impl Filter {
    /// Whether `sample` passes `--cpu` and `--time`, in a run that began at `start`. The other
    /// options need names, which only the end of the input gives.
    #[inline]
    pub fn admits(&self, sample: &Sample<'_>, start: u64) -> bool {
        let time = sample.time.saturating_sub(start);
        any_or_none(&self.time, |range| range.contains(&time))
            && any_or_none(&self.cpu, |range| {
                sample.cpu.is_some_and(|cpu| range.contains(&cpu))
            })
    }

    /// Applies the options that need names.
    pub(crate) fn resolve(&self, profile: &Profile, code: &Code) -> Result<Chosen> {
        let needs_samples =
            !(self.cpu.is_empty() && self.time.is_empty() && self.through.is_empty());
        if needs_samples && !profile.arcs.is_empty() {
            bail!("call arcs have no CPUs, times or stacks: leave out --cpu, --time and --through");
        }
        let mut absent = Vec::new();
        Ok(Chosen {
            events: self.events(profile)?,
            threads: self.threads(profile, &mut absent),
            leaves: self.leaves(profile, code, &mut absent),
            stacks: (!self.through.is_empty()).then(|| {
                stacks_through(profile, code, &functions(&self.through, code, &mut absent))
            }),
            absent,
        })
    }

    fn events(&self, profile: &Profile) -> Result<Vec<bool>> {
        let names = || profile.events.rows().iter().map(|event| &*event.name);
        let Some(wanted) = &self.event else {
            return Ok(vec![true; profile.events.len()]);
        };
        // `cycles` also stands for `cycles:u`, unless both are there.
        let exact = names().any(|name| name == wanted);
        let loose = |name: &str| matches(wanted, name) || name.split(':').next() == Some(wanted);
        let found: Vec<bool> = names()
            .map(|name| if exact { name == wanted } else { loose(name) })
            .collect();
        if !found.contains(&true) {
            let names = names().collect::<Vec<_>>().join(", ");
            bail!("no event `{wanted}` is in the profile; it has: {names}");
        }
        Ok(found)
    }

    fn threads(&self, profile: &Profile, absent: &mut Vec<Absent>) -> Vec<bool> {
        let is = |wanted: &str, id: u32, name: &[u8]| {
            // The kernel keeps 15 bytes of a name.
            let cut = name.len() == 15 && wanted.as_bytes().starts_with(name);
            cut || wanted.parse() == Ok(id) || matches(wanted, &printable(name))
        };
        let threads = profile.threads.rows();
        let by_process = mark(
            &self.process,
            "process",
            threads.len(),
            absent,
            |wanted, index| {
                let process = &profile.processes[threads[index].process];
                is(wanted, process.pid, &process.name)
            },
        );
        let by_thread = mark(
            &self.thread,
            "thread",
            threads.len(),
            absent,
            |wanted, index| is(wanted, threads[index].tid, &threads[index].name),
        );
        by_process
            .iter()
            .zip(by_thread)
            .map(|(a, b)| a & b)
            .collect()
    }

    fn leaves(&self, profile: &Profile, code: &Code, absent: &mut Vec<Absent>) -> Vec<bool> {
        let files = mark(
            &self.file,
            "file",
            profile.files.len(),
            absent,
            |wanted, index| {
                let (file, name) = (
                    &profile.files.rows()[index],
                    code.file_name(Id::from_index(index)),
                );
                matches_path(wanted, &printable(&file.path))
                    || wanted == name
                    || wanted == name.trim_matches(['[', ']'])
                    || (wanted == "kernel" && file.kind.is_kernel())
            },
        );
        let lines = mark(
            &self.line,
            "line",
            code.lines.len(),
            absent,
            |wanted, index| {
                let line = code.lines[index];
                let split = wanted.rsplit_once(':');
                let split = split.and_then(|(path, lines)| Some((path, number_range(lines)?)));
                let (path, numbers) = split.unwrap_or((wanted, 0..=u32::MAX));
                numbers.contains(&line.number)
                    && matches_path(path, &code.sources[line.source as usize])
            },
        );
        let routines = functions(&self.function, code, absent);
        let passes = |(id, location): (LocationId, &oxprof_profile::Location)| {
            files[location.file.index()]
                && (code.all_sites(id).iter()).any(|site| lines[site.line as usize])
                && (code.sites(id).iter()).any(|site| routines[site.routine as usize])
        };
        profile.locations.iter().map(passes).collect()
    }
}

/// Marks the stacks that have one of the marked `routines` in any frame.
pub(crate) fn stacks_through(profile: &Profile, code: &Code, routines: &[bool]) -> Vec<bool> {
    let stacks = &profile.stacks;
    let mut marks: Vec<bool> = Vec::with_capacity(stacks.len());
    for stack in (0..stacks.len()).map(StackId::from_index) {
        let mut sites = code.sites(stacks.location(stack)).iter();
        let above = stacks
            .caller(stack)
            .is_some_and(|caller| marks[caller.index()]);
        marks.push(above || sites.any(|site| routines[site.routine as usize]));
    }
    marks
}

fn any_or_none<T>(values: &[T], test: impl FnMut(&T) -> bool) -> bool {
    values.is_empty() || values.iter().any(test)
}

/// Marks the rows that any of `values` stands for. A value that stands for none is `absent`.
fn mark(
    values: &[String],
    key: &str,
    rows: usize,
    absent: &mut Vec<Absent>,
    test: impl Fn(&str, usize) -> bool,
) -> Vec<bool> {
    let mut marks = vec![values.is_empty(); rows];
    for value in values {
        let found: Vec<usize> = (0..rows).filter(|&row| test(value, row)).collect();
        if found.is_empty() {
            let message =
                format!("no {key} `{value}` is in the profile; `report --by {key}` lists them");
            absent.push(Absent {
                value: value.clone(),
                message,
            });
        }
        found.into_iter().for_each(|row| marks[row] = true);
    }
    marks
}

fn functions(names: &[String], code: &Code, absent: &mut Vec<Absent>) -> Vec<bool> {
    let mut marks = vec![names.is_empty(); code.routines.len()];
    for name in names {
        let found = code
            .find(name)
            .map_err(|error| {
                absent.push(Absent {
                    value: name.clone(),
                    message: error.to_string(),
                })
            })
            .unwrap_or_default();
        marks
            .iter_mut()
            .zip(found)
            .for_each(|(mark, found)| *mark |= found);
    }
    marks
}

/// A filter's value that stands for nothing in the profile.
#[derive(Debug)]
pub(crate) struct Absent {
    pub value: String,
    pub message: String,
}

/// What passes a [`Filter`], by ID.
pub(crate) struct Chosen {
    /// Says which values stood for nothing.
    pub absent: Vec<Absent>,
    events: Vec<bool>,
    threads: Vec<bool>,
    leaves: Vec<bool>,
    stacks: Option<Vec<bool>>,
}

impl Chosen {
    pub fn event(&self, event: EventId) -> bool {
        self.events[event.index()]
    }

    pub fn thread(&self, thread: ThreadId) -> bool {
        self.threads[thread.index()]
    }

    pub fn place(&self, thread: ThreadId, leaf: LocationId) -> bool {
        self.thread(thread) && self.leaves[leaf.index()]
    }

    pub fn sample(&self, profile: &Profile, thread: ThreadId, stack: StackId) -> bool {
        self.place(thread, profile.stacks.location(stack))
            && self
                .stacks
                .as_ref()
                .is_none_or(|stacks| stacks[stack.index()])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_ranges_take_units_fractions_and_open_ends() {
        assert_eq!(times("1.5s..3"), Ok(1_500_000_000..3_000_000_000));
        assert_eq!(times("..200ms"), Ok(0..200_000_000));
        assert_eq!(times("1m.."), Ok(60_000_000_000..u64::MAX));
        for bad in ["3..1", "1", "-1..2", "x..", "nan..1"] {
            assert!(times(bad).is_err(), "{bad}");
        }
    }
}
