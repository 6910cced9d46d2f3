// SPDX-License-Identifier: MIT OR Apache-2.0

//! JIT code in recordings. A JVM is slow under emulation, so `make soak` has all but one of
//! its runs.

use oxprof_e2e::{Folded, Scratch, percent};
use serde_json::Value;
use std::collections::BTreeSet;

const CRUNCH: &str = "work.Hot.crunch(long, String[])";
/// One compiler, one collector thread and no shared counters start soonest.
const QUICK_JVM: &str = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData -cp $W/classes";

/// A sample in JIT code: its time, process, address and name.
type Hit = (u64, u64, u64, Option<String>);

/// The samples of `oxprof.data` whose innermost frame has no file.
fn hits(scratch: &Scratch) -> Vec<Hit> {
    scratch.info("oxprof.data");
    let dump = scratch.sh("oxprof dump --json");
    let records = dump
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    let hits = records.filter_map(|record| {
        let leaf = &record["frames"][0];
        ["[jit]", "[anon]"]
            .contains(&leaf["file"].as_str()?)
            .then(|| {
                let [time, pid] = ["time", "pid"].map(|key| record[key].as_u64().unwrap());
                let address = u64::from_str_radix(&leaf["offset"].as_str().unwrap()[2..], 16);
                let name = leaf["function"]
                    .as_str()
                    .filter(|&name| name != "[ambiguous]");
                (time, pid, address.unwrap(), name.map(String::from))
            })
    });
    hits.collect()
}

/// Records the toy JIT. Returns what each sample was really in, with the name that it was given.
fn toy(arguments: &str) -> Vec<(String, Option<String>)> {
    let scratch = Scratch::new();
    let log = scratch.sh(&format!("oxprof record -F 1000 -- $W/toy-jit {arguments}"));
    let lines: Vec<Vec<_>> = log.lines().map(|line| line.split(' ').collect()).collect();
    let truth = |time: u64| {
        let mut ends = lines.iter().filter(|line| line[0] == "end");
        ends.find(|line| time <= line[2].parse().unwrap()).unwrap()[3]
    };
    let hits = hits(&scratch).into_iter();
    hits.map(|hit| (truth(hit.0).into(), hit.3)).collect()
}

#[test]
fn one_address_is_f_and_then_g() {
    for mode in ["dump", "buffered-dump", "map"] {
        let hits = toy(&format!("{mode} f:300 g:700"));
        let count = |name: &str| {
            hits.iter()
                .filter(|hit| hit.1.as_deref() == Some(name))
                .count()
        };
        let [f, g] = ["f", "g"].map(|name| percent(count(name) as u64, hits.len() as u64));
        println!("{mode}: f {f:.1}%, g {g:.1}% of {}", hits.len());
        assert!(
            hits.iter()
                .all(|hit| hit.1.as_ref().is_none_or(|name| *name == hit.0))
        );
        assert!(hits.len() > 100 && f + g >= 95.0);
        // Under emulation, a busy host takes timer ticks away, and from either of the two.
        let taken = hits.iter().filter(|hit| hit.0 == "f").count() as u64;
        assert!((f - percent(taken, hits.len() as u64)).abs() < 5.0 && (f - 30.0).abs() < 15.0);
    }
}

#[test]
fn a_child_inherits_names_and_an_exec_ends_them() {
    let pairs = |steps: &str| {
        let hits = toy(steps).into_iter();
        let pairs = hits.map(|(truth, name)| format!("{truth}={}", name.unwrap_or_default()));
        Vec::from_iter(BTreeSet::from_iter(pairs)).join(" ")
    };
    assert_eq!(pairs("dump f:60 fork -:60 g:60"), "-=f f=f g=g");
    // The exec empties the child's file, perhaps before `g` was read from it.
    let pairs = pairs("dump f:60 fork g:60 exec many:1 -:60 h:60");
    let sound = ["-=", "f=f", "g=", "g=g", "h=h"];
    assert!(
        pairs.split(' ').all(|pair| sound.contains(&pair)),
        "{pairs}"
    );
    assert!(pairs.contains("-= f=f") && pairs.contains("h=h"), "{pairs}");
}

#[test]
fn two_containers_never_mix() {
    for mode in ["dump", "map"] {
        let scratch = Scratch::new();
        // Each stays until the other is done, as a container's files go with it.
        scratch.sh(&format!(
            r#"cp $W/toy-jit left; cp $W/toy-jit right
            oxprof record -F 1000 -- sh -c 'for side in left right; do
                {{ until [ -s left.end ] && [ -s right.end ]; do sleep 0.2; done; sleep 0.6; }} |
                unshare -mpf sh -c "mount -t tmpfs tmp /tmp; cd /tmp
                    exec $PWD/$side {mode} in_$side:300 wait" | grep --line-buffered end >$side.end &
            done; wait'
            grep -q '^end 1 ' left.end && grep -q '^end 1 ' right.end"#
        ));
        let stacks = scratch.folded("oxprof.data");
        for (side, other) in [("left", "right"), ("right", "left")] {
            let named =
                |name: &str| stacks.count(|it| it[0] == side && it.contains(&format!("in_{name}")));
            assert!(named(side) > 30 && named(other) == 0, "{stacks:?}");
        }
        assert!(hits(&scratch).iter().all(|hit| hit.3.is_some()));
    }
}

#[test]
fn the_map_of_another_user_is_refused() {
    let scratch = Scratch::new();
    let report = scratch.sh(
        r#"oxprof record -F 1000 -- sh -c 'map=/tmp/perf-$$.map; echo 10000000 99 planted >$map
            chown 12345 $map; exec $W/toy-jit map -:100' >/dev/null; oxprof report 2>&1"#,
    );
    assert!(report.contains("belongs to user 12345"), "{report}");
    assert_eq!(scratch.folded("oxprof.data").through(&["planted"]), 0);
}

#[test]
fn node_has_names() {
    let scratch = Scratch::new();
    let stacks = scratch.record("-g -F 250 -- node --perf-basic-prof $W/hot.js 1500");
    let is_fibonacci = |frame: &String| frame.starts_with("JS:fibonacci ");
    assert!(
        stacks.count(|it| it.iter().filter(|it| is_fibonacci(it)).count() > 5) > 20,
        "{stacks:?}"
    );
    assert_named(&scratch, "node");
}

#[track_caller]
fn assert_named(scratch: &Scratch, what: &str) {
    let hits = hits(scratch);
    let named = hits.iter().filter(|hit| hit.3.is_some()).count() as u64;
    println!(
        "{what}: {named} of {} samples in JIT code are named",
        hits.len()
    );
    assert!(percent(named, hits.len() as u64) >= 95.0);
}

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
#[ignore = "slow"]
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
#[ignore = "slow"]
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
#[ignore = "slow"]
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
#[ignore = "slow"]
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
#[ignore = "slow"]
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
            (turn[0].parse().unwrap()..turn[1].parse().unwrap()).contains(&time)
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
            // Or it is a stub, whose name has no class.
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
#[ignore = "needs $OXPROF_PYTHON, a Python 3.13 or later that was built with frame pointers"]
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
