// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tests the lines, instructions and figures that a listing shows.

use crate::support::{Instruction, PROGRAM, Work, rows};
use oxprof_profile::*;
use serde_json::{Value, json};

#[test]
fn the_costliest_function_is_shown_by_line_and_instruction() {
    let work = Work::with_program("");
    let (text, errors) = work.run("oxprof annotate", true);
    assert_eq!(errors, "");
    assert!(
        text.starts_with("work in program\n40 samples, 40.0 ms: 100.0% of timer\n"),
        "{text}"
    );
    assert_eq!(rows(&text, "inner();"), ["75.0% 30 8 inner();"]);
    assert_eq!(rows(&text, "= 0x111")[0], "75.0% 30 4 state = 0x111;");
    assert_eq!(
        rows(&text, "= 0x222")[0],
        r"25.0% 10 9 state = 0x222; /* \u{1b}[2J */"
    );
    assert!(rows(&text, "$0x111")[0].starts_with("75.0% 30 "));
    assert!(text.contains("program.c:4 (inner, inlined at program.c:8)"));

    let caller = work.sh("oxprof annotate main");
    assert_eq!(rows(&caller, "work();")[0], "100.0% 13 work();");
    assert!(rows(&caller, "<work>")[0].starts_with("100.0% "));
    assert_eq!(work.json("--inline inner")["function"], "work");
    assert!(!work.sh("oxprof annotate --source").contains("$0x111"));
    assert!(
        work.sh("oxprof annotate --disassembly --intel")
            .contains("dword ptr")
    );
    let narrow = work.sh("COLUMNS=40 oxprof annotate");
    assert!(
        narrow.lines().all(|line| line.chars().count() <= 40),
        "{narrow}"
    );
}

#[test]
fn under_recursion_a_sample_counts_once() {
    let work = Work::with_program("");
    let [main, callee] = ["main", "work"].map(|name| work.instructions("objdump", name));
    let [outer, inner, leaf] = [&main[0], &main[1], &callee[0]].map(|it| it.offset);
    let stacks = [(vec![outer, inner, leaf], 30), (vec![outer, inner], 10)];
    work.record(Origin::Driver, &stacks);
    let listing = work.json("main");
    let counts = |it: &Value| ["self", "calls"].map(|key| it[key]["count"].as_u64().unwrap());
    assert_eq!(counts(&listing), [10, 30]);
    assert_eq!(counts(&listing["instructions"][0]), [0, 0]);
    assert_eq!(counts(&listing["instructions"][1]), [10, 30]);
}

#[test]
fn a_wide_source_line_fits_the_terminal() {
    let work = Work::new();
    let comment = format!("inner(); /* {} */", "関".repeat(60));
    work.write("program.c", &PROGRAM.replace("inner();", &comment));
    work.sh("gcc -O1 -g program.c -o program");
    work.record_program(Origin::Driver);
    let text = work.sh("COLUMNS=60 oxprof annotate");
    let columns = |line: &str| line.chars().count() + line.matches('関').count();
    assert!(
        text.contains('関') && text.lines().all(|line| columns(line) <= 60),
        "{text}"
    );
}

#[test]
fn the_keys_of_version_1() {
    let work = Work::with_program("");
    let mut listing = work.json("work");
    let path = work.path("program.c");
    let (own, none) = (
        json!({"count": 30, "cost": 30_000_000}),
        json!({"count": 0, "cost": 0}),
    );
    let text = "        state = 0x111;";
    let line = json!({"path": path, "line": 4, "text": text, "self": own, "calls": none});
    assert_eq!(listing["inlined_lines"], json!([line]));
    let instruction = listing["instructions"][0].take();
    let frame = |function, line| json!({"function": function, "path": path, "line": line});
    assert_eq!(
        instruction["source"],
        json!([frame("inner", 4), frame("work", 8)])
    );
    let keys = |object: &Value| {
        let mut keys: Vec<_> = object.as_object().unwrap().keys().cloned().collect();
        keys.sort();
        keys.join(" ")
    };
    assert_eq!(keys(&instruction), "address calls offset self source text");
    let expected = "build_id calls event exact file function inlined_lines instructions lines \
                    notes overruns self unit version warnings whole";
    assert_eq!(
        (&*keys(&listing), &listing["version"]),
        (expected, &json!(1))
    );
}

/// Asserts that the addresses and the mnemonics are the same as objdump's, ignoring x86's size
/// suffixes.
fn assert_disassembly(listing: &Value, truth: &[Instruction]) {
    let ours = listing["instructions"].as_array().unwrap();
    assert_eq!(ours.len(), truth.len());
    for (ours, truth) in ours.iter().zip(truth) {
        assert_eq!(ours["address"], format!("{:#x}", truth.address));
        let texts = [ours["text"].as_str().unwrap(), &truth.text];
        let [a, b] = texts.map(|text| text.split_whitespace().next().unwrap());
        assert!(a.starts_with(b) || b.starts_with(a), "{texts:?}");
    }
}

#[test]
fn x86_instructions_are_those_of_objdump() {
    for flags in ["", "-m32 -nostdlib -Wl,-e,main -no-pie", "-fuse-ld=lld"] {
        let work = Work::with_program(flags);
        for function in ["main", "work"] {
            assert_disassembly(
                &work.json(function),
                &work.instructions("objdump", function),
            );
        }
    }
}

