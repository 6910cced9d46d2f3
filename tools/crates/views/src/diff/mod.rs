// SPDX-License-Identifier: MIT OR Apache-2.0

//! Compares two profiles, and shows what grew and what shrank.
//!
//! [`compare`] pairs the events of the old and the new profile. For each pair, `matching` finds
//! out which files and functions are the same, and `change` tells real changes from sampling
//! noise. [`write()`] then prints tables or JSON. Throughout this module, an array of two holds the
//! old value and then the new one, and an index into such an array is called a side.

mod change;
mod flame;
mod gate;
mod matching;
mod print;
mod renamed;
mod spread;

pub use gate::regressions;

use crate::code::Frame;
use crate::filter::Unmatched;
use crate::report::trim;
use crate::text::Printer;
use crate::{Analysis, Grouping, Key, Order, View, Weight, flat};
use anyhow::{Result, bail};
use change::{Change, Scale};
use matching::{Item, Matching};
use oxprof_profile::{Id, Unit};
use rustc_hash::FxHashMap;
use std::io::Write;

/// What the rows of a comparison stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum By {
    /// Functions.
    Function,
    /// Program files, libraries and kernel modules.
    File,
    /// Programs, each of which is all the processes that have one name.
    Program,
    /// What the threads were doing.
    State,
}

/// Describes a comparison.
#[derive(Clone, Debug)]
pub struct Settings {
    /// What to compare.
    pub by: By,
    /// Whether to compare the cost with callees, instead of the cost in the code itself.
    pub total: bool,
    /// Whether to compare each profile's shares, instead of its costs.
    pub shares: bool,
    /// The least change to show, in per cent of the larger profile. The default is 0.1 for tables
    /// and 0 for JSON.
    pub threshold: Option<f64>,
    /// The most rows to show. The default is 30 for tables and all for JSON.
    pub limit: Option<usize>,
    /// Whether to write one JSON object instead of tables.
    pub json: bool,
    /// Whether to write Markdown instead.
    pub markdown: bool,
    /// The growth, in per cent, beyond which a change is a [regression](regressions).
    pub fail_above: Option<f64>,
}

/// One event in an old and a new profile, with their code matched up.
#[derive(Debug)]
pub struct Comparison<'a> {
    views: [View<'a>; 2],
    matching: Matching,
}

/// Pairs the events of two profiles, and fails if there is no pair.
///
/// Events are paired by name first. Any that are left and measure time are then paired whatever
/// their names, so that `timer` can be compared with `cpu-clock`. `tell` is called with a message
/// for each event that has no partner.
pub fn compare<'a>(
    old: &'a Analysis<'_>,
    new: &'a Analysis<'_>,
    tell: &dyn Fn(&str),
) -> Result<Vec<Comparison<'a>>> {
    let in_neither = |it: &&Unmatched| new.unmatched.iter().any(|other| other.value == it.value);
    if let Some(unmatched) = old.unmatched.iter().find(in_neither) {
        bail!("{}", unmatched.error);
    }
    let counted = |it: &Analysis<'_>, side: &'static str| match it.all_views().next() {
        Some(view) => Ok(view.counted.name()),
        None => Err(it.why_empty().context(side)),
    };
    let (before, after) = (counted(old, "OLD")?, counted(new, "NEW")?);
    if before != after {
        bail!("one profile counts {before} and the other {after}; make both in the same way");
    }
    if old.views().chain(new.views()).next().is_none() {
        return Err(new.why_empty());
    }
    let mut left = [old, new].map(|analysis| Vec::from_iter(analysis.all_views()));
    let mut pairs = Vec::new();
    for by_name in [true, false] {
        let [olds, news] = &mut left;
        olds.retain(|&old| {
            let is_like = |new: &View<'_>| {
                let is_clock = old.event.unit == Unit::Nanoseconds;
                new.event.unit == old.event.unit
                    && (new.event.name == old.event.name || (is_clock && !by_name))
            };
            let partner = news.iter().position(is_like);
            pairs.extend(partner.map(|index| [old, news.remove(index)]));
            partner.is_none()
        });
    }
    if pairs.is_empty() {
        let names =
            |views: Vec<View>| Vec::from_iter(views.iter().map(|it| &*it.event.name)).join(", ");
        let [old, new] = left.map(names);
        bail!("one profile has {old} and the other {new}; record both with the same -e");
    }
    for (side, views) in ["OLD", "NEW"].iter().zip(left) {
        for name in views.iter().map(|view| &view.event.name) {
            tell(&format!(
                "only {side} has {name}, so it is left out; record both with the same -e"
            ));
        }
    }
    let comparison = |views| Comparison {
        matching: Matching::new(&views),
        views,
    };
    Ok(pairs.into_iter().map(comparison).collect())
}

