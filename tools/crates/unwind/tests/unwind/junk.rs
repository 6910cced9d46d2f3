// SPDX-License-Identifier: MIT OR Apache-2.0

//! Feeds random tables, random stacks and damaged `.eh_frame` sections to the unwinder. The table
//! check and the cursor that are tested here are the code that the driver runs.

use oxprof_abi::{Cookie, FileOffset, Head, RuntimeAddress, StackEnd, attachment};
use oxprof_symbols::{Elf, Image};
use oxprof_unwind::cursor::{Cursor, MAX_SWITCHES, Memory};
use oxprof_unwind::rule::{self, Machine, Row, Rule};
use oxprof_unwind::{RuleSource, Rules, StackCopy};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use std::sync::{Arc, LazyLock};

const START: u64 = 0x7000;
const WORDS: usize = 96;

fn config(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(9),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

fn machine() -> impl Strategy<Value = Machine> {
    prop_oneof![
        Just(Machine::X86_64),
        Just(Machine::X86),
        Just(Machine::Arm64)
    ]
}

/// Generates rules, most of them plausible enough for a step to succeed.
fn rule() -> impl Strategy<Value = Rule> {
    let small = || prop_oneof![9 => (-4..6).prop_map(|words| 8 * words), 1 => any::<i32>()];
    let base = prop_oneof![Just(7), Just(4), Just(31), Just(6), Just(29), 0..34u8];
    let form = prop_oneof![4 => 2..6u8, 1 => 10..12u8, 1 => any::<u8>()];
    let fields = (small(), small(), [-2..2i8, -2..2i8], base, form);
    prop_oneof![
        3 => fields.prop_map(|(offset, link, slots, base, form)| Rule { offset, link, slots, base, form }),
        1 => (0..13u8).prop_map(Rule::bare),
    ]
}

/// Generates words, most of which point into the stack.
fn word() -> impl Strategy<Value = u64> {
    prop_oneof![
        20 => (0..WORDS as u64).prop_map(|index| START + 8 * index),
        1 => any::<u64>(),
        1 => (0..32u64).prop_map(|less| less.wrapping_neg()),
    ]
}

/// Checks a row's rule against the conditions in the manual, independently of `Rule::is_valid`.
fn manual_allows(machine: Machine, row: &Row) -> bool {
    let [first, second] = row.words();
    let registers = match machine {
        Machine::X86 => 8,
        Machine::X86_64 => 16,
        Machine::Arm64 => 32,
    };
    let (link, base, form) = (second as u32, (second >> 48) & 0xff, second >> 56);
    let has_fields = base < registers && form & 0x30 != 0x30 && form & 0xc0 != 0xc0;
    match form & 15 {
        0 | 1 | 6..=9 => first >> 32 == 0 && second == (form & 15) << 56,
        2 | 4 | 5 | 10 | 11 => has_fields && link & 3 == 0,
        3 => has_fields && u64::from(link) < registers,
        _ => false,
    }
}

struct Stack(Vec<u64>);

impl Memory for Stack {
    fn word(&mut self, address: u64) -> Result<u64, StackEnd> {
        let word = self.0.get((address.wrapping_sub(START) / 8) as usize);
        word.copied().ok_or(StackEnd::BadPointer)
    }

    fn word_elsewhere(&mut self, address: u64) -> Result<u64, StackEnd> {
        self.word(address)
    }

    fn enter(&mut self, _: u64) -> Result<(), StackEnd> {
        Ok(())
    }

    fn is_origin(&self, _: u64) -> bool {
        false
    }
}

struct Always(Rule);

impl RuleSource for Always {
    fn in_file(&mut self, _: Cookie, _: FileOffset) -> Rule {
        self.0
    }

    fn anonymous(&mut self, _: RuntimeAddress) -> Rule {
        self.0
    }
}

/// The bytes of a program, and the range of them that holds `.eh_frame_hdr` and `.eh_frame`.
static PROGRAM: LazyLock<(Vec<u8>, std::ops::Range<usize>)> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let bytes = std::fs::read(crate::shapes(folder.path(), "gcc", &[])).unwrap();
    let image = Image::of(&Elf::from_bytes(bytes.clone()).unwrap()).unwrap();
    let tables = image.unwind_tables();
    let offset = |address| image.segments().offset(address).unwrap().0 as usize;
    let end = offset(tables.eh_frame.address) + tables.eh_frame.bytes.len();
    (bytes, offset(tables.eh_frame_hdr.address)..end)
});

