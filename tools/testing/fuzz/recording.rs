// SPDX-License-Identifier: MIT OR Apache-2.0

//! Any bytes, both as what follows a recording's magic and as the sections of a sound chunk, which
//! a fuzzer would never reach through the checksums.

#![no_main]

mod check;

use oxprof_profile::{Profile, Sample};
use oxprof_recording::{MAGIC, read_from};
use std::io::Read;

/// The most that one zstd block holds.
const BLOCK_BYTES: usize = 128 << 10;

fn chunk(sections: &[u8]) -> Vec<u8> {
    let length = sections.len() as u32;
    // A zstd frame with its size, and one last block that is not compressed.
    let block = ((length << 3) | 1).to_le_bytes();
    let stored = [
        &b"\x28\xb5\x2f\xfd\xa0"[..],
        &length.to_le_bytes(),
        &block[..3],
        sections,
    ]
    .concat();
    let fields = [stored.len() as u32, length, crc32fast::hash(&stored), 0, 0];
    let mut head = [&b"OXCK"[..], fields.map(u32::to_le_bytes).as_flattened()].concat();
    head.extend(crc32fast::hash(&head).to_le_bytes());
    [head, stored].concat()
}

fn read(bytes: &[u8]) {
    let mut samples = 0u64;
    let mut sink = |profile: &Profile, sample: &Sample<'_>| {
        check::sample(profile, sample);
        samples = samples.saturating_add(sample.count);
        Ok(())
    };
    if let Ok(profile) = read_from(MAGIC.chain(bytes), &mut sink) {
        check::profile(&profile, samples);
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    read(bytes);
    read(&chunk(&bytes[..bytes.len().min(BLOCK_BYTES)]));
});
