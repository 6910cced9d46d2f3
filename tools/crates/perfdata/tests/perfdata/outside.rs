// SPDX-License-Identifier: MIT OR Apache-2.0

//! Files from other machines and other versions of perf, in `$OXPROF_TEST_DATA`.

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

#[test]
#[ignore = "needs OXPROF_TEST_DATA"]
fn public_files_have_all_their_samples_in_the_right_mode() {
    // Each file has its number of samples, and how many of those are in the kernel.
    for (name, all, in_kernel) in [
        ("autofdo/perf-vmlinux.data", 56, 56),
        ("autofdo/ro_sample.perf", 13, 2),
        ("linux-perf-data/sleep.data", 7, 5),
        ("linux-perf-data/sleep.compressed2.data", 7, 6),
        ("quipper/perf.data.piped.header_features_aligned-6.12", 9, 2),
        ("quipper/perf.data.intel_pt-4.14", 15, 12),
        ("quipper/perf.data.piped.intel_pt-4.14", 11, 10),
    ] {
        let path = data(&format!("perf/{name}"));
        let (profile, samples) = read(&path);
        let kernel = samples.iter().filter(|it| it.frames[0].0 == "[kernel]");
        assert_eq!((samples.len(), kernel.count()), (all, in_kernel), "{name}");
        assert!(!profile.counts.cut && !is_trace(&path).unwrap(), "{name}");
        let warns = |words| profile.warnings.iter().any(|it| it.contains(words));
        assert_eq!(warns("perf inject --itrace"), name.contains("intel_pt"));
        assert_eq!(
            warns("94/8da3c05fff6a515eab7b9dd416e30564b2ccf2"),
            name.contains("vmlinux")
        );
    }
}