proptest! {
    #![proptest_config(config(10_000))]

    #[test]
    fn the_check_is_that_of_the_manual(machine in machine(), rows in vec((0..40u32, rule()), 0..4)) {
        let rows: Vec<_> = rows.into_iter().map(|(start, rule)| Row { start, rule }).collect();
        let allowed = !rows.is_empty()
            && rows.is_sorted_by(|a, b| a.start < b.start)
            && rows.iter().all(|row| manual_allows(machine, row));
        prop_assert_eq!(rule::is_table(machine, &rows), allowed);
        for offset in (0..41).filter(|_| allowed) {
            let row = rows.iter().rfind(|row| row.start <= offset);
            prop_assert_eq!(rule::look_up(&rows, offset.into()), row.map(|it| it.rule).unwrap_or_default());
        }
    }

    /// This must hold even for rules that the table check would refuse.
    #[test]
    fn no_rules_make_a_walk_loop(
        machine in machine(),
        rules in vec(rule(), 1..4),
        mut values in prop::array::uniform32(word()),
        stack in vec(word(), WORDS),
    ) {
        values[usize::from(machine.sp())] = START;
        let mut cursor = Cursor::interrupted(machine, 1, values, u64::MAX);
        let (mut stack, mut descents, mut stayed) = (Stack(stack), 0, false);
        for rule in rules.iter().cycle().take(1024) {
            let before = cursor.sp();
            if cursor.step(machine, rule, &mut stack).is_err() {
                break;
            }
            // A leaf may share its caller's stack pointer, but then the caller may not.
            let stays = cursor.sp() == before && rule.kind() == rule::form::IN_REGISTER && !stayed;
            descents += u8::from(cursor.sp() <= before && !stays);
            prop_assert!(descents <= MAX_SWITCHES);
            stayed = stays;
        }
    }
}

proptest! {
    #![proptest_config(config(1000))]

    #[test]
    fn any_attachments_end_within_their_depth(
        machine in machine(),
        rule in rule(),
        known in any::<u64>(),
        parts in [vec(word(), 0..40), vec(word(), 0..WORDS), vec(word(), 0..12), vec(word(), 0..5)],
    ) {
        let mut parts = parts;
        parts[0].splice(..0, [START, u64::MAX, 5]);
        let heads = (attachment::REGISTERS..).map(|kind| Head::new(kind, 0, known));
        if let Some(snapshot) = StackCopy::of(machine, heads.zip(parts.iter().map(Vec::as_slice))) {
            let mut frames = vec![START];
            snapshot.unwind(&mut Always(rule), &mut frames);
            prop_assert!(frames.len() <= 6);
        }
    }

    #[test]
    fn a_damaged_file_gives_a_valid_table_and_the_same_rules_without(
        damage in vec((any::<prop::sample::Index>(), any::<u8>()), 1..12),
    ) {
        let (mut bytes, sections) = PROGRAM.clone();
        for (index, byte) in damage {
            bytes[sections.start + index.index(sections.len())] = byte;
        }
        let rules = Rules::new(Arc::new(Image::from_bytes(&bytes).unwrap())).unwrap();
        // The damage can make a function claim to be gigabytes long, so that no table can hold it.
        let table = rules.table();
        prop_assume!(table.is_some());
        let table = table.unwrap();
        prop_assert!(rule::is_table(Machine::X86_64, &table));
        for offset in table.iter().step_by(3).map(|row| u64::from(row.start)) {
            prop_assert_eq!(rules.at(FileOffset(offset)), rule::look_up(&table, offset));
        }
    }
}

proptest! {
    #![proptest_config(config(200))]

    #[test]
    fn any_instructions_give_a_valid_table(
        machine in prop_oneof![Just(62u16), Just(183)],
        code in vec(any::<u8>(), 2000),
    ) {
        let (mut bytes, sections) = PROGRAM.clone();
        let text = Elf::from_bytes(bytes.clone()).unwrap().section(".text").unwrap().offset;
        bytes[sections].fill(0);
        bytes[text.0 as usize..][..code.len()].copy_from_slice(&code);
        bytes[18..20].copy_from_slice(&machine.to_le_bytes());
        let machine = oxprof_unwind::machine(machine).unwrap();
        let rules = Rules::new(Arc::new(Image::from_bytes(&bytes).unwrap())).unwrap();
        prop_assert!(rule::is_table(machine, &rules.table().unwrap()));
        oxprof_unwind::generated::leaf(machine, &code[..96], |_| true);
    }
}
