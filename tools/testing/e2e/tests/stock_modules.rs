// SPDX-License-Identifier: MIT OR Apache-2.0

//! The instructions and lines of kernel modules, against `objdump` and `addr2line`.

use oxprof_e2e::{Scratch, number, repeat_until};
use serde_json::Value;
use std::collections::BTreeMap;

fn hex(text: &str) -> u64 {
    u64::from_str_radix(text.trim_start_matches("0x"), 16).unwrap()
}

fn annotate(scratch: &Scratch, options: &str) -> Value {
    serde_json::from_str(&scratch.sh(&format!("oxprof annotate --json --no-debuginfod {options}")))
        .unwrap()
}

/// The instructions of a listing, by their offset in the function.
fn instructions(listing: &Value) -> BTreeMap<u64, &Value> {
    let all = listing["instructions"].as_array().unwrap().iter();
    all.map(|it| (hex(it["offset"].as_str().unwrap()), it))
        .collect()
}

/// The address and the mnemonic that `objdump` gives each instruction of `function`, by its offset.
fn objdump(scratch: &Scratch, file: &str, function: &str) -> BTreeMap<u64, (u64, String)> {
    let text = scratch.sh(&format!(
        "objdump --no-show-raw-insn --disassemble={function} {file}"
    ));
    let lines = text.lines().filter_map(|it| it.trim().split_once(":\t"));
    let all = Vec::from_iter(
        lines.map(|(at, text)| (hex(at), text.split(' ').next().unwrap().to_owned())),
    );
    all.iter().map(|it| (it.0 - all[0].0, it.clone())).collect()
}

/// Asserts that each sampled instruction of `listing` is what `objdump` has there, unless the kernel has patched it.
/// Returns the samples by offset.
fn check_instructions(scratch: &Scratch, listing: &Value, file: &str) -> BTreeMap<u64, u64> {
    let theirs = objdump(scratch, file, listing["function"].as_str().unwrap());
    let mut sampled = instructions(listing);
    sampled.retain(|_, it| number(&it["self"], "count") > 0);
    for (offset, ours) in &sampled {
        let (ours, theirs) = (
            ours["text"].as_str().unwrap().split(' ').next().unwrap(),
            &theirs[offset].1,
        );
        let is_patched = ["call", "jmp", "nop", "xchg"]
            .iter()
            .any(|it| theirs.starts_with(it));
        assert!(
            is_patched || ours.starts_with(theirs) || theirs.starts_with(ours),
            "+{offset:#x}: {ours} and {theirs}"
        );
    }
    sampled
        .into_iter()
        .map(|(offset, it)| (offset, number(&it["self"], "count")))
        .collect()
}

/// Asserts that each instruction of `listing` has the lines of `addr2line`, those of inlined calls included.
fn check_lines(scratch: &Scratch, listing: &Value, file: &str) {
    let theirs = objdump(scratch, file, listing["function"].as_str().unwrap());
    let mut ours = instructions(listing);
    // The kernel patches a jump into shorter instructions, and counts padding as part of a function.
    ours.retain(|offset, _| theirs.contains_key(offset));
    let addresses = Vec::from_iter(ours.keys().map(|it| format!("{:x}", theirs[it].0))).join(" ");
    let text = scratch.sh(&format!("addr2line -afip -j .text -e {file} {addresses}"));
    let stacks = Vec::from_iter(text.split("0x0000").skip(1));
    assert!(ours.len() > 5 && ours.len() == stacks.len());
    // Older versions of addr2line take a header's code to be in the main source file, so files are not compared.
    let place = |line: &str| {
        let (function, source) = line.split_once(" at ").unwrap();
        let number = source.split([':', ' ']).nth(1).unwrap();
        format!("{}:{number}", function.rsplit(' ').next().unwrap())
    };
    for (ours, theirs) in ours.values().zip(stacks) {
        let frames = ours["source"].as_array().unwrap().iter();
        let frames =
            frames.map(|it| format!("{}:{}", it["function"].as_str().unwrap(), it["line"]));
        assert_eq!(
            Vec::from_iter(frames),
            Vec::from_iter(theirs.lines().map(place)),
            "{ours}"
        );
    }
}

