// SPDX-License-Identifier: MIT OR Apache-2.0

//! Builds the workloads, runs them, and reads what comes out.

use oxprof_profile::{CallArc, LocationId, Profile, Sample};
use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

pub const OXPROF: &str = env!("CARGO_BIN_EXE_oxprof");

/// Calls by caller and callee.
pub type Counts = BTreeMap<(String, String), u64>;

pub fn testing() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../testing")
}

pub fn library() -> PathBuf {
    let library = Path::new(OXPROF).with_file_name("liboxprof_arcs.so");
    assert!(library.exists(), "build the whole workspace first");
    library
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

#[track_caller]
pub fn succeed(command: &mut Command) -> Output {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(
        output.status.success(),
        "{command:?}: {}",
        text(&output.stderr)
    );
    output
}

/// A directory to work in.
pub struct Work(tempfile::TempDir);

impl Work {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// With the workload `source` built as `./program`.
    pub fn with(source: &str) -> Self {
        let work = Self::new();
        work.build("gcc -O2", source, "program");
        work
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command
            .current_dir(&self.0)
            .env_remove("PROF_EVENT")
            .env_remove("PROF_DIR");
        command
    }

    /// Builds `source` as `name`. `compiler` is a command and its flags. A relative `source` is one
    /// of the workloads.
    pub fn build(&self, compiler: &str, source: &str, name: &str) {
        let mut words = compiler.split(' ');
        let mut command = self.command(words.next().unwrap());
        command.args(["-finstrument-functions", "-pthread", "-w", "-o", name]);
        succeed(
            command
                .arg(testing().join("workloads/arcs").join(source))
                .args(words),
        );
    }

    pub fn oxprof(&self, arguments: &[&str]) -> Output {
        self.command(OXPROF).args(arguments).output().unwrap()
    }

    /// The names of the files that begin with `prefix`.
    pub fn names(&self, prefix: &str) -> Vec<String> {
        let entries = std::fs::read_dir(&self.0).unwrap();
        let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
        names.filter(|name| name.starts_with(prefix)).collect()
    }

    pub fn recording(&self, name: &str) -> Profile {
        let file = File::open(self.path(name)).unwrap();
        oxprof_recording::read_from(file, &mut |_: &Profile, _: &Sample<'_>| Ok(())).unwrap()
    }

    /// The recordings of the processes after the first.
    pub fn children(&self) -> Vec<Profile> {
        let names = self
            .names("oxprof.data.")
            .into_iter()
            .filter(|name| !name.ends_with(".old"));
        names.map(|name| self.recording(&name)).collect()
    }
}

pub fn name(profile: &Profile, location: Option<LocationId>) -> String {
    match location.map(|location| profile.locations[location].function) {
        None => "-".into(),
        Some(None) => "?".into(),
        Some(Some(function)) => profile.functions[function].name.to_string(),
    }
}

pub fn counts<'a>(profiles: impl IntoIterator<Item = &'a Profile>) -> Counts {
    let mut counts = Counts::new();
    for profile in profiles {
        for arc in profile.arcs.iter().filter(|arc| arc.calls > 0) {
            let ends = (name(profile, arc.caller), name(profile, Some(arc.callee)));
            *counts.entry(ends).or_default() += arc.calls;
        }
    }
    counts
}

#[track_caller]
pub fn arc(profile: &Profile, caller: &str, callee: &str) -> CallArc {
    let is_it = |arc: &&CallArc| {
        name(profile, arc.caller) == caller && name(profile, Some(arc.callee)) == callee
    };
    *profile.arcs.iter().find(is_it).expect("no such arc")
}

/// Checks `actual` against the lines that a workload has printed, as its `expect.h` describes.
#[track_caller]
pub fn assert_counts<'a>(mut actual: Counts, lines: impl Iterator<Item = &'a str>, context: &str) {
    let expected: Counts = lines
        .map(|line| {
            let words: Vec<_> = line.split(' ').collect();
            (
                (words[0].into(), words[1].into()),
                words[2].parse().unwrap(),
            )
        })
        .collect();
    for (ends, calls) in std::mem::take(&mut actual) {
        let any = ("*".to_owned(), ends.1.clone());
        let is_any = !expected.contains_key(&ends) && expected.contains_key(&any);
        *actual.entry(if is_any { any } else { ends }).or_default() += calls;
    }
    let lacking: Vec<_> = expected
        .iter()
        .filter(|&(ends, &calls)| actual.get(ends).map_or(0, |&n| n) != calls)
        .collect();
    let surplus: Vec<_> = actual
        .iter()
        .filter(|&(ends, calls)| expected.get(ends) != Some(calls))
        .collect();
    assert!(
        lacking.is_empty() && surplus.is_empty(),
        "{context}: expected {lacking:?}, found {surplus:?}"
    );
}
