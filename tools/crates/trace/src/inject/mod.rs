// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns a trace into samples in a new perf.data file, as `perf inject --itrace` does.
//!
//! `spec` parses which samples are wanted, `events` describes them as perf events, and `sampler`
//! takes them from the decoded trace. The result is for tools that read samples but no trace, such
//! as `llvm-profgen`.

mod events;
mod sampler;
mod spec;

pub use spec::Spec;

use crate::etm;
use crate::layout::Layout;
use anyhow::{Context, Result, ensure};
use oxprof_perfdata::{Output, Writer};
use oxprof_symbols::Search;
use sampler::Sampler;
use spec::Period;
use std::path::Path;

/// Writes the records of `input` to `output`, with samples in place of the trace, and returns
/// warnings. With `strip`, the input's own samples and the records about the trace are left out.
///
/// An error about the input names that file. An error of `output` is returned as a bare
/// [`std::io::Error`], so that the caller can name the output.
pub fn inject(
    input: &Path,
    mut spec: Spec,
    strip: bool,
    search: &Search,
    output: &mut dyn Output,
) -> Result<Vec<String>> {
    let name = || input.display().to_string();
    let layout = Layout::open(input).with_context(name)?;
    // Looking for timestamps takes a pass over the trace, so it is done only if they are of use.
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

    let events = events::events(&layout, &spec, clock.is_some(), strip);
    let writer = Writer::new(&layout.perf, events, output);
    let mut sampler = Sampler::new(&layout, spec, strip, clock, writer);
    let decoded = etm::decode(&layout, search, None, &mut sampler);
    // A failed write stops the decoding too, and is then the error to report.
    sampler.writer.finish()?;
    warnings.extend(decoded.with_context(name)?);
    ensure!(
        sampler.samples > 0,
        "{}: the trace gives no samples; give --itrace a shorter period",
        name()
    );
    Ok(warnings)
}
