// SPDX-License-Identifier: MIT OR Apache-2.0

//! The differential flame graph.
//!
//! Each stack is as wide as the larger of its two costs, so code that has gone is still seen.

use super::print::Speller;
use super::{Comparison, Options};
use crate::Weight;
use crate::export::flame::{GREY, Look, Picture, draw};
use crate::report::summary::subject;
use crate::text::shorten;
use crate::tree::Tree;
use std::io::{self, Write};

/// Widths are whole numbers, and a share is a small one.
const STEPS_PER_POINT: f64 = 1e9;

pub(super) fn write(
    comparison: &Comparison<'_>,
    options: &Options,
    out: &mut dyn Write,
) -> io::Result<()> {
    let Comparison { views, matching } = comparison;
    let mut tree = Tree::default();
    let mut own = [0, 1].map(|side| {
        let function_of = &matching.function_of[side];
        tree.add(
            &views[side],
            |_| None,
            |_, site| function_of[site.routine as usize],
            false,
        );
        let nodes = tree.nodes.iter_mut();
        nodes
            .map(|node| std::mem::take(&mut node.own))
            .collect::<Vec<_>>()
    });
    own[0].resize(tree.nodes.len(), Weight::default());
    let scale = comparison.scale(options);
    let steps = if options.shares { STEPS_PER_POINT } else { 1.0 };
    let width = |(&old, &new)| {
        let [old, new] = scale.change([old, new]).values;
        Weight {
            cost: (old.max(new) * steps) as u64,
            count: 0,
        }
    };
    let widths = tree.sum_up(own[0].iter().zip(&own[1]).map(width).collect());
    let [old, new] = own.map(|own| tree.sum_up(own));
    let speller = Speller {
        view: &views[1],
        shares: options.shares,
    };
    let item = |index: usize| &matching.functions[tree.nodes[index].label as usize];
    let look = |index: usize| {
        let change = scale.change([old[index], new[index]]);
        let [old, new] = change.values;
        let lightness = 88 - (30.0 * change.amount.abs() / old.max(new)) as u32;
        let mut detail = format!(
            "{} to {}: {}",
            speller.value(old),
            speller.value(new),
            speller.sentence(&change)
        );
        detail.extend((index > 0).then(|| format!(", in {}", item(index).file)));
        let colour = match change.amount {
            _ if change.noise => GREY,
            0.0 => GREY,
            ..0.0 => (215, 90, lightness),
            _ => (0, 90, lightness),
        };
        Look { detail, colour }
    };
    let [before, after] = views.map(|view| shorten(&subject(view.profile), 42).into_owned());
    let picture = Picture {
        title: format!("{before} → {after}"),
        subtitle: format!(
            "Change: {}. With its callees, red grew, blue shrank, and grey is within noise.",
            speller.sentence(&scale.whole())
        ),
        threshold: options.threshold,
    };
    draw(
        &picture,
        &tree,
        &widths,
        |index| &item(index).name,
        look,
        out,
    )
}
