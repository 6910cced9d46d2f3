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
