// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tests what `report` prints, and how it handles filters, bad input and a closed pipe.

use crate::support::*;
use oxprof_profile::{CallGraph, FileKind, Location, Loss, SourceFrame, StackEnd, Unit};
use std::process::Stdio;

#[test]
fn recursion_counts_once() {
    let recording = typical().save();
    assert_eq!(recording.counts("function", &[]), typical_counts());
    let files = counts([("app", 90, 100), ("[kernel]", 10, 10)]);
    assert_eq!(recording.counts("file", &["--by", "file"]), files);
}

#[test]
fn the_text_of_each_view() {
    let recording = typical().save();
    assert_has(
        &recording.run(&["report"]),
        &[
            "app: 100 samples, 0 lost\ntimer: 100 ms CPU from 100 samples in 100 ms wall",
            "10.0% kernel, 0.0% unnamed code, 0.0% broken stacks",
            "75.0% 75.0 ms 75 75.0% app hash\n15.0% 15.0 ms 15 35.0% app walk",
        ],
    );
    let names = |view: &str| -> Vec<String> {
        let text = recording.run(&["report", view, "--threshold", "12%"]);
        let mut lines = text.lines().skip_while(|line| !line.contains("Function"));
        let column = lines.next().unwrap().find("Function").unwrap();
        let rows = lines.filter(|line| line.contains(" ms "));
        rows.map(|line| line[column..].to_owned()).collect()
    };
    let tree = [
        "app",
        "  main",
        "  ├ parse",
        "  │ hash",
        "  └ walk",
        "    walk",
        "    visit",
        "    walk",
        "    hash",
    ];
    assert_eq!(names("--tree"), tree);
    assert_eq!(
        names("--bottom-up")[..4],
        ["hash", "  ├ parse", "  │ main", "  └ walk"]
    );
    assert_has(
        &recording.run(&["report", "--callers", "walk"]),
        &[
            "35.0% 35.0 ms 35 100.0% app caller main",
            "20 57.1% app caller walk (recursion)",
            "15 42.9% self",
            "20 57.1% app callee hash",
        ],
    );
}

#[test]
fn json_keeps_its_first_form() {
    // The fixture is what 0.1.0 printed. Version 1 may gain keys, and has gained these.
    let mut fixture: serde_json::Value =
        serde_json::from_str(include_str!("report-v1.json")).unwrap();
    fixture["overruns"] = 0.into();
    fixture["warnings"] = serde_json::json!([]);
    assert_eq!(
        typical()
            .save()
            .json(&["report", "--by", "thread,cpu,function", "-n", "1"]),
        fixture
    );
}

#[test]
fn awkward_names_are_one_row_of_plain_text() {
    let (recording, expected) = awkward();
    assert_eq!(recording.counts("function", &[]), expected);
    for view in [
        &[][..],
        &["--tree"],
        &["--bottom-up"],
        &["--callers", "main"],
        &["--by", "process,line"],
    ] {
        let arguments = [&["report"], view].concat();
        let text = recording.run(&arguments);
        assert!(
            !text.contains(|c: char| c.is_control() && c != '\n'),
            "{view:?}"
        );
        assert_has(
            &text,
            &[r"two\nlines", "over(double)", "twin@0x20d0", "twin@0x20e0"],
        );
        for width in [20, 60] {
            let narrow = output(
                recording
                    .command(OXPROF, &arguments)
                    .env("COLUMNS", width.to_string()),
            );
            let widest = narrow.lines().map(oxprof_views::text::width).max();
            assert!(widest <= Some(width), "{narrow}");
        }
    }
    for name in expected.keys() {
        let found = recording.rows(&["report", "--callers", name]);
        assert_eq!(
            found
                .iter()
                .map(|row| text(&row["function"]))
                .collect::<Vec<_>>(),
            [name.as_str()]
        );
    }
    assert_eq!(recording.rows(&["report", "--callers", "over"]).len(), 2);
}

