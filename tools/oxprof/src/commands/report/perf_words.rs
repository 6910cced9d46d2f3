// SPDX-License-Identifier: MIT OR Apache-2.0

//! The options of `perf report` that `oxprof report` takes too. The help leaves them out.

use crate::options::KEYS;
use oxprof_views::report::Shape;
use oxprof_views::{Key, Order};

/// perf's names for our keys.
const PERF_KEYS: [(&str, Key); 7] = [
    ("comm", Key::Program),
    ("pid", Key::Process),
    ("tid", Key::Thread),
    ("dso", Key::File),
    ("sym", Key::Function),
    ("symbol", Key::Function),
    ("srcline", Key::Line),
];

const ORDERS: [(&str, Order); 7] = [
    ("self", Order::Own),
    ("total", Order::Total),
    ("count", Order::Count),
    ("name", Order::Name),
    ("overhead", Order::Own),
    ("overhead_children", Order::Total),
    ("sample", Order::Count),
];

/// One word after `--sort`. perf groups its rows by that option too.
#[derive(Clone, Copy)]
pub enum SortWord {
    Order(Order),
    Key(Key),
}

pub fn sort_word(text: &str) -> Result<SortWord, &'static str> {
    let order = ORDERS
        .iter()
        .find(|it| it.0 == text)
        .map(|it| SortWord::Order(it.1));
    let mut keys = PERF_KEYS.into_iter().chain(KEYS.map(|it| (it.0, it.1)));
    (order.or_else(|| keys.find(|it| it.0 == text).map(|it| SortWord::Key(it.1))))
        .ok_or("expected self, total, count or name, or perf's keys such as comm,dso,sym")
}

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct PerfWords {
    #[arg(long, aliases = ["show-nr-samples", "no-inline"], action = clap::ArgAction::Count, hide = true)]
    stdio: u8,
    #[arg(long, hide = true, overrides_with = "no_children")]
    children: bool,
    #[arg(long, hide = true)]
    no_children: bool,
    #[arg(short = 'g', long, num_args = 0..=1, default_missing_value = "caller", value_parser = call_graph, hide = true)]
    pub call_graph: Option<CallGraph>,
    #[arg(short = 'G', long, hide = true)]
    inverted: bool,
}

/// The value of `-g`.
#[derive(Clone, Copy, Default)]
pub struct CallGraph {
    is_off: bool,
    /// Whether callers come first, if that is said.
    is_top_down: Option<bool>,
    pub threshold: Option<f64>,
}

fn call_graph(text: &str) -> Result<CallGraph, &'static str> {
    let mut graph = CallGraph::default();
    for word in text.split(',') {
        match word {
            "none" => graph.is_off = true,
            "caller" | "callee" => graph.is_top_down = Some(word == "caller"),
            "graph" | "fractal" | "flat" | "function" | "percent" | "count" | "period" => {}
            "folded" => return Err("use `oxprof export --format folded`"),
            "address" | "srcline" => return Err("use --tree --by line"),
            _ => {
                let number =
                    crate::options::percent(word).map_err(|_| "expected caller, callee or none")?;
                graph.threshold.get_or_insert(number);
            }
        }
    }
    Ok(graph)
}

impl PerfWords {
    /// The order that the options ask for, if any. As in perf, it makes the report a table of functions.
    pub fn order(&self) -> Option<Order> {
        let is_flat = self.no_children || self.call_graph.is_some_and(|it| it.is_off);
        self.children
            .then_some(Order::Total)
            .or(is_flat.then_some(Order::Own))
    }

    /// The tree that the options ask for, if any. Without children, perf's trees begin at the sampled functions.
    pub fn tree(&self) -> Option<Shape> {
        let graph = self
            .call_graph
            .or(self.inverted.then(CallGraph::default))
            .filter(|it| !it.is_off)?;
        let is_top_down = self.inverted || graph.is_top_down.unwrap_or(!self.no_children);
        Some(if is_top_down {
            Shape::TopDown
        } else {
            Shape::BottomUp
        })
    }
}
