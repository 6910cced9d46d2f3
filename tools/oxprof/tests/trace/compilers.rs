// SPDX-License-Identifier: MIT OR Apache-2.0

//! Branch stacks of a native program, from valgrind, against llvm-profgen and the compilers.

use crate::container::{Container, Machine, UNFRAMED};
use crate::decoding::session;
use crate::model::{Core, Program};
use crate::{Branch, Lab, assert_same, hex};
use std::collections::BTreeMap;

/// Where valgrind loads a position-independent program.
const LOAD: u64 = 0x10_8000;

/// Each number of an LLVM text profile, by a path such as `f/2:g/1.3` or `f/4>callee`.
pub fn llvm_lines(text: &str) -> BTreeMap<String, u64> {
    let (mut numbers, mut path) = (BTreeMap::new(), Vec::<String>::new());
    for line in text.lines() {
        path.truncate(line.len() - line.trim_start().len());
        let (first, rest) = line.trim().split_once(':').unwrap();
        let mut words = rest.split_whitespace();
        let (key, count) = match words.next().unwrap().split_once(':') {
            Some((_, entries)) if path.is_empty() => {
                path.push(first.into());
                (format!("{first}/entries"), entries)
            }
            Some((callee, _)) => {
                path.push(format!("{first}:{callee}"));
                continue;
            }
            None => (format!("{}/{first}", path.join("/")), rest.trim()),
        };
        for (callee, count) in words.map(|call| call.split_once(':').unwrap()) {
            numbers.insert(format!("{key}>{callee}"), count.parse().unwrap());
        }
        numbers.insert(key, count.split(' ').next().unwrap().parse().unwrap());
    }
    numbers
}

/// The same for GCC's format, read as its manual page says.
fn gcov_lines(mut bytes: &[u8], version: u64) -> BTreeMap<String, u64> {
    fn take(bytes: &mut &[u8], size: usize) -> u64 {
        let (number, rest) = bytes.split_at(size);
        *bytes = rest;
        number
            .iter()
            .rev()
            .fold(0, |sum, &byte| sum << 8 | u64::from(byte))
    }
    fn position(bytes: &mut &[u8]) -> String {
        let (discriminator, line) = (take(bytes, 2), take(bytes, 2));
        format!("{line}.{discriminator}")
            .trim_end_matches(".0")
            .into()
    }
    fn body(bytes: &mut &[u8], names: &[String], path: &str, all: &mut BTreeMap<String, u64>) {
        let (lines, inlined) = (take(bytes, 4), take(bytes, 4));
        for _ in 0..lines {
            let (key, calls) = (format!("{path}/{}", position(bytes)), take(bytes, 4));
            all.insert(key.clone(), take(bytes, 8));
            for _ in 0..calls {
                assert_eq!(take(bytes, 4), 7);
                let callee = &names[take(bytes, 8) as usize];
                all.insert(format!("{key}>{callee}"), take(bytes, 8));
            }
        }
        for _ in 0..inlined {
            let (at, callee) = (position(bytes), &names[take(bytes, 4) as usize]);
            body(bytes, names, &format!("{path}/{at}:{callee}"), all);
        }
    }
    let (bytes, three) = (&mut bytes, usize::from(version == 3));
    assert_eq!(
        [4; 3].map(|size| take(bytes, size)),
        [0x6763_6461, version, 0]
    );
    let mut summary = None;
    if version == 3 {
        assert_eq!(take(bytes, 4), 0xa800_0000);
        let [total, most, .., cutoffs] = [8; 6].map(|size| take(bytes, size));
        *bytes = &bytes[20 * cutoffs as usize..];
        summary = Some((total, most));
    }
    assert_eq!(
        [4, 4, 4 * three].map(|size| take(bytes, size))[0],
        0xaa00_0000
    );
    let names = (0..take(bytes, 4)).map(|_| {
        let size = take(bytes, 4) as usize;
        let name = String::from_utf8(bytes[..size - 1].to_vec()).unwrap();
        *bytes = &bytes[size + 4 * three..];
        name
    });
    let (names, mut all) = (names.collect::<Vec<_>>(), BTreeMap::new());
    assert_eq!([4, 4].map(|size| take(bytes, size))[0], 0xac00_0000);
    for _ in 0..take(bytes, 4) {
        let [entries, _, name] = [8, 8 * three, 4].map(|size| take(bytes, size));
        all.insert(format!("{}/entries", names[name as usize]), entries);
        body(bytes, &names, &names[name as usize], &mut all);
    }
    assert_eq!(take(bytes, 4), 0xae00_0000);
    let lines = all
        .iter()
        .filter(|(key, _)| !key.contains('>') && !key.ends_with("entries"));
    let lines = lines.map(|(_, &count)| count);
    assert!(summary.is_none_or(|summary| summary == (lines.clone().sum(), lines.max().unwrap())));
    all
}

