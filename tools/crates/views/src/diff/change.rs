// SPDX-License-Identifier: MIT OR Apache-2.0

//! Measures a change, and decides whether sampling noise alone could explain it.

use crate::{View, Weight};

/// A change of up to this many standard deviations counts as noise. Two would be too few: a profile
/// has hundreds of functions, and several of them would seem to change in every run.
pub(super) const DEVIATIONS: f64 = 3.0;

/// How the cost of one function, file or program differs between the two profiles.
#[derive(Clone, Copy, Debug)]
pub(super) struct Change {
    /// The old and the new weight.
    pub weights: [Weight; 2],
    /// The old and the new value. These are costs, or percentages if shares are compared.
    pub values: [f64; 2],
    /// The new value minus the old one.
    pub amount: f64,
    /// The largest amount, up or down, that counts as noise.
    pub margin: f64,
    pub noise: bool,
}

impl Change {
    /// Returns the amount as a percentage of the old value, or `None` if the old value is 0.
    pub fn relative(&self) -> Option<f64> {
        (self.values[0] > 0.0).then(|| 100.0 * self.amount / self.values[0])
    }
}

/// Converts the weights of two views to values that can be compared: costs, or shares.
#[derive(Clone, Copy, Debug)]
pub(super) struct Scale<'a> {
    pub views: [View<'a>; 2],
    /// Whether values are shares in per cent, instead of costs.
    pub shares: bool,
    /// How many runs each view has. A cost is the mean of those.
    pub runs: [u32; 2],
}

impl<'a> Scale<'a> {
    pub fn new(views: [View<'a>; 2], shares: bool) -> Self {
        let runs = views.map(|it| it.profile.about.runs.max(1));
        Self {
            views,
            shares,
            runs,
        }
    }

    /// Returns the change of the views as a whole.
    pub fn whole(&self) -> Change {
        self.change([self.views[0].whole, self.views[1].whole])
    }

    /// Measures the change from the old to the new of `weights`.
    ///
    /// Each side's number of samples is taken to have a Poisson distribution. If nothing changed,
    /// both sides estimate the same value, and the variance of each estimate is that value times
    /// the value of one of that side's samples.
    pub fn change(&self, weights: [Weight; 2]) -> Change {
        let factor = |view: &View<'_>| self.shares.then(|| 100.0 / view.base.cost.max(1) as f64);
        let factors = [0, 1]
            .map(|side| factor(&self.views[side]).unwrap_or(1.0 / f64::from(self.runs[side])));
        let values = [0, 1].map(|side| weights[side].cost as f64 * factors[side]);
        // The value of one sample. A side without samples here takes the mean of its whole view.
        let [old, new] = [0, 1].map(|side| {
            let here = Some(weights[side]).filter(|weight| weight.count > 0);
            let known = here.unwrap_or(self.views[side].whole);
            factors[side] * known.cost as f64 / known.count.max(1) as f64
        });
        // With n₀ and n₁ samples, the best estimate of the common value is (n₀ + n₁) / (1/old +
        // 1/new). The variance of the difference is that times (old + new).
        let variance = (weights[0].count as f64 + weights[1].count as f64) * old * new;
        let exact = self.views[0].is_exact();
        let margin = DEVIATIONS * if exact { 0.0 } else { variance.sqrt() };
        let amount = values[1] - values[0];
        Change {
            weights,
            values,
            amount,
            margin,
            noise: !exact && amount.abs() <= margin,
        }
    }

    /// Returns the size of `change` as a percentage of the larger of the two views.
    pub fn percent(&self, change: &Change) -> f64 {
        let [old, new] = self.whole().values;
        100.0 * change.amount.abs() / old.max(new).max(f64::MIN_POSITIVE)
    }
}
