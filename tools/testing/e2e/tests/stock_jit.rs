// SPDX-License-Identifier: MIT OR Apache-2.0

//! JVMs, node and Python in recordings. A JVM is slow under emulation, so `make test` runs only the
//! two most important tests of it, and leaves the others to `make soak`.

mod jit;

use jit::{assert_named, hits};
use oxprof_e2e::truth::TIME_STEP;
use oxprof_e2e::{Folded, Scratch, percent};
use std::collections::BTreeSet;

const CRUNCH: &str = "work.Hot.crunch(long, String[])";
/// A JVM starts soonest with one compiler, one collector thread and no file of counters.
const QUICK_JVM: &str = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData -cp $W/classes";

/// Whether Java calls native code that calls the kernel, in one stack.
fn has_all_three(stacks: &Folded) -> bool {
    let order = ["work.Hot.round(", "readBytes", "vfs_read"];
    0 < stacks.count(|stack| {
        let mut frames = stack.iter();
        order
            .iter()
            .all(|name| frames.any(|frame| frame.starts_with(name)))
    })
}

#[test]
fn a_java_command_needs_no_further_step() {
    let scratch = Scratch::new();
    let stacks = scratch.record(&format!("-g -F 250 -- java {QUICK_JVM} work.Hot 2000"));
    assert!(has_all_three(&stacks), "{stacks:?}");
    assert_named(&scratch, "java");
    assert_eq!(
        scratch.sh("find /run/oxprof/tmp/upper -path '*/oxprof-*/jit-*'"),
        ""
    );

    let graph = scratch.sh("oxprof export --format flamegraph");
    assert!(
        [CRUNCH, "readBytes", "vfs_read"]
            .iter()
            .all(|name| graph.contains(name))
    );
    let listing = scratch.sh("oxprof annotate --source-dir $W/classes Hot.crunch");
    println!("{listing}");
    let line = listing.lines().find(|line| line.contains("// the call"));
    assert!(line.is_some_and(|line| line.contains('%')), "{listing}");
    std::fs::write("java.svg", graph).unwrap();
}

#[test]
#[ignore = "slow; make soak runs it"]
fn tables_lead_through_node_and_a_jvm() {
    let scratch = Scratch::new();
    let record = |command: &str| scratch.record(&format!("--call-graph table -F 250 -- {command}"));
    let node = record("node --perf-basic-prof $W/hot.js 1500");
    assert_reached_from(&node, "JS:fibonacci ", "__libc_start_main");
    assert_named(&scratch, "node with tables");
    let java = record(&format!("java {QUICK_JVM} work.Hot 3000"));
    assert_reached_from(&java, "work.Hot.", "JavaCalls::call_helper");
    assert!(has_all_three(&java), "{java:?}");
    assert_named(&scratch, "java with tables");
}

/// Asserts that nearly all the stacks that have the generated code `inner` lead on to `outer`.
#[track_caller]
fn assert_reached_from(stacks: &Folded, inner: &str, outer: &str) {
    let has = |stack: &[String], name| stack.iter().any(|frame| frame.starts_with(name));
    let all = stacks.count(|stack| has(stack, inner));
    let reached = stacks.count(|stack| has(stack, inner) && has(stack, outer));
    println!("{reached} of {all} stacks lead from {inner} to {outer}");
    assert!(all > 50 && percent(reached, all) >= 95.0, "{stacks:?}");
}

#[test]
#[ignore = "slow; make soak runs it"]
fn the_other_flag_of_node_and_none() {
    let scratch = Scratch::new();
    scratch.record("-g -F 250 -- node --perf-prof $W/hot.js 1500");
    assert_named(&scratch, "node --perf-prof");
    scratch.record("-F 250 -- node $W/hot.js 1000");
    assert!(
        scratch
            .sh("oxprof report 2>&1")
            .contains("--perf-basic-prof")
    );
}

#[test]
#[ignore = "slow; make soak runs it"]
fn another_users_jvm_in_a_container_is_attached_to() {
    let scratch = Scratch::new();
    scratch.sh(&format!(
        r#"unshare -mpf --kill-child --mount-proc sh -c "mount -t tmpfs tmp /tmp; mount -t tmpfs run /run
            cp -r $W/classes /tmp; exec setpriv --reuid 12345 --regid 12345 --clear-groups \
            java -XX:+PreserveFramePointer {QUICK_JVM} -cp /tmp/classes work.Hot 99000" >log &
        until grep -q warm log; do kill -0 $!; sleep 0.5; done
        pid=$(tr -d ' ' </proc/$!/task/$!/children)
        trap 'kill -9 $pid' EXIT
        oxprof record -g -F 250 -p $pid --duration 3s >&2
        ! ls /proc/$pid/root/tmp | grep oxprof"#
    ));
    assert!(has_all_three(&scratch.folded("oxprof.data")));
    assert_named(&scratch, "attached");
}

