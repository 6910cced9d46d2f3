// SPDX-License-Identifier: MIT OR Apache-2.0

//! The measure that every view sums.

use std::iter::Sum;
use std::ops::{Add, AddAssign};

/// Some samples, or calls, and what they cost. Sums saturate, as an input may hold any number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Weight {
    /// In the event's unit. It comes first, so that it decides the order.
    pub cost: u64,
    /// How many samples or calls.
    pub count: u64,
}

impl Weight {
    /// Whether there is nothing in it.
    pub fn is_zero(self) -> bool {
        self == Self::default()
    }

    /// Its share of `whole`, in per cent: of the cost, or of the count where no cost is known.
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

impl Sum for Weight {
    fn sum<I: Iterator<Item = Self>>(weights: I) -> Self {
        weights.fold(Self::default(), Add::add)
    }
}
