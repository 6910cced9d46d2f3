// SPDX-License-Identifier: MIT OR Apache-2.0

//! Files from outside, and what the emulator, perf and llvm-profgen said of them.

use crate::compilers::{instructions, llvm_lines};
use crate::{Lab, assert_same, pair, stacks};
use std::collections::BTreeMap;

#[test]
#[ignore = "needs OXPROF_TEST_DATA"]
fn the_sort_decodes_to_the_emulators_branches_and_perfs_stacks() {
    let lab = Lab::with_data("sort");
    let (ours, warnings) = lab.our_branches("sort.perf.data");
    let ours: Vec<_> = ours.iter().map(|&(_, branch)| branch).collect();
    let (emulated, _) = lab.run("gzip -dc qemu-taken-branches.txt.gz");
    let emulated: Vec<_> = emulated.lines().map(|line| pair(line.split(' '))).collect();
    assert_eq!((ours[0].0, &*warnings), (0, ""));
    assert_same(&ours[1..], &emulated);

    lab.run("oxprof inject --itrace=i1000il128 --strip -i sort.perf.data -o injected");
    assert_same(
        &lab.stacks("injected"),
        &stacks(&lab.run("gzip -dc sort.i1000il128.txt.gz").0),
    );
    lab.run("llvm-profgen-19 --perfdata=injected --binary=sort --format=text -o theirs");
    assert_eq!(lab.text("theirs"), lab.text("sort.llvm-profgen.txt"));
    lab.run("oxprof autofdo --binary sort --format llvm -i injected -o ours");
    assert_eq!(lab.text("ours"), lab.text("sort.llvm-profgen.txt"));
}

#[test]
#[ignore = "needs OXPROF_TEST_DATA"]
fn a_trace_gives_exact_lines_and_inputs_add_up() {
    let lab = Lab::with_data("sort");
    let autofdo = "oxprof autofdo --binary sort --format llvm -i sort.perf.data";
    lab.run(&format!("{autofdo} -o once"));
    let once = llvm_lines(&lab.text("once"));
    // The array has 300 elements, so each pass compares 299 pairs.
    let count = |line: &str| once[&format!("sort_array/{line}")];
    assert_eq!((count("entries"), count("4")), (1, 300));
    assert_eq!(count("5:bubble_sort/6"), 299 * count("5:bubble_sort/4"));
    // Stacks that hold every branch once give llvm-profgen the same trace.
    let (branches, _) = lab.our_branches("sort.perf.data");
    let mut script =
        "PERF_RECORD_MMAP2 1/1: [0x400000(0x7e000) @ 0 0:0 0 0]: r-xp sort\n".to_owned();
    for start in (1..branches.len() - 1).step_by(100) {
        let stack = &branches[start..branches.len().min(start + 101)];
        let entries = stack
            .iter()
            .rev()
            .map(|(_, (from, to))| format!(" {from:#x}/{to:#x}/P/-/-/0"));
        script += &format!(" 400640{}\n", entries.collect::<String>());
    }
    lab.write("script", script);
    lab.run("llvm-profgen-19 --perfscript=script --binary=sort --format=text -o theirs");
    let lines = |all: BTreeMap<String, u64>| {
        let is_line = |key: &str| key.ends_with(|c: char| c.is_ascii_digit());
        all.into_iter()
            .filter(|(key, _)| is_line(key))
            .collect::<Vec<_>>()
    };
    assert_same(
        &lines(once.clone()),
        &lines(llvm_lines(&lab.text("theirs"))),
    );

    lab.run(&format!("{autofdo} -i sort.perf.data -o twice"));
    let doubled = once.into_iter().map(|(key, count)| (key, 2 * count));
    assert_eq!(llvm_lines(&lab.text("twice")), doubled.collect());
}

