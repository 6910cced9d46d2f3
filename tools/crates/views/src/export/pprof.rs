// SPDX-License-Identifier: MIT OR Apache-2.0

//! pprof's format, which is a `perftools.profiles.Profile` protocol buffer compressed with gzip.

use super::labels::Labels;
use crate::group::name;
use crate::report::summary;
use crate::{IndexSet, View};
use flate2::{Compression, write::GzEncoder};
use oxprof_profile::text::printable;
use oxprof_profile::{ByteSlice, FileKind, Id, ThreadState, Unit};
use prost::Message;
use rustc_hash::FxHashMap;
use std::io::{self, Write};

/// The fields of pprof's `profile.proto` that we write, with their numbers from that file. A field
/// that holds text holds an index into the profile's `strings`.
mod proto {
    use prost::Message;

    #[derive(Message)]
    pub struct Profile {
        #[prost(message, repeated, tag = "1")]
        pub sample_types: Vec<ValueType>,
        #[prost(message, repeated, tag = "2")]
        pub samples: Vec<Sample>,
        #[prost(message, repeated, tag = "3")]
        pub mappings: Vec<Mapping>,
        #[prost(message, repeated, tag = "4")]
        pub locations: Vec<Location>,
        #[prost(message, repeated, tag = "5")]
        pub functions: Vec<Function>,
        #[prost(string, repeated, tag = "6")]
        pub strings: Vec<String>,
        #[prost(uint64, tag = "9")]
        pub time_nanos: u64,
        #[prost(uint64, tag = "10")]
        pub duration_nanos: u64,
        #[prost(message, optional, tag = "11")]
        pub period_type: Option<ValueType>,
        #[prost(uint64, tag = "12")]
        pub period: u64,
    }

    #[derive(Clone, Copy, Message)]
    pub struct ValueType {
        #[prost(uint64, tag = "1")]
        pub name: u64,
        #[prost(uint64, tag = "2")]
        pub unit: u64,
    }

    #[derive(Message)]
    pub struct Sample {
        #[prost(uint64, repeated, tag = "1")]
        pub locations: Vec<u64>,
        #[prost(uint64, repeated, tag = "2")]
        pub values: Vec<u64>,
        #[prost(message, repeated, tag = "3")]
        pub labels: Vec<Label>,
    }

    #[derive(Clone, Copy, Message)]
    pub struct Label {
        #[prost(uint64, tag = "1")]
        pub key: u64,
        #[prost(uint64, tag = "2")]
        pub text: u64,
    }

    #[derive(Message)]
    pub struct Mapping {
        #[prost(uint64, tag = "1")]
        pub id: u64,
        #[prost(uint64, tag = "5")]
        pub path: u64,
        #[prost(uint64, tag = "6")]
        pub build_id: u64,
        #[prost(bool, tag = "7")]
        pub has_functions: bool,
    }

    #[derive(Message)]
    pub struct Location {
        #[prost(uint64, tag = "1")]
        pub id: u64,
        #[prost(uint64, tag = "2")]
        pub mapping: u64,
        #[prost(uint64, tag = "3")]
        pub address: u64,
        #[prost(message, repeated, tag = "4")]
        pub lines: Vec<Line>,
    }

    #[derive(Message)]
    pub struct Line {
        #[prost(uint64, tag = "1")]
        pub function: u64,
        #[prost(uint64, tag = "2")]
        pub number: u64,
    }

    #[derive(Message)]
    pub struct Function {
        #[prost(uint64, tag = "1")]
        pub id: u64,
        #[prost(uint64, tag = "2")]
        pub name: u64,
        #[prost(uint64, tag = "4")]
        pub source: u64,
    }
}

