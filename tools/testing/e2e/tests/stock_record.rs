// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof record` on the real driver: what it records, how it ends, and how it fails.

use oxprof_e2e::{AWAIT, Scratch, driver, number, repeat_until};

/// Runs a script whose last command must fail with one line that has all of `words`.
#[track_caller]
fn fails(scratch: &Scratch, script: &str, words: &[&str]) {
    let output = scratch.output(script);
    let line = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{script}: {line}");
    assert_eq!(line.lines().count(), 1, "{script}: {line}");
    assert!(
        words.iter().all(|word| line.contains(word)),
        "{script}: {line}"
    );
}

#[test]
fn a_command_and_its_children_are_recorded_and_nothing_else() {
    let scratch = Scratch::new();
    let said = scratch.sh(r#"umount /dev/oprofile; echo earlier >oxprof.data
        cp $W/split unrelated; ./unrelated 600 & trap "kill $!" EXIT
        SUDO_UID=12 SUDO_GID=34 oxprof record -g -- sh -c '
            $W/run-until sample_received 400 $W/split 600 2; $W/run-until sample_unrelated 101; exit 7' 2>&1 || echo status $?
        stat -c '%a %u %g' oxprof.data; cat oxprof.data.old"#);
    assert!(
        said.ends_with("next: oxprof report\nstatus 7\n600 12 34\nearlier\n"),
        "{said}"
    );
    assert!(said.contains("the timer is used"), "{said}");

    let (info, stacks) = (scratch.info("oxprof.data"), scratch.folded("oxprof.data"));
    assert!(
        said.contains(&format!("recorded {} samples and lost 0", stacks.total())),
        "{said}"
    );
    assert!(
        stacks.through(&["main", "round_", "heavy_caller", "heavy"]) > 100,
        "{stacks:?}"
    );
    assert_eq!(stacks.count(|stack| stack[0] == "unrelated"), 0);
    assert!(
        number(&info, "unrelated") > 100 && info["cut"] == false,
        "{info}"
    );
}

#[test]
fn a_signal_gives_a_whole_recording_and_a_kill_gives_its_beginning() {
    let scratch = Scratch::new();
    let status = scratch.sh(&format!(
        "{AWAIT}
        oxprof record -o term -- $W/split 600 & await term
        $W/run-until sample_received 200; kill -TERM $!; wait $! || echo $?"
    ));
    assert_eq!(status, "143\n");
    assert_eq!(scratch.info("term")["cut"], false);

    let program = scratch.spawn("exec $W/split 600");
    scratch.sh(&format!("{AWAIT}
        oxprof record -a -o int & await int; $W/run-until sample_received 200; kill -INT $!; wait $!"));
    assert_eq!(scratch.info("int")["cut"], false);

    let status = scratch.sh(&format!(
        "{AWAIT}
        oxprof record -a -g -o kill & await kill
        until oxprof export --format folded -i kill 2>/dev/null | grep -q heavy; do sleep 0.2; done
        kill -KILL $!; wait $! || echo $?
        oxprof record -o after -- true"
    ));
    drop(program);
    assert_eq!(status, "137\n");
    assert_eq!(scratch.partial_info("kill")["cut"], true);
    for file in ["term", "int", "kill"] {
        assert!(scratch.folded(file).through(&["heavy"]) > 0, "{file}");
    }
    assert!(
        scratch
            .sh("oxprof report -i kill 2>&1")
            .contains("cut short")
    );
}

#[test]
fn each_failure_is_one_line_with_a_remedy_and_spares_the_earlier_recording() {
    let scratch = Scratch::new();
    scratch.sh("chmod 777 .; echo earlier >oxprof.data");
    let record = "oxprof record --backend driver -e timer";
    let cases: [(&str, &str, &[&str]); 7] = [
        (
            "setpriv --reuid 65534 ",
            "-- touch ran",
            &["needs root", "sudo"],
        ),
        (
            "exec 3</dev/oprofile/stream; ",
            "-- touch ran",
            &["busy", "stop that one"],
        ),
        (
            "unshare --pid --fork ",
            "-- touch ran",
            &["PID namespace", "on the host"],
        ),
        ("", "-p 4000000", &["no process has the ID 4000000", "ps"]),
        (
            "",
            "-e cycles -- touch ran",
            &["cannot sample cycles", "oxprof list"],
        ),
        ("", "-c 5 -- touch ran", &["nanoseconds", "20000"]),
        ("", "-- ./missing", &["cannot run ./missing", "not found"]),
    ];
    for (before, after, words) in cases {
        fails(&scratch, &format!("{before}{record} {after}"), words);
    }
    let nested = format!("{record} -o /dev/null -- sh -c 'exec {record} -a 2>&3' 3>&2 2>/dev/null");
    fails(&scratch, &nested, &["busy"]);
    let unloaded = r#"umount /dev/oprofile; rmmod oprofile; status=0; oxprof record --backend driver -a || status=$?
        insmod "$OXPROF_MODULES/oprofile.ko"; mount -t oprofilefs nodev /dev/oprofile; exit $status"#;
    fails(&scratch, unloaded, &["not loaded", "modprobe oprofile"]);
    assert_eq!(
        scratch.sh("ls -A; cat oxprof.data"),
        "oxprof.data\nearlier\n"
    );

    // The first period has a random length, so even this run may get a sample.
    repeat_until(|| {
        let said = scratch.sh(&format!("{record} -F 1 -- true 2>&1"));
        said.lines().last().unwrap().contains("no samples")
    });
}

#[test]
fn a_run_leaves_the_settings_and_its_commands_parent_alone() {
    let settings = || ["buffer_size", "user_unwind", "timer_period"].map(driver::get);
    driver::fresh(&[("timer_period", 7_000_000)]);
    let before = settings();
    // The command asks to be killed when the thread that started it ends, so it survives only if
    // that thread lives on. Its higher real-time priority makes it ask before the recorder goes on.
    Scratch::new().sh("setpriv --pdeathsig KILL true; chrt -f 1 taskset 1 \
        oxprof record --call-graph table -- chrt -f 2 setpriv --pdeathsig KILL sleep 0.2");
    assert_eq!(settings(), before);
}

#[test]
fn a_parent_that_ignores_its_children_gets_a_status_and_a_whole_recording() {
    let scratch = Scratch::new();
    let record = "env --ignore-signal=CHLD oxprof record -e timer --";
    let ended = scratch.output(&format!("{record} sh -c 'exit 7'"));
    assert_eq!(ended.status.code(), Some(7), "{ended:?}");
    assert_eq!(scratch.info("oxprof.data")["cut"], false);
    fails(&scratch, &format!("{record} ./absent"), &["not found"]);
}

#[test]
fn a_full_disk_leaves_the_earlier_recording_and_the_whole_part_of_the_new_one() {
    let scratch = Scratch::new();
    let script = r#"mkdir disk; mount -t tmpfs -o size=16k small disk; echo earlier >disk/data
        head -c 12k /dev/zero >disk/filler
        oxprof record -e timer -o disk/data -- touch ran 2>&1 || ls -A . disk
        truncate -s 0 disk/filler; status=0
        oxprof record -e timer -g -F 2000 -o disk/data -- $W/split 60 || status=$?
        cp disk/data* .; exit $status"#;
    std::fs::write(scratch.path().join("script"), script).unwrap();
    fails(
        &scratch,
        "unshare --mount sh -e script >listing",
        &["disk is full", "-o"],
    );
    let listing = scratch.sh("tail -n +2 listing; cat data.old");
    assert_eq!(
        listing,
        ".:\ndisk\nlisting\nscript\n\ndisk:\ndata\nfiller\nearlier\n"
    );
    assert_eq!(scratch.partial_info("data")["cut"], true);
    assert!(scratch.folded("data").through(&["heavy"]) > 100);
}

#[test]
fn list_and_doctor_describe_the_guest() {
    let scratch = Scratch::new();
    assert!(scratch.sh("oxprof list").starts_with("timer "));
    let verdicts = scratch.sh("oxprof doctor");
    assert!(
        verdicts.contains("ok    module") && verdicts.contains("ok    mount"),
        "{verdicts}"
    );
    let verdicts = scratch
        .sh("echo 3 >/proc/sys/kernel/perf_event_paranoid; ! setpriv --reuid 65534 oxprof doctor");
    assert!(
        verdicts.contains("FAIL  rights     profiling needs root")
            && verdicts.contains("sudo sysctl kernel.perf_event_paranoid=2"),
        "{verdicts}"
    );
}
