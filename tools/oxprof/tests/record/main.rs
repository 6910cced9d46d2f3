// SPDX-License-Identifier: MIT OR Apache-2.0

//! `info`, `dump` and the recognition of inputs, and what `record` refuses without a driver.

#[path = "../../../crates/stream/tests/stream/words.rs"]
mod words;

use serde_json::{Value, json};
use std::io::Write;
use std::process::{Command, Stdio};
use words::{Stream, at};

struct Said {
    status: Option<i32>,
    out: String,
    error: String,
}

/// Runs oxprof with `input` on a pipe.
fn oxprof(arguments: &str, input: &[u8]) -> Said {
    let mut command = Command::new(env!("CARGO_BIN_EXE_oxprof"));
    command
        .args(arguments.split(' '))
        .current_dir(env!("CARGO_TARGET_TMPDIR"));
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    // It need not read all of it.
    let _ = child.stdin.take().unwrap().write_all(input);
    let output = child.wait_with_output().unwrap();
    Said {
        status: output.status.code(),
        out: String::from_utf8(output.stdout).unwrap(),
        error: String::from_utf8(output.stderr).unwrap(),
    }
}

fn objects(command: &str, input: &[u8]) -> Vec<Value> {
    let said = oxprof(&format!("{command} --json -i /dev/stdin"), input);
    assert_eq!(said.status, Some(0), "{}", said.error);
    said.out
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// Two samples and three losses of a process whose name would clear a terminal.
fn stream() -> Vec<u8> {
    let mut stream = Stream::new();
    stream
        .exec([7, 1], 1, 2, "app\0-v\0")
        .task(7, 1, 2, "\x1b[2J\napp");
    stream
        .cookie(16, 0, [1, 2, 3], "/gone/app")
        .symbol(0xffff_ffff_8100_0000, 16, "_ZN1a1bE", "");
    stream
        .sample(2000, &[0xffff_ffff_8100_0004], &[at(16, 0x1234)])
        .sample(3000, &[], &[at(16, 1)]);
    stream.record(13, 1, &[3000, 3]).end(9000, 5).bytes()
}

#[test]
fn info_accounts_for_every_sample() {
    let info = &objects("info", &stream())[0];
    assert_eq!(
        [&info["taken"], &info["recorded"], &info["lost"]],
        [5, 2, 3]
    );
    assert_eq!(info["lost_by_cause"], json!({ "buffer_full": 3 }));
    assert_eq!(
        [&info["duration_ns"], &info["events"][0]["samples"]],
        [8000, 2]
    );
    let text = oxprof("info -i /dev/stdin", &stream()).out;
    assert!(text.contains("5 taken = 2 recorded + 3 lost"), "{text}");
    assert!(text.contains("3 samples (60.0%) lost to a full event buffer: raise --buffer-size"));
}

#[test]
fn a_sample_that_is_missing_from_the_drivers_total_is_shown_as_lost() {
    let mut stream = Stream::new();
    stream.task(7, 1, 2, "app").sample(2000, &[1], &[]);
    let bytes = stream.end(9000, 2).bytes();
    for command in ["info", "report"] {
        let run = &objects(command, &bytes)[0];
        assert_eq!([&run["taken"], &run["recorded"], &run["lost"]], [2, 1, 1]);
        let said = oxprof(&format!("{command} -i /dev/stdin"), &bytes);
        let text = said.out + &said.error;
        assert!(
            text.contains("took 2 samples, but its stream accounts for 1"),
            "{text}"
        );
    }
}

#[test]
fn dump_shows_a_stream_by_record_or_by_sample() {
    let records = objects("dump", &stream());
    let kinds: Vec<_> = records
        .iter()
        .map(|it| it["type"].as_str().unwrap())
        .collect();
    assert_eq!(
        kinds.join(" "),
        "header event start cpu exec task cookie symbol sample sample loss end"
    );
    let frames = json!([
        { "space": "kernel", "address": "0xffffffff81000004" },
        { "space": "file", "cookie": 16, "offset": "0x1234" },
    ]);
    assert_eq!(records[8]["frames"], frames);

    let named = objects("dump --samples", &stream());
    assert_eq!(
        (named.len(), &named[0]["arguments"]),
        (3, &json!(["app", "-v"]))
    );
    let frames = json!([
        { "function": "a::b", "file": "[kernel]", "offset": "0xffffffff81000004", "kernel": true },
        { "function": null, "file": "/gone/app", "offset": "0x1234", "kernel": false },
    ]);
    assert_eq!(named[1]["frames"], frames);
    for (command, lines) in [("dump", 15), ("dump --samples", 6)] {
        let text = oxprof(&format!("{command} -i /dev/stdin"), &stream()).out;
        assert!(
            text.lines().count() == lines && !text.contains('\x1b'),
            "{text}"
        );
    }
}

#[test]
fn what_is_no_recording_gets_one_line_that_says_what_it_is() {
    let empty = tempfile::tempdir().unwrap();
    let cases: [(&str, &[u8], &str); 8] = [
        ("/dev/stdin", b"", "is empty"),
        ("/dev/stdin", b"hello, world\n", "is not a recording"),
        ("/dev/stdin", &[0xff; 16], "classic stream"),
        ("/dev/stdin", b"\x1f\x8b\x08\0\0\0\0\0", "unpack it first"),
        ("/dev/stdin", b"OXPROF\0\x09", "newer oxprof"),
        ("/dev/stdin", b"OXSTRM\0\x09", "version 2"),
        (
            "missing",
            b"",
            "does not exist; make it with `oxprof record`",
        ),
        (empty.path().to_str().unwrap(), b"", "is a directory"),
    ];
    for (path, input, words) in cases {
        for command in ["info", "dump"] {
            let said = oxprof(&format!("{command} -i {path}"), input);
            assert_eq!(
                (said.status, said.error.lines().count()),
                (Some(1), 1),
                "{}",
                said.error
            );
            assert!(said.error.contains(words), "{}", said.error);
        }
    }
    let threads = tempfile::tempdir().unwrap();
    std::fs::write(threads.path().join("data.0"), "").unwrap();
    let said = oxprof(&format!("report -i {}", threads.path().display()), b"");
    assert!(said.error.contains("--threads"), "{}", said.error);
}

#[test]
fn record_refuses_wrong_options_with_what_would_be_right() {
    let cases = [
        ("-e cylces", "oxprof list"),
        ("-F 0", "1..=50000"),
        ("-F 10 -c 10", "cannot be used with"),
        ("-a -p 1", "cannot be used with"),
        ("--duration 0s", "such as 10s"),
        ("--duration soon", "such as 10s"),
        ("--buffer-size 1", "from 3K to 96M"),
        ("--call-graph lbr", "takes no branch records"),
        ("--call-graph orc", "table, dwarf, fp, none"),
        ("-p 4294967295", "no process has the ID"),
    ];
    for (options, words) in cases {
        let said = oxprof(&format!("record {options} -- true"), b"");
        assert!(
            said.status != Some(0) && said.error.contains(words),
            "{options}: {}",
            said.error
        );
    }
}
