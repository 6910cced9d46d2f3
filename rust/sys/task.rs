// SPDX-License-Identifier: GPL-2.0

//! The task that an interrupt finds running, as far as it can be read without a lock.
//!
//! `kernel::task::Task` lacks most of what a sample needs, such as the start time and the name.

use super::mm::AddressSpace;
use super::read_once;
use crate::abi::User;
use crate::ffi;
use core::marker::PhantomData;
use core::ops::{Deref, Range};
use core::ptr::NonNull;
use kernel::prelude::*;

/// One more than the greatest process ID.
pub(crate) const PID_LIMIT: usize = ffi::OPROFILE_PID_MAX_LIMIT as usize;

/// The current task, seen from an interrupt. IDs are those of the initial PID namespace.
///
/// # Invariants
///
/// The pointer is `current`, and interrupts are off for `'a`.
#[derive(Clone, Copy)]
pub(crate) struct Task<'a>(*mut ffi::task_struct, PhantomData<&'a ()>);

/// A process while it runs one program.
///
/// A process ID can be reused, so the start time is part of the identity. An exec raises the count.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Process {
    pub(crate) pid: u32,
    pub(crate) start_time: u64,
    pub(crate) exec_count: u64,
}

impl Process {
    /// Reads the process of `task`, whose thread group `leader` leads.
    ///
    /// # Safety
    ///
    /// Both tasks must be readable.
    #[inline(always)]
    pub(super) unsafe fn of(
        task: *const ffi::task_struct,
        leader: *const ffi::task_struct,
    ) -> Self {
        // SAFETY: The function's contract makes both tasks readable. Other CPUs may write the
        // fields meanwhile, so each is read with one volatile load.
        unsafe {
            Self {
                pid: read_once!((*task).tgid) as u32,
                start_time: read_once!((*leader).start_time),
                exec_count: read_once!((*task).self_exec_id),
            }
        }
    }
}

/// The IDs and names of a task. Each name is the 16 bytes of a `comm`.
#[derive(Clone, Copy, Default)]
pub(crate) struct Identity {
    pub(crate) process: Process,
    pub(crate) tid: u32,
    pub(crate) thread_name: u128,
    pub(crate) process_name: u128,
}

impl Identity {
    /// Whether `other` holds the same identity.
    ///
    /// Every sample asks this, and the compiler would not inline a derived `PartialEq`.
    #[inline(always)]
    pub(crate) fn is(&self, other: &Option<Self>) -> bool {
        let Some(other) = other else {
            return false;
        };
        self.tid == other.tid
            && self.process == other.process
            && self.thread_name == other.thread_name
            && self.process_name == other.process_name
    }
}

/// The [`Identity`] of the current task, which cannot be forged or kept past the interrupt.
///
/// # Invariants
///
/// The identity was read from the current task, and interrupts have been off since then.
pub(crate) struct CurrentIdentity<'a>(Identity, PhantomData<Task<'a>>);

impl Deref for CurrentIdentity<'_> {
    type Target = Identity;

    #[inline(always)]
    fn deref(&self) -> &Identity {
        &self.0
    }
}

impl<'a> Task<'a> {
    /// # Safety
    ///
    /// `task` must be `current`, and interrupts must be off for `'a`.
    #[inline(always)]
    pub(super) unsafe fn current(task: *mut ffi::task_struct) -> Self {
        Self(task, PhantomData)
    }

    /// The ID of its process; 0 for the idle task.
    #[inline(always)]
    pub(crate) fn pid(self) -> u32 {
        // SAFETY: By the invariant the task is current, so its `tgid` is readable.
        unsafe { read_once!((*self.0).tgid) as u32 }
    }

    /// The ID of its process in its own PID namespace.
    pub(crate) fn inner_pid(self) -> u32 {
        current!().tgid_nr_ns(None) as u32
    }

    /// The user and group as whom it uses files.
    pub(crate) fn user(self) -> User {
        // SAFETY: Only the current task replaces its credentials. It does so with one store, and the
        // old ones are freed after that store, which cannot go on while we have interrupted it.
        unsafe {
            let cred = read_once!((*self.0).cred);
            User {
                uid: (*cred).fsuid.val,
                gid: (*cred).fsgid.val,
            }
        }
    }

    /// The ID of its parent.
    pub(crate) fn parent_pid(self) -> u32 {
        // SAFETY: The current task is alive, and `task_ppid_nr()` reaches its parent under RCU.
        unsafe { ffi::oprofile_task_ppid_nr(self.0) as u32 }
    }

    /// Whether it has been reaped, and only has to leave the CPU.
    #[inline(always)]
    pub(crate) fn is_reaped(self) -> bool {
        // SAFETY: A task that is still on a CPU has not been freed. The pointer is not followed.
        unsafe { read_once!((*self.0).thread_pid) }.is_null()
    }

