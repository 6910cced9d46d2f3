// SPDX-License-Identifier: GPL-2.0

//! The ring, on one thread. `tools/testing/loom` runs it on two.

use crate::channel::ring::{self, Consumer, Level, Producer};
use kernel::prelude::*;

/// Commits `words` as one entry, if they fit.
fn put(producer: &mut Producer, words: &[u64]) -> Option<Level> {
    let entry = producer.reserve(words.len())?;
    entry.words[..words.len()].copy_from_slice(words);
    Some(entry.commit(words.len()))
}

fn drained(consumer: &mut Consumer) -> Result<KVec<u64>> {
    let (mut words, mut outcome) = (KVec::new(), Ok(()));
    consumer.drain(|run| outcome = outcome.and(words.extend_from_slice(run, GFP_KERNEL)));
    Ok(outcome.map(|()| words)?)
}

#[kunit_tests(oprofile_ring)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_committed_is_seen() -> Result {
        let (mut producer, mut consumer) = ring::new(16, 0)?;
        producer.reserve(4).ok_or(ENOSPC)?.words.fill(9);
        assert!(!consumer.drain(|_| ()));
        let entry = producer.reserve(4).ok_or(ENOSPC)?;
        entry.words[..4].copy_from_slice(&[1, 2, 3, 4]);
        entry.commit(2);
        assert_eq!(drained(&mut consumer)?, [1, 2]);
        Ok(())
    }

    #[test]
    fn a_full_ring_refuses_and_keeps_what_it_has() -> Result {
        let (mut producer, mut consumer) = ring::new(8, 0)?;
        assert_eq!(put(&mut producer, &[1, 2]), Some(Level::First));
        assert_eq!(put(&mut producer, &[3]), Some(Level::Low));
        assert_eq!(put(&mut producer, &[4, 5, 6]), Some(Level::High(0)));
        assert_eq!(put(&mut producer, &[7, 8, 9]), None);
        assert_eq!(put(&mut producer, &[7, 8]), Some(Level::High(0)));
        assert_eq!(put(&mut producer, &[9]), None);
        assert_eq!(drained(&mut consumer)?, [1, 2, 3, 4, 5, 6, 7, 8]);
        assert_eq!(put(&mut producer, &[9]), Some(Level::First));
        Ok(())
    }

    #[test]
    fn entries_of_any_length_come_out_as_they_went_in() -> Result {
        let (mut producer, mut consumer) = ring::new(32, 0)?;
        let (mut seed, mut next, mut expected) = (1u32, 0, 0);
        for _ in 0..2000 {
            seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            let entry: [u64; 16] = core::array::from_fn(|index| next + index as u64);
            let len = 1 + (seed >> 28) as usize;
            let fitted = put(&mut producer, &entry[..len]).is_some();
            assert!(fitted || next != expected);
            next += if fitted { len as u64 } else { 0 };
            if (seed >> 16) % 3 == 0 {
                assert!(drained(&mut consumer)?.iter().copied().eq(expected..next));
                expected = next;
            }
        }
        assert!(next > 5000);
        Ok(())
    }
}
