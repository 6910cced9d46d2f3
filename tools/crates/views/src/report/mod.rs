// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof report`: its options, and the choice among its views.

pub(crate) mod calls;
mod json;
mod memory;
mod overview;
pub(crate) mod rows;
pub(crate) mod summary;

pub(crate) use json::VERSION as JSON_VERSION;

use crate::group::Task;
use crate::text::{Screen, Style, number};
use crate::tree::{Branch, Tree};
use crate::{Data, Detail, Filter, Grouping, Key, Order, Tally, View, Weight, flat, graph};
use anyhow::{Result, ensure};
use std::io::Write;

/// What to report.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Options {
    /// Group by these, as in `--by process,function`
    #[arg(short, long, value_name = "KEYS", value_delimiter = ',')]
    pub by: Vec<Key>,
    /// Show the call tree, from the outermost callers down
    #[arg(short, long, visible_alias = "top-down", group = "shape")]
    pub tree: bool,
    /// Show the call tree, from the sampled functions up
    #[arg(long, group = "shape")]
    pub bottom_up: bool,
    /// Show the callers and the callees of a function
    #[arg(
        short,
        long,
        visible_alias = "callees",
        value_name = "FUNCTION",
        group = "shape"
    )]
    #[arg(conflicts_with = "by")]
    pub callers: Option<String>,
    /// Show cache and TLB misses, mispredicted branches and slow fetches, from AMD IBS
    #[arg(long, group = "shape", conflicts_with = "threshold")]
    pub memory: bool,
    /// Sort a flat report by this [default: self]
    #[arg(short, long, value_name = "ORDER", conflicts_with = "shape")]
    pub sort: Option<Order>,
    /// Leave out what has a smaller total share [default: 0.5 in trees, else 0.1; 0 in JSON]
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    pub threshold: Option<f64>,
    /// Show at most this many rows
    #[arg(short = 'n', long, value_name = "ROWS")]
    pub limit: Option<usize>,
    /// Show inlined functions as frames of their own
    #[arg(long)]
    pub inline: bool,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

/// Parses `2.5` or `2.5%`.
pub(crate) fn parse_percent(text: &str) -> Result<f64, &'static str> {
    let value = text.trim().trim_end_matches('%').parse().ok();
    let value = value.filter(|value| (0.0..=100.0).contains(value));
    value.ok_or("expected a percentage from 0 to 100, such as 0.5")
}

impl Options {
    /// The sink that keeps what this report needs.
    pub fn tally(&self, filter: &Filter) -> Tally {
        Tally::new(filter).by_cpu(self.by.contains(&Key::Cpu))
    }

    /// How closely it looks at code. A line belongs to the innermost function, inlined or not.
    pub fn detail(&self) -> Detail {
        match self.inline || self.by.contains(&Key::Line) {
            true => Detail::Inlined,
            false => Detail::Functions,
        }
    }

    fn is_tree(&self) -> bool {
        self.tree || self.bottom_up
    }

    fn is_overview(&self) -> bool {
        let tuned = self.sort.is_some() || self.threshold.is_some() || self.limit.is_some();
        self.by.is_empty() && self.callers.is_none() && !(self.is_tree() || tuned || self.json)
    }

    fn threshold(&self) -> f64 {
        self.threshold.unwrap_or(match self {
            Self { json: true, .. } => 0.0,
            _ if self.is_tree() => 0.5,
            // A call that costs little may be just what its count is wanted for.
            _ if self.limit.is_some() || self.sort == Some(Order::Count) => 0.0,
            _ => 0.1,
        })
    }

    fn grouping(&self) -> Grouping {
        let mut grouping = Grouping::new(&self.by);
        if self.by.is_empty() || self.is_tree() {
            grouping.what.get_or_insert(Key::Function);
        }
        if self.tree && !grouping.has_tasks() {
            grouping.who = Some(Key::Program);
        }
        grouping
    }
}

/// The rows of one event's report, before they become text or JSON.
enum Body {
    Flat(Vec<flat::Row>),
    Tree(Listing),
    Neighbours(Vec<graph::Neighbours>),
}

/// A tree whose labels are places, except that those of its roots index `tasks`, if it has any.
struct Listing {
    branches: Vec<Branch>,
    tasks: Vec<Task>,
    bottom_up: bool,
}

impl Listing {
    fn task(&self, branch: &Branch) -> Option<Task> {
        self.tasks
            .get(branch.label as usize)
            .copied()
            .filter(|_| branch.depth == 0)
    }
}

