// SPDX-License-Identifier: MIT OR Apache-2.0

//! What each thread owns, and how signal handlers take turns with it.
//!
//! A signal often lands in the middle of a hook. The handler's hooks then find that [`Lane`] taken
//! and use the next, which has a shadow stack and arcs of its own. The reader adds them up.

use crate::process::{self, epoch};
use crate::shadow::Shadow;
use crate::stacks::Stacks;
use crate::sys::{self, Undisturbed};
use crate::table::Word;
use crate::{arch, layout};
use oxprof_counter::Counter;
use std::cell::{Cell, UnsafeCell};
use std::ffi::c_void;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering, compiler_fence};

/// How many hooks of one thread may be in progress at once.
pub const LANES: usize = 8;

/// The thread-local variable. It begins as zeros.
pub struct Local {
    /// After a fork, it is the parent's until the first session.
    pub thread: Cell<Option<&'static Thread>>,
    /// Whatever calls a hook now was called by us, and is not counted.
    pub inside: Cell<bool>,
    /// How many calls of `dlclose` this thread is in.
    pub unloading: Cell<usize>,
}

impl Local {
    #[inline(always)]
    pub fn get() -> &'static Self {
        // SAFETY: Zeros are a valid `Local`. It is not `Sync`, so it cannot outlive its thread.
        unsafe { &*arch::local() }
    }

    /// Runs our own `work` with signals blocked, and with sessions refused.
    pub fn unobserved<T>(work: impl FnOnce() -> T) -> T {
        let _undisturbed = Undisturbed::begin();
        let before = Self::get().inside.replace(true);
        let result = work();
        Self::get().inside.set(before);
        result
    }
}

/// What handlers have used up while they interrupted a lane's hook.
#[derive(Default)]
pub struct Interruption {
    /// The counter when the first began.
    pub from: Word,
    /// How much the counter gained.
    pub gain: Word,
    /// How much of that was charged to them.
    pub cost: Word,
}

/// A shadow stack that one hook at a time may use.
///
/// # Invariants
///
/// Only the holder of the lane's [`Claim`] uses `shadow`, or else a session while there is none.
pub struct Lane {
    /// The stack pointer of the hook that holds the claim, or 0.
    holder: Word,
    /// The fast path is open while the process is in this epoch.
    pub epoch: Word,
    shadow: UnsafeCell<Option<Box<Shadow>>>,
    /// The shadow stack's record, for those without the claim.
    pub record: Cell<Option<&'static layout::Thread<Word>>>,
    pub interruption: Interruption,
    /// The counter and the clock when its outermost call began.
    pub began: Cell<(u64, u64)>,
}

impl Lane {
    fn new() -> Self {
        Self {
            holder: Word::new(0),
            epoch: Word::new(epoch::NEVER),
            shadow: UnsafeCell::new(None),
            record: Cell::new(None),
            interruption: Interruption::default(),
            began: Cell::new((0, 0)),
        }
    }

    /// A handler that comes between the test and the store has finished before we go on.
    #[inline(always)]
    pub fn claim(&self, sp: usize) -> Option<Claim<'_>> {
        if self.holder.get() != 0 {
            return None;
        }
        self.holder.set(sp as u64);
        compiler_fence(Ordering::SeqCst);
        Some(Claim(self))
    }

    /// The stack pointer of the hook that holds the claim.
    pub fn holder(&self) -> Option<usize> {
        Some(self.holder.get() as usize).filter(|&sp| sp != 0)
    }

    /// Takes the claim from its holder.
    ///
    /// # Safety
    ///
    /// A jump is about to leave the holder's frame for good.
    pub unsafe fn abandon(&self) {
        self.holder.set(0u64);
    }
}

/// The right to use a lane.
pub struct Claim<'a>(&'a Lane);

impl Claim<'_> {
    #[inline(always)]
    pub fn shadow(&mut self) -> &mut Option<Box<Shadow>> {
        // SAFETY: By the lane's invariant.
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

pub struct Thread {
    pub counter: Counter,
    pub epoch_word: &'static AtomicU64,
    pub lanes: [Lane; LANES],
    /// A session takes it out while it runs.
    pub stacks: Cell<Stacks>,
    /// The high half of the epochs of its process.
    forks: u64,
}

/// The key whose destructor retires a thread. The constructor asks first: setting one of glibc's
/// later keys calls the program's `calloc`, and a fork must not find it half made.
pub fn exit_key() -> Option<libc::pthread_key_t> {
    static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();
    *KEY.get_or_init(|| {
        let mut key = 0;
        // SAFETY: The library is never unloaded, so the destructor stays.
        (unsafe { libc::pthread_key_create(&mut key, Some(retire)) } == 0).then_some(key)
    })
}

impl Thread {
    /// The calling thread's, unless it has none in this process yet.
    pub fn current() -> Option<&'static Self> {
        Local::get()
            .thread
            .get()
            .filter(|thread| thread.forks == process::epoch() >> 32)
    }

    /// Gives the calling thread a new one. For sessions.
    pub fn create(epoch_word: &'static AtomicU64) -> Option<&'static Self> {
        process::lock()
            .retired
            .retain(|retired| sys::thread_exists(retired.tid));
        let thread: &Self = Box::leak(Box::new(Self {
            counter: process::counter()?,
            epoch_word,
            lanes: std::array::from_fn(|_| Lane::new()),
            stacks: Cell::default(),
            forks: process::epoch() >> 32,
        }));
        Local::get().thread.set(Some(thread));
        if let Some(key) = exit_key() {
            // SAFETY: The key is ours. Its value only has to be other than null.
            unsafe { libc::pthread_setspecific(key, std::ptr::dangling()) };
        }
        Some(thread)
    }

    /// Claims the first free lane, and returns its index too.
    #[inline]
    pub fn claim(&self, sp: usize) -> Option<(usize, Claim<'_>)> {
        self.lanes
            .iter()
            .enumerate()
            .find_map(|(index, lane)| Some((index, lane.claim(sp)?)))
    }
}

/// A thread that is ending. Other destructors may still call hooks, so a later thread frees it.
pub struct Retired {
    tid: i32,
    thread: *mut Thread,
}

// SAFETY: It is used only to free the thread's state, once the thread is gone.
unsafe impl Send for Retired {}

impl Drop for Retired {
    fn drop(&mut self) {
        // SAFETY: `Thread::create` leaked it, and drops this only when its thread is gone.
        drop(unsafe { Box::from_raw(self.thread) });
    }
}

unsafe extern "C" fn retire(_: *mut c_void) {
    if Thread::current().is_none() {
        return;
    }
    crate::session::run(sys::stack_pointer(), |session| {
        session.shadow.pop_while(|_| true);
        session.note_name();
        let retired = &mut process::lock().retired;
        retired.try_reserve(1).ok()?;
        let thread = std::ptr::from_ref(session.thread).cast_mut();
        retired.push(Retired {
            tid: sys::tid(),
            thread,
        });
        Some(())
    });
}
