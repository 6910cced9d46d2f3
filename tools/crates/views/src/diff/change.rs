// SPDX-License-Identifier: MIT OR Apache-2.0

//! The size of a change, and whether sampling alone could explain it.

use crate::{View, Weight};

/// A change within this many standard deviations is noise. A profile has hundreds of functions, and
/// at two, several of them would seem to change in every run.
const DEVIATIONS: f64 = 3.0;

#[derive(Clone, Copy, Debug)]
pub(super) struct Change {
    /// Old and new.
    pub weights: [Weight; 2],
    /// The old and new cost, or share in per cent.
    pub values: [f64; 2],
    /// The new value less the old.
    pub amount: f64,
    /// The largest amount that is noise.
    pub margin: f64,
    pub noise: bool,
}

impl Change {
    /// The amount in per cent of the old value, if there was one.
    pub fn relative(&self) -> Option<f64> {
        (self.values[0] > 0.0).then(|| 100.0 * self.amount / self.values[0])
    }
}

/// How the weights of two profiles are compared.
#[derive(Clone, Copy, Debug)]
pub(super) struct Scale {
    wholes: [Weight; 2],
    /// For each side, the value of a unit of cost.
    pub factors: [f64; 2],
    exact: bool,
}

impl Scale {
    pub fn new(views: &[View<'_>; 2], shares: bool) -> Self {
        Self {
            wholes: views.map(|view| view.whole),
            factors: views.map(|view| {
                if shares {
                    100.0 / view.base.cost.max(1) as f64
                } else {
                    1.0
                }
            }),
            exact: views[0].is_exact(),
        }
    }

    pub fn whole(&self) -> Change {
        self.change(self.wholes)
    }

    /// Takes each side's count to be Poisson. If nothing changed, both sides estimate one value, and
    /// the variance of each is that value times what one of its samples is worth.
    pub fn change(&self, weights: [Weight; 2]) -> Change {
        let values = [0, 1].map(|side| weights[side].cost as f64 * self.factors[side]);
        let [old, new] = [0, 1].map(|side| {
            let known = if weights[side].count > 0 {
                weights[side]
            } else {
                self.wholes[side]
            };
            self.factors[side] * known.cost as f64 / known.count.max(1) as f64
        });
        // The pooled value is (n₀ + n₁) / (1/old + 1/new), so the variance comes to this.
        let variance = (weights[0].count as f64 + weights[1].count as f64) * old * new;
        let margin = if self.exact {
            0.0
        } else {
            DEVIATIONS * variance.sqrt()
        };
        let amount = values[1] - values[0];
        Change {
            weights,
            values,
            amount,
            margin,
            noise: !self.exact && amount.abs() <= margin,
        }
    }

    /// The size of `change` in per cent of the larger whole.
    pub fn percent(&self, change: &Change) -> f64 {
        let [old, new] = self.whole().values;
        100.0 * change.amount.abs() / old.max(new).max(f64::MIN_POSITIVE)
    }
}
