// SPDX-License-Identifier: MIT OR Apache-2.0

//! `record` without the driver, on this machine's own kernel and as an ordinary user.

use serde_json::Value;
use std::process::Command;

/// Runs `script` as an ordinary user, in a folder that has `oxprof`, `alpha`, `omega` and the
/// workloads that it names. Whatever the script leaves running is killed.
///
/// Returns what it printed, what `info` says of `oxprof.data`, and the stacks of that.
fn run(script: &str) -> (String, Value, Stacks) {
    let folder = tempfile::tempdir().unwrap();
    let sources = env!("CARGO_MANIFEST_DIR");
    let sh = |script: &str| {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).current_dir(&folder);
        shell
            .env("HOME", folder.path())
            .env_remove("XDG_CACHE_HOME");
        let output = shell.env("DEBUGINFOD_URLS", "").output().unwrap();
        let [out, error] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        assert!(output.status.success(), "{script}\n{out}{error}");
        out
    };
    std::fs::write(folder.path().join("case"), script).unwrap();
    let said = sh(&format!(
        r#"for name in alpha omega; do
            cc -O2 -no-pie -Wl,--build-id=none -pthread -DNAME=$name -o $name \
                '{sources}/tests/perf_events/program.c'
        done
        ! grep -q toy-jit case || cc -o toy-jit '{sources}/../testing/workloads/toy-jit.c'
        for name in server waits; do
            ! grep -qw $name case || cc -O2 -fno-optimize-sibling-calls -pthread -o $name \
                '{sources}/../testing/workloads/'$name.c
        done
        cp '{oxprof}' .; chmod 777 .
        [ "$(id -u)" != 0 ] || as="setpriv --reuid 4001 --regid 4001 --clear-groups"
        PATH=$PWD:$PATH timeout -s KILL 100 $as sh -c 'sh -e case >said 2>&1 && : >passed; kill -9 0' || :
        cat said; test -e passed"#,
        oxprof = env!("CARGO_BIN_EXE_oxprof")
    ));
    let info: Value = serde_json::from_str(&sh("./oxprof info --json")).unwrap();
    let [taken, recorded, lost] = ["taken", "recorded", "lost"].map(|it| number(&info[it]));
    assert_eq!(taken, recorded + lost);
    assert!(info["lost_by_cause"]["unaccounted"].is_null(), "{info}");
    (said, info, Stacks(sh("./oxprof export --format folded")))
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

#[derive(Debug)]
struct Stacks(String);

impl Stacks {
    /// Counts the samples whose folded stack has all of `parts`.
    fn count(&self, parts: &[&str]) -> u64 {
        let lines = self.0.lines().map(|line| line.rsplit_once(' ').unwrap());
        let wanted = lines.filter(|(stack, _)| parts.iter().all(|it| stack.contains(it)));
        wanted.map(|(_, count)| count.parse::<u64>().unwrap()).sum()
    }
}

#[test]
fn the_first_command_gives_whole_stacks_and_says_what_the_driver_would_add() {
    let (said, info, stacks) = run("oxprof record -- sh -c 'alpha 300; omega 300'");
    assert_eq!(
        said.matches("recording with perf events").count(),
        1,
        "{said}"
    );
    assert_eq!(info["origin"], "perf_events");
    for name in ["alpha", "omega"] {
        let chain = format!(";main;{name}_outer;{name}_inner");
        let whole = stacks.count(&[&format!("{name};_start;"), &chain]);
        assert!(whole > 50, "{stacks:?}");
        assert_eq!(whole, stacks.count(&[&format!("{name}_inner")]));
    }
    assert_eq!(stacks.count(&["oxprof;"]), 0);
}

#[test]
fn it_works_in_a_pid_namespace_with_the_least_locked_memory_and_frame_pointers() {
    let (_, _, stacks) =
        run("ulimit -l 64; unshare -Urpf --mount-proc oxprof record --call-graph fp -- alpha 200");
    assert!(stacks.count(&["alpha_inner"]) > 50, "{stacks:?}");
}

