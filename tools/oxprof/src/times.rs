// SPDX-License-Identifier: MIT OR Apache-2.0

//! The values of `--time`: ranges of time since the start of a run, of times of day, or of dates.

use anyhow::{Result, ensure};
use jiff::civil::{Date, DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{Timestamp, Zoned};
use std::ops::Range;

/// One end of a range, as it was typed.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Moment {
    /// So many nanoseconds after the start of the run.
    Offset(u64),
    /// In the local time zone.
    TimeOfDay(Time),
    Local(DateTime),
    Exact(Timestamp),
}

impl Moment {
    fn parse(text: &str) -> Result<Option<Self>, String> {
        let text = text.trim();
        let seconds = text
            .parse()
            .ok()
            .filter(|&it: &f64| it >= 0.0)
            .map(|it| (it * 1e9).round() as u64);
        let length = || {
            Some(
                u64::try_from(humantime::parse_duration(text).ok()?.as_nanos()).unwrap_or(u64::MAX),
            )
        };
        // People leave out the first zero of an hour.
        let padded = if text.find(':') == Some(1) {
            format!("0{text}")
        } else {
            text.into()
        };
        let moment = (seconds.or_else(length).map(Self::Offset))
            .or_else(|| text.parse().ok().map(Self::Exact))
            .or_else(|| text.parse().ok().map(Self::Local))
            .or_else(|| padded.parse().ok().map(Self::TimeOfDay));
        match moment {
            None if !text.is_empty() => Err(format!(
                "`{text}` is not a time such as 1.5s, 14:05 or 2026-03-01 14:05"
            )),
            moment => Ok(moment),
        }
    }
}

/// A part of a run. Either end may be open.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TimeRange(Option<Moment>, Option<Moment>);

impl std::str::FromStr for TimeRange {
    type Err = String;

    /// Parses `FROM..TO`, or a date for that whole day.
    fn from_str(text: &str) -> Result<Self, String> {
        let day = text
            .trim()
            .parse::<Date>()
            .ok()
            .filter(|_| !text.contains(':'));
        if let Some((day, next)) = day.and_then(|day| Some((day, day.tomorrow().ok()?))) {
            return Ok(Self(
                Some(Moment::Local(day.into())),
                Some(Moment::Local(next.into())),
            ));
        }
        let (from, to) = text
            .split_once("..")
            .ok_or("expected FROM..TO, as in 1.5s..3s or 14:05..14:10")?;
        let range = Self(Moment::parse(from)?, Moment::parse(to)?);
        if !range.needs_dates() {
            range
                .resolve(0..0, &TimeZone::UTC)
                .map_err(|error| error.to_string())?;
        }
        Ok(range)
    }
}

impl TimeRange {
    /// Whether [`Self::resolve`] must be told when the run was.
    pub fn needs_dates(&self) -> bool {
        [self.0, self.1]
            .into_iter()
            .flatten()
            .any(|it| !matches!(it, Moment::Offset(_)))
    }

    /// The nanoseconds since the start of a run, which lasted for these `dates` in nanoseconds since the epoch.
    ///
    /// A time of day at the start is the latest such time in or before the run. One at the end is the first after
    /// the start.
    pub fn resolve(&self, dates: Range<u64>, zone: &TimeZone) -> Result<Range<u64>> {
        ensure!(
            dates.start > 0 || !self.needs_dates(),
            "the input does not say when it was made; give --time in seconds"
        );
        let zoned = |nanoseconds: u64| {
            Ok::<_, jiff::Error>(
                Timestamp::from_nanosecond(nanoseconds.into())?.to_zoned(zone.clone()),
            )
        };
        let offset = |time: Zoned| {
            (time.timestamp().as_nanosecond() - i128::from(dates.start)).clamp(0, u64::MAX.into())
                as u64
        };
        let last = zoned(dates.end)?;
        let date = |moment, after: Option<&Zoned>| -> Result<Zoned> {
            Ok(match moment {
                Moment::Offset(offset) => zoned(dates.start.saturating_add(offset))?,
                Moment::Exact(time) => time.to_zoned(zone.clone()),
                Moment::Local(time) => time.to_zoned(zone.clone())?,
                Moment::TimeOfDay(time) => {
                    let same_day = after.unwrap_or(&last).with().time(time).build()?;
                    match after {
                        Some(start) if same_day <= *start => same_day.tomorrow()?,
                        None if same_day > last => same_day.yesterday()?,
                        _ => same_day,
                    }
                }
            })
        };
        let from = self.0.map(|it| date(it, None)).transpose()?;
        let to = self.1.map(|it| date(it, from.as_ref())).transpose()?;
        ensure!(
            from.is_none() || to.is_none() || from < to,
            "the range must end after it begins"
        );
        let range = from.map_or(0, offset)..to.map_or(u64::MAX, offset);
        ensure!(
            !self.needs_dates() || (!range.is_empty() && range.start <= dates.end - dates.start),
            "the input covers {} to {}; give --time a part of that",
            zoned(dates.start)?.strftime("%F %T"),
            last.strftime("%F %T %Z")
        );
        ensure!(!range.is_empty(), "the range must end after it begins");
        Ok(range)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The range in minutes, for a run from 22:00 on 1 March 2026 to 02:00, two hours east of Greenwich.
    fn minutes(text: &str) -> Option<Range<f64>> {
        let zone = TimeZone::fixed(jiff::tz::offset(2));
        let dates = [1_772_395_200, 1_772_409_600].map(|seconds: u64| seconds * 1_000_000_000);
        let range = text
            .parse::<TimeRange>()
            .ok()?
            .resolve(dates[0]..dates[1], &zone)
            .ok()?;
        let [start, end] = [range.start, range.end].map(|it| (it as f64 / 6e10).min(1e6));
        Some(start..end)
    }

    #[test]
    fn offsets_take_units_fractions_and_open_ends() {
        assert_eq!(
            ["1.5s..3", "..600ms", "1m.."].map(minutes),
            [0.025..0.05, 0.0..0.01, 1.0..1e6].map(Some)
        );
        for bad in ["3..1", "1", "-1..2", "x..", "nan..1", "..0"] {
            assert!(bad.parse::<TimeRange>().is_err(), "{bad}");
        }
    }

    #[test]
    fn times_of_day_and_dates_are_local_and_cross_midnight() {
        for (text, range) in [
            ("22:30..23:00", 30.0..60.0),
            ("23:50..0:10", 110.0..130.0),
            ("1:00:30..", 180.5..1e6),
            ("21:00..22:05", 0.0..5.0),
            ("2026-03-02", 120.0..1560.0),
            ("2026-03-01 23:00..23:30", 60.0..90.0),
            ("2026-03-01T21:00:00Z..2026-03-02T00:00+02:00", 60.0..120.0),
        ] {
            assert_eq!(minutes(text), Some(range), "{text}");
        }
        assert_eq!(
            ["12:00..13:00", "2026-03-05", "25:00.."].map(minutes),
            [None, None, None]
        );
    }
}
