// SPDX-License-Identifier: MIT OR Apache-2.0

//! Shows how a run went over time: as a strip of its activity, and by pointing out a stretch that is
//! unlike the rest.

use crate::View;
use crate::report::summary::wall_time;
use crate::text::duration;
use crate::time::{self, MILLISECOND, Slicing, Span};
use crate::waits::Site;

use oxprof_profile::{EventId, LocationId, Profile, Sample, StackId, ThreadState, Unit};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// The most slices of a run. It has at least a fifth as many.
const SLICES: u64 = 250;
/// A run with fewer slices or samples than these has no shape worth showing.
const FEW_SLICES: usize = 20;
const FEW_SAMPLES: u64 = 100;
/// The most columns of a strip.
const COLUMNS: usize = 50;
/// The most functions and waits whose courses are searched for a stretch.
const CANDIDATES: usize = 32;

/// What some samples were doing, as far as that can be known before they have names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Doing {
    Running(LocationId),
    Waiting(StackId),
}

/// The same, by names.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Subject {
    /// Running, in any code.
    Work,
    Routine(u32),
    Wait(Site),
}

/// The cost of each activity in each slice of a run.
#[derive(Clone, Debug)]
pub(crate) struct Activity {
    slicing: Slicing,
    /// The key has the start of the slice, in milliseconds.
    costs: FxHashMap<(EventId, u32, Doing), u64>,
}

impl Activity {
    pub fn new() -> Self {
        let (slicing, costs) = (Slicing::new(SLICES), FxHashMap::default());
        Self { slicing, costs }
    }

    /// Adds `span`, which is the time and the weight of `sample`.
    pub fn add(&mut self, profile: &Profile, sample: &Sample<'_>, span: Span) {
        if self.slicing.cover(span.last()) {
            for ((event, start, doing), cost) in std::mem::take(&mut self.costs) {
                self.add_cost((event, self.slicing.start_of(start), doing), cost);
            }
        }
        let doing = match sample.state {
            ThreadState::Running => Doing::Running(profile.stacks.location(sample.stack)),
            ThreadState::Runnable => return,
            _ => Doing::Waiting(sample.stack),
        };
        for (start, part) in self.slicing.split(span) {
            self.add_cost((sample.event, start, doing), part.weight.cost);
        }
    }

    fn add_cost(&mut self, key: (EventId, u32, Doing), cost: u64) {
        let sum = self.costs.entry(key).or_default();
        *sum = sum.saturating_add(cost);
    }

    pub fn bytes(&self) -> usize {
        64 * self.costs.len()
    }
}

/// The cost of one event in each whole slice of its run.
pub(crate) struct Course<'a> {
    view: View<'a>,
    width: u64,
    work: Vec<f64>,
    /// The same for the costliest functions and waits.
    parts: Vec<(Subject, Vec<f64>)>,
}

impl<'a> Course<'a> {
    /// Returns `None` if the view's tally has kept no activity, or the run is too short.
    pub fn of(view: &View<'a>) -> Option<Self> {
        let activity = view.tally.activity.as_ref()?;
        let (profile, mut slicing) = (view.profile, activity.slicing);
        let length = wall_time(profile)?;
        slicing.cover(length - 1);
        let (width, slices) = (slicing.width, (length / slicing.width) as usize);
        if slices < FEW_SLICES || view.whole.count < FEW_SAMPLES || view.is_exact() {
            return None;
        }
        let (mut subjects, mut totals) = (FxHashMap::default(), FxHashMap::<_, f64>::default());
        let (mut work, mut costs) = (vec![0.0; slices], Vec::new());
        for (&(event, start, doing), &cost) in &activity.costs {
            let slice = (u64::from(start) * MILLISECOND / width) as usize;
            if event != view.event_id || slice >= slices {
                continue;
            }
            let subject = *subjects.entry(doing).or_insert_with(|| match doing {
                Doing::Running(at) => Subject::Routine(view.code.outer_routine(at)),
                Doing::Waiting(stack) => Subject::Wait(Site::of(profile, view.code, stack)),
            });
            if let Doing::Running(_) = doing {
                work[slice] += cost as f64;
            }
            *totals.entry(subject).or_default() += cost as f64;
            costs.push((subject, slice, cost as f64));
        }
        let mut totals = Vec::from_iter(totals);
        totals.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
        let costliest = totals.iter().take(CANDIDATES);
        let mut parts = Vec::from_iter(costliest.map(|it| (it.0, vec![0.0; slices])));
        for (subject, slice, cost) in costs {
            if let Some((_, course)) = parts.iter_mut().find(|it| it.0 == subject) {
                course[slice] += cost;
            }
        }
        Some(Self {
            view: *view,
            width,
            work,
            parts,
        })
    }

