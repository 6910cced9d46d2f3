// SPDX-License-Identifier: MIT OR Apache-2.0

//! JIT code whose names depend on when it ran: the toy JIT of `workloads/toy-jit.c`, and perf maps,
//! whose lines the recorder dates by when it finds them.

mod jit;

use jit::{assert_named, hits};
use oxprof_e2e::{Scratch, percent};
use std::collections::BTreeSet;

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
        let taken = hits.iter().filter(|hit| hit.0 == "f").count() as u64;
        let truth = percent(taken, hits.len() as u64);
        assert!(
            (f - truth).abs() < 5.0 && (truth - 30.0).abs() < 1.0,
            "{truth}"
        );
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
        // Each container stays until both have run, because its /tmp vanishes when it ends.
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

/// Here an interrupt can come at any instruction, so many samples are in prologues and epilogues.
/// Interpreted functions would have no names, so all are compiled.
#[test]
fn node_has_every_caller() {
    let scratch = Scratch::new();
    scratch
        .record("-- node --perf-basic-prof --always-sparkplug --no-turbo-inlining $W/chain.js 300");
    jit::assert_chain(&scratch, "JS:", 80);
}

/// Baseline code calls a helper to set up its frame, and most stacks in that helper are cut.
#[test]
fn nodes_baseline_code_lacks_no_caller_unmarked() {
    let scratch = Scratch::new();
    scratch.record("-- node --perf-basic-prof --always-sparkplug --no-opt $W/chain.js 300");
    jit::assert_chain(&scratch, "JS:", 50);
}
