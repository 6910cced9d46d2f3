// SPDX-License-Identifier: MIT OR Apache-2.0

//! A stress test on the debug kernel. The driver is started, stopped and reloaded with random
//! settings and failing allocations, while other threads write rubbish to its files and other
//! processes map code, load modules, unplug a CPU and suspend.
//!
//! `make test` stops after one round of that work and 10 starts. `make soak` sets `OXPROF_SOAK=full`
//! for at least 1,000 starts and 20 minutes. The harness fails the run if KASAN or lockdep report
//! anything, and each stream's counts must add up.

use oxprof_e2e::driver::{choose_kunit_suites, finish, path, try_set};
use oxprof_e2e::stream::{Frame, Stream};
use oxprof_e2e::truth::{Setting, Verdict, oxprof_samples};
use oxprof_e2e::{Scratch, module, repeat_until};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// The work that goes on beside the profiler. It repeats its steps until the file `stop` appears,
/// and adds a line to the file `rounds` each time it has done them all.
const NOISE: &str = r#"
    export TRUTH=/dev/null; cpu=/sys/devices/system/cpu/cpu1/online
    cp -r "$W"/turns "$W"/static "$W"/no-id "$W"/library "$OXPROF_MODULES"/test/variants/*.ko .
    echo freezer >/sys/power/pm_test; echo 0 >/sys/module/suspend/parameters/pm_test_delay
    mkdir m
    for step in './turns spawn 6 3 static/alpha static/omega' 'static/alpha 3 4 static/omega thread' \
        './turns fixed 60 2 library/alpha library/omega fork' './turns dlopen 20 2 library/alpha library/omega mmap' \
        './turns fixed 60 2 library/alpha library/omega mprotect' './turns memfd 2 20 static/alpha static/omega' \
        './turns overwrite 4 20 library/alpha library/omega' './turns module 2 20 alpha.ko omega.ko' \
        './turns bpf 2 20 - -' "echo 0 >$cpu; echo 1 >$cpu" 'echo freeze >/sys/power/state' \
        'unshare -pfm sh -ec "mount -t tmpfs none m; cp no-id/alpha m/x; m/x 50; rm m/x"'
    do echo "$step"; done >steps
    while :; do
        while read -r step; do [ ! -e stop ] || exit 0; eval "$step"; done <steps
        echo >>rounds
    done"#;

const SETTINGS: [&str; 9] = [
    "buffer_size",
    "buffer_watershed",
    "cpu_buffer_size",
    "cookie_limit",
    "backtrace_depth",
    "timer_period",
    "keep_idle",
    "target_pid",
    "user_unwind",
];

struct Random(u64);

impl Random {
    fn below(&mut self, bound: u64) -> u64 {
        self.0 = self
            .0
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) % bound
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
    }
}

/// Runs `work`, and makes its `nth` kernel allocation fail. Also returns whether it made that many.
fn failing<T>(nth: u64, work: impl FnOnce() -> T) -> (T, bool) {
    let control = File::options()
        .read(true)
        .write(true)
        .open("/proc/thread-self/fail-nth")
        .unwrap();
    let mut left = [0; 16];
    control.write_at(nth.to_string().as_bytes(), 0).unwrap();
    let result = work();
    control.read_at(&mut left, 0).unwrap();
    control.write_at(b"0", 0).unwrap();
    (result, left[0] == b'0')
}

/// Makes `per_cent` of the allocations in the driver's worker fail. That worker runs on the kernel's
/// unbound high-priority threads, so all of those are marked.
fn fail_in_workers(per_cent: u32) {
    let processes = fs::read_dir("/proc").unwrap().take_while(|_| per_cent > 0);
    for process in processes.map(|entry| entry.unwrap().path()) {
        let stat = fs::read_to_string(process.join("stat")).unwrap_or_default();
        if stat.contains(" (kworker/u") && stat.split(' ').nth(18) == Some("-20") {
            let _ = fs::write(process.join("make-it-fail"), "1");
        }
    }
    fs::write(
        "/sys/kernel/debug/failslab/probability",
        per_cent.to_string(),
    )
    .unwrap();
}

fn load() -> io::Result<()> {
    Ok(rustix::system::finit_module(
        File::open(module("oprofile.ko"))?,
        c"",
        0,
    )?)
}

fn mount_it() -> io::Result<()> {
    Ok(mount(
        "nodev",
        "/dev/oprofile",
        "oprofilefs",
        MountFlags::empty(),
        None,
    )?)
}

/// Unloads the module while other threads have its files open, and loads and mounts it again. The
/// first attempt at each has a failing allocation.
fn reload(random: &mut Random) {
    unmount("/dev/oprofile", UnmountFlags::DETACH).unwrap();
    while let Err(error) = rustix::system::delete_module(c"oprofile", libc::O_NONBLOCK) {
        assert_eq!(error, rustix::io::Errno::AGAIN);
        std::thread::sleep(Duration::from_millis(20));
    }
    if failing(1 + random.below(400), load).0.is_err() {
        load().unwrap();
    }
    if failing(1 + random.below(200), mount_it).0.is_err() {
        mount_it().unwrap();
    }
}

/// Writes random bytes to the control files, and reads those that can be read.
fn write_rubbish(seed: u64, done: &AtomicBool) {
    let mut random = Random(seed);
    while !done.load(Relaxed) {
        let alphabet = b"0123456789x\n \xff-f";
        let bytes: Vec<u8> = (0..random.below(60) >> random.below(4))
            .map(|_| random.pick(alphabet))
            .collect();
        let _ = fs::write(path(random.pick(&SETTINGS)), &bytes);
        let _ = fs::write(path("dump"), &bytes);
        let _ = fs::read(path(random.pick(&[
            "cookies",
            "enable",
            "stats/notice_lost",
        ])));
        if random.below(50) == 0 {
            let _ = try_set("enable", 0);
        }
        std::thread::sleep(Duration::from_millis(150));
    }
}

fn configure(random: &mut Random) {
    let settings = [
        ("buffer_size", random.pick(&[4096, 65_536])),
        ("buffer_watershed", 100),
        ("cpu_buffer_size", random.pick(&[128, 4096])),
        ("cookie_limit", random.pick(&[1, 1000, 1000])),
        ("backtrace_depth", random.pick(&[0, 8, 1024])),
        ("timer_period", random.pick(&[1_000_000, 4_000_000])),
        ("user_unwind", random.pick(&[0, 0, 1])),
        ("arguments", 1),
    ];
    for (name, value) in settings {
        try_set(name, value).unwrap();
    }
}

/// Opens a stream and starts it. A rubbish setting or a failed allocation may prevent that.
fn start(name: &str) -> io::Result<File> {
    let stream = File::open(path(name))?;
    try_set("enable", 1).map(|()| stream)
}

/// One start and stop. Returns the stream if it was a version 2 one that was read to its end.
fn cycle(random: &mut Random) -> io::Result<Option<Stream>> {
    configure(random);
    let kind = random.below(8);
    let mut stream = start(if kind == 0 { "buffer" } else { "stream" })?;
    // Each start makes a workqueue, which may bring new threads that have to be marked.
    fail_in_workers(random.pick(&[0, 0, 0, 50]));
    std::thread::sleep(Duration::from_millis(random.below(400)));
    if kind < 2 {
        // The stream is closed while sampling goes on, as if its reader were killed.
        return Ok(None);
    }
    let mut bytes = vec![0; 1 + random.below(5000) as usize];
    let len = stream.read(&mut bytes)?;
    bytes.truncate(len);
    Ok(Some(finish(&stream, bytes)))
}

/// Records two libraries that take turns beside a thread that forks, and judges the names.
fn judge_names(scratch: &Scratch, turns: u32) -> Verdict {
    let mut verdict = Verdict::default();
    repeat_until(|| {
        let log = scratch.sh(&format!(
            "rm -f truth; TRUTH=truth oxprof record -e timer -g -F 250 -- \
            ./turns fixed {turns} 4 library/alpha library/omega fork; cat truth",
        ));
        scratch.info("oxprof.data");
        verdict.add(oxprof_samples(scratch), &log, Setting::User);
        verdict.right > 50
    });
    verdict
}

#[test]
fn soak() {
    let full = std::env::var_os("OXPROF_SOAK").is_some_and(|length| length == "full");
    let (seconds, least_cycles, least_loads, stride) = if full {
        (1200, 1000, 100, 1)
    } else {
        (0, 10, 1, 9)
    };
    let scratch = Scratch::new();
    choose_kunit_suites("none");
    scratch.sh(
        "cd /sys/kernel/debug
        for kind in failslab fail_page_alloc; do
            echo 0 >$kind/verbose; echo N >$kind/ignore-gfp-wait; echo Y >$kind/task-filter; echo -1 >$kind/times
        done",
    );
    let began = Instant::now();
    let mut random = Random(7);

    // Make each `stride`th allocation of an open and a start fail in turn, until there are no more.
    configure(&mut random);
    let sites = (1..)
        .step_by(stride)
        .take_while(|&nth| failing(nth, || start("stream")).1)
        .count();
    assert!(sites * stride > 20, "{sites}");

    let mut noise = scratch.command(NOISE).spawn().unwrap();
    let (mut cycles, mut loads, mut refused, mut samples, mut unknown) = (0, 0, 0, 0, 0);
    let mut lost = BTreeMap::<u64, u64>::new();
    let rounds = || fs::read(scratch.path().join("rounds")).map_or(0, |lines| lines.len());
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for seed in [1, 2] {
            let done = &done;
            scope.spawn(move || write_rubbish(seed, done));
        }
        let cycling = scope.spawn(|| {
            while began.elapsed().as_secs() < seconds
                || cycles < least_cycles
                || loads < least_loads
                || samples <= 100
                || (rounds() == 0 && noise.try_wait().unwrap().is_none())
            {
                match cycle(&mut random) {
                    Err(error) => {
                        assert!(
                            [libc::EINVAL, libc::ENOMEM].contains(&error.raw_os_error().unwrap()),
                            "{error}"
                        );
                        refused += 1;
                        continue;
                    }
                    Ok(None) => {}
                    Ok(Some(stream)) => {
                        samples += stream.samples.len();
                        let frames = stream
                            .samples
                            .iter()
                            .filter_map(|sample| sample.user.first());
                        unknown += frames
                            .filter(|frame| matches!(frame, Frame::Unknown(_)))
                            .count();
                        stream
                            .lost
                            .iter()
                            .for_each(|(cause, count)| *lost.entry(*cause).or_default() += count);
                    }
                }
                cycles += 1;
                if cycles % 10 == 0 {
                    fail_in_workers(0);
                    reload(&mut random);
                    loads += 1;
                    let seconds = began.elapsed().as_secs();
                    println!("{seconds} s: {cycles} cycles, {loads} loads, {samples} samples, lost {lost:?}");
                }
            }
        });
        let outcome = cycling.join();
        done.store(true, Relaxed);
        outcome.unwrap();
    });
    fail_in_workers(0);
    let verdict = judge_names(&scratch, if full { 300 } else { 60 });
    scratch.sh("touch stop");
    let noise = noise.wait().unwrap();
    println!(
        "{} s, {sites} failed allocations at start, {cycles} cycles ({refused} more refused), {loads} loads, \
        {} rounds of noise, {samples} samples ({unknown} unknown), lost by cause {lost:?}, names {verdict:?}",
        began.elapsed().as_secs(),
        rounds(),
    );
    assert!(noise.success());
    assert!(verdict.wrong.is_empty());
    assert!(
        !full || lost.contains_key(&4),
        "no allocation failed in a worker"
    );

    // An object counts as leaked once it is five seconds old and two scans have missed it.
    let leaks = scratch.sh(
        r#"umount /dev/oprofile; rmmod oprofile; sleep 5; leaks=/sys/kernel/debug/kmemleak
        echo scan >$leaks; echo scan >$leaks; cat $leaks
        insmod "$OXPROF_MODULES/oprofile.ko"; mount -t oprofilefs nodev /dev/oprofile"#,
    );
    assert_eq!(leaks, "");
}
