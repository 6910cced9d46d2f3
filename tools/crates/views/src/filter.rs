// SPDX-License-Identifier: MIT OR Apache-2.0

//! Chooses the samples that a view shows.

use crate::code::Code;
use crate::group::host_name;
use crate::pattern::{matches, matches_path, names_cgroup};
use anyhow::{Error, Result, bail, ensure};
use oxprof_profile::text::printable;
use oxprof_profile::{
    FileId, Id, Location, LocationId, Profile, StackId, Thread, ThreadId, ThreadState,
};
use std::ops::{Range, RangeInclusive};

/// Says which samples to look at.
///
/// A sample must pass the test of every field that is not empty, and it passes a test by matching
/// any one of the field's values. In a name, `*` stands for any run of characters. A name after
/// `!` excludes the samples that it matches. The default filter passes everything.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// The name of the event.
    pub event: Option<String>,
    /// The names or IDs of processes.
    pub processes: Vec<String>,
    /// The names or IDs of threads.
    pub threads: Vec<String>,
    /// The cgroups of processes, by path, unit or container.
    pub cgroups: Vec<String>,
    /// The machines that processes ran on.
    pub hosts: Vec<String>,
    /// Ranges of CPU numbers.
    pub cpus: Vec<RangeInclusive<u32>>,
    /// Ranges of time, in nanoseconds since the start of the run.
    pub times: Vec<Range<u64>>,
    /// Programs or libraries that hold the sampled instruction. `kernel` includes its modules.
    pub files: Vec<String>,
    /// Functions that hold the sampled instruction.
    pub functions: Vec<String>,
    /// Source lines of the sampled instruction, each written as `SOURCE[:FROM[-TO]]`.
    pub lines: Vec<String>,
    /// Functions that are anywhere on the sample's stack.
    pub through: Vec<String>,
    /// What the threads were doing.
    pub states: Vec<ThreadState>,
    /// Whether to leave out the threads that the wall clock found doing nothing all through the run.
    pub working: bool,
    /// Functions that are anywhere on the stack of a wait. Such a wait is then charged to the thread and
    /// the stack that ended it, and the other tests apply to the wait.
    pub wakers: Vec<String>,
}

/// Parses a number such as `2`, or a range such as `2-5`. Returns `None` for anything else.
pub fn parse_range(text: &str) -> Option<RangeInclusive<u32>> {
    let (from, to) = text.split_once('-').unwrap_or((text, text));
    let range = from.trim().parse().ok()?..=to.trim().parse().ok()?;
    (!range.is_empty()).then_some(range)
}

impl Filter {
    /// Returns whether a sample passes the tests of CPU and state, which need no names.
    #[inline]
    pub(crate) fn admits(&self, cpu: Option<u32>, state: ThreadState) -> bool {
        let has_cpu = |range: &RangeInclusive<u32>| cpu.is_some_and(|cpu| range.contains(&cpu));
        (self.states.is_empty() || self.states.contains(&state))
            && (self.cpus.is_empty() || self.cpus.iter().any(has_cpu))
    }

    /// Sorts the ranges of time and joins those that overlap, so that no sample lies in two.
    pub(crate) fn merge_times(&mut self) {
        self.times.sort_by_key(|range| range.start);
        self.times.dedup_by(|next, first| {
            let overlaps = next.start <= first.end;
            first.end = first.end.max(if overlaps { next.end } else { 0 });
            overlaps
        });
    }

    /// Returns whether every sample of a running thread passes, if its event does.
    pub(crate) fn passes_all_work(&self) -> bool {
        let names = [&self.processes, &self.threads, &self.files, &self.functions];
        let names = names.into_iter().chain([
            &self.lines,
            &self.through,
            &self.wakers,
            &self.cgroups,
            &self.hosts,
        ]);
        names.flatten().next().is_none()
            && (self.cpus.is_empty() && self.times.is_empty() && self.states.is_empty())
    }

    /// Works out which events, threads, locations and stacks of `profile` the names stand for.
    pub(crate) fn resolve(&self, profile: &Profile, code: &Code) -> Result<ResolvedFilter> {
        let (mut wanted, mut excluded) = (self.clone(), Vec::new());
        for (index, names) in wanted.excludable().into_iter().enumerate() {
            let mut only = Self::default();
            only.excludable()[index].extend(
                names
                    .iter()
                    .filter_map(|it| Some(it.strip_prefix('!')?.to_owned())),
            );
            names.retain(|it| !it.starts_with('!'));
            if !only.excludable()[index].is_empty() {
                // It is no error if there is nothing to exclude.
                excluded.push(only.resolve_names(profile, code)?);
            }
        }
        Ok(ResolvedFilter {
            excluded,
            ..wanted.resolve_names(profile, code)?
        })
    }

