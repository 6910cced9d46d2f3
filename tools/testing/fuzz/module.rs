// SPDX-License-Identifier: MIT OR Apache-2.0

//! Any bytes as the file of a kernel module.

#![no_main]

use oxprof_profile::{File, FileKind, Profile};
use oxprof_symbols::Search;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("fuzzed.ko"), bytes).unwrap();
    let mut profile = Profile::default();
    let file = profile.files.push(File {
        build_id: vec![7; 20],
        ..File::new(FileKind::Module, "[fuzzed]")
    });
    let mut search = Search::default();
    search.symbol_dirs.push(folder.path().into());
    search.find_in(&profile, file);
});
