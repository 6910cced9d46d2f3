// SPDX-License-Identifier: GPL-2.0

//! From a ring to both streams. The expected words are written from `Documentation/streams.rst`.

use super::{contents, put};
use crate::abi::{Frame, Head, Loss};
use crate::ring::{self, Producer};
use crate::sampler::notes::{FIRST_STAND_IN, REFERENCE};
use crate::stats::Stats;
use crate::sync::{Feed, Format, Output};
use crate::sys::file::{scratch_file, FileId, Reference};
use crate::sys::hooks::ModuleStep;
use kernel::prelude::*;
use kernel::sync::Arc;

const ESC: u64 = u64::MAX;
const CPU_3: u64 = 0x0300_0104;
const TASK: u64 = 0x0905;
/// Timer samples with one user frame, and with two and a whole stack.
const FLAT: u64 = 0x0010_0000_0800_0306;
const TRACED: u64 = 0x0020_0001_0800_0406;

struct Rig {
    producer: Producer,
    feed: Feed,
    output: Output,
    stats: Arc<Stats>,
}

impl Rig {
    fn new(format: Format, words: usize, cookies: usize) -> Result<KBox<Self>> {
        let (producer, consumer) = ring::new(256)?;
        let stats = Arc::new(Stats::new()?, GFP_KERNEL)?;
        let back_ends = Arc::new(KVec::new(), GFP_KERNEL)?;
        let output = Output::new(format, words, cookies, stats.clone(), back_ends)?;
        let feed = Feed::new(3, consumer);
        Ok(KBox::new(
            Self {
                producer,
                feed,
                output,
                stats,
            },
            GFP_KERNEL,
        )?)
    }

    fn put(&mut self, words: &[u64]) -> Result {
        put(&mut self.producer, words).map(|_| ()).ok_or(ENOSPC)
    }

    /// A sample at offset 0x30 of a file that has no cookie yet.
    fn put_new_file(&mut self) -> Result {
        let (file, id) = scratch_file(c"new")?;
        let head = Head::new(REFERENCE, 2 + FileId::WORDS, FIRST_STAND_IN.into());
        self.put(&[head.0, Reference::File(file).into_word()])?;
        self.put(&id.words())?;
        self.put(&[
            FLAT,
            1,
            Frame::File {
                cookie: FIRST_STAND_IN,
                offset: 0x30,
            }
            .word(),
        ])
    }

    fn drain(&mut self) {
        self.output.drain(&mut self.feed);
    }

    fn sync(&mut self) -> Result<KVec<u64>> {
        self.drain();
        contents(&mut self.output.buffer)
    }
}

/// Thread `tid` of process 7, which runs the file with cookie 20.
fn task(tid: u64) -> [u64; 9] {
    [TASK, 7 | (tid << 32), 0, 0, 20 << 32, 0, 0, 0, 0]
}

#[kunit_tests(oprofile_sync)]
mod tests {
    use super::*;

    #[test]
    fn each_pass_restates_the_cpu_and_the_task() -> Result {
        let mut rig = Rig::new(Format::Stream, 256, 1)?;
        rig.put(&task(8))?;
        for _ in 0..2 {
            rig.put(&[FLAT, 1, 0x10, FLAT, 2, 0x20])?;
            let words = rig.sync()?;
            assert_eq!((words[0], &words[1..10]), (CPU_3, &task(8)[..]));
            assert_eq!(words[10..], [FLAT, 1, 0x10, FLAT, 2, 0x20]);
        }
        Ok(())
    }

    #[test]
    fn a_stand_in_becomes_a_cookie_that_is_defined_first() -> Result {
        let mut rig = Rig::new(Format::Stream, 256, 1)?;
        rig.put_new_file()?;
        rig.put_new_file()?;
        let words = rig.sync()?;
        assert_eq!(
            (words[0], words[7], words[8]),
            (0x1000_0907, 4, u64::from_le_bytes(*b"/new\0\0\0\0"))
        );
        assert_eq!(words[9 + 10..], [FLAT, 1, 0x8000_1000_0000_0030]);
        assert_eq!(rig.stats.lost(Loss::CookiesFull), 1);
        Ok(())
    }

    #[test]
    fn samples_after_a_gap_keep_their_task_and_the_end_always_fits() -> Result {
        let mut rig = Rig::new(Format::Stream, 128, 1)?;
        let fitting = (rig.output.buffer.room() as u64 - 10) / 3;
        rig.put(&task(8))?;
        (0..30).try_for_each(|time| rig.put(&[FLAT, time, 0x10]))?;
        rig.put(&task(9))?;
        rig.put(&[FLAT, 30, 0x10])?;
        assert_eq!(rig.sync()?.len() as u64, 10 + 3 * fitting);
        assert_eq!(rig.stats.lost(Loss::BufferFull), 31 - fitting);

        (31..61).try_for_each(|time| rig.put(&[FLAT, time, 0x10]))?;
        rig.drain();
        rig.output.end();
        let words = contents(&mut rig.output.buffer)?;
        assert_eq!(words[1..10], task(9));
        let last = &words[words.len() - 10..];
        assert_eq!(
            (last[0], last[2], last[3]),
            (0x0100_030d, 61 - 2 * fitting, 0x070f)
        );
        Ok(())
    }

    #[test]
    fn nothing_follows_the_end() -> Result {
        let mut rig = Rig::new(Format::Stream, 256, 1)?;
        rig.output.end();
        assert_eq!(rig.sync()?.first(), Some(&0x070f));
        rig.output.module(ModuleStep::Loaded, b"late");
        rig.stats.sync.lost.of(Loss::Invalid).count(1);
        rig.output.losses();
        assert!(rig.output.buffer.is_empty());
        Ok(())
    }

    #[test]
    fn the_classic_stream_switches_cookies_and_leaves_out_the_unknown() -> Result {
        let mut rig = Rig::new(Format::Classic, 256, 1)?;
        rig.put(&task(8))?;
        rig.put(&[TRACED, 1, 0x8000_1500_0000_1130, 0x8000_1400_0000_2203])?;
        rig.put(&[TRACED, 2, 0x4000_0000_0000_0010, 0x10])?;
        rig.put(&[TRACED, 3, 0x8000_1400_0000_0050, 0x4000_0000_0000_0010])?;
        #[rustfmt::skip]
        let expected = [
            ESC, 2, 3,
            ESC, 8, ESC, 5, ESC, 1, 8, 20, ESC, 7, 7, ESC, 3, 21, 0x1130, 0, ESC, 3, 20, 0x2204, 0,
            ESC, 8, 0x50, 0,
        ];
        assert_eq!(rig.sync()?, expected);
        let stats = &rig.stats.sync;
        assert_eq!(
            (stats.unmapped_samples.load(), stats.unmapped_stacks.load()),
            (1, 1)
        );
        Ok(())
    }
}
