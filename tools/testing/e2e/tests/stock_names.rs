// SPDX-License-Identifier: MIT OR Apache-2.0

//! No wrong name and at least 99% named, however code comes and goes.
//!
//! With `OXPROF_PEER` set, each case runs under perf as well, and `bench/names` makes a table.

use oxprof_e2e::truth::{Setting, Verdict, oxprof_samples, perf_samples};
use oxprof_e2e::{Scratch, percent};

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

fn profile(record: &str, script: &str, afterwards: &str) -> Scratch {
    let scratch = Scratch::new();
    std::fs::write(scratch.path().join("case"), script).unwrap();
    // On tmpfs, which is quick, and where perf keeps no copies of earlier cases' files.
    scratch.sh(&format!(
        r#"cp -r "$W"/turns "$W"/static "$W"/pie "$W"/no-id "$W"/lld "$W"/mold "$W"/far "$W"/library .
        cp "$OXPROF_MODULES"/test/variants/*.ko .
        HOME=$PWD TRUTH=$PWD/truth {record} -g -F 2000 -- sh -e case
        {afterwards}"#
    ));
    scratch
}

fn check(case: &str, setting: Setting, script: &str, afterwards: &str) {
    let judge = |profiler, scratch: &Scratch, samples| {
        let verdict = Verdict::of(samples, &scratch.sh("cat truth"), setting);
        let (total, wrong) = (verdict.total(), verdict.wrong.len());
        println!(
            "\nnames\t{case}\t{profiler}\t{total}\t{wrong}\t{}",
            verdict.unnamed
        );
        verdict
    };
    if std::env::var_os("OXPROF_PEER").is_some() {
        // Following BPF programs takes perf many seconds to set up, so it does so only where it helps.
        let bpf = if case.contains("bpf") {
            ""
        } else {
            "--no-bpf-event"
        };
        let record = &format!("perf record -q {bpf} -o perf.data -e cpu-clock -k CLOCK_MONOTONIC");
        let scratch = profile(record, script, afterwards);
        judge("perf", &scratch, perf_samples(&scratch));
    }
    let scratch = profile("oxprof record -e timer", script, afterwards);
    let verdict = judge("oxprof", &scratch, oxprof_samples(&scratch));
    assert!(
        verdict.wrong.is_empty(),
        "{:?}",
        &verdict.wrong[..verdict.wrong.len().min(5)]
    );
    assert!(verdict.total() >= 100, "{verdict:?}");
    assert!(
        percent(verdict.right, verdict.total()) >= 99.0,
        "{verdict:?}\n{}",
        scratch.info("oxprof.data")
    );
}

macro_rules! cases {
    ($($name:ident: $setting:ident, $script:expr $(, $afterwards:literal)?;)*) => {$(
        #[test]
        fn $name() {
            check(stringify!($name), Setting::$setting, $script, concat!("" $(, $afterwards)?));
        }
    )*};
}

cases! {
    processes_that_live_3_ms: User, "./turns spawn 2000 3 static/alpha static/omega";
    exec_at_the_same_addresses: User, "static/alpha 3 150 static/omega";
    exec_from_a_second_thread: User, "static/alpha 3 150 static/omega thread";

    dlclose: User, "./turns dlopen 400 2 library/alpha library/omega";
    dlclose_beside_mmap: User, "./turns dlopen 400 2 library/alpha library/omega mmap";
    dlclose_beside_fork: User, "./turns dlopen 400 2 library/alpha library/omega fork";
    fixed_mapping: User, "./turns fixed 400 2 library/alpha library/omega";
    fixed_mapping_beside_mmap: User, "./turns fixed 400 2 library/alpha library/omega mmap";
    fixed_mapping_beside_mprotect: User, "./turns fixed 400 2 library/alpha library/omega mprotect";
    fixed_mapping_beside_fork: User, "./turns fixed 400 2 library/alpha library/omega fork";

    deleted: User, in_turn!("cp pie/$v x; ./x 50; rm x");
    run_from_a_memfd: User, "./turns memfd 10 50 pie/alpha pie/omega";
    renamed_over: User, in_turn!("cp pie/$v new; mv new x; ./x 50");
    rewritten: User, in_turn!("cp pie/$v x; ./x 100");
    rewritten_without_build_id: User, in_turn!("cp no-id/$v x; ./x 100");
    rewritten_with_the_same_time: User, in_turn!("cp no-id/$v x; touch -d @1 x; ./x 100");
    rewritten_while_mapped: User, "./turns overwrite 10 100 library/alpha library/omega";
    rebuilt_before_the_report: User, "no-id/alpha 400", "cp no-id/omega no-id/alpha";
    really_called_deleted: User, "cp pie/omega x; cp pie/alpha 'x (deleted)'; './x (deleted)' 400";

    other_file_in_a_mount_namespace: User, "mkdir m; cp no-id/omega m/x
        unshare -m sh -ec 'mount -t tmpfs none m; cp no-id/alpha m/x; m/x 300'; m/x 300";
    overlayfs_with_a_copy_up: User, "mkdir low up work m; cp no-id/alpha low/x
        unshare -m sh -ec 'mount -t overlay -o lowerdir=low,upperdir=up,workdir=work none m
        m/x 300; cp no-id/omega m/x; m/x 300'";
    mount_gone: User, "mkdir m; mount -t tmpfs none m; cp pie/alpha m/x; m/x 400; umount m";
    pid_namespaces: Namespace, in_turn!("unshare -pfm --mount-proc pie/$v 50");

    linked_by_lld: User, "lld/alpha 200; lld/omega 200";
    linked_by_mold: User, "mold/alpha 200; mold/omega 200";
    two_executable_segments: User, "far/alpha 200; far/omega 200";
    split_debug_file: User, "objcopy --only-keep-debug pie/alpha x.debug
        objcopy --strip-all --add-gnu-debuglink=x.debug pie/alpha x; ./x 400";

    kernel_modules: Kernel, "./turns module 20 40 alpha.ko omega.ko";
    bpf_programs: Kernel, "./turns bpf 20 60 - -";
}
