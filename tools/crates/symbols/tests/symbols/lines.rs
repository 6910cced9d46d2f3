// SPDX-License-Identifier: MIT OR Apache-2.0

//! Source lines and inlined calls, against `addr2line`.

use crate::support::{Instruction, Work};
use oxprof_profile::{FileId, FileKind, Function, Profile};
use oxprof_symbols::{Search, Sources};

/// For each instruction, its frames as `function path:line`.
fn truth(work: &Work, name: &str, code: &[Instruction]) -> Vec<Vec<String>> {
    let addresses = code.iter().map(|it| format!(" {:#x}", it.address));
    let addresses: String = addresses.collect();
    let answer = work.run(&format!("addr2line -afi -e {name} {addresses}"));
    let frames = answer
        .strip_prefix("0x")
        .unwrap()
        .split("\n0x")
        .map(|frames| {
            let lines: Vec<_> = frames.lines().skip(1).collect();
            let frame =
                |pair: &[&str]| format!("{} {}", pair[0], pair[1].split(" (").next().unwrap());
            lines.chunks(2).map(frame).collect()
        });
    frames.collect()
}

fn frames(profile: &Profile, search: &Search) -> Vec<Vec<String>> {
    let mut sources = Sources::new(search);
    let frames = profile.locations.iter().map(|(id, _)| {
        let frames = sources.frames(profile, id);
        let line = sources.line(profile, id).map(|it| it.line);
        assert_eq!(line, frames.first().map(|it| it.line));
        let frames = frames.iter();
        frames
            .map(|it| format!("{} {}:{}", it.function, it.path, it.line))
            .collect()
    });
    let frames = frames.collect();
    assert_eq!(sources.take_warnings(), [""; 0]);
    frames
}

#[test]
fn every_form_of_dwarf_gives_the_same_frames() {
    let work = Work::new();
    work.run("gcc -O1 -DSEED=1 -gdwarf-4 program.c -o plain");
    let code = work.own_instructions("plain");
    let truth = truth(&work, "plain", &code);
    assert!(truth.iter().any(|frames| frames.len() == 3));
    let forms = [
        "-gdwarf-4",
        "-gdwarf-5",
        "-g -gz=zlib",
        "-g -gz=zlib-gnu",
        "-g; objcopy --compress-debug-sections=zstd program",
        "-gdwarf-5 -gsplit-dwarf",
        "-gdwarf-4 -gsplit-dwarf; dwp -e program -o program.dwp; rm *.dwo",
        // The package is now that of another build.
        "-gdwarf-5 -gsplit-dwarf",
        "-g; cp program twin; dwz -m shared -M shared program twin",
        "-g; cp program twin; dwz -5 -m shared -M shared program twin",
        "-g; objcopy --only-keep-debug program debug
         objcopy -g --add-gnu-debuglink=debug program",
    ];
    for form in forms {
        work.run(&format!("gcc -O1 -DSEED=1 program.c -o program {form}"));
        let profile = work.profile("program", &code);
        assert_eq!(frames(&profile, &Search::default()), truth, "{form}");
    }
}

#[test]
fn a_file_of_dwz_or_split_dwarf_is_missed_aloud_and_found_in_a_symbol_directory() {
    let shared = "-g; cp program twin; dwz -m part -M /usr/lib/debug/.dwz/part program twin";
    let split = "-c -g -gsplit-dwarf; mv program obj.o; gcc obj.o -o program";
    let cases = [
        (
            shared,
            "part",
            "from dwz",
            [".", ".dwz", "usr/lib/debug/.dwz"],
        ),
        (
            split,
            "program.dwo",
            "from -gsplit-dwarf",
            [".", "$PWD", "."],
        ),
    ];
    for (build, name, cause, places) in cases {
        let work = Work::new();
        work.run("gcc -O1 -DSEED=1 -g program.c -o plain");
        let code = work.own_instructions("plain");
        let truth = truth(&work, "plain", &code);
        work.run(&format!(
            "gcc -O1 -DSEED=1 program.c -o program {build}; mv {name} stash"
        ));
        let (profile, search) = (work.profile("program", &code), work.search("symbols"));

        // Only the inlined calls depend on the missing file.
        let mut sources = Sources::new(&search);
        for ((id, _), truth) in profile.locations.iter().zip(&truth) {
            let line = sources.frames(&profile, id)[0].line;
            assert!(truth[0].ends_with(&format!(":{line}")), "{cause}");
        }
        let warnings = sources.take_warnings();
        assert!(warnings.len() == 1 && warnings[0].contains(&format!("{name}, {cause}")));

        for place in places {
            work.run(&format!(
                "rm -rf symbols; mkdir -p symbols/{place}; cp stash symbols/{place}/{name}"
            ));
            assert_eq!(frames(&profile, &search), truth, "{name} in {place}");
        }
    }
}

#[test]
fn the_lines_of_a_dropped_function_are_given_to_no_other() {
    let work = Work::new();
    let steps = "x++;\n".repeat(2000);
    let dropped = format!("volatile int x; void used(void) {{}}\nvoid unused(void) {{\n{steps}}}");
    std::fs::write(work.path("dropped.c"), dropped).unwrap();
    work.run(
        "gcc -g -ffunction-sections -c dropped.c
         gcc -O1 -DSEED=1 program.c dropped.o -Wl,--gc-sections,-u,used -o program",
    );
    let profile = work.profile("program", &work.own_instructions("program"));
    let mut sources = Sources::new(&Search::default());
    for (location, _) in profile.locations.iter() {
        assert_eq!(sources.frames(&profile, location), []);
        assert_eq!(sources.line(&profile, location), None);
    }
    assert!(sources.take_warnings()[0].contains("the linker dropped"));
}

#[test]
fn a_kernel_that_has_been_moved_is_placed_by_its_names() {
    const MOVED: u64 = 0xffff_ffff_8120_0000;
    let work = Work::new();
    work.run("mkdir boot; gcc -O1 -DSEED=1 -g -no-pie program.c -o boot/vmlinux");
    let mut code = work.own_instructions("boot/vmlinux");
    code.iter_mut()
        .for_each(|it| it.offset = it.address + MOVED);
    let mut profile = work.profile("boot/vmlinux", &code);
    let file = FileId(0);
    (profile.files[file].kind, profile.files[file].path) = (FileKind::Kernel, "[kernel]".into());
    for function in code.chunk_by(|a, b| a.label == b.label) {
        let (name, start) = (function[0].label.as_str().into(), function[0].offset);
        profile.functions.push(Function {
            file,
            name,
            start,
            size: 64,
        });
    }
    assert_eq!(
        frames(&profile, &work.search("boot")),
        truth(&work, "boot/vmlinux", &code)
    );

    profile.files[file].build_id[0] ^= 1;
    assert!(
        frames(&profile, &work.search("boot"))
            .iter()
            .all(Vec::is_empty)
    );
}