/// `make soak` puts the folder of Debian's debug package in `OXPROF_SOAK`.
#[test]
fn the_hottest_function_of_ext4_is_annotated_with_and_without_files() {
    let scratch = Scratch::new();
    scratch.sh("modprobe -d $OXPROF_KERNEL -a ext4 loop; xz -dc $(modinfo -b $OXPROF_KERNEL -n ext4) >plain
        truncate -s 64M image; mkfs.ext4 -q -O ^dir_index image; mkdir disk");
    let mut rows = Value::Null;
    repeat_until(|| {
        scratch.sh("mount -o loop image disk; trap 'umount disk' EXIT
            oxprof record -- sh -c 'cd disk; seq 1500 | xargs touch; seq 1500 | xargs rm'");
        rows =
            serde_json::from_str(&scratch.sh("oxprof report --json --by function --file '*ext4*'"))
                .unwrap();
        number(&rows["events"][0]["rows"][0]["self"], "count") >= 20
    });
    let hottest = &rows["events"][0]["rows"][0];
    let function = hottest["function"].as_str().unwrap();
    let alone = check_instructions(&scratch, &annotate(&scratch, function), "plain");
    assert_eq!(
        alone.values().sum::<u64>(),
        number(&hottest["self"], "count")
    );

    if let Ok(package) = std::env::var("OXPROF_SOAK") {
        let search = format!("--symbol-dir {package}/usr/lib/debug/boot");
        let listing = annotate(&scratch, &format!("{function} {search}"));
        let file = &format!("$(find {package} -name ext4.ko)");
        assert_eq!(check_instructions(&scratch, &listing, file), alone);
        check_lines(&scratch, &listing, file);
        let show = format!(
            "oxprof annotate {function}; oxprof report --by line --file '*ext4*' -n 5 {search}"
        );
        println!("{}", scratch.sh(&show));
    }
}

/// A piece holds no instructions, so these can only be the file's. The guest's own copies of modules are stripped.
#[test]
fn a_module_that_is_gone_has_its_instructions_and_lines_from_a_compressed_file() {
    let scratch = Scratch::new();
    scratch.sh("cp $W/../../module/stock-x86_64/test/variants/*.ko .; mkdir -p tree/drivers away; xz <alpha.ko >tree/drivers/alpha.ko.xz
        oxprof record --rotate 1h -o pieces -- sh -c 'insmod alpha.ko milliseconds=400; sleep 0.6; rmmod alpha'; mv *.ko away");
    let options = "alpha_inner -i pieces --symbol-dir tree";
    let listing = annotate(&scratch, options);
    assert!(!check_instructions(&scratch, &listing, "away/alpha.ko").is_empty());
    let theirs = objdump(&scratch, "away/alpha.ko", "alpha_inner");
    assert!(
        instructions(&listing)
            .keys()
            .take(theirs.len())
            .eq(theirs.keys()),
        "{listing}"
    );
    check_lines(&scratch, &listing, "away/alpha.ko");
    // Another build under the same name is not believed.
    scratch.sh("xz <away/omega.ko >tree/drivers/alpha.ko.xz");
    assert_eq!(
        annotate(&scratch, options)["lines"],
        Value::Array(Vec::new())
    );
}

/// The program divides by 3 again and again, and stays loaded while it is copied.
#[test]
fn a_bpf_program_is_annotated_as_it_ran() {
    let scratch = Scratch::new();
    let mut listing = Value::Null;
    repeat_until(|| {
        scratch.sh("TRUTH=/dev/null oxprof record --duration 1500ms -- $W/turns bpf 1 99000 - -");
        listing = annotate(&scratch, "");
        listing["function"]
            .as_str()
            .unwrap()
            .ends_with("alpha_inner")
    });
    let texts = Vec::from_iter(
        instructions(&listing)
            .into_values()
            .map(|it| it["text"].as_str().unwrap()),
    );
    assert_eq!(
        texts.iter().filter(|it| it.starts_with("div")).count(),
        3998,
        "{:?}",
        &texts[..20]
    );
}
