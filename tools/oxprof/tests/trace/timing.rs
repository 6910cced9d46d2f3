// SPDX-License-Identifier: MIT OR Apache-2.0

//! Periods in time.

use crate::container::{Machine, TIMESTAMPS, UNFRAMED};
use crate::decoding::session;
use crate::model::{Core, Program};
use crate::{Lab, assert_same, hex};

/// 20,000 instructions take a tick each, and 20,000 more take five. Returns each one's address
/// and the tick at which it ends.
fn slowing_trace(lab: &Lab, shares_clock: bool) -> Vec<(u64, u64)> {
    let machine = Machine {
        header: 2,
        config: TIMESTAMPS,
        shares_clock,
        ..Machine::default()
    };
    let program = Program::random(20);
    let mut file = session(lab, machine, &program);
    let (mut core, mut ticks) = (Core::new(machine, 20), vec![1_000_000]);
    core.sync().resume(&program, 100).timestamp(ticks[0]);
    while core.executed.len() < 40_000 {
        let pace = if core.executed.len() < 20_000 { 1 } else { 5 };
        core.run(4000);
        while ticks.len() <= core.executed.len() {
            ticks.push(ticks.last().unwrap() + pace);
        }
        core.timestamp(*ticks.last().unwrap());
    }
    file.time = 4 * ticks.last().unwrap();
    file.trace(UNFRAMED, &[&core.packets]);
    lab.write("trace", file.finish());
    core.executed.into_iter().zip(ticks.split_off(1)).collect()
}

/// The instructions during which the clock reaches a multiple of `period`.
fn due(run: &[(u64, u64)], period: u64) -> Vec<(u64, u64)> {
    let pairs = run
        .windows(2)
        .filter(|pair| pair[0].1 / period != pair[1].1 / period);
    pairs.map(|pair| pair[1]).collect()
}

#[test]
fn a_period_in_time_follows_the_timestamps() {
    let lab = Lab::new();
    let run = slowing_trace(&lab, true);
    for (spec, period) in [("i2us", 500), ("i1000t", 1000)] {
        let (_, warnings) = lab.run(&format!("oxprof inject --itrace={spec} -i trace -o ours"));
        assert_eq!(warnings, "");
        let (script, _) = lab.run("perf script -i ours --ns -F time,ip");
        let samples = script.lines().map(|line| {
            let (time, ip) = line.split_once(':').unwrap();
            let nanoseconds: u64 = time.trim().replace('.', "").parse().unwrap();
            (hex(ip.trim()), nanoseconds / 4)
        });
        assert_same(&samples.collect::<Vec<_>>(), &due(&run, period));
    }
}

#[test]
fn ticks_of_an_unknown_clock_count_as_nanoseconds() {
    let lab = Lab::new();
    let run = slowing_trace(&lab, false);
    let (_, warnings) = lab.run("oxprof inject --itrace=i2usl -i trace -o ours");
    assert!(
        warnings.contains("tick is taken as a nanosecond"),
        "{warnings}"
    );
    let ips: Vec<_> = lab.stacks("ours").iter().map(|stack| stack.ip).collect();
    let expected: Vec<_> = due(&run, 2000).iter().map(|&(ip, _)| ip).collect();
    assert_same(&ips[..ips.len() - 1], &expected);
}

#[test]
fn without_timestamps_a_period_counts_instructions_and_says_so() {
    let lab = Lab::new();
    let (machine, program) = (Machine::default(), Program::random(21));
    let mut file = session(&lab, machine, &program);
    let mut core = Core::new(machine, 21);
    core.sync().resume(&program, 100).run(5000);
    file.trace(UNFRAMED, &[&core.packets]);
    lab.write("trace", file.finish());
    let (_, warnings) = lab.run("oxprof inject --itrace=i1usl8 -i trace -o timed");
    assert!(warnings.contains("1000 instructions"), "{warnings}");
    lab.run("oxprof inject --itrace=i1000il8 -i trace -o counted");
    assert_same(&lab.stacks("timed"), &lab.stacks("counted"));

    slowing_trace(&lab, true);
    lab.run("oxprof inject --itrace=Zi1usl8 -i trace -o timeless");
    assert!(
        lab.stacks("timeless")[..40]
            .iter()
            .all(|stack| stack.period == 1000)
    );
}