#[test]
fn no_output_has_a_character_that_a_terminal_obeys() {
    let name = "a\u{9b}2J\u{7f}\u{202e}z";
    let mut maker = Maker::new();
    maker.event(name, Unit::Count, 1);
    maker.process(101, &[name, name]);
    maker.file(FileKind::Elf, name, 2);
    maker.add(10, &format!("main {name}"));
    let about = &mut maker.profile.about;
    (about.command, about.processor) = (vec![name.into()], name.into());
    (about.host, about.kernel) = (name.into(), name.into());
    maker.profile.warn(name);
    let recording = maker.save();
    let views = [
        "info",
        "dump",
        "report",
        "report --by thread,line",
        "report --tree --by process",
        "annotate",
        "diff oxprof.data oxprof.data --threshold 0",
    ];
    let views = views.map(|view| [view.to_owned(), format!("{view} --json")]);
    let formats = ["folded", "flamegraph", "callgrind", "dot", "firefox"];
    let exports = formats.map(|format| format!("export -f {format}"));
    for line in views.iter().flatten().chain(&exports) {
        let mut command = recording.command(OXPROF, &Vec::from_iter(line.split(' ')));
        let output = command.output().unwrap();
        let all = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        // `annotate` has no binary to show, and names the file in its error.
        assert!(
            output.status.success() || line.starts_with("annotate"),
            "{line}"
        );
        assert!(!all.contains(['\u{9b}', '\u{7f}', '\u{202e}']), "{line}");
    }
    assert_eq!(recording.json(&["info"])["host"], name);
}

#[test]
fn every_key_groups_and_filters() {
    let mut maker = Maker::new();
    maker.add(10, "main early");
    maker.thread(102, "worker");
    maker.next.cpu = Some(3);
    maker.add(20, "run late");
    maker.process(200, &["other"]);
    maker.file(FileKind::Jit, "[jit]", 0);
    let method = maker.at("method");
    let line = |function: &str, path: &str, line| SourceFrame {
        function: function.into(),
        path: path.into(),
        line,
    };
    maker.profile.locations[method].source = [
        line("get", "/s/Map.java", 7),
        line("method", "/s/A.java", 3),
    ]
    .into();
    maker.add(30, "method");
    let recording = maker.save();
    let own = |key, options: &[&str]| -> String {
        let rows = recording.counts(key, options).into_iter();
        let rows: Vec<_> = rows
            .map(|(name, [own, _])| format!("{name}={own}"))
            .collect();
        rows.join(" ")
    };
    assert_eq!(own("pid", &["--by", "process"]), "100=30 200=30");
    assert_eq!(
        own("thread", &["--by", "thread"]),
        "app=10 other=30 worker=20"
    );
    assert_eq!(own("cpu", &["--by", "cpu"]), "0=10 3=50");
    assert_eq!(own("line", &["--by", "line", "-p", "other"]), "3=0 7=30");
    assert_eq!(
        own("function", &["--inline", "-p", "200"]),
        "get (inlined)=30 method=0"
    );
    for (filter, expected) in [
        (&["--thread", "work*"][..], "late=20 run=0"),
        (&["--cpu", "0-2,4"], "early=10 main=0"),
        (&["--time", "5ms..0.012"], "early=5 late=2 main=0 run=0"),
        (&["--file", "jit"], "method=30"),
        (
            &["--function", "early", "--function", "run"],
            "early=10 main=0",
        ),
        (&["--through", "run"], "late=20 run=0"),
        (&["--line", "Map.java:5-9"], "method=30"),
        (&["-p", "app", "--cpu", "3"], "late=20 run=0"),
    ] {
        assert_eq!(own("function", filter), expected, "{filter:?}");
    }
    assert_eq!(
        recording.run(&["export", "-f", "folded", "--thread", "102"]),
        "app;run;late 20\n"
    );
    assert_has(
        &recording.run(&["report", "--cpu", "0"]),
        &["10 of 60 samples"],
    );
    for (filter, expected) in [
        (["--function", "arl"], "try `early`"),
        (["--function", "main"], "--through"),
        (["--process", "7"], "`report --by process` lists them"),
        (["--event", "cycles"], "it has: timer"),
        (["--time", "9s.."], "none of the 60 samples"),
    ] {
        assert_has(
            &recording.refusal(&[&["report"][..], &filter].concat()),
            &[expected],
        );
    }
}

#[test]
fn events_are_kept_apart() {
    let mut maker = typical();
    maker.event("cache-misses", Unit::Count, 1000);
    maker.add(7, "main walk");
    let recording = maker.save();
    assert_has(
        &recording.run(&["report"]),
        &["timer: 100 ms", "cache-misses: 7.00 k events from 7"],
    );
    assert_eq!(recording.counts("function", &[]), typical_counts());
    assert_eq!(
        recording.run(&["export", "-f", "folded", "-e", "cache-misses"]),
        "app;main;walk 7\n"
    );
    let said = recording
        .command(OXPROF, &["export", "-f", "folded"])
        .output()
        .unwrap()
        .stderr;
    assert_has(
        &String::from_utf8(said).unwrap(),
        &["only timer", "--event"],
    );
}

