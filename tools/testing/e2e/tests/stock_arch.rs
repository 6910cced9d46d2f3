// SPDX-License-Identifier: MIT OR Apache-2.0

//! x86: stacks of both widths, and counters and IBS on the model of their PMUs.

mod arch;
#[allow(dead_code)]
mod unwinding;

use arch::{Loaded, MODEL};
use oxprof_e2e::{Scratch, assert_split, driver, stream};
use serde_json::{Value, json};
use std::fs::{self, File};
use std::io::{Read, Write};

const FETCH: u64 = 0;
const OP: u64 = 1;

/// Encodes an IBS sample as the `struct replay` of `modules/pmu/pmu_model.c`.
fn replay(unit: u64, caps: u32, registers: &[u64]) -> Vec<u8> {
    let mut bytes = [unit, 4 + 8 * registers.len() as u64]
        .map(u64::to_le_bytes)
        .concat();
    bytes.extend(caps.to_le_bytes());
    bytes.extend(registers.iter().flat_map(|it| it.to_le_bytes()));
    bytes.resize(96, 0);
    bytes
}

fn deliver(replay: &[u8]) {
    let file = File::options().write(true).open(format!("{MODEL}/replay"));
    file.unwrap().write_all(replay).unwrap();
}

fn active_events() -> String {
    fs::read_to_string(format!("{MODEL}/events")).unwrap()
}

#[test]
fn broken_stacks_are_cut_and_counted() {
    arch::assert_frames("frames");
}

#[test]
fn broken_stacks_of_a_32_bit_task_are_cut_and_counted() {
    arch::assert_frames("frames32");
}

#[test]
fn without_a_pmu_there_are_no_directories() {
    for name in ["0", "ibs_op", "ibs_fetch"] {
        assert!(!driver::path(name).exists(), "{name}");
    }
    let scratch = Scratch::new();
    for event in ["cycles", "ibs_op"] {
        let output = scratch.output(&format!("oxprof record -e {event} -- true"));
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success() && message.contains("cannot sample"),
            "{message}"
        );
    }
}

#[test]
fn counter_files_become_perf_events() {
    let _loaded = Loaded::pmu_model(0);
    let open = || File::open(driver::path("stream")).map_err(|it| it.raw_os_error().unwrap());
    for (count, event) in [(99, 0), (1 << 63, 0), (100, 0x1000)] {
        arch::set_counter(7, 0, event, count);
        assert_eq!(open().unwrap_err(), libc::EINVAL);
    }
    arch::set_counter(7, 0, 0x1a0, 5000);
    for (name, value) in [("unit_mask", 3), ("extra", u64::MAX), ("user", 0)] {
        driver::set(&format!("7/{name}"), value);
    }
    let stream = open().unwrap();
    // Opening the stream has latched the settings, so this write must have no effect.
    driver::set("7/count", 7777);
    driver::set("enable", 1);
    assert_eq!(active_events(), "raw 0x1ff8403a0 5000 k\n");
    drop(stream);
    assert_eq!(active_events(), "");

    let scratch = Scratch::new();
    let events =
        format!("oxprof record -e cycles:u,instructions,r412e:k -c 9000 -- cat {MODEL}/events");
    let mut events = Vec::from_iter(scratch.sh(&events).lines().map(str::to_owned));
    events.sort();
    assert_eq!(
        events,
        [
            "model_core 0x0 9000 u",
            "model_core 0x1 9000 ukg",
            "raw 0x412e 9000 k"
        ]
    );
    let list = scratch.sh("oxprof list");
    assert!(
        list.contains("instructions") && list.contains("ibs_op") && !list.contains("cache-misses"),
        "{list}"
    );
    let output = scratch.output("oxprof record -e cycles,cache-misses -- true");
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("cannot sample"),
        "{output:?}"
    );
    assert_eq!(active_events(), "");
}

#[test]
fn nmis_give_whole_stacks() {
    let _loaded = Loaded::pmu_model(400);
    let scratch = Scratch::new();
    assert_split(&scratch.record("-g -- $W/run-until sample_received 8000 $W/split 600 2"));
    assert_eq!(scratch.info("oxprof.data")["events"][0]["name"], "cycles");
}

#[test]
fn tables_give_exact_chains_in_nmis() {
    let _loaded = Loaded::pmu_model(2000);
    unwinding::assert_routes_agree(
        &unwinding::check_twins("twins-frameless", "--unwind-route both"),
        100,
    );
}

