// SPDX-License-Identifier: MIT OR Apache-2.0

//! Each way of losing samples is provoked and must be counted under its own cause. `finish` and
//! `capture` check that taken = recorded + lost.

use oxprof_e2e::driver::{capture, finish, fresh, get, over_cpus, set, start, wait_for};
use oxprof_e2e::stream::{Frame, Stream};
use oxprof_e2e::{Scratch, assert_split};
use rustix::time::{ClockId, clock_gettime};
use std::io::Read;

const RING_FULL: u64 = 0;
const BUFFER_FULL: u64 = 1;
const COOKIES_FULL: u64 = 3;

const SMALLEST: [(&str, u64); 5] = [
    ("buffer_size", 4096),
    ("buffer_watershed", 0),
    ("cpu_buffer_size", 128),
    ("backtrace_depth", 16),
    ("timer_period", 250_000),
];

/// A folder with two copies of one program, `one` and `two`.
fn two_programs() -> Scratch {
    let scratch = Scratch::new();
    scratch.sh("cp $W/split one; cp $W/split two");
    scratch
}

/// Asserts that no loss has made a sample of one program seem to lie in the other's file.
#[track_caller]
fn assert_files_match_tasks(stream: &Stream) {
    let mut checked = 0;
    for sample in &stream.samples {
        let Some(Frame::File(path, _)) = sample.user.first() else {
            continue;
        };
        if let Some(name) = path
            .rsplit('/')
            .next()
            .filter(|name| ["one", "two"].contains(name))
        {
            assert_eq!(name, sample.process_name);
            checked += 1;
        }
    }
    assert!(checked > 200, "{checked}");
}

#[test]
fn a_reader_that_keeps_stopping_loses_counted_samples_and_no_names() {
    fresh(&SMALLEST);
    let scratch = two_programs();
    let mut stream = start();
    let _programs = scratch.spawn("./one 600 & ./two 600");
    let mut bytes = Vec::new();
    for _ in 0..8 {
        wait_for("sample_lost_buffer_full", 200);
        // A read of an odd size splits records and words.
        let mut piece = [0; 20_001];
        let len = stream.read(&mut piece).unwrap();
        bytes.extend(&piece[..len]);
    }
    let stream = finish(&stream, bytes);
    assert!(stream.lost_to(BUFFER_FULL) > 1000, "{:?}", stream.lost);
    assert_eq!(
        stream.lost_to(BUFFER_FULL),
        get("stats/sample_lost_buffer_full")
    );
    assert_files_match_tasks(&stream);
}

#[test]
#[cfg_attr(target_arch = "aarch64", ignore = "that guest has no chrt")]
fn a_starved_worker_loses_counted_samples_and_no_names() {
    fresh(&SMALLEST);
    set("buffer_size", 1 << 20);
    // Real-time tasks on both CPUs keep the worker from running. The full rings hold only about 200
    // samples, so the programs run again afterwards, which also checks the names after the gap.
    let starve = "chrt -f 2 $W/run-until sample_lost_overflow 2000 \
        sh -c 'taskset 1 chrt -f 1 ./one 600 & taskset 2 chrt -f 1 ./two 600'
        ./one 0.5 & ./two 0.5; wait";
    let scratch = two_programs();
    let stream = capture(|| drop(scratch.sh(starve)));
    assert!(stream.lost_to(RING_FULL) > 100, "{:?}", stream.lost);
    assert_eq!(stream.lost_to(RING_FULL), over_cpus("sample_lost_overflow"));
    assert_files_match_tasks(&stream);
}

#[test]
fn a_full_cookie_table_loses_counted_samples() {
    fresh(&[("cookie_limit", 1), ("timer_period", 1_000_000)]);
    let overfill = "$W/run-until sample_lost_cookies_full 600 sh -c './one 600 & ./two 600'";
    let scratch = two_programs();
    let stream = capture(|| drop(scratch.sh(overfill)));
    assert_eq!(stream.cookies.len(), 1);
    assert!(stream.lost_to(COOKIES_FULL) > 500, "{:?}", stream.lost);
}

#[test]
fn stopping_loses_no_tail() {
    fresh(&[
        ("sync_interval", 10_000),
        ("timer_period", 1_000_000),
        ("target_pid", std::process::id().into()),
    ]);
    let now = || {
        let time = clock_gettime(ClockId::Monotonic);
        time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
    };
    let stream = start();
    let spin_for = |samples| {
        let goal = over_cpus("sample_received") + samples;
        while over_cpus("sample_received") < goal {}
    };
    spin_for(100);
    // The last sample is taken after this time, and right before the stop.
    let end = now();
    spin_for(1);
    let stream = finish(&stream, Vec::new());
    assert!(stream.lost.is_empty() && stream.samples.len() > 100);
    assert!(
        stream
            .samples
            .iter()
            .all(|sample| sample.pid == std::process::id())
    );
    assert!(stream.samples.iter().any(|sample| sample.time > end));
}

#[test]
fn a_recorder_that_was_stopped_says_what_it_lost_and_what_helps() {
    let scratch = Scratch::new();
    let said = scratch.sh(
        r#"oxprof record -e timer --call-graph fp -F 4000 --buffer-size 32K -- sh -c '
            $W/run-until sample_received 4000 $W/split 600; kill -STOP $PPID
            $W/run-until sample_lost_buffer_full 1500 $W/split 600 2; kill -CONT $PPID
            $W/run-until sample_received 4000 $W/split 600' 2>&1"#,
    );
    let info = scratch.info("oxprof.data");
    let (lost, causes) = (info["lost"].as_u64().unwrap(), &info["lost_by_cause"]);
    assert!(causes["buffer_full"].as_u64().unwrap() > 1000, "{info}");
    assert!(causes["elsewhere"].is_null(), "{info}");
    assert!(
        said.contains("to a full event buffer: raise --buffer-size"),
        "{said}"
    );
    for said in [said, scratch.sh("oxprof report 2>&1")] {
        assert!(
            said.contains("--buffer-size") && said.replace(',', "").contains(&lost.to_string()),
            "{said}"
        );
    }
    assert_split(&scratch.folded("oxprof.data"));
}
