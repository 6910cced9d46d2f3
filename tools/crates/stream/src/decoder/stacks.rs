// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns the frames of a sample into a stack, mostly without touching a hash table.

use super::locations::Locations;
use oxprof_abi::{Frame, RuntimeAddress};
use oxprof_profile::{Profile, StackId};

/// The cache has 65,536 slots of 16 bytes. A miss costs two look-ups in hash tables.
const SLOT_BITS: u32 = 16;
const SLOTS: usize = 1 << SLOT_BITS;
/// The cache remembers 1,024 lists of callers.
const CHAIN_BITS: u32 = 10;
/// The multiplier of Fibonacci hashing: 2 to the 64th, divided by the golden ratio.
const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;

/// A stack's ID plus one. The value 0 stands for the stack without frames.
type Handle = u32;

fn stack(handle: Handle) -> Option<StackId> {
    handle.checked_sub(1).map(StackId)
}

/// The two top bits of a slot's tag say whether the slot holds a user or a kernel frame. One of the
/// bits is always set, so an empty slot matches no frame.
const USER: u32 = 1 << 30;
const KERNEL: u32 = 2 << 30;

/// Stands for every stack that has an anonymous frame.
///
/// The meaning of such a frame depends on the process and the time, so its stack cannot be cached.
/// Caching this mark instead means that the usual stacks never have to be searched for such frames.
pub const INCOMPLETE: StackId = StackId(USER - 2);

/// Remembers which stack the frames of earlier samples became.
///
/// The profile stores stacks as a tree, so interning a stack takes a hash look-up for each frame.
/// Samples repeat themselves, and three caches make use of that:
///
/// - `chains` maps the whole list of a sample's user callers to its stack, with one comparison.
/// - `last` shares the outer frames of the previous new list, when `chains` misses.
/// - `slots` maps one frame on top of one caller to its stack, in a direct-mapped table.
pub struct StackCache {
    slots: Slots,
    /// Recent lists of callers, each with its stack. A list's hash is its index.
    chains: Vec<(Vec<u64>, Handle)>,
    /// The frames of the latest list that missed, outermost first, each with the stack up to it.
    last: Vec<(u64, Handle)>,
}

impl Default for StackCache {
    fn default() -> Self {
        let slots = vec![[0; 2]; SLOTS].try_into();
        Self {
            slots: Slots(slots.unwrap_or_else(|_| unreachable!("the lengths are equal"))),
            chains: vec![Default::default(); 1 << CHAIN_BITS],
            last: Vec::new(),
        }
    }
}

impl StackCache {
    /// Forgets everything. Call this when a frame or a stack's ID changes its meaning.
    pub fn clear(&mut self) {
        self.slots.0.fill([0; 2]);
        self.chains.iter_mut().for_each(|chain| chain.0.clear());
        self.last.clear();
    }

    /// The stack with these frames, which run from the innermost outwards, or else [`INCOMPLETE`].
    /// A sample without frames gets one unknown frame.
    #[inline(always)]
    pub fn intern(
        &mut self,
        locations: &mut Locations,
        profile: &mut Profile,
        kernel: &[u64],
        user: &[u64],
    ) -> StackId {
        let mut top = match *user {
            [] if kernel.is_empty() => self.slots.push(
                locations,
                profile,
                USER,
                0,
                Frame::Unknown(Default::default()).word(),
            ),
            [] => 0,
            [frame] => self.slots.push(locations, profile, USER, 0, frame),
            [frame, ref callers @ ..] => {
                let callers = self.chain(locations, profile, callers);
                self.slots.push(locations, profile, USER, callers, frame)
            }
        };
        for &frame in kernel.iter().rev() {
            top = self.slots.push(locations, profile, KERNEL, top, frame);
        }
        StackId(top - 1)
    }

    /// The stack of these user frames, of which there is at least one.
    #[inline(always)]
    fn chain(&mut self, locations: &mut Locations, profile: &mut Profile, user: &[u64]) -> Handle {
        let mix = |hash: u64, frame: &u64| hash.rotate_left(5).wrapping_add(*frame);
        let index = (user.iter().fold(0, mix).wrapping_mul(MIXER) >> (64 - CHAIN_BITS)) as usize;
        if self.chains[index].0 != user {
            self.chains[index].1 = self.new_chain(locations, profile, user);
            user.clone_into(&mut self.chains[index].0);
        }
        self.chains[index].1
    }

    #[inline(never)]
    fn new_chain(
        &mut self,
        locations: &mut Locations,
        profile: &mut Profile,
        user: &[u64],
    ) -> Handle {
        let mut pairs = self.last.iter().zip(user.iter().rev());
        let shared = pairs.position(|(last, frame)| last.0 != *frame);
        let shared = shared.unwrap_or(self.last.len().min(user.len()));
        self.last.resize(user.len(), (0, 0));
        let (kept, new) = self.last.split_at_mut(shared);
        let mut top = kept.last().map_or(0, |last| last.1);
        for (last, &frame) in new.iter_mut().zip(user[..user.len() - shared].iter().rev()) {
            top = self.slots.push(locations, profile, USER, top, frame);
            *last = (frame, top);
        }
        top
    }
}

/// A direct-mapped cache. A slot's first word is a frame. Its second word has a tag in the low
/// half, made of the frame's kind and its caller, and the resulting stack in the high half.
struct Slots(Box<[[u64; 2]; SLOTS]>);

impl Slots {
    /// The stack that has `frame` on top of `caller`.
    #[inline(always)]
    fn push(
        &mut self,
        locations: &mut Locations,
        profile: &mut Profile,
        kind: u32,
        caller: Handle,
        frame: u64,
    ) -> Handle {
        let tag = kind | caller;
        let mixed = (frame ^ (u64::from(caller) << 20)).wrapping_mul(MIXER);
        let slot = &mut self.0[(mixed >> (64 - SLOT_BITS)) as usize];
        if slot[0] != frame || slot[1] as u32 != tag {
            let top = look_up(locations, profile, kind, caller, frame);
            *slot = [frame, oxprof_abi::pair(tag, top)];
        }
        (slot[1] >> 32) as Handle
    }
}

/// The slow path of [`Slots::push`], which asks the profile.
#[cold]
#[inline(never)]
fn look_up(
    locations: &mut Locations,
    profile: &mut Profile,
    kind: u32,
    caller: Handle,
    frame: u64,
) -> Handle {
    let is_anonymous = kind == USER && matches!(Frame::of(frame), Frame::Anonymous(_));
    if is_anonymous || stack(caller) == Some(INCOMPLETE) {
        return INCOMPLETE.0 + 1;
    }
    let location = match kind {
        KERNEL => locations.kernel(profile, RuntimeAddress(frame)),
        _ => locations.user(profile, frame),
    };
    profile.stacks.intern(stack(caller), location).0 + 1
}
