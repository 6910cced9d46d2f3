// SPDX-License-Identifier: GPL-2.0

//! Says for each thread how far the wall clock has sampled it.
//!
//! Time is counted in *ticks*: the number of periods whose moments have passed.

use crate::abi::ThreadState;
use crate::sys::shared::Word;
use core::ops::Range;

/// The tick of a thread that is not profiled. It is never behind.
const NEVER: u64 = u64::MAX;

/// The account of one thread ID.
pub(super) struct Account {
    /// The thread's samples have been taken up to this tick.
    sampled: Word,
    /// The tick at which the thread was last woken while it was behind, shifted left by 8 bits, and in
    /// those bits the state in which it had been.
    woken: Word,
}

impl Default for Account {
    fn default() -> Self {
        Self {
            sampled: Word::new(NEVER),
            woken: Word::new(0),
        }
    }
}

impl Account {
    /// The tick up to which the thread has been sampled. It is greater than any other tick if the thread
    /// is not profiled.
    #[inline(always)]
    pub(super) fn sampled(&self) -> u64 {
        self.sampled.load()
    }

    pub(super) fn is_open(&self) -> bool {
        self.sampled() != NEVER
    }

    /// Samples the thread from `tick` on, unless it is being sampled already.
    pub(super) fn open(&self, tick: u64) {
        self.sampled
            .update(|old| if old == NEVER { tick } else { old });
    }

    pub(super) fn close(&self) {
        self.sampled.store(NEVER);
        self.woken.store(0);
    }

    /// Gives the caller the duty to sample the thread up to `tick`. Returns the periods that this covers,
    /// unless there are none. No period is given out twice.
    pub(super) fn claim(&self, tick: u64) -> Option<Range<u64>> {
        Some(self.sampled.raise(tick)?..tick)
    }

    /// Notes that the thread, which has been in `state`, is woken at `tick`.
    pub(super) fn wake(&self, tick: u64, state: ThreadState) {
        self.woken.store((tick << 8) | state as u64);
    }

    /// The state in which the thread began the periods of `wait`, and for how many it stayed blocked. It
    /// was runnable for the rest. A thread that was not woken had been preempted.
    pub(super) fn blocked(&self, wait: &Range<u64>) -> (ThreadState, u64) {
        let woken = self.woken.load();
        let state = ThreadState::from_code(woken as u8).unwrap_or(ThreadState::Blocked);
        (state, (woken >> 8).min(wait.end).saturating_sub(wait.start))
    }
}

#[kernel::macros::kunit_tests(oprofile_ledger)]
mod tests {
    use super::*;

    #[test]
    fn each_period_of_an_open_account_is_claimed_once() {
        let account = Account::default();
        assert!(account.claim(5).is_none());
        account.open(3);
        account.open(4);
        assert!(account.claim(9) == Some(3..9));
        // The timer of another CPU may be late.
        assert!(account.claim(8).is_none() && account.claim(9).is_none());
        assert!(account.claim(10) == Some(9..10));
        account.close();
        assert!(account.claim(11).is_none());
    }

    #[test]
    fn a_wait_is_blocked_until_its_own_wake_up() {
        let account = Account::default();
        account.wake(7, ThreadState::Uninterruptible);
        assert!(account.blocked(&(3..9)) == (ThreadState::Uninterruptible, 4));
        assert_eq!(account.blocked(&(3..6)).1, 3);
        assert_eq!(account.blocked(&(9..20)).1, 0);
    }
}
