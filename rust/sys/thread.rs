// SPDX-License-Identifier: GPL-2.0

//! Any thread of the system, and the stack of one that is not on a CPU.
//!
//! An interrupt has registers from which a stack can be walked. A thread that waits has none, so a
//! [`Snapshot`] takes their place. [`Parked`] takes one of another thread, without waking that thread.

use super::cpus::CpuSet;
use super::interrupt::Interrupt;
use super::read_once;
use super::shared::{read_barrier, Word};
use super::work::KernelThread;
use crate::abi::ThreadState;
use crate::ffi;
use core::ops::Range;
use core::ptr::{null_mut, NonNull};
use kernel::prelude::*;
use kernel::sync::aref::ARef;
use kernel::task::Task;

/// A thread, which may be running on another CPU. IDs are those of the initial PID namespace.
#[repr(transparent)]
pub(crate) struct Thread(Task);

impl Thread {
    fn of(task: &Task) -> &Self {
        // SAFETY: `Thread` is a transparent wrapper of `Task`.
        unsafe { &*core::ptr::from_ref(task).cast() }
    }

    /// Calls `work` with the current thread.
    #[inline(always)]
    pub(crate) fn with_current<R>(work: impl FnOnce(&Self) -> R) -> R {
        work(Self::of(current!()))
    }

    /// Calls `work` for each thread in the order of their IDs, until that fails. A thread that exists
    /// from the first call to the last is not missed. `work` may sleep.
    pub(crate) fn try_for_each(mut work: impl FnMut(&Self) -> Result) -> Result {
        let mut id = 1;
        loop {
            // SAFETY: `id` is writable, and the helper takes the RCU read lock itself.
            let task = unsafe { ffi::oprofile_thread_from(&mut id) };
            if let Some(task) = NonNull::new(task) {
                // SAFETY: The helper has given us a reference to the task, which the result takes over.
                let task: ARef<Task> = unsafe { ARef::from_raw(task.cast()) };
                work(Self::of(&task))?;
            }
            if id == 0 {
                return Ok(());
            }
            id += 1;
            kernel::task::might_sleep();
        }
    }

    #[inline(always)]
    pub(crate) fn tid(&self) -> u32 {
        // SAFETY: The reference keeps the task readable. An exec may write the field meanwhile.
        unsafe { read_once!((*self.0.as_ptr()).pid) as u32 }
    }

    /// The ID of its process.
    pub(crate) fn pid(&self) -> u32 {
        // SAFETY: The reference keeps the task readable.
        unsafe { read_once!((*self.0.as_ptr()).tgid) as u32 }
    }

    /// The thread as an interrupt would see it, but without its address space.
    pub(crate) fn as_task<'a>(&'a self, _: &'a Interrupt) -> super::task::Task<'a> {
        // SAFETY: The token keeps interrupts off, and the reference keeps the task from being freed.
        unsafe { super::task::Task::new(self.0.as_ptr(), null_mut()) }
    }

    /// The CPU on which it runs or last ran.
    pub(crate) fn cpu(&self) -> u32 {
        // SAFETY: The reference keeps the task readable, and the helper reads one field of it.
        unsafe { ffi::oprofile_task_cpu(self.0.as_ptr()) }
    }

    /// A word of the bitmap of the CPUs on which it may run.
    fn affinity(&self, index: usize) -> u64 {
        // SAFETY: The reference keeps the task readable. The index is checked against the array's length,
        // and the word is read with one volatile load.
        unsafe { read_once!((*self.0.as_ptr()).cpus_mask.bits[index]) as u64 }
    }

    /// Adds the CPUs on which it may run to `cpus`, and the one that it may have yet to leave.
    pub(crate) fn add_cpus_to(&self, cpus: &CpuSet) {
        cpus.add_words(|index| self.affinity(index));
        cpus.insert(self.cpu());
    }

    pub(crate) fn may_run_on_all(&self, cpus: &CpuSet) -> bool {
        cpus.is_within(|index| self.affinity(index))
    }

    /// Whether it is a zombie, or about to be freed.
    pub(crate) fn has_exited(&self) -> bool {
        // SAFETY: The reference keeps the task readable.
        unsafe { read_once!((*self.0.as_ptr()).exit_state) != 0 }
    }

