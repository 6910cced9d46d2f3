// SPDX-License-Identifier: MIT OR Apache-2.0

//! IBS samples in perf.data files: against published samples, against perf, and in the memory view.

// The other tests that include the builder use the rest of it.
#[allow(dead_code)]
#[path = "../../../crates/perfdata/tests/perfdata/builder.rs"]
mod builder;
mod file;

use file::{Processor, perf_data};
use serde_json::{Map, Value, json};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

const ZEN3: Processor = Processor {
    family: 0x19,
    model: 0x01,
    caps: 0x3ff,
};
const ZEN4: Processor = Processor {
    family: 0x19,
    model: 0x11,
    caps: 0xbff,
};

fn oxprof(arguments: &str, input: &Path) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_oxprof"));
    command.args(arguments.split(' ')).arg("-i").arg(input);
    command.env_remove("COLUMNS").output().unwrap()
}

#[track_caller]
fn stdout(output: Output) -> String {
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// What `dump` has under `ibs`, for each sample.
fn decoded(input: &Path) -> Vec<Value> {
    let text = stdout(oxprof("dump --json", input));
    text.lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
        .filter(|record| record["type"] == "sample")
        .map(|mut sample| sample["ibs"].take())
        .collect()
}

/// Saves a file inside the repository, where the newer perf of the toolchain can see it.
fn save(name: &str, bytes: &[u8]) -> PathBuf {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../build/test-output/ibs");
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join(name), bytes).unwrap();
    folder.join(name).canonicalize().unwrap()
}

#[test]
#[ignore = "needs OXPROF_TEST_DATA"]
fn every_published_field_comes_out_right() {
    let data = std::env::var_os("OXPROF_TEST_DATA").expect("OXPROF_TEST_DATA is not set");
    let data = Path::new(&data).join("ibs");
    let vectors: Vec<Value> =
        serde_json::from_slice(&fs::read(data.join("vectors.json")).unwrap()).unwrap();
    let samples = ["zen4.perf.data", "pre-zen4.perf.data"]
        .map(|name| decoded(&data.join(name)))
        .concat();
    assert_eq!((samples.len(), vectors.len()), (6, 6));
    for vector in &vectors {
        let ibs = samples
            .iter()
            .find(|it| it["regs"]["ctl"] == vector["regs"]["ctl"])
            .unwrap();
        assert_eq!(ibs["kind"], vector["kind"]);
        for (name, value) in vector["published"].as_object().unwrap() {
            assert_eq!(&ibs[name], value, "{name} of {}", vector["name"]);
        }
        for (name, value) in vector["regs"].as_object().unwrap() {
            assert_eq!(&ibs["regs"][name], value, "{name} of {}", vector["name"]);
        }
    }
}

/// The fields that `perf report -D` prints for each sample, with sizes in KiB.
fn perf_fields(input: &Path) -> Vec<Map<String, Value>> {
    let toolchain = Path::new(env!("CARGO_MANIFEST_DIR")).join("../testing/setup/toolchain");
    let mut perf = Command::new(toolchain);
    let text = stdout(
        perf.args(["perf", "report", "-D", "-i"])
            .arg(input)
            .output()
            .unwrap(),
    );
    let mut samples: Vec<Map<_, _>> = Vec::new();
    for (label, rest) in text.lines().filter_map(|line| line.split_once(":\t")) {
        if ["ibs_op_ctl", "ibs_fetch_ctl"].contains(&label) {
            samples.push(Map::new());
        }
        let Some(fields) = samples.last_mut() else {
            continue;
        };
        if label.starts_with("Ibs") {
            let address = u64::from_str_radix(rest, 16).unwrap();
            fields.insert(label.into(), format!("{address:#x}").into());
        } else if label.contains("ibs_") {
            for pair in Vec::from_iter(rest.split_whitespace().skip(1)).windows(2) {
                let unit = pair[1].trim_start_matches(|it: char| it.is_ascii_digit());
                let scale = match unit.trim_end_matches('B') {
                    "M" => 1 << 10,
                    "G" => 1 << 20,
                    _ => 1,
                };
                if let Ok(value) = pair[1][..pair[1].len() - unit.len()].parse::<u64>() {
                    fields.insert(pair[0].into(), (value * scale).into());
                }
            }
        }
    }
    samples
}

