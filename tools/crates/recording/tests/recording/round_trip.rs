// SPDX-License-Identifier: MIT OR Apache-2.0

//! Checks that reading a recording gives back the profile and the samples that were written.

use crate::model::{chunk_starts, frames, read, run, seeded, steps};
use oxprof_profile::*;
use oxprof_recording::Writer;
use proptest::prelude::*;

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn every_field_comes_back(steps in steps(150)) {
        let run = run(&steps);
        let (profile, samples) = read(&run.bytes).unwrap();
        prop_assert_eq!(profile, run.profile);
        prop_assert_eq!(samples, run.samples);
    }
}

#[test]
fn large_tables_and_forgotten_stacks_span_chunks() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("data");
    let mut writer = Writer::create(&path).unwrap();
    let mut profile = run(&[]).profile;
    let (root, file) = (LocationId(0), FileId(0));
    let name = |index: u64| BString::from(format!("{index:0>60}"));
    for index in 0..70_000 {
        let function = Function {
            file,
            name: name(index),
            start: 16 * index,
            size: 16,
        };
        let location = profile.locations.push(Location {
            function: Some(profile.functions.push(function)),
            ..Location::new(file, 16 * index + 3)
        });
        let sample = Sample {
            time: 1000 * index,
            cpu: None,
            event: EventId(0),
            thread: ThreadId(0),
            stack: profile.stacks.intern_all([root, location]).unwrap(),
            end: StackEnd::Whole,
            count: 1,
            cost: 1000,
            state: oxprof_profile::ThreadState::Running,
            record: None,
        };
        writer.sample(&profile, &sample).unwrap();
        if index == 68_000 {
            writer.forget_stacks(&mut profile).unwrap();
        }
    }
    assert_eq!(profile.stacks.len(), 2000);
    writer.finish(&profile).unwrap();

    let bytes = std::fs::read(path).unwrap();
    assert!(chunk_starts(&bytes).len() > 8);
    let (profile, samples) = read(&bytes).unwrap();
    assert_eq!(profile.counts.recorded, 70_000);
    for (index, (sample, _)) in (0..).zip(samples) {
        let names = frames(&profile, sample.stack)
            .into_iter()
            .map(|it| it.1.unwrap());
        assert_eq!(names.collect::<Vec<_>>(), [name(index), "first".into()]);
    }
}

/// Writes `profile` without samples, and reads it back.
fn written_and_read(profile: &Profile) -> Profile {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("data");
    Writer::create(&path).unwrap().finish(profile).unwrap();
    read(&std::fs::read(path).unwrap()).unwrap().0
}

/// The longest text that is stored whole.
const LONGEST: usize = 128 << 10;

#[test]
fn any_volume_of_names_comes_back() {
    let mut profile = run(&[]).profile;
    let name = BString::from(vec![b'x'; LONGEST]);
    // The names of each table take more than a chunk can hold.
    for index in 0..270 {
        let file = profile.files.push(File {
            path: name.clone(),
            ..File::default()
        });
        let process = profile.processes.push(Process {
            arguments: vec![name.clone()],
            ..Process::default()
        });
        profile.threads.push(Thread {
            process,
            tid: index,
            name: name.clone(),
        });
        profile.functions.push(Function {
            file,
            name: name.clone(),
            start: 0,
            size: 1,
        });
        let frame = SourceFrame {
            function: "inlined".into(),
            path: name.clone(),
            line: index,
        };
        profile.locations.push(Location {
            source: [frame].into(),
            ..Location::new(file, 0)
        });
    }
    // `assert_eq!` would print all the names on failure.
    assert!(written_and_read(&profile) == profile);
}

#[test]
fn huge_names_and_lists_are_cut_and_marked() {
    let mut profile = run(&[]).profile;
    let [first, second] = [b"1", b"2"].map(|end| {
        profile.functions.push(Function {
            file: FileId(0),
            name: [&vec![b'x'; 34_000_000][..], end].concat().into(),
            start: 0,
            size: 1,
        })
    });
    let word = "y".repeat(100_000);
    profile.warnings = vec![word.clone(); 400];
    profile.about.command = vec![word.as_str().into(); 400];
    profile.processes[ProcessId(0)].arguments = profile.about.command.clone();
    let frame = SourceFrame {
        function: word.as_str().into(),
        path: "a.c".into(),
        line: 1,
    };
    profile.locations[LocationId(0)].source = vec![frame; 400].into();

    let back = written_and_read(&profile);
    let [first, second] = [first, second].map(|id| &back.functions[id].name);
    assert!(first != second && first.len() == LONGEST);
    assert!(first[LONGEST - 15..].starts_with(b"x[cut:"));
    for list in [&back.about.command, &back.processes[ProcessId(0)].arguments] {
        assert!(list[..83] == profile.about.command[..83]);
        assert_eq!(list[83..], ["[cut:317 more]"]);
    }
    assert_eq!(back.warnings[83..], ["[cut:317 more]"]);
    assert!(back.locations[LocationId(0)].source.is_empty());
}
