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

    /// Pays for the sample that was admitted last. `clock` is read only if that sample is timed.
    #[inline(always)]
    pub(super) fn charge(&mut self, clock: impl FnOnce() -> u64) {
        self.untimed = self.untimed.wrapping_add(1);
        if self.untimed % TIMED_EVERY == 1 || self.credit < BURST / 2 {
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
    fn expensive_samples_get_a_quarter_of_the_time_and_one_burst() {
        assert!(admitted(1, 10_000).abs_diff(25_000 + 2_500) <= 2);
        assert!(admitted(2, 10_000).abs_diff(12_500 + 2_500) <= 2);
    }
}
