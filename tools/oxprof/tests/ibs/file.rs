// SPDX-License-Identifier: MIT OR Apache-2.0

//! Writes the least perf.data file in which perf decodes IBS samples.

/// A processor, as the kernel describes it.
pub struct Processor {
    pub family: u8,
    pub model: u8,
    pub caps: u32,
}

const PMU: u32 = 11;

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn number(value: usize) -> Vec<u8> {
    (value as u32).to_le_bytes().into()
}

fn text(text: &str) -> Vec<u8> {
    let mut bytes = [&number(64), text.as_bytes()].concat();
    bytes.resize(4 + 64, 0);
    bytes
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
    let mut attr = words(&[
        u64::from(PMU) | (128 << 32),
        0,
        100_000,
        IP_TID_TIME_PERIOD_RAW,
    ]);
    attr.resize(128 + 16, 0);
    let mut data = Vec::new();
    for (registers, time) in samples.iter().zip(1..) {
        let size = 8 * registers.len() as u64;
        let head = 9 | (2 << 32) | ((48 + size) << 48);
        data.extend(words(&[head, registers[1], 7 | (7 << 32), time, 100_000]));
        data.extend(words(&[(4 + size) | (u64::from(processor.caps) << 32)]));
        data.extend(words(registers));
    }
    let features = features(processor, unit);
    let bits = features.iter().map(|(bit, _)| 1 << bit).sum();
    let header = words(&[
        104,
        144,
        104,
        144,
        248,
        data.len() as u64,
        0,
        0,
        bits,
        0,
        0,
        0,
    ]);
    let mut file = [b"PERFILE2", &header[..], &attr, &data].concat();
    let mut offset = (file.len() + 16 * features.len()) as u64;
    for (_, section) in &features {
        file.extend(words(&[offset, section.len() as u64]));
        offset += section.len() as u64;
    }
    file.extend(features.into_iter().flat_map(|(_, section)| section));
    file
}