/// Writes the changes as one table for each event, or as JSON.
pub fn write(comparisons: &[Comparison], settings: &Settings, printer: &mut Printer) -> Result<()> {
    let unknown = |it: &Comparison| !it.views[0].knows_totals(Grouping::new(&[Key::File]));
    if settings.total && settings.by == By::File && comparisons.iter().any(unknown) {
        bail!("call arcs have totals only for functions; leave out --total or --by");
    }
    if settings.json {
        return Ok(print::json(comparisons, settings, printer)?);
    }
    if settings.markdown {
        return Ok(gate::markdown(comparisons, settings, printer.out)?);
    }
    Ok(print::text(comparisons, settings, printer)?)
}

/// The change of one function, file or program.
struct Row {
    item: Item,
    change: Change,
}

impl Comparison<'_> {
    /// Writes a flame graph whose colours show the changes.
    pub fn write_flame_graph(&self, settings: &Settings, out: &mut dyn Write) -> Result<()> {
        self.views[0].need_stacks("a flame graph")?;
        Ok(flame::write(self, settings, out)?)
    }

    /// Returns the rows to show, and the number of rows that are hidden. Real changes come before
    /// noise, and larger changes before smaller ones.
    fn rows(&self, settings: &Settings) -> (Vec<Row>, usize) {
        let scale = Scale::new(self.views, settings.shares);
        let sums = match settings.by {
            By::Program => self.sum_tasks(Key::Program),
            By::State => self.sum_tasks(Key::State),
            By::File => self.sum_code(Key::File, settings.total),
            By::Function => self.sum_code(Key::Function, settings.total),
        };
        let cost = |runs: &Runs| runs.iter().flatten().map(|it| it.cost as f64).sum::<f64>();
        let all: f64 = sums.iter().map(|it| cost(&it.1)).sum();
        let bases = self.sum_runs();
        let row = |(item, runs): (Item, Runs)| {
            let chance = spread::ROWS_CHANCE * cost(&runs) / all;
            let change = judge(&scale, &runs, &bases, chance, settings);
            Row { item, change }
        };
        let mut rows: Vec<Row> = sums.into_iter().map(row).collect();
        let json = settings.json;
        let least = settings.threshold.unwrap_or(if json { 0.0 } else { 0.1 });
        let limit = settings.limit.unwrap_or(if json { usize::MAX } else { 30 });
        let mut hidden = trim(&mut rows, usize::MAX, |Row { change, .. }| {
            // A change in the number of calls is shown however small the change in cost is.
            let [old, new] = change.weights.map(|weight| weight.count);
            scale.percent(change) >= least || (self.views[0].counts_calls() && old != new)
        });
        rows.sort_by(|a, b| {
            (a.change.noise.cmp(&b.change.noise))
                .then(b.change.amount.abs().total_cmp(&a.change.amount.abs()))
                .then_with(|| (&a.item.name, &a.item.file).cmp(&(&b.item.name, &b.item.file)))
        });
        hidden += trim(&mut rows, limit, |_| true);
        (rows, hidden)
    }

    /// The change of the whole, which is always one of cost.
    fn whole(&self, settings: &Settings) -> Change {
        let runs = self.sum_runs();
        judge(
            &Scale::new(self.views, false),
            &runs,
            &runs,
            spread::WHOLE_CHANCE,
            settings,
        )
    }

    /// No weight for each run of each side.
    fn no_runs(&self) -> Runs {
        self.views
            .map(|it| vec![Weight::default(); it.profile.about.runs.max(1) as usize])
    }

    /// Groups by `keys`, and keeps the runs apart.
    fn by_run(keys: &[Key]) -> Grouping {
        Grouping {
            run: true,
            ..Grouping::new(keys)
        }
    }

    /// The weight of each whole run.
    fn sum_runs(&self) -> Runs {
        let mut sums = self.no_runs();
        for (side, view) in self.views.iter().enumerate() {
            for row in flat::unsorted_rows(view, Self::by_run(&[]), |_| 0, |_| true) {
                sums[side][row.task.run as usize] += row.own;
            }
        }
        sums
    }

    /// Sums both sides by the name of the program, or of the state, as `key` says.
    fn sum_tasks(&self, key: Key) -> Vec<(Item, Runs)> {
        let grouping = Self::by_run(&[key]);
        let mut sums = FxHashMap::<String, Runs>::default();
        for (side, view) in self.views.iter().enumerate() {
            for row in flat::rows(view, grouping, Order::Own) {
                let runs = sums
                    .entry(grouping.task_name(view, row.task))
                    .or_insert_with(|| self.no_runs());
                runs[side][row.task.run as usize] += row.own;
            }
        }
        let item = |(name, sums): (String, _)| (Item::new("", &name), sums);
        sums.into_iter().map(item).collect()
    }

    /// Sums both sides by matched file or matched function, as `key` says. If `total` is set, the
    /// sums include callees.
    fn sum_code(&self, key: Key, total: bool) -> Vec<(Item, Runs)> {
        let matching = &self.matching;
        let items = match key {
            Key::File => &matching.files,
            _ => &matching.functions,
        };
        let mut sums = vec![None; items.len()];
        // Without a key, the rows' totals are their own costs, and no caller needs to be visited.
        let grouping = Self::by_run(total.then_some(key).as_slice());
        for (side, view) in self.views.iter().enumerate() {
            let item_of = |Frame { routine, .. }| match key {
                Key::File => matching.file_of[side][view.code.routine(routine).file.index()],
                _ => matching.function_of[side][routine as usize],
            };
            for row in flat::unsorted_rows(view, grouping, item_of, |row| !row.total.is_zero()) {
                let runs: &mut Runs =
                    sums[row.place as usize].get_or_insert_with(|| self.no_runs());
                runs[side][row.task.run as usize] = row.total;
            }
        }
        let sums = items.iter().zip(sums);
        sums.filter_map(|(item, runs)| Some((runs?, item)))
            .map(|(runs, item)| (item.clone(), runs))
            .collect()
    }
}

