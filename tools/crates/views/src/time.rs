// SPDX-License-Identifier: MIT OR Apache-2.0

//! Cuts a run into equal slices of time, and shares a long wait out among them.
//!
//! All times are in nanoseconds since the start of the run.

use crate::Weight;
use std::ops::Range;

/// The width of the narrowest slice, and the unit in which the start of a slice is kept.
pub(crate) const MILLISECOND: u64 = 1_000_000;

/// The width of the slices of a run whose length is not known yet.
///
/// The width goes through 1, 5, 10, 50 ms and so on as the run grows. Each is a multiple of those
/// before it, so what has been summed by narrower slices can be summed again by wider ones.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slicing {
    pub width: u64,
    most: u64,
}

impl Slicing {
    /// A slicing that never has more than `most` slices.
    pub fn new(most: u64) -> Self {
        let width = MILLISECOND;
        Self { width, most }
    }

    /// Widens the slices until they reach beyond `time`. Returns whether they have changed.
    #[inline]
    pub fn cover(&mut self, time: u64) -> bool {
        let old = self.width;
        while (self.width.checked_mul(self.most)).is_some_and(|end| end <= time) {
            let is_power = self.width == 10u64.pow(self.width.ilog10());
            self.width *= if is_power { 5 } else { 2 };
        }
        self.width != old
    }

    /// The start, in milliseconds, of the slice that holds the time `milliseconds`.
    pub fn start_of(self, milliseconds: u32) -> u32 {
        milliseconds - (u64::from(milliseconds) % (self.width / MILLISECOND)) as u32
    }

    /// The times of the slice that starts at `milliseconds`.
    pub fn range(self, milliseconds: u32) -> Range<u64> {
        let start = u64::from(milliseconds) * MILLISECOND;
        start..start.saturating_add(self.width)
    }

    /// The parts of `span` in each slice, with the start of that slice in milliseconds.
    pub fn split(self, span: Span) -> impl Iterator<Item = (u32, Span)> {
        let indexes = span.start / self.width..=span.last() / self.width;
        indexes.filter_map(move |index| {
            let start = index * self.width;
            let part = span.clip(&(start..start.saturating_add(self.width)))?;
            Some((u32::try_from(start / MILLISECOND).unwrap_or(u32::MAX), part))
        })
    }
}

/// A weight that is spread evenly over some time, or that lies at one moment if the length is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub start: u64,
    pub length: u64,
    pub weight: Weight,
}

impl Span {
    /// The last moment that the span covers.
    #[inline]
    pub fn last(self) -> u64 {
        self.start.saturating_add(self.length.saturating_sub(1))
    }

    /// The part that lies in `range`. The parts in neighbouring ranges add up exactly.
    pub fn clip(self, range: &Range<u64>) -> Option<Self> {
        if range.contains(&self.start) && range.contains(&self.last()) {
            return Some(self);
        }
        let offset = |time: u64| time.saturating_sub(self.start).min(self.length);
        let (from, to) = (offset(range.start), offset(range.end));
        let share = |whole: u64| {
            let upto = |at| (u128::from(whole) * u128::from(at)).div_ceil(self.length.into());
            (upto(to) - upto(from)) as u64
        };
        (from < to).then(|| Self {
            start: self.start + from,
            length: to - from,
            weight: Weight {
                cost: share(self.weight.cost),
                count: share(self.weight.count),
            },
        })
    }
}

/// Writes a range as the option `--time` takes it, as in `1.2..1.65`.
pub(crate) fn spell(range: &Range<u64>) -> String {
    format!("{}..{}", range.start as f64 / 1e9, range.end as f64 / 1e9)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn widths_are_round_and_divide_each_other() {
        let mut slicing = Slicing::new(60);
        let widths = [59, 60, 300, 600, 4000].map(|time| {
            slicing.cover(time * MILLISECOND);
            slicing.width / MILLISECOND
        });
        assert_eq!(widths, [1, 5, 10, 50, 100]);
        assert!(slicing.cover(u64::MAX) && u64::MAX / slicing.width < 60);
    }

    #[test]
    fn the_parts_of_a_wait_add_up() {
        let weight = Weight {
            cost: 14 * MILLISECOND,
            count: 7,
        };
        let (start, length) = (3 * MILLISECOND, weight.cost);
        let mut slicing = Slicing::new(4);
        slicing.cover(start + length);
        let parts = slicing.split(Span {
            start,
            length,
            weight,
        });
        let parts = parts.map(|(at, it)| (at, it.weight.cost / MILLISECOND, it.weight.count));
        let expected = [(0, 2, 1), (5, 5, 3), (10, 5, 2), (15, 2, 1)];
        assert_eq!(Vec::from_iter(parts), expected);
    }
}
