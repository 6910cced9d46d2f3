// SPDX-License-Identifier: MIT OR Apache-2.0

//! Command-line options and value parsers that several commands share.
//!
//! The views take plain settings and know nothing of the command line, so their options and the
//! help for those are defined here and in each command's `Args`.

use crate::input::Inputs;
use crate::times::TimeRange;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use jiff::tz::TimeZone;
use oxprof_profile::ThreadState;
use oxprof_symbols::Search;
use oxprof_views::{Detail, Filter, Key, parse_range};
use std::ops::RangeInclusive;
use std::path::PathBuf;

/// The options that say where binaries and debug files are looked for.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct SearchOptions {
    /// Also look here for binaries and debug files: by build ID, by path and by name
    #[arg(long = "symbol-dir", alias = "symfs", value_name = "DIR", value_parser = directory)]
    pub symbol_dirs: Vec<PathBuf>,
    /// Take the kernel's lines and code from this file, and look for its modules near it
    #[arg(short = 'k', long, value_name = "VMLINUX", value_parser = file, hide_short_help = true)]
    vmlinux: Option<PathBuf>,
    /// Do not ask the servers in DEBUGINFOD_URLS for missing files
    #[arg(long)]
    no_debuginfod: bool,
}

impl SearchOptions {
    pub fn get(&self) -> Search {
        Search {
            symbol_dirs: self
                .symbol_dirs
                .iter()
                .chain(&self.vmlinux)
                .cloned()
                .collect(),
            debuginfod: !self.no_debuginfod,
        }
    }
}

/// Parses an option that names a directory.
pub fn directory(text: &str) -> Result<PathBuf, String> {
    match std::fs::metadata(text) {
        Ok(metadata) if metadata.is_dir() => Ok(text.into()),
        Ok(_) => Err("not a directory; name the one that holds the file, or unpack it".into()),
        Err(error) => Err(error.to_string()),
    }
}

/// Parses an option that names a file.
fn file(text: &str) -> Result<PathBuf, String> {
    std::fs::metadata(text)
        .map(|_| text.into())
        .map_err(|error| error.to_string())
}

/// The options that choose which samples a command looks at.
#[derive(Clone, clap::Args)]
#[command(
    next_help_heading = "Filters (repeat one to allow more; * matches anything, and a name after ! is left out)"
)]
#[command(about = None, long_about = None)]
pub struct Filters {
    /// Only this event
    #[arg(short, long, value_name = "NAME")]
    event: Option<String>,
    /// Only these processes
    #[arg(short, long, value_name = "NAME|PID")]
    process: Vec<String>,
    /// Only these threads
    #[arg(long, value_name = "NAME|TID")]
    thread: Vec<String>,
    /// Only processes in these cgroups, given by path, systemd unit or container ID
    #[arg(long, value_name = "NAME")]
    cgroup: Vec<String>,
    /// Only these machines
    #[arg(long, value_name = "NAME")]
    host: Vec<String>,
    /// Only these CPUs, as in 0,2-3
    #[arg(long, short_alias = 'C', value_name = "LIST", value_delimiter = ',', value_parser = cpus)]
    cpu: Vec<RangeInclusive<u32>>,
    /// Only this part of the run, as in 1.5s..3s, 14:05..14:10 or 2026-03-01
    #[arg(long, value_name = "FROM..TO")]
    time: Vec<TimeRange>,
    /// Only samples taken in this program or library, or in `kernel`
    #[arg(long, value_name = "NAME")]
    file: Vec<String>,
    /// Only samples taken in user code: the same as --file '!kernel'
    #[arg(long)]
    no_kernel: bool,
    /// Only samples taken in this function itself, or in what was inlined into it
    #[arg(long, value_name = "NAME")]
    function: Vec<String>,
    /// Only samples taken in this source file, or at these lines of it
    #[arg(long, value_name = "SOURCE[:FROM[-TO]]")]
    line: Vec<String>,
    /// Only samples taken in this function or in what it calls
    #[arg(long, value_name = "FUNCTION")]
    through: Vec<String>,
    /// Only threads in these states, in a profile of -e wall
    #[arg(long, value_name = "STATES", value_delimiter = ',', value_parser = one_of(STATES))]
    state: Vec<ThreadState>,
    /// Leave out the threads that did nothing but sleep all through the run
    #[arg(long)]
    working: bool,
    /// Show who ended the waits in this function, in place of those waits
    #[arg(long, value_name = "FUNCTION")]
    wakers: Vec<String>,
    // perf's words for some of those, which take lists.
    #[arg(long, value_delimiter = ',', hide = true)]
    pid: Vec<String>,
    #[arg(long, aliases = ["comm", "tid"], value_delimiter = ',', hide = true)]
    comms: Vec<String>,
    #[arg(short, long, alias = "dso", value_delimiter = ',', hide = true)]
    dsos: Vec<String>,
    #[arg(short = 'S', long, value_delimiter = ',', hide = true)]
    symbols: Vec<String>,
}

