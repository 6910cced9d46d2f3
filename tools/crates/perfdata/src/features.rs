// SPDX-License-Identifier: MIT OR Apache-2.0

//! What the optional sections say about the machine, the events and the files.

use crate::PerfFile;
use crate::bytes::Bytes;
use object::elf;
use oxprof_profile::{About, BString, ByteSlice, Origin};

/// The numbers of features: `HEADER_` in perf's source.
#[allow(missing_docs)]
pub mod feature {
    pub const BUILD_ID: u32 = 2;
    pub const HOSTNAME: u32 = 3;
    pub const OSRELEASE: u32 = 4;
    pub const ARCH: u32 = 6;
    pub const NRCPUS: u32 = 7;
    pub const CPUID: u32 = 9;
    pub const CMDLINE: u32 = 11;
    pub const EVENT_DESC: u32 = 12;
    pub const PMU_MAPPINGS: u32 = 16;
    pub const AUXTRACE: u32 = 18;
    pub const DIR_FORMAT: u32 = 24;
    pub const COMPRESSED: u32 = 27;
    pub const CLOCK_DATA: u32 = 29;
}

impl PerfFile {
    fn section(&self, bit: u32) -> Bytes<'_> {
        Bytes(self.feature(bit).unwrap_or_default())
    }

    fn text(&self, bit: u32) -> &[u8] {
        self.section(bit).counted_text().unwrap_or_default()
    }

    /// The entries of a feature that starts with their number.
    fn list<'a, T>(&'a self, bit: u32, entry: impl Fn(&mut Bytes<'a>) -> Option<T>) -> Vec<T> {
        let mut bytes = self.section(bit);
        let count = bytes.u32().unwrap_or(0);
        (0..count).map_while(|_| entry(&mut bytes)).collect()
    }

    /// The machine and the command. The times are left to whoever reads the samples.
    pub fn about(&self) -> About {
        let words = self.list(feature::CMDLINE, Bytes::counted_text);
        // Without `--`, where perf's options end is not known.
        let command = words.iter().position(|&word| word == b"--");
        let command = &words[command.map_or(0, |dashes| dashes + 1)..];
        let processor = self.text(feature::CPUID).to_str_lossy();
        let processor: Vec<_> = processor.split([',', '-']).take(3).collect();
        About {
            origin: Origin::Perf,
            command: command.iter().copied().map(BString::from).collect(),
            host: self.text(feature::HOSTNAME).into(),
            kernel: self.text(feature::OSRELEASE).into(),
            machine: match self.text(feature::ARCH) {
                b"x86_64" => elf::EM_X86_64,
                [b'i', _, b'8', b'6'] => elf::EM_386,
                b"aarch64" | b"arm64" => elf::EM_AARCH64,
                [b'a', b'r', b'm', ..] => elf::EM_ARM,
                b"riscv64" => elf::EM_RISCV,
                b"ppc64le" => elf::EM_PPC64,
                _ => elf::EM_NONE,
            },
            processor: processor.join(","),
            cpus: self.section(feature::NRCPUS).u32().unwrap_or(0),
            ..About::default()
        }
    }

    /// A sample's `time` in nanoseconds since the epoch, if perf was given a clock with `-k`.
    pub(crate) fn wall_time(&self, time: u64) -> Option<u64> {
        let mut bytes = self.section(feature::CLOCK_DATA);
        bytes.take(8)?;
        let (wall, clock) = (bytes.u64()?, bytes.u64()?);
        wall.checked_add(time)?.checked_sub(clock)
    }

    /// The name of the PMU that has the number `pmu`.
    pub fn pmu_name(&self, pmu: u32) -> Option<&[u8]> {
        let entry = |bytes: &mut _| Some((Bytes::u32(bytes)?, Bytes::counted_text(bytes)?));
        let mut pmus = self.list(feature::PMU_MAPPINGS, entry).into_iter();
        pmus.find(|entry| entry.0 == pmu).map(|entry| entry.1)
    }

    pub(crate) fn event_names(&self) -> Vec<String> {
        let mut bytes = self.section(feature::EVENT_DESC);
        let (count, attr_size) = (bytes.u32().unwrap_or(0), bytes.u32().unwrap_or(0));
        let names = (0..count).map_while(|_| {
            bytes.take(attr_size.into())?;
            let (ids, name) = (bytes.u32()?, bytes.counted_text()?);
            bytes.take(u64::from(ids) * 8)?;
            Some(oxprof_profile::text::printable(name).into_owned())
        });
        names.collect()
    }

    /// The path and build ID of each file that perf read when the recording had ended.
    pub fn build_ids(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut bytes = self.section(feature::BUILD_ID);
        let entries = std::iter::from_fn(move || {
            let size = Bytes::at(bytes.0, 6).u16().filter(|&size| size > 0)?;
            bytes.take(size.into())
        });
        entries.filter_map(build_id_entry)
    }
}

/// The path and build ID in an entry of the feature, or in a record, unless it is a guest's.
pub(crate) fn build_id_entry(entry: &[u8]) -> Option<(&[u8], &[u8])> {
    const HAS_SIZE: u16 = 1 << 15;
    let misc = Bytes::at(entry, 4).u16().filter(|misc| misc & 7 < 4)?;
    let mut rest = Bytes::at(entry, 12);
    let id = rest.take(24)?;
    let size = if misc & HAS_SIZE != 0 { id[20] } else { 20 };
    Some((rest.text(), &id[..size.min(20).into()]))
}
