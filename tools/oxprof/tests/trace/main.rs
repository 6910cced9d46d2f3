// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tests of `oxprof inject`, `oxprof autofdo` and the views of a trace.
//!
//! `model` simulates a core with a trace unit, so that the right decoding of its trace is known,
//! and `container` wraps such a trace in a perf.data file. The results are also compared with perf,
//! llvm-profgen and the compilers.

#![cfg(feature = "coresight")]

#[path = "../../../crates/perfdata/tests/perfdata/builder.rs"]
mod builder;
mod compilers;
mod container;
mod decoding;
mod model;
mod recorded;
mod refusals;
mod timing;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

/// A source and a target. 0 stands for a start or a break of the trace.
type Branch = (u64, u64);

/// A temporary folder in which commands run. A command line is split at spaces, so no argument may
/// hold one.
struct Lab(tempfile::TempDir);

impl Lab {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// A folder with copies of the files in `$OXPROF_TEST_DATA/etm/FOLDER`.
    fn with_data(folder: &str) -> Self {
        let data = std::env::var_os("OXPROF_TEST_DATA").expect("OXPROF_TEST_DATA is not set");
        let lab = Self::new();
        for entry in Path::new(&data)
            .join("etm")
            .join(folder)
            .read_dir()
            .unwrap()
        {
            let entry = entry.unwrap();
            let bytes = std::fs::read(entry.path()).unwrap();
            lab.write(entry.file_name().to_str().unwrap(), bytes);
        }
        lab
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), bytes).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    fn text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    fn attempt(&self, line: &str) -> Output {
        let mut words = line.split_whitespace();
        let mut command = Command::new(match words.next().unwrap() {
            "oxprof" => env!("CARGO_BIN_EXE_oxprof"),
            program => program,
        });
        command.args(words).current_dir(self.0.path());
        command
            .env("HOME", self.0.path())
            .env("DEBUGINFOD_URLS", "");
        (command.output()).unwrap_or_else(|error| panic!("{line}: {error}"))
    }

    /// Standard output and standard error of a command that must succeed.
    fn run(&self, line: &str) -> (String, String) {
        let output = self.attempt(line);
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let (out, err) = (text(&output.stdout), text(&output.stderr));
        assert!(output.status.success(), "{line}: {}: {err}", output.status);
        (out, err)
    }

    /// The command must fail with one line that has `cause`, and must leave `out` alone.
    #[track_caller]
    fn refuses(&self, line: &str, cause: &str) {
        self.write("out", "precious");
        let output = self.attempt(line);
        let err = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "{line}: {err}");
        assert!(
            err.contains(cause) && err.lines().count() == 1,
            "{line}: {err}"
        );
        assert_eq!(self.text("out"), "precious");
    }

    /// Decodes `file` with oxprof. Returns each branch and its thread as `perf script` reads them
    /// from the result, and oxprof's warnings.
    fn our_branches(&self, file: &str) -> (Vec<(u32, Branch)>, String) {
        let (_, warnings) = self.run(&format!("oxprof inject --itrace=b --strip -i {file} -o b"));
        (self.branches("-i b"), warnings)
    }

    fn branches(&self, arguments: &str) -> Vec<(u32, Branch)> {
        let (out, _) = self.run(&format!("perf script {arguments} -F tid,ip,addr"));
        let lines = out.lines().map(|line| {
            let words: Vec<_> = line.split_whitespace().collect();
            let branch = match words[1..] {
                [from, "=>", to] | [to, from] => (hex(from), hex(to)),
                _ => panic!("{line}"),
            };
            (words[0].parse().unwrap(), branch)
        });
        lines.collect()
    }

    fn stacks(&self, file: &str) -> Vec<Stack> {
        stacks(
            &self
                .run(&format!("perf script -i {file} -F period,ip,brstack"))
                .0,
        )
    }
}

#[derive(Debug, PartialEq)]
struct Stack {
    period: u64,
    ip: u64,
    /// Newest first.
    branches: Vec<Branch>,
}

fn stacks(script: &str) -> Vec<Stack> {
    let lines = script.lines().map(|line| {
        let mut words = line.split_whitespace();
        Stack {
            period: words.next().unwrap().parse().unwrap(),
            ip: hex(words.next().unwrap()),
            branches: words.map(|word| pair(word.split('/'))).collect(),
        }
    });
    lines.collect()
}

fn pair<'a>(mut words: impl Iterator<Item = &'a str>) -> Branch {
    (hex(words.next().unwrap()), hex(words.next().unwrap()))
}

fn hex(text: &str) -> u64 {
    u64::from_str_radix(text.trim_start_matches("0x"), 16).unwrap()
}

/// Like `assert_eq`, but shows only the first difference of two long lists.
#[track_caller]
fn assert_same<T: PartialEq + std::fmt::Debug>(ours: &[T], expected: &[T]) {
    assert!(!expected.is_empty());
    for n in 0..ours.len().max(expected.len()) {
        assert_eq!(ours.get(n), expected.get(n), "item {n}");
    }
}

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) as usize % limit
    }
}