#[test]
fn code_is_merged_only_where_it_is_the_same() {
    let mut maker = Maker::new();
    maker.add(1, "work");
    maker.file(FileKind::Elf, "/nowhere/app", 1);
    let again = maker.function(b"work", 0x1000);
    maker.add_at(2, &[again]);
    maker.file(FileKind::Elf, "/nowhere/app", 2);
    maker.add(4, "work");
    maker.file(FileKind::Jit, "[jit]", 0);
    for start in [0x100, 0x200] {
        let recompiled = maker.function(b"method", start);
        maker.add_at(8, &[recompiled]);
    }
    let recording = maker.save();
    assert_eq!(
        recording.counts("file", &[]),
        counts([("app", 3, 3), ("app#2", 4, 4), ("[jit]", 16, 16)])
    );
    let folded = recording.run(&["export", "-f", "folded"]);
    assert_eq!(folded, "app;method 16\napp;work 4\napp;work [app] 3\n");
}

#[test]
fn losses_unnamed_code_and_broken_stacks_come_with_remedies() {
    let make = |call_graph| {
        let mut maker = Maker::new();
        maker.profile.about.call_graph = call_graph;
        maker.profile.counts.lost = [(Loss::RingFull, 20), (Loss::Budget, 5)].into();
        maker.next.end = StackEnd::BadPointer;
        maker.add(40, "main whole");
        maker.add(30, "broken");
        maker.process(7, &["node", "app.js"]);
        maker.next.end = StackEnd::Whole;
        maker.file(FileKind::Anonymous, "[anon]", 0);
        for address in 0..30 {
            let location = maker
                .profile
                .locations
                .push(Location::new(maker.file, address));
            maker.add_at(1, &[location]);
        }
        maker.save().run(&["report"])
    };
    assert_has(
        &make(CallGraph::FramePointers),
        &[
            "100 samples, 25 lost",
            "20 samples (16.0%) lost to a full CPU ring: raise --buffer-size",
            "5 samples (4.0%) lost to the CPU time budget: lower -F",
            "30.0% unnamed in [anon]: run node with --perf-basic-prof",
            "30.0% of stacks are broken: record with `oxprof record` and no --call-graph",
            "30 30.0% [anon] [anon]",
        ],
    );
    assert_has(&make(CallGraph::Table), &["70.0% of stacks break in"]);
}

#[test]
fn the_remedy_for_broken_stacks_suits_the_language_and_the_cause() {
    let rust = "_ZN3app4work17h0123456789abcdefE";
    for (program, function, end, advice) in [
        (
            "app",
            "work",
            StackEnd::NoRule,
            "-fasynchronous-unwind-tables",
        ),
        ("app", rust, StackEnd::NoRule, "-C force-unwind-tables=yes"),
        (
            "app",
            "runtime.gogo",
            StackEnd::NoRule,
            "Go's runtime was switching",
        ),
        (
            "java",
            "work",
            StackEnd::Guessed,
            "skip callers: run java with -XX:+Preserve",
        ),
        (
            "luajit",
            "work",
            StackEnd::Guessed,
            "skip callers: have the JIT keep frame",
        ),
        (
            "app",
            "work",
            StackEnd::CopyExhausted,
            "cut short: that ends once the driver",
        ),
        (
            "app",
            "work",
            StackEnd::DepthLimit,
            "raise record's --depth",
        ),
    ] {
        let mut maker = Maker::new();
        maker.profile.about.call_graph = CallGraph::Table;
        maker.process(7, &[program]);
        maker.next.end = end;
        maker.add(10, function);
        let report = maker.save().run(&["report"]);
        assert_has(&report, &["100.0% of stacks", advice]);
    }
}

#[test]
fn an_interpreter_gets_the_advice_that_suits_its_version() {
    let report = |file, function, script: bool| {
        let mut maker = Maker::new();
        maker.profile.about.call_graph = CallGraph::Table;
        maker.file(FileKind::Elf, file, 0);
        maker.add(90, &format!("main {function}"));
        if script {
            maker.file(FileKind::Jit, "[jit]", 0);
            maker.add(10, "py::work");
        }
        let text = maker.save().run(&["report"]);
        Vec::from_iter(text.split_whitespace()).join(" ")
    };
    for (file, function, interpreter, advice) in [
        (
            "/bin/python3.11",
            "f",
            "Python 3.11",
            "nothing names them before",
        ),
        (
            "/lib/libpython3.13.so.1.0",
            "f",
            "Python 3.13",
            "run python with -X perf",
        ),
        (
            "/lib/libruby-3.1.so.3.1",
            "f",
            "Ruby 3.1",
            "nothing names them before",
        ),
        (
            "/lib/libruby.so.3.4.1",
            "f",
            "Ruby 3.4",
            "run ruby with --yjit",
        ),
        ("/bin/redis-server", "luaV_execute", "Lua", "nothing will"),
    ] {
        let text = report(file, function, false);
        let note = format!("in {interpreter}, whose scripts' functions have no names: {advice}");
        assert!(text.contains(&note), "{text}");
    }
    assert!(!report("/bin/python3.13", "f", true).contains("no names"));
    assert!(!report("/bin/app", "f", false).contains("no names"));
}