#[test]
fn a_file_that_is_rewritten_replaced_or_deleted_never_gives_the_other_name() {
    // The name of the link tells which program the file held. Both have the same size and addresses.
    let (_, _, stacks) = run(r#"ln -s x as-alpha; ln -s x as-omega
        oxprof record -- sh -ec 'for name in $(yes alpha omega | head -n 4); do
            cp $name x; ./as-$name 40
            touch -r x old; cp $name y; touch -r old y; mv y x; ./as-$name 40
            ./as-$name 60 & sleep 0.03; cp x z; mv z x; wait
        done'"#);
    assert_eq!(stacks.count(&["as-alpha", "omega_"]), 0, "{stacks:?}");
    assert_eq!(stacks.count(&["as-omega", "alpha_"]), 0, "{stacks:?}");
    for name in ["alpha", "omega"] {
        assert!(stacks.count(&[&format!("{name}_inner")]) > 0, "{stacks:?}");
    }
}

#[test]
fn a_brief_program_in_a_container_is_found_through_an_ancestor() {
    // The recorder stands still until the program has exited, and the shell waits until it has been named.
    let (_, _, stacks) = run(r#"mkdir m; cat >inside <<'END'
        kill -STOP $PPID; m/alpha 100; kill -CONT $PPID
        for try in $(seq 100); do oxprof dump 2>&1 | grep -q 'm/alpha' && break; sleep 0.1; done
END
        oxprof record --call-graph none -- unshare -Urm sh -ec '
            mount -t tmpfs none m; cp alpha /bin/sh m; sleep 0.1; exec m/sh -e inside'"#);
    assert!(stacks.count(&["alpha;alpha_inner"]) > 50, "{stacks:?}");
}

#[test]
fn a_stopped_recorder_counts_its_losses_and_names_nothing_by_records_that_it_has_lost() {
    // The exec of omega is among the lost records, and its code lies where alpha's was.
    let (said, info, stacks) = run(r#"mkfifo go; exec 3<>go
        oxprof record --buffer-size 64K -- sh -c 'alpha 50; kill -STOP $PPID
            echo | alpha 100 maps; exec omega 1500 maps <go >ready' &
        until [ -s ready ]; do sleep 0.05; done
        kill -CONT $!; echo >&3; wait $!"#);
    assert!(number(&info["lost_by_cause"]["ring_full"]) > 0, "{info}");
    assert!(said.contains("records of mappings were lost"), "{said}");
    assert_eq!(stacks.count(&["omega;", "alpha_"]), 0, "{stacks:?}");
    assert_eq!(stacks.count(&["sh;", "omega_"]), 0, "{stacks:?}");
    assert!(stacks.count(&["omega;", "omega_inner"]) > 0, "{stacks:?}");
}

#[test]
fn a_running_process_has_each_of_its_later_threads_sampled_once() {
    let (_, _, stacks) = run("alpha 20 9999 & sleep 0.1
        oxprof record -e timer -F 1000 -p $! --duration 1 --keep-last 10s; kill $!");
    // One thread runs at a time, so a second has no more than 1,000 periods.
    let samples = stacks.count(&["alpha_outer;alpha_inner"]);
    assert!((20..1200).contains(&samples), "{stacks:?}");
}

#[test]
fn jit_code_has_its_names() {
    let (_, _, stacks) = run("oxprof record -- toy-jit dump first:200 second:200");
    assert!(
        stacks.count(&[";first"]) > 0 && stacks.count(&[";second"]) > 0,
        "{stacks:?}"
    );
}

#[test]
fn top_shows_a_process_and_what_is_forbidden_gets_its_remedy() {
    let (said, ..) = run(
        "alpha 60000 & sleep 0.1; oxprof top -p $! </dev/null; kill $!
        ! oxprof record -p 1; oxprof doctor; oxprof list; oxprof record -- alpha 50",
    );
    for words in [
        "alpha_inner",
        "belongs to another user",
        "perf events;",
        "timer ",
    ] {
        assert!(said.contains(words), "{words}: {said}");
    }
}

#[test]
fn a_stack_beyond_its_copy_is_marked_with_advice_that_fits() {
    let (said, _, stacks) = run("oxprof record -- alpha 100 big; oxprof report");
    assert!(said.contains("perf events copy at most 64 KiB"), "{said}");
    assert!(stacks.count(&["main;alpha_outer;alpha_inner"]) > 0);
    assert_eq!(stacks.count(&["_start;", "alpha_inner"]), 0, "{stacks:?}");
}

#[test]
fn the_wall_clock_covers_the_lives_of_threads_and_finds_their_long_waits() {
    let (said, _, stacks) = run("oxprof record -e wall -- server journal 1000
        oxprof report --json --thread worker >report; echo total $(cat report)");
    let field = |name| {
        said.lines()
            .find_map(|line| line.strip_prefix(name))
            .unwrap()
    };
    let report: Value = serde_json::from_str(field("total ")).unwrap();
    let total = number(&report["events"][0]["total"]["cost"]) as f64;
    // The time that the threads run in the kernel has no samples.
    let share = total / field("alive ").parse::<f64>().unwrap();
    assert!((0.8..1.05).contains(&share), "{share}: {said}");
    assert!(
        stacks.count(&[";work;handle_request;stall;"]) >= 198,
        "{stacks:?}"
    );
}

#[test]
fn the_wall_clock_finds_threads_that_never_wake() {
    let (_, _, stacks) = run("waits sleep 20 >ready &
        until [ -s ready ]; do sleep 0.05; done
        oxprof record --off-cpu -p $! -- sleep 1");
    assert!(
        stacks.count(&[";sleep_for_good;"]) >= 20 * 490,
        "{stacks:?}"
    );
}