#[test]
#[ignore = "needs OXPROF_TEST_DATA"]
fn compilers_use_the_profile_of_the_sort() {
    let lab = Lab::with_data("sort");
    lab.run("oxprof autofdo --binary sort --format gcov -i sort.perf.data -o sort.afdo");
    lab.run("gcc -O3 -g sort.c -o plain");
    lab.run("gcc -O3 -g sort.c -o guided -fauto-profile=sort.afdo -fdump-ipa-afdo=dump");
    assert!(lab.text("dump").contains("[count: 84019]"));
    let (plain, guided) = (
        instructions(&lab, "./plain 500"),
        instructions(&lab, "./guided 500"),
    );
    eprintln!("instructions: {plain} without the profile, {guided} with it");
    // The gain is GCC 12's. GCC 14 takes the same counts and gains nothing.
    if lab.run("gcc -dumpversion").0.starts_with("12") {
        assert!(guided < plain * 9 / 10, "{guided} against {plain}");
    }

    lab.run("oxprof autofdo --binary sort --format llvm -i sort.perf.data -o sort.prof");
    let (_, remarks) = lab.run(
        "clang-19 -O3 -g -c sort.c -fprofile-sample-use=sort.prof -Rpass-analysis=sample-profile",
    );
    let compared = llvm_lines(&lab.text("sort.prof"))["sort_array/5:bubble_sort/6"];
    assert!(
        remarks.contains(&format!("Applied {compared} samples")),
        "{remarks}"
    );
}

#[test]
#[ignore = "needs OXPROF_TEST_DATA"]
fn views_count_each_instruction_exactly() {
    let lab = Lab::with_data("sort");
    // The emulator's branches give each instruction's count, and nm gives its function.
    let (emulated, _) = lab.run("gzip -dc qemu-taken-branches.txt.gz");
    let branches: Vec<_> = emulated.lines().map(|line| pair(line.split(' '))).collect();
    let (symbols, _) = lab.run("llvm-nm-19 -S sort");
    let symbol = symbols.lines().find(|line| line.ends_with(" sort_array"));
    let (start, size) = pair(symbol.unwrap().split(' '));
    let mut counts = BTreeMap::<u64, u64>::new();
    for run in branches
        .windows(2)
        .filter(|run| (start..start + size).contains(&run[0].1))
    {
        for address in (run[0].1..=run[1].0).step_by(4) {
            *counts.entry(address).or_default() += 1;
        }
    }
    let total: u64 = counts.values().sum();
    let (folded, _) = lab.run("oxprof export --format folded -i sort.perf.data");
    assert!(
        folded
            .lines()
            .any(|line| line == format!("sort;sort_array {total}")),
        "{folded}"
    );
    let has = |line: &str, number: u64| {
        let mut words = line.split_whitespace();
        words.any(|word| word.replace(',', "") == number.to_string())
    };
    let (report, _) = lab.run("oxprof report -i sort.perf.data");
    assert!(
        report
            .lines()
            .any(|line| line.contains("sort_array") && has(line, total)),
        "{report}"
    );
    let (listing, _) = lab.run("oxprof annotate sort_array -i sort.perf.data");
    for (address, count) in counts {
        let mut lines = listing
            .lines()
            .filter(|line| line.contains(&format!("{address:x}")));
        assert!(
            lines.any(|line| has(line, count)),
            "{address:x}: {count}\n{listing}"
        );
    }
}

#[test]
#[ignore = "needs OXPROF_TEST_DATA"]
fn a_wrong_turn_that_hides_the_hot_loop_is_an_error() {
    let lab = Lab::with_data("sort");
    // An address in the middle of the sort, where none belongs.
    let mut trace = lab.read("sort.perf.data");
    trace[40_000..40_010].copy_from_slice(&[0x9d, 0x5c, 0x2c, 0x40, 0, 0, 0, 0, 0, 0xf7]);
    lab.write("damaged", trace);
    let autofdo = "oxprof autofdo --binary sort --format gcov -i damaged -o out";
    lab.refuses(autofdo, "does not match the trace");
}

#[test]
#[ignore = "needs OXPROF_TEST_DATA"]
fn trace_bytes_that_were_never_stored_are_named() {
    let lab = Lab::with_data("hardware");
    let inject = "oxprof inject --itrace=b -o out -i";
    lab.refuses(
        &format!("{inject} perf_with_missing_aux_data.data"),
        "bytes of trace",
    );
    lab.refuses(
        &format!("{inject} fib.perf.data"),
        "ld-2.31.so was not found",
    );
}
