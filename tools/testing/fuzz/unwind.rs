// SPDX-License-Identifier: MIT OR Apache-2.0

//! Any bytes as an ELF file, and as generated code. Small programs in C and Go are good seeds.

#![no_main]

use oxprof_symbols::{FileOffset, Image};
use oxprof_unwind::rule::{self, Machine};
use oxprof_unwind::{Rules, generated};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for machine in [Machine::X86_64, Machine::X86, Machine::Arm64] {
        generated::leaf(machine, &bytes[..bytes.len().min(96)], |place| place < 16);
    }
    let Ok(image) = Image::from_bytes(bytes) else {
        return;
    };
    if let Some(table) = image.go_table() {
        table.functions().for_each(|it| drop(table.line(it.start)));
    }
    let machine = oxprof_unwind::machine(image.machine());
    let Some((machine, rules)) = machine.zip(Rules::new(image.into())) else {
        return;
    };
    if let Some(table) = rules.table() {
        assert!(rule::is_table(machine, &table));
        for row in table.iter().take(100) {
            assert!(rules.at(FileOffset(row.start.into())).is_valid(machine));
        }
    }
});
