// SPDX-License-Identifier: MIT OR Apache-2.0

//! How a case of `stock_names.rs` or `icount_names.rs` is run and judged.
//!
//! A case is a shell script in which the variants alpha and omega take turns; see
//! [`oxprof_e2e::truth`]. No sample may get a wrong name, and at least 99% must be named. With
//! `OXPROF_PEER` set, each case also runs under perf, and with `--backend perf`, where samples may
//! stay unnamed. `bench/names` makes a table of that. The value `perf-events` leaves out perf.
//!
//! The slowest cases take more turns if `$FULL` is 1, which it is when `OXPROF_SOAK` is set.

use oxprof_e2e::truth::{Setting, Verdict, oxprof_samples, perf_samples};
use oxprof_e2e::{Scratch, percent, repeat_until};

/// An emulated arm64 is so slow that copies of stacks would use up the driver's time budget, and the callers
/// of a short case would be cut off.
const RECORD: &str = if cfg!(target_arch = "aarch64") {
    "oxprof record -e timer --call-graph fp"
} else {
    "oxprof record -e timer"
};

/// Runs `each` ten times, with `$v` as alpha and omega in turn.
macro_rules! in_turn {
    ($each:literal) => {
        concat!(
            "for v in $(yes alpha omega | head -n 5); do ",
            $each,
            "; done"
        )
    };
}

/// Runs `script` under the command `record`, and then `afterwards`, in a new folder.
fn profile(record: &str, script: &str, afterwards: &str) -> Scratch {
    let scratch = Scratch::new();
    std::fs::write(scratch.path().join("case"), script).unwrap();
    // The programs that the case names are copied to tmpfs, where they start quickly. With a new
    // HOME, perf finds no copies of the files of earlier cases.
    let programs = [
        "turns", "static", "pie", "no-id", "lld", "mold", "far", "library",
    ];
    let programs = programs.iter().filter(|name| script.contains(*name));
    let programs = Vec::from_iter(programs.map(|name| format!(r#""$W"/{name}"#))).join(" ");
    scratch.sh(&format!(
        r#"cp -r {programs} "$OXPROF_MODULES"/test/variants/*.ko .
        FULL=$((${{OXPROF_SOAK:+1}} + 0)) HOME=$PWD TRUTH=$PWD/truth {record} -F 2000 -- sh -e case
        {afterwards}"#
    ));
    scratch
}

fn log(scratch: &Scratch) -> String {
    std::fs::read_to_string(scratch.path().join("truth")).unwrap()
}

/// Runs one case with perf events, and asserts that no name is wrong.
pub fn without_driver(setting: Setting, script: &str, afterwards: &str) -> Verdict {
    let scratch = profile("oxprof record --backend perf -e timer", script, afterwards);
    let mut verdict = Verdict::default();
    verdict.add(oxprof_samples(&scratch), &log(&scratch), setting);
    assert!(verdict.wrong.is_empty(), "{:?}", verdict.wrong[0]);
    verdict
}

/// Runs one case, and asserts that its names are right.
pub fn check(case: &str, setting: Setting, script: &str, afterwards: &str) {
    let print = |profiler, verdict: &Verdict| {
        let (total, wrong) = (verdict.total(), verdict.wrong.len());
        println!(
            "\nnames\t{case}\t{profiler}\t{total}\t{wrong}\t{}",
            verdict.unnamed
        );
    };
    let peers = std::env::var("OXPROF_PEER").ok();
    if peers.as_deref().is_some_and(|it| it != "perf-events") {
        // Following BPF programs takes perf many seconds to set up, so it does so only where it helps.
        let bpf = if case.contains("bpf") {
            ""
        } else {
            "--no-bpf-event"
        };
        let record =
            &format!("perf record -g -q {bpf} -o perf.data -e cpu-clock -k CLOCK_MONOTONIC");
        let scratch = profile(record, script, afterwards);
        let mut verdict = Verdict::default();
        verdict.add(perf_samples(&scratch), &log(&scratch), setting);
        print("perf", &verdict);
    }
    if peers.is_some() {
        print("perf-events", &without_driver(setting, script, afterwards));
    }
    let mut verdict = Verdict::default();
    repeat_until(|| {
        let scratch = profile(RECORD, script, afterwards);
        scratch.info("oxprof.data");
        verdict.add(oxprof_samples(&scratch), &log(&scratch), setting);
        verdict.total() >= 100
    });
    print("oxprof", &verdict);
    assert!(
        verdict.wrong.is_empty(),
        "{:?}",
        &verdict.wrong[..verdict.wrong.len().min(5)]
    );
    assert!(
        percent(verdict.right, verdict.total()) >= 99.0,
        "{verdict:?}"
    );
}

/// Makes a test of each `NAME: SETTING, SCRIPT;`. A second script runs after the recording.
macro_rules! cases {
    ($($name:ident: $setting:ident, $script:expr $(, $afterwards:literal)?;)*) => {$(
        #[test]
        fn $name() {
            names::check(stringify!($name), oxprof_e2e::truth::Setting::$setting, $script, concat!("" $(, $afterwards)?));
        }
    )*};
}

pub(crate) use {cases, in_turn};
