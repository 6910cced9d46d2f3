// SPDX-License-Identifier: MIT OR Apache-2.0

//! The call graph, which says which routines call each other and at what cost.

use crate::walk::{Nesting, walk};
use crate::{Grouping, IndexSet, Key, Order, View, Weight, flat};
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
    let (mut ends, mut weights) = (IndexSet::default(), Vec::new());
    let mut add = |caller, callee, weight| {
        let (index, is_new) = ends.insert_full((caller, callee));
        weights.extend(is_new.then(Weight::default));
        weights[index] += weight;
        index
    };
    let mut nesting = Nesting::default();
    walk(view, view.entries, |step, call| {
        let (caller, callee) = (call.caller.map(|it| it.routine), call.frame.routine);
        if wanted(caller, callee) {
            let index = add(caller, callee, Weight::default());
            if nesting.ends_outermost(step, index) {
                add(caller, callee, call.total);
            }
        }
    });
    for arc in view.arcs {
        let caller = arc.caller.map(|caller| view.code.outer_routine(caller));
        let callee = view.code.outer_routine(arc.callee);
        if wanted(caller, callee) {
            add(caller, callee, Weight::total(arc));
        }
    }
    let edge = |((caller, callee), weight)| Edge {
        caller,
        callee,
        weight,
    };
    let mut edges: Vec<Edge> = ends.into_iter().zip(weights).map(edge).collect();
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
    let grouping = Grouping::new(&[Key::Function]);
    let mut rows = flat::sums_where(view, grouping, |row| is_marked(row.place));
    flat::sort(view, grouping, Order::Total, &mut rows, usize::MAX);
    let mut found: Vec<Neighbours> = (rows.into_iter())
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