#[test]
fn a_row_of_folded_functions_answers_to_each_of_their_names() {
    let mut maker = Maker::new();
    maker.add(30, "main twins");
    maker.add(10, "main other");
    let twins = maker
        .profile
        .functions
        .iter()
        .find(|it| it.1.name == "twins");
    let twins = twins.unwrap().0;
    maker.profile.functions[twins].name = "figs | _ZN5fruit5pearsEi".into();
    let recording = maker.save();
    for name in [
        "figs",
        "pears",
        "fruit::pears(int)",
        "_ZN5fruit5pearsEi",
        "fruit*",
    ] {
        let folded = recording.run(&["export", "-f", "folded", "--function", name]);
        assert!(
            folded.ends_with(";main;figs | fruit::pears(int) 30\n"),
            "{folded}"
        );
        assert_eq!(folded.lines().count(), 1);
    }
}

#[test]
fn every_view_tells_of_losses() {
    let mut maker = Maker::new();
    maker.add(75, "main sys_write@kernel");
    maker.profile.counts.lost.insert(Loss::RingFull, 25);
    let recording = maker.save();
    std::fs::copy(&recording.path, recording.beside("oxprof.data.old")).unwrap();
    for view in [
        "report --tree",
        "report --json",
        "annotate",
        "annotate --json",
        "export -f folded",
        "diff",
        "top -i oxprof.data",
        "dump --json",
        "info",
    ] {
        let arguments = Vec::from_iter(view.split(' '));
        let output = recording.command(OXPROF, &arguments).output().unwrap();
        let all = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(all.contains("25 samples (25.0%) lost"), "{view}: {all}");
    }
}

#[test]
fn every_view_tells_of_overruns_and_throttling() {
    let mut maker = Maker::new();
    maker.add(75, "main sys_write@kernel");
    // The interrupts of many idle CPUs must not make the overruns look trivial.
    (maker.profile.counts.overruns, maker.profile.counts.idle) = (300, 1_000_000);
    let event = &mut maker.profile.events[maker.next.event];
    (event.enabled, event.running) = (1000, 400);
    maker.profile.warn("the kernel throttled perf");
    let recording = maker.save();
    std::fs::copy(&recording.path, recording.beside("oxprof.data.old")).unwrap();
    let wanted = [
        "300 timer periods were missed, so CPU time may be 300 ms too low",
        "timer had a counter for only 40.0% of the time",
        "the kernel throttled perf",
    ];
    for view in ["report", "annotate", "diff", "info"] {
        assert_has(&recording.run(&[view, "--json"]), &wanted);
    }
    for view in [
        "report",
        "report --tree",
        "annotate",
        "export -f folded",
        "diff",
        "top -i oxprof.data",
        "dump --json",
        "info",
    ] {
        let arguments = Vec::from_iter(view.split(' '));
        let output = recording.command(OXPROF, &arguments).output().unwrap();
        let all = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_has(&all, &wanted);
    }
}

#[test]
fn only_overruns_that_matter_get_a_note() {
    let has_note = |samples, of_counter, overruns| {
        let mut maker = Maker::new();
        maker.add(samples, "main");
        let end = maker.next.time;
        if of_counter > 0 {
            maker.event("cycles", Unit::Count, 1000);
            maker.add(of_counter, "main");
        }
        (maker.next.time, maker.profile.counts.overruns) = (end, overruns);
        maker
            .save()
            .run(&["report"])
            .contains("periods were missed")
    };
    assert!(has_note(950, 0, 50));
    assert!(!has_note(951, 0, 49));
    assert!(!has_note(3, 0, 9));
    assert!(has_note(100, 10_000, 100));
}

#[test]
fn samples_that_vanished_are_not_blamed_on_the_file() {
    let mut maker = typical();
    maker.profile.counts.taken_by_producer = Some(125);
    let text = maker.save().run(&["report"]);
    assert_has(&text, &["25 samples (20.0%) lost for no known cause"]);
    assert!(!text.contains("damaged"), "{text}");
}

