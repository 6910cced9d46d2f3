// SPDX-License-Identifier: MIT OR Apache-2.0

//! Formats numbers for people to read.

/// Formats a count with separators, as in `1,234,567`.
pub fn number(value: u64) -> String {
    indicatif::HumanCount(value).to_string()
}

/// Formats a percentage, as in `12.3%`. A tiny share is `<0.1%`, so that `0.0%` always means zero.
pub fn percent(value: f64) -> String {
    if value > 0.0 && value < 0.05 {
        return "<0.1%".to_owned();
    }
    format!("{value:.1}%")
}

/// Formats a time, as in `1.23 ms`.
pub fn duration(nanoseconds: u64) -> String {
    scaled(nanoseconds, &[" ns", " us", " ms", " s"])
}

/// Formats a large count briefly, as in `1.23 M`.
pub fn magnitude(value: u64) -> String {
    scaled(value, &["", " k", " M", " G", " T"])
}

/// Formats `value` to three significant digits, in whichever of `units` suits its size. Each unit
/// is 1,000 times the one before it.
fn scaled(value: u64, units: &[&str]) -> String {
    if value == 0 {
        return "0".to_owned();
    }
    let (mut value, mut unit) = (value as f64, 0);
    while value >= 999.5 && unit + 1 < units.len() {
        (value, unit) = (value / 1000.0, unit + 1);
    }
    let decimals = match value {
        _ if unit == 0 => 0,
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    format!("{value:.decimals$}{}", units[unit])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_carries_into_the_next_unit() {
        let times = [0, 999, 1000, 999_499, 999_500, 9_996_000, 7_200_000_000_000].map(duration);
        assert_eq!(
            times,
            [
                "0", "999 ns", "1.00 us", "999 us", "1.00 ms", "10.0 ms", "7200 s"
            ]
        );
        assert_eq!([12, 12_345].map(magnitude), ["12", "12.3 k"]);
        assert_eq!([0, 999, 1_234_567].map(number), ["0", "999", "1,234,567"]);
        assert_eq!([0.0, 0.01, 70.04].map(percent), ["0.0%", "<0.1%", "70.0%"]);
    }
}
