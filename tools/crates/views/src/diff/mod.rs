// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof diff`: what grew and what shrank from one profile to another.

mod change;
mod flame;
mod matching;
mod print;

use crate::filter::Absent;
use crate::group::name;
use crate::report::parse_percent;
use crate::text::Screen;
use crate::{Data, Detail, Grouping, Key, Order, View, Weight, flat};
use anyhow::{Result, bail};
use change::{Change, Scale};
use matching::{Item, Matching};
use oxprof_profile::{Id, Unit};
use rustc_hash::FxHashMap;
use std::io::Write;

/// What to compare.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum By {
    /// Functions
    #[default]
    Function,
    /// Program files, libraries and kernel modules
    File,
    /// All processes of one name
    Program,
}

/// How to compare.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Options {
    /// What to compare
    #[arg(short, long, value_name = "KEY", value_enum, default_value_t)]
    pub by: By,
    /// Compare the cost with callees, instead of the cost in the code itself
    #[arg(long)]
    pub total: bool,
    /// Compare shares instead of costs, for runs that did unlike amounts of work
    #[arg(long)]
    pub shares: bool,
    /// Leave out smaller changes, as a share of the larger run [default: 0.1; 0 in JSON]
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    pub threshold: Option<f64>,
    /// Show at most this many rows [default: 30; all in JSON]
    #[arg(short = 'n', long, value_name = "ROWS")]
    pub limit: Option<usize>,
    /// Show inlined functions as frames of their own
    #[arg(long)]
    pub inline: bool,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

impl Options {
    /// How closely it looks at code.
    pub fn detail(&self) -> Detail {
        if self.inline {
            Detail::Inlined
        } else {
            Detail::Functions
        }
    }
}

/// One event in an old and a new profile.
#[derive(Debug)]
pub struct Comparison<'a> {
    views: [View<'a>; 2],
    matching: Matching,
}

/// Pairs the events of two profiles: by name, and then any two clocks. `tell` is given a line for
/// each that is left over.
pub fn compare<'a>(
    old: &'a Data<'_>,
    new: &'a Data<'_>,
    tell: &dyn Fn(&str),
) -> Result<Vec<Comparison<'a>>> {
    let in_neither = |it: &&Absent| new.absent.iter().any(|other| other.value == it.value);
    if let Some(absent) = old.absent.iter().find(in_neither) {
        bail!("{}", absent.message);
    }
    let counted = |data: &Data<'_>, side: &'static str| match data.all_views().next() {
        Some(view) => Ok(view.counted()),
        None => Err(data.why_empty().context(side)),
    };
    let (before, after) = (counted(old, "OLD")?, counted(new, "NEW")?);
    if before != after {
        bail!("one profile counts {before} and the other {after}; make both in the same way");
    }
    if old.views().chain(new.views()).next().is_none() {
        return Err(new.why_empty());
    }
    let mut left = [old, new].map(|data| Vec::from_iter(data.all_views()));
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
        let names = |data: &Data<'_>| {
            let names: Vec<_> = data
                .all_views()
                .map(|view| view.event.name.clone())
                .collect();
            names.join(", ")
        };
        let (old, new) = (names(old), names(new));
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

/// Writes the changes as a table for each event, or as JSON.
pub fn write(
    comparisons: &[Comparison<'_>],
    options: &Options,
    screen: &Screen,
    out: &mut dyn Write,
) -> Result<()> {
    let has_arcs = comparisons.iter().any(|it| it.views[0].has_arcs());
    if has_arcs && options.total && options.by == By::File {
        bail!("call arcs have totals only for functions; leave out --total or --by");
    }
    match options.json {
        true => print::json(comparisons, options, out),
        false => print::text(comparisons, options, screen, out),
    }?;
    Ok(())
}

struct Row {
    item: Item,
    change: Change,
}

impl Comparison<'_> {
    /// Writes a flame graph whose colours are the changes.
    pub fn write_flame_graph(&self, options: &Options, out: &mut dyn Write) -> Result<()> {
        self.views[0].need_stacks("a flame graph")?;
        Ok(flame::write(self, options, out)?)
    }

    fn scale(&self, options: &Options) -> Scale {
        Scale::new(&self.views, options.shares)
    }

    /// The rows to show, the largest real changes first, and how many more there are.
    fn rows(&self, options: &Options) -> (Vec<Row>, usize) {
        let scale = self.scale(options);
        let mut rows: Vec<Row> = (self.sums(options).into_iter())
            .map(|(item, weights)| Row {
                item,
                change: scale.change(weights),
            })
            .collect();
        let all = rows.len();
        let least = options
            .threshold
            .unwrap_or(if options.json { 0.0 } else { 0.1 });
        let recounted = |change: &Change| change.weights[0].count != change.weights[1].count;
        rows.retain(|Row { change, .. }| {
            scale.percent(change) >= least || (self.views[0].has_arcs() && recounted(change))
        });
        rows.sort_by(|a, b| {
            (a.change.noise.cmp(&b.change.noise))
                .then(b.change.amount.abs().total_cmp(&a.change.amount.abs()))
                .then_with(|| (&a.item.name, &a.item.file).cmp(&(&b.item.name, &b.item.file)))
        });
        rows.truncate(
            options
                .limit
                .unwrap_or(if options.json { usize::MAX } else { 30 }),
        );
        let hidden = all - rows.len();
        (rows, hidden)
    }

    fn sums(&self, options: &Options) -> Vec<(Item, [Weight; 2])> {
        let matching = &self.matching;
        if options.by == By::Program {
            let mut sums = FxHashMap::<String, [Weight; 2]>::default();
            for (side, view) in self.views.iter().enumerate() {
                for row in flat::rows(view, Grouping::new(&[Key::Program]), Order::Own) {
                    let program = row.task.process(view).map(|process| name(&process.name));
                    sums.entry(program.unwrap_or_default()).or_default()[side] += row.own;
                }
            }
            let item = |name| Item {
                name,
                file: String::new(),
            };
            return sums
                .into_iter()
                .map(|(name, sums)| (item(name), sums))
                .collect();
        }
        let items = if options.by == By::File {
            &matching.files
        } else {
            &matching.functions
        };
        let mut sums = vec![[Weight::default(); 2]; items.len()];
        for (side, view) in self.views.iter().enumerate() {
            let item_of = |routine: u32| match options.by {
                By::File => matching.file_of[side][view.code.routine(routine).file.index()],
                _ => matching.function_of[side][routine as usize],
            } as usize;
            // Several routines can be one item, and a sample counts once in its total.
            let mut latest = vec![usize::MAX; items.len()];
            for (index, entry) in view.entries.iter().enumerate() {
                for site in
                    view.frames(entry.stack)
                        .take(if options.total { usize::MAX } else { 1 })
                {
                    let item = item_of(site.routine);
                    if std::mem::replace(&mut latest[item], index) != index {
                        sums[item][side] += entry.weight;
                    }
                }
            }
            for arc in view.arcs {
                sums[item_of(view.code.holder(arc.callee))][side] +=
                    match options.total && options.by == By::Function {
                        true => crate::data::total_weight(arc),
                        false => crate::data::own_weight(arc),
                    };
            }
        }
        let sums = items.iter().cloned().zip(sums);
        sums.filter(|(_, [old, new])| !(old.is_zero() && new.is_zero()))
            .collect()
    }
}