#[test]
fn a_filter_sees_inlined_functions_only_where_the_view_does() {
    let mut maker = Maker::new();
    maker.add(10, "both");
    let holder = maker.at("holder");
    let frame = |function: &str| SourceFrame {
        function: function.into(),
        path: "a.c".into(),
        line: 1,
    };
    maker.profile.locations[holder].source = [frame("both"), frame("holder")].into();
    maker.add_at(25, &[holder]);
    let recording = maker.save();
    for option in ["--function", "--through"] {
        for (more, count) in [(None, 10), (Some("--inline"), 35)] {
            let export = ["export", "-f", "callgrind", option, "both"];
            let text = recording.run(&Vec::from_iter(export.into_iter().chain(more)));
            let summary = text
                .lines()
                .find(|line| line.starts_with("summary:"))
                .unwrap();
            assert!(
                summary.split(' ').any(|it| it == count.to_string()),
                "{option}: {summary}"
            );
        }
    }
    assert_has(
        &recording.refusal(&["report", "--function", ""]),
        &["empty"],
    );
}

#[test]
fn no_option_is_passed_over_in_silence() {
    let recording = typical().save();
    for view in [&["--tree"][..], &["--bottom-up"], &["--callers", "main"]] {
        assert_has(
            &recording.run(&[&["report", "-n", "1"], view].concat()),
            &[" more; "],
        );
    }
    let export = ["export", "-f", "folded", "--threshold", "5"];
    assert_has(&recording.refusal(&export), &["--threshold is for"]);
}

#[test]
fn a_cut_or_empty_input_is_said() {
    let recording = typical().save();
    let bytes = std::fs::read(&recording.path).unwrap();
    std::fs::write(&recording.path, &bytes[..bytes.len() - 1]).unwrap();
    assert_has(&recording.run(&["report"]), &["The input was cut short"]);
    assert_has(
        &Maker::new().save().refusal(&["report"]),
        &["no samples", "record for longer", "-F"],
    );
    let mut slept = Maker::new();
    slept.next.time += 1000 * MILLISECOND;
    assert_has(
        &slept.save().refusal(&["report"]),
        &["no samples", "-e wall"],
    );
}

#[test]
fn a_build_fits_one_screen_and_names_its_slow_source() {
    let mut maker = Maker::new();
    for index in 0..40 {
        let (source, base) = (
            format!("../../some/deep/tree/unit{index}.cpp"),
            format!("unit{index}.cpp"),
        );
        let (output, depends) = (format!("/tmp/cc{index}.s"), format!("obj/unit{index}.d"));
        let mut command = vec![
            "cc1plus",
            "-quiet",
            "-I",
            "/usr/include/a/long/path",
            "-MD",
            &depends,
        ];
        command.extend([
            "-D_GNU_SOURCE",
            &source,
            "-dumpbase",
            &base,
            "-O2",
            "-o",
            &output,
        ]);
        maker.process(1000 + index, &command);
        maker.add(1 + u64::from(index), &format!("main pass{index}"));
    }
    let recording = maker.save();
    let text = output(
        recording
            .command(OXPROF, &["report"])
            .env("COLUMNS", "80")
            .env("LINES", "24"),
    );
    assert!(text.lines().count() < 24, "{text}");
    assert_has(&text, &["unit39.cpp", "pass39", "more functions"]);
    assert_has(
        &recording.run(&["report", "--by", "process"]),
        &["-dumpbase unit20.cpp -O2"],
    );
}

#[test]
fn more_distinct_stacks_than_the_tally_hashes_are_all_summed() {
    let mut maker = Maker::new();
    for _ in 0..3 {
        for index in 0..40_000 {
            maker.add(1, &format!("outer{} inner{}", index / 200, index % 200));
        }
    }
    let counts = maker.save().counts("function", &[]);
    assert_eq!(counts.len(), 400);
    for (name, found) in counts {
        assert_eq!(
            found,
            [if name.starts_with("inner") { 600 } else { 0 }, 600]
        );
    }
}

#[test]
fn deep_stacks_and_a_closed_pipe_do_no_harm() {
    let mut maker = Maker::new();
    let names: Vec<String> = (0..8000).map(|index| format!("function{index}")).collect();
    maker.add(1, &names.join(" "));
    let recording = maker.save();
    assert_eq!(recording.rows(&["report", "--bottom-up"]).len(), 8000);
    for arguments in [
        &["report", "--tree"][..],
        &["report", "--json"],
        &["export", "-f", "firefox"],
        &["export", "-f", "flamegraph"],
    ] {
        let mut command = recording.command(OXPROF, arguments);
        let mut child = command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        drop(child.stdout.take());
        let output = child.wait_with_output().unwrap();
        assert!(
            output.status.success() && output.stderr.is_empty(),
            "{arguments:?}: {output:?}"
        );
    }
}
