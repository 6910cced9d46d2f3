// SPDX-License-Identifier: MIT OR Apache-2.0

//! What the command says and leaves behind when things go wrong.

use crate::support::{OXPROF, Work, arc, library, succeed, text};
use std::io::{BufRead, BufReader};
use std::process::{Output, Stdio};

#[track_caller]
fn assert_refused(output: &Output, words: &str) {
    let message = text(&output.stderr);
    assert!(
        !output.status.success() && message.contains(words),
        "{message}"
    );
    assert_eq!(message.lines().count(), 1, "{message}");
}

#[test]
fn a_failed_run_names_its_remedy_and_keeps_the_old_recording() {
    let work = Work::new();
    std::fs::write(work.path("oxprof.data"), "old").unwrap();
    assert_refused(&work.oxprof(&["arcs", "true"]), "-finstrument-functions");
    assert_refused(&work.oxprof(&["arcs", "./absent"]), "cannot run ./absent");
    assert_refused(
        &work.oxprof(&["arcs", "-e", "cyles", "touch", "ran"]),
        "\"cyles\": no such event",
    );
    assert_refused(
        &work.oxprof(&["arcs", "-o", "absent/file", "touch", "ran"]),
        "absent",
    );
    assert_eq!(work.names(""), ["oxprof.data"]);
    assert_eq!(std::fs::read(work.path("oxprof.data")).unwrap(), b"old");
}

#[test]
fn an_event_that_perf_cannot_count_is_refused_by_name() {
    let work = Work::with("costs.c");
    for event in ["cycles", "node-prefetch-misses"] {
        let perf = work
            .command("perf")
            .args(["stat", "-e", event, "true"])
            .output()
            .unwrap();
        let output = work.oxprof(&["arcs", "-e", event, "./program"]);
        if !perf.status.success() || text(&perf.stderr).contains("not supported") {
            assert_refused(&output, &format!("cannot count {event}: "));
        } else {
            assert!(output.status.success(), "{}", text(&output.stderr));
        }
    }
}

#[test]
fn the_library_may_lie_in_a_folder_with_a_space_but_must_be_there() {
    let work = Work::with("jumps.c");
    std::fs::create_dir(work.path("my bin")).unwrap();
    let copy = work.path("my bin/oxprof");
    succeed(work.command("cp").arg(OXPROF).arg(&copy));
    assert_refused(
        &work
            .command(&copy)
            .args(["arcs", "./program"])
            .output()
            .unwrap(),
        "make install",
    );
    succeed(work.command("cp").arg(library()).arg("my bin"));
    succeed(work.command(&copy).args(["arcs", "./program"]));
    assert_eq!(
        arc(&work.recording("oxprof.data"), "main", "dive").calls,
        100
    );
}

#[test]
fn a_signal_to_the_command_ends_the_program_and_not_the_recording() {
    let work = Work::with("jumps.c");
    let mut command = work.command(OXPROF);
    command.args([
        "arcs",
        "sh",
        "-c",
        "./program >/dev/null; echo ready; exec sleep 60",
    ]);
    let mut child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    BufReader::new(child.stdout.take().unwrap())
        .read_line(&mut String::new())
        .unwrap();
    succeed(
        work.command("sh")
            .args(["-c", &format!("kill {}", child.id())]),
    );
    assert_eq!(child.wait().unwrap().code(), Some(128 + libc::SIGTERM));
    assert_eq!(
        arc(&work.recording("oxprof.data"), "main", "dive").calls,
        100
    );
}

#[test]
fn the_status_is_kept_under_a_parent_that_ignores_its_children() {
    let work = Work::with("calls.c");
    let mut command = work.command("env");
    command.args(["--ignore-signal=CHLD", OXPROF, "arcs", "./program"]);
    assert_eq!(command.output().unwrap().status.code(), Some(7));
}

#[test]
fn calls_that_find_no_room_are_counted_as_lost() {
    let work = Work::with("threads.c");
    let output = work.oxprof(&["arcs", "bash", "-c", "ulimit -f 64; ./program"]);
    assert!(output.status.success());
    let made = text(&output.stdout);
    let made = made
        .lines()
        .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap());
    let profile = work.recording("oxprof.data");
    let lost = made.sum::<u64>() - profile.arcs.iter().map(|arc| arc.calls).sum::<u64>();
    assert!(
        profile.warnings[0].starts_with(&format!("{lost} calls were not counted")),
        "{:?}",
        profile.warnings
    );
}

#[test]
fn a_sanitized_program_runs() {
    let work = Work::new();
    work.build("gcc -O1 -fsanitize=address", "jumps.c", "program");
    succeed(
        work.command(OXPROF)
            .env("ASAN_OPTIONS", "detect_leaks=0")
            .args(["arcs", "./program"]),
    );
    assert_eq!(
        arc(&work.recording("oxprof.data"), "dive", "bulky").calls,
        100
    );
}
