// SPDX-License-Identifier: GPL-2.0

//! From a ring to both streams. The expected words are written from `Documentation/streams.rst`.

use super::contents;
use crate::abi::{FileOffset, Frame, Loss};
use crate::channel::{self, stats::Stats, Notes, Receiver, Sender};
use crate::sources::Sources;
use crate::sys::file::{scratch_file, Reference};
use crate::sys::modules::ModuleStep;
use crate::sys::work::Disposer;
use crate::worker::{classic, cookies::Cookies, stream, NewEncoder, Worker};
use kernel::prelude::*;
use kernel::sync::Arc;

const ESC: u64 = u64::MAX;
const CPU_3: u64 = 0x0300_0104;
const TASK: u64 = 0x0b05;
/// Timer samples with one user frame, and with two and a whole stack.
const FLAT: u64 = 0x0010_0000_0800_0306;
const TRACED: u64 = 0x0020_0001_0800_0406;

/// A ring of CPU 3, and a worker that empties it.
struct Rig {
    sender: Sender,
    receiver: Receiver,
    worker: Worker,
    stats: Arc<Stats>,
}

impl Rig {
    /// The event buffer has `words` words and is empty. One cookie may be live.
    fn new(encoder: NewEncoder, words: usize) -> Result<KBox<Self>> {
        let (sender, receiver) = channel::new(3, 256)?;
        let stats = Arc::new(Stats::new()?, GFP_KERNEL)?;
        let sources = Arc::new(Sources::new(), GFP_KERNEL)?;
        let cookies = Cookies::new(1, Disposer::new(c"test")?)?;
        let encoder = encoder(words, stats.clone(), sources)?;
        let mut worker = Worker::new(encoder, cookies, stats.clone())?;
        contents(worker.encoder.buffer())?;
        let rig = Self {
            sender,
            receiver,
            worker,
            stats,
        };
        Ok(KBox::new(rig, GFP_KERNEL)?)
    }

    fn put_with(&mut self, words: &[u64], notes: Option<&mut Notes>) -> Result {
        let mut entry = self.sender.reserve(words.len() + 16).ok_or(ENOSPC)?;
        entry.words()[..words.len()].copy_from_slice(words);
        entry.commit(words.len(), notes).map(drop).ok_or(EINVAL)
    }

    fn put(&mut self, words: &[u64]) -> Result {
        self.put_with(words, None)
    }

    /// Writes a sample at offset 0x30 of a file that has no cookie yet.
    fn put_new_file(&mut self) -> Result {
        let (file, id) = scratch_file(c"new")?;
        let mut notes = Notes::new()?;
        let cookie = notes.new_file(Reference::File(file), id);
        let offset = FileOffset(0x30);
        let frame = Frame::File { cookie, offset };
        self.put_with(&[FLAT, 1, frame.word()], Some(&mut notes))
    }

    fn drain(&mut self) {
        self.worker.drain(&mut self.receiver);
    }

    /// Empties the ring, and returns all that is then in the event buffer.
    fn sync(&mut self) -> Result<KVec<u64>> {
        self.drain();
        contents(self.worker.encoder.buffer())
    }
}

/// Thread `tid` of process 7, which runs the file with cookie 20.
fn task(tid: u64) -> [u64; 11] {
    [TASK, 7 | (tid << 32), 0, 0, 20 << 32, 0, 0, 0, 0, 0, 0]
}

#[kunit_tests(oprofile_worker)]
mod tests {
    use super::*;

    #[test]
    fn each_pass_restates_the_cpu_and_the_task() -> Result {
        let mut rig = Rig::new(stream::new, 256)?;
        rig.put(&task(8))?;
        for _ in 0..2 {
            rig.put(&[FLAT, 1, 0x10, FLAT, 2, 0x20])?;
            let words = rig.sync()?;
            assert_eq!((words[0], &words[1..12]), (CPU_3, &task(8)[..]));
            assert_eq!(words[12..], [FLAT, 1, 0x10, FLAT, 2, 0x20]);
        }
        Ok(())
    }

