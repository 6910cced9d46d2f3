// SPDX-License-Identifier: MIT OR Apache-2.0

//! The tables of the memory report: their columns, and how IBS sums fill them.

use crate::text::Column::{self, Figure, Text};
use crate::text::{Cell, TextTable, number, percent};
use oxprof_ibs::{DataSource, Sums};

/// One subject of the memory report, such as mispredicted branches, and how to tabulate it.
pub(super) struct Topic {
    pub title: &'static str,
    pub columns: &'static [Column],
    /// Gives the key by which rows are sorted, the greatest first. A row whose key is all zeros is
    /// left out.
    pub rank: fn(&Sums) -> [u64; 2],
    /// Makes a row's cells from the sums of the row and the sums of the whole event.
    pub cells: fn(&Sums, &Sums) -> Vec<Cell>,
}

/// The topics, in the order in which the report shows them.
pub(super) const TOPICS: [Topic; 3] = [
    Topic {
        title: "Loads and stores that missed",
        columns: &[
            Figure("Wait"),
            Figure("Cycles"),
            Figure("Samples"),
            Figure("L1 miss"),
            Figure("L2 miss"),
            Figure("TLB miss"),
            Text("Mostly from"),
        ],
        rank: |Sums { accesses, .. }| [accesses.latency, accesses.l1_misses + accesses.tlb_misses],
        cells: access_cells,
    },
    Topic {
        title: "Mispredicted branches",
        columns: &[
            Figure("Share"),
            Figure("Samples"),
            Figure("Mispredicted"),
            Figure("Taken"),
        ],
        rank: |sums| [sums.branches.mispredicted, 0],
        cells: branch_cells,
    },
    Topic {
        title: "Fetches",
        columns: &[
            Figure("Wait"),
            Figure("Cycles"),
            Figure("Samples"),
            Figure("L1 miss"),
            Figure("L2 miss"),
            Figure("TLB miss"),
        ],
        rank: |sums| [sums.fetches.latency, sums.fetches.count],
        cells: fetch_cells,
    },
];

fn share(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}

/// Makes a cell with `part` as a percentage of `whole`, or with `-` if `whole` is 0.
fn rate(part: u64, whole: u64) -> Cell {
    match whole {
        0 => "-".into(),
        _ => percent(share(part, whole)).into(),
    }
}

/// Makes a cell with the rounded mean of `count` waits that took `cycles` in all.
fn mean(cycles: u64, count: u64) -> Cell {
    let mean = (cycles + count / 2).checked_div(count);
    mean.map_or("-".to_owned(), number).into()
}

fn access_cells(sums: &Sums, whole: &Sums) -> Vec<Cell> {
    let it = sums.accesses;
    let beyond = sums
        .sources()
        .filter(|&(source, _)| source != DataSource::L1);
    let slowest = beyond.max_by_key(|(_, served)| (served.latency, served.loads));
    vec![
        Cell::share(share(it.latency, whole.accesses.latency)),
        mean(it.latency, it.load_misses),
        number(it.count).into(),
        rate(it.l1_misses, it.count),
        rate(it.l2_misses, it.count),
        rate(it.tlb_misses, it.count),
        slowest.map_or("-", |(source, _)| source.about()).into(),
    ]
}

fn branch_cells(sums: &Sums, whole: &Sums) -> Vec<Cell> {
    let it = sums.branches;
    vec![
        Cell::share(share(it.mispredicted, whole.branches.mispredicted)),
        number(it.count).into(),
        rate(it.mispredicted, it.count),
        rate(it.taken, it.count),
    ]
}

fn fetch_cells(sums: &Sums, whole: &Sums) -> Vec<Cell> {
    let it = sums.fetches;
    vec![
        Cell::share(share(it.latency, whole.fetches.latency)),
        mean(it.latency, it.count),
        number(it.count).into(),
        rate(it.l1_misses, it.count - it.l1_unknown),
        rate(it.l2_misses, it.count),
        rate(it.tlb_misses, it.count),
    ]
}

/// Makes the table that shows which cache or memory served the loads.
pub(super) fn sources(whole: &Sums) -> TextTable {
    let figures = ["Wait", "Cycles", "Samples", "Loads"].map(Figure);
    let mut table = TextTable::new([&figures[..], &[Text("Source")]].concat());
    for (source, served) in whole.sources() {
        let timed = if served.latency > 0 { served.loads } else { 0 };
        table.rows.push(vec![
            Cell::share(share(served.latency, whole.accesses.latency)),
            mean(served.latency, timed),
            number(served.loads).into(),
            rate(served.loads, whole.accesses.loads),
            source.about().into(),
        ]);
    }
    table
}

/// Returns a sentence that counts the sampled operations, or the fetches if the event samples
/// those.
pub(super) fn totals(whole: &Sums) -> String {
    let (accesses, branches, fetches) = (whole.accesses, whole.branches, whole.fetches);
    let counts: &[_] = match fetches.count + fetches.abandoned {
        0 => &[
            ("Loads", accesses.loads),
            ("stores", accesses.stores),
            ("page walks", accesses.page_walks),
            ("branches", branches.count),
            ("mispredicted", branches.mispredicted),
        ],
        _ => &[
            ("Completed", fetches.count),
            ("abandoned", fetches.abandoned),
            ("page walks", fetches.page_walks),
        ],
    };
    let part = |&(what, count): &(&str, u64)| format!("{what}: {}", number(count));
    Vec::from_iter(counts.iter().map(part)).join(", ") + "."
}
