// SPDX-License-Identifier: MIT OR Apache-2.0

//! Works out in which states the threads were within each frame of a flame graph, and so its colour.

use super::flame::Colour;
use super::labels::{Labels, named_tree};
use crate::{View, Weight, waits};
use oxprof_profile::ThreadState;
use rustc_hash::FxHashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;

pub(super) const LEGEND: &str =
    "Orange is mostly running, green runnable, blue sleeping, purple uninterruptible.";

/// The colour of a frame that is mostly in `state`. The `hash` of its name varies that a little.
pub(super) fn colour(state: ThreadState, hash: u32) -> Colour {
    let (hue, saturation) = match state {
        ThreadState::Running => (18, 92),
        ThreadState::Runnable => (100, 52),
        ThreadState::Sleeping => (196, 70),
        ThreadState::Uninterruptible => (272, 60),
        ThreadState::Blocked => (210, 25),
    };
    (hue + hash % 20, saturation, 66 + (hash >> 8) % 12)
}

/// Gives each branch of a tree a key that depends only on the names on the way to it.
#[derive(Default)]
pub(super) struct Paths(Vec<u64>);

impl Paths {
    /// Returns the key of the next branch, which has this `depth` and `name`.
    pub fn enter(&mut self, depth: usize, name: &str) -> u64 {
        self.0.truncate(depth);
        let key = BuildHasherDefault::<DefaultHasher>::default().hash_one((self.0.last(), name));
        self.0.push(key);
        key
    }
}

/// The weight of each state in each branch of a view's tree, by the keys of [`Paths`].
pub(super) struct States(FxHashMap<u64, Vec<(ThreadState, Weight)>>);

impl States {
    /// `threshold` is the least share of a branch that is drawn.
    pub fn of(view: &View<'_>, labels: &Labels<'_>, threshold: f64) -> io::Result<Self> {
        let (mut all, mut paths) = (FxHashMap::<_, Vec<_>>::default(), Paths::default());
        // The greatest state of a branch has at least this share.
        let kept = |total| view.share(total) >= threshold / ThreadState::ALL.len() as f64;
        for (state, _) in waits::by_state(view) {
            let entries = &view.entries_in(state);
            let part = View { entries, ..*view };
            named_tree(
                &part,
                labels,
                |name| name.into(),
                kept,
                |branch, name| {
                    let states = all.entry(paths.enter(branch.depth, name)).or_default();
                    states.push((state, branch.total));
                    Ok(())
                },
            )?;
        }
        Ok(Self(all))
    }

    /// The states of the branch `key` with their shares of its `total`, the greatest first.
    pub fn shares(&self, key: u64, total: Weight) -> Vec<(ThreadState, f64)> {
        let states = self.0.get(&key).into_iter().flatten();
        let mut shares = Vec::from_iter(states.map(|&(state, it)| (state, it.percent_of(total))));
        shares.sort_by(|a, b| b.1.total_cmp(&a.1));
        shares
    }
}