    /// Reads its IDs and names.
    ///
    /// A thread that has been reaped may have outlived its group leader, so it cannot follow its
    /// pointer to the leader. It looks the leader up by the process's ID instead. If the whole
    /// process has been reaped, the thread is described as if it were its own leader.
    #[inline(always)]
    pub(crate) fn identity(self) -> CurrentIdentity<'a> {
        let leader = if self.is_reaped() {
            // SAFETY: A task holds its `signal_struct` until it is freed. That leads to the
            // process's `struct pid` or to null, and RCU keeps both the `pid` and the leader
            // readable.
            let leader = unsafe { ffi::oprofile_tgid_task(self.0) };
            NonNull::new(leader).map_or(self.0, NonNull::as_ptr)
        } else {
            // SAFETY: By the invariant the task is current, so it is alive.
            unsafe { read_once!((*self.0).group_leader) }
        };
        // SAFETY: The current task is alive. A leader is reaped after its threads and freed a grace
        // period later, and we are an RCU reader. A name is 16 aligned bytes, as asserted below,
        // and any value of them is valid.
        let (process, tid, names) = unsafe {
            let name = |task: *mut ffi::task_struct| {
                let [low, high] = (&raw const (*task).comm).cast::<[u64; 2]>().read_volatile();
                u128::from(low) | (u128::from(high) << 64)
            };
            let tid = read_once!((*self.0).pid) as u32;
            (
                Process::of(self.0, leader),
                tid,
                (name(self.0), name(leader)),
            )
        };
        let identity = Identity {
            process,
            tid,
            thread_name: names.0,
            process_name: names.1,
        };
        CurrentIdentity(identity, PhantomData)
    }

    /// Whether it is between two programs: its registers and its address space may not match.
    #[inline(always)]
    pub(crate) fn in_exec(self) -> bool {
        // SAFETY: The helper reads a bit of the current task, which only that task writes.
        unsafe { ffi::oprofile_in_execve(self.0) }
    }

    /// Its address space. A kernel thread has none, nor has a task late in its exit.
    #[inline(always)]
    pub(crate) fn address_space(self) -> Option<AddressSpace<'a>> {
        // SAFETY: The current task is alive, and only it changes its `mm`, which is then not null.
        // For `'a` it runs only the holder of the token, which neither execs nor exits.
        unsafe { ffi::oprofile_is_user_task(self.0).then(|| AddressSpace::current((*self.0).mm)) }
    }

    /// Where it saves its user registers when it enters the kernel, on its own stack.
    #[inline(always)]
    pub(crate) fn user_registers(self) -> *mut ffi::pt_regs {
        // SAFETY: The helper computes an address in the stack of the task, which is current and so
        // still has one.
        unsafe { ffi::oprofile_task_pt_regs(self.0) }
    }

    /// The addresses of its alternate signal stack. They are empty if it has none.
    pub(crate) fn signal_stack(self) -> Range<u64> {
        // SAFETY: The task is current, so it is alive, and only it changes these two fields.
        let (start, size) = unsafe { ((*self.0).sas_ss_sp as u64, (*self.0).sas_ss_size as u64) };
        start..start.saturating_add(size)
    }

    /// Whether it is running a virtual machine's guest.
    #[cfg_attr(not(CONFIG_X86), allow(dead_code))]
    pub(crate) fn is_running_guest(self) -> bool {
        // SAFETY: The task is current, so it is alive, and only it changes its flags.
        unsafe { (*self.0).flags & ffi::PF_VCPU != 0 }
    }

    #[inline(always)]
    #[allow(dead_code)] // Not every architecture's unwinder needs the task.
    pub(crate) fn as_ptr(self) -> *mut ffi::task_struct {
        self.0
    }
}

static_assert!(core::mem::offset_of!(ffi::task_struct, comm) % align_of::<u64>() == 0);
static_assert!(ffi::TASK_COMM_LEN as usize == size_of::<u128>());

/// Finds the thread that the caller's PID namespace knows as `id`, and returns the ID of its
/// process in the initial namespace.
pub(crate) fn find_process(id: u64) -> Result<u32> {
    let id = c_int::try_from(id).map_err(|_| ESRCH)?;
    let _rcu = kernel::sync::rcu::read_lock();
    // SAFETY: Both functions need the RCU read lock, which we hold. `pid_task()` accepts null.
    let task = unsafe { ffi::pid_task(ffi::find_vpid(id), ffi::pid_type_PIDTYPE_PID) };
    if task.is_null() {
        return Err(ESRCH);
    }
    // SAFETY: The task is not freed while we hold the RCU read lock, and its `tgid` never changes.
    Ok(unsafe { (*task).tgid } as u32)
}
