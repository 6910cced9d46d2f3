// SPDX-License-Identifier: MIT OR Apache-2.0

//! The processor that took a sample. Its capabilities, family and model decide what the registers
//! mean.

use crate::Bits;

/// The optional features of IBS, by their bit in EAX of CPUID leaf 0x8000001b.
#[derive(Clone, Copy)]
pub(crate) enum Capability {
    BranchTarget = 5,
    RipInvalid = 7,
    FetchExtension = 9,
    Data4 = 10,
    Zen4 = 11,
    LoadLatencyFilter = 12,
    StreamingAndSocket = 16,
    PageSize = 19,
}

/// The first word of a record. It has the capabilities in its low half, then a byte for the model
/// and a byte for the family.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Processor(pub Bits);

impl Processor {
    pub fn has(self, capability: Capability) -> bool {
        self.0.flag(capability as u32)
    }

    fn family_and_model(self) -> (u64, u64) {
        (self.0.field(40, 8), self.0.field(32, 8))
    }

    /// Whether this is one of the first Zen 3 processors. On them, erratum 1238 makes a fetch's
    /// cache miss unreliable, 1293 some fields of an operation, and 1347 changes the codes of page
    /// sizes.
    pub fn has_zen3_errata(self) -> bool {
        matches!(self.family_and_model(), (0x19, ..0x10))
    }

    /// Whether the latency and the misses of a fetch are valid only if its physical address is.
    pub fn fetch_needs_physical_address(self) -> bool {
        matches!(
            self.family_and_model(),
            (0x1a, 0x50..=0x5f | 0x80..=0xaf | 0xc0..=0xcf) | (0x1b.., _)
        )
    }
}

/// The high half of a record's first word, for a processor that perf describes as
/// `AuthenticAMD,FAMILY,MODEL`. It is 0 if the text is anything else.
pub fn processor_code(description: &str) -> u32 {
    let mut numbers = description.split(',').skip(1).map(str::parse::<u8>);
    match (numbers.next(), numbers.next()) {
        (Some(Ok(family)), Some(Ok(model))) => u16::from_be_bytes([family, model]).into(),
        _ => 0,
    }
}