#[test]
fn a_second_interrupt_takes_the_samples_for_which_an_nmi_has_no_time() {
    let _loaded = Loaded::pmu_model(1000);
    arch::set_counter(0, 1, 0, 100_000);
    driver::set("backtrace_depth", 32);
    driver::set("overflow_time", 0);
    let scratch = Scratch::new();
    let second_interrupts = || {
        let sum = scratch.sh("awk '$1 == \"IWI:\" { print $2 + $3 }' /proc/interrupts");
        sum.trim().parse::<u64>().unwrap()
    };
    let work = "$W/run-until sample_received 1000 $W/split 600 2
        $W/run-until sample_received 500 dd if=/dev/zero of=/dev/null bs=1M";
    let before = second_interrupts();
    let stream = driver::capture(|| drop(scratch.sh(work)));
    let delivered: u64 = scratch
        .sh(&format!("cat {MODEL}/delivered"))
        .trim()
        .parse()
        .unwrap();
    assert_eq!(stream.taken + stream.idle, delivered);
    assert_eq!(driver::over_cpus("sample_invalid_eip"), 0);
    // Most samples have the very stack that the NMI interrupted. Others have landed in an earlier sample.
    let mut relayed = 0;
    for (process, in_kernel) in [("split", false), ("dd", true)] {
        let own = Vec::from_iter(
            stream
                .samples
                .iter()
                .filter(|it| it.process_name == process),
        );
        let right = own.iter().filter(|sample| {
            let has = |name: &str| sample.kernel.iter().any(|frame| frame.1.contains(name));
            has("vfs_read") == in_kernel && !has("irq_work") && !sample.user.is_empty()
        });
        let right = right.count();
        assert!(right > own.len() / 2, "{process}: {right} of {}", own.len());
        relayed += right as u64;
    }
    assert!(second_interrupts() - before > relayed * 3 / 4);
}

#[test]
fn the_user_is_told_if_the_kernel_lowers_its_limit() {
    let _loaded = Loaded::pmu_model(400);
    // This allows each NMI 100 ns.
    arch::limit_samples(100_000, 1);
    let said =
        Scratch::new().sh("oxprof record -- $W/run-until sample_received 100 $W/split 600 2>&1");
    assert!(
        arch::sample_limit() < 100_000 && said.contains("max_sample_rate=100000`"),
        "{said}"
    );
    arch::limit_samples(100_000, 0);
}

#[test]
#[cfg_attr(not(has_test_data), ignore = "needs OXPROF_TEST_DATA")]
fn published_ibs_samples_survive_the_driver() {
    let data = std::env::var_os("OXPROF_TEST_DATA").expect("OXPROF_TEST_DATA is not set");
    let vectors = fs::read(std::path::Path::new(&data).join("ibs/vectors.json")).unwrap();
    let vectors: Vec<Value> = serde_json::from_slice(&vectors).unwrap();
    let replays = vectors.iter().flat_map(|vector| {
        let (unit, names) = if vector["kind"] == "op" {
            (
                OP,
                "ctl rip data data2 data3 dc_lin_addr dc_phys_addr br_target",
            )
        } else {
            (FETCH, "ctl lin_addr phys_addr extd_ctl")
        };
        let register = |name| u64::from_str_radix(vector["regs"][name].as_str().unwrap_or("0"), 16);
        let registers = Vec::from_iter(names.split(' ').map(|name| register(name).unwrap()));
        replay(
            unit,
            if vector["zen4"] == true { 0xbff } else { 0x3ff },
            &registers,
        )
    });
    let _loaded = Loaded::pmu_model(0);
    let scratch = Scratch::new();
    fs::write(scratch.path().join("replays"), Vec::from_iter(replays)).unwrap();
    scratch.sh(&format!(
        "oxprof record -e ibs_op,ibs_fetch -- dd if=replays of={MODEL}/replay bs=96"
    ));
    let samples = arch::dump(&scratch);
    assert_eq!((samples.len(), vectors.len()), (6, 6));
    for vector in &vectors {
        let sample = samples
            .iter()
            .find(|it| it["ibs"]["regs"]["ctl"] == vector["regs"]["ctl"]);
        let ibs = &sample.unwrap()["ibs"];
        for (name, value) in vector["published"].as_object().unwrap() {
            assert_eq!(&ibs[name], value, "{name} of {}", vector["name"]);
        }
        for (name, value) in vector["regs"].as_object().unwrap() {
            assert_eq!(&ibs["regs"][name], value, "{name} of {}", vector["name"]);
        }
    }
}

