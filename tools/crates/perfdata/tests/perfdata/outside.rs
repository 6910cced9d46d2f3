// SPDX-License-Identifier: MIT OR Apache-2.0

//! Files from machines that have IBS or branch stacks, in `$OXPROF_TEST_DATA`.

use crate::support::read;
use oxprof_perfdata::{PerfFile, Record, is_trace};
use std::path::PathBuf;

fn data(name: &str) -> PathBuf {
    let root = std::env::var_os("OXPROF_TEST_DATA").expect("OXPROF_TEST_DATA is not set");
    PathBuf::from(root).join(name)
}

#[test]
#[ignore = "needs OXPROF_TEST_DATA"]
fn ibs_registers_are_those_that_perf_prints() {
    // The first word of a record is the family, the model and the capabilities.
    for (name, first) in [("zen4", 0x1911_0000_0bff), ("pre-zen4", 0x1731_0000_03ff)] {
        let path = data(&format!("ibs/{name}.perf.data"));
        let expected = std::fs::read_to_string(path.with_file_name(format!("{name}.expected.txt")));
        let mut controls = Vec::new();
        for line in expected.unwrap().lines() {
            for (label, kind) in [("ibs_fetch_ctl:\t", 13), ("ibs_op_ctl:\t", 14)] {
                let digits = line.strip_prefix(label).map(|rest| &rest[..16]);
                controls.extend(digits.map(|it| (kind, u64::from_str_radix(it, 16).unwrap())));
            }
        }
        let (profile, samples) = read(&path);
        assert!(profile.about.processor.starts_with("AuthenticAMD,"));
        assert_eq!(profile.about.processor.split(',').count(), 3);
        let records: Vec<_> = samples.into_iter().map(|it| it.record.unwrap()).collect();
        assert!(records.iter().all(|(_, words)| words[0] == first));
        let found: Vec<_> = records
            .iter()
            .map(|(kind, words)| (*kind, words[1]))
            .collect();
        assert!(!found.is_empty());
        assert_eq!(found, controls);
    }
}

#[test]
#[ignore = "needs OXPROF_TEST_DATA"]
fn branch_stacks_and_traces() {
    let path = data("etm/injected/perf.data.branch_stack_hw_index");
    let perf = PerfFile::open(&path).unwrap();
    let (mut records, mut stacks) = (perf.records(), Vec::<Vec<_>>::new());
    while let Some(record) = records.read().unwrap() {
        if let Record::Sample(sample) = perf.parser().parse(&record).unwrap() {
            stacks.push(sample.branches().collect());
        }
    }
    assert_eq!(
        stacks.iter().map(Vec::len).collect::<Vec<_>>(),
        [28, 6, 28, 33, 21]
    );
    let newest = stacks[0][0];
    assert!(format!("{:x}", newest.from.0).ends_with("1085ab3a"));
    assert_eq!(newest.to.0, 0x1085_b598);
    assert!(is_trace(&data("etm/sort/sort.perf.data")).unwrap());
    assert!(!is_trace(&data("ibs/zen4.perf.data")).unwrap());
}
