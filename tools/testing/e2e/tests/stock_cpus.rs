// SPDX-License-Identifier: MIT OR Apache-2.0

//! Which CPUs are sampled, and what else runs on them: real-time tasks, modules and virtual machines.

mod arch;

use oxprof_e2e::driver::{fresh, get, path, try_set};
use oxprof_e2e::{Scratch, percent};
use std::fs;

/// How often the driver's timer has interrupted `cpu` in the latest run.
fn interrupts(cpu: u32) -> u64 {
    let counts =
        ["received", "idle", "unrelated"].map(|it| get(&format!("stats/cpu{cpu}/sample_{it}")));
    counts.iter().sum()
}

/// The CPUs of the samples in `oxprof.data` whose function is `heavy`.
fn cpus_of_work(scratch: &Scratch) -> String {
    scratch.sh(r#"oxprof dump --json | jq 'select(.frames[0]?.function == "heavy") | .cpu' | sort -u | xargs"#)
}

#[test]
fn the_control_file_takes_lists_and_forgets_them_with_the_stream() {
    fresh(&[]);
    let list = || fs::read_to_string(path("cpus")).unwrap();
    assert_eq!(list(), "0-1\n");
    for wrong in ["\n", "2", "1-0", "one"] {
        assert!(try_set("cpus", wrong).is_err(), "{wrong}");
    }
    try_set("cpus", "1\n").unwrap();
    let stream = oxprof_e2e::driver::start();
    assert_eq!(
        try_set("cpus", 0).unwrap_err().raw_os_error(),
        Some(libc::EBUSY)
    );
    assert_eq!(list(), "1\n");
    drop(stream);
    assert_eq!(list(), "0-1\n");
}

#[test]
fn only_chosen_cpus_are_sampled_but_execs_count_from_any() {
    let scratch = Scratch::new();
    // The program is started on CPU 0, and moved to CPU 1 afterwards.
    let job =
        "taskset 1 sh -c '$W/split 600.25 & until grep -q split /proc/$!/comm; do sleep 0.05; done
        sleep 0.1; taskset -p 2 $! >/dev/null; sleep 0.5; kill $!'";
    for backend in ["perf", "driver"] {
        scratch.sh(&format!("oxprof record --backend {backend} -C 1 -- {job}"));
        assert_eq!(cpus_of_work(&scratch), "1\n", "{backend}");
    }
    scratch.info("oxprof.data");
    assert!(interrupts(0) == 0 && interrupts(1) > 0);
    assert!(
        scratch
            .sh("oxprof report --by process --json")
            .contains("600.25")
    );
    for (options, remedy) in [("-C 2", "online are 0-1"), ("-C 0 -e wall", "leave out -C")] {
        let said = scratch.sh(&format!("! oxprof record {options} -- true 2>&1"));
        assert!(said.contains(remedy), "{said}");
    }
}

#[test]
fn a_pinned_command_leaves_other_cpus_alone_until_it_goes_there() {
    let scratch = Scratch::new();
    let work = |cpu| format!("$W/run-until cpu{cpu}/sample_received 300 $W/split 600");
    scratch.sh(&format!("taskset 1 oxprof record -- {}", work(0)));
    assert_eq!(interrupts(1), 0);

    // A wrapper's CPUs are sampled only until it has pinned the command.
    let idle = "cat /dev/oprofile/stats/cpu1/sample_idle /dev/oprofile/stats/cpu1/sample_unrelated | xargs";
    let counts = scratch.sh(&format!(
        "oxprof record -- taskset 1 sh -c '{0}; {idle}; {0}; {idle}'",
        work(0)
    ));
    let counts = Vec::from_iter(counts.lines());
    assert_eq!(counts[0], counts[1]);

    scratch.sh(&format!(
        "taskset 1 oxprof record -- sh -c 'taskset 2 {}'",
        work(1)
    ));
    let info = scratch.info("oxprof.data");
    assert!(
        cpus_of_work(&scratch) == "1\n" && info["overruns"].as_u64() > Some(0),
        "{info}"
    );
}

#[test]
fn start_and_stop_do_not_wait_for_a_real_time_task() {
    // Without its fair server, no ordinary thread ever runs on CPU 1. On PREEMPT_RT, nor does the thread that
    // would pass on a wake-up from an NMI.
    let _loaded = arch::Loaded::pmu_model(2000);
    Scratch::new().sh(
        "server=/sys/kernel/debug/sched/fair_server/cpu1/runtime; runtime=$(cat $server)
        trap 'kill -9 $spinner; echo $runtime >$server' EXIT
        taskset -p 1 $$; cp $W/split spin; echo 0 >$server
        taskset 2 chrt -f 1 ./spin 600 & spinner=$!
        until grep -q spin /proc/$spinner/comm; do sleep 0.1; done
        for event in timer cycles; do
            timeout -s KILL 60 oxprof record -e $event -a -- $W/run-until cpu1/sample_received 100
            oxprof report --process spin | grep -q heavy
        done",
    );
}

#[test]
fn no_interrupt_looks_up_the_symbols_of_a_module() {
    // The guest's /tmp is an overlay, whose code is a module's.
    let scratch = Scratch::new();
    let lookups = scratch.sh(
        r#"tracing=/sys/kernel/debug/tracing; echo p:lookup module_address_lookup >$tracing/kprobe_events
        echo 1 >$tracing/events/kprobes/lookup/enable
        oxprof record -- $W/run-until sample_received 1000 dd if=/dev/zero of=/tmp/zero bs=1
        echo 0 >$tracing/events/kprobes/lookup/enable
        awk '/ lookup:/ { print $(NF - 3) ~ /^..[hH]/ ? "interrupt" : "task" }' $tracing/trace | sort -u
        echo >$tracing/trace; echo >$tracing/kprobe_events; rm /tmp/zero"#,
    );
    assert_eq!(lookups, "task\n");
    assert!(scratch.folded("oxprof.data").through(&["ovl_write_iter"]) > 50);
}

#[test]
fn the_time_of_a_virtual_machine_is_called_guest() {
    let scratch = Scratch::new();
    scratch.sh(r#"modprobe -d "$OXPROF_KERNEL" kvm_amd || modprobe -d "$OXPROF_KERNEL" kvm_intel"#);
    for options in ["", "-e wall", "--backend perf"] {
        scratch.sh(&format!("oxprof record {options} -- $W/kvm-guest 1"));
        let stacks = scratch.folded("oxprof.data");
        let guest = stacks.count(|stack| stack.contains(&"[guest]".into()));
        let exits = stacks.count(|stack| stack.last().unwrap().contains("vcpu_"));
        assert!(
            guest > 50 && percent(exits, guest) < 10.0,
            "{options}: {stacks:?}"
        );
    }
}

#[test]
fn only_root_can_watch_the_counts_of_a_cpu() {
    let read = "setpriv --reuid 65534 --regid 65534 --clear-groups cat /dev/oprofile/stats";
    Scratch::new().sh(&format!(
        "{read}/notice_lost; ! {read}/cpu0/sample_received"
    ));
}
