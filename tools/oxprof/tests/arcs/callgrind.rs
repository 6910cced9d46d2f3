// SPDX-License-Identifier: MIT OR Apache-2.0

//! The arcs of bzip2, against valgrind's count of the same binary.

use crate::support::{Counts, OXPROF, Work, counts, succeed, testing, text};
use std::collections::HashSet;
use std::path::PathBuf;

const SOURCES: [&str; 8] = [
    "blocksort",
    "huffman",
    "crctable",
    "randtable",
    "compress",
    "decompress",
    "bzlib",
    "bzip2",
];

/// The calls in a callgrind file between functions that call the enter hook.
fn instrumented_calls(file: &str) -> Counts {
    // `name'2` is a recursive call.
    let plain = |name: &str| name.split(['\'', '@']).next().unwrap().to_owned();
    let (mut caller, mut callee, mut all) = (String::new(), String::new(), Counts::new());
    for (key, value) in file.lines().filter_map(|line| line.split_once('=')) {
        match key {
            "fn" => caller = plain(value),
            "cfn" => callee = plain(value),
            "calls" => {
                let calls: u64 = value.split(' ').next().unwrap().parse().unwrap();
                *all.entry((caller.clone(), callee.clone())).or_default() += calls;
            }
            _ => {}
        }
    }
    let hooked = all
        .keys()
        .filter(|(_, callee)| callee.starts_with("__cyg_profile_func_"));
    let hooked: HashSet<_> = hooked.map(|(caller, _)| caller.clone()).collect();
    all.retain(|(caller, callee), _| hooked.contains(caller) && hooked.contains(callee));
    all
}

#[test]
fn counts_equal_callgrinds_on_bzip2() {
    let work = Work::new();
    let source = succeed(
        work.command(testing().join("setup/debian-source"))
            .arg("bzip2"),
    );
    let source = PathBuf::from(text(&source.stdout).trim_end());
    // Without inlining, callgrind sees the same calls.
    let mut compiler = work.command("gcc");
    compiler.args(["-O0", "-w", "-finstrument-functions", "-o", "bzip2"]);
    succeed(compiler.args(SOURCES.map(|name| source.join(format!("{name}.c")))));
    let input = std::fs::read(source.join("bzip2.c")).unwrap();
    std::fs::write(work.path("input"), &input).unwrap();

    for (arguments, result) in [(["-c", "input"], "packed"), (["-dc", "packed"], "unpacked")] {
        let ours = succeed(
            work.command(OXPROF)
                .args(["arcs", "./bzip2"])
                .args(arguments),
        );
        std::fs::write(work.path(result), &ours.stdout).unwrap();
        let mut valgrind = work.command("valgrind");
        valgrind.args([
            "--tool=callgrind",
            "--compress-strings=no",
            "--callgrind-out-file=peer",
            "./bzip2",
        ]);
        assert!(succeed(valgrind.args(arguments)).stdout == ours.stdout);

        let theirs = instrumented_calls(&std::fs::read_to_string(work.path("peer")).unwrap());
        let mut ours = counts([&work.recording("oxprof.data")]);
        assert_eq!(ours.remove(&("-".into(), "main".into())), Some(1));
        println!(
            "{arguments:?}: {} calls on {} arcs",
            theirs.values().sum::<u64>(),
            theirs.len()
        );
        assert!(theirs.len() > 25);
        assert_eq!(ours, theirs);
    }
    assert!(std::fs::read(work.path("unpacked")).unwrap() == input);
}
