// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads a file into plain values.

use oxprof_profile::{Profile, Sample, StackEnd};
use oxprof_symbols::{Search, demangle};
use std::path::Path;

/// A sample. Its frames are `(file, function, offset)`, innermost first.
#[derive(Clone, Debug, PartialEq)]
pub struct Seen {
    pub event: String,
    pub thread: String,
    pub frames: Vec<(String, String, u64)>,
    pub end: StackEnd,
    pub cost: u64,
    pub record: Option<(u8, Vec<u64>)>,
}

impl Seen {
    /// As in `thread: /leaf+0x10 /caller+0x20`.
    pub fn summary(&self) -> String {
        let frames = self.frames.iter();
        let frames = frames.map(|(file, _, offset)| format!(" {file}+{offset:#x}"));
        format!("{}:{}", self.thread, frames.collect::<String>())
    }
}

pub fn read_with(path: &Path, search: &Search) -> anyhow::Result<(Profile, Vec<Seen>)> {
    let mut samples = Vec::new();
    let mut sink = |_: &Profile, it: &Sample<'_>| {
        let record = it.record.map(|record| (record.kind, record.words.to_vec()));
        samples.push((it.event, it.thread, it.stack, it.end, it.cost, record));
        Ok(())
    };
    let profile = oxprof_perfdata::read(path, search, &mut sink)?;
    let frame = |id| {
        let location: &oxprof_profile::Location = &profile.locations[id];
        let name = location.function.map(|id| &profile.functions[id].name[..]);
        let name = String::from_utf8_lossy(&demangle(name.unwrap_or_default())).into();
        (
            profile.files[location.file].path.to_string(),
            name,
            location.offset,
        )
    };
    let seen = samples
        .into_iter()
        .map(|(event, thread, stack, end, cost, record)| Seen {
            event: profile.events[event].name.clone(),
            thread: profile.threads[thread].name.to_string(),
            frames: profile.stacks.frames(stack).map(frame).collect(),
            end,
            cost,
            record,
        });
    let seen: Vec<_> = seen.collect();
    assert_eq!(profile.counts.recorded, seen.len() as u64);
    Ok((profile, seen))
}

pub fn read(path: &Path) -> (Profile, Vec<Seen>) {
    read_with(path, &Search::default()).unwrap()
}

pub fn read_bytes(bytes: &[u8], search: &Search) -> anyhow::Result<(Profile, Vec<Seen>)> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, bytes)?;
    read_with(file.path(), search)
}

/// Runs `script` in `directory`, which is also the home in which perf keeps its cache.
pub fn run(directory: &Path, script: &str) -> String {
    let mut shell = std::process::Command::new("bash");
    shell.args(["-ec", script]).current_dir(directory);
    shell.env("HOME", directory).env_remove("DEBUGINFOD_URLS");
    let output = shell.output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{script}: {errors}");
    String::from_utf8_lossy(&output.stdout).into()
}
