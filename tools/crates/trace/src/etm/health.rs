// SPDX-License-Identifier: MIT OR Apache-2.0

//! Counts what kept parts of a trace from being decoded, and judges whether the rest is of use.

use super::code::Code;
use crate::flow::Task;
use crate::spaces::Content;
use anyhow::{Result, bail, ensure};
use oxprof_profile::FileId;
use std::collections::BTreeSet;

/// A file that contradicts the trace more often than once in this many runs did not make it.
const RUNS_PER_CONTRADICTION: u64 = 1000;
/// A trace is refused if damage hides more than one in this many packets.
const PACKETS_PER_SKIPPED: u64 = 10;
/// How many causes an error names.
const MAX_CAUSES: usize = 3;

#[derive(Default)]
pub struct Health {
    pub runs: u64,
    pub packets: u64,
    /// Packets and elements that could only come from a decoder that has found its place.
    pub in_sync: u64,
    /// Packets between damage or a contradiction and the next place to start.
    pub skipped: u64,
    /// Places where the packets made no sense.
    pub damaged: u64,
    pub overflows: u64,
    /// Fragments of some size in which no decoder found a place to start.
    pub unaligned: u64,
    /// How often the trace went where nothing was mapped, and where it first did.
    unmapped: Option<(u64, u64, Task)>,
    ambiguous: BTreeSet<(FileId, FileId)>,
}

impl Health {
    #[cold]
    pub fn no_code(&mut self, content: Content, address: u64, task: Task) {
        match content {
            Content::Either(one, other) => _ = self.ambiguous.insert((one, other)),
            _ => self.unmapped.get_or_insert((0, address, task)).0 += 1,
        }
    }

    /// Adds to `warnings`, which hold what is known to be missing from the file.
    pub fn judge(&self, code: &Code<'_>, warnings: &mut Vec<String>) -> Result<()> {
        let (damaged, skipped, packets) = (self.damaged, self.skipped, self.packets);
        let is_ruined = skipped.saturating_mul(PACKETS_PER_SKIPPED) > packets;
        for (file, image) in code.images() {
            let (path, times) = (&file.path, image.contradictions);
            ensure!(
                times == 0
                    || !is_ruined && times.saturating_mul(RUNS_PER_CONTRADICTION) <= image.runs,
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
            !is_ruined,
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
            let tid = task.tid as i32;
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
            match warnings.is_empty() {
                true => bail!("its trace holds no instructions; record it again"),
                false => bail!("no instruction was decoded: {}", warnings.join("; and ")),
            }
        }
        Ok(())
    }
}