pub(super) fn write(view: &View<'_>, out: &mut dyn Write) -> io::Result<()> {
    let (profile, code) = (view.profile, view.code);
    let mut message = proto::Profile {
        time_nanos: profile.about.wall_start,
        duration_nanos: summary::wall_time(profile).unwrap_or(0),
        period: view.event.period,
        ..proto::Profile::default()
    };
    let mut strings = IndexSet::default();
    let mut text = |text: &str| strings.insert_full(text.to_owned()).0 as u64;
    // The format requires the first string to be empty.
    text("");
    let cost = match view.event.unit {
        Unit::Nanoseconds if view.measures_waiting() => ("wall", "nanoseconds"),
        Unit::Nanoseconds => ("cpu", "nanoseconds"),
        Unit::Count => (&*view.event.name, "count"),
    };
    let types = [("samples", "count"), cost].map(|(name, unit)| proto::ValueType {
        name: text(name),
        unit: text(unit),
    });
    (message.sample_types, message.period_type) = (types.to_vec(), Some(types[1]));

    let tags: Vec<[proto::Label; 4]> = (profile.threads.rows().iter())
        .map(|thread| {
            let process = &profile.processes[thread.process];
            let tags = [
                ("process", name(&process.name)),
                ("pid", process.pid.to_string()),
                ("thread", name(&thread.name)),
                ("tid", thread.tid.to_string()),
            ];
            tags.map(|(key, value)| proto::Label {
                key: text(key),
                text: text(&value),
            })
        })
        .collect();
    let states = ThreadState::ALL.iter().filter(|_| view.measures_waiting());
    let states = Vec::from_iter(states.map(|state| proto::Label {
        key: text("state"),
        text: text(state.name()),
    }));

    // A reader merges protocol buffers that follow each other. Each sample is therefore written as
    // a profile of its own, and the samples are never all in memory.
    let mut out = io::BufWriter::new(GzEncoder::new(out, Compression::fast()));
    let mut used = vec![false; profile.locations.len()];
    for entry in view.entries {
        let frames = profile.stacks.frames(entry.stack);
        let frames = frames.inspect(|id| used[id.index()] = true);
        let context = view.context(entry);
        let (tags, state) = (
            &tags[context.thread.index()],
            states.get(context.state as usize),
        );
        let sample = proto::Sample {
            locations: frames.map(id).collect(),
            values: vec![entry.weight.count, entry.weight.cost],
            labels: tags.iter().chain(state).copied().collect(),
        };
        let piece = proto::Profile {
            samples: vec![sample],
            ..proto::Profile::default()
        };
        out.write_all(&piece.encode_to_vec())?;
    }

    let labels = Labels::global(view);
    let (mut functions, mut mappings) = (IndexSet::default(), FxHashMap::default());
    for (location, at) in profile.locations.iter().filter(|(id, _)| used[id.index()]) {
        let lines = code.frames(location).iter().rev().map(|frame| {
            let line = code.lines[frame.line as usize];
            let (index, is_new) = functions.insert_full((line.routine, line.source));
            let (id, number) = (index as u64 + 1, line.number.into());
            if is_new {
                // The mangled name is left out. Given that, pprof may demangle it again without the
                // parameters, and so merge overloaded functions.
                let name = text(&labels.of(None, line.routine));
                let source = text(code.source(line.source));
                message.functions.push(proto::Function { id, name, source });
            }
            let function = id;
            proto::Line { function, number }
        });
        let lines = lines.collect();
        let file = code.routine(code.outer_routine(location)).file;
        let mapping = *mappings.entry(file).or_insert_with(|| {
            message.mappings.push(proto::Mapping {
                id: id(file),
                path: text(&printable(&profile.files[file].path)),
                build_id: text(&oxprof_symbols::hex(&profile.files[file].build_id)),
                has_functions: true,
            });
            id(file)
        });
        let (id, address) = (id(location), at.offset);
        message.locations.push(proto::Location {
            id,
            mapping,
            address,
            lines,
        });
    }
    // pprof takes the first mapping to be the main program, so libraries and the kernel go last.
    message.mappings.sort_by_key(|mapping| {
        let file = &profile.files.rows()[mapping.id as usize - 1];
        file.kind != FileKind::Elf || file.path.contains_str(".so")
    });
    message.strings = strings.into_iter().collect();
    out.write_all(&message.encode_to_vec())?;
    out.into_inner()?.finish().map(drop)
}

/// Converts one of the profile's IDs to one of pprof's, which count from 1.
fn id(id: impl Id) -> u64 {
    id.index() as u64 + 1
}
