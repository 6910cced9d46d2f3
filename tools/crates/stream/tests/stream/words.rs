// SPDX-License-Identifier: MIT OR Apache-2.0

//! Builds streams from the numbers in the manual. The recorder's tests use it too.

#![allow(dead_code)]

use oxprof_profile::{Profile, StackId};

pub struct Stream(pub Vec<u64>);

pub fn text(text: impl AsRef<[u8]>) -> Vec<u64> {
    let word = |bytes: &[u8]| {
        bytes
            .iter()
            .rfold(0, |word, &byte| (word << 8) | u64::from(byte))
    };
    let length = [text.as_ref().len() as u64];
    length
        .into_iter()
        .chain(text.as_ref().chunks(8).map(word))
        .collect()
}

/// The bit of a user frame whose mapping is not known.
pub const UNKNOWN: u64 = 1 << 62;

/// A user frame in a file.
pub fn at(cookie: u64, offset: u64) -> u64 {
    (1 << 63) | (cookie << 40) | offset
}

impl Stream {
    /// Begins at the time 1000, with a timer of 100 microseconds, on CPU 0.
    pub fn new() -> Self {
        let mut stream = Self::new_part();
        stream.record(
            1,
            62,
            &[vec![2], text("0.1"), text("#1"), text("host")].concat(),
        );
        stream.record(3, 8, &[vec![100_000], text("timer")].concat());
        stream.record(2, 0, &[1000, 5000]).record(4, 0, &[]);
        stream
    }

    /// Only the magic: for records that go on from another stream, but have a buffer of their own.
    pub fn new_part() -> Self {
        Self(vec![u64::from_le_bytes(*b"OXSTRM\0\x02")])
    }

    pub fn record(&mut self, kind: u64, detail: u64, body: &[u64]) -> &mut Self {
        self.0
            .push(kind | ((body.len() as u64 + 1) << 8) | (detail << 24));
        self.0.extend(body);
        self
    }

    /// The only thread of a process.
    pub fn task(&mut self, pid: u64, start_time: u64, exec_count: u64, name: &str) -> &mut Self {
        let name = &text(format!("{name:\0<16}"))[1..];
        self.record(
            5,
            0,
            &[
                &[pid | (pid << 32), start_time, exec_count, pid],
                name,
                name,
            ]
            .concat(),
        )
    }

    pub fn sample(&mut self, time: u64, kernel: &[u64], user: &[u64]) -> &mut Self {
        let end = u64::from(kernel.len() + user.len() > 1);
        let detail = 8 | (end << 8) | ((kernel.len() as u64) << 16) | ((user.len() as u64) << 28);
        self.record(6, detail, &[&[time], kernel, user].concat())
    }

    /// `stamp` is the size, the seconds and the nanoseconds.
    pub fn cookie(&mut self, cookie: u64, flags: u64, stamp: [u64; 3], path: &str) -> &mut Self {
        self.record(
            7,
            cookie,
            &[&[flags, 1, 1][..], &stamp, &text(path)].concat(),
        )
    }

    pub fn symbol(&mut self, address: u64, size: u64, name: &str, module: &str) -> &mut Self {
        self.record(
            8,
            0,
            &[vec![address, size], text(name), text(module)].concat(),
        )
    }

    /// A process is its ID and its start time.
    pub fn fork(&mut self, child: [u64; 2], parent: [u64; 2], exec_count: u64) -> &mut Self {
        let pids = child[0] | (parent[0] << 32);
        self.record(9, 0, &[child[1], pids, child[1], parent[1], exec_count])
    }

    pub fn exec(
        &mut self,
        [pid, start]: [u64; 2],
        parent: u64,
        count: u64,
        line: &str,
    ) -> &mut Self {
        self.record(
            10,
            0,
            &[vec![start, pid | (parent << 32), start, count], text(line)].concat(),
        )
    }

    pub fn exit(&mut self, time: u64, [pid, start]: [u64; 2]) -> &mut Self {
        self.record(11, 0, &[time, pid, start])
    }

    pub fn end(&mut self, time: u64, taken: u64) -> &mut Self {
        self.record(15, 0, &[time, taken, 0, 0, 0, 0])
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.0.iter().flat_map(|word| word.to_le_bytes()).collect()
    }
}

/// The frames from the outermost inwards, each as `function@file` or `file+offset`.
pub fn folded(profile: &Profile, stack: StackId) -> String {
    let frame = |location| {
        let location: &oxprof_profile::Location = &profile.locations[location];
        let path = profile.files[location.file].path.to_string();
        let file = path.rsplit('/').next().unwrap();
        match location.function {
            Some(function) => format!("{}@{file}", profile.functions[function].name),
            None => format!("{file}+{:x}", location.offset),
        }
    };
    let mut frames: Vec<_> = profile.stacks.frames(stack).map(frame).collect();
    frames.reverse();
    frames.join(";")
}

/// A function of the test program that a stream can point at.
#[inline(never)]
#[unsafe(no_mangle)]
pub extern "C" fn oxprof_landmark(number: u64) -> u64 {
    std::hint::black_box(number) + 1
}

/// Where [`oxprof_landmark`] is in the test program's file, as the kernel has mapped it.
pub fn landmark() -> u64 {
    let address = oxprof_landmark as *const () as u64;
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let offset = maps.lines().find_map(|line| {
        let fields: Vec<_> = line.split([' ', '-']).filter(|it| !it.is_empty()).collect();
        let hex = |text| u64::from_str_radix(text, 16).unwrap();
        let offset = line.split(' ').nth(2).unwrap();
        let range = hex(fields[0])..hex(fields[1]);
        range
            .contains(&address)
            .then(|| address - range.start + hex(offset))
    });
    offset.unwrap()
}
