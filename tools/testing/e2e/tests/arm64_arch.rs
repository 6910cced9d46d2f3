// SPDX-License-Identifier: MIT OR Apache-2.0

//! arm64: the timer, the cycle counter that QEMU emulates, and stacks.

mod arch;

use oxprof_e2e::stream::{Sample, Stream};
use oxprof_e2e::{Scratch, assert_split, driver, percent};

/// The nanoseconds for which counter 0 was enabled, and was running.
fn times(stream: &Stream) -> (u64, u64) {
    let (_, _, words) = stream
        .others
        .iter()
        .find(|it| (it.0, it.1) == (14, 0))
        .unwrap();
    (words[0], words[1])
}

#[test]
fn cycles_find_70_20_10() {
    let scratch = Scratch::new();
    assert_split(&scratch.record(
        "-e cycles -F 2000 --call-graph fp -- $W/run-until sample_received 5000 $W/split 600",
    ));
    // Each sample must have come from an interrupt of the PMU.
    let interrupts = scratch.sh("grep arm-pmu /proc/interrupts");
    let interrupts: u64 = interrupts
        .split_whitespace()
        .filter_map(|it| it.parse::<u64>().ok())
        .sum();
    assert!(interrupts >= scratch.info("oxprof.data")["taken"].as_u64().unwrap());
}

#[test]
fn broken_stacks_are_cut_and_counted() {
    arch::assert_frames("frames");
}

#[test]
fn kernel_stacks_lead_into_user_stacks_and_events_stay_apart() {
    let scratch = Scratch::new();
    // QEMU often notices an overflow only as the mode changes, so where samples land proves little.
    let record = |command: &str| {
        scratch.sh(&format!(
            "oxprof record -e cycles:u,cycles:k -F 400 --call-graph fp -- {command}"
        ));
        let samples = arch::dump(&scratch);
        let kernel = samples.iter().filter(|it| it["event"] == "cycles:k");
        let share = percent(kernel.count() as u64, samples.len() as u64);
        println!("{command}: {share:.1}% cycles:k");
        (samples, share)
    };
    assert!(record("$W/run-until sample_received 400 $W/split 600").1 < 40.0);
    let (samples, share) =
        record("$W/run-until sample_received 600 dd if=/dev/zero of=/dev/null bs=256k");
    assert!(share > 70.0);

    let chains = Vec::from_iter(
        samples
            .iter()
            .map(arch::chain)
            .filter(|it| it.contains(" vfs_read ")),
    );
    let is_right = |chain: &&String| {
        let (_, user) = chain
            .split_once(" el0_svc el0t_64_sync_handler el0t_64_sync ")
            .unwrap_or_default();
        user.split(' ').count() > 3 && !chain.contains("armpmu_dispatch_irq")
    };
    let right = chains.iter().filter(is_right).count();
    assert!(
        right > 50 && percent(right as u64, chains.len() as u64) > 95.0,
        "{chains:#?}"
    );
}

#[test]
fn the_default_is_cycles_and_a_missing_event_is_named() {
    let scratch = Scratch::new();
    scratch.sh("oxprof record -- $W/split 0.1");
    assert_eq!(scratch.info("oxprof.data")["events"][0]["name"], "cycles");
    let list = scratch.sh("oxprof list");
    assert!(
        list.contains("cycles") && !list.contains("cache-misses"),
        "{list}"
    );
    let output = scratch.output("oxprof record -e cache-misses -- true");
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(message.contains("cannot sample cache-misses"), "{message}");
}

#[test]
fn a_counter_comes_back_with_its_cpu() {
    driver::fresh(&[]);
    arch::set_counter(0, 1, 0, 1_000_000);
    let stream = driver::capture(|| {
        Scratch::new().sh(
            "cd /sys/devices/system/cpu/cpu1; echo 0 >online; echo 1 >online
            sleep 0.5; taskset 2 $W/run-until cpu1/sample_received 200 $W/split 600",
        );
    });
    let is_after = |it: &&Sample| (it.cpu, it.event, &it.process_name[..]) == (1, 0, "split");
    assert!(stream.samples.iter().filter(is_after).count() > 20);
    let (enabled, running) = times(&stream);
    assert!(
        enabled > 1_000_000_000 && running <= enabled,
        "{running} of {enabled}"
    );
}

#[test]
fn throttled_time_does_not_count_as_running() {
    let scratch = Scratch::new();
    arch::limit_samples(500, 0);
    driver::fresh(&[]);
    arch::set_counter(0, 1, 0, 200_000);
    let stream = driver::capture(|| drop(scratch.sh("$W/split 1 2")));
    arch::limit_samples(100_000, 0);
    let (enabled, running) = times(&stream);
    println!(
        "running for {:.1}% of {enabled} ns",
        percent(running, enabled)
    );
    assert!(percent(running, enabled) < 75.0);
}
