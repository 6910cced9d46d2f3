// SPDX-License-Identifier: MIT OR Apache-2.0

//! Builds the smallest perf.data file in which perf decodes IBS samples.

use crate::builder::{attr, file, pair, record, sized_text as text, words};
use std::collections::BTreeMap;

/// A processor, as the kernel describes it.
pub struct Processor {
    pub family: u8,
    pub model: u8,
    pub caps: u32,
}

const PMU: u32 = 11;

fn number(value: usize) -> Vec<u8> {
    (value as u32).to_le_bytes().into()
}

/// The features by their bits: the architecture, the CPUID, the PMUs and their capabilities.
fn features(processor: &Processor, unit: &str) -> [(u32, Vec<u8>); 4] {
    let names = [
        (11, "zen4_ibs_extensions"),
        (12, "ldlat"),
        (16, "rmtsocket"),
        (16, "strmst"),
        (19, "dtlb_pgsize"),
    ];
    let names = names
        .iter()
        .filter(|(bit, _)| processor.caps >> bit & 1 != 0);
    let caps = Vec::from_iter(
        names
            .map(|it| it.1)
            .chain(["other"])
            .map(|name| [text(name), text("1")].concat()),
    );
    [
        (6, text("x86_64")),
        (
            9,
            text(&format!(
                "AuthenticAMD,{},{},1",
                processor.family, processor.model
            )),
        ),
        (16, [number(1), number(PMU as usize), text(unit)].concat()),
        (
            31,
            [number(1), number(caps.len()), caps.concat(), text("ibs_op")].concat(),
        ),
    ]
}

/// A file with a sample of the PMU `unit` for each set of registers.
pub fn perf_data(processor: &Processor, unit: &str, samples: &[Vec<u64>]) -> Vec<u8> {
    const IP_TID_TIME_PERIOD_RAW: u64 = 0x507;
    let attr = attr(PMU, &[0, 100_000, IP_TID_TIME_PERIOD_RAW]);
    let mut data = Vec::new();
    for (registers, time) in samples.iter().zip(1..) {
        let raw = pair(4 + 8 * registers.len() as u32, processor.caps);
        let fields = [registers[1], pair(7, 7), time, 100_000, raw];
        data.extend(record(9, 2, &[words(&fields), words(registers)].concat()));
    }
    file(&[attr], &data, &BTreeMap::from(features(processor, unit)))
}
