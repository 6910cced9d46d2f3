// SPDX-License-Identifier: MIT OR Apache-2.0

//! Many recordings as one.

use crate::support::*;
use oxprof_profile::{FileKind, ProcessId};

/// 2026-03-01 12:00:00 UTC.
const NOON: u64 = 1_772_366_400_000_000_000;

/// A folder `all` with three recordings, a minute apart. The first two are of one build at two paths.
fn fleet() -> Recording {
    let home = Maker::new().save();
    std::fs::create_dir(home.beside("all")).unwrap();
    let parts = [
        ("east", "/east/app", 7, 10),
        ("west", "/west/app", 7, 20),
        ("west", "/west/app", 8, 40),
    ];
    for ((host, path, build, samples), minute) in parts.into_iter().zip(0..) {
        let mut maker = Maker::new();
        maker.profile.about.host = host.into();
        maker.profile.about.wall_start = NOON + minute * 60_000 * MILLISECOND;
        maker.profile.processes[ProcessId(0)].cgroup =
            format!("/system.slice/{host}.service").into();
        maker.file(FileKind::Elf, path, build);
        maker.add(samples, "main work");
        std::fs::copy(
            &maker.save().path,
            home.beside(format!("all/{minute}.data")),
        )
        .unwrap();
    }
    home
}

fn own(recording: &Recording, options: &str) -> Vec<u64> {
    let mut report = recording.command(
        OXPROF,
        &Vec::from_iter(["report", "--json"].into_iter().chain(options.split(' '))),
    );
    let report: serde_json::Value =
        serde_json::from_str(&output(report.env("TZ", "XXX-2"))).unwrap();
    let rows = report["events"][0]["rows"].as_array().unwrap().iter();
    rows.map(|it| count(it, "self"))
        .filter(|&it| it > 0)
        .collect()
}

#[test]
fn files_of_one_build_merge_and_hosts_and_cgroups_stay_apart() {
    let fleet = fleet();
    assert_eq!(own(&fleet, "-i all --by file"), [40, 30]);
    assert_eq!(
        own(
            &fleet,
            "-i all/0.data -i all/1.data -i all/1.data --by function"
        ),
        [30]
    );
    assert_eq!(
        fleet.counts("host", &["-i", "all", "--by", "host"]),
        counts([("east", 10, 10), ("west", 60, 60)])
    );
    assert_eq!(own(&fleet, "all --by cgroup"), [60, 10]);
    assert_eq!(own(&fleet, "all --by process --host east"), [10]);
    assert_eq!(own(&fleet, "all --by host --cgroup !east.service"), [60]);
}

#[test]
fn times_of_day_and_dates_choose_among_them() {
    let fleet = fleet();
    for (time, wanted) in [
        ("14:01..14:02", &[20][..]),
        ("2026-03-01T12:00:30Z..", &[60]),
        ("..14:00:00.005", &[5]),
        ("2026-03-01", &[60, 10]),
        ("1m..2m", &[20]),
    ] {
        assert_eq!(
            own(&fleet, &format!("all --by host --time {time}")),
            wanted,
            "{time}"
        );
    }
    assert!(
        fleet
            .refusal(&["report", "all", "--time", "2026-04-01"])
            .contains("covers 2026-0")
    );
}

#[test]
fn a_file_that_is_no_recording_is_named() {
    let fleet = fleet();
    std::fs::write(fleet.beside("all/notes.txt"), "remember the milk").unwrap();
    assert!(
        fleet
            .refusal(&["report", "all"])
            .contains("all/notes.txt is not a recording")
    );
}
