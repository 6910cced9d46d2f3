// SPDX-License-Identifier: MIT OR Apache-2.0

//! Generates random runs that use every field of a profile, and writes and reads their recordings.

use oxprof_profile::ThreadState;
use oxprof_profile::*;
use oxprof_recording::{Writer, read_from};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

/// A sample that owns its architecture record.
pub type Owned = (Sample<'static>, Option<(u8, Vec<u64>)>);

pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}

/// One step of a run: its kind, and the numbers and the text from which its values are made. Kinds
/// below 14 [`change`] the profile, 14 flushes, and the others add a sample.
pub type Step = (u8, [u64; 4], Vec<u8>);

pub fn steps(most: usize) -> impl Strategy<Value = Vec<Step>> {
    let number = || prop_oneof![0..4u64, 0..100_000u64, any::<u64>(), Just(u64::MAX)];
    let numbers = [number(), number(), number(), number()];
    let text = proptest::collection::vec(any::<u8>(), 0..12);
    proptest::collection::vec((0..20u8, numbers, text), 0..most)
}

fn pick<I: Id>(number: u64, len: usize) -> I {
    I::from_index((number % len as u64) as usize)
}

/// A recording's bytes, with the profile and the samples that reading it should give.
pub struct Run {
    pub profile: Profile,
    pub samples: Vec<Owned>,
    pub bytes: Vec<u8>,
}

/// Writes the run that `steps` describe.
pub fn run(steps: &[Step]) -> Run {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("data");
    let mut writer = Writer::create(&path).unwrap();
    let (mut profile, mut samples) = (Profile::default(), Vec::new());
    let first_rows = (0..8).map(|kind| (kind, [0; 4], b"first".to_vec()));
    for (kind, numbers, text) in first_rows.chain(steps.iter().cloned()) {
        match kind {
            0..14 => change(&mut profile, kind, numbers, text.into()),
            14 => writer.flush(&profile).unwrap(),
            _ => {
                let (sample, record) = sample(&profile, numbers, &text);
                profile.counts.recorded += sample.count;
                let words = record
                    .as_ref()
                    .map(|(kind, words)| ArchRecord { kind: *kind, words });
                let whole = Sample {
                    record: words,
                    ..sample
                };
                writer.sample(&profile, &whole).unwrap();
                let time = sample.time - sample.time % 1000;
                samples.push((Sample { time, ..sample }, record));
            }
        }
    }
    let size = writer.finish(&profile).unwrap();
    let bytes = std::fs::read(path).unwrap();
    assert_eq!(size, bytes.len() as u64);
    Run {
        profile,
        samples,
        bytes,
    }
}

fn sample(p: &Profile, [a, b, c, d]: [u64; 4], text: &[u8]) -> Owned {
    let sample = Sample {
        time: a,
        cpu: (b % 3 > 0).then_some(b as u32),
        event: pick(b, p.events.len()),
        thread: pick(b, p.threads.len()),
        stack: pick(c, p.stacks.len()),
        end: StackEnd::ALL[text.len() % StackEnd::ALL.len()],
        count: 1 + d % 3,
        cost: d,
        state: ThreadState::ALL[(d % 7) as usize % ThreadState::ALL.len()],
        record: None,
    };
    (sample, (text.len() > 9).then(|| (text[0], vec![a, b, c])))
}