pub fn instructions(lab: &Lab, command: &str) -> u64 {
    let (_, log) = lab.run(&format!("valgrind --tool=lackey {command}"));
    let line = log.lines().find(|line| line.contains("guest instrs:"));
    let count = line.unwrap().split_whitespace().last().unwrap();
    count.replace(',', "").parse().unwrap()
}

fn record(lab: &Lab, compiler: &str) {
    record_source(lab, compiler, include_str!("calls.c"));
}

/// Builds `source`, and writes every branch that it takes as stacks that overlap by one.
fn record_source(lab: &Lab, compiler: &str, source: &str) {
    lab.write("calls.c", source);
    lab.run(&format!("{compiler} -O2 -fPIE -pie calls.c -o calls"));
    let (_, log) = lab.run("valgrind --tool=lackey --trace-mem=yes --vex-guest-chase=no ./calls");
    let executed = log
        .lines()
        .filter_map(|line| line.strip_prefix("I  ")?.split_once(','));
    let executed: Vec<(u64, u64)> = executed
        .map(|(at, size)| (hex(at), size.parse().unwrap()))
        .collect();
    let jumps = executed
        .windows(2)
        .filter(|pair| pair[0].0 + pair[0].1 != pair[1].0);
    let branches: Vec<Branch> = jumps.map(|pair| (pair[0].0, pair[1].0)).collect();

    let elf = lab.read("calls");
    let (offset, address, size) = {
        use object::{Object, ObjectSegment, SegmentFlags::Elf};
        let elf = object::File::parse(&*elf).unwrap();
        let is_code = |flags| matches!(flags, Elf { p_flags } if p_flags & 1 != 0);
        let code = elf
            .segments()
            .find(|segment| is_code(segment.flags()))
            .unwrap();
        (code.file_range().0, code.address(), code.size())
    };
    let mut file = Container::sampled();
    file.exec(100, "calls");
    let size = (size + offset % 4096).next_multiple_of(4096);
    file.map(
        "/elsewhere/calls",
        LOAD + (address & !4095),
        size,
        offset & !4095,
    );
    for start in (0..branches.len() - 1).step_by(31) {
        file.sample(&branches[start..branches.len().min(start + 32)]);
    }
    lab.write("stacks", file.finish());
}

fn convert(lab: &Lab, format: &str) -> Vec<u8> {
    lab.run(&format!(
        "oxprof autofdo --binary calls -i stacks -o ours --format {format}"
    ));
    lab.read("ours")
}

/// The counts of lines, and of the lines in what they inlined.
fn lines(all: &BTreeMap<String, u64>) -> Vec<(&String, &u64)> {
    let is_line = |key: &str| key.ends_with(|c: char| c.is_ascii_digit());
    all.iter().filter(|(key, _)| is_line(key)).collect()
}

/// The sum of the calls from `step` to `callee`.
fn calls(all: &BTreeMap<String, u64>, callee: &str) -> u64 {
    let wanted = |key: &str| key.contains(":step/") && key.ends_with(&format!(">{callee}"));
    all.iter()
        .filter(|(key, _)| wanted(key))
        .map(|(_, count)| count)
        .sum()
}

