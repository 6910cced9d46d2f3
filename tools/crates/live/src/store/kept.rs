// SPDX-License-Identifier: MIT OR Apache-2.0

//! Samples that wait in memory, in compact form.

use oxprof_profile::{
    ArchRecord, EventId, Profile, Sample, StackEnd, StackId, Sweep, ThreadId, ThreadState,
};

/// A sample stands for `count` periods of its event, so its cost is not stored.
struct Kept {
    time: u64,
    count: u32,
    cpu: u16,
    event: u8,
    state: ThreadState,
    thread: ThreadId,
    stack: StackId,
    end: StackEnd,
    /// The kind and the length in words of the sample's architecture record.
    record: Option<(u8, u16)>,
}

const _: () = assert!(size_of::<Kept>() == 32);

/// A list of live samples.
#[derive(Default)]
pub struct Samples {
    samples: Vec<Kept>,
    /// The samples' architecture records, one after the other.
    words: Vec<u64>,
}

impl Samples {
    pub fn push(&mut self, sample: &Sample<'_>) {
        let mut record = sample.record.map(|record| {
            self.words.extend(record.words);
            (record.kind, record.words.len() as u16)
        });
        // At the highest rate, a wait must last for a day to have more periods than fit in one entry.
        let (mut done, period) = (0, sample.cost / sample.count.max(1));
        while done < sample.count {
            let count = u32::try_from(sample.count - done).unwrap_or(u32::MAX);
            self.samples.push(Kept {
                time: sample.time + done * period,
                count,
                // Linux has at most 8,192 CPUs, and a stream at most 256 events.
                cpu: sample.cpu.unwrap_or(0) as u16,
                event: sample.event.0 as u8,
                state: sample.state,
                thread: sample.thread,
                stack: sample.stack,
                end: sample.end,
                record: record.take(),
            });
            done += u64::from(count);
        }
    }

    /// The samples, with the costs that the events of `profile` give them.
    pub fn iter<'a>(&'a self, profile: &'a Profile) -> impl Iterator<Item = Sample<'a>> {
        let mut words = &self.words[..];
        self.samples.iter().map(move |kept| {
            let event = EventId(kept.event.into());
            Sample {
                time: kept.time,
                cpu: Some(kept.cpu.into()),
                event,
                state: kept.state,
                thread: kept.thread,
                stack: kept.stack,
                end: kept.end,
                count: kept.count.into(),
                cost: u64::from(kept.count) * profile.events[event].period,
                record: kept.record.map(|(kind, length)| {
                    let own;
                    (own, words) = words.split_at(length.into());
                    ArchRecord { kind, words: own }
                }),
            }
        })
    }

    /// The number of entries.
    pub fn len(&self) -> usize {
        self.samples.len()
    }

    /// The sum of the samples' counts.
    pub fn count(&self) -> u64 {
        self.samples.iter().map(|it| u64::from(it.count)).sum()
    }

    pub fn shrink_to_fit(&mut self) {
        self.samples.shrink_to_fit();
    }

    /// Marks the samples' threads, and their stacks if those are `in_profile`.
    pub fn mark(&self, sweep: &mut Sweep, in_profile: bool) {
        for kept in &self.samples {
            sweep.threads.keep(kept.thread);
            in_profile.then(|| sweep.stacks.keep(kept.stack));
        }
    }

    /// Renumbers what [`Self::mark`] has marked.
    pub fn renumber(&mut self, sweep: &Sweep, in_profile: bool) {
        for kept in &mut self.samples {
            sweep.threads.update(&mut kept.thread);
            in_profile.then(|| sweep.stacks.update(&mut kept.stack));
        }
    }
}
