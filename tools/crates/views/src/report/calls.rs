// SPDX-License-Identifier: MIT OR Apache-2.0

//! Call trees, and a function's callers and callees, as tables.

use super::Listing;
use super::rows::{amount_columns, amounts, place_cells, place_columns};
use crate::graph::Neighbours;
use crate::text::{Cell, Column, Style, Table, percent};
use crate::tree::Branch;
use crate::{Grouping, Key, View, Weight};

pub(super) fn tree(view: &View<'_>, grouping: Grouping, listing: &Listing) -> Table {
    let mut columns = vec![Column::Figure(if listing.bottom_up {
        "Share"
    } else {
        "Total"
    })];
    columns.extend(amount_columns(view));
    columns.extend((!listing.bottom_up).then_some(Column::Figure("Self")));
    columns.extend(place_columns(grouping));
    let mut table = Table::new(columns);
    let mut previous_depth = 0;
    for (branch, guide) in listing.branches.iter().zip(guides(&listing.branches)) {
        let follows_subtree = std::mem::replace(&mut previous_depth, branch.depth) > 0;
        if branch.depth == 0 && follows_subtree {
            table.rows.push(Vec::new());
        }
        let mut cells = vec![Cell::share(view.share(branch.total))];
        cells.extend(amounts(view, branch.total));
        if !listing.bottom_up {
            let own = (!branch.own.is_zero()).then(|| Cell::share(view.share(branch.own)));
            cells.push(own.unwrap_or_default());
        }
        match listing.task(branch) {
            Some(task) => {
                cells.resize(table.columns.len() - 1, Cell::default());
                cells.push(Cell::styled(grouping.task_name(view, task), Style::Bold));
            }
            None => cells.extend(place_cells(view, grouping, branch.label)),
        }
        if let Some(last) = cells.last_mut() {
            last.guide = guide;
        }
        table.rows.push(cells);
    }
    table
}

/// The lines before each branch. Only a fork indents, so a deep chain of calls stays readable.
fn guides(branches: &[Branch]) -> Vec<String> {
    // Backwards: whether a sibling follows each branch.
    let mut seen: Vec<bool> = Vec::new();
    let mut followed = vec![false; branches.len()];
    for (branch, followed) in branches.iter().zip(&mut followed).rev() {
        seen.resize(branch.depth + 1, false);
        *followed = std::mem::replace(&mut seen[branch.depth], true);
    }
    // What the latest branch passes on to its descendants, and how much of it each depth gave.
    let (mut inherited, mut ends) = (String::new(), Vec::new());
    let guide = |(branch, followed): (&Branch, bool)| {
        let preceded = ends.len() > branch.depth;
        ends.truncate(branch.depth);
        inherited.truncate(ends.last().copied().unwrap_or(0));
        let (own, passed_on) = match (preceded, followed) {
            _ if branch.depth == 0 => ("", "  "),
            (_, true) => ("├ ", "│ "),
            (true, false) => ("└ ", "  "),
            (false, false) => ("", ""),
        };
        let guide = inherited.clone() + own;
        inherited += passed_on;
        ends.push(inherited.len());
        guide
    };
    branches.iter().zip(followed).map(guide).collect()
}

/// Each function between its callers and its callees, with shares of the whole and of it.
pub(crate) fn neighbours(view: &View<'_>, found: &[Neighbours]) -> Table {
    let grouping = Grouping::new(&[Key::Function]);
    let mut columns = vec![Column::Figure("Total")];
    columns.extend(amount_columns(view));
    columns.push(Column::Figure("Of it"));
    columns.extend(place_columns(grouping));
    let mut table = Table::new(columns);
    for Neighbours {
        row,
        callers,
        callees,
    } in found
    {
        let cells = |weight: Weight, guide: &str, routine: Option<u32>, otherwise: &str| {
            let mut cells = vec![Cell::share(view.share(weight))];
            cells.extend(amounts(view, weight));
            cells.push(percent(weight.percent_of(row.total)).into());
            cells.extend(match routine {
                Some(routine) => place_cells(view, grouping, routine),
                None => vec![Cell::default(), Cell::styled(otherwise, Style::Dim)],
            });
            let name = &mut cells[5];
            name.guide = guide.to_owned();
            match routine == Some(row.place) {
                true if guide.is_empty() => name.style = Style::Bold,
                true => name.text += " (recursion)",
                false => {}
            }
            cells
        };
        if !table.rows.is_empty() {
            table.rows.push(Vec::new());
        }
        table.rows.push(cells(row.total, "", Some(row.place), ""));
        for edge in callers {
            table.rows.push(cells(
                edge.weight,
                "  caller  ",
                edge.caller,
                "(none: the stack ends)",
            ));
        }
        table.rows.push(cells(row.own, "  self", None, ""));
        for edge in callees {
            table
                .rows
                .push(cells(edge.weight, "  callee  ", Some(edge.callee), ""));
        }
    }
    table
}