/// The body, and how many rows it leaves out. Of a tree, those below the threshold are not counted.
fn body(view: &View<'_>, options: &Options) -> Result<(Body, usize)> {
    let grouping = options.grouping();
    ensure!(
        !(grouping.cpu && view.has_arcs()),
        "call arcs have no CPUs; group them by something else"
    );
    // Every call arc is exact, so a cheap one is no noise to hide.
    let all = view.has_arcs() && options.threshold.is_none();
    let least = if all { 0.0 } else { options.threshold() };
    let kept = |weight: Weight| view.share(weight) >= least;
    let limit = options.limit.unwrap_or(usize::MAX);
    if let Some(name) = &options.callers {
        let mut found = graph::neighbours(view, &view.code.find(name)?);
        let mut hidden = 0;
        for it in &mut found {
            let whole = it.row.total;
            for edges in [&mut it.callers, &mut it.callees] {
                let all = edges.len();
                edges.retain(|edge| edge.weight.percent_of(whole) >= least);
                edges.truncate(limit);
                hidden += all - edges.len();
            }
        }
        return Ok((Body::Neighbours(found), hidden));
    }
    if !options.is_tree() {
        let mut rows = flat::rows(view, grouping, options.sort.unwrap_or_default());
        let all = rows.len();
        rows.retain(|row| kept(row.total));
        rows.truncate(limit);
        let hidden = all - rows.len();
        return Ok((Body::Flat(rows), hidden));
    }
    view.need_stacks("a call tree")?;
    let context_tasks = grouping.context_tasks(view);
    let mut tasks = if grouping.has_tasks() {
        context_tasks.clone()
    } else {
        Vec::new()
    };
    tasks.sort_unstable();
    tasks.dedup();
    let root = |task| tasks.binary_search(task).ok().map(|index| index as u32);
    let roots: Vec<Option<u32>> = context_tasks.iter().map(root).collect();
    let mut tree = Tree::default();
    tree.add(
        view,
        |entry| roots[entry.context as usize],
        |_, site| grouping.place_of(view, site),
        grouping.what == Some(Key::File),
    );
    let mut branches = match options.bottom_up {
        true => tree.bottom_up(grouping.has_tasks(), kept),
        false => tree.top_down(kept),
    };
    let hidden = branches.len().saturating_sub(limit);
    branches.truncate(limit);
    let listing = Listing {
        branches,
        tasks,
        bottom_up: options.bottom_up,
    };
    Ok((Body::Tree(listing), hidden))
}

/// Writes the report of every event in `data`.
pub fn write(
    data: &Data<'_>,
    options: &Options,
    screen: &Screen,
    out: &mut dyn Write,
) -> Result<()> {
    data.first_view()?;
    if options.memory {
        return memory::write(data, options, screen, out);
    }
    if options.is_overview() {
        return Ok(overview::write(data, screen, out)?);
    }
    let bodies = data.views().map(|view| Ok((view, body(&view, options)?)));
    let bodies = bodies.collect::<Result<Vec<_>>>()?;
    let grouping = options.grouping();
    if options.json {
        let bodies = bodies.iter().map(|(view, (body, _))| (view, body));
        return Ok(json::write(data.profile, bodies, grouping, out)?);
    }
    summary::write_run(data.profile, screen, out)?;
    for (index, (view, (body, hidden))) in bodies.iter().enumerate() {
        if index > 0 {
            writeln!(out)?;
        }
        summary::write_event(view, screen, out)?;
        writeln!(out)?;
        match body {
            Body::Flat(rows) => {
                rows::table(view, grouping, rows, screen.width).write(out, screen)?
            }
            Body::Tree(listing) => {
                calls::tree(view, grouping, listing).write(out, screen)?;
                let (below, least) = (
                    if options.tree { "callee" } else { "caller" },
                    options.threshold(),
                );
                let text = format!(
                    "Each {below} is below its function; only forks indent. --threshold is {least}%."
                );
                screen.paragraph(out, Style::Dim, &text)?;
            }
            Body::Neighbours(found) if found.is_empty() => {
                screen.paragraph(
                    out,
                    Style::Plain,
                    "None of these passes through that function.",
                )?;
            }
            Body::Neighbours(found) => calls::neighbours(view, found).write(out, screen)?,
        }
        if *hidden > 0 {
            let text = format!(
                "{} more; --threshold 0 without -n shows all",
                number(*hidden as u64)
            );
            screen.paragraph(out, Style::Dim, &text)?;
        }
        if !matches!(body, Body::Flat(_)) && !view.has_callers() && !view.is_exact() {
            let text = "No callers were recorded: record with -g, or --call-graph table.";
            screen.paragraph(out, Style::Warm, text)?;
        }
    }
    Ok(())
}
