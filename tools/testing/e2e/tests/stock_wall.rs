// SPDX-License-Identifier: MIT OR Apache-2.0

//! The wall clock on two CPUs. `icount_wall.rs` has the tests that compare it with a program's clocks.

mod waiting;

use oxprof_e2e::{Scratch, driver};
use waiting::{SLACK, length, rows, times};

#[test]
fn threads_that_move_between_cpus_add_up_to_their_lives() {
    waiting::check_short_waits("move", 5000);
}

#[test]
fn threads_that_never_wake_have_whole_stacks_however_small_the_buffer_is() {
    waiting::check_sleepers(600, "--buffer-size 128K");
}

#[test]
fn the_whole_machine_is_accounted_for() {
    waiting::check_machine();
}

#[test]
fn a_thread_keeps_its_time_through_an_exec_that_changes_its_id() {
    let scratch = Scratch::new();
    scratch.sh("oxprof record -e wall -- $W/waits exec");
    let length = length(&scratch);
    for filter in ["--through sleep_and_exec", "--process sleep"] {
        let time: u64 = times(&scratch, &format!("{filter} --state sleeping"))
            .iter()
            .sum();
        assert!(
            (300_000_000 - SLACK..length - 299_000_000 + SLACK).contains(&time),
            "{time}"
        );
    }
}

#[test]
fn a_waker_outside_the_command_stays_anonymous() {
    let scratch = Scratch::new();
    scratch.sh("mkfifo fifo; cp $(command -v dd) secret
        (exec >fifo; sleep 0.3; ./secret if=/dev/zero bs=1 count=1 2>/dev/null) &
        oxprof record -e wall -- sh -c 'cat fifo >/dev/null; sleep 0.1'");
    let wakers = rows(&scratch, "--by program --wakers '*'");
    let has = |name: &str| wakers.iter().any(|it| it["program"] == name);
    assert!(has("[other process]") && has("[interrupt]"), "{wakers:?}");
    let all = scratch.sh("oxprof dump");
    assert!(
        !all.contains("secret") && !all.contains("pipe_write"),
        "{all}"
    );
}

#[test]
fn a_thread_that_io_uring_makes_is_sampled() {
    let scratch = Scratch::new();
    scratch.sh("oxprof record -e wall -- $W/waits ring");
    assert!(times(&scratch, "--thread 'iou-sqp*'").iter().sum::<u64>() > 200_000_000);
}

#[test]
fn a_flight_recorder_keeps_the_part_of_a_wait_that_is_in_its_window() {
    let scratch = Scratch::new();
    scratch.sh("oxprof record -e wall --keep-last 300ms --duration 1s -- $W/waits sleep 1");
    assert_eq!(scratch.partial_info("oxprof.data")["lost"], 0);
    let time = times(&scratch, "--through sleep_for_good")[0];
    assert!((1..300_000_000 + SLACK).contains(&time), "{time}");
}

#[test]
fn the_classic_stream_refuses_it() {
    driver::fresh(&[("wall_enable", 1)]);
    let buffer = std::fs::File::open(driver::path("buffer")).unwrap();
    let error = driver::try_set("enable", 1).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::EOPNOTSUPP));
    drop(buffer);
    assert_eq!(driver::get("wall_enable"), 0);
}
