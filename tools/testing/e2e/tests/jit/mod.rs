// SPDX-License-Identifier: MIT OR Apache-2.0

//! What the tests of JIT code share.

use oxprof_e2e::{Scratch, percent};
use serde_json::Value;

/// A sample in JIT code: its time, process, address and name.
pub type Hit = (u64, u64, u64, Option<String>);

/// The samples of `oxprof.data` whose innermost frame has no file.
pub fn hits(scratch: &Scratch) -> Vec<Hit> {
    scratch.info("oxprof.data");
    let dump = scratch.sh("oxprof dump --json");
    let records = dump
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    let hits = records.filter_map(|record| {
        let leaf = &record["frames"][0];
        ["[jit]", "[anon]"]
            .contains(&leaf["file"].as_str()?)
            .then(|| {
                let [time, pid] = ["time", "pid"].map(|key| record[key].as_u64().unwrap());
                let address = u64::from_str_radix(&leaf["offset"].as_str().unwrap()[2..], 16);
                let name = leaf["function"]
                    .as_str()
                    .filter(|&name| name != "[ambiguous]");
                (time, pid, address.unwrap(), name.map(String::from))
            })
    });
    hits.collect()
}

/// Asserts that nearly all the samples in JIT code have a name.
#[track_caller]
pub fn assert_named(scratch: &Scratch, what: &str) {
    let hits = hits(scratch);
    let named = hits.iter().filter(|hit| hit.3.is_some()).count() as u64;
    println!(
        "{what}: {named} of {} samples in JIT code are named",
        hits.len()
    );
    assert!(percent(named, hits.len() as u64) >= 95.0);
}

/// Asserts that `share` per cent of the stacks in the chain `loop`, `first`, `second`, `third` are whole,
/// and that none of those lacks a link. The links' names begin with `prefix`.
pub fn assert_chain(scratch: &Scratch, prefix: &str, share: u64) {
    const CHAIN: [&str; 4] = ["loop", "first", "second", "third"];
    let (mut all, mut whole, mut wrong) = (0, 0, Vec::new());
    for line in scratch.sh("oxprof dump --json").lines() {
        let sample: serde_json::Value = serde_json::from_str(line).unwrap();
        let frames = sample["frames"].as_array().into_iter().flatten().rev();
        let names = frames.filter_map(|frame| frame["function"].as_str()?.strip_prefix(prefix));
        let names = names.filter_map(|name| name.split([' ', '(']).next());
        let links = Vec::from_iter(names.filter(|name| CHAIN.contains(name)));
        if links.iter().any(|&link| link != "loop") {
            all += 1;
            whole += u64::from(sample["stack_end"] == "whole");
            if sample["stack_end"] == "whole" && !CHAIN.starts_with(&links) {
                wrong.push(format!("{links:?} at {}", sample["frames"][0]));
            }
        }
    }
    println!(
        "{whole} of {all} are whole, and {} of those wrong",
        wrong.len()
    );
    assert!(
        all > 200 && 100 * whole >= share * all && wrong.is_empty(),
        "{wrong:?}"
    );
}
