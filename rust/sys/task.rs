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

/// The task that is being sampled, seen from an interrupt. IDs are those of the initial PID namespace.
///
/// It is nearly always the current task. It can also be a waiting one, whose address space the
/// current task has borrowed. That task may wake up and run on another CPU at any moment.
///
/// # Invariants
///
/// For `'a`, interrupts are off and the task is not freed. The second pointer is null, or else it is
/// `current->mm`, and was the task's address space when this value was made or shortly before.
#[derive(Clone, Copy)]
pub(crate) struct Task<'a>(
    *mut ffi::task_struct,
    *mut ffi::mm_struct,
    PhantomData<&'a ()>,
);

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
    /// A number that changes when the task moves to another cgroup.
    membership: usize,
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
            && self.membership == other.membership
    }
}

/// The [`Identity`] of the sampled task, which cannot be forged or kept past the interrupt.
///
/// # Invariants
///
/// The identity was read from a [`Task`], and interrupts have been off since then.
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
    /// The two pointers must meet the type's invariants for `'a`.
    #[inline(always)]
    pub(super) unsafe fn new(task: *mut ffi::task_struct, mm: *mut ffi::mm_struct) -> Self {
        Self(task, mm, PhantomData)
    }

    pub(super) fn as_ptr(self) -> *mut ffi::task_struct {
        self.0
    }

    /// The ID of its process; 0 for the idle task.
    #[inline(always)]
    pub(crate) fn pid(self) -> u32 {
        // SAFETY: By the invariant the task is not freed, so its `tgid` is readable.
        unsafe { read_once!((*self.0).tgid) as u32 }
    }

    /// Its own ID; 0 for the idle task.
    #[inline(always)]
    pub(crate) fn tid(self) -> u32 {
        // SAFETY: By the invariant the task is not freed, so its `pid` is readable.
        unsafe { read_once!((*self.0).pid) as u32 }
    }

    /// The ID of its process in its own PID namespace.
    pub(crate) fn inner_pid(self) -> u32 {
        // SAFETY: The task is not freed, and the helper reaches its IDs and its namespace under RCU.
        unsafe { ffi::oprofile_inner_tgid(self.0) as u32 }
    }

    /// The user and group as whom it uses files.
    pub(crate) fn user(self) -> User {
        // SAFETY: Only the current task replaces its `cred`. It does so with one store, and the old
        // ones are freed after that store, which cannot go on while we have interrupted it. Another
        // task's `real_cred` is freed only after a grace period, and we are an RCU reader.
        unsafe {
            let cred = if self.0 == kernel::task::Task::current_raw() {
                read_once!((*self.0).cred)
            } else {
                read_once!((*self.0).real_cred)
            };
            User {
                uid: (*cred).fsuid.val,
                gid: (*cred).fsgid.val,
            }
        }
    }

    /// Its real user ID.
    pub(crate) fn real_user(self) -> u32 {
        // SAFETY: A task's `real_cred` is freed only after a grace period, and we are an RCU reader.
        unsafe { (*read_once!((*self.0).real_cred)).uid.val }
    }

    /// The ID of its parent.
    pub(crate) fn parent_pid(self) -> u32 {
        // SAFETY: The task is not freed, and `task_ppid_nr()` reaches its parent under RCU.
        unsafe { ffi::oprofile_task_ppid_nr(self.0) as u32 }
    }

    /// Whether it has been reaped, and only has to leave the CPU.
    #[inline(always)]
    pub(crate) fn is_reaped(self) -> bool {
        // SAFETY: By the invariant the task is not freed. The pointer is not followed.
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
            // SAFETY: By the invariant the task is not freed.
            unsafe { read_once!((*self.0).group_leader) }
        };
        // SAFETY: The task is not freed. A leader is reaped after its threads and freed a grace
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
            #[cfg(CONFIG_CGROUPS)]
            // SAFETY: By the invariant the task is not freed. The pointer is not followed.
            membership: unsafe { read_once!((*self.0).cgroups) }.addr(),
            #[cfg(not(CONFIG_CGROUPS))]
            membership: 0,
        };
        CurrentIdentity(identity, PhantomData)
    }

    /// Whether it is between two programs: its registers and its address space may not match.
    #[inline(always)]
    pub(crate) fn in_exec(self) -> bool {
        // SAFETY: The task is not freed, and the helper reads one bit of it.
        unsafe { ffi::oprofile_in_execve(self.0) }
    }

    /// Whether its user stack may be in use by another task. An exiting thread wakes the thread that joins it, or
    /// the parent of its `vfork`, after it has released its futexes and before it leaves their address space.
    #[inline(always)]
    pub(crate) fn may_have_passed_on_stack(self) -> bool {
        // SAFETY: The task is not freed, and the field is read with one volatile load.
        let flags = unsafe { read_once!((*self.0).flags) };
        if flags & ffi::PF_EXITING == 0 || self.1.is_null() {
            return false;
        }
        // SAFETY: The task is not freed. By the invariant the second pointer is `current->mm`, which is
        // kept for `'a`, and it is not null.
        unsafe { ffi::oprofile_futexes_released(self.0) && ffi::oprofile_mm_users(self.1) > 1 }
    }

    /// Its address space. A kernel thread has none, nor has a task late in its exit.
    #[inline(always)]
    pub(crate) fn address_space(self) -> Option<AddressSpace<'a>> {
        // SAFETY: By the invariant the pointer is `current->mm`. For `'a` the current task runs only the
        // holder of the token, which neither execs nor exits, and does not return a borrowed space.
        (!self.1.is_null()).then(|| unsafe { AddressSpace::current(self.1) })
    }

    /// The addresses of its alternate signal stack. They are empty if it has none.
    pub(crate) fn signal_stack(self) -> Range<u64> {
        // SAFETY: The task is not freed, and each field is read with one volatile load.
        let (start, size) = unsafe {
            let task = self.0;
            (
                read_once!((*task).sas_ss_sp),
                read_once!((*task).sas_ss_size),
            )
        };
        start as u64..(start as u64).saturating_add(size as u64)
    }

    /// Whether it is running a virtual machine's guest.
    #[inline(always)]
    pub(super) fn is_running_guest(self) -> bool {
        // SAFETY: The task is not freed, and its flags are read with one volatile load.
        unsafe { read_once!((*self.0).flags) & ffi::PF_VCPU != 0 }
    }
}

static_assert!(core::mem::offset_of!(ffi::task_struct, comm) % align_of::<u64>() == 0);
static_assert!(ffi::TASK_COMM_LEN as usize == size_of::<u128>());

/// Finds the thread that the caller's PID namespace knows as `id`, and returns the IDs of its
/// process and of itself in the initial namespace.
pub(crate) fn find(id: u64) -> Result<(u32, u32)> {
    let id = c_int::try_from(id).map_err(|_| ESRCH)?;
    let _rcu = kernel::sync::rcu::read_lock();
    // SAFETY: Both functions need the RCU read lock, which we hold. `pid_task()` accepts null.
    let task = unsafe { ffi::pid_task(ffi::find_vpid(id), ffi::pid_type_PIDTYPE_PID) };
    if task.is_null() {
        return Err(ESRCH);
    }
    // SAFETY: The task is not freed while we hold the RCU read lock, and each ID is read with one load.
    Ok(unsafe { ((*task).tgid as u32, read_once!((*task).pid) as u32) })
}
