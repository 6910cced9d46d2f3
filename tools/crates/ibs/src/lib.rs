// SPDX-License-Identifier: MIT OR Apache-2.0

//! Decodes the registers of AMD's instruction-based sampling (IBS).
//!
//! IBS tags one operation or one instruction fetch, follows it through the processor, and then
//! reports in a few registers what happened to it: which caches it missed, how long it waited, and
//! whether a branch was mispredicted. The driver and perf both store these registers undecoded, as
//! an architecture record. Its first word describes the processor, because the meaning of the
//! registers differs between generations, and the registers follow in the order of their numbers.
//!
//! A [`Record`] gives every field under the name that perf prints, for `oxprof dump`. [`Sums`] adds
//! up what many samples say about memory, branches and fetches, for `oxprof report --memory`. A
//! field is left out, rather than shown as 0, if the processor lacks it, if it is not valid in the
//! sample, or if an erratum makes it unreliable.
//!
//! # Examples
//!
//! ```
//! use oxprof_ibs::{Record, Sums};
//!
//! // A load (bit 0) that missed the data cache (bit 7) and waited 12 cycles (from bit 32).
//! let data3 = 1 | 1 << 7 | 12 << 32;
//! // The processor, then the control register, the instruction's address, and the data registers.
//! let words = [0, 0, 0x1000, 0, 0, data3, 0, 0];
//! let record = Record::new(oxprof_abi::arch_record::IBS_OP, &words).expect("it is whole");
//! assert_eq!(record.to_json()["DcMissLat"], 12);
//!
//! let mut sums = Sums::default();
//! sums.add(&record);
//! let (source, served) = sums.sources().next().expect("a load was counted");
//! assert_eq!((source.name(), served.latency), ("l2", 12));
//! ```

#![forbid(unsafe_code)]

mod fetch;
mod op;
mod processor;
mod sums;

pub use fetch::Fetch;
pub use op::{DataSource, Op};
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
    /// Reads an architecture record of the type `kind`. Returns `None` if the record is not from
    /// IBS, or has too few registers.
    pub fn new(kind: u8, words: &'a [u64]) -> Option<Self> {
        let (&first, registers) = words.split_first()?;
        let processor = Processor(Bits(first));
        match kind {
            IBS_OP => Op::new(processor, registers).map(Self::Op),
            IBS_FETCH => Fetch::new(processor, registers).map(Self::Fetch),
            _ => None,
        }
    }

    /// The decoded fields as a JSON object. Its `kind` is `op` or `fetch`, and `regs` holds the
    /// undecoded registers.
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

/// The name of each register that a record can have, with its value if this record has it.
type Registers = Vec<(&'static str, Option<u64>)>;

/// The value of one register, from which flags and bit fields are read.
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

/// Collects the decoded fields of a record by name. A value of `None` adds nothing.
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

    /// Adds a flag for each name in `bits`, from the bit of `register` that is given with the name.
    fn flags(&mut self, register: Bits, bits: &[(&str, u32)]) {
        for &(name, bit) in bits {
            self.flag(name, register.flag(bit));
        }
    }

    /// Adds an address as a hexadecimal string, because many readers of JSON round numbers above
    /// 2^53.
    fn address(&mut self, name: &str, value: Option<u64>) {
        self.0
            .extend(value.map(|it| (name.into(), format!("{it:#x}").into())));
    }
}
