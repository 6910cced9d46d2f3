// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reports, which show where the cost of a profile went, as text or as JSON.
//!
//! The caller describes a report with [`Settings`], reads the profile into [`Settings::tally`], and
//! calls [`write()`]. For each event, the rows are first worked out as a `Body`. The modules
//! `rows` and `calls` turn a body into a table, and `json` turns it into JSON. The overview and the
//! memory report have several tables each, and modules of their own.

pub(crate) mod calls;
mod json;
mod memory;
mod overview;
pub(crate) mod rows;
pub(crate) mod summary;

pub(crate) use json::{VERSION as JSON_VERSION, with_caveats};
pub use summary::subject;

use crate::text::{Printer, Style, TextTable, number};
use crate::time::Slicing;
use crate::tree::{Branch, Forest};
use crate::{Analysis, Filter, Grouping, Key, Order, Tally, Task, View, Weight, flat, graph, walk};
use anyhow::{Result, ensure};
use std::cmp::Reverse;
use std::convert::Infallible;

/// The most slices into which a report by time cuts a run.
const TIME_SLICES: u64 = 60;

/// The kinds of report.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Shape {
    /// One screen of the costliest processes, files and functions. It is always text.
    Overview,
    /// One row for each group, in this order.
    Flat(Order),
    /// The call tree, from the outermost callers down.
    TopDown,
    /// The call tree, from the sampled functions up.
    BottomUp,
    /// The callers and the callees of each function that this name stands for.
    Callers(String),
    /// The cache misses, mispredicted branches and slow fetches that AMD IBS recorded.
    Memory,
}

/// Describes a report.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The kind of report.
    pub shape: Shape,
    /// The keys to group by. If there are none, rows are functions.
    pub by: Vec<Key>,
    /// The least total share, in per cent, of a row that is shown. The default suits the shape.
    pub threshold: Option<f64>,
    /// The most rows to show.
    pub limit: Option<usize>,
    /// Whether to write one JSON object instead of text.
    pub json: bool,
}

impl Settings {
    /// Makes the tally that keeps what this report needs of the samples that pass `filter`.
    pub fn tally(&self, mut filter: Filter) -> Tally {
        let is_overview = self.shape == Shape::Overview;
        filter.working |= is_overview && filter.threads.is_empty() && filter.wakers.is_empty();
        let mut tally = Tally::new(filter);
        if is_overview {
            tally.keep_activity();
        }
        tally.slicing = (self.by.contains(&Key::Time)).then(|| Slicing::new(TIME_SLICES));
        tally.keep_cpus = self.by.contains(&Key::Cpu);
        tally
    }

    fn is_tree(&self) -> bool {
        matches!(self.shape, Shape::TopDown | Shape::BottomUp)
    }

    fn threshold(&self, view: &View<'_>) -> f64 {
        self.threshold.unwrap_or(view.noise_floor(match self.shape {
            _ if self.json => 0.0,
            _ if self.is_tree() => 0.5,
            // Someone who sorts by count wants to see frequent calls, however little they cost.
            Shape::Flat(Order::Count) => 0.0,
            _ if self.limit.is_some() => 0.0,
            _ => 0.1,
        }))
    }

    /// Completes the user's keys. A tree needs places, and a top-down tree also needs roots.
    fn grouping(&self) -> Grouping {
        let mut grouping = Grouping::new(&self.by);
        if self.by.is_empty() || self.is_tree() {
            grouping.what.get_or_insert(Key::Function);
        }
        if self.shape == Shape::TopDown && !grouping.has_tasks() {
            grouping.who = Some(Key::Program);
        }
        grouping
    }
}

/// The rows of one event's report, before they become text or JSON.
enum Body {
    Flat(Vec<flat::Row>),
    Tree(CallTree),
    Neighbours(Vec<graph::Neighbours>),
}

/// The rows of a call tree. The label of a branch is the number of a place, except that the labels
/// of the roots are indexes into `tasks` if the tree is grouped by task.
struct CallTree {
    branches: Vec<Branch>,
    tasks: Vec<Task>,
    bottom_up: bool,
}

impl CallTree {
    /// Builds the tree of `view`, with only the branches for whose total `kept` is true.
    fn new(view: &View<'_>, settings: &Settings, kept: impl Fn(Weight) -> bool) -> Self {
        let (grouping, bottom_up) = (settings.grouping(), settings.shape == Shape::BottomUp);
        let context_tasks = grouping.context_tasks(view);
        let parts = walk::split(view, &context_tasks).into_iter();
        let mut parts = Vec::from_iter(parts.map(|(task, entries)| {
            let total: Weight = entries.iter().map(|entry| entry.weight).sum();
            (total, task, entries)
        }));
        parts.retain(|&(total, ..)| kept(total));
        parts.sort_by_key(|&(total, task, _)| (task.slice, Reverse(total)));
        let (mut branches, mut tasks) = (Vec::new(), Vec::new());
        for (total, task, entries) in parts {
            if grouping.has_tasks() {
                branches.push(Branch {
                    label: tasks.len() as u32,
                    total,
                    ..Branch::default()
                });
                tasks.push(task);
            }
            let mut forest = Forest::new(grouping.what == Some(Key::File));
            forest.add(view, &entries, |frame| grouping.place_of(view, frame));
            let mut add = |branch: Branch| {
                let depth = branch.depth + usize::from(grouping.has_tasks());
                branches.push(Branch { depth, ..branch });
            };
            if bottom_up {
                forest.bottom_up(&kept).into_iter().for_each(add);
            } else {
                let Ok(()) = forest.top_down(
                    &kept,
                    |_, total| Reverse(total),
                    |branch, _| {
                        add(branch);
                        Ok::<_, Infallible>(())
                    },
                );
            }
        }
        Self {
            branches,
            tasks,
            bottom_up,
        }
    }