    #[test]
    fn a_provisional_cookie_becomes_one_that_is_defined_first() -> Result {
        let mut rig = Rig::new(stream::new, 256)?;
        rig.put_new_file()?;
        rig.put_new_file()?;
        let words = rig.sync()?;
        assert_eq!(
            (words[0], words[7], words[8]),
            (0x1000_0b07, 4, u64::from_le_bytes(*b"/new\0\0\0\0"))
        );
        assert_eq!(words[11 + 12..], [FLAT, 1, 0x8000_1000_0000_0030]);
        assert_eq!(rig.stats.lost(Loss::CookiesFull), 1);
        Ok(())
    }

    #[test]
    fn samples_after_a_gap_keep_their_task_and_the_end_always_fits() -> Result {
        let mut rig = Rig::new(stream::new, 128)?;
        let fitting = (rig.worker.encoder.buffer().room() as u64 - 12) / 3;
        rig.put(&task(8))?;
        (0..30).try_for_each(|time| rig.put(&[FLAT, time, 0x10]))?;
        rig.put(&task(9))?;
        rig.put(&[FLAT, 30, 0x10])?;
        assert_eq!(rig.sync()?.len() as u64, 12 + 3 * fitting);
        assert_eq!(rig.stats.lost(Loss::BufferFull), 31 - fitting);

        (31..61).try_for_each(|time| rig.put(&[FLAT, time, 0x10]))?;
        rig.drain();
        rig.worker.encoder.stop();
        let words = contents(rig.worker.encoder.buffer())?;
        assert_eq!(words[1..12], task(9));
        let last = &words[words.len() - 10..];
        assert_eq!(
            (last[0], last[2], last[3]),
            (0x0100_030d, 61 - 2 * fitting, 0x070f)
        );
        Ok(())
    }

    #[test]
    fn safe_code_cannot_forge_a_reference() -> Result {
        const REFERENCE: u64 = 0x02ff;
        let mut rig = Rig::new(stream::new, 256)?;
        assert_eq!(rig.put(&[REFERENCE, 0x1000]), Err(EINVAL));
        assert_eq!(rig.put(&[FLAT, 1, 0x10, REFERENCE, 0x1000]), Err(EINVAL));
        // A record that runs past its entry would make the middle of the next entry into a head.
        assert_eq!(rig.put(&[FLAT, 1]), Err(EINVAL));
        assert_eq!(rig.put(&[0x0006, FLAT, 1, 0x10]), Err(EINVAL));
        assert!(rig.sync()?.is_empty());
        // Inside a record, the same words are only data.
        rig.put(&[FLAT, REFERENCE, 0x1000])?;
        assert_eq!(rig.sync()?[12..], [FLAT, REFERENCE, 0x1000]);
        Ok(())
    }

    #[test]
    fn nothing_follows_the_end() -> Result {
        let mut rig = Rig::new(stream::new, 256)?;
        rig.worker.encoder.stop();
        assert_eq!(rig.sync()?.first(), Some(&0x070f));
        rig.stats.worker.lost.of(Loss::Invalid).count(1);
        let encoder = &mut rig.worker.encoder;
        assert_eq!(encoder.module(ModuleStep::Loaded, b"late"), Ok(()));
        assert_eq!(encoder.losses(), Ok(()));
        assert!(encoder.buffer().is_empty());
        Ok(())
    }

    #[test]
    fn the_classic_stream_switches_cookies_and_leaves_out_the_unknown() -> Result {
        let mut rig = Rig::new(classic::new, 256)?;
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
        let stats = &rig.stats.worker;
        assert_eq!(
            (stats.unmapped_samples.load(), stats.unmapped_stacks.load()),
            (1, 1)
        );
        Ok(())
    }
}