/// The values of `--state`, with their help.
const STATES: [(&str, ThreadState, &str); 5] = [
    state(ThreadState::Running, "On a CPU"),
    state(ThreadState::Runnable, "Waiting for a CPU"),
    state(ThreadState::Sleeping, "Waiting for a lock, data or a timer"),
    state(
        ThreadState::Uninterruptible,
        "Waiting for a disk or the kernel",
    ),
    state(ThreadState::Blocked, "In a wait of an unknown kind"),
];

const fn state(state: ThreadState, help: &str) -> (&str, ThreadState, &str) {
    (state.name(), state, help)
}

impl Filters {
    /// The filter for `inputs`, of which those that it would leave nothing of are dropped.
    pub fn resolve(self, inputs: &mut Inputs) -> anyhow::Result<Filter> {
        let needs_dates = self.time.iter().any(TimeRange::needs_dates);
        let (dates, zone) = if needs_dates {
            (inputs.dates()?, TimeZone::system())
        } else {
            (0..0, TimeZone::UTC)
        };
        let times = self.time.iter().map(|it| it.resolve(dates.clone(), &zone));
        let times = times.collect::<anyhow::Result<Vec<_>>>()?;
        inputs.keep_within(&times)?;
        let no_kernel = self.no_kernel.then(|| "!kernel".to_owned());
        Ok(Filter {
            event: self.event,
            processes: [self.process, self.pid].concat(),
            threads: [self.thread, self.comms].concat(),
            cgroups: self.cgroup,
            hosts: self.host,
            cpus: self.cpu,
            times,
            files: self
                .file
                .into_iter()
                .chain(self.dsos)
                .chain(no_kernel)
                .collect(),
            functions: [self.function, self.symbols].concat(),
            lines: self.line,
            through: self.through,
            states: self.state,
            working: self.working,
            wakers: self.wakers,
        })
    }
}

/// The values of `--by`, with their help.
pub const KEYS: [(&str, Key, &str); 11] = [
    ("time", Key::Time, "A slice of the run"),
    ("state", Key::State, "Running, runnable, sleeping and so on"),
    ("cpu", Key::Cpu, "The CPU"),
    ("host", Key::Host, "The machine"),
    (
        "cgroup",
        Key::Cgroup,
        "A cgroup, such as a systemd unit or a container",
    ),
    ("program", Key::Program, "All processes of one name"),
    ("process", Key::Process, "A process, with its command line"),
    ("thread", Key::Thread, "A thread"),
    (
        "file",
        Key::File,
        "A program file, library or kernel module",
    ),
    ("function", Key::Function, "A function"),
    ("line", Key::Line, "A source line"),
];

/// Returns the level of detail for a command that was, or was not, given `--inline`.
pub fn detail(inline: bool) -> Detail {
    if inline {
        return Detail::Inlined;
    }
    Detail::Functions
}

/// Makes the parser of an option that takes one of a few words. Each of `choices` is a word, the
/// value that it stands for, and its line in the help.
pub fn one_of<T: Copy + Send + Sync + 'static>(
    choices: impl IntoIterator<Item = (&'static str, T, &'static str)>,
) -> impl TypedValueParser<Value = T> {
    let choices = Vec::from_iter(choices);
    let words = choices.iter().map(|it| PossibleValue::new(it.0).help(it.2));
    PossibleValuesParser::new(words).try_map(move |word| {
        let choice = choices.iter().find(|choice| choice.0 == word);
        choice.map(|choice| choice.1).ok_or("not a possible value")
    })
}

/// Parses a percentage, written as `2.5` or `2.5%`.
pub fn percent(text: &str) -> Result<f64, &'static str> {
    let value = text.trim().trim_end_matches('%').parse().ok();
    let value = value.filter(|value| (0.0..=100.0).contains(value));
    value.ok_or("expected a percentage from 0 to 100, such as 0.5")
}

fn cpus(text: &str) -> Result<RangeInclusive<u32>, &'static str> {
    parse_range(text).ok_or("expected a CPU or a range of them, as in 0,2-3")
}
