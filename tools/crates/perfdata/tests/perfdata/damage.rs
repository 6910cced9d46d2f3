// SPDX-License-Identifier: MIT OR Apache-2.0

//! Cut and damaged files give an error, or their whole part and a warning.

use crate::records::{compressed, file, story};
use crate::support::read_bytes;
use oxprof_symbols::Search;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

#[test]
fn a_file_cut_at_any_byte_says_so() {
    for whole in [file(&story()), file(&compressed(&story()))] {
        let mut most = 0;
        for size in 0..whole.len() {
            match read_bytes(&whole[..size], &Search::default()) {
                Err(error) => assert!(size < 256, "{size}: {error:#}"),
                Ok((profile, samples)) => {
                    assert!(profile.counts.cut && samples.len() >= most, "{size}");
                    assert!(profile.warnings[0].contains("only the samples before"));
                    most = samples.len();
                }
            }
        }
        assert!(most == 6 || whole.len() < file(&story()).len());
    }
}

#[test]
fn what_a_killed_perf_leaves_is_read_to_its_end() {
    let mut bytes = file(&story());
    bytes[48..56].fill(0);
    let (profile, samples) = read_bytes(&bytes, &Search::default()).unwrap();
    assert!(profile.counts.cut && samples.len() == 6);
}

#[test]
fn random_damage_never_panics() {
    let files = [file(&story()), file(&compressed(&story()))];
    let word = prop_oneof![
        Just(u64::MAX),
        Just(0),
        Just(1 << 63),
        0..256u64,
        any::<u64>()
    ];
    let damage = prop::collection::vec((any::<prop::sample::Index>(), word, 1..=8usize), 1..6);
    let mut runner = TestRunner::new(Config {
        cases: 3000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    });
    let outcome = runner.run(&(0..2usize, damage), |(which, damage)| {
        let mut bytes = files[which].clone();
        for (place, word, size) in damage {
            let place = 4 * place.index(bytes.len() / 4 - 1);
            bytes[place..][..size].copy_from_slice(&word.to_le_bytes()[..size]);
        }
        if let Err(error) = read_bytes(&bytes, &Search::default()) {
            let message = format!("{error:#}");
            prop_assert!(message.contains("perf.data") || message.contains("--threads"));
        }
        Ok(())
    });
    outcome.unwrap();
}