/// The weight of something in each run of each side.
type Runs = [Vec<Weight>; 2];

/// Measures the change of `runs`, whose wholes are `bases`. Their spread decides what is noise if they are
/// enough, and else the sampling does. `chance` is that of a false alarm, where that matters.
fn judge(scale: &Scale<'_>, runs: &Runs, bases: &Runs, chance: f64, settings: &Settings) -> Change {
    let mut change = scale.change(runs.each_ref().map(|it| it.iter().copied().sum()));
    let value = |cost: f64, base: &Weight| {
        if scale.shares {
            100.0 * cost / base.cost.max(1) as f64
        } else {
            cost
        }
    };
    let values = [0, 1].map(|side| {
        Vec::from_iter(
            runs[side]
                .iter()
                .zip(&bases[side])
                .map(|(it, base)| value(it.cost as f64, base)),
        )
    });
    let steps = bases
        .iter()
        .flatten()
        .map(|base| value(base.cost as f64 / base.count.max(1) as f64, base));
    let step = if scale.views[0].is_exact() {
        0.0
    } else {
        steps.fold(0.0, f64::max)
    };
    match spread::margin([&values[0], &values[1]], step, chance) {
        Some(margin) => change.margin = margin,
        None if settings.fail_above.is_some() => {
            change.margin *= spread::deviations(chance) / change::DEVIATIONS
        }
        None => return change,
    }
    change.noise = change.amount.abs() <= change.margin;
    change
}
