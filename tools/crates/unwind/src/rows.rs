// SPDX-License-Identifier: MIT OR Apache-2.0

//! A list of rules for consecutive ranges of a file, while a table is being put together.

use crate::rule::{Rule, form};
use std::ops::Range;

/// So few rows are put into a long list one by one, which is quicker than a merge.
const FEW_ROWS: usize = 8;

/// Each rule holds from its file offset up to that of the next. The offsets rise, neighbouring rules
/// differ, and there is no rule before the first offset or from the last.
#[derive(Clone, Debug, Default)]
pub struct Rows(pub Vec<(u64, Rule)>);

impl Rows {
    /// Gives `range` its rule. Ranges must come in rising order, and the part of one that overlaps an
    /// earlier range is ignored.
    #[inline]
    pub fn push(&mut self, range: Range<u64>, rule: Rule) {
        let end = self.0.last().map_or(0, |last| last.0);
        let start = range.start.max(end);
        if start >= range.end || rule.form == form::NONE {
            return;
        }
        if start == end {
            self.0.pop();
        }
        if self.0.last().is_none_or(|last| last.1 != rule) {
            self.0.push((start, rule));
        }
        self.0.push((range.end, Rule::default()));
    }

    /// The rule for `offset`, if there is one.
    pub fn at(&self, offset: u64) -> Option<Rule> {
        let after = self.0.partition_point(|row| row.0 <= offset);
        let rule = self.0[..after].last()?.1;
        (rule.form != form::NONE).then_some(rule)
    }

    /// Each range with its rule.
    pub fn ranges(&self) -> impl Iterator<Item = (Range<u64>, Rule)> {
        let pairs = self.0.windows(2).filter(|it| it[0].1.form != form::NONE);
        pairs.map(|it| (it[0].0..it[1].0, it[0].1))
    }

    /// These rules, with `rule` for `range` in place of any others.
    fn with(mut self, (range, rule): (Range<u64>, Rule)) -> Self {
        let after = self.at(range.end).unwrap_or_default();
        let first = self.0.partition_point(|row| row.0 < range.start);
        let end = self.0.partition_point(|row| row.0 <= range.end);
        let before = self.0[..first].last().map(|row| row.1);
        let starts = (before != Some(rule)).then_some((range.start, rule));
        let ends = (after != rule).then_some((range.end, after));
        self.0.splice(first..end, starts.into_iter().chain(ends));
        self
    }

    /// These rules, and those of `below` wherever there are none.
    pub fn over(self, below: Self) -> Self {
        if self.0.is_empty() || below.0.is_empty() {
            return if self.0.is_empty() { below } else { self };
        }
        if self.0.len() <= FEW_ROWS {
            return self.ranges().fold(below, Self::with);
        }
        let mut merged = Self(Vec::with_capacity(self.0.len() + below.0.len()));
        let mut below = below.ranges().peekable();
        for (range, rule) in self.ranges() {
            while let Some((under, rule)) = below.peek().filter(|it| it.0.start < range.start) {
                merged.push(under.start..under.end.min(range.start), *rule);
                if under.end > range.start {
                    break;
                }
                below.next();
            }
            merged.push(range, rule);
        }
        below.for_each(|(range, rule)| merged.push(range, rule));
        merged
    }
}