    /// Whether it is still being created.
    pub(crate) fn is_new(&self) -> bool {
        // SAFETY: The reference keeps the task readable.
        unsafe { read_once!((*self.0.as_ptr()).__state) == ffi::TASK_NEW }
    }

    /// The kind of wait that it is in. `None` if it is running, or has been woken, or was preempted
    /// before it could go to sleep.
    pub(crate) fn blocked(&self) -> Option<ThreadState> {
        // SAFETY: The reference keeps the task readable, and the helper only reads two of its fields.
        let (state, is_runnable) = unsafe {
            let task = self.0.as_ptr();
            let state = read_once!((*task).__state);
            (state, ffi::oprofile_task_is_runnable(task))
        };
        match state {
            _ if is_runnable => None,
            ffi::TASK_RUNNING | ffi::TASK_WAKING | ffi::TASK_NEW => None,
            // An idle kernel thread is uninterruptible too, but does not count towards the load.
            _ if state & (ffi::TASK_UNINTERRUPTIBLE | ffi::TASK_NOLOAD)
                == ffi::TASK_UNINTERRUPTIBLE =>
            {
                Some(ThreadState::Uninterruptible)
            }
            _ => Some(ThreadState::Sleeping),
        }
    }

    fn is_on_cpu(&self) -> bool {
        read_barrier();
        // SAFETY: The reference keeps the task readable.
        let on_cpu = unsafe { read_once!((*self.0.as_ptr()).on_cpu) };
        read_barrier();
        on_cpu != 0
    }

    /// How often it has left a CPU. The scheduler counts that before it clears `on_cpu`.
    fn switches(&self) -> usize {
        let task = self.0.as_ptr();
        // SAFETY: The reference keeps the task readable.
        unsafe { read_once!((*task).nvcsw).wrapping_add(read_once!((*task).nivcsw)) }
    }
}

/// The most kernel frames of a [`Snapshot`], which lies on the stack.
const KERNEL_FRAMES: usize = 80;

/// The most frames that can lie between the scheduler and the taking of a snapshot.
const OWN_FRAMES: usize = 12;

/// The start and the end of each kernel function through which a tracepoint may call the probes that take
/// snapshots. The scheduler's hooks fill them in.
pub(super) static ITERATORS: [[Word; 2]; 2] = [const { [Word::new(0), Word::new(0)] }; 2];

/// Whether the frame at `address` is there only because a snapshot is being taken.
fn is_own(address: usize) -> bool {
    let holds = |[start, end]: &[Word; 2]| (start.load()..end.load()).contains(&(address as u64));
    // SAFETY: The helper compares a number with the bounds of this module.
    (unsafe { ffi::oprofile_is_own_code(address) }) || ITERATORS.iter().any(holds)
}

/// The kernel frames of a thread, and the registers with which it last entered the kernel.
pub(crate) struct Snapshot {
    addresses: [usize; KERNEL_FRAMES],
    /// The part of `addresses` that is the thread's stack.
    frames: Range<usize>,
    /// These mean nothing for a thread that has never been in user space.
    pub(crate) user: ffi::pt_regs,
}

impl Snapshot {
    #[inline(always)]
    pub(crate) fn empty() -> Self {
        Self {
            addresses: [0; KERNEL_FRAMES],
            frames: 0..0,
            user: Default::default(),
        }
    }

    /// Takes the stack of a `thread` that waits. The kernel leaves out the scheduler's own functions, so
    /// the innermost frame is the one that `/proc/PID/wchan` names.
    pub(crate) fn take_waiting(&mut self, thread: &Thread) {
        self.take_without_scheduler(thread, KERNEL_FRAMES);
        self.take_user_registers(thread);
    }

    fn take_without_scheduler(&mut self, thread: &Thread, most: usize) {
        let (task, to) = (thread.0.as_ptr(), self.addresses.as_mut_ptr());
        let most = most.min(KERNEL_FRAMES) as u32;
        // SAFETY: `addresses` has that much room. The function pins the task's stack, and stays within
        // it even if the task runs meanwhile.
        let len = unsafe { ffi::stack_trace_save_tsk(task, to, most, 0) };
        self.keep(len, |it| !is_own(it));
    }

