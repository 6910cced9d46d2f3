// SPDX-License-Identifier: MIT OR Apache-2.0

//! Decides how large a change must be to be more than noise, when a wrong verdict would fail a build or when
//! each side has several runs.
//!
//! With hundreds of rows, some would pass any fixed test by chance. So one chance of a false alarm is shared
//! out among the rows, each getting as much as it has of the cost.

/// The chance that any row of two equal builds is taken to have grown, and the same for the whole.
pub(super) const ROWS_CHANCE: f64 = 0.02;
pub(super) const WHOLE_CHANCE: f64 = 0.005;

/// The number of standard deviations that a normal variable exceeds with this `chance`, which is below a half.
/// This is formula 26.2.22 of Abramowitz and Stegun, whose error is below 0.003.
pub(super) fn deviations(chance: f64) -> f64 {
    let t = (-2.0 * chance.max(1e-12).ln()).sqrt();
    t - (2.30753 + 0.27061 * t) / (1.0 + 0.99229 * t + 0.04481 * t * t)
}

/// The same for Student's distribution, by Wallace's approximation. That errs upwards, most of all for four runs.
fn student(chance: f64, freedom: f64) -> f64 {
    let z = deviations(chance) * (8.0 * freedom + 3.0) / (8.0 * freedom + 1.0);
    (freedom * (z * z / freedom).exp_m1()).sqrt()
}

/// By how much the means of two sets of `runs` differ with no more than this `chance`, if nothing has changed.
/// Returns `None` if there are too few runs to show their spread.
///
/// Runs can agree exactly by luck, so their spread is taken to be at least one `step`, the value of a sample.
pub(super) fn margin(runs: [&[f64]; 2], step: f64, chance: f64) -> Option<f64> {
    let squares = |values: &[f64]| {
        let mean = values.iter().sum::<f64>() / values.len() as f64;
        values
            .iter()
            .map(|value| (value - mean).powi(2))
            .sum::<f64>()
    };
    let [old, new] = runs.map(|it| it.len() as f64);
    let freedom = Some(old + new - 2.0).filter(|&it| it >= 2.0)?;
    let variance = ((squares(runs[0]) + squares(runs[1])) / freedom).max(step * step);
    Some(student(chance, freedom) * (variance * (1.0 / old + 1.0 / new)).sqrt())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quantiles_are_those_of_the_printed_tables() {
        assert!(
            (deviations(0.025) - 1.960).abs() < 0.005 && (deviations(0.001) - 3.090).abs() < 0.005
        );
        for (chance, freedom, printed) in [
            (0.025, 8.0, 2.306),
            (0.001, 8.0, 4.501),
            (0.005, 4.0, 4.604),
            (0.01, 2.0, 6.965),
        ] {
            assert!(
                (1.0..1.1).contains(&(student(chance, freedom) / printed)),
                "{chance} {freedom}"
            );
        }
    }
}
