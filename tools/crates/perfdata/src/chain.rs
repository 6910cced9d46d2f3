// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns the frames of a sample into a stack of the profile.
//!
//! This is the hot path of reading perf.data. Two caches keep most frames from being looked up in
//! the mappings: the stack of the previous sample, whose outer frames are usually the same, and a
//! small table of recently seen addresses.

use crate::callers::Frame;
use crate::objects::Objects;
use crate::{Mode, SampleId, Tasks};
use oxprof_abi::FileOffset;
use oxprof_profile::{FileId, Location, LocationId, Profile, StackEnd, StackId};
use rustc_hash::FxHashMap;

/// The table of recent frames has two to the power of this many slots.
const RECENT_BITS: u32 = 12;

/// Converts call chains, and remembers what it can reuse for the next sample.
#[derive(Default)]
pub(crate) struct Chains {
    locations: FxHashMap<(FileId, FileOffset), LocationId>,
    /// The locations of the frames that the current sample does not share with the previous one.
    found: Vec<LocationId>,
    /// The frames of the previous sample, outermost first, each with the stack that ends at it.
    previous: Vec<(Frame, StackId)>,
    /// Recently looked up frames, by the hash of their address. A slot is valid only if it was
    /// filled in the current `generation`.
    recent: Vec<(Frame, u64, LocationId)>,
    /// Counts from 1, and rises whenever the caches become invalid: when the process or any mapping
    /// changes, or when time goes backwards.
    generation: u64,
    /// The previous sample's process, and the version of the mappings at that time.
    previous_key: Option<(u32, u64)>,
    previous_time: u64,
}

impl Chains {
    /// Adds the stack of a sample's `frames`, innermost first, to `profile`. Returns the stack and
    /// the reason why it ends, which is `end` unless a frame turns out not to be code.
    pub fn stack(
        &mut self,
        profile: &mut Profile,
        tasks: &mut Tasks<'_>,
        id: &SampleId,
        frames: &[Frame],
        mut end: StackEnd,
    ) -> (StackId, StackEnd) {
        let pid = id.task.pid;
        let time = id.time.unwrap_or(u64::MAX);
        let key = Some((pid, tasks.version));
        if key != self.previous_key || time < self.previous_time {
            self.previous.clear();
            self.generation += 1;
            let stale = (frames[0], 0, LocationId(0));
            self.recent.resize(1 << RECENT_BITS, stale);
        }
        (self.previous_key, self.previous_time) = (key, time);
        let pairs = frames.iter().rev().zip(&self.previous);
        let mut shared = pairs.take_while(|(frame, old)| **frame == old.0).count();

        let mut leaf_is_mapped = true;
        self.found.clear();
        for (depth, &frame) in frames[..frames.len() - shared].iter().enumerate() {
            let hash = frame.address.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - RECENT_BITS);
            let recent = &mut self.recent[hash as usize];
            if (recent.0, recent.1) == (frame, self.generation) {
                self.found.push(recent.2);
                continue;
            }
            let space = match frame.mode {
                Mode::Kernel => Some(&tasks.kernel_space),
                Mode::User => tasks.space(pid),
                _ => None,
            };
            // A sample that came out of order must not take the name of a later mapping.
            let mapping = space.and_then(|space| space.find(frame.address));
            let mapping = mapping.copied().filter(|mapping| mapping.since <= time);
            let (object, offset) = match mapping {
                Some(mapping) => (
                    tasks.object_in(pid, &mapping),
                    mapping.offset_of(frame.address),
                ),
                // In code without frame pointers, the kernel follows whatever the register holds. A
                // caller outside every mapping shows that, so the stack ends here.
                None if depth > 0 && frame.mode == Mode::User => {
                    (end, shared) = (StackEnd::NotCode, 0);
                    break;
                }
                None if frame.mode == Mode::Kernel => (tasks.kernel, FileOffset(frame.address.0)),
                None => (Objects::UNKNOWN, FileOffset(frame.address.0)),
            };
            let file = tasks.objects.file_id(profile, object);
            let location = *self
                .locations
                .entry((file, offset))
                .or_insert_with(|| profile.locations.push(Location::new(file, offset.0)));
            match mapping {
                Some(_) => *recent = (frame, self.generation, location),
                None => leaf_is_mapped &= depth > 0,
            }
            self.found.push(location);
        }

        self.previous.truncate(shared);
        let mut caller = self.previous.last().map(|caller| caller.1);
        let new = frames.iter().zip(&self.found).rev();
        self.previous.extend(new.map(|(&frame, &location)| {
            let stack = profile.stacks.intern(caller, location);
            (frame, *caller.insert(stack))
        }));
        // `previous` is not empty, because the sampled instruction is always kept as a frame.
        let stack = self.previous[self.previous.len() - 1].1;
        // An unmapped address is acceptable only as the innermost frame, so the next sample must
        // not reuse it as a caller.
        if !leaf_is_mapped {
            self.previous.pop();
        }
        (stack, end)
    }
}
