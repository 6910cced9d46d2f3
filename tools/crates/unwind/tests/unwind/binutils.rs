// SPDX-License-Identifier: MIT OR Apache-2.0

//! Compares our rules with every row that `readelf` prints for the `.eh_frame` of the C libraries.

use crate::{LIBRARIES, image};
use oxprof_symbols::ElfAddress;
use oxprof_unwind::rule::{self, Machine, Row, Rule, form, slot};
use oxprof_unwind::{Rules, machine};
use std::process::Command;

const X86: [&str; 16] = [
    "rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "rsp", "r8", "r9", "r10", "r11", "r12", "r13",
    "r14", "r15",
];

fn name(machine: Machine, register: u8) -> String {
    match machine {
        Machine::X86_64 => X86[usize::from(register)].into(),
        Machine::X86 => {
            ["eax", "ecx", "edx", "ebx", "esp", "ebp", "esi", "edi"][usize::from(register)].into()
        }
        Machine::Arm64 if register == 31 => "sp".into(),
        Machine::Arm64 => format!("x{register}"),
    }
}

/// One row of `readelf`'s output: the names of the columns, and the row's values.
struct Columns<'a>(&'a [&'a str], Vec<&'a str>);

impl Columns<'_> {
    /// Returns the value in the column `name`. `readelf` prints `u` for a register without a rule,
    /// whether it is unchanged or undefined, so a missing column gives `u` too.
    fn get(&self, name: &str) -> &str {
        let index = self.0.iter().position(|&it| it == name);
        index.map_or("u", |index| self.1[index])
    }

    fn agree_with(&self, machine: Machine, rule: Rule) -> bool {
        let (cfa, link) = (self.get("CFA"), self.get("ra"));
        let same_cfa = cfa == format!("{}{:+}", name(machine, rule.base), rule.offset);
        let anchor = if rule.kind() == form::PLAIN {
            rule.link
        } else {
            0
        };
        let same_slots = (0..2).all(|index| {
            let theirs = self.get(&name(machine, machine.followed()[index]));
            match (rule.slot_kind(index), i32::from(rule.slots[index])) {
                (slot::NEAR_LINK, 0) => theirs == "u" || theirs == "s",
                (slot::NEAR_LINK, words) => {
                    theirs == format!("c{:+}", anchor + i32::from(machine.word_size()) * words)
                }
                (slot::NEAR_POINTER, _) => theirs == "exp",
                // The slot is lost: the value is in another register, or too far away for a slot.
                _ => match theirs.strip_prefix('c') {
                    Some(at) => {
                        // Some assembly wrongly claims the slot of the return address.
                        let words =
                            (at.parse::<i32>().unwrap() - anchor) / i32::from(machine.word_size());
                        index == 1 && (words == 0 || words.abs() >= 128)
                    }
                    None => theirs.starts_with('r'),
                },
            }
        });
        match rule.kind() {
            form::PLAIN => {
                (same_cfa || cfa == "exp") && link == format!("c{anchor:+}") && same_slots
            }
            form::IN_REGISTER if link == "u" || link == "s" => {
                machine == Machine::Arm64 && same_cfa && same_slots
            }
            form::IN_REGISTER => same_cfa && link == format!("r{}", rule.link) && same_slots,
            form::OUTERMOST => link == "u",
            form::SIGNAL | form::INDIRECT => cfa == "exp",
            form::PLANTED => true,
            // Only code that switches stacks may be left without a rule.
            _ => self.get(&name(machine, machine.sp())) != "u",
        }
    }
}

#[test]
fn rows_are_those_of_readelf() {
    for path in LIBRARIES {
        let image = image(path);
        let machine = machine(image.machine()).unwrap();
        let rules = Rules::new(image.clone()).unwrap();
        let table = rules.table().unwrap();
        assert!(rule::is_table(machine, &table));

        let dump = Command::new("readelf")
            .args(["-wNF", path])
            .output()
            .unwrap();
        let dump = String::from_utf8(dump.stdout).unwrap();
        let mut checked = 0;
        for entry in dump.split("\n\n").filter(|it| it.contains(" FDE ")) {
            let mut lines = entry.lines();
            let hex = |text| u64::from_str_radix(text, 16).unwrap();
            let end = hex(lines.next().unwrap().rsplit_once("..").unwrap().1);
            let names: Vec<_> = lines.next().unwrap_or("").split_whitespace().collect();
            let rows = lines.map(|line| line.split_whitespace().filter(|it| !it.starts_with('(')));
            let rows: Vec<_> = rows.map(|row| Columns(&names, row.collect())).collect();
            for (index, row) in rows.iter().enumerate() {
                let next = rows.get(index + 1).map_or(end, |next| hex(next.1[0]));
                let range = hex(row.1[0])..next;
                for address in [range.clone().next(), range.clone().next_back()]
                    .into_iter()
                    .flatten()
                {
                    let offset = image.segments().offset(ElfAddress(address)).unwrap().0;
                    let rule = rule::look_up(&table, offset);
                    assert!(
                        row.agree_with(machine, rule),
                        "{path} {names:?} {:?} {rule:?}",
                        row.1
                    );
                    assert_eq!(
                        rules.at(oxprof_abi::FileOffset(offset)),
                        rule,
                        "{path} {address:x}"
                    );
                    checked += 1;
                }
            }
        }
        assert!(checked > 1000, "{path}: {checked}");
    }
}

#[test]
fn a_row_has_the_bytes_that_the_manual_gives() {
    let bytes = *b"\x04\x10\0\0\x10\0\0\0\xf8\xff\xff\xff\xff\0\x06\x02";
    let words = u128::from_le_bytes(bytes);
    let words = [words as u64, (words >> 64) as u64];
    let rule = Rule {
        offset: 16,
        link: -8,
        slots: [-1, 0],
        base: 6,
        form: form::PLAIN,
    };
    let row = Row {
        start: 0x1004,
        rule,
    };
    assert_eq!((row.words(), Row::of(words)), (words, row));
}

#[test]
fn a_library_inside_another_file_has_its_own_rules() {
    const START: u32 = 8192;
    let mut archive = tempfile::tempfile().unwrap();
    let bytes = [
        vec![b'x'; START as usize],
        std::fs::read(LIBRARIES[2]).unwrap(),
    ];
    std::io::Write::write_all(&mut archive, &bytes.concat()).unwrap();
    let outer = oxprof_symbols::Image::read(&archive).unwrap();
    let rules = Rules::new(outer.into()).unwrap();
    let mut alone = Rules::new(image(LIBRARIES[2])).unwrap().table().unwrap();
    alone.iter_mut().for_each(|row| row.start += START);
    assert_eq!(rules.table().unwrap(), alone);
    assert_eq!(
        rules.at(oxprof_abi::FileOffset(alone[9].start.into())),
        alone[9].rule
    );
}