#[test]
fn arm64_instructions_and_targets_are_those_of_objdump() {
    let work = Work::new();
    let source = ".globl work\n.type work, %function\nwork:\nadrp x1, work\n1: subs x0, x0, #1\n\
                  b.ne 1b\nbl puts\nldr x2, [x1, #8]\nret\n.size work, . - work\n";
    work.write("work.s", source);
    work.sh(
        "aarch64-linux-gnu-as -g work.s -o work.o; ld.lld -shared -Bsymbolic work.o -o program",
    );
    let truth = work.instructions("aarch64-linux-gnu-objdump", "work");
    work.record(
        Origin::Driver,
        &[(vec![truth[1].offset], 9), (vec![truth[2].offset + 3], 1)],
    );
    assert_disassembly(&work.json(""), &truth);
    let text = work.sh("oxprof annotate");
    assert_eq!(rows(&text, "1: subs")[0], "90.0% 9 5 1: subs x0, x0, #1");
    let (head, page) = (truth[1].address, truth[0].address & !0xfff);
    assert_eq!(
        rows(&text, "b.ne   "),
        [format!("10.0% 1 {:x} b.ne {head:#x}", head + 4)]
    );
    assert!(text.contains(&format!("{head:x}  > subs")) && text.contains("<puts@plt>"));
    assert!(text.contains(&format!("x1, {page:#x}")), "{text}");
}

#[test]
fn a_name_with_several_meanings_lists_them() {
    let work = Work::new();
    work.write(
        "program.cc",
        "void f(int) {}\nvoid f(double) {}\nint main() {}\n",
    );
    work.sh("g++ -g program.cc -o program");
    let entry = |symbol| vec![work.instructions("objdump", symbol)[0].offset];
    work.record(Origin::Driver, &[(entry("_Z1fi"), 1), (entry("_Z1fd"), 3)]);
    let error = work.refusal("oxprof annotate f");
    assert!(error.ends_with("`f(double)` in program (75.0%), `f(int)` in program (25.0%)\n"));
    assert_eq!(work.json("'f(int)'")["self"]["count"], 1);
    assert!(
        work.refusal("oxprof annotate g")
            .contains("no function `g`")
    );
}

#[test]
fn stripped_code_is_disassembled_under_the_name_that_report_gives_it() {
    let work = Work::with_program("");
    let truth = work.instructions("objdump", "work");
    work.sh("strip program");
    work.record(Origin::Driver, &[(vec![truth[1].offset], 1)]);
    let name = format!("program+{:#x}", truth[0].offset);
    assert_disassembly(&work.json(&name), &truth);
    assert!(
        work.run("oxprof annotate", true)
            .1
            .contains("no source lines")
    );
}

#[test]
fn a_line_of_a_trace_ran_as_often_as_its_instructions() {
    let work = Work::new();
    work.write(
        "program.c",
        "int state;\nint main(void)\n{\n\tstate += 3;\n}\n",
    );
    work.sh("gcc -g program.c -o program");
    let code = work.instructions("objdump", "main");
    let counts: Vec<_> = code.iter().map(|it| (vec![it.offset], 7)).collect();
    work.record(Origin::Trace, &counts);
    let text = work.sh("oxprof annotate --source");
    assert!(
        text.contains("Executions") && rows(&text, "state += 3")[0].ends_with("% 7 4 state += 3;")
    );
}

#[test]
fn a_long_function_shows_only_what_is_near_a_cost() {
    let work = Work::new();
    let body = "state = 1;\n".repeat(300);
    work.write(
        "program.c",
        &format!("volatile int state;\nint main(void) {{\n{body}}}\n"),
    );
    work.sh("gcc -O1 -g program.c -o program");
    work.record(
        Origin::Driver,
        &[(vec![work.instructions("objdump", "main")[150].offset], 1)],
    );
    let count = |options, part| rows(&work.sh(&format!("oxprof annotate {options}")), part).len();
    assert_eq!([count("--source", "state = 1"), count("", "movl")], [7, 7]);
    assert_eq!(
        [count("--source --all", "state = 1"), count("--all", "movl")],
        [300, 300]
    );
}

#[test]
fn jit_code_has_the_lines_that_were_recorded_with_it() {
    let (work, mut profile) = (Work::new(), Profile::default());
    let file = profile.files.push(File {
        kind: FileKind::Jit,
        path: "[jit]".into(),
        ..File::default()
    });
    let (name, start, size) = (BString::from("work.Hot.crunch(long)"), 0, u64::MAX);
    let function = Some(profile.functions.push(Function {
        file,
        name,
        start,
        size,
    }));
    let samples = [(0x1000, 2, 1), (0x9000, 2, 2), (0x9010, 3, 1)].map(|(offset, line, count)| {
        let path = BString::from("work/Hot.java");
        let source = [SourceFrame {
            path,
            line,
            ..SourceFrame::default()
        }]
        .into();
        let location = profile.locations.push(Location {
            file,
            offset,
            function,
            source,
        });
        (profile.stacks.intern(None, location), count)
    });
    work.save(profile, &samples);
    work.sh("mkdir -p src/work; printf 'one\\ntwo\\nthree\\n' > src/work/Hot.java");
    for command in [
        "oxprof annotate --source-dir src",
        "cd src; oxprof annotate -i ../oxprof.data",
    ] {
        let text = work.sh(&format!("{command} Hot.crunch"));
        assert_eq!(
            [rows(&text, "two"), rows(&text, "three")],
            [["75.0% 3 2 two"], ["25.0% 1 3 three"]]
        );
    }
}

#[test]
fn a_source_reads_the_same_however_its_lines_end() {
    let work = Work::with_program("");
    let clean = work.sh("oxprof annotate");
    let forms = [
        PROGRAM.replace('\n', "\r\n"),
        PROGRAM.replace('\n', "\r"),
        format!("\u{feff}{PROGRAM}"),
    ];
    for form in forms {
        work.write("program.c", &form);
        assert_eq!(work.sh("oxprof annotate --source-dir ."), clean);
    }
}
