// SPDX-License-Identifier: MIT OR Apache-2.0

//! The stack copies of `perf record --call-graph dwarf`, for a program without frame pointers whose
//! callers are known.

use crate::support::{Seen, read, run};
use oxprof_profile::{CallGraph, StackEnd};
use std::fs;
use std::path::Path;

const BUILD: &str = "gcc -w -O1 -fno-inline -fomit-frame-pointer -pthread dwarf.c -o program";
const RECORD: &str = "perf record -q -e cpu-clock:u -F 1000";

/// The program's own functions in each stack, innermost first.
const STACKS: [&str; 6] = [
    "in_main outer main _start",
    "in_thread worker",
    "in_sort compare outer main _start",
    "in_handler handler outer main _start",
    "in_child outer main _start",
    "in_depth large outer main _start",
];

fn built() -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("dwarf.c"), include_str!("dwarf.c")).unwrap();
    run(directory.path(), BUILD);
    directory
}

fn own_functions(sample: &Seen) -> String {
    let own = sample.frames.iter().filter(|it| it.0.ends_with("/program"));
    Vec::from_iter(own.map(|it| &*it.1)).join(" ")
}

/// Checks every sample in the spinning functions. `is_deep` says whether perf has copied enough for
/// the deepest.
fn check(path: &Path, is_deep: bool, way: &str) -> Vec<Seen> {
    let (profile, samples) = read(path);
    assert_eq!(profile.about.call_graph, CallGraph::Table);
    for stack in STACKS {
        let leaf = stack.split(' ').next().unwrap();
        let expected = match leaf {
            "in_depth" if !is_deep => ("in_depth large", StackEnd::CopyExhausted),
            _ => (stack, StackEnd::Whole),
        };
        let spinning = Vec::from_iter(samples.iter().filter(|it| it.frames[0].1 == leaf));
        assert!(!spinning.is_empty(), "{way}: {leaf} {:?}", profile.warnings);
        for sample in spinning {
            assert_eq!(
                (&*own_functions(sample), sample.end),
                expected,
                "{way}: {sample:?}"
            );
        }
    }
    samples
}

#[test]
fn stacks_are_whole_or_marked_however_perf_stores_them() {
    let directory = built();
    for (way, is_deep) in [
        ("--call-graph dwarf -o perf.data ./program", false),
        ("--call-graph dwarf,32768 -z -o perf.data ./program", true),
        ("--call-graph dwarf -o - ./program | cat >perf.data", false),
        ("--call-graph dwarf --threads -o perf.data ./program", false),
        (
            "--call-graph dwarf --threads -z -o perf.data ./program",
            false,
        ),
    ] {
        run(
            directory.path(),
            &format!("rm -rf perf.data; {RECORD} {way}"),
        );
        let samples = check(&directory.path().join("perf.data"), is_deep, way);
        let listed = run(directory.path(), "perf script -G -F tid -i perf.data");
        assert_eq!(samples.len(), listed.split_whitespace().count(), "{way}");
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_32_bit_program_is_unwound() {
    let directory = built();
    let script = format!("{BUILD} -m32; {RECORD} --call-graph dwarf -o perf.data ./program");
    run(directory.path(), &script);
    check(&directory.path().join("perf.data"), false, "32 bits");
}

/// The rule of such a function's last instruction points below the stack pointer.
#[test]
fn a_function_with_a_frame_pointer_is_unwound_at_every_instruction() {
    let directory = tempfile::tempdir().unwrap();
    let script = format!(
        "echo 'int f(int n) {{ return n < 2 ? n : f(n - 1) + f(n - 2); }} int main() {{ f(37); }}' |
             gcc -xc - -o program
         {RECORD} -F 4000 --call-graph dwarf -o perf.data ./program"
    );
    run(directory.path(), &script);
    let (_, samples) = read(&directory.path().join("perf.data"));
    let own = Vec::from_iter(samples.iter().filter(|it| it.frames[0].1 == "f"));
    assert!(own.len() > 50);
    for sample in own {
        let is_whole = own_functions(sample).ends_with("f main _start");
        assert!(is_whole && sample.end == StackEnd::Whole, "{sample:?}");
    }
}

#[test]
fn what_a_killed_perf_leaves_is_unwound_too() {
    let directory = built();
    run(
        directory.path(),
        &format!("{RECORD} --call-graph dwarf -o perf.data ./program"),
    );
    // Such a file has neither the size of its records nor the features, which name the machine.
    let path = directory.path().join("perf.data");
    let mut bytes = fs::read(&path).unwrap();
    let word = |at: usize| u64::from_le_bytes(bytes[at..at + 8].try_into().unwrap()) as usize;
    bytes.truncate(word(40) + word(48));
    bytes[48..56].fill(0);
    fs::write(&path, bytes).unwrap();
    check(&path, false, "killed");
}

/// perf reads the build ID when the recording ends, so it is that of the wrong file.
#[test]
fn no_rules_come_from_a_program_that_was_replaced_during_the_recording() {
    let directory = built();
    let script = format!(
        "{} -Wl,--build-id=0x0123456789abcdef
         {RECORD} --call-graph dwarf -o perf.data sh -c './program; mv new program'",
        BUILD.replace("-o program", "-o new")
    );
    run(directory.path(), &script);
    let (_, samples) = read(&directory.path().join("perf.data"));
    let own = Vec::from_iter(
        samples
            .iter()
            .filter(|it| it.frames[0].0.ends_with("/program")),
    );
    assert!(own.len() > 10);
    assert!(
        own.iter()
            .all(|it| (it.frames.len(), it.end) == (1, StackEnd::NoRule))
    );
}
