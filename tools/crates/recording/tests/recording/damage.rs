// SPDX-License-Identifier: MIT OR Apache-2.0

//! Recordings that are cut, or in which bytes have changed.

use crate::model::{Run, Step, chunk_starts, frames, read, run, seeded, steps};
use proptest::prelude::*;

/// A recording with three flushes. Each adds a function and a stack with only that function, then
/// ten samples in the new stack and five in the first stack.
fn three_parts() -> Run {
    let part = |n: u64| {
        let step = |kind, numbers| (kind, numbers, format!("f{n}").into_bytes());
        let rows = [
            step(4, [0; 4]),
            step(5, [0, 0, n, 0]),
            step(7, [0, n + 1, 0, 0]),
        ];
        let samples =
            (0..15).map(move |i| (15, [1000 * (15 * n + i), 0, n * (i / 5).min(1), 0], vec![]));
        rows.into_iter()
            .chain(samples)
            .chain([(14, [0; 4], vec![])])
    };
    run(&(1..=3).flat_map(part).collect::<Vec<Step>>())
}

#[test]
fn a_cut_at_any_byte_leaves_the_chunks_before_it() {
    let whole = three_parts();
    let starts = chunk_starts(&whole.bytes);
    // Rows and samples alternate, and the end has a chunk of its own.
    assert_eq!(starts.len(), 8);
    for length in 0..whole.bytes.len() {
        let (profile, samples) = read(&whole.bytes[..length]).unwrap();
        let parts = [2, 4, 6]
            .iter()
            .filter(|&&next| starts[next] <= length)
            .count();
        assert_eq!(samples, whole.samples[..15 * parts], "cut at {length}");
        assert_eq!(profile.counts.taken(), 15 * parts as u64);
        assert!(profile.counts.cut);
        assert!(matches!(&profile.warnings[..], [only] if only.contains("cut short")));
    }
}

#[test]
fn a_changed_byte_costs_only_its_chunk() {
    let whole = three_parts();
    let starts = chunk_starts(&whole.bytes);
    for at in starts[2]..starts[4] {
        let mut bytes = whole.bytes.clone();
        bytes[at] ^= 0x10;
        let (profile, samples) = read(&bytes).unwrap();
        let count = |name: &str| {
            let leaves = samples
                .iter()
                .map(|it| frames(&profile, it.0.stack).remove(0));
            leaves
                .filter(|(file, function)| function.as_ref().unwrap_or(file) == name)
                .count()
        };
        let found = ["first", "f1", "f2", "f3", "[damaged]"].map(count);
        let (chunk, expected, lost) = if at < starts[3] {
            (2, [15, 10, 0, 10, 10], 0)
        } else {
            (3, [10, 10, 0, 10, 0], 15)
        };
        assert_eq!(found, expected, "byte {at}");
        let counts = &profile.counts;
        assert_eq!(
            (counts.taken(), counts.lost_elsewhere, counts.cut),
            (45, lost, false)
        );
        let place = format!(
            "bytes {} to {} is damaged",
            starts[chunk],
            starts[chunk + 1]
        );
        assert!(
            profile.warnings[0].contains(&place),
            "{:?}",
            profile.warnings
        );
    }
}

#[test]
fn a_missing_chunk_and_a_second_recording_are_reported() {
    let whole = three_parts();
    let starts = chunk_starts(&whole.bytes);
    let (profile, _) =
        read(&[&whole.bytes[..starts[2]], &whole.bytes[starts[4]..]].concat()).unwrap();
    assert_eq!((profile.counts.recorded, profile.counts.lost()), (30, 15));
    assert!(profile.warnings[0].starts_with("15 samples were in damaged or missing chunks"));

    let (profile, _) = read(&whole.bytes.repeat(2)).unwrap();
    assert_eq!(profile.counts.recorded, 45);
    assert!(profile.warnings[0].contains("follows the end"));
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn damage_never_gives_a_sample_another_function(steps in steps(200), at: usize, length in 1..80usize) {
        let whole = run(&steps);
        let mut bytes = whole.bytes.clone();
        let last = chunk_starts(&bytes).into_iter().nth_back(1).unwrap();
        let at = 8 + at % (last - 8);
        bytes[at..last.min(at + length)].iter_mut().for_each(|byte| *byte ^= 0xa5);

        let (profile, samples) = read(&bytes).unwrap();
        prop_assert_eq!(profile.counts.taken(), whole.profile.counts.taken());
        prop_assert!(profile.warnings.iter().any(|line| line.contains("is damaged")));
        // The surviving samples keep their order, and each frame has its original name or none.
        let mut originals = whole.samples.iter().map(|it| &it.0);
        for (sample, _) in samples {
            let found = frames(&profile, sample.stack);
            let is_original = |original: &oxprof_profile::Sample<'_>| {
                let truth = frames(&whole.profile, original.stack);
                let mut pairs = found.iter().zip(&truth);
                original.time == sample.time
                    && found.len() <= truth.len()
                    && pairs.all(|(found, truth)| found.1.is_none() || found.1 == truth.1)
            };
            prop_assert!(originals.any(is_original));
        }
    }
}
