// SPDX-License-Identifier: MIT OR Apache-2.0

//! Damaged ELF files give errors or fewer names, and never a panic.

use crate::support::{Work, symbols};
use oxprof_symbols::{FileOffset, Image, Search, Sources};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

#[test]
fn random_damage() {
    let work = Work::new();
    work.run("gcc -O1 -g -DSEED=1 -shared -fpic -fuse-ld=lld program.c calls.c -o program");
    let whole = std::fs::read(work.path("program")).unwrap();
    let code = work.instructions("program");
    let mut profile = work.profile("program", &code);
    let file = &mut profile.files[oxprof_profile::FileId(0)];
    (file.build_id, file.stamp) = (Vec::new(), None);

    let word = prop_oneof![
        Just(u64::MAX),
        Just(0),
        Just(1 << 63),
        0..256u64,
        any::<u64>()
    ];
    let damage = prop::collection::vec((0..whole.len() / 8, word), 1..40);
    let mut runner = TestRunner::new(Config {
        cases: 500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    });
    let outcome = runner.run(&damage, |damage| {
        let mut bytes = whole.clone();
        for (index, word) in damage {
            bytes[8 * index..][..8].copy_from_slice(&word.to_le_bytes());
        }
        if let Ok(image) = Image::from_bytes(&bytes) {
            for (instruction, symbol) in code.iter().zip(symbols(&image, &code)) {
                let alone = image.symbol(FileOffset(instruction.offset));
                prop_assert!(alone.is_none() || symbol.is_some());
            }
        }
        std::fs::write(work.path("program"), bytes).unwrap();
        let mut sources = Sources::new(&Search::default());
        for (id, _) in profile.locations.iter() {
            sources.frames(&profile, id);
        }
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn a_cut_file_gives_an_error_or_no_wrong_name() {
    let work = Work::new();
    work.run("gcc -O1 -DSEED=1 -shared -fpic -fuse-ld=lld program.c -o program");
    let whole = std::fs::read(work.path("program")).unwrap();
    let code = work.own_instructions("program");
    let mut readable = 0;
    for size in (0..whole.len()).step_by(13) {
        let Ok(image) = Image::from_bytes(&whole[..size]) else {
            continue;
        };
        readable += 1;
        for (instruction, symbol) in code.iter().zip(symbols(&image, &code)) {
            assert!(symbol.is_none_or(|it| it.name.is_empty() || it.name == instruction.label));
        }
    }
    assert!(
        readable > 0,
        "no cut file was readable, so no name was checked"
    );
}
