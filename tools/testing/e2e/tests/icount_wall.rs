// SPDX-License-Identifier: MIT OR Apache-2.0

//! The wall clock beside the clocks of the programs that it samples.

mod waiting;

use oxprof_e2e::Scratch;
use std::collections::BTreeMap;
use waiting::times;

#[test]
fn very_many_short_waits_add_up_to_a_life() {
    waiting::check_short_waits("pipe", 50_000);
}

#[test]
fn a_server_has_its_own_figures_and_leads_with_its_lock() {
    let scratch = Scratch::new();
    let said = scratch.sh(
        "modprobe -d $OXPROF_KERNEL null_blk irqmode=2 completion_nsec=3000000; trap 'rmmod null_blk' EXIT
        oxprof record -e wall -F 1999 -- $W/server /dev/nullb0 4000",
    );
    let own = said.lines().map(|line| line.split_once(' ').unwrap());
    let own = BTreeMap::from_iter(own.map(|(name, time)| (name, time.parse::<f64>().unwrap())));
    waiting::length(&scratch);
    for (name, filter) in [
        ("take_lock", "--through take_lock"),
        ("sync_journal", "--through sync_journal"),
        ("rest", "--through rest"),
        ("running", "--state running"),
        ("runnable", "--state runnable"),
        ("alive", ""),
    ] {
        let time: u64 = times(&scratch, &format!("--thread worker {filter}"))
            .iter()
            .sum();
        println!("{name}: {time} ns, and {} by its own clock", own[name]);
        assert!(
            (time as f64 / own[name] - 1.0).abs() < 0.05,
            "{name}: {time}, {own:?}"
        );
    }
    assert!(!times(&scratch, "--through sync_journal --state uninterruptible").is_empty());

    let screen = scratch.sh("oxprof report");
    println!("{screen}");
    let after = |text| screen.split_once(text).unwrap().1;
    let first = after("Waiting in\n").lines().next().unwrap();
    assert!(first.contains("sleeping") && first.contains("take_lock > pthread_mutex_lock"));
    assert!(screen.contains("Left out: 5 threads") && screen.contains("await_request > pause"));

    let range = after("see --time ").split_whitespace().next().unwrap();
    let stalled = |filter: &str| times(&scratch, &format!("--through stall {filter}"))[0];
    let (from, to) = range.split_once("..").unwrap();
    let length = to.parse::<f64>().unwrap() - from.parse::<f64>().unwrap();
    assert!(length < 0.51 && stalled(&format!("--time {range}")) > stalled("") * 3 / 4);

    let wakers = scratch.sh("oxprof report --wakers take_lock");
    println!("{wakers}");
    let first = wakers
        .split_once("Woken by\n")
        .unwrap()
        .1
        .lines()
        .next()
        .unwrap();
    assert!(
        first.contains("release_lock > ") && first.contains("mutex_unlock"),
        "{wakers}"
    );
}

#[test]
fn a_cpu_profile_of_a_program_that_waits_names_the_wall_clock() {
    let scratch = Scratch::new();
    // A bare `sleep` may get no sample at all, and then there is no report.
    for (command, waits) in [
        ("sh -c '$W/split 0.02; sleep 1'", true),
        ("$W/split 0.3", false),
    ] {
        let said = scratch.sh(&format!("oxprof record -- {command} 2>&1; oxprof report"));
        assert_eq!(
            said.matches("-e wall").count(),
            2 * usize::from(waits),
            "{said}"
        );
    }
}
