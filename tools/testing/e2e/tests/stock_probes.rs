// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tracepoints and probes, and the options that choose whose samples are taken.

mod probing;

use oxprof_e2e::{AWAIT, Scratch, number};
use probing::{TRACEPOINT, by_caller, stacks_of};

const BACKENDS: [&str; 2] = ["driver", "perf"];

#[test]
fn every_hit_is_counted_under_its_caller() {
    BACKENDS.into_iter().for_each(probing::check_counts);
}

#[test]
fn a_filter_and_a_period_choose_among_the_hits() {
    let scratch = Scratch::new();
    for backend in BACKENDS {
        scratch.sh(&format!(
            "oxprof record --backend {backend} -e {TRACEPOINT} --filter 'fd == 1002' -c 10 -- taskset 1 $W/hits 300 70"
        ));
        assert_eq!(
            by_caller(&scratch.folded("oxprof.data")),
            [0, 7],
            "{backend}"
        );
    }
}

#[test]
fn a_cpu_that_comes_back_is_probed_again() {
    let scratch = Scratch::new();
    scratch.sh(&format!(
        "cpu=/sys/devices/system/cpu/cpu1/online
        oxprof record -a -e {TRACEPOINT},kprobe:cpuhp_report_idle_dead -- \
            sh -c \"echo 0 >$cpu; echo 1 >$cpu; sleep 0.3; taskset 2 $W/hits 30 7\""
    ));
    scratch.info("oxprof.data");
    assert_eq!(by_caller(&stacks_of(&scratch, TRACEPOINT)), [30, 7]);
}

#[test]
fn probes_in_the_scheduler_and_in_the_path_of_a_sample_are_accounted_for() {
    let scratch = Scratch::new();
    scratch.sh("oxprof record -a -e sched:sched_switch,kprobe:try_to_wake_up,kprobe:queue_work_on,timer -- $W/hits 20 0 1000");
    scratch.info("oxprof.data");
    let switches = stacks_of(&scratch, "sched:sched_switch");
    assert!(switches.through(&["first", "usleep"]) >= 20, "{switches:?}");
}

#[test]
fn what_cannot_be_probed_is_refused_with_a_remedy() {
    let scratch = Scratch::new();
    for (options, said) in [
        ("-e sched:sched_swich", "oxprof list"),
        ("-e kprobe:no_such_function", "oxprof list kprobe:"),
        ("-e kprobe:ktime_get_mono_fast_ns", "ktime_get_mono_fast_ns"),
        ("-e uprobe:$W/hits:absent", "has no function absent"),
        ("-e sched:sched_switch --filter 'pid =='", "prev_pid"),
    ] {
        let output = scratch.output(&format!("oxprof record {options} -- touch ran"));
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1) && error.contains(said),
            "{options}: {error}"
        );
    }
    assert_eq!(scratch.sh("ls"), "");
    assert!(
        scratch
            .sh("oxprof list sched_sw")
            .contains("sched:sched_switch")
    );
}

#[test]
fn a_scope_has_the_hits_of_its_tasks_and_no_others() {
    let scratch = Scratch::new();
    // Three processes make 1 + 2, 10 + 20 and 100 + 200 calls in each round.
    let mut script = format!(
        r#"{AWAIT} cp $W/hits .; chmod 755 .; ln -s /sys/fs/cgroup groups; mount -t cgroup2 none /sys/fs/cgroup
        echo +pids >groups/cgroup.subtree_control; mkdir -p groups/web.service/inner
        mkfifo in1 in10 in100 out; exec 4<>in1 5<>in10 6<>in100 7<>out
        ./hits 1 2 0 rounds <in1 >out & one=$!
        setpriv --reuid 4001 ./hits 10 20 0 rounds <in10 >out & ten=$!
        ./hits 100 200 0 rounds <in100 >out & hundred=$!
        trap 'kill $one $ten $hundred; wait; rmdir groups/web.service/inner groups/web.service' EXIT
        echo $hundred >groups/web.service/inner/cgroup.procs
        echo 'for it in 1 2 3; do read -r it <&7; done' >answers; . ./answers
        second=$(grep -l second /proc/$hundred/task/*/comm | cut -d/ -f5)
        round() {{ oxprof record -e {TRACEPOINT} "$@" -- sh -c 'echo >&4; echo >&5; echo >&6; . ./answers'; }}
        "#
    );
    let scopes = [
        ("-p $one,$hundred", [101, 202]),
        ("-t $second", [0, 200]),
        ("-u 4001", [10, 20]),
        ("-G web.service", [100, 200]),
    ];
    let cases = || {
        BACKENDS
            .iter()
            .flat_map(|backend| scopes.map(|it| (backend, it)))
            .enumerate()
    };
    for (index, (backend, (scope, _))) in cases() {
        script += &format!("round --backend {backend} {scope} -o {index}.data\n");
    }
    std::fs::write(scratch.path().join("script"), script).unwrap();
    scratch.sh("unshare -m bash -e script");
    for (index, (backend, (scope, counts))) in cases() {
        let file = format!("{index}.data");
        assert_eq!(
            by_caller(&scratch.folded(&file)),
            counts,
            "{backend} {scope}"
        );
        if scope.starts_with("-p") {
            let stacks = scratch.folded(&format!("{file} --cgroup web.service"));
            assert_eq!(by_caller(&stacks), [100, 200], "{backend}");
        }
    }
}

#[test]
fn a_delay_leaves_out_the_start_of_a_command() {
    let scratch = Scratch::new();
    for backend in BACKENDS {
        scratch.sh(&format!(
            "oxprof record --backend {backend} -e {TRACEPOINT} -D 1500 -- sh -c '$W/hits 5 0; sleep 1.6; $W/hits 0 9'"
        ));
        assert_eq!(
            by_caller(&scratch.folded("oxprof.data")),
            [0, 9],
            "{backend}"
        );
    }
}

#[test]
fn the_timer_keeps_to_user_or_kernel_code() {
    let scratch = Scratch::new();
    for (modifier, is_kernel) in [("u", false), ("k", true)] {
        let dump = scratch.sh(&format!(
            "oxprof record -e timer:{modifier} -- $W/run-until sample_received 20 $W/hits 999999999 0
            oxprof dump --json"
        ));
        let samples = dump
            .lines()
            .map(|it| serde_json::from_str::<serde_json::Value>(it).unwrap());
        let leaves = Vec::from_iter(samples.filter_map(|it| it["frames"][0]["kernel"].as_bool()));
        assert!(
            !leaves.is_empty() && leaves.iter().all(|&it| it == is_kernel),
            "{modifier}: {leaves:?}"
        );
        assert_eq!(
            number(&scratch.info("oxprof.data"), "recorded"),
            leaves.len() as u64
        );
    }
}
