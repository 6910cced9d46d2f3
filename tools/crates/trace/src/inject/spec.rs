// SPDX-License-Identifier: MIT OR Apache-2.0

//! Parses the argument of `--itrace`, whose syntax is perf's.

use std::str::FromStr;

const DEFAULT_PERIOD: Period = Period::Nanoseconds(100_000);
const DEFAULT_DEPTH: usize = 64;
const MAX_DEPTH: usize = 1024;

/// Which samples to make from a trace. It is parsed from text such as `i1000il128`, in which each
/// letter sets one field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Spec {
    /// `i`: make an instruction sample in each period.
    pub(crate) period: Option<Period>,
    /// `l`: how many of the latest branches an instruction sample holds.
    pub(crate) depth: Option<usize>,
    /// `b`: a sample for each branch.
    pub(crate) branches: bool,
    /// `c`: a sample for each call.
    pub(crate) calls: bool,
    /// `r`: a sample for each return.
    pub(crate) returns: bool,
    /// `Z`: ignore the trace's timestamps.
    pub(crate) timeless: bool,
}

/// The distance between samples, which is never 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Period {
    Instructions(u64),
    Ticks(u64),
    Nanoseconds(u64),
}

impl Period {
    pub fn is_time(self) -> bool {
        !matches!(self, Self::Instructions(_))
    }

    pub fn number(self) -> u64 {
        let (Self::Instructions(number) | Self::Ticks(number) | Self::Nanoseconds(number)) = self;
        number
    }
}

impl Spec {
    pub(crate) fn has_branch_samples(&self) -> bool {
        self.branches || self.calls || self.returns
    }
}

impl FromStr for Spec {
    type Err = String;

    fn from_str(mut text: &str) -> Result<Self, String> {
        let mut spec = Self::default();
        while let Some(letter) = skip_separators(&mut text).chars().next() {
            text = &text[letter.len_utf8()..];
            match letter {
                'i' => spec.period = Some(period(&mut text)?),
                'l' => spec.depth = Some(depth(&mut text)?),
                'b' => spec.branches = true,
                'c' => spec.calls = true,
                'r' => spec.returns = true,
                'Z' => spec.timeless = true,
                _ => return Err(format!("{letter:?} is not one of i, l, b, c, r and Z")),
            }
        }
        if spec.period.is_none() && (spec.depth.is_some() || !spec.has_branch_samples()) {
            return Err("it has no `i` to make samples; try i1000il128, or b alone".into());
        }
        Ok(spec)
    }
}

fn skip_separators<'a>(text: &mut &'a str) -> &'a str {
    *text = text.trim_start_matches([' ', ',']);
    text
}

/// Takes a decimal number from the front of `text`, if one is there.
fn number(text: &mut &str) -> Result<Option<u64>, String> {
    let whole = skip_separators(text);
    *text = whole.trim_start_matches(|c: char| c.is_ascii_digit());
    let digits = &whole[..whole.len() - text.len()];
    let parsed = (!digits.is_empty()).then(|| digits.parse());
    (parsed.transpose()).map_err(|_| format!("{digits} is too large"))
}

/// Takes the argument of `i`: an optional number and its unit. Only at the end of the text may the
/// unit be left out, and it is then nanoseconds.
fn period(text: &mut &str) -> Result<Period, String> {
    let Some(number) = number(text)? else {
        return Ok(DEFAULT_PERIOD);
    };
    if skip_separators(text).is_empty() {
        return Ok(Period::Nanoseconds(number.max(1)));
    }
    let units = [
        ("i", 1, Period::Instructions as fn(u64) -> Period),
        ("t", 1, Period::Ticks),
        ("ns", 1, Period::Nanoseconds),
        ("us", 1_000, Period::Nanoseconds),
        ("ms", 1_000_000, Period::Nanoseconds),
    ];
    for (unit, scale, period) in units {
        if let Some(rest) = text.strip_prefix(unit) {
            *text = rest;
            let scaled = number.checked_mul(scale);
            let scaled = scaled.ok_or_else(|| format!("{number}{unit} is too large"))?;
            return Ok(period(scaled.max(1)));
        }
    }
    Err(format!(
        "the period {number} needs a unit: i, t, ns, us or ms"
    ))
}

/// Takes the argument of `l`, which is an optional number.
fn depth(text: &mut &str) -> Result<usize, String> {
    match number(text)?.map(usize::try_from) {
        None => Ok(DEFAULT_DEPTH),
        Some(Ok(depth @ 1..=MAX_DEPTH)) => Ok(depth),
        Some(_) => Err(format!("a stack holds 1 to {MAX_DEPTH} branches")),
    }
}

#[cfg(test)]
mod tests {
    use super::{Period::*, Spec};

    #[test]
    fn periods_and_depths_mean_what_they_do_in_perf() {
        for (text, period, depth) in [
            ("i1000il128", Instructions(1000), Some(128)),
            ("i100usl128", Nanoseconds(100_000), Some(128)),
            ("l, i 2 ms", Nanoseconds(2_000_000), Some(64)),
            ("il1024", Nanoseconds(100_000), Some(1024)),
            ("bi5t", Ticks(5), None),
            ("i0ns", Nanoseconds(1), None),
            ("i70", Nanoseconds(70), None),
        ] {
            let spec: Spec = text.parse().unwrap();
            assert_eq!((spec.period, spec.depth), (Some(period), depth), "{text}");
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (text, cause) in [
            ("", "no `i`"),
            ("bl", "no `i`"),
            ("i1000l128", "needs a unit"),
            ("il0", "1 to 1024"),
            ("il1025", "1 to 1024"),
            ("ig", "'g'"),
            ("é", "'é'"),
            ("i99999999999999999999i", "too large"),
            ("i99999999999999999ms", "too large"),
        ] {
            assert!(text.parse::<Spec>().unwrap_err().contains(cause), "{text}");
        }
    }
}
