// SPDX-License-Identifier: MIT OR Apache-2.0

//! What `oxprof record` does with time: durations, the flight recorder's window, and idleness.
//!
//! The guest has one CPU, so these tests also show that the recorder and the driver's worker keep
//! up while they share a CPU with the program.

use oxprof_e2e::{AWAIT, Scratch, assert_split, number, percent};

#[test]
fn a_second_on_one_cpu_gives_a_seconds_samples_and_loses_none() {
    let scratch = Scratch::new();
    assert_split(&scratch.record("-e timer -g -F 5000 -- $W/split 1"));
    let info = scratch.info("oxprof.data");
    let samples = ["taken", "unrelated", "idle"].map(|key| number(&info, key));
    let periods = number(&info, "duration_ns") / 200_000;
    assert!(
        samples.iter().sum::<u64>().abs_diff(periods) <= periods / 100,
        "{info}"
    );
    assert_eq!(info["lost"], 0);
}

#[test]
fn the_timer_does_not_keep_step_with_a_loop_of_its_own_period() {
    let stacks = Scratch::new().record("-e timer -F 1000 -- $W/periodic 1500");
    let [fifth, rest] = ["one_fifth", "four_fifths"].map(|name| stacks.through(&[name]));
    // 4 points are about four standard deviations.
    assert!(
        fifth + rest > 1400 && (percent(fifth, fifth + rest) - 20.0).abs() < 4.0,
        "{stacks:?}"
    );
}

#[test]
fn the_way_to_the_commands_exec_is_not_sampled() {
    // Trying all these folders takes the new process many periods.
    let scratch = Scratch::new();
    scratch
        .sh("PATH=$(seq -s: -f /%g 5000):$PATH:$W oxprof record -e timer -F 10000 -- periodic 150");
    let stacks = scratch.folded("oxprof.data");
    assert!(
        stacks.total() > 400 && stacks.count(|stack| stack[0] != "periodic") == 0,
        "{stacks:?}"
    );
    assert!(number(&scratch.info("oxprof.data"), "unrelated") > 20);
}

#[test]
fn a_running_process_and_the_whole_machine_can_be_recorded_for_a_time() {
    let scratch = Scratch::new();
    let programs =
        scratch.spawn("cp $W/split other; ./other 61 & $W/split 62 & echo $! >pid; wait");
    scratch.sh(&format!(
        "{AWAIT} await pid; until grep -q split /proc/$(cat pid)/comm; do :; done"
    ));
    for (file, arguments) in [
        ("one", "-p $(cat pid) --duration 400ms -F 1000"),
        (
            "all",
            "-a --duration 0.4 -c 1000000 --no-arguments --depth 1 -- sleep 63",
        ),
    ] {
        scratch.sh(&format!("oxprof record -o {file} {arguments}"));
        let info = scratch.info(file);
        assert!(
            (400_000_000..1_000_000_000).contains(&number(&info, "duration_ns")),
            "{info}"
        );
        assert_eq!(info["events"][0]["period"], 1_000_000);
    }
    drop(programs);
    let (one, all) = (scratch.folded("one"), scratch.folded("all"));
    assert!(
        one.total() > 50 && one.count(|stack| stack[0] != "split") == 0,
        "{one:?}"
    );
    for process in ["split", "other"] {
        let wanted = |stack: &[String]| stack == [process, "heavy_caller", "heavy"];
        assert!(all.count(wanted) > 20, "{all:?}");
    }
    let processes = |file| {
        scratch.sh(&format!(
            "oxprof dump --json -i {file} | grep '\"type\":\"process\"'"
        ))
    };
    assert!(processes("one").contains(r#"/split","62"]"#));
    assert!(!processes("all").contains(r#""arguments":[""#));
    assert_eq!(scratch.info("all")["command"], serde_json::json!(["sleep"]));
}

#[test]
fn the_flight_recorder_writes_its_last_moments_on_a_signal_and_at_the_end() {
    let scratch = Scratch::new();
    scratch.sh(&format!(r#"{AWAIT}
        for name in first second third; do cp $W/split $name; done
        oxprof record -g --keep-last 300ms -o data -- sh -ec './first 0.3
            ./second 60 & sleep 1; kill -USR2 $PPID; until [ -s data.1 ]; do sleep 0.1; done; kill $!
            exec ./third 0.7'"#));
    for (file, process) in [("data.1", "second"), ("data", "third")] {
        let stacks = scratch.folded(file);
        let count = |name| stacks.count(|stack| stack[0] == name);
        assert!(
            count(process) > 50 && stacks.through(&["heavy"]) > 20,
            "{stacks:?}"
        );
        assert_eq!(
            ["first", "second", "third"].map(count).iter().sum::<u64>(),
            count(process)
        );
        assert_eq!(scratch.partial_info(file)["duration_ns"], 300_000_000);
    }
}

#[test]
fn an_idle_recorder_is_not_woken() {
    let scratch = Scratch::new();
    let switches = scratch.sh(&format!(
        r#"{AWAIT}
        sleep 60 & sleeper=$!; sleep 0.2
        oxprof record -p $sleeper -o data 2>said & await data; sleep 0.5
        grep ctxt /proc/$!/status >before; sleep 1; grep ctxt /proc/$!/status | diff before -
        kill $sleeper; wait $!"#
    ));
    assert_eq!(switches, "");
    let info = scratch.info("data");
    assert!(
        number(&info, "recorded") < 20 && number(&info, "bytes") < 4000,
        "{info}"
    );
}

#[test]
fn idle_samples_are_stored_only_on_request() {
    let scratch = Scratch::new();
    let stored = |arguments| {
        scratch.sh(&format!("oxprof record {arguments}"));
        let dump = scratch.sh("oxprof dump --json");
        let is_idle = |line: &&str| line.contains(r#""type":"sample""#) && line.contains("swapper");
        let stored = dump.lines().filter(is_idle).count() as u64;
        (stored, number(&scratch.info("oxprof.data"), "idle"))
    };
    let (all, counted) = stored("-a --duration 300ms --idle");
    assert!(all > 50 && counted == 0, "{all} stored, {counted} counted");
    // Without --idle, only the samples that found the idle CPU handling an interrupt are stored.
    let (working, counted) = stored("-a --duration 300ms");
    assert!(
        counted > 50 && working < counted / 4,
        "{working} stored, {counted} counted"
    );
}
