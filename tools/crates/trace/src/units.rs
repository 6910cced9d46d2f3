// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads the description of the trace units from the `AUXTRACE_INFO` record.
//!
//! Each CPU has a trace unit, which is an ETMv4 or its successor, an ETE. perf saves the registers
//! that say how the unit was configured and what it can do, and packets cannot be decoded without
//! them.

use anyhow::{Context, Result, bail, ensure};

/// `PERF_AUXTRACE_CS_ETM`, the type of trace with which the record begins.
const CORESIGHT: u32 = 3;
const NEWEST_HEADER: u64 = 2;
/// The magic numbers with which the description of each kind of unit begins.
const ETM3: u64 = 0x3030_3030_3030_3030;
const ETM4: u64 = 0x4040_4040_4040_4040;
const ETE: u64 = 0x5050_5050_5050_5050;
/// How many registers an ETMv4 has in the record. An ETE has the same ones and one more. Version 0
/// of the header does not store the count.
const COMMON_REGISTERS: usize = 7;

/// One CPU's trace unit. The fields are named after its registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unit {
    pub cpu: u32,
    /// The number of the `cs_etm` PMU, which tells the trace's event from the other events.
    pub pmu: u32,
    pub configr: u32,
    /// The ID that marks the unit's bytes in framed trace, unless an `AUX_OUTPUT_HW_ID` record
    /// gives another.
    pub trace_id: u8,
    pub idr0: u32,
    pub idr1: u32,
    pub idr2: u32,
    pub idr8: u32,
    /// `TRCDEVARCH`, which perf saves only for an ETE.
    pub devarch: Option<u32>,
    /// Whether the unit's timestamps come from the same timer as perf's clock.
    pub shares_clock: bool,
}

impl Unit {
    /// Whether the trace has the thread ID in its VMID field rather than in its context ID. That is
    /// so when the kernel runs at EL2.
    pub fn tid_is_vmid(&self) -> bool {
        self.configr & (1 << 7 | 1 << 15) != 0
    }

    /// Whether the unit remembers calls, and leaves out the address of a return that it predicted.
    pub fn has_return_stack(&self) -> bool {
        self.configr & 1 << 12 != 0
    }

    /// Whether the unit may cancel branches that it has traced, or count instructions without
    /// giving their path. Only OpenCSD's follower handles such a trace.
    pub fn speculates_or_summarises(&self) -> bool {
        self.idr8 != 0 || self.configr & 3 << 13 != 0
    }

    /// The x of ETMv4.x.
    pub fn minor_version(&self) -> u32 {
        self.idr1 >> 4 & 15
    }

    /// Whether the unit treats WFI and WFE like branches, and emits an atom for each.
    pub fn traces_waits(&self) -> bool {
        self.idr2 >> 31 != 0 && (self.devarch.is_some() || self.minor_version() >= 3)
    }
}

/// Reads the body of an `AUXTRACE_INFO` record. There is at least one unit.
pub fn parse(body: &[u8]) -> Result<Vec<Unit>> {
    ensure!(
        body.starts_with(&CORESIGHT.to_le_bytes()),
        "its trace is not Arm CoreSight; turn it into branch stacks with `perf inject --itrace`"
    );
    const DAMAGED: &str = "the description of its trace units is damaged; record it again";
    let words = body.chunks(8).skip(1);
    let mut words = words.map_while(|word| word.try_into().ok().map(u64::from_le_bytes));
    let mut next = || words.next().context(DAMAGED);
    let (version, source, _snapshot) = (next()?, next()?, next()?);
    let (cpus, pmu) = (source as u32, (source >> 32) as u32);
    ensure!(
        version <= NEWEST_HEADER,
        "its CoreSight header has version {version}, and this oxprof reads up to {NEWEST_HEADER}"
    );
    ensure!(cpus > 0, DAMAGED);
    let mut units = Vec::new();
    for _ in 0..cpus {
        let (magic, cpu) = (next()?, next()? as u32);
        let needed = match magic {
            ETM4 => COMMON_REGISTERS,
            ETE => COMMON_REGISTERS + 1,
            ETM3 => bail!("its trace is ETMv3 or PTM; decode it with `perf inject --itrace`"),
            _ => bail!(DAMAGED),
        };
        let count = if version == 0 { needed as u64 } else { next()? };
        let registers = (0..count).map(|_| next()).collect::<Result<Vec<_>>>()?;
        ensure!(registers.len() >= needed, DAMAGED);
        units.push(Unit {
            cpu,
            pmu,
            configr: registers[0] as u32,
            trace_id: registers[1] as u8 & 0x7f,
            idr0: registers[2] as u32,
            idr1: registers[3] as u32,
            idr2: registers[4] as u32,
            idr8: registers[5] as u32,
            devarch: (magic == ETE).then(|| registers[7] as u32),
            shares_clock: registers.get(needed) == Some(&1),
        });
    }
    Ok(units)
}
