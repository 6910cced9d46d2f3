// SPDX-License-Identifier: MIT OR Apache-2.0

//! Decodes the trace of ETMv4 and ETE trace units.
//!
//! Decoding has three steps. The bytes of each unit are taken out of their frames, they are parsed
//! into packets, and the packets are followed through the program's code. The most frequent packet
//! holds atoms, each of which says whether the next branch was taken.
//!
//! The OpenCSD library ([`opencsd`]) always does the first two steps. The third is done by
//! [`follower`], which is much faster, if the code is 64-bit and the unit does not speculate.
//! Otherwise OpenCSD does it too, after [`guard`] has checked that the packets will not crash it.
//! Both followers find code and report runs through the [`walker`], and [`diagnostics`] counts what
//! could not be decoded.

mod a64;
mod code;
mod diagnostics;
mod follower;
mod guard;
mod opencsd;
mod walker;

use crate::UserBinary;
use crate::flow::Flow;
use crate::fragments::Fragment;
use crate::layout::{self, Layout};
use anyhow::{Result, ensure};
use code::Code;
use follower::Follower;
use opencsd::{Element, Packet, Receiver, Tree};
use oxprof_abi::RuntimeAddress;
use oxprof_symbols::Search;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::hash_map::Entry;
use walker::Walker;

/// A trace unit emits a sync point whenever tracing starts, so a fragment of this many bytes
/// without one is worth a warning.
const SYNCED_SIZE: u64 = 256;

/// Decodes the whole trace into `flow`, with the file's records between the fragments, and returns
/// warnings. It is an error if nothing can be decoded, or if the code does not match the trace.
pub fn decode<'a, F: Flow>(
    layout: &'a Layout,
    search: &'a Search,
    given: Option<UserBinary<'a>>,
    flow: &'a mut F,
) -> Result<Vec<String>> {
    let code = Code::new(&layout.profile.files, search, given);
    // Only a file that is mapped below 4 GiB can hold 32-bit code, so no other file needs to be
    // opened to find out.
    let low: FxHashSet<_> = layout.spaces.files_below(RuntimeAddress(1 << 32)).collect();
    let aarch32 = low.into_iter().any(|file| code.is_aarch32(file));
    let units = layout.units.iter().enumerate();
    let mut decoder = Decoder {
        walker: Walker::new(layout, code, flow),
        followers: units.map(|(n, unit)| Follower::new(n, unit)).collect(),
    };
    let (mut trees, mut guards) = (Trees::default(), Trees::default());
    let needs_opencsd = |lane: usize| aarch32 || layout.units[lane].speculates_or_summarises();
    let mut fragments = layout.fragments.iter().peekable();
    let mut decode_until = |decoder: &mut Decoder<'a, F>, record: u64| {
        while let Some(fragment) = fragments.next_if(|next| next.place.record <= record) {
            let (tree, lanes) = tree_for(&mut trees, layout, fragment, needs_opencsd)?;
            if lanes.iter().any(|&lane| needs_opencsd(lane)) {
                let (guard, _) = tree_for(&mut guards, layout, fragment, |_| false)?;
                if !guard::is_safe(layout, fragment, guard, &mut decoder.walker.diagnostics)? {
                    continue;
                }
            }
            decoder.decode(layout, fragment, tree, lanes, fragments.peek().is_none())?;
        }
        anyhow::Ok(())
    };
    layout::visit(&layout.perf, |moment, record| {
        decode_until(&mut decoder, moment.record)?;
        decoder.walker.flow.record(record)
    })?;
    decode_until(&mut decoder, u64::MAX)?;
    let walker = decoder.walker;
    walker.flow.check()?;
    let mut warnings = layout.profile.warnings.clone();
    walker.diagnostics.check(&walker.code, &mut warnings)?;
    Ok(warnings)
}

/// Whether the trace has two different timestamps. A unit whose timer is not running emits the same
/// value throughout.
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
        let (tree, _) = tree_for(&mut trees, layout, fragment, |_| false)?;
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

/// A tree of OpenCSD's decoders, and the lanes that it decodes.
type Decoders<R> = (Tree<R>, Vec<usize>);

/// The decoders for each kind of fragment. The key is whether the fragment is framed, and then its
/// sink if it is, or else its CPU.
type Trees<R> = FxHashMap<(bool, Option<u32>), Decoders<R>>;

/// The decoders for `fragment`, which are made on first use. `follow` says for each lane whether
/// OpenCSD is to follow the code, rather than only parse packets.
fn tree_for<'t, R: Receiver>(
    trees: &'t mut Trees<R>,
    layout: &Layout,
    fragment: &Fragment,
    follow: impl Fn(usize) -> bool,
) -> Result<&'t mut Decoders<R>> {
    let source = if fragment.framed {
        layout.sink(fragment)
    } else {
        fragment.cpu
    };
    let vacant = match trees.entry((fragment.framed, source)) {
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

/// Receives OpenCSD's output. Packets go to their lane's follower, and elements, which OpenCSD has
/// followed itself, go straight to the walker.
struct Decoder<'a, F> {
    walker: Walker<'a, F>,
    followers: Vec<Follower>,
}

impl<F: Flow> Decoder<'_, F> {
    /// Decodes one fragment with `tree`, which has decoders for `lanes`, and resets them all.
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
        let in_sync = self.walker.diagnostics.in_sync;
        layout.read(fragment, |bytes| {
            let failures = tree.feed(self, bytes);
            self.walker.diagnostics.damaged += failures;
            self.walker.flow.check().map(|()| true)
        })?;
        tree.finish(self);
        if self.walker.diagnostics.in_sync == in_sync && fragment.size() >= SYNCED_SIZE {
            self.walker.diagnostics.unaligned += 1;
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

impl<F: Flow> Receiver for Decoder<'_, F> {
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

    fn code(&mut self, lane: usize, address: RuntimeAddress) -> &[u8] {
        self.walker.bytes(lane, address)
    }
}
