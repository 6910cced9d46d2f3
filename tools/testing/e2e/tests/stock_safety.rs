// SPDX-License-Identifier: MIT OR Apache-2.0

//! Who may profile, and that profiling leaves the machine as it was.

use oxprof_e2e::driver::{capture, finish, fresh, get, path, set, start, try_set};
use oxprof_e2e::{Scratch, repeat_until};
use std::fs::File;

#[test]
fn only_the_machines_administrator_gets_in() {
    fresh(&[]);
    let scratch = Scratch::new();
    let stream = start();
    let users = [
        "setpriv --reuid=65534 --regid=65534 --clear-groups",
        "setpriv --bounding-set=-sys_admin",
        "unshare -Ur",
    ];
    let attempts = [
        ": <stream",
        ": <buffer",
        ": <cookies",
        "echo 0 >enable",
        "echo 1 >dump",
        "echo 1 >target_pid",
    ];
    for user in users {
        scratch.sh(&format!("cd /dev/oprofile; {user} cat enable"));
        for attempt in attempts {
            let said = scratch.sh(&format!(
                "cd /dev/oprofile; ! {user} sh -c '{attempt}' 2>&1"
            ));
            assert!(
                said.contains("not permitted") || said.contains("denied"),
                "{user} {attempt}: {said}"
            );
        }
    }
    scratch.sh("mkdir m; ! unshare -Urm mount -t oprofilefs nodev m");
    assert_eq!(scratch.sh("find /dev/oprofile -perm /022"), "");
    assert_eq!(get("enable"), 1);
    finish(&stream, Vec::new());
}

#[test]
fn sizes_and_periods_have_limits() {
    fresh(&[]);
    for (name, value) in [
        ("timer_period", 19_999),
        ("buffer_size", u64::MAX),
        ("cpu_buffer_size", 1 << 61),
        ("cookie_limit", 0),
    ] {
        assert_eq!(
            try_set(name, value).unwrap_err().raw_os_error(),
            Some(libc::EINVAL),
            "{name}"
        );
    }
    set("buffer_size", 1 << 27);
    assert_eq!(
        File::open(path("stream")).unwrap_err().raw_os_error(),
        Some(libc::ENOMEM)
    );
}

#[test]
fn work_goes_on_at_the_shortest_period() {
    fresh(&[
        ("timer_period", 20_000),
        ("backtrace_depth", 1024),
        ("keep_idle", 1),
    ]);
    let mut recorded = 0;
    repeat_until(|| {
        let work = "$W/syscalls 1 & $W/syscalls 1; wait; ls -R /dev";
        let stream = capture(|| drop(Scratch::new().sh(work)));
        println!("taken {}, lost {:?}", stream.taken, stream.lost);
        recorded += stream.samples.len();
        recorded > 1000
    });
}

#[test]
fn sampling_goes_on_when_a_cpu_comes_back() {
    fresh(&[("timer_period", 1_000_000)]);
    let online = "/sys/devices/system/cpu/cpu1/online";
    let scratch = Scratch::new();
    scratch.sh(&format!("echo 0 >{online}"));
    let stream = capture(|| {
        for name in ["first", "second"] {
            scratch.sh(&format!(
                "echo 1 >{online}; cp $W/split {name}
                taskset 2 $W/run-until cpu1/sample_received 300 ./{name} 600; echo 0 >{online}"
            ));
        }
    });
    scratch.sh(&format!("echo 1 >{online}"));
    for name in ["first", "second"] {
        stream.assert_one_timer(name, 1, 1_000_000);
    }
}

#[test]
fn the_module_stays_while_its_stream_is_open_and_goes_when_the_reader_is_killed() {
    fresh(&[]);
    Scratch::new().sh(r#"exec 3</dev/oprofile/stream; cat <&3 >raw & exec 3<&-
        echo 1 >/dev/oprofile/enable
        if umount /dev/oprofile; then exit 1; fi
        umount -l /dev/oprofile
        if rmmod oprofile; then exit 1; fi
        kill -9 $!; wait; rmmod oprofile
        insmod "$OXPROF_MODULES/oprofile.ko"; mount -t oprofilefs nodev /dev/oprofile"#);
}
