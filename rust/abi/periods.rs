// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The weight of a sample of the wall clock.

use super::attachment;
use super::{Head, ThreadState};

/// Consecutive periods of the wall clock, during which one thread had the same stack.
///
/// A wait has up to three phases, in this order: the thread is blocked, it waits for a CPU, and it
/// runs. One sample thus stands for a whole wait, however long that has been.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Periods {
    /// When the first of the periods began.
    pub begin: u64,
    /// The thread's state while it was blocked.
    pub state: ThreadState,
    /// The number of periods in each phase.
    pub counts: [u64; 3],
}

impl Periods {
    /// The length of the attachment, its head included.
    pub const WORDS: usize = 5;

    /// The attachment as it stands in a sample. Its detail is the state.
    pub const fn words(&self) -> [u64; Self::WORDS] {
        let head = Head::new(attachment::PERIODS, Self::WORDS, self.state as u64);
        let [blocked, runnable, running] = self.counts;
        [head.0, self.begin, blocked, runnable, running]
    }

    /// Finds the periods among a sample's `attachments`. Returns them with the attachments before them.
    pub fn split_off(attachments: &[u64]) -> Option<(&[u64], Self)> {
        let mut at = 0;
        while Head(*attachments.get(at)?).kind() != attachment::PERIODS {
            at += Head(attachments[at]).words().max(1);
        }
        let (before, rest) = attachments.split_at(at);
        let &[head, begin, blocked, runnable, running] = rest.first_chunk()?;
        let state = ThreadState::from_code(Head(head).detail() as u8);
        let periods = Self {
            begin,
            state: state.unwrap_or(ThreadState::Blocked),
            counts: [blocked, runnable, running],
        };
        Some((before, periods))
    }

    /// The state and the number of periods of each phase that has any.
    pub fn phases(&self) -> impl Iterator<Item = (ThreadState, u64)> {
        let states = [self.state, ThreadState::Runnable, ThreadState::Running];
        let phases = states.into_iter().zip(self.counts);
        phases.filter(|&(_, count)| count != 0)
    }

    /// The number of samples that the periods count for.
    pub fn count(&self) -> u64 {
        self.counts.into_iter().fold(0, u64::saturating_add)
    }
}
