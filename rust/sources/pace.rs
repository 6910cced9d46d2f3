// SPDX-License-Identifier: GPL-2.0

//! Keeps the overflow handler of a counter within the time that the perf core allows it.
//!
//! The core times each interrupt of a PMU. Once the mean of the latest 128 exceeds its allowance, it lowers
//! `kernel.perf_event_max_sample_rate` for the whole machine and for good. Walking a stack can take longer
//! than that, and copying one takes a hundred times longer.
//!
//! So while samples cost too much, the handler only raises a second interrupt, which takes the sample
//! before the interrupted code has gone on. That is not possible in code that has masked interrupts. There
//! the sample is taken at once, with as long a copy as the mean has room for.

use crate::sys::shared::Word;

/// The number of interrupts over which the core averages.
const WINDOW: u64 = 128;

/// What samples are assumed to cost at first, in nanoseconds. The first ones nearly all copy their stacks.
const FIRST_COST: u64 = 10_000;

/// The nanoseconds that are allowed for copying and examining a word of a stack.
const WORD_COST: u64 = 16;

/// Two running sums of nanoseconds, which decay as the core's own does. One CPU uses them.
pub(super) struct Pace {
    /// The most that `spent` may become.
    limit: u64,
    /// What the handler has spent.
    spent: Word,
    /// What it would have spent, had it taken every sample itself.
    needed: Word,
}

/// An NMI may add its own cost in the middle of this, which is then forgotten.
fn add(sum: &Word, cost: u64) {
    let old = sum.load();
    sum.store((old - old / WINDOW).saturating_add(cost));
}

impl Pace {
    /// The handler may take `mean` nanoseconds on average.
    pub(super) fn new(mean: u64) -> Self {
        Self {
            limit: mean.saturating_mul(WINDOW),
            spent: Word::new(0),
            needed: Word::new(FIRST_COST * WINDOW),
        }
    }

    /// Whether the handler should leave its sample to a second interrupt. A third of the limit is kept for
    /// a sample that needs a copy although those before it did not.
    pub(super) fn should_relay(&self) -> bool {
        self.needed.load() > self.limit / 3 * 2
    }

    /// The most words of a stack that the handler has time to copy now.
    pub(super) fn copy_words(&self) -> usize {
        (self.limit.saturating_sub(self.spent.load()) / WORD_COST) as usize
    }

    /// The handler has taken a sample, in `cost` nanoseconds.
    pub(super) fn handled(&self, cost: u64) {
        add(&self.spent, cost);
        add(&self.needed, cost);
    }

    /// The second interrupt has taken a sample, in `cost` nanoseconds.
    pub(super) fn relayed(&self, cost: u64) {
        add(&self.spent, 0);
        add(&self.needed, cost);
    }
}

#[kernel::macros::kunit_tests(oprofile_pace)]
mod tests {
    use super::*;

    /// Takes 4,000 samples that each need a walk of 500 ns, and every `nth` also a long copy. Returns the
    /// greatest mean that the core has seen, and how many samples were relayed.
    fn run(nth: u64, can_relay: bool) -> (u64, u64) {
        let (pace, mut sum, mut worst, mut relayed) = (Pace::new(1250), 0, 0, 0);
        for sample in 1..=4000 {
            let words = if sample % nth == 0 { 32_768 } else { 0 };
            sum -= sum / 128;
            if can_relay && pace.should_relay() {
                pace.relayed(500 + 10 * words);
                relayed += 1;
            } else {
                let cost = 500 + 10 * words.min(pace.copy_words() as u64);
                pace.handled(cost);
                sum += cost;
            }
            worst = worst.max(sum / 128);
        }
        (worst, relayed)
    }

    #[test]
    fn cheap_samples_soon_need_no_second_interrupt() {
        assert!(run(u64::MAX, true).1 < 500);
    }

    #[test]
    fn no_mix_of_copies_takes_the_mean_past_its_limit() {
        for nth in [1, 7, 100, 1500] {
            assert!(run(nth, true).0 <= 1250 && run(nth, false).0 <= 1250);
        }
        assert_eq!(run(1, true), (0, 4000));
    }
}
