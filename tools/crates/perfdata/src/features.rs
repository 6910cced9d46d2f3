// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads the features: the optional sections in which perf describes the machine, the events and
//! the files.

use crate::bytes::Bytes;
use crate::{Mode, PerfFile, RawRecord, record};
use object::elf;
use oxprof_profile::{About, BString, ByteSlice, Origin};

/// The numbers of features: `HEADER_` in perf's source.
pub(crate) mod feature {
    pub const BUILD_ID: u32 = 2;
    pub const HOSTNAME: u32 = 3;
    pub const OSRELEASE: u32 = 4;
    pub const ARCH: u32 = 6;
    pub const NRCPUS: u32 = 7;
    pub const CPUID: u32 = 9;
    pub const CMDLINE: u32 = 11;
    pub const EVENT_DESC: u32 = 12;
    pub const BRANCH_STACK: u32 = 15;
    pub const PMU_MAPPINGS: u32 = 16;
    pub const AUXTRACE: u32 = 18;
    pub const SAMPLE_TIME: u32 = 21;
    pub const DIR_FORMAT: u32 = 24;
    pub const COMPRESSED: u32 = 27;
    pub const CLOCK_DATA: u32 = 29;
}

impl PerfFile {
    /// A cursor over the feature `bit`, which is empty if the file lacks the feature.
    fn section(&self, bit: u32) -> Bytes<'_> {
        Bytes(self.features.get(&bit).map_or(&[], Vec::as_slice))
    }

    fn text(&self, bit: u32) -> &[u8] {
        self.section(bit).counted_text().unwrap_or_default()
    }

    /// Parses a feature that consists of a count and that many entries.
    fn list<'a, T>(&'a self, bit: u32, entry: impl Fn(&mut Bytes<'a>) -> Option<T>) -> Vec<T> {
        let mut bytes = self.section(bit);
        let count = bytes.u32().unwrap_or(0);
        (0..count).map_while(|_| entry(&mut bytes)).collect()
    }

    /// Describes the recorded machine and command. The start and end times are left at 0, because
    /// only the samples tell them.
    pub fn about(&self) -> About {
        let words = self.list(feature::CMDLINE, Bytes::counted_text);
        // The command follows `--`. Without that, there is no telling where perf's own options end,
        // so the whole line is kept.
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

    /// Converts a sample's `time` to nanoseconds since the epoch. The file allows that only if perf
    /// was given a clock with `-k`.
    pub(crate) fn wall_time(&self, time: u64) -> Option<u64> {
        let mut bytes = self.section(feature::CLOCK_DATA);
        bytes.take(8)?;
        let (wall, clock) = (bytes.u64()?, bytes.u64()?);
        wall.checked_add(time)?.checked_sub(clock)
    }

    /// The name of the PMU that has the number `pmu`.
    pub(crate) fn pmu_name(&self, pmu: u32) -> Option<&[u8]> {
        let entry = |bytes: &mut _| Some((Bytes::u32(bytes)?, Bytes::counted_text(bytes)?));
        let mut pmus = self.list(feature::PMU_MAPPINGS, entry).into_iter();
        pmus.find(|entry| entry.0 == pmu).map(|entry| entry.1)
    }

    /// The names of the events, in the order of the file's table of events.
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

    /// The path and the build ID of each file that perf read when the recording had ended. The
    /// files of virtual machines are left out.
    pub(crate) fn build_ids(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut bytes = self.section(feature::BUILD_ID);
        let entries = std::iter::from_fn(move || {
            RawRecord::new(bytes.0).inspect(|entry| bytes.0 = &bytes.0[entry.bytes.len()..])
        });
        let entries = entries.filter(|entry| entry.mode() != Mode::Virtual);
        entries.filter_map(|entry| record::build_id(&entry))
    }
}