#[test]
fn classic_ibs_records_are_word_for_word() {
    const ESC: u64 = u64::MAX;
    const CODE: u64 = 0xffff_ffff_8123_4567;
    let _loaded = Loaded::pmu_model(0);
    let op = [
        0x6_0000,
        CODE,
        0x21_0000_0022,
        0x31_0000_0032,
        0x41_0000_0042,
    ];
    let op = [&op[..], &[0x51_0000_0052, 0x61_0000_0062, 0x71_0000_0072]].concat();
    let op_words = [
        ESC,
        14,
        CODE,
        0x8123_4567,
        0xffff_ffff,
        0x22,
        0x21,
        0x32,
        0x31,
    ];
    let op_words = [&op_words[..], &[0x42, 0x41, 0x52, 0x51, 0x62, 0x61]].concat();
    let fetch_words = [
        ESC,
        13,
        CODE,
        0x8123_4567,
        0xffff_ffff,
        0x12,
        0x11,
        0x32,
        0x31,
    ];

    assert_eq!(driver::get("ibs_op/max_count"), 250_000);
    for name in [
        "ibs_op/enable",
        "ibs_op/dispatched_ops",
        "ibs_fetch/enable",
        "ibs_fetch/rand_enable",
    ] {
        driver::set(name, 1);
    }
    driver::set("ibs_op/max_count", 100_015);
    driver::set("ibs_fetch/max_count", 1);
    for target in [&[][..], &[0x71_0000_0072]] {
        driver::set("ibs_op/branch_target", target.len());
        let mut buffer = File::open(driver::path("buffer")).unwrap();
        driver::set("enable", 1);
        assert_eq!(
            ["ibs_op/max_count", "ibs_fetch/max_count"].map(driver::get),
            [100_000, 2064]
        );
        assert_eq!(
            active_events(),
            "ibs_fetch 0x200000000000000 2064 ukg\nibs_op 0x80000 100000 ukg\n"
        );
        deliver(&replay(
            FETCH,
            0xbff,
            &[0x11_0000_0012, CODE, 0x31_0000_0032, 0],
        ));
        deliver(&replay(OP, 0xbff, &op));
        // This sample lacks two registers, and must be counted as invalid.
        deliver(&replay(OP, 0xbff, &op[..6]));
        driver::set("enable", 0);
        let mut bytes = vec![0; 8 * driver::get("buffer_size") as usize];
        let len = buffer.read(&mut bytes).unwrap();
        let words = stream::words(&bytes[..len]);
        // An escape must follow each record, which shows that the record has no further words.
        for record in [
            &[&fetch_words[..], &[ESC]],
            &[&[&op_words, target].concat(), &[ESC][..]],
        ] {
            let record = record.concat();
            assert!(
                words.windows(record.len()).any(|it| it == record),
                "{record:x?} in {words:x?}"
            );
        }
        assert_eq!(
            ["sample_received", "sample_invalid_eip"].map(driver::over_cpus),
            [3, 1]
        );
    }
}

#[test]
fn the_memory_view_blames_the_right_code() {
    let _loaded = Loaded::pmu_model(0);
    let scratch = Scratch::new();
    scratch.sh("oxprof record -e ibs_op,ibs_fetch -g -- $W/ibs");
    print!("{}", scratch.sh("oxprof report --memory"));
    let report: Value = serde_json::from_str(&scratch.sh("oxprof report --memory --json")).unwrap();
    let event = |name: &str| {
        let mut events = report["events"].as_array().unwrap().iter();
        events.find(|it| it["name"] == name).unwrap()
    };
    let (op, fetch) = (event("ibs_op"), event("ibs_fetch"));
    let functions = op["functions"].as_array().unwrap().iter();
    let waits = functions.map(|it| {
        json!([
            it["function"],
            it["accesses"]["latency"],
            it["branches"]["mispredicted"]
        ])
    });
    let expected = json!([
        ["chase", 15_000, 0],
        ["stream", 1000, 0],
        ["scatter", 0, 0],
        ["decide", 0, 6]
    ]);
    assert_eq!(Value::from_iter(waits.take(4)), expected);
    assert_eq!(op["unplaced"], 3);
    let worst = &op["instructions"][0];
    assert_eq!(
        json!([
            worst["function"],
            worst["offset"],
            worst["accesses"]["page_walks"]
        ]),
        json!(["chase", "0x4", 10])
    );
    let sources = json!({"dram": {"loads": 30, "latency": 9000}, "remote_dram": {"loads": 10, "latency": 6000}});
    assert_eq!(worst["sources"], sources);
    let worst = &fetch["functions"][0];
    assert_eq!(
        json!([
            worst["function"],
            worst["fetches"]["latency"],
            worst["fetches"]["l2_misses"]
        ]),
        json!(["cold", 1000, 5])
    );
}
