// SPDX-License-Identifier: MIT OR Apache-2.0

//! The call graph, which says which routines call each other and at what cost.

use crate::{Grouping, Key, Order, View, Weight, flat};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

/// The calls from one routine to another. Both are indexes of routines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Edge {
    /// `None` where the callee is the outermost frame.
    pub caller: Option<u32>,
    pub callee: u32,
    /// The cost of the calls, including all that the callee calls. A sample counts once, even if
    /// recursion puts the call on its stack many times.
    pub weight: Weight,
}

/// Returns the edges for whose caller and callee `wanted` returns true, the heaviest first.
pub(crate) fn edges(view: &View<'_>, wanted: impl Fn(Option<u32>, u32) -> bool) -> Vec<Edge> {
    // Each sum is kept with the index of the last entry or arc that was added to it, so that a call
    // which is on one stack twice is counted once.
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
        let mut routines = view.frames(entry.stack).map(|frame| frame.routine);
        let mut next = routines.next();
        while let Some(callee) = next {
            next = routines.next();
            add(next, callee, entry.weight, index);
        }
    }
    for (index, arc) in view.arcs.iter().enumerate() {
        let caller = arc.caller.map(|caller| view.code.outer_routine(caller));
        let callee = view.code.outer_routine(arc.callee);
        add(caller, callee, Weight::total(arc), index);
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
    /// The routine's own row of the flat profile.
    pub row: flat::Row,
    pub callers: Vec<Edge>,
    pub callees: Vec<Edge>,
}

/// Returns the neighbours of each marked routine that is in the view, the greatest total first.
pub(crate) fn neighbours(view: &View<'_>, marked: &[bool]) -> Vec<Neighbours> {
    let is_marked = |routine: u32| marked[routine as usize];
    let rows = flat::rows(view, Grouping::new(&[Key::Function]), Order::Total);
    let mut found: Vec<Neighbours> = (rows.into_iter())
        .filter(|row| is_marked(row.place))
        .map(|row| Neighbours {
            row,
            callers: Vec::new(),
            callees: Vec::new(),
        })
        .collect();
    let index: FxHashMap<u32, usize> = found.iter().map(|it| it.row.place).zip(0..).collect();
    let wanted = |caller: Option<u32>, callee| is_marked(callee) || caller.is_some_and(is_marked);
    for edge in edges(view, wanted) {
        if let Some(&callee) = index.get(&edge.callee) {
            found[callee].callers.push(edge);
        }
        if let Some(&caller) = edge.caller.and_then(|caller| index.get(&caller)) {
            found[caller].callees.push(edge);
        }
    }
    found
}
