// SPDX-License-Identifier: MIT OR Apache-2.0

//! Who may profile, and that profiling leaves the machine as it was.

use oxprof_e2e::Scratch;
use oxprof_e2e::driver::{capture, finish, fresh, get, path, set, start, try_set};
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
#[ignore = "it cannot be undone, so `make test` gives it a guest of its own"]
fn lockdown_keeps_everyone_out() {
    let lock = "mount -t securityfs none /sys/kernel/security; echo confidentiality >/sys/kernel/security/lockdown";
    File::open(path("stream")).unwrap();
    Scratch::new().sh(lock);
    for name in ["stream", "buffer", "cookies"] {
        assert_eq!(
            File::open(path(name)).unwrap_err().raw_os_error(),
            Some(libc::EPERM)
        );
    }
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
    let stream = capture(|| {
        drop(Scratch::new().sh(r#""$W/syscalls" 1 & "$W/syscalls" 1; wait; ls -R /dev"#))
    });
    println!("taken {}, lost {:?}", stream.taken, stream.lost);
    assert!(stream.samples.len() > 1000);
}

#[test]
fn sampling_goes_on_when_a_cpu_comes_back() {
    fresh(&[("timer_period", 1_000_000)]);
    let online = "/sys/devices/system/cpu/cpu1/online";
    let scratch = Scratch::new();
    scratch.sh(&format!("echo 0 >{online}"));
    let stream = capture(|| {
        for name in ["first", "second"] {
            scratch.sh(&format!(r#"echo 1 >{online}; cp "$W/split" {name}; taskset 2 ./{name} 0.5; echo 0 >{online}"#));
        }
    });
    scratch.sh(&format!("echo 1 >{online}"));
    for name in ["first", "second"] {
        let samples = stream
            .samples
            .iter()
            .filter(|sample| sample.process_name == name && sample.cpu == 1);
        // Many more would mean that two timers ran.
        assert!((100..700).contains(&samples.count()), "{name}");
    }
}

#[test]
#[ignore = "it needs `vm --suspendable`, so `make test` runs it in another guest"]
fn after_a_suspend_sampling_goes_on_everywhere() {
    fresh(&[("timer_period", 1_000_000)]);
    // The kernel goes all the way down, with the other CPUs off and its clock stopped, and turns
    // round before the firmware.
    let suspend = r#"echo core >/sys/power/pm_test; echo 1 >/sys/module/suspend/parameters/pm_test_delay
        echo deep >/sys/power/mem_sleep; echo mem >/sys/power/state; dmesg | grep -q 'CPU 1 is now offline'
        cp "$W/split" after; taskset 1 ./after 0.5; taskset 2 ./after 0.5"#;
    let stream = capture(|| drop(Scratch::new().sh(suspend)));
    for cpu in 0..2 {
        let samples = stream
            .samples
            .iter()
            .filter(|sample| sample.process_name == "after" && sample.cpu == cpu);
        assert!((100..700).contains(&samples.count()), "CPU {cpu}");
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

#[test]
fn a_long_recording_holds_no_mount_lock_or_program() {
    let scratch = Scratch::new();
    std::fs::write(
        scratch.path().join("case"),
        r#"mkdir m; mount -t tmpfs none m; cp "$W/holder" m/x; m/x m/lock; sleep 0.5
        flock -n m/lock true; m/lock --quit
        cp "$W/split" m/x; m/x 0.2; sleep 0.5; umount m"#,
    )
    .unwrap();
    let stacks = scratch.record("-e timer -g -F 2000 -- sh -e case");
    assert!(
        stacks.through(&["hold"]) > 50 && stacks.through(&["heavy"]) > 50,
        "{stacks:?}"
    );
}

#[test]
fn an_idle_machine_wakes_nobody_and_stores_nothing() {
    fresh(&[("timer_period", 1_000_000)]);
    let mut sleeper = Scratch::new()
        .command("exec sleep 100")
        .current_dir("/")
        .spawn()
        .unwrap();
    std::thread::sleep(std::time::Duration::from_secs(1));
    set("target_pid", sleeper.id());
    let scratch = Scratch::new();
    let tracing = "/sys/kernel/debug/tracing";
    let stream = capture(|| {
        scratch.sh(&format!("echo >{tracing}/trace; echo 1 >{tracing}/events/workqueue/workqueue_execute_start/enable; sleep 2"));
        let trace = scratch.sh(&format!(
            "echo 0 >{tracing}/events/enable; cat {tracing}/trace"
        ));
        assert!(
            trace.contains("workqueue_execute_start") && !trace.contains("oprofile"),
            "{trace}"
        );
    });
    sleeper.kill().and_then(|()| sleeper.wait()).unwrap();
    assert!(stream.idle > 500 && stream.samples.is_empty(), "{stream:?}");
}
