// SPDX-License-Identifier: MIT OR Apache-2.0

//! The agent in a real JVM, judged by the JVM's own list of code and by perf.

mod jvm;

use jvm::{Jvm, agent, output, scratch};
use oxprof_host::clock::now;
use oxprof_jit::{JitNames, Owner, Resolver};
use oxprof_live::Agents;
use oxprof_profile::{Profile, ProgramKey, RuntimeAddress};
use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

const CRUNCH: &str = "work.Hot.crunch(long, String[])";

fn line_with(comment: &str) -> usize {
    let source = include_str!("../../../testing/workloads/java/work/Hot.java");
    1 + source.lines().position(|it| it.ends_with(comment)).unwrap()
}

/// The resolver names every method that `Compiler.codelist` lists, and knows `crunch`'s source.
fn check_against_the_jvm(jvm: &Jvm) {
    let (task, mut resolver) = (jvm.task(), Resolver::default());
    let list = || {
        let list = output(Command::new("jcmd").args([&task.pid.to_string(), "Compiler.codelist"]));
        list.lines().map(String::from).collect::<BTreeSet<_>>()
    };
    // What is in both lists was there in between.
    let (before, time, after) = (list(), now(), list());
    resolver.want(&task, time);
    while resolver.may_learn(ProgramKey::of(&task), time) {
        std::thread::sleep(std::time::Duration::from_millis(100));
        resolver.poll();
    }

    let (mut methods, mut sources) = (0, BTreeSet::new());
    // ID LEVEL STATE NAME(DESCRIPTOR)RESULT [BLOB, START - END]
    for line in before
        .intersection(&after)
        .filter(|line| line.ends_with(']'))
    {
        let words: Vec<_> = line.split([' ', ']']).collect();
        let (name, _) = words[3].split_once('(').unwrap();
        let start = RuntimeAddress(u64::from_str_radix(&words[5][2..], 16).unwrap());
        // Code that can no longer be entered is not replayed.
        if words[2] != "0" {
            continue;
        }
        let owner = resolver
            .resolve(ProgramKey::of(&task), start, time)
            .unwrap()
            .owner;
        let Owner::Code(found) = owner else {
            panic!("{owner:?} for {line}");
        };
        let ours = String::from_utf8_lossy(&found.code.name);
        assert_eq!(
            (ours.split_once('(').unwrap().0, found.start),
            (name, start)
        );
        methods += 1;
        for offset in (0..found.code.size).filter(|_| ours == CRUNCH) {
            let frames = found.code.source(offset);
            let frames = frames
                .iter()
                .map(|it| format!("{} {}:{}", it.function, it.path, it.line));
            sources.insert(frames.collect::<Vec<_>>().join(" in "));
        }
    }
    assert!(methods >= 10, "{before:?}");
    let (hot, call) = (line_with("the hot line"), line_with("the call"));
    let inlined =
        format!("work.Hot.mix(long) work/Hot.java:{hot} in {CRUNCH} work/Hot.java:{call}");
    assert!(sources.contains(&inlined), "{sources:#?}");
}

#[test]
fn a_java_command_gets_the_agent() {
    let mut agents = Agents::new(Ok(agent()), true);
    let mut command = vec!["java".into()];
    agents.add_to(&mut command);
    let jvm = Jvm::warm(&command[1..]);
    let flags = output(Command::new("jcmd").args([&jvm.task().pid.to_string(), "VM.flags"]));
    assert!(flags.contains("-XX:+PreserveFramePointer"));
    check_against_the_jvm(&jvm);

    let dump = jvm.dump().unwrap();
    assert_eq!(agents.finish(), [""; 0]);
    assert!(!dump.parent().unwrap().exists());
}

#[test]
fn a_jvm_that_cannot_load_the_agent_still_starts() {
    let (folder, bytes) = (scratch(), std::fs::read(agent()).unwrap());
    // To this JVM, these look as the real agent does to a 32-bit JVM, to one with an older glibc,
    // and to one with another C library.
    let changes: [(&[u8], &[u8], &str); 3] = [
        (b"\x7fELF\x02", b"\x7fELF\x01", "ELFCLASS32"),
        (b"GLIBC_2.14\0", b"GLIBC_9.99\0", "GLIBC_9.99"),
        (b"libc.so.6\0", b"libc.so.9\0", "libc.so.9"),
    ];
    for (old, new, reason) in changes {
        let library = folder.path().join(oxprof_live::AGENT);
        std::fs::write(
            &library,
            oxprof_profile::ByteSlice::replace(&bytes[..], old, new),
        )
        .unwrap();
        let mut agents = Agents::new(Ok(library), true);
        let mut command = vec!["java".into()];
        agents.add_to(&mut command);
        assert_eq!(Jvm::warm(&command[1..]).dump(), None);
        let warnings = agents.finish();
        assert!(
            matches!(&warnings[..], [it] if it.contains(reason)),
            "{warnings:?}"
        );
    }
}

