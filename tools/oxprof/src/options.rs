// SPDX-License-Identifier: MIT OR Apache-2.0

//! Command-line options and value parsers that several commands share.
//!
//! The views take plain settings and know nothing of the command line, so their options and the
//! help for those are defined here and in each command's `Args`.

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use oxprof_profile::ThreadState;
use oxprof_symbols::Search;
use oxprof_views::{Detail, Filter, parse_range};
use std::ops::{Range, RangeInclusive};
use std::path::PathBuf;

/// The options that say where binaries and debug files are looked for.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct SearchOptions {
    /// Also look here for binaries and debug files: by build ID, by path and by name
    #[arg(long = "symbol-dir", value_name = "DIR", value_parser = directory)]
    pub symbol_dirs: Vec<PathBuf>,
    /// Do not ask the servers in DEBUGINFOD_URLS for missing files
    #[arg(long)]
    no_debuginfod: bool,
}

impl SearchOptions {
    pub fn get(&self) -> Search {
        Search {
            symbol_dirs: self.symbol_dirs.clone(),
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

/// The options that choose which samples a command looks at.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Filters (repeat one to allow more; * matches anything)")]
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
    /// Only these CPUs, as in 0,2-3
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = cpus)]
    cpu: Vec<RangeInclusive<u32>>,
    /// Only this part of the run, as in 1.5s..3s, ..500ms or 2..
    #[arg(long, value_name = "FROM..TO", value_parser = times)]
    time: Vec<Range<u64>>,
    /// Only samples taken in this program or library, or in `kernel`
    #[arg(long, value_name = "NAME")]
    file: Vec<String>,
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

impl From<Filters> for Filter {
    fn from(options: Filters) -> Self {
        Self {
            event: options.event,
            processes: options.process,
            threads: options.thread,
            cpus: options.cpu,
            times: options.time,
            files: options.file,
            functions: options.function,
            lines: options.line,
            through: options.through,
            states: options.state,
            working: options.working,
            wakers: options.wakers,
        }
    }
}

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

/// Parses `FROM..TO` into nanoseconds. Either end may be left out, and a bare number is in seconds.
fn times(text: &str) -> Result<Range<u64>, String> {
    let bound = |text: &str, open: u64| match (text.trim(), text.trim().parse::<f64>()) {
        ("", _) => Ok(open),
        (_, Ok(seconds)) if seconds >= 0.0 => Ok((seconds * 1e9).round() as u64),
        (text, _) => humantime::parse_duration(text)
            .map(|time| u64::try_from(time.as_nanos()).unwrap_or(u64::MAX))
            .map_err(|_| format!("`{text}` is not a time such as 1.5s or 200ms")),
    };
    let ends = text.split_once("..");
    let (from, to) = ends.ok_or("expected FROM..TO, as in 1.5s..3s")?;
    let range = bound(from, 0)?..bound(to, u64::MAX)?;
    if range.is_empty() {
        return Err("the range must end after it begins".to_owned());
    }
    Ok(range)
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
