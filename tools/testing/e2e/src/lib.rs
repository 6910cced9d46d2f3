// SPDX-License-Identifier: MIT OR Apache-2.0

//! What the end-to-end tests share.
//!
//! The tests in `tests/` run as root in a QEMU guest that has the module loaded, one at a time.
//! The start of a file's name says which guest it needs; `tools/testing/guest-tests` lists the
//! guests, builds the tests and boots. A test runs shell commands in a [`Scratch`] folder, or drives
//! the control files itself with [`driver`] and parses what it reads with [`stream`].
//!
//! A test must pass however busy the host is. An emulated guest loses timer interrupts while the
//! host runs something else, so a second of work gives no fixed number of samples. A test that needs
//! a number of samples therefore waits for that number, with the workload `run-until` or with
//! [`driver::wait_for`]. A test that is about time itself belongs in the `icount` guest, whose
//! clock counts instructions.

pub mod driver;
pub mod stream;
pub mod truth;

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output};

/// Defines the shell function `await FILE`, which waits until a recorder has begun to write `FILE`.
pub const AWAIT: &str = "await() { until [ -s $1 ]; do sleep 0.05; done; }\n";

/// The number that a JSON object has under `key`.
#[track_caller]
pub fn number(object: &Value, key: &str) -> u64 {
    object[key].as_u64().unwrap()
}

/// A folder that the harness names in the environment.
fn folder(variable: &str) -> PathBuf {
    let folder = std::env::var_os(variable);
    folder
        .expect("run this test with tools/testing/guest-tests")
        .into()
}

/// The path of a kernel module: `oprofile.ko`, or `test/NAME/FILE.ko` for a module that is built
/// from `tools/testing/modules/NAME`.
pub fn module(path: &str) -> PathBuf {
    folder("OXPROF_MODULES").join(path)
}

/// Calls `attempt` until it says that enough has been seen. Panics if that never happens.
#[track_caller]
pub fn repeat_until(mut attempt: impl FnMut() -> bool) {
    assert!((0..20).any(|_| attempt()), "20 attempts were not enough");
}

/// A shell command that runs beside the test. Dropping this kills the command and its children.
pub struct Background(Child);

impl Drop for Background {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.0), Signal::KILL);
        let _ = self.0.wait();
    }
}

/// A test's working folder, on tmpfs, which is deleted when this is dropped.
///
/// Its methods run shell commands there, and read the recordings that those leave. In a command,
/// `$W` is the folder of the programs that are built from `tools/testing/workloads`.
pub struct Scratch(tempfile::TempDir);

impl Default for Scratch {
    fn default() -> Self {
        Self::new()
    }
}

impl Scratch {
    /// Makes an empty folder.
    pub fn new() -> Self {
        Self(tempfile::tempdir_in("/dev/shm").unwrap())
    }

    /// The folder's path.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Prepares a shell that runs `script` and stops at its first failing command.
    pub fn command(&self, script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-ec", script]).current_dir(self.path());
        command.env("W", folder("OXPROF_WORKLOADS"));
        command
    }

    /// Starts a shell command, and does not wait for it.
    pub fn spawn(&self, script: &str) -> Background {
        Background(self.command(script).process_group(0).spawn().unwrap())
    }

    /// Runs a shell command that may fail.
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

    /// Returns what `oxprof info` says of `file`, which must hold the whole of the driver's latest
    /// run. Asserts that its samples and losses are exactly those that the driver counted, but for a full disk.
    #[track_caller]
    pub fn info(&self, file: &str) -> Value {
        let info = self.partial_info(file);
        let events = info["events"].as_array().unwrap().iter();
        let stored: u64 = events.map(|it| number(it, "samples")).sum();
        let (taken, lost) = (driver::over_cpus("sample_received"), driver::lost());
        let lost = lost + info["lost_by_cause"]["disk_full"].as_u64().unwrap_or(0);
        assert_eq!(stored + lost, taken, "the driver lost {lost}: {info}");
        for (key, count) in [
            ("taken", taken),
            ("recorded", stored),
            ("lost", lost),
            ("idle", driver::over_cpus("sample_idle")),
            ("unrelated", driver::over_cpus("sample_unrelated")),
        ] {
            assert_eq!(info[key], count, "{key} in {info}");
        }
        info
    }

    /// Returns what `oxprof info` says of a `file` that holds only part of a run, and so cannot be
    /// compared with the driver's statistics. Its counts must still agree with each other.
    #[track_caller]
    pub fn partial_info(&self, file: &str) -> Value {
        let info: Value =
            serde_json::from_str(&self.sh(&format!("oxprof info --json -i {file}"))).unwrap();
        let [taken, recorded, lost] = ["taken", "recorded", "lost"].map(|key| number(&info, key));
        assert_eq!(taken, recorded + lost, "{info}");
        info
    }

    /// Returns the stacks of the recording `file`.
    #[track_caller]
    pub fn folded(&self, file: &str) -> Folded {
        Folded::parse(&self.sh(&format!("oxprof export --format folded -i {file}")))
    }

    /// Runs `oxprof record ARGUMENTS`, checks the counts of `oxprof.data`, and returns its stacks.
    #[track_caller]
    pub fn record(&self, arguments: &str) -> Folded {
        self.sh(&format!("oxprof record {arguments}"));
        self.info("oxprof.data");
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

    /// Counts the samples whose stack `wanted` accepts.
    pub fn count(&self, wanted: impl Fn(&[String]) -> bool) -> u64 {
        let stacks = self.0.iter().filter(|(stack, _)| wanted(stack));
        stacks.map(|(_, count)| count).sum()
    }

    /// Counts all samples.
    pub fn total(&self) -> u64 {
        self.count(|_| true)
    }

    /// Counts the samples whose stack has `frames` in a row, outermost first.
    pub fn through(&self, frames: &[&str]) -> u64 {
        self.count(|stack| stack.windows(frames.len()).any(|window| window == frames))
    }
}

/// `part` of `whole`, in per cent.
pub fn percent(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole as f64
}

/// Asserts that a recording of the `split` workload has 70, 20 and 10 per cent where they belong.
///
/// With 5,000 samples, the tolerance of 3 points is more than four standard deviations.
#[track_caller]
pub fn assert_split(stacks: &Folded) {
    let chains = [
        ["main", "round_", "heavy_caller", "heavy"],
        ["main", "round_", "medium_caller", "medium"],
        ["main", "round_", "light_caller", "light"],
    ];
    let counts = chains.map(|chain| stacks.through(&chain));
    let total = counts.iter().sum();
    let all = stacks.count(|stack| stack[0] != "run-until");
    assert!(
        total >= 1500 && percent(total, all) > 85.0,
        "{total} of {all}: {stacks:?}"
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