fn change(p: &mut Profile, kind: u8, [a, b, c, d]: [u64; 4], text: BString) {
    use FileKind::*;
    let source = |text: &BString| SourceFrame {
        function: text.clone(),
        path: "a.java".into(),
        line: d as u32,
    };
    match kind {
        0 => drop(p.events.push(Event {
            name: text.to_string(),
            unit: [Unit::Nanoseconds, Unit::Count][a as usize % 2],
            period: b,
            enabled: c,
            running: d,
        })),
        1 => drop(p.processes.push(Process {
            pid: a as u32,
            parent: (b % 2 == 1).then_some(b as u32),
            arguments: vec![text.clone(); c as usize % 3],
            cgroup: if c % 2 == 0 { text.clone() } else { "".into() },
            name: text,
            ..Process::default()
        })),
        2 => drop(p.threads.push(Thread {
            process: pick(a, p.processes.len()),
            tid: b as u32,
            name: text,
        })),
        3 => drop(p.files.push(File {
            kind: [Elf, Vdso, Kernel, Module, Jit, Anonymous, Unknown][a as usize % 7],
            build_id: text.iter().rev().copied().collect(),
            path: text,
            stamp: (b % 2 == 1).then_some(FileStamp {
                size: b,
                seconds: c as i64,
                nanoseconds: d as u32,
            }),
            code_sum: (d % 2 == 1).then_some(c as u32),
            deleted: c % 2 == 1,
        })),
        4 => drop(p.functions.push(Function {
            file: pick(a, p.files.len()),
            name: text,
            start: b,
            size: c,
        })),
        5 | 6 => drop(p.locations.push(Location {
            file: pick(a, p.files.len()),
            offset: b,
            function: (kind == 5).then(|| pick(c, p.functions.len())),
            source: vec![source(&text); d as usize % 3].into(),
        })),
        7 | 8 => {
            let caller = (a % 4 > 0).then(|| pick(a / 4, p.stacks.len()));
            p.stacks.intern(caller, pick(b, p.locations.len()));
        }
        9 => {
            let id: LocationId = pick(a, p.locations.len());
            if p.locations[id].function.is_none() {
                p.locations[id] = Location {
                    file: pick(b, p.files.len()),
                    offset: d,
                    function: Some(pick(c, p.functions.len())),
                    source: [source(&text)].into(),
                };
            }
        }
        10 => {
            let id: ProcessId = pick(a, p.processes.len());
            let process = &mut p.processes[id];
            if b % 2 == 0 {
                process.parent.get_or_insert(c as u32);
            } else if process.arguments.is_empty() {
                process.arguments.push(text.clone());
            }
            let id: FileId = pick(d, p.files.len());
            p.files[id].build_id = text.into();
        }
        11 => p.arcs.push(CallArc {
            event: pick(a, p.events.len()),
            thread: pick(b, p.threads.len()),
            caller: (c % 2 == 1).then(|| pick(c, p.locations.len())),
            callee: pick(d, p.locations.len()),
            calls: a,
            self_cost: b,
            total_cost: c,
        }),
        12 => {
            p.counts
                .lost
                .insert(Loss::ALL[a as usize % Loss::ALL.len()], b % 1000);
            p.counts.lost_elsewhere = c % 1000;
            (p.counts.idle, p.counts.unrelated, p.counts.overruns) = (b, c, d);
            p.warn(format!("note {a}"));
        }
        _ => {
            p.about = About {
                runs: 0,
                origin: [Origin::Driver, Origin::Perf, Origin::Arcs, Origin::Trace][a as usize % 4],
                call_graph: [CallGraph::None, CallGraph::FramePointers, CallGraph::Table]
                    [b as usize % 3],
                command: vec![text.clone(), "".into()],
                processor: text.to_string(),
                host: text,
                kernel: "7.3".into(),
                machine: a as u16,
                cpus: b as u32,
                start: b,
                end: c,
                wall_start: d,
            }
        }
    }
}

pub fn read(bytes: &[u8]) -> anyhow::Result<(Profile, Vec<Owned>)> {
    let mut samples = Vec::new();
    let profile = read_from(bytes, &mut |profile: &Profile, sample: &Sample<'_>| {
        // Every ID must be in the tables by now.
        frames(profile, sample.stack);
        let _ = &profile.processes[profile.threads[sample.thread].process];
        let _ = &profile.events[sample.event];
        let record = sample.record.map(|it| (it.kind, it.words.to_vec()));
        samples.push((
            Sample {
                record: None,
                ..*sample
            },
            record,
        ));
        Ok(())
    })?;
    Ok((profile, samples))
}

/// Each frame's file and function, innermost first.
pub fn frames(profile: &Profile, stack: StackId) -> Vec<(BString, Option<BString>)> {
    let name = |location: LocationId| {
        let location = &profile.locations[location];
        let function = location
            .function
            .map(|id| profile.functions[id].name.clone());
        (profile.files[location.file].path.clone(), function)
    };
    profile.stacks.frames(stack).map(name).collect()
}

/// Returns the offset of each chunk, found from the lengths in the heads, and then the file's size.
pub fn chunk_starts(bytes: &[u8]) -> Vec<usize> {
    let next = |&at: &usize| {
        let stored = bytes.get(at + 4..)?.first_chunk()?;
        Some(at + 28 + u32::from_le_bytes(*stored) as usize)
    };
    std::iter::successors(Some(8), next).collect()
}
