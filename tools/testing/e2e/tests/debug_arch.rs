// SPDX-License-Identifier: MIT OR Apache-2.0

//! Under KASAN and lockdep: NMIs in the worst places, and AVR32 on its model.

mod arch;

use arch::{Loaded, MODEL};
use oxprof_e2e::stream::{Sample, Stream};
use oxprof_e2e::{Scratch, driver};
use std::collections::HashMap;
use std::fs;

const TIMER: u8 = 8;
const IBS_OP: u8 = 10;

/// Whether this IBS sample interrupted the driver while the driver was taking a timer sample.
/// The driver's functions are recognised by the modules in their mangled names.
fn is_inside_a_timer_sample(sample: &Sample) -> bool {
    let parts = ["5timer", "7sampler", "14frame_pointers", "9backtrace"];
    let is_ours =
        |name: &str| name.ends_with("[oprofile]") && parts.iter().any(|it| name.contains(it));
    sample.event == IBS_OP && sample.kernel.first().is_some_and(|(_, name)| is_ours(name))
}

/// Checks each record against what the model put into it, and returns how many there are.
fn check_ibs_records(stream: &Stream) -> u64 {
    let (mut latest, mut count) = (HashMap::new(), 0);
    for sample in &stream.samples {
        let order = match (sample.event, &sample.attachments[..]) {
            (TIMER, []) => sample.time,
            (IBS_OP, &[head, caps, 0, address, 0, ref multiples @ ..]) => {
                assert_eq!((head, caps as u32), (32 | (10 << 8) | (14 << 24), 0xbff));
                let sequence = multiples[0] / 3;
                assert_eq!(multiples, [3, 4, 5, 6, 7].map(|it| it * sequence));
                assert_eq!(
                    sample.kernel.first().map(|it| it.0),
                    Some(address).filter(|it| it >> 63 != 0)
                );
                assert_eq!(sample.kernel.len() + sample.user.len(), 1);
                count += 1;
                sequence
            }
            _ => panic!("{sample:x?}"),
        };
        let before = latest.insert((sample.cpu, sample.event), order);
        assert!(before < Some(order), "{sample:x?}");
    }
    count
}

#[test]
fn ibs_nmis_inside_timer_samples_tear_nothing() {
    let _loaded = Loaded::pmu_model(500);
    let settings = [
        ("timer_enable", 1),
        ("timer_period", 400_000),
        ("backtrace_depth", 64),
    ];
    let more = [
        ("keep_idle", 1),
        ("ibs_op/enable", 1),
        ("buffer_size", 1 << 21),
        ("cpu_buffer_size", 1 << 16),
    ];
    settings
        .iter()
        .chain(&more)
        .for_each(|(name, value)| driver::set(name, value));
    let (scratch, mut inside) = (Scratch::new(), 0);
    for _ in 0..20 {
        fs::write(format!("{MODEL}/delivered"), "0").unwrap();
        // `capture` checks that samples and losses add up to what was taken.
        let stream = driver::capture(|| drop(scratch.sh("$W/split 2 2")));
        let delivered = fs::read_to_string(format!("{MODEL}/delivered")).unwrap();
        let delivered: u64 = delivered.trim().parse().unwrap();
        let (recorded, lost) = (
            check_ibs_records(&stream),
            stream.lost.values().sum::<u64>(),
        );
        inside += stream
            .samples
            .iter()
            .filter(|it| is_inside_a_timer_sample(it))
            .count();
        println!(
            "{delivered} NMIs, {recorded} recorded, {inside} inside; {} taken, lost: {:?}",
            stream.taken, stream.lost
        );
        assert!((recorded..=recorded + lost).contains(&delivered));
        // The NMI must never find its ring in use.
        assert_eq!(stream.lost_to(5), 0);
        if inside >= 50 {
            return;
        }
    }
    panic!("only {inside} NMIs landed inside timer samples");
}

#[test]
fn perf_events_follow_a_cpu_down_and_up() {
    let _loaded = Loaded::pmu_model(2000);
    arch::set_counter(0, 1, 0, 100_000);
    driver::set("ibs_fetch/enable", 1);
    let stream = driver::capture(|| {
        Scratch::new().sh(
            "cd /sys/devices/system/cpu/cpu1; echo 0 >online; echo 1 >online
            taskset 2 $W/run-until cpu1/sample_received 200 $W/split 600",
        );
    });
    for event in [0, 9] {
        let is_after =
            |it: &&Sample| (it.cpu, it.event, &it.process_name[..]) == (1, event, "split");
        assert!(
            stream.samples.iter().filter(is_after).count() >= 5,
            "event {event}"
        );
    }
}

#[test]
fn avr32_stacks_and_counters_on_the_model() {
    let _loaded = Loaded::avr32_model();
    let scratch = Scratch::new();
    // The harness fails the run if a KUnit test has failed, so it is enough that the suite ran.
    let log = scratch.sh("dmesg");
    let has_passed = |line: &str| line.contains("] ok ") && line.contains("avr32");
    assert!(log.lines().any(has_passed), "{log}");
    assert_eq!(
        fs::read_to_string(driver::path("cpu_type")).unwrap(),
        "avr32"
    );
    assert!(driver::path("2").exists() && !driver::path("3").exists());

    // In a step of the model, these three counters advance by 1000, 500 and 200.
    scratch.sh("oxprof record -e cycles,r5,r2 -c 1000 --depth 4 -- $W/avr32");
    let samples = arch::dump(&scratch);
    let expected = [
        "whole middle outer whole",
        "missing bad_pointer",
        "misaligned middle outer bad_pointer",
        "unreadable middle outer unreadable",
        "looped middle outer loop",
        "deep deep deep deep deep depth_limit",
        "0x90000100 0x90001000 0x90002000 whole",
        "0x90000200 0x90001000 0x90002000 bad_pointer",
    ];
    arch::assert_chains(&samples, &expected);
    assert_eq!(scratch.info("oxprof.data")["lost"], 0);
    let count = |event: &str| samples.iter().filter(|it| it["event"] == event).count();
    assert_eq!(
        [count("r5"), count("r2")],
        [count("cycles") / 2, count("cycles") / 5]
    );
    assert!(
        !scratch
            .output("oxprof record -e instructions -- true")
            .status
            .success()
    );
}
