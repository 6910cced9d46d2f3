// SPDX-License-Identifier: MIT OR Apache-2.0

//! Binaries that `record` keeps for `annotate`, and perf.data from the kernel's own perf.

use oxprof_e2e::{Scratch, repeat_until};
use serde_json::Value;
use std::collections::BTreeMap;

/// The recorder runs as if under sudo, so its copies of the programs must belong to sudo's caller.
#[test]
fn a_recording_is_annotated_after_its_program_is_overwritten() {
    let scratch = Scratch::new();
    let listing = scratch.sh(
        "chmod 777 .; export XDG_CACHE_HOME=$PWD/cache; cp $W/split program
         SUDO_UID=1234 SUDO_GID=1234 oxprof record -- $W/run-until sample_received 200 ./program 600
         cp $W/syscalls program; oxprof annotate --json heavy",
    );
    let listing: Value = serde_json::from_str(&listing).unwrap();
    let instructions = listing["instructions"].as_array().unwrap();
    let counts = instructions.iter().map(|it| &it["self"]["count"]);
    let total: u64 = counts.map(|count| count.as_u64().unwrap()).sum();
    assert!(
        total > 0
            && total
                == scratch
                    .folded("oxprof.data")
                    .count(|it| it.last().unwrap() == "heavy")
    );
    assert!(instructions.iter().all(|it| it["text"].is_string()));
    assert_eq!(
        scratch.sh("find cache -exec stat -c %u {} + | sort -u"),
        "1234\n"
    );
}

/// The workload reads one of the driver's files, so that some samples fall into a module.
#[test]
fn kernel_and_module_functions_have_the_counts_of_perf_report() {
    let scratch = Scratch::new();
    let report = "HOME=$PWD perf report --stdio -q --no-demangle -t '|' -F sample,sym -i perf.data";
    let mut theirs = BTreeMap::<String, u64>::new();
    repeat_until(|| {
        scratch.sh("export HOME=$PWD
            perf record -q -z -e cpu-clock:k -o perf.data -- /bin/bash -c \
                'for i in {1..6000}; do read n < /dev/oprofile/buffer_size; done'");
        theirs.clear();
        for line in scratch.sh(report).lines() {
            if let Some((count, name)) = line.split_once("|[k] ") {
                *theirs.entry(name.trim().to_owned()).or_default() +=
                    count.trim().parse::<u64>().unwrap();
            }
        }
        let (rust, c): (Vec<_>, Vec<_>) = theirs.keys().partition(|name| name.starts_with("_R"));
        c.len() > 20 && rust.iter().any(|name| name.contains("oprofile"))
    });
    let ours = scratch.folded("perf.data");
    // The two demangle Rust differently, so those functions are compared by their sum.
    let (rust, c): (Vec<_>, Vec<_>) = theirs.iter().partition(|(name, _)| name.starts_with("_R"));
    let in_rust: u64 = rust.iter().map(|(_, count)| **count).sum();
    assert_eq!(
        ours.count(|it| it.last().unwrap().contains("::")),
        in_rust,
        "{ours:?}"
    );
    for (name, &count) in c.into_iter().filter(|(name, _)| !name.starts_with("0x")) {
        let is_leaf = |stack: &[String]| stack.last().unwrap().trim_end_matches("_[k]") == name;
        assert_eq!(ours.count(is_leaf), count, "{name}");
    }
}
