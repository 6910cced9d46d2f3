// SPDX-License-Identifier: MIT OR Apache-2.0

//! Every arc and count, against what the programs know that they did.

use crate::support::{Work, assert_counts, counts, text};
use oxprof_profile::Profile;

const C: [&str; 3] = [
    "gcc -O0 -no-pie",
    "gcc -O2 -D_FORTIFY_SOURCE=2",
    "clang -O2",
];
const CXX: [&str; 4] = ["g++ -O0", "g++ -O2", "clang++ -O0", "clang++ -O2"];

/// Runs `./program`, and checks its exit status, that there is no warning, and that its arcs are
/// those that it printed. Arcs to the function `uncounted` are left out.
fn check(work: &Work, arguments: &[&str], status: i32, context: &str) -> Profile {
    let output = work.oxprof(&[&["arcs", "--", "./program"], arguments].concat());
    let context = format!("{context}: {}", text(&output.stderr));
    assert_eq!(output.status.code(), Some(status), "{context}");
    let printed = text(&output.stdout);
    let profile = work.recording("oxprof.data");
    let mut own = counts([&profile]);
    own.retain(|(_, callee), _| callee != "uncounted");
    assert_counts(
        own,
        printed.lines().filter(|line| !line.starts_with('+')),
        &context,
    );
    let of_children = printed.lines().filter_map(|line| line.strip_prefix('+'));
    assert_counts(counts(&work.children()), of_children, &context);
    assert!(profile.warnings.is_empty(), "{context}");
    profile
}

fn check_builds(source: &str, compilers: &[&str], status: i32) {
    for compiler in compilers {
        let work = Work::new();
        work.build(compiler, source, "program");
        check(&work, &[], status, compiler);
    }
}

#[test]
fn recursion_inlining_and_callbacks() {
    check_builds("calls.c", &C, 7);
}

#[test]
fn threads() {
    check_builds("threads.c", &C, 0);
}

#[test]
fn threads_that_are_cancelled_inside_a_hook() {
    check_builds("cancel.c", &C, 0);
}

#[test]
fn signal_handlers() {
    check_builds("signals.c", &C, 0);
}

#[test]
fn long_jumps() {
    check_builds("jumps.c", &C, 0);
}

#[test]
fn coroutines() {
    check_builds("contexts.c", &C, 0);
}

#[test]
fn an_instrumented_malloc() {
    check_builds(
        "malloc.c",
        &["gcc -O0 -fno-builtin", "clang -O2 -fno-builtin"],
        0,
    );
}

#[test]
fn exceptions() {
    check_builds("exceptions.cc", &CXX, 0);
}

#[test]
fn exceptions_among_inlined_functions() {
    check_builds("inlined_throw.cc", &CXX, 0);
}

#[test]
fn exceptions_that_no_library_sees_are_followed_and_reported() {
    let work = Work::new();
    work.build(
        "clang++ -O2 -static-libstdc++ -static-libgcc",
        "exceptions.cc",
        "program",
    );
    let output = work.oxprof(&["arcs", "./program"]);
    assert_counts(
        counts([&work.recording("oxprof.data")]),
        text(&output.stdout).lines(),
        "",
    );
    assert!(text(&output.stderr).contains("may have the wrong caller"));
}

#[test]
fn each_child_has_its_own_file_and_exec_keeps_the_parents() {
    let work = Work::with("forks.c");
    let profile = check(&work, &[], 0, "");
    assert_eq!(profile.processes.len(), 2);
    let children = work.children();
    assert_eq!(children.len(), 2);
    for child in children {
        let process = &child.processes.rows()[0];
        assert_eq!(process.parent, Some(profile.processes.rows()[0].pid));
        assert!(work.path(&format!("oxprof.data.{}", process.pid)).exists());
    }
}

#[test]
fn any_end_keeps_the_counts_and_times_the_open_calls() {
    let work = Work::with("ends.c");
    for signal in [
        0,
        libc::SIGKILL,
        libc::SIGSEGV,
        libc::SIGABRT,
        libc::SIGTERM,
    ] {
        let status = if signal == 0 { 5 } else { 128 + signal };
        let profile = check(&work, &[&signal.to_string()], status, "");
        let die = crate::support::arc(&profile, "outer", "die");
        assert!(die.self_cost >= 49_000_000, "{signal}: {die:?}");
        assert!(
            crate::support::arc(&profile, "-", "main").total_cost
                >= die.total_cost.max(die.self_cost)
        );
    }
}

#[test]
fn libraries_that_take_each_others_place() {
    for build_id in ["sha1", "none"] {
        let work = Work::with("plugins.c");
        for name in ["red", "tan", "sky"] {
            let compiler = format!("gcc -O2 -shared -fPIC -DNAME={name} -Wl,--build-id={build_id}");
            work.build(&compiler, "plugin.c", &format!("{name}.so"));
        }
        check(&work, &[], 0, build_id);
    }
}

#[test]
fn a_program_that_is_rebuilt_during_the_run_keeps_its_names() {
    let work = Work::with("jumps.c");
    work.build("gcc -O2", "calls.c", "other");
    let output = work.oxprof(&["arcs", "sh", "-c", "./program && cat other >program"]);
    assert_counts(
        counts([&work.recording("oxprof.data")]),
        text(&output.stdout).lines(),
        "",
    );
}
