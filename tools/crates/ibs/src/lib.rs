// SPDX-License-Identifier: MIT OR Apache-2.0

//! Decodes the registers of AMD's instruction-based sampling.
//!
//! [`Record`] gives every field under the name that perf prints, and [`Sums`] adds up what samples
//! say about memory, branches and fetches. A field that the processor lacks, that is not valid in a
//! sample, or that an erratum spoils is left out rather than shown as 0.

#![forbid(unsafe_code)]

mod fetch;
mod op;
mod processor;
mod sums;

pub use fetch::Fetch;
pub use op::{Op, Source};
pub use processor::processor_code;
pub use sums::{Accesses, Branches, Fetches, Served, Sums};

use oxprof_abi::arch_record::{IBS_FETCH, IBS_OP};
use processor::Processor;
use serde_json::{Map, Value};

/// The registers of one sample.
#[derive(Clone, Copy, Debug)]
pub enum Record<'a> {
    /// From `ibs_op`.
    Op(Op<'a>),
    /// From `ibs_fetch`.
    Fetch(Fetch<'a>),
}

impl<'a> Record<'a> {
    /// Reads an architecture record. `None` if it is of another kind, or lacks registers.
    pub fn new(kind: u8, words: &'a [u64]) -> Option<Self> {
        let (&first, registers) = words.split_first()?;
        let processor = Processor::new(first);
        match kind {
            IBS_OP => Op::new(processor, registers).map(Self::Op),
            IBS_FETCH => Fetch::new(processor, registers).map(Self::Fetch),
            _ => None,
        }
    }

    /// An object of its fields, with `kind` and the undecoded `regs`.
    pub fn to_json(&self) -> Value {
        let mut fields = Fields::default();
        let (kind, registers) = match self {
            Self::Op(op) => ("op", op.describe(&mut fields)),
            Self::Fetch(fetch) => ("fetch", fetch.describe(&mut fields)),
        };
        let present = registers
            .into_iter()
            .filter_map(|(name, value)| Some((name, format!("{:016x}", value?))));
        fields.0.insert("kind".into(), kind.into());
        fields.0.insert("regs".into(), present.collect());
        fields.0.into()
    }
}

/// The names of a record's registers, with the values of those that it has.
type Registers = Vec<(&'static str, Option<u64>)>;

/// One register.
#[derive(Clone, Copy, Debug)]
struct Bits(u64);

impl Bits {
    fn flag(self, bit: u32) -> bool {
        self.field(bit, 1) != 0
    }

    fn field(self, lowest: u32, width: u32) -> u64 {
        (self.0 >> lowest) & ((1 << width) - 1)
    }
}

/// Named values. `None` adds nothing.
#[derive(Default)]
struct Fields(Map<String, Value>);

impl Fields {
    fn number(&mut self, name: &str, value: impl Into<Option<u64>>) {
        self.0
            .extend(value.into().map(|it| (name.into(), it.into())));
    }

    fn flag(&mut self, name: &str, value: impl Into<Option<bool>>) {
        self.number(name, value.into().map(u64::from));
    }

    /// Adds the single bits of `register` at these positions.
    fn flags(&mut self, register: Bits, bits: &[(&str, u32)]) {
        for &(name, bit) in bits {
            self.flag(name, register.flag(bit));
        }
    }

    /// Addresses are texts, as many readers of JSON round numbers above 2^53.
    fn address(&mut self, name: &str, value: Option<u64>) {
        self.0
            .extend(value.map(|it| (name.into(), format!("{it:#x}").into())));
    }
}
