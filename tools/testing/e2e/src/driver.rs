// SPDX-License-Identifier: MIT OR Apache-2.0

//! oprofilefs, driven directly.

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

/// Reloads the module, which restores every default, and then applies `settings`.
#[track_caller]
pub fn fresh(settings: &[(&str, u64)]) {
    crate::Scratch::new().sh(r#"umount /dev/oprofile; rmmod oprofile
        insmod "$OXPROF_MODULES/oprofile.ko"; mount -t oprofilefs nodev /dev/oprofile"#);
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
    Stream::parse(&bytes)
}

/// Samples while `work` runs, with a reader that keeps up.
#[track_caller]
pub fn capture(work: impl FnOnce()) -> Stream {
    let mut stream = start();
    let reader = std::thread::spawn(move || {
        let mut bytes = Vec::new();
        stream.read_to_end(&mut bytes).map(|_| bytes)
    });
    work();
    set("enable", 0);
    Stream::parse(&reader.join().unwrap().unwrap())
}