#[test]
fn attaching_reports_the_code_so_far_and_can_be_done_again() {
    let jvm = Jvm::warm(&["-XX:+PreserveFramePointer"]);
    for is_second in [false, true] {
        let mut agents = Agents::new(Ok(agent()), true);
        agents.attach(jvm.task().pid);
        assert!(jvm.dump().is_some());
        if is_second {
            check_against_the_jvm(&jvm);
        }
        assert_eq!(agents.finish(), [""; 0]);
        assert_eq!(jvm.dump(), None);
    }
}

#[test]
fn a_jvm_that_is_still_starting_is_waited_for() {
    // Without its archive of classes it starts slowly.
    let jvm = Jvm::cold(&["-Xshare:off"]);
    let pid = jvm.task().pid;
    while !fs::read_to_string(format!("/proc/{pid}/maps"))
        .unwrap()
        .contains("/libjvm.so")
    {
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    let mut agents = Agents::new(Ok(agent()), false);
    agents.attach(pid);
    let dump = jvm.dump();
    assert_eq!(agents.finish(), [""; 0]);
    assert!(dump.is_some());
}

#[test]
fn what_cannot_be_attached_to_is_left_unharmed() {
    let mut agents = Agents::new(Ok(agent()), true);
    let mut sleep = Command::new("sleep").arg("60").spawn().unwrap();
    let mut jvm = Jvm::warm(&["-XX:+DisableAttachMechanism"]);
    agents.attach(sleep.id());
    agents.attach(jvm.task().pid);
    let warnings = agents.finish();
    assert!(sleep.try_wait().unwrap().is_none() && jvm.is_running());
    sleep.kill().unwrap();
    sleep.wait().unwrap();
    assert_eq!(warnings.len(), 2, "{warnings:?}");
    assert!(warnings[0].contains("-XX:+PreserveFramePointer"));
    assert!(warnings[1].contains("-XX:+DisableAttachMechanism"));
}

#[test]
fn a_jvm_that_leaves_signals_alone_is_attached_to_without_one() {
    let jvm = Jvm::warm(&["-Xrs"]);
    let mut agents = Agents::new(Ok(agent()), false);
    agents.attach(jvm.task().pid);
    assert!(jvm.dump().is_some());
    assert_eq!(agents.finish(), [""; 0]);
}

#[test]
fn attaching_that_is_disabled_in_a_file_is_not_tried() {
    let directory = scratch();
    let file = directory.path().join("options");
    fs::write(&file, "-XX:+DisableAttachMechanism").unwrap();
    for counters in ["-XX:+UsePerfData", "-XX:-UsePerfData"] {
        let jvm = Jvm::warm(&[counters, &format!("@{}", file.display())]);
        let mut agents = Agents::new(Ok(agent()), false);
        agents.attach(jvm.task().pid);
        let warnings = agents.finish();
        assert!(
            warnings[0].contains("DisableAttachMechanism"),
            "{warnings:?}"
        );
    }
}

#[test]
fn a_program_that_embeds_a_jvm_is_not_signalled() {
    let directory = scratch();
    let host = directory.path().join("host");
    let script = r#"jdk=$(dirname "$(dirname "$(realpath "$(command -v javac)")")")
        cc "$0" -o "$1" -I"$jdk/include" -I"$jdk/include/linux" \
            -L"$jdk/lib/server" -Wl,-rpath,"$jdk/lib/server" -ljvm"#;
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/jvm/host.c");
    output(Command::new("sh").args(["-c", script, source]).arg(&host));
    for (arguments, warnings) in [(&[][..], 0), (&["start"], 1)] {
        let mut command = Command::new(&host);
        command.args(arguments).stdin(std::process::Stdio::piped());
        let mut host = command
            .stdout(std::process::Stdio::piped())
            .spawn()
            .unwrap();
        std::io::Read::read_exact(host.stdout.as_mut().unwrap(), &mut [0]).unwrap();
        let mut agents = Agents::new(Ok(agent()), false);
        agents.attach(host.id());
        assert!(host.wait().unwrap().success(), "{arguments:?}");
        assert_eq!(agents.finish().len(), warnings);
    }
}

#[test]
fn a_planted_link_is_not_followed_and_a_failure_does_not_stop_the_jvm() {
    let directory = scratch();
    let victim = directory.path().join("victim");
    fs::write(&victim, "precious").unwrap();
    let run = |prelude: &str, options: &str| {
        let script = format!("{prelude}; exec java \"$0\" -XX:-UsePerfData -version");
        let mut command = Command::new("sh");
        command.args([
            "-c",
            &script,
            &format!("-agentpath:{}={options}", agent().display()),
        ]);
        let result = command.current_dir(&directory).output().unwrap();
        (
            result.status.success(),
            String::from_utf8(result.stderr).unwrap(),
        )
    };
    let (succeeded, log) = run("ln -s victim jit-$$.dump", "dir=.,debug");
    assert!(
        succeeded && log.contains(" load 0x") && log.contains("\"Interpreter\""),
        "{log}"
    );
    assert_eq!(fs::read(&victim).unwrap(), b"precious");

    for (prelude, options, succeeds, message) in [
        (":", "dir=missing", true, "cannot create missing/jit-"),
        (
            "trap '' XFSZ; ulimit -f 16",
            "dir=.",
            true,
            "reporting no more code",
        ),
        (":", "perfmpa", false, "unknown option \"perfmpa\""),
    ] {
        let (succeeded, log) = run(prelude, options);
        assert_eq!(
            (succeeded, log.matches(message).count()),
            (succeeds, 1),
            "{log}"
        );
    }
}

/// perf takes the samples, and both perf and the resolver name them.
#[test]
fn perf_reads_the_files_and_reused_addresses_get_no_wrong_name() {
    let directory = scratch();
    let perf = |arguments: &str| {
        let mut command = Command::new("perf");
        command
            .args(["--buildid-dir", "ids"])
            .args(arguments.split(' '));
        command.current_dir(&directory);
        command
    };
    let mut record = perf("record -q -N -k 1 -e cpu-clock:u -F 1000 -o perf.data -- java");
    record.arg(format!("-agentpath:{}=dir=.,perfmap", agent().display()));
    record.args([
        "-XX:ReservedCodeCacheSize=8m",
        "-XX:+IgnoreUnrecognizedVMOptions",
    ]);
    record.args([
        "-XX:SweeperThreshold=0",
        "-XX:+UseSerialGC",
        "-Xbatch",
        "-cp",
    ]);
    let turns = output(record.arg(jvm::classes()).args(["work.Reuse", "30", "400"]));

    let script = output(&mut perf("script -i perf.data --ns -F pid,time,ip,sym,dso"));
    let samples: Vec<Vec<_>> = (script.lines().filter(|line| line.ends_with(".map)")))
        .map(|line| line.split_whitespace().collect())
        .collect();
    let pid = samples[0][0].parse().unwrap();
    fs::remove_file(format!("/tmp/perf-{pid}.map")).unwrap();
    assert!(script.contains(".applyAsLong(long) (/tmp/perf-"));

    let injected = perf("inject --jit -i perf.data -o jit.data")
        .output()
        .unwrap();
    assert!(
        injected.status.success() && injected.stderr.is_empty(),
        "{injected:?}"
    );
    let report = output(&mut perf("report -i jit.data --stdio --sort sym"));
    assert!(
        report.contains("work.Reuse$Body0015.applyAsLong(long)"),
        "{report}"
    );

    // The JVM is gone, so its file is looked for in the usual places.
    let (name, usual) = (format!("jit-{pid}.dump"), format!("/tmp/jit-{pid}.dump"));
    fs::copy(directory.path().join(name), &usual).unwrap();
    let (mut jit, mut profile) = (JitNames::default(), Profile::default());
    let (task, mut places) = (jvm::task(pid, 0), Vec::new());
    for sample in &samples {
        let time: u64 = sample[1].replace(['.', ':'], "").parse().unwrap();
        let address = u64::from_str_radix(sample[2], 16).unwrap();
        jit.resolver.want(&task, time);
        places.push((time, address));
    }
    jit.resolver.poll_to_end();
    fs::remove_file(usual).unwrap();

    let turns: Vec<Vec<_>> = turns
        .lines()
        .map(|line| line.split(' ').collect())
        .collect();
    let (mut total, mut right, mut owners) = (0, 0, BTreeSet::new());
    for (time, address) in places {
        let location = jit
            .namer(&task, time)
            .locate(&mut profile, RuntimeAddress(address));
        let is_now = |turn: &&Vec<&str>| {
            (turn[0].parse().unwrap()..turn[1].parse().unwrap()).contains(&time)
        };
        let Some(turn) = turns.iter().find(is_now) else {
            continue;
        };
        let function = profile.locations[location].function;
        let name = function.map_or(String::new(), |id| profile.functions[id].name.to_string());
        total += 1;
        if name.contains("$Body") {
            assert_eq!(name, format!("{}.applyAsLong(long)", turn[2]));
            owners.insert((address / 512, name.clone()));
        }
        let is_around = [
            "Interpreter",
            "work.Reuse.run(",
            "java.lang.System.nanoTime(",
        ];
        right +=
            usize::from(name.contains("$Body") || is_around.iter().any(|it| name.starts_with(it)));
    }
    let places: BTreeSet<_> = owners.iter().map(|owner| owner.0).collect();
    println!(
        "{right} of {total} right; {} methods in {} places",
        owners.len(),
        places.len()
    );
    assert!(owners.len() > places.len(), "no address was reused");
    assert!(right * 100 >= total * 95, "{right} of {total}");
}
