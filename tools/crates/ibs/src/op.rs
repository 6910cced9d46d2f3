// SPDX-License-Identifier: MIT OR Apache-2.0

//! Decodes a sample of `ibs_op`, which describes one operation.

use crate::processor::{Capability, Processor};
use crate::{Bits, Fields, Registers};

/// Declares [`DataSource`] from a list of each variant, its name in JSON and its description.
macro_rules! sources {
    ($($source:ident $name:literal $about:literal,)*) => {
        /// Where a load got its data.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum DataSource {
            $(#[doc = $about] $source,)*
        }

        impl DataSource {
            /// Every source, roughly from the nearest to the farthest.
            pub const ALL: &[Self] = &[$(Self::$source),*];

            /// A stable name, for JSON.
            pub fn name(self) -> &'static str {
                [$($name),*][self as usize]
            }

            /// A short description, for reports.
            pub fn about(self) -> &'static str {
                [$($about),*][self as usize]
            }
        }
    };
}

sources! {
    L1 "l1" "L1 cache",
    L2 "l2" "L2 cache",
    Complex "l3" "L3 or nearby core",
    Node "node_cache" "cache in this node",
    RemoteCache "remote_cache" "remote cache",
    Dram "dram" "DRAM",
    RemoteDram "remote_dram" "remote DRAM",
    Persistent "persistent" "long-latency DIMM",
    Extension "extension" "extension memory",
    Peer "peer" "accelerator's memory",
    Io "io" "I/O",
    Uncached "uncached" "uncached memory",
    Pending "pending" "an earlier miss",
    Unknown "unknown" "unknown",
}

/// One operation that has retired. The processor splits each instruction into one or more
/// operations.
#[derive(Clone, Copy, Debug)]
pub struct Op<'a> {
    processor: Processor,
    control: Bits,
    address: u64,
    data: Bits,
    data2: Bits,
    data3: Bits,
    linear: u64,
    physical: u64,
    /// The branch target and then `IbsOpData4`, each present only if the processor has it.
    rest: &'a [u64],
}

impl<'a> Op<'a> {
    pub(crate) fn new(processor: Processor, registers: &'a [u64]) -> Option<Self> {
        let (&[control, address, data, data2, data3, linear, physical], rest) =
            registers.split_first_chunk()?;
        let [control, data, data2, data3] = [control, data, data2, data3].map(Bits);
        Some(Self {
            processor,
            control,
            address,
            data,
            data2,
            data3,
            linear,
            physical,
            rest,
        })
    }

    /// The address of the operation's instruction, if the processor captured it.
    pub fn address(&self) -> Option<u64> {
        let invalid = self.processor.has(Capability::RipInvalid) && self.data.flag(38);
        (!invalid).then_some(self.address)
    }

    /// For a branch, whether it was taken and whether it was mispredicted.
    pub fn branch(&self) -> Option<(bool, bool)> {
        self.data
            .flag(37)
            .then(|| (self.data.flag(35), self.data.flag(36)))
    }

    /// Whether the operation reads memory and waits for the data. A software prefetch does not
    /// count.
    pub fn is_load(&self) -> bool {
        self.data3.flag(0) && !self.data3.flag(21)
    }

    /// Whether the operation writes memory.
    pub fn is_store(&self) -> bool {
        self.data3.flag(1)
    }

    fn is_uncached(&self) -> bool {
        self.data3.flag(14)
    }

    /// Whether the operation missed the data cache. An access to uncached memory bypasses the
    /// cache, and is not a miss.
    pub fn l1_miss(&self) -> bool {
        self.data3.flag(7) && !self.is_uncached()
    }

    /// Whether erratum 1293 applies, which makes the fields about the L2 cache and the data source
    /// unreliable. It affects software prefetches, and misses that joined an earlier miss.
    fn has_erratum_1293(&self) -> bool {
        self.processor.has_zen3_errata() && (self.data3.flag(16) || self.data3.flag(21))
    }

    /// Whether the operation missed the L2 cache.
    pub fn l2_miss(&self) -> Option<bool> {
        (!self.has_erratum_1293()).then(|| self.data3.flag(20))
    }

    /// For a load that missed the data cache, the cycles until its data came.
    pub fn miss_latency(&self) -> Option<u64> {
        (self.is_load() && self.l1_miss()).then(|| self.data3.field(32, 16))
    }

    fn has_linear(&self) -> bool {
        self.data3.flag(17)
    }

    fn has_physical(&self) -> bool {
        self.data3.flag(18)
    }

    /// Whether the operation missed the first and the second level of the TLB.
    pub fn tlb_misses(&self) -> Option<(bool, bool)> {
        let valid = self.has_physical() || !self.processor.has(Capability::PageSize);
        (valid && self.has_linear()).then(|| (self.data3.flag(2), self.data3.flag(3)))
    }

    /// The processor's code for where the data came from. Zen 4 extended it from three bits to
    /// five.
    fn data_source(&self) -> Option<u64> {
        let zen4 = self.processor.has(Capability::Zen4);
        let high = if zen4 { self.data2.field(6, 2) } else { 0 };
        (!self.has_erratum_1293()).then(|| (high << 3) | self.data2.field(0, 3))
    }

