// SPDX-License-Identifier: MIT OR Apache-2.0

//! Uses the driver through the files of oprofilefs, without the `oxprof` command.
//!
//! `Documentation/ABI/oprofilefs.rst` describes the files.

use crate::stream::Stream;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

/// The path of a control file.
pub fn path(name: &str) -> PathBuf {
    Path::new("/dev/oprofile").join(name)
}

/// Reads a number file.
#[track_caller]
pub fn get(name: &str) -> u64 {
    fs::read_to_string(path(name))
        .unwrap()
        .trim_end()
        .parse()
        .unwrap()
}

/// Writes a control file.
pub fn try_set(name: &str, value: impl ToString) -> io::Result<()> {
    fs::write(path(name), value.to_string())
}

/// Writes a control file, which must accept the value.
#[track_caller]
pub fn set(name: &str, value: impl ToString) {
    try_set(name, value).unwrap_or_else(|error| panic!("{name}: {error}"));
}

/// Chooses the KUnit suites that loading a module runs on the debug kernel, by a pattern of names.
pub fn choose_kunit_suites(pattern: &str) {
    let filter = Path::new("/sys/module/kunit/parameters/filter_glob");
    if filter.exists() {
        fs::write(filter, pattern).unwrap();
    }
}

/// Unloads the driver, runs `script` in the folder of the modules to load it again, and mounts it.
/// Only the KUnit suites that match `suites` run, as all of them ran when the guest booted.
#[track_caller]
pub fn reload(script: &str, suites: &str) {
    choose_kunit_suites(suites);
    crate::Scratch::new().sh(&format!(
        r#"cd "$OXPROF_MODULES"; umount /dev/oprofile; rmmod oprofile
        {script}; mount -t oprofilefs nodev /dev/oprofile"#
    ));
}

/// Reloads the module, which restores every default, and then applies `settings`.
#[track_caller]
pub fn fresh(settings: &[(&str, u64)]) {
    reload("insmod oprofile.ko", "none");
    for (name, value) in settings {
        set(name, value);
    }
}

/// The sum of a per-CPU statistic.
pub fn over_cpus(name: &str) -> u64 {
    let cpus = (0..).map(|cpu| format!("stats/cpu{cpu}/{name}"));
    cpus.take_while(|name| path(name).exists())
        .map(|name| get(&name))
        .sum()
}

/// The samples that the driver has lost in its latest run, for any cause.
pub fn lost() -> u64 {
    let per_cpu = [
        "sample_lost_overflow",
        "sample_lost_time_budget",
        "sample_invalid_eip",
    ];
    let global = ["buffer_full", "cookies_full", "no_memory"];
    let global = global.map(|cause| get(&format!("stats/sample_lost_{cause}")));
    per_cpu.map(over_cpus).iter().chain(&global).sum()
}

/// Waits until `statistic` has risen by `amount`, with the workload `run-until`.
#[track_caller]
pub fn wait_for(statistic: &str, amount: u64) {
    crate::Scratch::new().sh(&format!("$W/run-until {statistic} {amount}"));
}

/// Parses the whole stream of the latest run, whose total must be that of the driver's statistics.
#[track_caller]
fn parse(bytes: &[u8]) -> Stream {
    let stream = Stream::parse(bytes);
    assert_eq!(stream.taken, over_cpus("sample_received"));
    stream
}

/// Opens `stream` and starts sampling.
#[track_caller]
pub fn start() -> File {
    let stream = File::open(path("stream")).unwrap();
    set("enable", 1);
    stream
}

/// Stops sampling and reads the rest of the stream, of which `bytes` have been read already.
#[track_caller]
pub fn finish(mut stream: &File, mut bytes: Vec<u8>) -> Stream {
    set("enable", 0);
    stream.read_to_end(&mut bytes).unwrap();
    parse(&bytes)
}

/// Samples while `work` runs, and returns the stream, which a second thread reads as it comes.
#[track_caller]
pub fn capture(work: impl FnOnce()) -> Stream {
    let mut stream = start();
    let reader = std::thread::spawn(move || {
        let mut bytes = Vec::new();
        stream.read_to_end(&mut bytes).map(|_| bytes)
    });
    work();
    set("enable", 0);
    parse(&reader.join().unwrap().unwrap())
}
