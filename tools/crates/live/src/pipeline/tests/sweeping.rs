// SPDX-License-Identifier: MIT OR Apache-2.0

//! A flight recorder under workloads that never do the same thing twice.

use super::words::{Stream, UNKNOWN, at, landmark};
use super::{FakeFiles, Recorder};
use crate::Pipeline;
use oxprof_profile::Cookie;
use std::sync::Arc;
use std::time::Duration;

const SECOND: u64 = 1_000_000_000;
/// How many new addresses, and how many new processes, there are in each second.
const NEW: u64 = 2000;

#[test]
fn a_flight_recorder_stays_small_and_keeps_its_names() {
    let files = Arc::new(FakeFiles::default());
    let mut recorder = Recorder::new(files.clone(), Some(Duration::from_secs(2)), true);
    let mut stream = Stream::new();
    stream.cookie(100, 0, [1, 2, 3], "/gone/steady");
    stream.symbol(1, 1, "schedule", "");
    let (mut sizes, mut rare) = (Vec::new(), 1000);
    stream.cookie(rare, 0, [1, 2, 3], "/gone/rare");
    for second in 1..=120 {
        let time = second * SECOND;
        for pid in second * NEW..(second + 1) * NEW {
            stream.task(pid, 2000, 0, "brief");
            stream.sample(time, &[], &[UNKNOWN | pid]);
        }
        stream.task(1, 2000, 0, "steady");
        // This file is idle for long enough to be freed, and then comes back as it would from the
        // driver.
        if second % 40 == 0 {
            if (files.forgotten.lock().unwrap()).contains(&Cookie(rare as u32)) {
                rare += 1;
                stream.cookie(rare, 0, [1, 2, 3], "/gone/rare");
            }
            stream.sample(time, &[], &[at(rare, landmark())]);
        }
        stream.cookie(200 + second, 0, [1, 2, 3], &format!("/gone/app{second}"));
        stream.sample(
            time,
            &[1],
            &[at(200 + second, landmark()), at(100, landmark())],
        );
        recorder.pump(&mut stream);
        recorder.pipeline.files.wait(&mut recorder.pipeline.decoder);
        let profile = recorder.pipeline.profile();
        sizes.push([
            profile.processes.len(),
            profile.locations.len(),
            profile.files.len(),
        ]);
    }
    let most = |table: usize| sizes.iter().map(|it| it[table] as u64).max().unwrap();
    assert!(most(0).max(most(1)) < 40 * NEW && most(2) < 40, "{sizes:?}");
    assert!(rare > 1000 && !files.forgotten.lock().unwrap().contains(&Cookie(100)));

    recorder.pump(stream.end(120 * SECOND + 1, 120 * (NEW + 1) + 3));
    let (profile, stacks) = recorder.finish();
    let mut expected = Vec::new();
    for second in [119, 120] {
        let pids = second * NEW..(second + 1) * NEW;
        expected.extend(pids.map(|pid| format!("[unknown]+{pid:x}")));
        expected.extend((second == 120).then(|| "oxprof_landmark@rare".to_owned()));
        expected.push(format!(
            "oxprof_landmark@steady;oxprof_landmark@app{second};schedule@[kernel]"
        ));
    }
    assert_eq!((stacks, profile.warnings), (expected, Vec::new()));
    let pids = profile.processes.rows().iter().map(|it| u64::from(it.pid));
    assert!(pids.filter(|&pid| pid != 1).eq(119 * NEW..121 * NEW));
}

#[test]
fn processes_whose_forks_or_exits_are_never_reported_do_not_pile_up() {
    let mut recorder = Recorder::new(Arc::default(), Some(Duration::from_secs(2)), true);
    let (mut stream, own) = (Stream::new(), u64::from(std::process::id()));
    stream.exec([own, 2000], 1, 0, "steady\0--flag\0");
    for minute in 1..=60 {
        // No process has an ID this large.
        let (time, first) = (minute * 60 * SECOND, (1 << 23) + minute * 200);
        for pid in first..first + 100 {
            stream.fork([pid, time], [own, 2000], 0);
            stream.exit(time, [pid + 100, time]);
        }
        stream.task(first, time, 0, "brief");
        stream.sample(time, &[], &[UNKNOWN]);
        recorder.pump(&mut stream);
        let Pipeline {
            decoder, unpaired, ..
        } = &recorder.pipeline;
        assert!(
            decoder.followed().max(unpaired.len()) < 1000,
            "minute {minute}"
        );
    }
    stream.task(own, 2000, 0, "steady");
    stream.sample(3601 * SECOND, &[], &[UNKNOWN]);
    recorder.pump(stream.end(3601 * SECOND + 1, 61));
    let (profile, _) = recorder.finish();
    let steady = profile.processes.rows().last().unwrap();
    assert_eq!(steady.arguments, ["steady", "--flag"]);
}
