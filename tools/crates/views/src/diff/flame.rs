// SPDX-License-Identifier: MIT OR Apache-2.0

//! The differential flame graph.
//!
//! Each stack is as wide as the larger of its two costs, so that code which is gone from the new
//! profile can still be seen.

use super::change::Scale;
use super::{Comparison, Settings};
use crate::Weight;
use crate::code::Frame;
use crate::export::flame::{Appearance, GREY, Picture, draw};
use crate::report::summary::subject;
use crate::text::shorten;
use crate::tree::Tree;
use std::io::{self, Write};

/// Widths are whole numbers, so shares are multiplied by this to keep their fractions.
const STEPS_PER_POINT: f64 = 1e9;

pub(super) fn write(
    comparison: &Comparison<'_>,
    settings: &Settings,
    out: &mut dyn Write,
) -> io::Result<()> {
    let Comparison { views, matching } = comparison;
    // Both profiles share one tree, so that a stack has the same node in each. After a profile is
    // added, its self weights are moved into `own[side]`, which leaves zeros for the next.
    let mut tree = Tree::default();
    let mut own = [0, 1].map(|side| {
        let label = |_, frame: Frame| matching.function_of[side][frame.routine as usize];
        tree.add(&views[side], |_| None, label, false);
        Vec::from_iter(tree.nodes.iter_mut().map(|it| std::mem::take(&mut it.own)))
    });
    own[0].resize(tree.nodes.len(), Weight::default());
    let scale = Scale::new(*views, settings.shares);
    let steps = if scale.shares { STEPS_PER_POINT } else { 1.0 };
    let width = |(&old, &new)| {
        let [old, new] = scale.change([old, new]).values;
        Weight {
            cost: (old.max(new) * steps) as u64,
            count: 0,
        }
    };
    let widths = tree.sum_up(own[0].iter().zip(&own[1]).map(width).collect());
    let [old, new] = own.map(|own| tree.sum_up(own));
    let item = |index: usize| &matching.functions[tree.nodes[index].label as usize];
    let appearance = |index: usize| {
        let change = scale.change([old[index], new[index]]);
        let [old, new] = change.values;
        let lightness = 88 - (30.0 * change.amount.abs() / old.max(new)) as u32;
        let [old, new] = change.values.map(|value| scale.value(value));
        let mut detail = format!("{old} to {new}: {}", scale.sentence(&change));
        detail.extend((index > 0).then(|| format!(", in {}", item(index).file)));
        let colour = match change.amount {
            _ if change.noise => GREY,
            0.0 => GREY,
            ..0.0 => (215, 90, lightness),
            _ => (0, 90, lightness),
        };
        Appearance { detail, colour }
    };
    let [before, after] = views.map(|view| shorten(&subject(view.profile), 42).into_owned());
    let picture = Picture {
        title: format!("{before} → {after}"),
        subtitle: format!(
            "Change: {}. With its callees, red grew, blue shrank, and grey is within noise.",
            scale.sentence(&scale.whole())
        ),
        threshold: settings.threshold,
    };
    let name = |index| &*item(index).name;
    draw(&picture, &tree, &widths, name, appearance, out)
}