#[test]
fn random_registers_decode_as_perf_decodes_them() {
    const SAMPLES: usize = 500;
    let mut state = 1u64;
    let mut random = || {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let product = u128::from(state) * u128::from(state ^ 0xe703_7ed1_a0b4_28db);
        (product >> 64) as u64 ^ product as u64
    };
    let zen2 = Processor {
        family: 0x17,
        model: 0x31,
        caps: 0x3ff,
    };
    let zen5 = Processor {
        family: 0x1a,
        model: 0x02,
        caps: 0x8_1bff,
    };
    let later = Processor {
        family: 0x1a,
        model: 0x50,
        caps: 0x9_1bff,
    };
    for processor in [zen2, ZEN3, ZEN4, zen5, later] {
        // perf skips a sample unless its enable and valid bits are set.
        for (unit, len, valid) in [("ibs_op", 8, 3 << 17), ("ibs_fetch", 4, 3 << 48)] {
            let mut sample = |_| {
                Vec::from_iter((0..len).map(|index| random() | if index == 0 { valid } else { 0 }))
            };
            let samples = Vec::from_iter((0..SAMPLES).map(&mut sample));
            let input = save("random.data", &perf_data(&processor, unit, &samples));
            let (ours, theirs) = (decoded(&input), perf_fields(&input));
            assert_eq!((ours.len(), theirs.len()), (SAMPLES, SAMPLES));
            for (ours, theirs) in ours.into_iter().zip(theirs) {
                let mut fields = ours.as_object().unwrap().clone();
                // perf prints no data source that it has no words for.
                fields.retain(|name, value| match &name[..] {
                    "kind" | "regs" => false,
                    "DataSrc" => (1..=12).contains(&value.as_u64().unwrap()),
                    _ => true,
                });
                assert_eq!(
                    fields, theirs,
                    "{:x} {:x}: {}",
                    processor.family, processor.model, ours["regs"]
                );
            }
        }
    }
}

/// A load that missed the data cache for `cycles`.
fn miss(cycles: u64, data2: u64, more: u64) -> Vec<u64> {
    vec![
        3 << 17,
        0x1000,
        0,
        data2,
        0x6_0081 | (cycles << 32) | more,
        0,
        0,
        0,
    ]
}

#[test]
fn the_memory_view_knows_each_processors_sources_and_errata() {
    const L2_MISS: u64 = 1 << 20;
    let samples = [
        miss(12, 3, 0),
        miss(40, 1, L2_MISS),
        miss(100, 2, L2_MISS),
        miss(300, 4, L2_MISS),
        miss(700, 0x40, L2_MISS),
        // The first of these found an earlier miss of its line under way. The second is a prefetch,
        // which waits for nothing.
        miss(200, 3, L2_MISS | (1 << 16)),
        miss(900, 3, L2_MISS | (1 << 21)),
    ];
    let served = |loads: u64, latency: u64| json!({"loads": loads, "latency": latency});
    let zen3 = json!({
        "l2": served(1, 12), "node_cache": served(1, 100), "remote_cache": served(1, 300),
        "pending": served(1, 200), "unknown": served(2, 740),
    });
    let zen4 = json!({
        "l2": served(1, 12), "l3": served(1, 40), "node_cache": served(1, 100),
        "extension": served(1, 700), "dram": served(1, 200), "unknown": served(1, 300),
    });
    for (processor, sources) in [(ZEN3, zen3), (ZEN4, zen4)] {
        let input = save("sources.data", &perf_data(&processor, "ibs_op", &samples));
        let report: Value =
            serde_json::from_str(&stdout(oxprof("report --memory --json", &input))).unwrap();
        assert_eq!(report["events"][0]["sources"], sources);
        let text = stdout(oxprof("report --memory", &input));
        let text = Vec::from_iter(text.split_whitespace()).join(" ");
        // 1,352 cycles in six loads.
        assert!(
            text.contains("7.4% 100 1 16.7% cache in this node")
                && text.contains("100.0% 225 6 100.0%"),
            "{text}"
        );
        assert!(stdout(oxprof("report", &input)).contains("--memory"));
    }
}

#[test]
fn registers_that_are_cut_short_are_not_decoded() {
    let input = save(
        "short.data",
        &perf_data(&ZEN4, "ibs_op", &[miss(1, 0, 0)[..6].to_vec()]),
    );
    assert_eq!(decoded(&input), [Value::Null]);
    let output = oxprof("report --memory", &input);
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("record with `-e ibs_op"));
}