    /// For a load, where its data came from.
    pub fn source(&self) -> Option<DataSource> {
        let zen4 = self.processor.has(Capability::Zen4);
        let code = self.data_source().unwrap_or(0);
        let source = match (code, zen4) {
            (7, _) if self.is_uncached() => DataSource::Io,
            _ if self.is_uncached() => DataSource::Uncached,
            _ if !self.l1_miss() => DataSource::L1,
            _ if self.l2_miss() == Some(false) => DataSource::L2,
            (1, true) => DataSource::Complex,
            (2, _) => DataSource::Node,
            (3, _) if self.data2.flag(4) => DataSource::RemoteDram,
            (3, _) => DataSource::Dram,
            (4, false) | (5, true) => DataSource::RemoteCache,
            (6, true) => DataSource::Persistent,
            (7, _) => DataSource::Io,
            (8, true) => DataSource::Extension,
            (12, true) => DataSource::Peer,
            _ if self.data3.flag(16) => DataSource::Pending,
            _ => DataSource::Unknown,
        };
        self.is_load().then_some(source)
    }

    /// Adds every valid field to `out`, and returns the undecoded registers.
    pub(crate) fn describe(&self, out: &mut Fields) -> Registers {
        let mut rest = self.rest.iter().copied();
        let [target, data4] = [Capability::BranchTarget, Capability::Data4]
            .map(|it| self.processor.has(it).then(|| rest.next()).flatten());
        self.describe_control(out);
        self.describe_retirement(out, target);
        self.describe_source(out);
        self.describe_access(out);
        self.describe_translation(out);
        vec![
            ("ctl", Some(self.control.0)),
            ("rip", Some(self.address)),
            ("data", Some(self.data.0)),
            ("data2", Some(self.data2.0)),
            ("data3", Some(self.data3.0)),
            ("dc_lin_addr", Some(self.linear)),
            ("dc_phys_addr", Some(self.physical)),
            ("br_target", target),
            ("data4", data4),
        ]
    }

    fn describe_control(&self, out: &mut Fields) {
        let control = self.control;
        out.number(
            "MaxCnt",
            (control.field(20, 7) << 20) | (control.field(0, 16) << 4),
        );
        out.flags(control, &[("En", 17), ("Val", 18), ("CntCtl", 19)]);
        out.number("CurCnt", control.field(32, 27));
        if self.processor.has(Capability::Zen4) {
            out.flag("L3MissOnly", control.flag(16));
        }
        if self.processor.has(Capability::LoadLatencyFilter) {
            out.number("LdLatThrsh", control.field(59, 4));
            out.flag("LdLatEn", control.flag(63));
        }
    }

    fn describe_retirement(&self, out: &mut Fields, target: Option<u64>) {
        let data = self.data;
        out.address("IbsOpRip", self.address());
        out.number("CompToRetCtr", data.field(0, 16));
        out.number("TagToRetCtr", data.field(16, 16));
        let always = [
            ("BrnRet", 37),
            ("RipInvalid", 38),
            ("BrnFuse", 39),
            ("Microcode", 40),
        ];
        out.flags(data, &always);
        if self.branch().is_some() {
            out.flags(
                data,
                &[("OpReturn", 34), ("OpBrnTaken", 35), ("OpBrnMisp", 36)],
            );
            out.address("IbsBrTarget", target.filter(|&it| it != 0));
        }
    }

    fn describe_source(&self, out: &mut Fields) {
        let Some(code) = self.data_source() else {
            return;
        };
        out.number("DataSrc", code);
        out.flag("RmtNode", self.data2.flag(4));
        if matches!(
            (code, self.processor.has(Capability::Zen4)),
            (2, _) | (1 | 5, true)
        ) {
            out.flag("CacheHitSt", self.data2.flag(5));
        }
        if self.processor.has(Capability::StreamingAndSocket) {
            out.flags(self.data2, &[("StrmSt", 8), ("RmtSocket", 9)]);
        }
    }

    fn describe_access(&self, out: &mut Fields) {
        let data3 = self.data3;
        let always = [
            ("LdOp", 0),
            ("StOp", 1),
            ("DcMiss", 7),
            ("DcMisAcc", 8),
            ("DcWcMemAcc", 13),
            ("DcUcMemAcc", 14),
            ("DcLockedOp", 15),
            ("DcMissNoMabAlloc", 16),
            ("SwPf", 21),
        ];
        out.flags(data3, &always);
        out.flag("L2Miss", self.l2_miss());
        out.number(
            "OpMemWidth",
            data3.field(22, 4).checked_sub(1).map(|power| 1 << power),
        );
        out.number(
            "OpDcMissOpenMemReqs",
            (!self.has_erratum_1293()).then(|| data3.field(26, 6)),
        );
        out.number("DcMissLat", data3.field(32, 16));
    }

    fn describe_translation(&self, out: &mut Fields) {
        let (data3, zen4) = (self.data3, self.processor.has(Capability::Zen4));
        out.flags(data3, &[("DcLinAddrValid", 17), ("DcPhyAddrValid", 18)]);
        let misses = [("DcL1TlbMiss", 2), ("DcL2TlbMiss", 3)];
        if !self.processor.has(Capability::PageSize) {
            out.flags(data3, &misses);
            out.flags(data3, &[("DcL1TlbHit2M", 4), ("DcL1TlbHit1G", 5)]);
            out.flags(data3, &[("DcL2TlbHit2M", 6), ("DcL2TlbHit1G", 19)]);
        } else if self.has_physical() {
            out.flags(data3, &misses);
            let kib = [4, 2 << 10, 1 << 20].get(data3.field(4, 2) as usize);
            out.number("DcPageSize", kib.copied());
        }
        if self.has_physical() || !zen4 {
            out.number("TlbRefillLat", data3.field(48, 16));
        }
        out.address("IbsDCLinAd", self.has_linear().then_some(self.linear));
        // The kernel sets the physical address to 0 for a user who may not know it.
        let physical = self.has_physical() && self.physical != 0 && (self.has_linear() || !zen4);
        out.address("IbsDCPhysAd", physical.then_some(self.physical));
    }
}