    /// Takes the caller's own stack.
    pub(crate) fn take_own(&mut self) {
        self.take_own_from(|it| !is_own(it));
    }

    /// Takes the stack of a caller that has just returned from a wait. It begins where that of
    /// [`Self::take_waiting`] would, but keeps any functions of the scheduler's that lie further out.
    pub(crate) fn take_own_wait(&mut self) {
        Thread::with_current(|thread| self.take_without_scheduler(thread, OWN_FRAMES));
        let innermost = self.addresses().next();
        self.take_own_from(|it| innermost.map_or(!is_own(it), |wanted| it as u64 == wanted));
    }

    /// Takes the caller's own stack, from the address that `is_first` on.
    pub(crate) fn take_own_from(&mut self, is_first: impl Fn(usize) -> bool) {
        let to = self.addresses.as_mut_ptr();
        // SAFETY: `addresses` has that much room, and the unwinder may run in any context.
        let len = unsafe { ffi::stack_trace_save(to, KERNEL_FRAMES as u32, 0) };
        self.keep(len, is_first);
        Thread::with_current(|thread| self.take_user_registers(thread));
    }

    /// Keeps the first `len` addresses, from the one that `is_first` on.
    fn keep(&mut self, len: u32, is_first: impl Fn(usize) -> bool) {
        let first = self
            .addresses
            .iter()
            .take(len as usize)
            .position(|&it| is_first(it));
        self.frames = first.unwrap_or(len as usize)..len as usize;
    }

    fn take_user_registers(&mut self, thread: &Thread) {
        let (to, size) = ((&raw mut self.user).cast(), size_of::<ffi::pt_regs>());
        // SAFETY: The helper only computes an address. The stack that it points into may have been freed,
        // which the copy copes with. `to` has room, and any bytes are valid registers.
        unsafe {
            let from = ffi::oprofile_task_pt_regs(thread.0.as_ptr());
            ffi::copy_from_kernel_nofault(to, from.cast(), size);
        }
    }

    /// The kernel's addresses from the innermost on, without the frames that took the snapshot.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = u64> + use<'_> {
        let frames = self.addresses.get(self.frames.clone()).unwrap_or_default();
        frames.iter().map(|&address| address as u64)
    }

    /// Whether the kernel's stack may have more frames than there was room for.
    pub(crate) fn is_cut(&self) -> bool {
        self.frames.end == KERNEL_FRAMES
    }
}

/// A thread that was found off its CPU. Nothing keeps it there, so whatever is read of it counts only
/// if [`Self::has_run`] is false afterwards.
pub(crate) struct Parked<'a> {
    thread: &'a Thread,
    switches: usize,
}

impl<'a> Parked<'a> {
    /// Returns `None` if `thread` is on a CPU.
    pub(crate) fn of(thread: &'a Thread) -> Option<Self> {
        let switches = thread.switches();
        (!thread.is_on_cpu()).then_some(Self { thread, switches })
    }

    pub(crate) fn has_run(&self) -> bool {
        self.thread.is_on_cpu() || self.thread.switches() != self.switches
    }

    /// Runs `work` as if it had interrupted the thread: with its identity, and in its address space.
    pub(crate) fn visit(&self, _: &mut KernelThread, work: impl FnOnce(&Interrupt)) {
        let task = self.thread.0.as_ptr();
        // SAFETY: The reference keeps the task alive. The first function only reads it, and the second
        // takes its lock and returns null or a reference to its address space.
        let mm = unsafe {
            let is_user = !ffi::oprofile_user_mm(task).is_null();
            is_user.then(|| ffi::get_task_mm(task))
        };
        let Some(mm) = mm.filter(|mm| !mm.is_null()) else {
            // SAFETY: The reference keeps the task alive, and no address space is claimed.
            return unsafe { Interrupt::visiting(task, null_mut(), work) };
        };
        // SAFETY: The token shows that we are a kernel thread without an address space, and it is
        // borrowed until we have returned this one. We hold references to the task and to `mm`. Ours may
        // be the last, and unmapping can wait for a file system, so that is left to another thread.
        unsafe {
            ffi::kthread_use_mm(mm);
            Interrupt::visiting(task, mm, work);
            ffi::kthread_unuse_mm(mm);
            ffi::mmput_async(mm);
        }
    }
}
