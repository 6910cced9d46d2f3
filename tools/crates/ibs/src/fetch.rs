// SPDX-License-Identifier: MIT OR Apache-2.0

//! Decodes a sample of `ibs_fetch`, which describes one instruction fetch.

use crate::processor::{Capability, Processor};
use crate::{Bits, Fields, Registers};

/// One fetch of instruction bytes. The fetch may have been speculative, so the instructions need
/// not have run.
#[derive(Clone, Copy, Debug)]
pub struct Fetch<'a> {
    processor: Processor,
    control: Bits,
    linear: u64,
    physical: u64,
    /// The further registers, which only some processors have.
    rest: &'a [u64],
}

impl<'a> Fetch<'a> {
    pub(crate) fn new(processor: Processor, registers: &'a [u64]) -> Option<Self> {
        let (&[control, linear, physical], rest) = registers.split_first_chunk()?;
        let control = Bits(control);
        Some(Self {
            processor,
            control,
            linear,
            physical,
            rest,
        })
    }

    fn has_physical(&self) -> bool {
        self.control.flag(52)
    }

    /// Whether the fields about latency and misses are valid.
    fn has_status(&self) -> bool {
        self.has_physical() || !self.processor.fetch_needs_physical_address()
    }

    /// One of the flags about misses, if these are valid.
    fn status(&self, bit: u32) -> Option<bool> {
        self.has_status().then(|| self.control.flag(bit))
    }

    /// Whether the fetch delivered its bytes, rather than being aborted.
    pub fn completed(&self) -> bool {
        self.control.flag(50)
    }

    /// The cycles until the fetch was completed or aborted.
    pub fn latency(&self) -> Option<u64> {
        self.has_status().then(|| self.control.field(32, 16))
    }

    /// Whether the fetch missed the instruction cache.
    pub fn l1_miss(&self) -> Option<bool> {
        self.status(51)
            .filter(|_| !self.processor.has_zen3_errata())
    }

    /// Whether the fetch missed the L2 cache.
    pub fn l2_miss(&self) -> Option<bool> {
        self.status(58).filter(|_| self.completed())
    }

    /// Whether the fetch missed the first and the second level of the TLB.
    pub fn tlb_misses(&self) -> Option<(bool, bool)> {
        self.status(55).zip(self.status(56))
    }

    /// The size in KiB of the page that the fetch was from.
    fn page_kib(&self) -> Option<u64> {
        let sizes: &[u64] = if self.processor.has_zen3_errata() {
            &[4, 16, 2 << 10, 1 << 20]
        } else {
            &[4, 2 << 10, 1 << 20]
        };
        let size = sizes.get(self.control.field(53, 2) as usize);
        size.copied().filter(|_| self.has_physical())
    }

    /// Adds every valid field to `out`, and returns the undecoded registers.
    pub(crate) fn describe(&self, out: &mut Fields) -> Registers {
        let control = self.control;
        out.number("MaxCnt", control.field(0, 16) << 4);
        out.number("Cnt", control.field(16, 16) << 4);
        out.number("Lat", self.latency());
        let always = [
            ("En", 48),
            ("Val", 49),
            ("Comp", 50),
            ("PhyAddrValid", 52),
            ("RandEn", 57),
        ];
        out.flags(control, &always);
        out.flag("IcMiss", self.l1_miss());
        out.number("L1TlbPgSz", self.page_kib());
        out.flag("L1TlbMiss", self.status(55));
        out.flag("L2TlbMiss", self.status(56));
        out.flag("L2Miss", self.l2_miss());
        if self.processor.has(Capability::Zen4) {
            out.flag("L3MissOnly", control.flag(59));
            out.flag("FetchOcMiss", self.status(60));
            out.flag("FetchL3Miss", self.status(61));
        }
        out.address("IbsFetchLinAd", Some(self.linear));
        out.address(
            "IbsFetchPhysAd",
            self.has_physical().then_some(self.physical),
        );

        let extension = self.rest.first().copied();
        let extension = extension.filter(|_| self.processor.has(Capability::FetchExtension));
        let refill = extension.map(|register| Bits(register).field(0, 16));
        out.number("IbsItlbRefillLat", refill.filter(|_| self.has_status()));
        vec![
            ("ctl", Some(control.0)),
            ("lin_addr", Some(self.linear)),
            ("phys_addr", Some(self.physical)),
            ("extd_ctl", extension),
        ]
    }
}
