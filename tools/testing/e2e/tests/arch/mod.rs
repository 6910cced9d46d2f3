// SPDX-License-Identifier: MIT OR Apache-2.0

//! What the tests of the architectures' back ends share.

#![allow(dead_code)] // Each kind of guest uses a part.

use oxprof_e2e::{Scratch, driver};
use serde_json::Value;
use std::collections::BTreeMap;
use std::sync::OnceLock;

/// The files of the model in `modules/pmu`.
pub const MODEL: &str = "/sys/kernel/debug/pmu_model";

/// Lets a counter overflow so many times a second, and take that share of a CPU's time before the kernel
/// lowers the `rate`. With a `percent` of 0 it never does.
pub fn limit_samples(rate: u32, percent: u32) {
    // The rate can be set only while the kernel is allowed to adjust it.
    Scratch::new().sh(&format!(
        "cd /proc/sys/kernel; echo 25 >perf_cpu_time_max_percent
        echo {rate} >perf_event_max_sample_rate; echo {percent} >perf_cpu_time_max_percent"
    ));
}

/// The kernel's present limit on a counter's overflows in a second.
pub fn sample_limit() -> u64 {
    let text = std::fs::read_to_string("/proc/sys/kernel/perf_event_max_sample_rate");
    text.unwrap().trim().parse().unwrap()
}

/// The driver, loaded on top of a model of some hardware. Dropping this brings the usual driver back.
pub struct Loaded;

impl Loaded {
    /// Loads the model of x86's PMUs. It sends an NMI about every `interval_us`, unless that is 0.
    ///
    /// Emulated NMIs are so slow that the kernel would soon throttle them, so that is turned off.
    pub fn pmu_model(interval_us: u32) -> Self {
        static ADDRESSES: OnceLock<String> = OnceLock::new();
        let addresses = ADDRESSES.get_or_init(|| {
            Scratch::new().sh(
                r#"grep -E ' perf_(event_overflow|sample_event_took)$' /proc/kallsyms |
                sed -E 's/^(\w+) .*_(\w+)$/\2_at=0x\1/' | tr '\n' ' '"#,
            )
        });
        limit_samples(100_000, 0);
        let model = format!("insmod test/pmu/pmu_model.ko interval_us={interval_us} {addresses}");
        driver::reload(&format!("{model}; insmod oprofile.ko"), "none");
        Self
    }

    /// Loads the build of the driver that has the model of an AVR32, which runs that model's suite.
    pub fn avr32_model() -> Self {
        driver::reload("insmod test/avr32/oprofile.ko", "*avr32*");
        Self
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        let script = format!("! test -e {MODEL} || rmmod pmu_model; insmod oprofile.ko");
        driver::reload(&script, "none");
    }
}

/// Programs and enables the driver's counter `number`, for both user and kernel mode.
pub fn set_counter(number: u8, generic: u64, event: u64, count: u64) {
    let files = [("generic", generic), ("event", event), ("count", count)];
    for (name, value) in files
        .into_iter()
        .chain(["enabled", "user", "kernel"].map(|it| (it, 1)))
    {
        driver::set(&format!("{number}/{name}"), value);
    }
}

/// The samples that `oxprof dump` prints.
pub fn dump(scratch: &Scratch) -> Vec<Value> {
    let text = scratch.sh("oxprof dump --json");
    text.lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
        .filter(|record| record["type"] == "sample")
        .collect()
}

/// Describes a sample's stack in words: each frame's function or address, innermost first, and then
/// the reason why the stack ends.
pub fn chain(sample: &Value) -> String {
    let frames = sample["frames"].as_array().unwrap().iter();
    let names = frames.map(|it| it["function"].as_str().or(it["offset"].as_str()).unwrap());
    let words = Vec::from_iter(names.chain(sample["stack_end"].as_str()));
    words.join(" ")
}

/// Asserts that nearly all samples in the first function of each of `expected` have that chain.
#[track_caller]
pub fn assert_chains(samples: &[Value], expected: &[&str]) {
    let mut counts = BTreeMap::<String, usize>::new();
    samples
        .iter()
        .for_each(|sample| *counts.entry(chain(sample)).or_default() += 1);
    for &wanted in expected {
        let leaf = |chain: &str| chain.split(' ').next() == wanted.split(' ').next();
        let all: usize = counts.iter().filter(|it| leaf(it.0)).map(|it| it.1).sum();
        let right = counts.get(wanted).copied().unwrap_or(0);
        // The odd sample falls into a prologue.
        assert!(right >= 5 && all - right <= 2, "{wanted}: {counts:#?}");
    }
}

/// Records a build of the workload `frames`, and checks its stacks and the count of cut ones.
#[track_caller]
pub fn assert_frames(program: &str) {
    let scratch = Scratch::new();
    scratch.sh(&format!(
        "oxprof record --call-graph fp --depth 4 -- $W/{program}"
    ));
    let samples = dump(&scratch);
    // On arm64, the link register may give the caller even though the frame pointer is broken.
    let linked = |leaf: &str| {
        let has = |sample: &Value| chain(sample).starts_with(&format!("{leaf} outer "));
        let linked = cfg!(target_arch = "aarch64") && samples.iter().any(has);
        format!("{leaf}{}", if linked { " outer" } else { "" })
    };
    let expected = [
        "whole outer run _start whole",
        &(linked("missing") + " bad_pointer"),
        &(linked("misaligned") + " bad_pointer"),
        &(linked("unreadable") + " unreadable"),
        "looped outer loop",
        "deep deep deep deep deep depth_limit",
    ];
    assert_chains(&samples, &expected);
    // The recorder also marks stacks that the driver took for whole, such as those of a prologue. So
    // the driver's count lies between the ends that only it can give and all that are not whole.
    let count = |wanted: fn(&str) -> bool| {
        let ends = samples.iter().map(|it| it["stack_end"].as_str().unwrap());
        ends.filter(|end| wanted(end)).count() as u64
    };
    let broken_leaves = samples.iter().map(chain).filter(|chain| {
        let is_broken = chain.starts_with("missing ") || chain.starts_with("misaligned ");
        is_broken && expected.contains(&chain.as_str())
    });
    let least = broken_leaves.count() as u64
        + count(|end| ["unreadable", "loop", "depth_limit"].contains(&end));
    let (counted, most) = (
        driver::over_cpus("backtrace_aborted"),
        count(|end| end != "whole"),
    );
    assert!(
        (least..=most).contains(&counted),
        "{counted} is not between {least} and {most}"
    );
}