    /// Draws the running cost over time, as in `0 ▇▇▁·▇▇ 2.10 s, up to 1.9 CPUs busy`. Returns `None` if
    /// nothing ran.
    pub fn strip(&self) -> Option<String> {
        const BARS: [char; 9] = ['·', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
        let columns = self.work.chunks(self.work.len().div_ceil(COLUMNS));
        let levels = Vec::from_iter(columns.map(mean));
        let peak = levels
            .iter()
            .copied()
            .reduce(f64::max)
            .filter(|&it| it > 0.0)?;
        let bar = |level: &f64| BARS[((level / peak * 8.0).ceil() as usize).min(8)];
        let bars = String::from_iter(levels.iter().map(bar));
        let mut text = format!("0 {bars} {}", duration(self.width * self.work.len() as u64));
        if self.view.event.unit == Unit::Nanoseconds {
            text += &format!(", up to {:.1} CPUs busy", peak / self.width as f64);
        }
        Some(text)
    }

    /// Points out the stretch that differs most clearly from the rest of the run, if one differs sharply.
    pub fn hint(&self) -> Option<String> {
        let whole = self.view.unfiltered;
        let (sample, usual) = (whole.cost as f64 / whole.count as f64, mean(&self.work));
        let parts = self
            .parts
            .iter()
            .map(|(subject, course)| (*subject, course));
        let found = parts.chain([(Subject::Work, &self.work)]);
        let found = found.filter_map(|(subject, course)| {
            let stretch = Stretch::find(course)?;
            // The higher level must matter: as half a waiting thread, or as a part of the usual work.
            let least = match subject {
                Subject::Wait(_) => self.width as f64 / 2.0,
                _ => usual / 4.0,
            };
            stretch
                .is_sharp(least, sample)
                .then_some((stretch, subject))
        });
        let (stretch, subject) = found.max_by(|a, b| a.0.clarity.total_cmp(&b.0.clarity))?;
        let (code, slices) = (self.view.code, &stretch.slices);
        let more = if stretch.inside > stretch.outside {
            "more"
        } else {
            "less"
        };
        let what = match subject {
            Subject::Work => "running".to_owned(),
            Subject::Routine(routine) => format!("time in {}", code.routine(routine).name),
            Subject::Wait(site) => format!("waiting in {}", site.name(code)),
        };
        let times = slices.start as u64 * self.width..slices.end as u64 * self.width;
        let (length, option) = (duration(times.end - times.start), time::spell(&times));
        Some(format!(
            "{length} of the run are unlike the rest, with far {more} {what}: see --time {option}"
        ))
    }
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// The slices in which a course is most unlike what it is elsewhere.
#[derive(Debug)]
struct Stretch {
    slices: Range<usize>,
    /// The mean cost of a slice in the stretch, and of one outside it.
    inside: f64,
    outside: f64,
    /// The share of the course's variance that the difference between those two explains.
    clarity: f64,
}

impl Stretch {
    /// Finds the stretch of at least two slices, and at most half of them, with the greatest clarity.
    fn find(course: &[f64]) -> Option<Self> {
        let (all, total) = (course.len(), course.iter().sum::<f64>());
        let variance: f64 = (course.iter().map(|it| (it - total / all as f64).powi(2))).sum();
        let mut best: Option<Self> = None;
        for start in (0..all).filter(|_| variance > 0.0) {
            let mut sum = course[start];
            for end in start + 2..=all.min(start + all / 2) {
                sum += course[end - 1];
                let (len, rest) = ((end - start) as f64, (all - (end - start)) as f64);
                let (inside, outside) = (sum / len, (total - sum) / rest);
                let clarity = (inside - outside).powi(2) * len * rest / all as f64 / variance;
                if best.as_ref().is_none_or(|best| clarity > best.clarity) {
                    best = Some(Self {
                        slices: start..end,
                        inside,
                        outside,
                        clarity,
                    });
                }
            }
        }
        // Every program is different while it starts and while it ends.
        let is_edge = |it: &Range<usize>| (it.start == 0 || it.end == all) && it.len() < all / 10;
        best.filter(|best| !is_edge(&best.slices))
    }

    /// Whether the stretch explains most of the course, one level is four times the other and at least
    /// `least`, and the difference is too many samples of the cost `sample` to be chance.
    fn is_sharp(&self, least: f64, sample: f64) -> bool {
        let (low, high) = (self.inside.min(self.outside), self.inside.max(self.outside));
        let samples = (high - low) * self.slices.len() as f64 / sample;
        self.clarity >= 0.6 && high >= least.max(4.0 * low) && samples >= 30.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sharp(course: impl Fn(usize) -> f64) -> Option<Range<usize>> {
        let noise = |slice: usize| (slice * 7 % 5) as f64;
        let course = Vec::from_iter((0..100).map(|it| course(it) + noise(it)));
        let stretch = Stretch::find(&course).filter(|it| it.is_sharp(0.0, 1.0));
        stretch.map(|it| it.slices)
    }

    #[test]
    fn one_gap_or_burst_is_found_but_no_rhythm_start_or_noise() {
        let level = |is_high| if is_high { 50.0 } else { 0.0 };
        assert_eq!(sharp(|it| level(!(40..48).contains(&it))), Some(40..48));
        assert_eq!(sharp(|it| level(it >= 70)), Some(70..100));
        assert_eq!(sharp(|it| level(it % 20 < 10)), None);
        assert_eq!(sharp(|it| level(it >= 3)), None);
        assert_eq!(sharp(|_| 20.0), None);
    }
}