    /// Returns the task that `branch` stands for, or `None` if it stands for a place.
    fn task(&self, branch: &Branch) -> Option<Task> {
        let task = self.tasks.get(branch.label as usize);
        task.copied().filter(|_| branch.depth == 0)
    }
}

/// The table of a call tree for a browser, and the routine that each of its rows stands for, if any.
pub(crate) fn browsable_tree(view: &View<'_>, bottom_up: bool) -> (TextTable, Vec<Option<u32>>) {
    let shape = if bottom_up {
        Shape::BottomUp
    } else {
        Shape::TopDown
    };
    let settings = Settings {
        shape,
        by: Vec::new(),
        threshold: None,
        limit: None,
        json: false,
    };
    let least = settings.threshold(view);
    let tree = CallTree::new(view, &settings, |total| view.share(total) >= least);
    let mut table = calls::tree(view, settings.grouping(), &tree);
    table.rows.retain(|row| !row.is_empty());
    let routines = tree
        .branches
        .iter()
        .map(|it| tree.task(it).is_none().then_some(it.label));
    (table, routines.collect())
}

/// Keeps the first `limit` of the `rows` for which `kept` is true. Returns how many were removed.
pub(crate) fn trim<T>(rows: &mut Vec<T>, limit: usize, kept: impl FnMut(&T) -> bool) -> usize {
    let all = rows.len();
    rows.retain(kept);
    rows.truncate(limit);
    all - rows.len()
}

/// Works out the rows of `view`, and how many rows are hidden. The branches of a tree that are
/// below the threshold are never built, so they are not counted.
fn body(view: &View<'_>, settings: &Settings) -> Result<(Body, usize)> {
    let grouping = settings.grouping();
    ensure!(
        !((grouping.cpu || grouping.time || grouping.state) && view.counts_calls()),
        "call arcs have no CPUs, times or states; group them by something else"
    );
    let least = settings.threshold(view);
    let limit = settings.limit.unwrap_or(usize::MAX);
    Ok(match &settings.shape {
        Shape::Callers(name) => {
            let (mut found, mut hidden) = (graph::neighbours(view, &view.code.find(name)?), 0);
            for it in &mut found {
                let kept = |edge: &graph::Edge| edge.weight.percent_of(it.row.total) >= least;
                hidden += trim(&mut it.callers, limit, kept) + trim(&mut it.callees, limit, kept);
            }
            (Body::Neighbours(found), hidden)
        }
        Shape::Flat(order) => {
            let mut hidden = 0;
            let mut rows = flat::sums_where(view, grouping, |row| {
                let kept = view.share(row.total) >= least;
                hidden += usize::from(!kept);
                kept
            });
            flat::sort(view, grouping, *order, &mut rows, limit);
            hidden += trim(&mut rows, limit, |_| true);
            (Body::Flat(rows), hidden)
        }
        // Only the two trees are left, because `write` handles the other shapes itself.
        _ => {
            view.need_stacks("a call tree")?;
            let mut tree = CallTree::new(view, settings, |total| view.share(total) >= least);
            let hidden = trim(&mut tree.branches, limit, |_| true);
            (Body::Tree(tree), hidden)
        }
    })
}

/// Writes the report of every event in `analysis`. If the report cannot be made, nothing is written
/// and the error tells the user why.
pub fn write(analysis: &Analysis<'_>, settings: &Settings, printer: &mut Printer) -> Result<()> {
    analysis.first_view()?;
    match settings.shape {
        Shape::Memory => return memory::write(analysis, settings, printer),
        Shape::Overview => return Ok(overview::write(analysis, printer)?),
        _ => {}
    }
    let bodies = analysis.views().map(|it| Ok((it, body(&it, settings)?)));
    let bodies = bodies.collect::<Result<Vec<_>>>()?;
    let grouping = settings.grouping();
    if settings.json {
        let events = (bodies.iter()).map(|(view, (body, _))| json::event(view, body, grouping));
        return Ok(json::write(analysis.profile, events.collect(), printer)?);
    }
    summary::write_run(analysis.profile, printer)?;
    for (index, (view, (body, hidden))) in bodies.iter().enumerate() {
        printer.section(index)?;
        summary::write_event(view, printer)?;
        printer.line("")?;
        match body {
            Body::Flat(rows) => {
                printer.table(&rows::table(view, grouping, rows, printer.screen.width))?;
            }
            Body::Tree(tree) => {
                printer.table(&calls::tree(view, grouping, tree))?;
                let below = if tree.bottom_up { "caller" } else { "callee" };
                let least = settings.threshold(view);
                let text = format!(
                    "Each {below} is below its function; only forks indent. --threshold is {least}%."
                );
                printer.paragraph(Style::Dim, &text)?;
            }
            Body::Neighbours(found) if found.is_empty() => {
                printer.paragraph(Style::Plain, "None of these passes through that function.")?;
            }
            Body::Neighbours(found) => printer.table(&calls::neighbours(view, found))?,
        }
        if *hidden > 0 {
            let hidden = number(*hidden as u64);
            let text = format!("{hidden} more; --threshold 0 without -n shows all");
            printer.paragraph(Style::Dim, &text)?;
        }
        if !matches!(body, Body::Flat(_)) && !view.has_callers() && !view.is_exact() {
            let text = "No callers were recorded: record with -g, or --call-graph table.";
            printer.paragraph(Style::Warm, text)?;
        }
    }
    Ok(())
}
