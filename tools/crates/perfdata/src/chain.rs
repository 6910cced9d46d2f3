// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns a sample's call chain into a stack.

use crate::bytes::Bytes;
use crate::objects::Objects;
use crate::tasks::{MODE, MODE_KERNEL, MODE_USER};
use crate::{Attr, Sample, Tasks, sample_type};
use oxprof_profile::{FileId, Location, LocationId, Profile, StackEnd, StackId};
use rustc_hash::FxHashMap;

/// Entries from here up say whose the next addresses are: `PERF_CONTEXT_`.
const CONTEXT_MAX: u64 = -4095i64 as u64;
const CONTEXT_KERNEL: u64 = -128i64 as u64;
const CONTEXT_USER: u64 = -512i64 as u64;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Frame {
    /// Within the instruction: a return address less one.
    address: u64,
    mode: u16,
}

const RECENT_BITS: u32 = 12;

#[derive(Default)]
pub(crate) struct Chains {
    locations: FxHashMap<(FileId, u64), LocationId>,
    /// The present sample's, innermost first.
    frames: Vec<Frame>,
    /// The locations of those that it does not share with the sample before.
    found: Vec<LocationId>,
    /// The stack of the sample before, outermost first. Most of it is usually the same.
    previous: Vec<(Frame, StackId)>,
    /// Mapped frames by their hash, each with the `era` in which it had that location.
    recent: Vec<(Frame, u64, LocationId)>,
    /// Rises, from 1, when the process or its mappings change, or time goes backwards.
    era: u64,
    previous_key: Option<(u32, u64)>,
    previous_time: u64,
}

impl Chains {
    pub fn stack(
        &mut self,
        profile: &mut Profile,
        tasks: &mut Tasks<'_>,
        attr: &Attr,
        misc: u16,
        sample: &Sample<'_>,
    ) -> (StackId, StackEnd) {
        let mut end = self.split(attr, misc & MODE, sample);
        let pid = sample.id.pid.unwrap_or(u32::MAX);
        let time = sample.id.time.unwrap_or(u64::MAX);
        let key = Some((pid, tasks.version));
        if key != self.previous_key || time < self.previous_time {
            self.previous.clear();
            self.era += 1;
            let stale = (self.frames[0], 0, LocationId(0));
            self.recent.resize(1 << RECENT_BITS, stale);
        }
        (self.previous_key, self.previous_time) = (key, time);
        let pairs = self.frames.iter().rev().zip(&self.previous);
        let mut shared = pairs.take_while(|(frame, old)| **frame == old.0).count();

        let mut leaf_is_mapped = true;
        self.found.clear();
        for (depth, &frame) in self.frames[..self.frames.len() - shared].iter().enumerate() {
            let hash = frame.address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - RECENT_BITS);
            let recent = &mut self.recent[hash as usize];
            if (recent.0, recent.1) == (frame, self.era) {
                self.found.push(recent.2);
                continue;
            }
            let space = match frame.mode {
                MODE_KERNEL => Some(&tasks.kernel_space),
                MODE_USER => tasks.space(pid),
                _ => None,
            };
            // A sample that came out of order must not take the name of a later mapping.
            let mapping = space.and_then(|space| space.find(frame.address));
            let mapping = mapping.copied().filter(|mapping| mapping.since <= time);
            let (object, offset) = match mapping {
                Some(mapping) => (mapping.object, mapping.offset_of(frame.address)),
                // Without frame pointers the kernel follows whatever is in the register.
                None if depth > 0 && frame.mode == MODE_USER => {
                    (end, shared) = (StackEnd::NotCode, 0);
                    break;
                }
                None => (Objects::UNKNOWN, frame.address),
            };
            let file = tasks.objects.file_id(profile, object);
            let location = *self
                .locations
                .entry((file, offset))
                .or_insert_with(|| profile.locations.push(Location::new(file, offset)));
            match mapping {
                Some(_) => *recent = (frame, self.era, location),
                None => leaf_is_mapped &= depth > 0,
            }
            self.found.push(location);
        }

        self.previous.truncate(shared);
        let mut caller = self.previous.last().map(|caller| caller.1);
        let new = self.frames.iter().zip(&self.found).rev();
        self.previous.extend(new.map(|(&frame, &location)| {
            let stack = profile.stacks.intern(caller, location);
            (frame, *caller.insert(stack))
        }));
        // There is always a first frame, and it is never dropped.
        let stack = self.previous[self.previous.len() - 1].1;
        if !leaf_is_mapped {
            self.previous.pop();
        }
        (stack, end)
    }

    /// Fills `self.frames`.
    fn split(&mut self, attr: &Attr, mut mode: u16, sample: &Sample<'_>) -> StackEnd {
        self.frames.clear();
        let address = sample.ip;
        self.frames.push(Frame { address, mode });
        let (mut interrupted, mut depth) = (true, 0);
        for word in Bytes(sample.chain).words() {
            if word >= CONTEXT_MAX {
                mode = match word {
                    CONTEXT_KERNEL => MODE_KERNEL,
                    CONTEXT_USER => MODE_USER,
                    _ => return StackEnd::NoUserState,
                };
                interrupted = true;
                continue;
            }
            // The chain starts at the interrupted instruction, which a precise sample improves on.
            if depth > 0 || mode != self.frames[0].mode {
                let address = word.wrapping_sub((!interrupted).into());
                self.frames
                    .extend((word != 0).then_some(Frame { address, mode }));
            }
            (interrupted, depth) = (false, depth + 1);
        }
        if !attr.has(sample_type::CALLCHAIN) || attr.no_user_chain {
            StackEnd::NotWalked
        } else if depth >= attr.max_stack {
            StackEnd::DepthLimit
        } else {
            StackEnd::Whole
        }
    }
}
