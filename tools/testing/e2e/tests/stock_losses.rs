// SPDX-License-Identifier: MIT OR Apache-2.0

//! Taken = recorded + lost, by cause. Parsing a stream checks the sum.

use oxprof_e2e::driver::{capture, finish, fresh, get, over_cpus, set, start};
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

/// Runs two copies of one program, each under its own name.
const TWO_PROGRAMS: &str = r#"cp "$W/split" one; cp "$W/split" two; ./one 3 & ./two 3; wait"#;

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
    let scratch = Scratch::new();
    let mut stream = start();
    let mut programs = scratch.command(TWO_PROGRAMS).spawn().unwrap();
    let mut bytes = Vec::new();
    while programs.try_wait().unwrap().is_none() {
        std::thread::sleep(std::time::Duration::from_millis(400));
        // An odd size, which splits records and words.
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
    assert_eq!(stream.taken, over_cpus("sample_received"));
    assert_files_match_tasks(&stream);
}

#[test]
fn a_starved_worker_loses_counted_samples_and_no_names() {
    fresh(&SMALLEST);
    set("buffer_size", 1 << 20);
    // Real-time tasks on both CPUs keep the worker from running.
    let stream = capture(|| drop(Scratch::new().sh(&TWO_PROGRAMS.replace("./", "chrt -f 1 ./"))));
    assert!(stream.lost_to(RING_FULL) > 100, "{:?}", stream.lost);
    assert_eq!(stream.lost_to(RING_FULL), over_cpus("sample_lost_overflow"));
    assert_files_match_tasks(&stream);
}

#[test]
fn a_full_cookie_table_loses_counted_samples() {
    fresh(&[("cookie_limit", 1), ("timer_period", 1_000_000)]);
    let stream = capture(|| drop(Scratch::new().sh(TWO_PROGRAMS)));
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
    let end = now() + 500_000_000;
    while now() < end {}
    let stream = finish(&stream, Vec::new());
    assert!(stream.lost.is_empty() && stream.samples.len() > 100);
    assert!(
        stream
            .samples
            .iter()
            .all(|sample| sample.pid == std::process::id())
    );
    assert!(
        stream
            .samples
            .iter()
            .any(|sample| sample.time > end - 50_000_000)
    );
}

#[test]
fn a_recorder_that_was_stopped_says_what_it_lost_and_what_helps() {
    let scratch = Scratch::new();
    let said = scratch.sh(
        r#"oxprof record -e timer -g -F 4000 --buffer-size 32K -- sh -c '
            "$W/split" 1; kill -STOP $PPID; "$W/split" 3 2; kill -CONT $PPID; "$W/split" 1' 2>&1"#,
    );
    let lost = scratch.info("oxprof.data")["lost"].as_u64().unwrap();
    assert!(lost > 1000, "{said}");
    for said in [said, scratch.sh("oxprof report 2>&1")] {
        assert!(
            said.contains("--buffer-size") && said.replace(',', "").contains(&lost.to_string()),
            "{said}"
        );
    }
    assert_split(&scratch.folded("oxprof.data"));
}
