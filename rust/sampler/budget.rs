// SPDX-License-Identifier: GPL-2.0

//! Limits sampling to a quarter of a CPU's time.
//!
//! The perf core's throttle does not cover a timer, and a short period with deep stacks could
//! otherwise take most of a CPU. Each context earns credit as time passes and pays for each sample
//! with the time that it took. A sample that finds no credit is counted as lost.

use crate::abi::Loss;

/// The nanoseconds that may be saved up for a burst of expensive samples.
const BURST: i64 = 25_000_000;

/// The most that one sample is charged. One that seems to take longer was held up by a hypervisor.
const MAX_COST: u64 = 2_000_000;

/// While there is plenty of credit, one sample in this many is timed and stands for the rest.
const TIMED_EVERY: u8 = 16;

/// The length of a stack copy while the credit is low. Most stacks are shorter.
const SHORT_COPY_WORDS: usize = 1024;

/// A token bucket of nanoseconds.
pub(super) struct Budget {
    credit: i64,
    /// When the latest sample began.
    began: u64,
    /// How long the latest timed sample took. Samples that are not timed are charged the same.
    cost: i64,
    /// Counts samples, to choose those that are timed.
    untimed: u8,
    /// The time that passes is shifted right by this many bits to give the credit earned.
    share: u32,
}

impl Budget {
    /// The budget of one context. `sharers` is the number of contexts, one or two, that take
    /// samples on its CPU and so share the quarter.
    pub(super) fn new(sharers: u32) -> Self {
        Self {
            credit: BURST,
            began: 0,
            cost: 0,
            untimed: 0,
            share: 1 + sharers,
        }
    }

    /// Whether a sample may begin `now`.
    #[inline(always)]
    pub(super) fn admit(&mut self, now: u64) -> Result<(), Loss> {
        let earned = now.saturating_sub(self.began).wrapping_shr(self.share) as i64;
        self.credit = self.credit.wrapping_add(earned).min(BURST);
        self.began = now;
        match self.credit {
            ..0 => Err(Loss::Budget),
            _ => Ok(()),
        }
    }

    /// The most words of its stack that the admitted sample may copy. A copy costs many times more
    /// than the rest of a sample, so copies shrink and then stop before the credit runs out.
    #[inline(always)]
    pub(super) fn copy_words(&self) -> usize {
        match self.credit {
            credit if credit > BURST / 2 => usize::MAX,
            credit if credit > BURST / 4 => SHORT_COPY_WORDS,
            _ => 0,
        }
    }

    /// Pays for the sample that was admitted last. `clock` is read only if that sample is timed.
    #[inline(always)]
    pub(super) fn charge(&mut self, clock: impl FnOnce() -> u64) {
        self.untimed = self.untimed.wrapping_add(1);
        if self.untimed % TIMED_EVERY == 1 || self.credit <= BURST / 2 {
            self.cost = clock().saturating_sub(self.began).min(MAX_COST) as i64;
        }
        self.credit = self.credit.wrapping_sub(self.cost);
    }
}

#[kernel::macros::kunit_tests(oprofile_budget)]
mod tests {
    use super::*;

    /// How many of a second's samples, 10 microseconds apart, are admitted if each takes `cost`.
    fn admitted(sharers: u32, cost: u64) -> usize {
        let mut budget = Budget::new(sharers);
        let times = (0..100_000).map(|sample| sample * 10_000);
        times
            .filter(|&now| {
                budget
                    .admit(now)
                    .map(|()| budget.charge(|| now + cost))
                    .is_ok()
            })
            .count()
    }

    #[test]
    fn cheap_samples_all_pass() {
        assert_eq!(admitted(1, 2_500), 100_000);
    }

    #[test]
    fn copies_give_way_before_a_sample_is_lost() {
        let (mut budget, mut copies) = (Budget::new(1), 0);
        for now in (0..10_000).map(|sample| sample * 500_000) {
            assert!(budget.admit(now).is_ok());
            let words = budget.copy_words().min(32_768) as u64;
            copies += usize::from(words > 0);
            budget.charge(|| now + 20_000 + 200 * words);
        }
        assert!(copies > 4_000);
    }

    #[test]
    fn expensive_samples_get_a_quarter_of_the_time_and_one_burst() {
        assert!(admitted(1, 10_000).abs_diff(25_000 + 2_500) <= 2);
        assert!(admitted(2, 10_000).abs_diff(12_500 + 2_500) <= 2);
    }
}
