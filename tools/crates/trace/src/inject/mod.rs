// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns a trace into samples, in a perf.data file.

mod sampler;
mod spec;
mod writer;

pub use spec::Spec;

use crate::etm;
use crate::layout::{self, Layout};
use anyhow::{Context, Result, ensure};
use oxprof_symbols::Search;
use sampler::Sampler;
use spec::Period;
use std::io::{Seek, Write};
use std::path::Path;
use writer::Writer;

/// Where a perf.data file can be written. Its header is filled in last.
pub trait Output: Write + Seek {}

impl<T: Write + Seek> Output for T {}

/// Writes the records of `input` to `output`, with samples in place of the trace. With `strip`,
/// other samples and the records about the trace are left out. Returns warnings.
///
/// An error that is an [`std::io::Error`] without context comes from `output`.
pub fn inject(
    input: &Path,
    mut spec: Spec,
    strip: bool,
    search: &Search,
    output: &mut dyn Output,
) -> Result<Vec<String>> {
    let name = || input.display().to_string();
    let layout = layout::open(input).and_then(|perf| Layout::new(perf, input));
    let layout = layout.with_context(name)?;
    let timed = !spec.timeless
        && (layout.shared_clock().is_some() || spec.period.is_some_and(Period::is_time))
        && etm::has_timestamps(&layout).with_context(name)?;
    let clock = layout.shared_clock().filter(|_| timed);
    let mut warnings = Vec::new();
    match spec.period {
        Some(period) if period.is_time() && !timed => {
            let number = period.number();
            spec.period = Some(Period::Instructions(number));
            warnings.extend((!spec.timeless).then(|| {
                format!(
                    "the trace has no timestamps, so the period is taken as {number} \
                     instructions, as perf takes it; record with cs_etm/timestamp/u, or say i{number}i"
                )
            }));
        }
        Some(Period::Nanoseconds(_)) if clock.is_none() => warnings.push(
            "the file does not give the rate of the trace's timestamps, so a tick is taken as a \
             nanosecond; give the period in ticks (t) or instructions (i)"
                .into(),
        ),
        _ => {}
    }

    let mut writer = Writer::new(&layout, &spec, clock.is_some(), strip, output);
    let mut sampler = Sampler::new(spec, clock, layout.units.len(), &mut writer);
    let decoded = etm::decode(&layout, search, None, &mut sampler);
    let samples = writer.finish()?;
    warnings.extend(decoded.with_context(name)?);
    ensure!(
        samples > 0,
        "{}: the trace gives no samples; give --itrace a shorter period",
        name()
    );
    Ok(warnings)
}