#[test]
#[cfg(target_arch = "x86_64")]
fn clangs_program_gets_llvm_profgens_counts_and_its_indirect_call_promoted() {
    for dwarf in ["-gdwarf-4", "-gdwarf-5 -gz"] {
        let lab = Lab::new();
        record(
            &lab,
            &format!("clang-19 {dwarf} -fdebug-info-for-profiling"),
        );
        convert(&lab, "llvm");
        lab.run("llvm-profgen-19 --perfdata=stacks --binary=calls --format=text -o theirs");
        let (ours, theirs) = (
            llvm_lines(&lab.text("ours")),
            llvm_lines(&lab.text("theirs")),
        );
        assert_same(&lines(&ours), &lines(&theirs));
        assert!(
            ours.keys().any(|key| key.contains('.')),
            "no discriminators"
        );
        // A stack's oldest branch is its predecessor's newest, so it is counted twice.
        assert!((900..=960).contains(&calls(&ours, "often")), "{ours:?}");
        assert_eq!(calls(&ours, "often"), calls(&theirs, "often"));
        assert_eq!(calls(&ours, "seldom"), calls(&theirs, "seldom"));
        assert_eq!(ours["often/entries"], calls(&ours, "often"));
        let (_, remarks) = lab.run(
            "clang-19 -O2 -g -fdebug-info-for-profiling -c calls.c -fprofile-sample-use=ours \
             -Rpass=pgo-icall-prom",
        );
        assert!(
            remarks.contains("Promote indirect call to often"),
            "{remarks}"
        );
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn gccs_program_gets_the_same_profile_from_each_kind_of_dwarf() {
    let mut profiles = Vec::new();
    for dwarf in ["-gdwarf-4", "-gdwarf-5", "-gdwarf-5 -flto"] {
        let lab = Lab::new();
        record(&lab, &format!("gcc {dwarf}"));
        let three = gcov_lines(&convert(&lab, "gcov --gcov-version 3"), 3);
        let two = gcov_lines(&convert(&lab, "gcov"), 2);
        assert_eq!(two, three);
        assert_eq!(two["often/2"], 900, "{two:?}");
        assert!((900..=960).contains(&calls(&two, "often")), "{two:?}");
        assert!(
            two.keys()
                .any(|key| key.contains(":step/") && key.contains(":mix/"))
        );
        lab.run("gcc -O2 -g -c calls.c -fauto-profile=ours -fdump-ipa-afdo=dump");
        assert!(lab.text("dump").contains("[count: 1000]"));

        let whole = lab.read("ours");
        lab.run("cp calls twin");
        lab.run("dwz -m shared -M shared calls twin");
        assert_eq!(convert(&lab, "gcov"), whole);

        // Separate debug information is found by its link.
        lab.run("objcopy --only-keep-debug calls calls.debug");
        lab.run("objcopy --strip-all --add-gnu-debuglink=calls.debug calls");
        assert_eq!(convert(&lab, "gcov"), whole);
        std::fs::remove_file(lab.path("calls.debug")).unwrap();
        let autofdo = "oxprof autofdo --format gcov -i stacks -o out --binary";
        lab.refuses(&format!("{autofdo} calls"), "no debug information");
        lab.run("gcc -g calls.c -o other");
        lab.refuses(&format!("{autofdo} other"), "never maps other");
        profiles.push(
            lines(&two)
                .into_iter()
                .map(|(key, &n)| (key.clone(), n))
                .collect::<Vec<_>>(),
        );
    }
    assert_same(&profiles[1], &profiles[0]);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_function_that_gcc_split_is_entered_once_and_does_not_call_itself() {
    let (lab, steps) = (Lab::new(), "sink += x;".repeat(40));
    let source = format!(
        "volatile int sink;
         void split(int x) {{ if (__builtin_expect(x % 2, 1)) return; {steps} }}
         void other(int x) {{ split(x); }} void (*volatile target)(int) = split;
         int main(void) {{ for (int i = 0; i < 1000; i++) target(i); }}"
    );
    record_source(&lab, "gcc -g", &source);
    assert!(lab.run("nm calls").0.contains("split.part."));
    let counts = gcov_lines(&convert(&lab, "gcov"), 2);
    assert!(
        (1000..1100).contains(&counts["split/entries"]),
        "{counts:?}"
    );
    let calls_itself = |key: &String| key.starts_with("split/") && key.ends_with(">split");
    assert!(!counts.keys().any(calls_itself), "{counts:?}");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn work_that_is_left_out_for_want_of_a_first_line_is_reported() {
    let source = "volatile int sink; int main() {
        auto work = [] { for (int i = 0; i < 1000; i++) sink = i; }; work(); }";
    let lab = Lab::new();
    record_source(&lab, "gcc -g -xc++", source);
    let (_, said) = lab.run("oxprof autofdo --binary calls -i stacks -o ours --format gcov");
    assert!(
        said.contains("% of the work is in functions such as"),
        "{said}"
    );
}

#[test]
#[cfg(target_arch = "x86_64")]
fn stacks_from_another_kind_of_machine_are_refused() {
    let (lab, machine, program) = (Lab::new(), Machine::default(), Program::random(40));
    let mut file = session(&lab, machine, &program);
    let mut core = Core::new(machine, 40);
    core.sync().resume(&program, 100).run(500);
    file.trace(UNFRAMED, &[&core.packets]);
    lab.write("trace", file.finish());
    lab.run("oxprof inject --itrace=i100il -i trace -o stacks");
    lab.write("calls.c", include_str!("calls.c"));
    lab.run("gcc -g calls.c -o one");
    let autofdo = "oxprof autofdo --format llvm --binary one -o out -i";
    lab.refuses(&format!("{autofdo} stacks"), "cannot run one");
    lab.refuses(&format!("{autofdo} trace"), "not an Arm binary");
}

#[test]
fn a_binary_of_another_build_is_refused() {
    let lab = Lab::new();
    lab.write("calls.c", include_str!("calls.c"));
    lab.run("gcc -g calls.c -o calls -Wl,--build-id");
    let mut file = Container::sampled();
    file.exec(100, "calls");
    file.map("/elsewhere/calls", LOAD, 0x10000, 0);
    lab.write("stacks", file.finish());
    let autofdo = "oxprof autofdo --format llvm -i stacks -o out --binary calls";
    lab.refuses(autofdo, "neither a CoreSight trace nor branch stacks");
    file.sample(&[(1, 2), (3, 4)]);
    lab.write("stacks", file.finish());
    lab.refuses(autofdo, "nothing in it ran");
    file.lose();
    lab.write("stacks", file.finish());
    lab.refuses(autofdo, "perf lost records");
    file.build_id("/elsewhere/calls", [7; 20]);
    lab.write("stacks", file.finish());
    lab.refuses(autofdo, "build ID 0707");
}
