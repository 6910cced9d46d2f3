// SPDX-License-Identifier: MIT OR Apache-2.0

//! The command that `record` runs: who it is, what it inherits and what it leaves behind.

use oxprof_e2e::Scratch;

#[test]
fn it_runs_as_the_user_that_is_named_and_is_still_sampled() {
    let scratch = Scratch::new();
    let expected = scratch.sh("id nobody; getent passwd nobody | cut -d: -f6");
    for user in ["nobody", "$(id -u nobody)"] {
        let script = format!("oxprof record --user {user} -- sh -c 'id; echo $HOME'");
        assert_eq!(scratch.sh(&script), expected);
    }
    scratch.sh("chmod 755 .; cp $W/split .");
    let stacks = scratch.record("-e timer --user nobody -- ./split 1");
    assert!(stacks.through(&["heavy"]) > 0);

    let said = scratch.sh("! oxprof record --user no-such -- touch ran 2>&1; test ! -e ran");
    assert!(said.contains("there is no user no-such"), "{said}");
}

#[test]
fn under_sudo_it_is_said_to_run_as_root() {
    let said = |options: &str| {
        let script = format!("SUDO_UID=12 SUDO_GID=34 oxprof record {options} -- true 2>&1");
        Scratch::new().sh(&script).matches("add --user 12").count()
    };
    assert_eq!([said(""), said("--user nobody")], [1, 0]);
}

#[test]
fn it_keeps_its_limit_on_descriptors_while_the_recorder_takes_all() {
    let limits = Scratch::new().sh(r#"ulimit -Sn 100; ulimit -Hn 3000
        oxprof record -- sh -c 'ulimit -Sn; awk "/open files/ { print \$4 }" /proc/$PPID/limits'"#);
    assert_eq!(limits, "100\n3000\n");
}

#[test]
fn descendants_that_outlive_it_are_pointed_out() {
    let scratch = Scratch::new();
    let said = scratch.sh("oxprof record -- sh -c 'sleep 0; sleep 0 & wait' 2>&1");
    assert!(!said.contains("still running"), "{said}");
    let said = scratch.sh(
        "oxprof record -- sh -c '(setsid sleep 600 >/dev/null 2>&1 & echo $! >pid)' 2>&1
        kill $(cat pid)",
    );
    let advice = format!("-p {}", scratch.sh("cat pid"));
    assert!(
        said.contains("1 of its descendants") && said.contains(&advice),
        "{said}"
    );
}

#[test]
fn a_descendant_that_hands_over_just_as_the_run_ends_is_pointed_out() {
    // The child waits for the end of sampling, and then forks and exits as a daemon does.
    let said = Scratch::new().sh(
        "oxprof record -- sh -c '(until read on </dev/oprofile/enable && [ $on = 0 ]; do :; done
            sleep 1 &) >/dev/null 2>&1 &' 2>&1",
    );
    assert!(said.contains("1 of its descendants"), "{said}");
}

/// The table is that of the manual.
#[test]
fn each_of_perfs_command_lines_works_or_names_its_equal() {
    let manual = include_str!("../../../../Documentation/perf-habits.rst");
    let rows = Vec::from_iter(manual.lines().filter(|it| it.starts_with("``perf ")));
    assert_eq!(rows.len(), 30);
    let scratch = Scratch::new();
    // This `sleep` is brief, and has something to sample.
    scratch.sh(
        r#"mkdir bin; touch vmlinux; ln -s $(command -v oxprof) bin/perf
        cp $W/split app; printf '#!/bin/sh\nexec ./app 0.15\n' >bin/sleep; chmod +x bin/sleep"#,
    );
    let _process = scratch.spawn("echo $$ >pid; exec sleep 999");
    for row in rows {
        let cells = Vec::from_iter(row.split("``"));
        let output = scratch.output(&format!("PATH=$PWD/bin:$PATH PID=$(cat pid); {}", cells[1]));
        let said = String::from_utf8_lossy(&output.stderr);
        let is_right = match cells.get(3) {
            None => output.status.success(),
            Some(equal) => {
                output.status.code() == Some(2) && said.lines().count() == 1 && said.contains(equal)
            }
        };
        assert!(is_right, "{row}: {said}");
    }
}
