// SPDX-License-Identifier: MIT OR Apache-2.0

//! The differential flame graph.
//!
//! Each stack is as wide as the larger of its two costs, so that code which is gone from the new
//! profile can still be seen.

use super::change::Scale;
use super::{Comparison, Settings};
use crate::Weight;
use crate::code::Frame;
use crate::export::flame::{BASE, Block, GREY, Picture, THRESHOLD, draw};
use crate::report::summary::subject;
use crate::text::shorten;
use crate::tree::Forest;
use std::convert::Infallible;
use std::io::{self, Write};

/// A branch of the tree that both profiles share.
struct Shared {
    row: usize,
    /// The index of the matched function, or `None` for the base of the graph.
    function: Option<u32>,
    totals: [Weight; 2],
    /// The sum, over the stacks through this branch, of the larger of each stack's two values.
    width: f64,
}

/// Lists the tree of both profiles. A branch that is narrower than `least` may be left out.
fn shared_tree(comparison: &Comparison<'_>, scale: &Scale, least: f64) -> Vec<Shared> {
    let Comparison { views, matching } = comparison;
    let mut forest = Forest::default();
    let [_, first_new] = [0, 1].map(|side| {
        let (first, view) = (forest.len(), &views[side]);
        let label = |frame: Frame| matching.function_of[side][frame.routine as usize];
        forest.add(view, view.entries, label);
        first
    });
    let mut listed = vec![Shared {
        row: 0,
        function: None,
        totals: views.map(|view| view.whole),
        width: 0.0,
    }];
    // `path` holds the indexes of the branches whose descendants are still being listed. A width is
    // known when the last of those has been.
    let mut path = vec![0];
    let finish = |listed: &mut Vec<Shared>, path: &mut Vec<usize>, row: usize| {
        while let Some(&[parent, index]) = path.last_chunk().filter(|_| path.len() > row) {
            path.pop();
            listed[parent].width += listed[index].width;
            if listed[index].width < least {
                listed.truncate(index);
            }
        }
    };
    let (all, order) = (
        |_| true,
        |label: u32, _| &matching.functions[label as usize].name,
    );
    let Ok(()) = forest.top_down(all, order, |branch, members| {
        finish(&mut listed, &mut path, branch.depth + 1);
        let [mut own, mut totals] = [[Weight::default(); 2]; 2];
        for member in members {
            let side = usize::from(member.index >= first_new);
            own[side] += forest.own(member.index);
            totals[side] += forest.total(member.index);
        }
        let [old, new] = scale.change(own).values;
        path.push(listed.len());
        listed.push(Shared {
            row: branch.depth + 1,
            function: Some(branch.label),
            totals,
            width: old.max(new),
        });
        Ok::<_, Infallible>(())
    });
    finish(&mut listed, &mut path, 1);
    listed
}

pub(super) fn write(
    comparison: &Comparison<'_>,
    settings: &Settings,
    out: &mut dyn Write,
) -> io::Result<()> {
    let Comparison { views, matching } = comparison;
    let scale = Scale::new(*views, settings.shares);
    let least = settings.threshold.unwrap_or(THRESHOLD);
    // The whole graph is at least as wide as the larger profile.
    let [old, new] = scale.whole().values;
    let tree = shared_tree(comparison, &scale, old.max(new) * least / 100.0);
    let share = |branch: &Shared| 100.0 * branch.width / tree[0].width.max(f64::MIN_POSITIVE);
    let block = |branch: &Shared| {
        let item = branch.function.map(|it| &matching.functions[it as usize]);
        let change = scale.change(branch.totals);
        let [old, new] = change.values;
        let lightness = 88 - (30.0 * change.amount.abs() / old.max(new)) as u32;
        let [old, new] = change.values.map(|value| scale.value(value));
        let mut detail = format!("{old} to {new}: {}", scale.sentence(&change));
        detail.extend(item.map(|item| format!(", in {}", item.file)));
        let colour = match change.amount {
            _ if change.noise => GREY,
            0.0 => GREY,
            ..0.0 => (215, 90, lightness),
            _ => (0, 90, lightness),
        };
        Block {
            row: branch.row,
            share: share(branch),
            name: item.map_or(BASE, |item| &item.name).into(),
            detail,
            colour,
        }
    };
    let shown = tree.iter().filter(|it| it.row == 0 || share(it) >= least);
    let blocks = Vec::from_iter(shown.map(block));
    let [before, after] = views.map(|view| shorten(&subject(view.profile), 42).into_owned());
    let picture = Picture {
        title: format!("{before} → {after}"),
        subtitle: format!(
            "Change: {}. With its callees, red grew, blue shrank, and grey is within noise.",
            scale.sentence(&scale.whole())
        ),
    };
    draw(&picture, &blocks, out)
}
