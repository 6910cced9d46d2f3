// SPDX-License-Identifier: MIT OR Apache-2.0

//! The typed records that wait for the pipeline, together with the bytes that they refer to.

use oxprof_abi::{RuntimeAddress, StackEnd};
use oxprof_profile::ProgramKey;
use oxprof_stream::{CookieRecord, RawSample, Record};
use std::collections::VecDeque;

/// The parts of a sample. They have the meanings of those of a [`RawSample`].
pub struct Frames {
    pub kernel: Vec<u64>,
    pub user: Vec<u64>,
    pub attachments: Vec<u64>,
    pub end: StackEnd,
}

/// A [`Record`] that owns its texts and frames.
pub enum Output {
    /// A record that borrows nothing.
    Plain(Record<'static>),
    /// The number of CPUs, and the kernel's release and version and the host's name.
    Header(u32, [Vec<u8>; 3]),
    /// The event's number, period and name.
    Event(u8, u64, String),
    /// The record without its path, and the path.
    Cookie(CookieRecord<'static>, Vec<u8>),
    /// The symbol's address, size, name and module.
    Symbol(u64, u64, Vec<u8>, Vec<u8>),
    /// The time of the exec, the program, the parent and the arguments.
    Exec(u64, ProgramKey, u32, Vec<u8>),
    /// The event's number, the time and the frames.
    Sample(u8, u64, Frames),
}

#[derive(Default)]
pub struct Outputs {
    waiting: VecDeque<Output>,
    /// The output that the latest record borrows from.
    current: Option<Output>,
    pub warnings: Vec<String>,
}

impl Outputs {
    pub fn push(&mut self, output: Output) {
        self.waiting.push_back(output);
    }

    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    pub fn warn(&mut self, warning: &str) {
        if self.warnings.len() < 100 && self.warnings.iter().all(|it| it != warning) {
            self.warnings.push(warning.into());
        }
    }

    pub fn next_record(&mut self) -> Option<Record<'_>> {
        Some(match self.current.insert(self.waiting.pop_front()?) {
            Output::Plain(record) => *record,
            Output::Header(cpus, [release, version, host]) => Record::Header {
                machine: super::MACHINE,
                cpus: *cpus,
                release: release[..].into(),
                version: version[..].into(),
                host: host[..].into(),
            },
            Output::Event(number, period, name) => Record::Event {
                number: *number,
                period: *period,
                name: name[..].into(),
            },
            Output::Cookie(record, path) => Record::Cookie(CookieRecord {
                path: path[..].into(),
                ..*record
            }),
            Output::Symbol(address, size, name, module) => Record::Symbol {
                address: RuntimeAddress(*address),
                size: *size,
                name: name[..].into(),
                module: module[..].into(),
            },
            Output::Exec(time, program, parent, arguments) => Record::Exec {
                time: *time,
                program: *program,
                parent: *parent,
                arguments: arguments[..].into(),
            },
            Output::Sample(event, time, frames) => Record::Sample(RawSample {
                event: *event,
                end: frames.end as u8,
                time: *time,
                kernel: &frames.kernel,
                user: &frames.user,
                attachments: &frames.attachments,
            }),
        })
    }
}
