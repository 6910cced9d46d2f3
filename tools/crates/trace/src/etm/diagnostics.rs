// SPDX-License-Identifier: MIT OR Apache-2.0

//! Counts what kept parts of a trace from being decoded, and decides whether the rest is of use.

use super::code::Code;
use crate::spaces::Content;
use anyhow::{Result, bail, ensure};
use oxprof_abi::RuntimeAddress;
use oxprof_perfdata::Task;
use oxprof_profile::FileId;
use std::collections::BTreeSet;

/// If the trace contradicts a file's code more often than once in this many runs, the file is not
/// the one that was traced.
const RUNS_PER_CONTRADICTION: u64 = 1000;
/// A trace is refused if more than one packet in this many is skipped, after damage or after a
/// contradiction.
const PACKETS_PER_SKIPPED: u64 = 10;
/// How many causes an error names.
const MAX_CAUSES: usize = 3;

/// The counts from which the warnings and errors about a trace are made.
#[derive(Default)]
pub struct Diagnostics {
    pub runs: u64,
    pub packets: u64,
    /// How many packets and elements came that show a decoder to have found a sync point.
    pub in_sync: u64,
    /// How many packets were ignored between damage or a contradiction and the next place at which
    /// decoding could resume.
    pub skipped: u64,
    /// At how many places the bytes were not valid packets.
    pub damaged: u64,
    /// How often a trace unit lost trace because it could not send it fast enough.
    pub overflows: u64,
    /// In how many fragments of some size no decoder found a sync point.
    pub unaligned: u64,
    /// How often the trace went to an address at which nothing was mapped, and the first such
    /// address and its task.
    unmapped: Option<(u64, RuntimeAddress, Task)>,
    /// The pairs of files that shared an address while a fragment was made.
    ambiguous: BTreeSet<(FileId, FileId)>,
}

impl Diagnostics {
    /// Notes that the trace went to `address`, whose `content` is not a single file.
    #[cold]
    pub fn no_code(&mut self, content: Content, address: RuntimeAddress, task: Task) {
        match content {
            Content::Either(one, other) => _ = self.ambiguous.insert((one, other)),
            _ => self.unmapped.get_or_insert((0, address, task)).0 += 1,
        }
    }

    /// Adds warnings to `warnings`, which already say what is missing from the file. Returns an
    /// error if too little could be decoded for the result to be trusted.
    pub fn check(&self, code: &Code<'_>, warnings: &mut Vec<String>) -> Result<()> {
        let (damaged, skipped, packets) = (self.damaged, self.skipped, self.packets);
        let is_too_damaged = skipped.saturating_mul(PACKETS_PER_SKIPPED) > packets;
        for (file, image) in code.images() {
            let (path, times) = (&file.path, image.contradictions);
            ensure!(
                times == 0
                    || !is_too_damaged
                        && times.saturating_mul(RUNS_PER_CONTRADICTION) <= image.runs,
                "{path} does not match the trace, which takes branches that its code cannot; \
                 use the build that was traced, or record again if the trace is damaged"
            );
            if times > 0 {
                warnings.push(format!(
                    "the trace disagrees with {path} (times: {times}), so counts near those \
                     places may be wrong; check that it is the build that was traced"
                ));
            }
            let failure = image.failure();
            warnings.extend(failure.map(|why| format!("trace is skipped for lack of code: {why}")));
        }
        ensure!(
            !is_too_damaged,
            "its trace is damaged: {skipped} of {packets} packets cannot be followed; \
             record it again"
        );
        for &(one, other) in &self.ambiguous {
            warnings.push(format!(
                "trace is skipped where both {} and {} were mapped while it was made; \
                 record with cs_etm/timestamp/u",
                code.file(one).path,
                code.file(other).path
            ));
        }
        if let Some((times, address, task)) = self.unmapped {
            let (address, tid) = (address.0, task.tid as i32);
            warnings.push(format!(
                "trace is skipped where no mapping was recorded (times: {times}), \
                 first at {address:#x} in thread {tid}"
            ));
        }
        for (count, what) in [
            (
                damaged,
                "damaged packets, each of which hides the trace up to its next sync point",
            ),
            (
                self.overflows,
                "overflows of the trace unit, which lost trace; filter by address",
            ),
            (
                self.unaligned,
                "pieces of trace without a sync point, which are skipped",
            ),
        ] {
            warnings.extend((count > 0).then(|| format!("{what} (times: {count})")));
        }
        if self.runs == 0 {
            warnings.truncate(MAX_CAUSES);
            ensure!(
                !warnings.is_empty(),
                "its trace holds no instructions; record it again"
            );
            bail!("no instruction was decoded: {}", warnings.join("; and "));
        }
        Ok(())
    }
}
