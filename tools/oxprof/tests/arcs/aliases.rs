// SPDX-License-Identifier: MIT OR Apache-2.0

//! A function with several names gets the same one from the arcs library as from the symbols crate.

use crate::support::{Work, assert_counts, counts, text};
use oxprof_profile::ByteSlice;
use oxprof_symbols::{FileOffset, Image};

#[test]
fn the_library_and_the_symbols_crate_choose_the_same_names() {
    for compiler in ["gcc -O1", "clang -O1"] {
        let work = Work::new();
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/arcs/aliases.c");
        work.build(compiler, source, "program");
        let output = work.oxprof(&["arcs", "./program"]);
        let profile = work.recording("oxprof.data");
        // The program's list has spaces only between its columns.
        let mut compact = profile.clone();
        for (id, function) in profile.functions.iter() {
            compact.functions[id].name = function.name.replace(" ", "").into();
        }
        assert_counts(counts([&compact]), text(&output.stdout).lines(), compiler);

        let image = Image::read(&std::fs::File::open(work.path("program")).unwrap()).unwrap();
        assert_eq!(profile.functions.len(), 5);
        for function in profile.functions.rows() {
            let symbol = image.symbol(FileOffset(function.start)).unwrap();
            assert_eq!(function.name, symbol.name, "{compiler}");
        }
    }
}
