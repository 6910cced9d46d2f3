// SPDX-License-Identifier: MIT OR Apache-2.0

//! Makes the tables that show a call tree, and a function's callers and callees.

use super::CallTree;
use super::rows::{amount_columns, amounts, place_cells, place_columns};
use crate::graph::Neighbours;
use crate::text::{Cell, Column, Style, TextTable, percent};
use crate::tree::Branch;
use crate::{Grouping, Key, View, Weight};

/// Makes the table of a call tree. A blank line separates each root that has descendants from the
/// next root.
pub(super) fn tree(view: &View<'_>, grouping: Grouping, tree: &CallTree) -> TextTable {
    let heading = if tree.bottom_up { "Share" } else { "Total" };
    let mut columns = vec![Column::Figure(heading)];
    columns.extend(amount_columns(view));
    columns.extend((!tree.bottom_up).then_some(Column::Figure("Self")));
    columns.extend(place_columns(grouping));
    let mut table = TextTable::new(columns);
    let mut previous_depth = 0;
    for (branch, guide) in tree.branches.iter().zip(guides(&tree.branches)) {
        let follows_subtree = std::mem::replace(&mut previous_depth, branch.depth) > 0;
        if branch.depth == 0 && follows_subtree {
            table.rows.push(Vec::new());
        }
        let mut cells = vec![Cell::share(view.share(branch.total))];
        cells.extend(amounts(view, branch.total));
        if !tree.bottom_up {
            let own = (!branch.own.is_zero()).then(|| Cell::share(view.share(branch.own)));
            cells.push(own.unwrap_or_default());
        }
        match tree.task(branch) {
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

/// Returns the lines to draw before each branch. A branch is indented only if it has siblings, so
/// that a deep chain of calls stays readable.
fn guides(branches: &[Branch]) -> Vec<String> {
    // A pass from the last branch to the first finds out whether a sibling follows each branch.
    let mut seen: Vec<bool> = Vec::new();
    let mut followed = vec![false; branches.len()];
    for (branch, followed) in branches.iter().zip(&mut followed).rev() {
        seen.resize(branch.depth + 1, false);
        *followed = std::mem::replace(&mut seen[branch.depth], true);
    }
    // `inherited` is the prefix that the descendants of the previous branch begin with. `ends`
    // holds the length of that prefix at each depth.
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

/// Makes the table that shows each function followed by its callers, its own cost and its callees.
/// Each row has a share of the whole view and a share of the function's total.
pub(crate) fn neighbours(view: &View<'_>, found: &[Neighbours]) -> TextTable {
    let grouping = Grouping::new(&[Key::Function]);
    let mut columns = vec![Column::Figure("Total")];
    columns.extend(amount_columns(view));
    columns.push(Column::Figure("Of it"));
    columns.extend(place_columns(grouping));
    let mut rows = Vec::new();
    for function in found {
        let row = &function.row;
        // `routine` is the function that the row names. If there is none, `otherwise` is shown.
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
            if guide.is_empty() {
                name.style = Style::Bold;
            } else if routine == Some(row.place) {
                name.text += " (recursion)";
            }
            cells
        };
        if !rows.is_empty() {
            rows.push(Vec::new());
        }
        rows.push(cells(row.total, "", Some(row.place), ""));
        for edge in &function.callers {
            let no_caller = "(none: the stack ends)";
            rows.push(cells(edge.weight, "  caller  ", edge.caller, no_caller));
        }
        rows.push(cells(row.own, "  self", None, ""));
        for edge in &function.callees {
            rows.push(cells(edge.weight, "  callee  ", Some(edge.callee), ""));
        }
    }
    TextTable { columns, rows }
}
