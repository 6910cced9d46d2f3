// SPDX-License-Identifier: MIT OR Apache-2.0

//! The quantity that every view adds up.

use oxprof_profile::CallArc;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Sub};

/// A number of samples or calls, together with their cost.
///
/// Addition saturates, because an input file may hold any number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Weight {
    /// The cost in the event's unit. This field comes first so that weights are ordered by cost.
    pub cost: u64,
    /// The number of samples, executions or calls.
    pub count: u64,
}

impl Weight {
    /// Returns the calls of `arc`, with their cost in the callee itself.
    pub fn own(arc: &CallArc) -> Self {
        let (cost, count) = (arc.self_cost, arc.calls);
        Self { cost, count }
    }

    /// Returns the calls of `arc`, with their cost in the callee and in all that it calls.
    pub fn total(arc: &CallArc) -> Self {
        let (cost, count) = (arc.total_cost, arc.calls);
        Self { cost, count }
    }

    pub fn is_zero(self) -> bool {
        self == Self::default()
    }

    /// Returns this weight as a percentage of `whole`: by cost, or by count if `whole` has no cost.
    pub fn percent_of(self, whole: Self) -> f64 {
        match whole {
            Self { cost: 0, count: 0 } => 0.0,
            Self { cost: 0, count } => 100.0 * self.count as f64 / count as f64,
            Self { cost, .. } => 100.0 * self.cost as f64 / cost as f64,
        }
    }
}

impl Add for Weight {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        Self {
            cost: self.cost.saturating_add(other.cost),
            count: self.count.saturating_add(other.count),
        }
    }
}

impl AddAssign for Weight {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sub for Weight {
    type Output = Self;

    #[inline]
    fn sub(self, other: Self) -> Self {
        Self {
            cost: self.cost.saturating_sub(other.cost),
            count: self.count.saturating_sub(other.count),
        }
    }
}

impl Sum for Weight {
    fn sum<I: Iterator<Item = Self>>(weights: I) -> Self {
        weights.fold(Self::default(), Add::add)
    }
}
