// SPDX-License-Identifier: MIT OR Apache-2.0

//! Hides the `.eh_frame` of the C libraries, and compares the rules that are then worked out from the
//! instructions with the compiler's own.

use crate::image;
use oxprof_symbols::{Elf, Image};
use oxprof_unwind::rule::{self, Machine, Rule, form, slot};
use oxprof_unwind::{Rules, machine};
use std::process::Command;
use std::sync::Arc;

/// Whether `ours` finds the same caller as `theirs`, or `None` if they start from other registers.
fn agrees(machine: Machine, ours: Rule, theirs: Rule) -> Option<bool> {
    let is_computed = |it: Rule| matches!(it.kind(), form::PLAIN | form::IN_REGISTER);
    if ours.kind() == form::OUTERMOST {
        return Some(theirs.kind() == form::OUTERMOST);
    }
    if !is_computed(ours) || !is_computed(theirs) || ours.base != theirs.base {
        return None;
    }
    // A compiler may note the saving or restoring of a register some instructions late. Until then
    // the register and its slot hold the same value.
    let slots_agree = (0..2).all(|index| {
        let is_saved = |it: Rule| it.slot_kind(index) == slot::NEAR_LINK && it.slots[index] != 0;
        let place = |it: Rule| {
            let anchor = if it.kind() == form::PLAIN { it.link } else { 0 };
            anchor + i32::from(machine.word_size()) * i32::from(it.slots[index])
        };
        !(is_saved(ours) && is_saved(theirs)) || place(ours) == place(theirs)
    });
    let links_agree = ours.kind() != theirs.kind() || ours.link == theirs.link;
    Some(ours.offset == theirs.offset && links_agree && slots_agree)
}

#[test]
fn rules_from_instructions_are_those_of_the_compiler() {
    for path in crate::LIBRARIES {
        let image = image(path);
        let machine = machine(image.machine()).unwrap();
        let mut bytes = std::fs::read(path).unwrap();
        let tables = image.unwind_tables();
        for blob in [&tables.eh_frame, &tables.eh_frame_hdr] {
            let start = image.segments().offset(blob.address).unwrap().0 as usize;
            bytes[start..][..blob.bytes.len()].fill(0);
        }
        let bare = Rules::new(Arc::new(Image::from_bytes(&bytes).unwrap())).unwrap();
        let (ours, theirs) = (
            bare.table().unwrap(),
            Rules::new(image.clone()).unwrap().table().unwrap(),
        );
        assert!(rule::is_table(machine, &ours));

        let (mut all, mut found, mut count) = (0, 0, 0);
        for pair in theirs.windows(2).filter(|it| it[0].rule.form != form::NONE) {
            for offset in u64::from(pair[0].start)..pair[1].start.into() {
                let rule = rule::look_up(&ours, offset);
                all += 1;
                found += u64::from(!matches!(rule.form, form::NONE | form::GUESS));
                count += u64::from(agrees(machine, rule, pair[0].rule) == Some(false));
            }
        }
        println!("{path}: of {all} bytes, {found} have a rule, and {count} another");
        // Most of the differences are in assembly whose own rules are wrong.
        assert!(100 * found >= 85 * all && 300 * count <= all, "{path}");
        for row in ours.iter().step_by(97) {
            assert_eq!(bare.at(oxprof_abi::FileOffset(row.start.into())), row.rule);
        }
    }
}

/// `realign` keeps its CFA in memory, which only call frame information can describe.
#[test]
fn debug_frame_is_read_wherever_it_is() {
    let folder = tempfile::tempdir().unwrap();
    let has_indirect_rule = |image: Image| {
        let table = Rules::new(Arc::new(image)).unwrap().table().unwrap();
        table.iter().any(|row| row.rule.kind() == form::INDIRECT)
    };
    let read = |path| Image::read(&std::fs::File::open(path).unwrap()).unwrap();
    let flags = ["-g", "-fno-asynchronous-unwind-tables"];
    let program = crate::shapes(folder.path(), "gcc", &flags);
    assert!(has_indirect_rule(read(program.clone())));
    let copy = |option: &str| {
        let (mut objcopy, to) = (Command::new("objcopy"), folder.path().join(option));
        assert!(
            objcopy
                .arg(option)
                .args([&program, &to])
                .status()
                .unwrap()
                .success()
        );
        to
    };
    for method in ["zlib", "zlib-gnu", "zstd"] {
        assert!(has_indirect_rule(read(copy(&format!(
            "--compress-debug-sections={method}"
        )))));
    }
    let mut stripped = read(copy("--strip-all"));
    assert!(!has_indirect_rule(stripped.clone()));
    stripped
        .add_debug_file(&Elf::open(&copy("--only-keep-debug")).unwrap())
        .unwrap();
    assert!(has_indirect_rule(stripped));
}
