// SPDX-License-Identifier: MIT OR Apache-2.0

//! The call graph: who calls whom, and at what cost.

use crate::data::total_weight;
use crate::{View, Weight};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

/// The calls from one routine to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Edge {
    /// `None` where the callee is the outermost frame.
    pub caller: Option<u32>,
    pub callee: u32,
    /// Each sample counts once, however often its stack holds the call.
    pub weight: Weight,
}

/// The edges whose caller and callee are `wanted`, the heaviest first.
pub(crate) fn edges(view: &View<'_>, wanted: impl Fn(Option<u32>, u32) -> bool) -> Vec<Edge> {
    // With each sum, the latest entry that was added to it.
    let mut sums = FxHashMap::<_, (Weight, Option<usize>)>::default();
    let mut add = |caller, callee, weight, source| {
        if wanted(caller, callee) {
            let (sum, latest) = sums.entry((caller, callee)).or_default();
            if latest.replace(source) != Some(source) {
                *sum += weight;
            }
        }
    };
    for (index, entry) in view.entries.iter().enumerate() {
        let mut routines = view.frames(entry.stack).map(|site| site.routine);
        let mut next = routines.next();
        while let Some(callee) = next {
            next = routines.next();
            add(next, callee, entry.weight, index);
        }
    }
    for (index, arc) in view.arcs.iter().enumerate() {
        let caller = arc.caller.map(|caller| view.code.holder(caller));
        add(
            caller,
            view.code.holder(arc.callee),
            total_weight(arc),
            index,
        );
    }
    let edge = |((caller, callee), (weight, _))| Edge {
        caller,
        callee,
        weight,
    };
    let mut edges: Vec<Edge> = sums.into_iter().map(edge).collect();
    edges.sort_unstable_by_key(|edge| (Reverse(edge.weight), edge.caller, edge.callee));
    edges
}

/// One routine with its callers and callees.
#[derive(Debug)]
pub(crate) struct Neighbours {
    pub row: crate::flat::Row,
    pub callers: Vec<Edge>,
    pub callees: Vec<Edge>,
}

/// The neighbours of each marked routine that has any cost, the heaviest first.
pub(crate) fn neighbours(view: &View<'_>, marked: &[bool]) -> Vec<Neighbours> {
    let is_marked = |routine: u32| marked[routine as usize];
    let by_function = crate::Grouping::new(&[crate::Key::Function]);
    let rows = crate::flat::rows(view, by_function, crate::Order::Total);
    let mut found: Vec<Neighbours> = (rows.into_iter())
        .filter(|row| is_marked(row.place))
        .map(|row| Neighbours {
            row,
            callers: Vec::new(),
            callees: Vec::new(),
        })
        .collect();
    let index: FxHashMap<u32, usize> = found.iter().map(|it| it.row.place).zip(0..).collect();
    for edge in edges(view, |caller, callee| {
        is_marked(callee) || caller.is_some_and(is_marked)
    }) {
        if let Some(&callee) = index.get(&edge.callee) {
            found[callee].callers.push(edge);
        }
        if let Some(&caller) = edge.caller.and_then(|caller| index.get(&caller)) {
            found[caller].callees.push(edge);
        }
    }
    found
}
