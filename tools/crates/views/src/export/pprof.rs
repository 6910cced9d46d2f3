// SPDX-License-Identifier: MIT OR Apache-2.0

//! pprof's format, which is a `perftools.profiles.Profile` protocol buffer compressed with gzip.

use super::labels::Labels;
use super::pprof_messages as proto;
use crate::group::name;
use crate::report::summary;
use crate::{IndexSet, View, Weight};
use flate2::{Compression, write::GzEncoder};
use oxprof_profile::text::printable;
use oxprof_profile::{ByteSlice, FileKind, Id, Process, StackId, Unit};
use prost::Message;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::io::{self, Write};

/// The labels of a sample.
type Tags = Vec<(&'static str, String)>;
/// The index of a sample's labels, its stack and its weight.
type Row = (usize, StackId, Weight);

pub(super) fn write(view: &View<'_>, out: &mut dyn Write) -> io::Result<()> {
    let tags = view.tally.contexts.iter().map(|context| {
        let thread = &view.profile.threads[context.thread];
        let process = &view.profile.processes[thread.process];
        let mut tags = vec![
            ("process", name(&process.name)),
            ("pid", process.pid.to_string()),
            ("thread", name(&thread.name)),
            ("tid", thread.tid.to_string()),
        ];
        let known = [("cgroup", &process.cgroup), ("host", &process.host)];
        tags.extend(
            known
                .into_iter()
                .filter(|it| !it.1.is_empty())
                .map(|(key, value)| (key, name(value))),
        );
        tags.extend(
            view.measures_waiting()
                .then(|| ("state", context.state.name().into())),
        );
        tags
    });
    let rows = view
        .entries
        .iter()
        .map(|it| (it.context as usize, it.stack, it.weight));
    let mut out = io::BufWriter::new(GzEncoder::new(out, Compression::fast()));
    encode(
        view,
        &view.event.name,
        &Labels::global(view),
        &Vec::from_iter(tags),
        rows,
        &mut out,
    )?;
    out.into_inner()?.finish().map(drop)
}

/// The most that a server takes in one profile.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Distinct samples.
    pub samples: usize,
    /// Bytes before compression.
    pub bytes: usize,
}

/// A profile with some of the samples of one series.
pub struct Part {
    /// What the processes of its samples have in common.
    pub series: String,
    /// The compressed profile.
    pub bytes: Vec<u8>,
    /// How many samples it stands for.
    pub samples: u64,
}

/// Splits `view` into profiles for a server, by the `series` of each process and within `limits`.
///
/// A server keeps a series of its own for each value of a label, so a sample has only the name of its program.
pub fn parts(
    view: &View<'_>,
    series: impl Fn(&Process) -> String,
    limits: Limits,
) -> io::Result<Vec<Part>> {
    let mut tags = IndexSet::<Tags>::default();
    let places = Vec::from_iter(view.tally.contexts.iter().map(|context| {
        let process = &view.profile.processes[view.profile.threads[context.thread].process];
        // The kernel's threads are numbered after a slash.
        let mut own = vec![(
            "process",
            name(process.name.split_str("/").next().unwrap_or_default()),
        )];
        own.extend(
            view.measures_waiting()
                .then(|| ("state", context.state.name().into())),
        );
        (series(process), tags.insert_full(own).0)
    }));
    let mut sums = BTreeMap::<&str, BTreeMap<(usize, StackId), Weight>>::new();
    for entry in view.entries {
        let (series, tags) = &places[entry.context as usize];
        *sums
            .entry(series)
            .or_default()
            .entry((*tags, entry.stack))
            .or_default() += entry.weight;
    }
    // The server builds the name of a profile's type from this one, with colons, and refuses hyphens.
    let event = view
        .event
        .name
        .replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    let (labels, tags, mut parts) = (Labels::global(view), Vec::from_iter(tags), Vec::new());
    for (series, sums) in sums {
        let rows = Vec::from_iter(
            sums.into_iter()
                .map(|((tags, stack), weight)| (tags, stack, weight)),
        );
        let mut pending = Vec::from_iter(rows.chunks(limits.samples));
        while let Some(rows) = pending.pop() {
            let mut plain = Vec::new();
            encode(
                view,
                &event,
                &labels,
                &tags,
                rows.iter().copied(),
                &mut plain,
            )?;
            if plain.len() > limits.bytes && rows.len() > 1 {
                pending.extend(rows.chunks(rows.len().div_ceil(2)));
                continue;
            }
            let mut packed = GzEncoder::new(Vec::new(), Compression::default());
            packed.write_all(&plain)?;
            parts.push(Part {
                series: series.into(),
                bytes: packed.finish()?,
                samples: rows.iter().map(|it| it.2.count).sum(),
            });
        }
    }
    Ok(parts)
}

/// Writes a profile of `rows`, each of which begins with an index into `tags`.
fn encode(
    view: &View<'_>,
    event: &str,
    labels: &Labels<'_>,
    tags: &[Tags],
    rows: impl Iterator<Item = Row>,
    out: &mut dyn Write,
) -> io::Result<()> {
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
        Unit::Count => (event, "count"),
    };
    let types = [("samples", "count"), cost].map(|(name, unit)| proto::ValueType {
        name: text(name),
        unit: text(unit),
    });
    (message.sample_types, message.period_type) = (types.to_vec(), Some(types[1]));

    // A reader merges protocol buffers that follow each other. Each sample is therefore written as
    // a profile of its own, and the samples are never all in memory.
    let (mut used, mut encoded_tags) =
        (vec![false; profile.locations.len()], vec![None; tags.len()]);
    for (index, stack, weight) in rows {
        let frames = profile
            .stacks
            .frames(stack)
            .inspect(|id| used[id.index()] = true);
        let label = |(key, value): &(&str, String)| proto::Label {
            key: text(key),
            text: text(value),
        };
        let own = encoded_tags[index]
            .get_or_insert_with(|| Vec::from_iter(tags[index].iter().map(label)));
        let sample = proto::Sample {
            locations: frames.map(id).collect(),
            values: vec![weight.count, weight.cost],
            labels: own.clone(),
        };
        let piece = proto::Profile {
            samples: vec![sample],
            ..proto::Profile::default()
        };
        out.write_all(&piece.encode_to_vec())?;
    }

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
    out.write_all(&message.encode_to_vec())
}

/// Converts one of the profile's IDs to one of pprof's, which count from 1.
fn id(id: impl Id) -> u64 {
    id.index() as u64 + 1
}