    /// The fields whose names may follow a `!`.
    fn excludable(&mut self) -> [&mut Vec<String>; 8] {
        let Self {
            processes,
            threads,
            cgroups,
            hosts,
            files,
            functions,
            lines,
            through,
            ..
        } = self;
        [
            processes, threads, cgroups, hosts, files, functions, lines, through,
        ]
    }

    /// Like [`Self::resolve`], for a filter that excludes nothing.
    fn resolve_names(&self, profile: &Profile, code: &Code) -> Result<ResolvedFilter> {
        let needs_samples =
            !(self.cpus.is_empty() && self.times.is_empty() && self.through.is_empty());
        if needs_samples && !profile.arcs.is_empty() {
            bail!("call arcs have no CPUs, times or stacks: leave out --cpu, --time and --through");
        }
        let mut matcher = Matcher::default();
        Ok(ResolvedFilter {
            events: self.mark_events(profile)?,
            threads: self.mark_threads(profile, &mut matcher),
            leaves: self.mark_leaves(profile, code, &mut matcher),
            stacks: ([&self.through, &self.wakers].into_iter())
                .filter(|names| !names.is_empty())
                .map(|names| stacks_through(profile, code, &matcher.routines(names, code)))
                .collect(),
            unmatched: matcher.unmatched,
            excluded: Vec::new(),
        })
    }

    fn mark_events(&self, profile: &Profile) -> Result<Vec<bool>> {
        let names = || profile.events.rows().iter().map(|event| &*event.name);
        let Some(wanted) = &self.event else {
            return Ok(vec![true; profile.events.len()]);
        };
        // `cycles` also matches `cycles:u`, unless the profile has an event named just `cycles`.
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

    fn mark_threads(&self, profile: &Profile, matcher: &mut Matcher) -> Vec<bool> {
        let is = |wanted: &str, id: u32, name: &[u8]| {
            // The kernel keeps only 15 bytes of a task's name, and the user may type all of it.
            let cut = name.len() == 15 && wanted.as_bytes().starts_with(name);
            cut || wanted.parse() == Ok(id) || matches(wanted, &printable(name))
        };
        let (threads, count) = (profile.threads.rows(), profile.threads.len());
        let by_process = matcher.rows("process", &self.processes, count, |wanted, index| {
            let process = &profile.processes[threads[index].process];
            is(wanted, process.pid, &process.name)
        });
        let by_thread = matcher.rows("thread", &self.threads, count, |wanted, index| {
            is(wanted, threads[index].tid, &threads[index].name)
        });
        let processes = profile.processes.rows();
        let by_cgroup = matcher.rows("cgroup", &self.cgroups, processes.len(), |wanted, index| {
            names_cgroup(wanted, &processes[index].cgroup)
        });
        let by_host = matcher.rows("host", &self.hosts, processes.len(), |wanted, index| {
            matches(wanted, &host_name(profile, &processes[index]))
        });
        let passes = |(index, thread): (usize, &Thread)| {
            let process = thread.process.index();
            by_process[index] && by_thread[index] && by_cgroup[process] && by_host[process]
        };
        threads.iter().enumerate().map(passes).collect()
    }

    /// Marks the locations that pass the tests of file, line and function.
    fn mark_leaves(&self, profile: &Profile, code: &Code, matcher: &mut Matcher) -> Vec<bool> {
        let files = matcher.rows("file", &self.files, profile.files.len(), |wanted, index| {
            let id = FileId::from_index(index);
            let (file, name) = (&profile.files[id], code.file_name(id));
            matches_path(wanted, &printable(&file.path))
                || wanted == name
                || wanted == name.trim_matches(['[', ']'])
                || (wanted == "kernel" && file.kind.is_kernel())
                // These are perf's names for the kernel without its modules.
                || (["[kernel.kallsyms]", "[kernel.vmlinux]", "vmlinux"].contains(&wanted) && name == "[kernel]")
        });
        let lines = matcher.rows("line", &self.lines, code.lines.len(), |wanted, index| {
            let line = code.lines[index];
            let split = wanted.rsplit_once(':');
            let split = split.and_then(|(path, lines)| Some((path, parse_range(lines)?)));
            let (path, numbers) = split.unwrap_or((wanted, 0..=u32::MAX));
            numbers.contains(&line.number) && matches_path(path, code.source(line.source))
        });
        let routines = matcher.routines(&self.functions, code);
        let passes = |(id, location): (LocationId, &Location)| {
            files[location.file.index()]
                && (code.all_frames(id).iter()).any(|frame| lines[frame.line as usize])
                && (code.frames(id).iter()).any(|frame| routines[frame.routine as usize])
        };
        profile.locations.iter().map(passes).collect()
    }
}

/// Marks the stacks that have one of the marked `routines` in any frame.
pub(crate) fn stacks_through(profile: &Profile, code: &Code, routines: &[bool]) -> Vec<bool> {
    let stacks = &profile.stacks;
    let is_marked = |id| (code.frames(id).iter()).any(|frame| routines[frame.routine as usize]);
    let locations = Vec::from_iter(profile.locations.iter().map(|(id, _)| is_marked(id)));
    let mut marks: Vec<bool> = Vec::with_capacity(stacks.len());
    // A stack's ID is greater than its caller's, so the caller's mark is always known by then.
    for stack in (0..stacks.len()).map(StackId::from_index) {
        let in_caller = stacks.caller(stack).is_some_and(|it| marks[it.index()]);
        marks.push(in_caller | locations[stacks.location(stack).index()]);
    }
    marks
}

/// A value of a [`Filter`] that matches nothing in the profile.
#[derive(Debug)]
pub(crate) struct Unmatched {
    pub value: String,
    /// Tells the user so, and how to find a value that does match.
    pub error: Error,
}

/// Matches the values of a filter against tables, and remembers the values that match nothing.
#[derive(Default)]
struct Matcher {
    unmatched: Vec<Unmatched>,
}

impl Matcher {
    /// Marks each of `count` rows that `find` marks for any of `values`. If there are no values,
    /// all rows are marked.
    fn any(
        &mut self,
        values: &[String],
        count: usize,
        find: impl Fn(&str) -> Result<Vec<bool>>,
    ) -> Vec<bool> {
        let mut marks = vec![values.is_empty(); count];
        for value in values.iter().cloned() {
            match find(&value) {
                Ok(found) => marks.iter_mut().zip(found).for_each(|(a, b)| *a |= b),
                Err(error) => self.unmatched.push(Unmatched { value, error }),
            }
        }
        marks
    }

