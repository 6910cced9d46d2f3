// SPDX-License-Identifier: MIT OR Apache-2.0

//! What each thread owns, and how the thread shares that with its signal handlers.
//!
//! A signal often arrives in the middle of a hook, when the shadow stack is half changed. So a
//! thread has several shadow stacks, each in a [`Lane`]. A hook claims the first lane that is free.
//! Ordinary code uses lane 0, a handler that interrupted a hook uses lane 1, a handler that
//! interrupted one of those uses lane 2, and so on. Each lane has its own arcs in the table, and
//! the reader adds them up.

use crate::settings::settings;
use crate::shadow::Shadow;
use crate::stacks::Stacks;
use crate::table::Word;
use crate::{arch, epoch, layout, side_stack};
use oxprof_counter::Counter;
use std::cell::{Cell, UnsafeCell};
use std::sync::atomic::{AtomicU64, Ordering, compiler_fence};

/// How many hooks of one thread may be in progress at once.
const LANES: usize = 8;

arch::thread_variable!(local: Local);

/// The thread-local variable through which a hook finds its [`Thread`]. It begins as zeros.
pub struct Local {
    /// The thread's state. In the child of a fork this is the parent's until the first slow path,
    /// so most callers want [`Thread::current`].
    pub thread: Cell<Option<&'static Thread>>,
    /// The library's own code is running. Any instrumented function that it calls is not counted.
    pub in_library: Cell<bool>,
}

impl Local {
    /// The calling thread's copy.
    #[inline(always)]
    pub fn get() -> &'static Self {
        // SAFETY: The variable begins as zeros, which are a valid `Local`. `Local` is not `Sync`,
        // so the reference cannot leave the thread and outlive it.
        unsafe { &*local() }
    }

    /// Runs `work` on a [side stack](side_stack::run), with any hook that it causes kept off the
    /// slow path. Returns `None` if there is no memory for that stack.
    #[inline(always)]
    pub fn uncounted<T>(work: impl FnOnce() -> T) -> Option<T> {
        side_stack::run(|| {
            let before = Self::get().in_library.replace(true);
            let result = work();
            Self::get().in_library.set(before);
            result
        })
    }
}

/// What signal handlers have cost while they interrupted a lane's hook.
///
/// The handlers' lane fills this in, and the interrupted lane settles it on its next slow path.
#[derive(Default)]
pub struct Interruption {
    /// The counter's value when the first of the handlers began.
    pub from: Word,
    /// How much the counter gained while the handlers ran.
    pub gain: Word,
    /// How much of the gain was charged to the handlers. The rest was the overhead of their hooks.
    pub cost: Word,
}

/// A shadow stack, with a flag that lets one hook at a time use it.
///
/// # Invariants
///
/// `shadow` is reached only through a [`Claim`]. At most one claim that will be used again exists,
/// and `holder` is not 0 while it does.
#[derive(Default)]
pub struct Lane {
    /// The stack pointer of the hook that holds the claim, or 0.
    holder: Word,
    /// The fast path may use the lane only while the process is in this epoch.
    pub epoch: Word,
    shadow: UnsafeCell<Option<Box<Shadow>>>,
    /// The shadow stack's record in the table, which other lanes may read without a claim.
    pub record: Cell<Option<&'static layout::Thread<Word>>>,
    pub interruption: Interruption,
    /// The counter and the shadow stack's clock when the lane's outermost call began.
    pub began: Cell<(u64, u64)>,
}

impl Lane {
    /// Claims the lane for the hook whose caller has the stack pointer `sp`, if the lane is free.
    ///
    /// No atomic exchange is needed. Only a signal handler of the same thread can come between the
    /// test and the store, and the handler has released the lane again by the time it returns.
    #[inline(always)]
    pub fn claim(&self, sp: usize) -> Option<Claim<'_>> {
        if self.holder.get() != 0 {
            return None;
        }
        self.holder.set(sp as u64);
        compiler_fence(Ordering::SeqCst);
        Some(Claim(self))
    }

    /// The stack pointer of the hook that holds the claim, if one does.
    pub fn holder(&self) -> Option<usize> {
        Some(self.holder.get() as usize).filter(|&sp| sp != 0)
    }

    /// Frees the lane although a hook holds it.
    ///
    /// # Safety
    ///
    /// A jump is about to leave the holder's frame for good, so the holder never uses its claim
    /// again.
    pub unsafe fn abandon(&self) {
        self.holder.set(0u64);
    }
}

/// The exclusive right to use a lane's shadow stack. Dropping the claim frees the lane.
pub struct Claim<'a>(&'a Lane);

impl Claim<'_> {
    /// The lane's shadow stack, which is `None` until the lane's first slow path.
    #[inline(always)]
    pub fn shadow(&mut self) -> &mut Option<Box<Shadow>> {
        // SAFETY: By the lane's invariant this is the only claim in use, and `&mut self` keeps the
        // borrow unique.
        unsafe { &mut *self.0.shadow.get() }
    }
}

impl Drop for Claim<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        compiler_fence(Ordering::SeqCst);
        self.0.holder.set(0u64);
    }
}

/// Everything that the hooks keep for one thread. Only that thread and its signal handlers use it.
pub struct Thread {
    /// Counts the chosen event for this thread.
    pub counter: Counter,
    /// The process's [`epoch`], kept here to save the fast path a load.
    pub epoch_word: &'static AtomicU64,
    pub lanes: [Lane; LANES],
    /// Which machine stack the thread is on. The slow path takes the value out while it runs.
    pub stacks: Cell<Stacks>,
    /// The high half of the epoch when the thread was set up, which differs after a fork.
    forks: u64,
}

impl Thread {
    /// The calling thread's state, unless the thread has not been set up in this process.
    pub fn current() -> Option<&'static Self> {
        let thread = Local::get().thread.get()?;
        (thread.forks == epoch::current() >> 32).then_some(thread)
    }

    /// Gives the calling thread a new state. This allocates, so the hooks must be switched off.
    pub fn create(epoch_word: &'static AtomicU64) -> Option<&'static Self> {
        let thread: &Self = Box::leak(Box::new(Self {
            counter: Counter::open(settings()?.event).ok()?,
            epoch_word,
            lanes: Default::default(),
            stacks: Cell::default(),
            forks: epoch::current() >> 32,
        }));
        thread.close_fast_path();
        Local::get().thread.set(Some(thread));
        Some(thread)
    }

    /// Sends the next hook in each of the thread's lanes down the slow path.
    pub fn close_fast_path(&self) {
        for lane in &self.lanes {
            lane.epoch.set(epoch::NEVER);
        }
    }

    /// Claims the first free lane, and returns the lane's index with the claim.
    #[inline]
    pub fn claim(&self, sp: usize) -> Option<(usize, Claim<'_>)> {
        let mut lanes = self.lanes.iter().enumerate();
        lanes.find_map(|(index, lane)| Some((index, lane.claim(sp)?)))
    }
}
