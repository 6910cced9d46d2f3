// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof record` on the real driver: what it records, how it ends, and how it fails.

use oxprof_e2e::{Scratch, driver};
use serde_json::Value;

/// `await FILE` waits until a recorder has begun to write `FILE`.
const AWAIT: &str = "await() { until [ -s $1 ]; do sleep 0.05; done; }\n";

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

fn number(info: &Value, key: &str) -> u64 {
    info[key].as_u64().unwrap()
}

#[test]
fn a_command_and_its_children_are_recorded_and_nothing_else() {
    let scratch = Scratch::new();
    let said = scratch.sh(r#"umount /dev/oprofile; echo earlier >oxprof.data
        cp $W/split stranger; ./stranger 60 & trap "kill $!" EXIT
        SUDO_UID=12 SUDO_GID=34 oxprof record -g -- sh -c '$W/split 0.4 2; exit 7' 2>&1 || echo status $?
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
    assert_eq!(stacks.count(|stack| stack[0] == "stranger"), 0);
    assert!(
        number(&info, "unrelated") > 100 && info["cut"] == false,
        "{info}"
    );
    // The driver's own statistics count every call of the handler.
    let calls = ["taken", "unrelated", "idle"].map(|key| number(&info, key));
    assert!(
        driver::over_cpus("sample_received") <= calls.iter().sum(),
        "{info}"
    );
    assert!(driver::over_cpus("sample_received") >= calls[0], "{info}");
}

#[test]
fn a_running_process_and_the_whole_machine_can_be_recorded_for_a_time() {
    let scratch = Scratch::new();
    scratch.sh(r#"cp $W/split other; ./other 61 & other=$!
        $W/split 62 & trap "kill $! $other" EXIT
        oxprof record -p $! --duration 400ms -F 1000 -o one
        oxprof record -a --duration 0.4 -c 1000000 --no-arguments --depth 1 -o all -- sleep 63"#);
    let (one, all) = (scratch.folded("one"), scratch.folded("all"));
    assert!(
        one.total() > 50 && one.count(|stack| stack[0] != "split") == 0,
        "{one:?}"
    );
    for process in ["split", "other"] {
        let wanted = |stack: &[String]| stack == [process, "heavy_caller", "heavy"];
        assert!(all.count(wanted) > 20, "{all:?}");
    }
    for file in ["one", "all"] {
        let info = scratch.info(file);
        assert!(
            (400_000_000..5_000_000_000).contains(&number(&info, "duration_ns")),
            "{info}"
        );
        assert_eq!(info["events"][0]["period"], 1_000_000);
    }
    let processes = |file| {
        scratch.sh(&format!(
            "oxprof dump --json -i {file} | grep '\"type\":\"process\"'"
        ))
    };
    assert!(processes("one").contains(r#"/split","62"]"#));
    assert!(!processes("all").contains(r#""arguments":[""#));
    assert_eq!(scratch.info("all")["command"], serde_json::json!(["sleep"]));
}

#[test]
fn a_signal_gives_a_whole_recording_and_a_kill_gives_its_beginning() {
    let scratch = Scratch::new();
    let statuses = scratch.sh(&format!(r#"{AWAIT}
        oxprof record -o term -- $W/split 60 & await term; sleep 0.5; kill -TERM $!; wait $! || echo $?
        $W/split 60 & trap "kill $!" EXIT
        oxprof record -a -o int & await int; sleep 0.5; kill -INT $!; wait $!
        oxprof record -a -g -o kill & await kill
        until oxprof export --format folded -i kill 2>/dev/null | grep -q heavy; do sleep 0.2; done
        kill -KILL $!; wait $! || echo $?
        oxprof record -o after -- true"#));
    assert_eq!(statuses, "143\n137\n");
    for (file, cut) in [("term", false), ("int", false), ("kill", true)] {
        assert_eq!(scratch.info(file)["cut"], cut, "{file}");
        assert!(scratch.folded(file).through(&["heavy"]) > 0, "{file}");
    }
    assert!(
        scratch
            .sh("oxprof report -i kill 2>&1")
            .contains("cut short")
    );
}

#[test]
fn a_stopped_recorder_counts_its_losses_and_says_what_helps() {
    let scratch = Scratch::new();
    let said = scratch.sh(&format!(
        r#"{AWAIT}
        oxprof record -g -F 5000 --buffer-size 3K -o data -- $W/split 1.2 2>&1 &
        await data; kill -STOP $!; sleep 0.8; kill -CONT $!; wait $!"#
    ));
    assert!(
        said.contains("to a full event buffer: raise --buffer-size"),
        "{said}"
    );
    let info = scratch.info("data");
    assert!(
        number(&info["lost_by_cause"], "buffer_full") > 100,
        "{info}"
    );
    assert_eq!(info["lost_by_cause"]["elsewhere"], Value::Null, "{info}");
}

#[test]
fn the_flight_recorder_writes_its_last_moments_on_a_signal_and_at_the_end() {
    let scratch = Scratch::new();
    scratch.sh(&format!(r#"{AWAIT}
        for name in first second third; do cp $W/split $name; done
        oxprof record -g --keep-last 300ms -o data -- sh -ec './first 0.3
            ./second 60 & sleep 1; kill -USR2 $PPID; until [ -s data.1 ]; do sleep 0.1; done; kill $!
            exec ./third 0.7'"#));
    for (file, process) in [("data.1", "second"), ("data", "third")] {
        let stacks = scratch.folded(file);
        let count = |name| stacks.count(|stack| stack[0] == name);
        assert!(
            count(process) > 50 && stacks.through(&["heavy"]) > 20,
            "{stacks:?}"
        );
        assert_eq!(
            ["first", "second", "third"].map(count).iter().sum::<u64>(),
            count(process)
        );
        assert_eq!(scratch.info(file)["duration_ns"], 300_000_000);
    }
}

#[test]
fn an_idle_recorder_is_not_woken() {
    let scratch = Scratch::new();
    let switches = scratch.sh(&format!(
        r#"{AWAIT}
        sleep 60 & sleeper=$!; sleep 0.2
        oxprof record -p $sleeper -o data 2>said & await data; sleep 0.5
        grep ctxt /proc/$!/status >before; sleep 1; grep ctxt /proc/$!/status | diff before -
        kill $sleeper; wait $!"#
    ));
    assert_eq!(switches, "");
    let info = scratch.info("data");
    assert!(
        number(&info, "recorded") < 20 && number(&info, "bytes") < 4000,
        "{info}"
    );
}

#[test]
fn idle_samples_are_stored_only_on_request() {
    let scratch = Scratch::new();
    let stored = |arguments| {
        let stacks = scratch.record(arguments);
        let stored = stacks.count(|stack| stack[0].starts_with("swapper"));
        (stored, number(&scratch.info("oxprof.data"), "idle"))
    };
    let (all, counted) = stored("-a --duration 300ms --idle");
    assert!(all > 50 && counted == 0, "{all} stored, {counted} counted");
    // Interrupts that do work on an idle CPU are still stored.
    let (working, counted) = stored("-a --duration 300ms");
    assert!(
        counted > 50 && working < counted / 4,
        "{working} stored, {counted} counted"
    );
}

#[test]
fn each_failure_is_one_line_with_a_remedy_and_spares_the_earlier_recording() {
    let scratch = Scratch::new();
    scratch.sh("chmod 777 .; echo earlier >oxprof.data");
    let record = "oxprof record -e timer";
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
    let unloaded = r#"umount /dev/oprofile; rmmod oprofile; status=0; oxprof record -a || status=$?
        insmod "$OXPROF_MODULES/oprofile.ko"; mount -t oprofilefs nodev /dev/oprofile; exit $status"#;
    fails(&scratch, unloaded, &["not loaded", "modprobe oprofile"]);
    assert_eq!(
        scratch.sh("ls -A; cat oxprof.data"),
        "oxprof.data\nearlier\n"
    );

    let said = scratch.sh(&format!("{record} -F 1 -- true 2>&1"));
    assert!(
        said.lines().last().unwrap().contains("no samples"),
        "{said}"
    );
}

#[test]
fn a_run_leaves_the_settings_and_its_commands_parent_alone() {
    let settings = || ["buffer_size", "user_unwind", "timer_period"].map(driver::get);
    driver::fresh(&[("timer_period", 7_000_000)]);
    let before = settings();
    // On one CPU and without time slices, the command asks for the signal before we run again.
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
    assert_eq!(scratch.info("data")["cut"], true);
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
    let verdicts = scratch.sh("! setpriv --reuid 65534 oxprof doctor");
    assert!(
        verdicts.contains("FAIL  rights     profiling needs root"),
        "{verdicts}"
    );
}
