// SPDX-License-Identifier: MIT OR Apache-2.0

//! Decodes ETMv4 and ETE.
//!
//! OpenCSD takes frames apart and parses packets. The path through the code is followed by
//! [`follower`] where it can, which decodes each block only once, and otherwise by OpenCSD too.

mod a64;
mod code;
mod follower;
mod guard;
mod health;
mod opencsd;
mod walker;

use crate::Given;
use crate::flow::Flow;
use crate::fragments::Fragment;
use crate::layout::{self, Layout};
use anyhow::{Result, ensure};
use code::Code;
use follower::Follower;
use opencsd::{Element, Packet, Receiver, Tree};
use oxprof_symbols::Search;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::hash_map::Entry;
use walker::Walker;

/// A trace unit synchronises at the start of a session, so this much trace should have done so.
const SYNCED_SIZE: u64 = 256;

/// Sends the whole trace to `flow`, and returns warnings.
pub fn decode<'a, F: Flow>(
    layout: &'a Layout,
    search: &'a Search,
    given: Option<Given<'a>>,
    flow: &'a mut F,
) -> Result<Vec<String>> {
    let code = Code::new(&layout.profile.files, search, given);
    let low: FxHashSet<_> = layout.spaces.files_below(1 << 32).collect();
    let aarch32 = low.into_iter().any(|file| code.is_aarch32(file));
    let units = layout.units.iter().enumerate();
    let mut session = Session {
        walker: Walker::new(layout, code, flow),
        followers: units.map(|(n, unit)| Follower::new(n, unit)).collect(),
    };
    let (mut trees, mut guards) = (Trees::default(), Trees::default());
    let follow = |lane: usize| aarch32 || layout.units[lane].speculates_or_summarises();
    let mut fragments = layout.fragments.iter().peekable();
    let mut decode_until = |session: &mut Session<'a, F>, record: u64| {
        while let Some(fragment) = fragments.next_if(|next| next.place.record <= record) {
            let (tree, lanes) = trees.get(layout, fragment, follow)?;
            if lanes.iter().any(|&lane| follow(lane)) {
                let (guard, _) = guards.get(layout, fragment, |_| false)?;
                if !guard::admits(layout, fragment, guard, &mut session.walker.health)? {
                    continue;
                }
            }
            session.decode(layout, fragment, tree, lanes, fragments.peek().is_none())?;
        }
        anyhow::Ok(())
    };
    layout::visit(&layout.perf, |moment, record| {
        decode_until(&mut session, moment.record)?;
        session.walker.flow.record(record)
    })?;
    decode_until(&mut session, u64::MAX)?;
    let walker = session.walker;
    walker.flow.check()?;
    let mut warnings = layout.profile.warnings.clone();
    walker.health.judge(&walker.code, &mut warnings)?;
    Ok(warnings)
}

/// Whether time passes in the trace.
pub fn has_timestamps(layout: &Layout) -> Result<bool> {
    #[derive(Default)]
    struct Watch {
        first: Option<u64>,
        moved: bool,
    }
    impl Receiver for Watch {
        fn packet(&mut self, _lane: usize, packet: Packet) {
            if let Packet::Timestamp(ticks @ 1..) = packet {
                self.moved |= *self.first.get_or_insert(ticks) != ticks;
            }
        }
    }
    let (mut watch, mut trees) = (Watch::default(), Trees::default());
    for fragment in &layout.fragments {
        let (tree, _) = trees.get(layout, fragment, |_| false)?;
        layout.read(fragment, |bytes| {
            tree.feed(&mut watch, bytes);
            Ok(!watch.moved)
        })?;
        if watch.moved {
            break;
        }
        tree.reset(&mut watch);
    }
    Ok(watch.moved)
}

/// A tree and its lanes.
type Decoders<R> = (Tree<R>, Vec<usize>);

/// The decoders for each kind of fragment: framed or not, and from which source.
struct Trees<R>(FxHashMap<(bool, Option<u32>), Decoders<R>>);

impl<R> Default for Trees<R> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<R: Receiver> Trees<R> {
    fn get(
        &mut self,
        layout: &Layout,
        fragment: &Fragment,
        follow: impl Fn(usize) -> bool,
    ) -> Result<&mut Decoders<R>> {
        let source = match fragment.framed {
            true => layout.sink(fragment),
            false => fragment.cpu,
        };
        let vacant = match self.0.entry((fragment.framed, source)) {
            Entry::Occupied(entry) => return Ok(entry.into_mut()),
            Entry::Vacant(entry) => entry,
        };
        let sources = layout.sources(fragment);
        ensure!(
            !sources.is_empty(),
            "it does not say which trace unit made its trace; record it again with a newer perf"
        );
        let mut tree = Tree::new(fragment.framed)?;
        for &(lane, id) in &sources {
            tree.add(lane, &layout.units[lane], id, follow(lane))?;
        }
        Ok(vacant.insert((tree, sources.iter().map(|&(lane, _)| lane).collect())))
    }
}

struct Session<'a, F> {
    walker: Walker<'a, F>,
    followers: Vec<Follower>,
}

impl<F: Flow> Session<'_, F> {
    fn decode(
        &mut self,
        layout: &Layout,
        fragment: &Fragment,
        tree: &mut Tree<Self>,
        lanes: &[usize],
        is_last: bool,
    ) -> Result<()> {
        self.walker.flow.begin(fragment.place);
        for &lane in lanes {
            self.walker.begin(lane, fragment);
        }
        let in_sync = self.walker.health.in_sync;
        layout.read(fragment, |bytes| {
            let failures = tree.feed(self, bytes);
            self.walker.health.damaged += failures;
            self.walker.flow.check().map(|()| true)
        })?;
        tree.finish(self);
        if self.walker.health.in_sync == in_sync && fragment.size() >= SYNCED_SIZE {
            self.walker.health.unaligned += 1;
        }
        for &lane in lanes {
            if is_last {
                self.walker.end(lane, self.followers[lane].next());
            }
            self.reset(lane);
        }
        tree.reset(self);
        Ok(())
    }
}

impl<F: Flow> Receiver for Session<'_, F> {
    #[inline]
    fn packet(&mut self, lane: usize, packet: Packet) {
        self.followers[lane].packet(&mut self.walker, packet);
    }

    fn reset(&mut self, lane: usize) {
        self.followers[lane].reset(&mut self.walker);
    }

    fn element(&mut self, lane: usize, element: Element) {
        self.walker.element(lane, element);
    }

    fn code(&mut self, lane: usize, address: u64) -> &[u8] {
        self.walker.bytes(lane, address)
    }
}
