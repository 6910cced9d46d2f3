// SPDX-License-Identifier: MIT OR Apache-2.0

//! What the tests that run in a guest share. They are root, and run one at a time.

pub mod driver;
pub mod stream;
pub mod truth;

use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

/// A folder that the harness names in the environment.
fn folder(variable: &str) -> PathBuf {
    let folder = std::env::var_os(variable);
    folder
        .expect("run this test with tools/testing/guest-tests")
        .into()
}

/// A program from `tools/testing/workloads`.
pub fn workload(name: &str) -> PathBuf {
    folder("OXPROF_WORKLOADS").join(name)
}

/// `oprofile.ko`, or `test/NAME/FILE.ko` for one from `tools/testing/modules/NAME`.
pub fn module(path: &str) -> PathBuf {
    folder("OXPROF_MODULES").join(path)
}

/// A scratch folder on tmpfs, in which shell commands run.
pub struct Scratch(tempfile::TempDir);

impl Default for Scratch {
    fn default() -> Self {
        Self::new()
    }
}

impl Scratch {
    /// An empty one.
    pub fn new() -> Self {
        Self(tempfile::tempdir_in("/dev/shm").unwrap())
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// A shell command that stops at its first failure. `$W` is the folder of the workloads.
    pub fn command(&self, script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-ec", script]).current_dir(self.path());
        command.env("W", folder("OXPROF_WORKLOADS"));
        command
    }

    /// Runs a shell command, whatever comes of it.
    pub fn output(&self, script: &str) -> Output {
        self.command(script).output().unwrap()
    }

    /// Runs a shell command that must succeed, and returns its standard output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let output = self.output(script);
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
        assert!(
            output.status.success(),
            "{script}\n{}\n{stdout}{stderr}",
            output.status
        );
        stdout.into_owned()
    }

    /// What `oxprof info` says of `file`, whose counts must add up.
    #[track_caller]
    pub fn info(&self, file: &str) -> Value {
        let info: Value =
            serde_json::from_str(&self.sh(&format!("oxprof info --json -i {file}"))).unwrap();
        let [taken, recorded, lost] =
            ["taken", "recorded", "lost"].map(|key| info[key].as_u64().unwrap());
        assert_eq!(taken, recorded + lost, "{info}");
        info
    }

    /// The stacks in `file`.
    #[track_caller]
    pub fn folded(&self, file: &str) -> Folded {
        Folded::parse(&self.sh(&format!("oxprof export --format folded -i {file}")))
    }

    /// Runs `oxprof record ARGUMENTS`, and returns the stacks of `oxprof.data`.
    #[track_caller]
    pub fn record(&self, arguments: &str) -> Folded {
        self.sh(&format!("oxprof record {arguments}"));
        self.folded("oxprof.data")
    }
}

/// Stacks with their counts. Each is the process and then its frames, outermost first.
#[derive(Debug)]
pub struct Folded(pub Vec<(Vec<String>, u64)>);

impl Folded {
    /// Reads lines of `process;outer;...;leaf count`.
    pub fn parse(text: &str) -> Self {
        let stacks = text.lines().map(|line| {
            let (stack, count) = line.rsplit_once(' ').unwrap();
            (
                stack.split(';').map(str::to_owned).collect(),
                count.parse().unwrap(),
            )
        });
        Self(stacks.collect())
    }

    /// The samples whose stack is `wanted`.
    pub fn count(&self, wanted: impl Fn(&[String]) -> bool) -> u64 {
        let stacks = self.0.iter().filter(|(stack, _)| wanted(stack));
        stacks.map(|(_, count)| count).sum()
    }

    /// All samples.
    pub fn total(&self) -> u64 {
        self.count(|_| true)
    }

    /// The samples whose stack has `frames` in a row, outermost first.
    pub fn through(&self, frames: &[&str]) -> u64 {
        self.count(|stack| stack.windows(frames.len()).any(|window| window == frames))
    }
}

/// `part` of `whole`, in per cent.
pub fn percent(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole as f64
}

/// Asserts that a recording of the `split` workload has 70, 20 and 10 per cent where they belong.
#[track_caller]
pub fn assert_split(stacks: &Folded) {
    let chains = [
        ["main", "round_", "heavy_caller", "heavy"],
        ["main", "round_", "medium_caller", "medium"],
        ["main", "round_", "light_caller", "light"],
    ];
    let counts = chains.map(|chain| stacks.through(&chain));
    let total = counts.iter().sum();
    assert!(
        total >= 1500 && percent(total, stacks.total()) > 85.0,
        "{stacks:?}"
    );
    for ((chain, count), share) in chains.iter().zip(counts).zip([70.0, 20.0, 10.0]) {
        let measured = percent(count, total);
        println!("{}: {measured:.1}% of {total}", chain[3]);
        assert!((measured - share).abs() <= 3.0, "{chain:?}: {measured:.1}%");
        // A sample in a prologue or an epilogue misses its caller.
        assert!(
            percent(count, stacks.through(&chain[3..])) > 98.0,
            "{stacks:?}"
        );
    }
}