#[test]
#[ignore = "slow; make soak runs it"]
fn a_jvm_behind_a_script_is_attached_to_unless_that_is_turned_off() {
    let scratch = Scratch::new();
    let java = format!("java {QUICK_JVM} work.Hot 4000");
    assert!(
        scratch
            .record(&format!("-F 250 -- sh -c '{java}'"))
            .through(&[CRUNCH])
            > 20
    );
    assert_eq!(
        scratch
            .record(&format!("-F 250 --no-java-agent -- {java}"))
            .through(&[CRUNCH]),
        0
    );
    assert!(scratch.sh("oxprof report 2>&1").contains("-agentpath"));
}

#[test]
fn a_jvm_that_reuses_addresses_gets_no_wrong_name() {
    let scratch = Scratch::new();
    let log = scratch.sh(&format!(
        "oxprof record -F 1000 -- java {QUICK_JVM} -XX:ReservedCodeCacheSize=8m \
         -XX:+IgnoreUnrecognizedVMOptions -XX:SweeperThreshold=0 work.Reuse 50 500"
    ));
    let turns: Vec<Vec<_>> = log.lines().map(|line| line.split(' ').collect()).collect();
    let (mut total, mut named, mut owners) = (0, 0, BTreeSet::new());
    for (time, _, address, name) in hits(&scratch) {
        let is_now = |turn: &&Vec<&str>| {
            time >= turn[0].parse().unwrap() && time + TIME_STEP <= turn[1].parse().unwrap()
        };
        let Some(turn) = turns.iter().find(is_now) else {
            continue;
        };
        total += 1;
        let Some(name) = name else { continue };
        named += 1;
        if name == format!("{}.applyAsLong(long)", turn[2]) {
            owners.insert((address / 512, name));
        } else {
            // The only other code in a turn is the caller, the clock, and stubs, whose names have
            // no class.
            let is_around = name.starts_with("work.Reuse.run(") || name.contains(".nanoTime(");
            assert!(
                is_around || !name.contains('.'),
                "{name} during {}",
                turn[2]
            );
        }
    }
    let places: BTreeSet<_> = owners.iter().map(|owner| owner.0).collect();
    println!(
        "{named} of {total} named; {} methods in {} places",
        owners.len(),
        places.len()
    );
    assert!(
        owners.len() > places.len() + 10,
        "too few addresses were reused"
    );
    assert!(percent(named, total) >= 95.0);
}

#[test]
#[cfg_attr(
    not(has_python),
    ignore = "needs OXPROF_PYTHON, a Python 3.13 or later with frame pointers"
)]
fn python_has_names() {
    let program = "def inner():\n  for i in range(9999): pass\ndef outer():\n  for i in range(999): inner()\nouter()";
    for flag in ["perf", "perf_jit"] {
        let arguments = format!(r#"-g -F 250 -- "$OXPROF_PYTHON" -S -X {flag} -c '{program}'"#);
        let stacks = Scratch::new().record(&arguments);
        let both = stacks.count(|stack| {
            let mut frames = stack.iter();
            ["py::outer:", "py::inner:"]
                .iter()
                .all(|name| frames.any(|it| it.starts_with(name)))
        });
        println!(
            "-X {flag}: {both} of {} samples are in outer and inner",
            stacks.total()
        );
        assert!(both > 50, "{stacks:?}");
    }
}

#[test]
#[ignore = "slow; make soak runs it"]
fn a_jvm_that_runs_as_another_user_has_names_in_a_recording_of_the_machine() {
    let scratch = Scratch::new();
    scratch.sh("chmod 755 .; cp -r $W/classes .");
    let java = format!("java {QUICK_JVM} -cp classes work.Hot 12000");
    let stacks = scratch.record(&format!("-a -g -F 250 --user nobody -- {java}"));
    assert!(has_all_three(&stacks), "{stacks:?}");
}

#[test]
fn code_in_shared_memory_is_named_from_the_perf_map() {
    let stacks =
        Scratch::new().record("-e timer -- $W/run-until sample_received 1500 $W/shared-jit");
    let kinds = ["memfd", "deleted_file", "shared_memory", "system_v_segment"];
    for kind in kinds.map(|kind| format!("in_{kind}")) {
        let named = stacks.count(|stack| stack.last().unwrap().starts_with(&kind));
        assert!(named > 150, "{kind}: {stacks:?}");
    }
}

#[test]
#[ignore = "slow; make soak runs it"]
fn java_has_every_caller() {
    let scratch = Scratch::new();
    scratch
        .record("-F 499 -- java -XX:-Inline -XX:-TieredCompilation -cp $W/classes work.Chain 5000");
    jit::assert_chain(&scratch, "work.Chain.", 90);
}