    /// Marks the rows whose index passes `test` with any of `values`. `key` names the kind of row
    /// in the error.
    fn rows(
        &mut self,
        key: &str,
        values: &[String],
        count: usize,
        test: impl Fn(&str, usize) -> bool,
    ) -> Vec<bool> {
        self.any(values, count, |value| {
            let found: Vec<bool> = (0..count).map(|row| test(value, row)).collect();
            ensure!(
                found.contains(&true),
                "no {key} `{value}` is in the profile; `report --by {key}` lists them"
            );
            Ok(found)
        })
    }

    fn routines(&mut self, names: &[String], code: &Code) -> Vec<bool> {
        self.any(names, code.routines.len(), |name| code.find(name))
    }
}

/// A [`Filter`] applied to one profile. Each table says, by ID, whether a row passes.
pub(crate) struct ResolvedFilter {
    pub unmatched: Vec<Unmatched>,
    pub events: Vec<bool>,
    pub threads: Vec<bool>,
    /// Whether each location passes as the innermost frame of a stack.
    leaves: Vec<bool>,
    /// A table for each test of the whole stack.
    stacks: Vec<Vec<bool>>,
    /// Whatever passes one of these is left out.
    excluded: Vec<Self>,
}

impl ResolvedFilter {
    /// Returns whether the cost that `thread` had at the location `leaf` passes.
    pub fn leaf(&self, thread: ThreadId, leaf: LocationId) -> bool {
        self.threads[thread.index()]
            && self.leaves[leaf.index()]
            && !self
                .excluded
                .iter()
                .any(|it| it.stacks.is_empty() && it.leaf(thread, leaf))
    }

    /// Returns whether the samples of `thread` with `stack` pass.
    pub fn sample(&self, profile: &Profile, thread: ThreadId, stack: StackId) -> bool {
        self.leaf(thread, profile.stacks.location(stack))
            && self.stacks.iter().all(|it| it[stack.index()])
            && !self
                .excluded
                .iter()
                .any(|it| it.sample(profile, thread, stack))
    }
}
