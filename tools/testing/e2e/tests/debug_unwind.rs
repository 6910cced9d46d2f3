// SPDX-License-Identifier: MIT OR Apache-2.0

//! Bad unwind tables, under KASAN and lockdep.

use oxprof_e2e::stream::Frame;
use oxprof_e2e::{Scratch, driver};
use std::fs::File;
use std::os::fd::AsRawFd;

const LOAD_TABLE: u64 = 0xbc04;
/// From offset 0 on, the CFA is `rsp + 8` and the return address lies below it.
const LEAF: [u64; 2] = [8 << 32, 0x0207_0000_ffff_fff8];

fn request(stream: &File, words: *const u64) -> Result<(), i32> {
    // SAFETY: the request only reads our memory, and fails where it cannot.
    match unsafe { libc::ioctl(stream.as_raw_fd(), LOAD_TABLE, words) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error().raw_os_error().unwrap()),
    }
}

fn load(stream: &File, cookie: u64, rows: &[[u64; 2]]) -> Result<(), i32> {
    let words = [&[cookie, rows.len() as u64], rows.as_flattened()].concat();
    request(stream, words.as_ptr())
}

#[test]
fn tables_are_checked_and_counted() {
    driver::fresh(&[]);
    assert_eq!(
        load(&File::open(driver::path("stream")).unwrap(), 16, &[LEAF]),
        Err(libc::EINVAL)
    );

    driver::set("user_unwind", 1);
    let stream = File::open(driver::path("stream")).unwrap();
    assert_eq!(request(&stream, std::ptr::null()), Err(libc::EFAULT));
    for len in [(1 << 23) + 1, 1 << 60, u64::MAX] {
        assert_eq!(request(&stream, [16, len].as_ptr()), Err(libc::EINVAL));
    }
    for cookie in [0, 3, 15, (1 << 23) - 1, (1 << 32) + 16] {
        assert_eq!(load(&stream, cookie, &[LEAF]), Err(libc::EINVAL));
    }
    let (no_form, no_register) = ([0, 12 << 56], [0, 0x0210 << 48]);
    for rows in [&[][..], &[LEAF, LEAF], &[no_form], &[no_register]] {
        assert_eq!(load(&stream, 16, rows), Err(libc::EINVAL));
    }
    for cookie in 16..16 + 4096 {
        assert_eq!(load(&stream, cookie, &[LEAF]), Ok(()));
    }
    assert_eq!(load(&stream, 16, &[LEAF]), Err(libc::EEXIST));
    assert_eq!(load(&stream, 1, &[LEAF]), Err(libc::ENOSPC));
}

/// Makes a table of well-formed but random rules that covers the first two megabytes of a file.
fn random_table(seed: &mut u64) -> Vec<[u64; 2]> {
    let mut below = |bound: u64| {
        *seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (*seed >> 32) % bound
    };
    let starts = (0..1 << 14)
        .step_by(3)
        .chain((1 << 14..1 << 21).step_by(1000));
    let rows = starts.map(|start| {
        let form = [2, 2, 2, 2, 2, 2, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11][below(16) as usize];
        let words = [below(6), below(6), below(6), below(1 << 29)][below(4) as usize];
        let link = if form == 3 {
            below(16)
        } else {
            (8 * below(4)).wrapping_sub(16) & 0xffff_ffff
        };
        let base = [7, 7, 7, 6, below(16)][below(5) as usize];
        let rest = (below(1 << 16) << 32) | (base << 48) | (below(3) << 60) | (below(3) << 62);
        match form {
            5..=9 => [start, form << 56],
            _ => [start | (words << 35), link | rest | (form << 56)],
        }
    });
    rows.collect()
}

#[test]
fn random_rules_do_no_harm() {
    // With user_unwind at 2, the driver both unwinds each stack and copies it.
    let settings = [
        ("user_unwind", 2),
        ("backtrace_depth", 1024),
        ("timer_period", 4_000_000),
    ];
    driver::fresh(&settings);
    driver::set("buffer_size", 1 << 22);
    let (stream, mut seed) = (File::open(driver::path("stream")).unwrap(), 9);
    for cookie in (16..32).chain([1]) {
        assert_eq!(load(&stream, cookie, &random_table(&mut seed)), Ok(()));
    }
    driver::set("enable", 1);
    Scratch::new().sh(
        "for shape in variable realigned signalled other_stack vdso stubs thread jit
        do $W/run-until sample_received 75 $W/shapes 600000 $shape; done",
    );
    let stream = driver::finish(&stream, Vec::new());

    let in_files = stream
        .samples
        .iter()
        .filter(|it| matches!(it.user[..], [Frame::File(..), ..]));
    let mut ends: Vec<_> = in_files.map(|sample| sample.end).collect();
    assert!(ends.len() > 100);
    ends.sort_unstable();
    ends.dedup();
    assert!(ends.len() >= 3, "{ends:?}");
}
