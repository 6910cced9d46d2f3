// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns the frames of a sample into a stack, mostly without touching a hash table.

use crate::code::Code;
use oxprof_abi::Frame;
use oxprof_profile::{Profile, StackId};

/// 65,536 slots of 16 bytes. A miss costs two look-ups in hash tables.
const SLOT_BITS: u32 = 16;
const SLOTS: usize = 1 << SLOT_BITS;
const CHAIN_BITS: u32 = 10;
const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;

/// A stack's ID plus one; 0 is the stack without frames.
type Handle = u32;

fn stack(handle: Handle) -> Option<StackId> {
    handle.checked_sub(1).map(StackId)
}

/// The two top bits of a slot's tag say what kind of frame it holds, so 0 is an empty slot.
const USER: u32 = 1 << 30;
const KERNEL: u32 = 2 << 30;

/// Stands for every stack that has an anonymous frame. What such a frame means depends on the
/// process and the time, and this way no other stack has to be searched for one.
pub const ANONYMOUS: StackId = StackId(USER - 2);

pub struct Interner {
    slots: Slots,
    /// Recent lists of callers, by their hash, each with its stack.
    chains: Vec<(Vec<u64>, Handle)>,
    /// The last such list that was new, outermost first, each with the stack up to it.
    last: Vec<(u64, Handle)>,
}

impl Default for Interner {
    fn default() -> Self {
        let slots = vec![[0; 2]; SLOTS].try_into();
        Self {
            slots: Slots(slots.unwrap_or_else(|_| unreachable!("the lengths are equal"))),
            chains: vec![Default::default(); 1 << CHAIN_BITS],
            last: Vec::new(),
        }
    }
}

impl Interner {
    /// Must be called when a frame or a stack's ID changes its meaning.
    pub fn clear(&mut self) {
        self.slots.0.fill([0; 2]);
        self.chains.iter_mut().for_each(|chain| chain.0.clear());
        self.last.clear();
    }

    /// The stack with these frames, which run from the innermost outwards.
    #[inline(always)]
    pub fn intern(
        &mut self,
        code: &mut Code,
        profile: &mut Profile,
        kernel: &[u64],
        user: &[u64],
    ) -> StackId {
        let mut top = match *user {
            [] if kernel.is_empty() => {
                self.slots
                    .push(code, profile, USER, 0, Frame::Unknown(0).word())
            }
            [] => 0,
            [frame] => self.slots.push(code, profile, USER, 0, frame),
            [frame, ref callers @ ..] => {
                let callers = self.chain(code, profile, callers);
                self.slots.push(code, profile, USER, callers, frame)
            }
        };
        for &frame in kernel.iter().rev() {
            top = self.slots.push(code, profile, KERNEL, top, frame);
        }
        StackId(top - 1)
    }

    /// The stack of these user frames, of which there is at least one.
    #[inline(always)]
    fn chain(&mut self, code: &mut Code, profile: &mut Profile, user: &[u64]) -> Handle {
        let mix = |hash: u64, frame: &u64| hash.rotate_left(5).wrapping_add(*frame);
        let index = (user.iter().fold(0, mix).wrapping_mul(MIXER) >> (64 - CHAIN_BITS)) as usize;
        if self.chains[index].0 != user {
            self.chains[index].1 = self.new_chain(code, profile, user);
            user.clone_into(&mut self.chains[index].0);
        }
        self.chains[index].1
    }

    #[inline(never)]
    fn new_chain(&mut self, code: &mut Code, profile: &mut Profile, user: &[u64]) -> Handle {
        let mut pairs = self.last.iter().zip(user.iter().rev());
        let shared = pairs.position(|(last, frame)| last.0 != *frame);
        let shared = shared.unwrap_or(self.last.len().min(user.len()));
        self.last.resize(user.len(), (0, 0));
        let (kept, new) = self.last.split_at_mut(shared);
        let mut top = kept.last().map_or(0, |last| last.1);
        for (last, &frame) in new.iter_mut().zip(user[..user.len() - shared].iter().rev()) {
            top = self.slots.push(code, profile, USER, top, frame);
            *last = (frame, top);
        }
        top
    }
}

/// Each slot is a frame, and `tag:stack`, where the tag is the frame's kind and its caller.
struct Slots(Box<[[u64; 2]; SLOTS]>);

impl Slots {
    #[inline(always)]
    fn push(
        &mut self,
        code: &mut Code,
        profile: &mut Profile,
        kind: u32,
        caller: Handle,
        frame: u64,
    ) -> Handle {
        let tag = kind | caller;
        let mixed = (frame ^ (u64::from(caller) << 20)).wrapping_mul(MIXER);
        let slot = &mut self.0[(mixed >> (64 - SLOT_BITS)) as usize];
        if slot[0] != frame || slot[1] as u32 != tag {
            let top = look_up(code, profile, kind, caller, frame);
            *slot = [frame, oxprof_abi::pair(tag, top)];
        }
        (slot[1] >> 32) as Handle
    }
}

#[cold]
#[inline(never)]
fn look_up(
    code: &mut Code,
    profile: &mut Profile,
    kind: u32,
    caller: Handle,
    frame: u64,
) -> Handle {
    let is_anonymous = kind == USER && matches!(Frame::of(frame), Frame::Anonymous(_));
    if is_anonymous || stack(caller) == Some(ANONYMOUS) {
        return ANONYMOUS.0 + 1;
    }
    let location = match kind {
        KERNEL => code.kernel_location(profile, frame),
        _ => code.user_location(profile, frame),
    };
    profile.stacks.intern(stack(caller), location).0 + 1
}
