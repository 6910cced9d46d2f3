// SPDX-License-Identifier: MIT OR Apache-2.0

//! Judges the names in a profile against a log of what really ran.
//!
//! The workloads have two variants of the same code, alpha and omega, that take turns at the same
//! addresses. `workloads/turn.h` logs the variant, the thread and the times of each turn. A sample
//! that was taken during a turn must have the names of that variant and that thread.

use crate::Scratch;
use serde::Deserialize;

/// A recording rounds times down to this many nanoseconds, so a sample may be that much later than it says.
pub const TIME_STEP: u64 = 1000;

/// A sample, as either profiler reports it.
#[derive(Debug, Deserialize)]
pub struct Sample {
    time: u64,
    tid: u64,
    thread: String,
    /// Innermost first.
    frames: Vec<Frame>,
}

#[derive(Debug, Deserialize)]
struct Frame {
    kernel: bool,
    function: Option<String>,
}

/// The samples of `oxprof.data`.
pub fn oxprof_samples(scratch: &Scratch) -> Vec<Sample> {
    // The dump can have tens of megabytes, so it goes through a file and only these fields are kept.
    scratch.sh("oxprof dump --json >dump");
    let dump = std::fs::read_to_string(scratch.path().join("dump")).unwrap();
    let samples = dump.lines().filter(|it| it.contains(r#""type":"sample""#));
    samples
        .map(|it| serde_json::from_str(it).unwrap())
        .collect()
}

/// The samples of `perf.data`.
pub fn perf_samples(scratch: &Scratch) -> Vec<Sample> {
    let script = scratch.sh("perf script -i perf.data --ns --no-inline -F comm,tid,time,ip,sym");
    let samples = script.split("\n\n").filter_map(|sample| {
        let mut lines = sample
            .lines()
            .map(|line| line.split_whitespace().collect::<Vec<_>>());
        let [ref thread @ .., tid, time] = lines.next()?[..] else {
            return None;
        };
        let thread = thread.join(" ");
        let frames = lines.map(|words| {
            let name = words.get(1).filter(|name| **name != "[unknown]");
            Frame {
                kernel: words[0].starts_with("ffffffff"),
                function: name.map(|name| name.to_string()),
            }
        });
        Some(Sample {
            time: time.replace(['.', ':'], "").parse().ok()?,
            tid: tid.parse().ok()?,
            thread,
            frames: frames.collect(),
        })
    });
    samples.collect()
}

/// Where the variants run, and how their samples are recognised.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Setting {
    /// In user space.
    User,
    /// In user space in another PID namespace. The log's thread IDs are that namespace's, so
    /// threads are matched by name.
    Namespace,
    /// In the kernel, among much other code.
    Kernel,
}

/// What became of the samples that were taken during turns.
#[derive(Debug, Default)]
pub struct Verdict {
    /// The variant's function is named, and so is its caller.
    pub right: u64,
    /// The function or its caller has no name.
    pub unnamed: u64,
    /// A function or the thread has a name that is not its own.
    pub wrong: Vec<Sample>,
}

impl Verdict {
    /// Counts the samples that were judged.
    pub fn total(&self) -> u64 {
        self.right + self.unnamed + self.wrong.len() as u64
    }

    /// Judges `samples` by the lines of `log`, and adds them to this verdict.
    pub fn add(&mut self, samples: Vec<Sample>, log: &str, setting: Setting) {
        let mut turns: Vec<_> = log.lines().map(Turn::parse).collect();
        turns.sort_by_key(|turn| turn.start);
        for sample in samples {
            let begun = &turns[..turns.partition_point(|turn| turn.start <= sample.time)];
            let ours = |turn: &&Turn| match setting {
                Setting::Namespace => turn.thread == sample.thread,
                _ => turn.tid == sample.tid,
            };
            let Some(turn) = begun
                .last()
                .filter(ours)
                .filter(|turn| sample.time + TIME_STEP <= turn.end)
            else {
                continue;
            };
            match turn.judge(&sample, setting) {
                Some(Mark::Right) => self.right += 1,
                Some(Mark::Unnamed) => self.unnamed += 1,
                Some(Mark::Wrong) => self.wrong.push(sample),
                None => {}
            }
        }
    }
}

/// The functions that may rightly be sampled during a turn: the variant's callers, and the clock.
const AROUND: [&str; 5] = ["run", "run_mapped", "reopen", "now", "nanoseconds"];

enum Mark {
    Right,
    Unnamed,
    Wrong,
}

struct Turn {
    variant: String,
    tid: u64,
    thread: String,
    start: u64,
    end: u64,
}

impl Turn {
    fn parse(line: &str) -> Self {
        let words: Vec<_> = line.split(' ').collect();
        let [variant, tid, ref thread @ .., start, end] = words[..] else {
            panic!("bad turn: {line}")
        };
        Self {
            variant: variant.into(),
            tid: tid.parse().unwrap(),
            thread: thread.join(" "),
            start: start.parse().unwrap(),
            end: end.parse().unwrap(),
        }
    }

    /// Returns `None` for a sample that is not in the variant's code, and has no wrong name.
    fn judge(&self, sample: &Sample, setting: Setting) -> Option<Mark> {
        let other = if self.variant == "alpha" {
            "omega_"
        } else {
            "alpha_"
        };
        let mut all = sample
            .frames
            .iter()
            .filter_map(|frame| frame.function.as_deref());
        if sample.thread != self.thread || all.clone().any(|name| name.contains(other)) {
            return Some(Mark::Wrong);
        }
        let [inner, outer] = ["inner", "outer"].map(|part| format!("{}_{part}", self.variant));
        let in_kernel = setting == Setting::Kernel;
        let frames = sample
            .frames
            .iter()
            .filter(|frame| frame.kernel == in_kernel);
        let names: Vec<_> = frames.map(|frame| frame.function.as_deref()).collect();
        if in_kernel {
            return match names.first()? {
                None => Some(Mark::Unnamed),
                Some(name) if name.ends_with(&inner) || *name == outer => Some(Mark::Right),
                Some(_) => None,
            };
        }
        match names[..] {
            [Some(leaf), Some(caller), ..] if leaf == inner && caller == outer => Some(Mark::Right),
            // A turn begins and ends by reading the clock, and may fault its code in.
            _ if all.any(|name| name.contains("clock_gettime")) => None,
            [Some(leaf), ..] if leaf == outer || AROUND.contains(&leaf) => None,
            // Frame pointers miss the caller of a function that has no frame yet.
            [Some(leaf), Some(caller), ..] if leaf == inner && AROUND.contains(&caller) => None,
            [Some(leaf), None, ..] | [Some(leaf)] if leaf == inner => Some(Mark::Unnamed),
            [Some(_), ..] => Some(Mark::Wrong),
            _ => Some(Mark::Unnamed),
        }
    }
}
