// SPDX-License-Identifier: GPL-2.0

//! Tasks, as far as they can be read without a lock.

use super::mm::AddressSpace;
use super::read_once;
use crate::ffi;
use core::marker::PhantomData;
use kernel::prelude::*;

/// One more than the greatest process ID.
pub(crate) const PID_LIMIT: usize = ffi::OPROFILE_PID_MAX_LIMIT as usize;

/// The current task. IDs are those of the initial PID namespace.
///
/// # Invariants
///
/// The pointer is `current`, and interrupts are off for `'a`.
#[derive(Clone, Copy)]
pub(crate) struct Task<'a>(*mut ffi::task_struct, PhantomData<&'a ()>);

/// A process while it runs one program.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Process {
    pub(crate) pid: u32,
    pub(crate) start_time: u64,
    pub(crate) exec_count: u64,
}

impl Process {
    /// # Safety
    ///
    /// Both tasks must be readable, and `leader` must lead the thread group of `task`.
    #[inline(always)]
    pub(super) unsafe fn of(
        task: *const ffi::task_struct,
        leader: *const ffi::task_struct,
    ) -> Self {
        // SAFETY: The caller says that they are readable.
        unsafe {
            Self {
                pid: read_once!((*task).tgid) as u32,
                start_time: read_once!((*leader).start_time),
                exec_count: read_once!((*task).self_exec_id),
            }
        }
    }
}

/// Who a task is, and what it is called.
#[derive(Clone, Copy, Default)]
pub(crate) struct Identity {
    pub(crate) process: Process,
    pub(crate) tid: u32,
    pub(crate) thread_name: u128,
    pub(crate) process_name: u128,
}

impl Identity {
    /// Whether `other` is there and equal. A derived comparison is not inlined.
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
        // SAFETY: The current task is alive.
        unsafe { read_once!((*self.0).tgid) as u32 }
    }

    /// The ID of its process in its own PID namespace.
    pub(crate) fn inner_pid(self) -> u32 {
        // SAFETY: The current task is alive, and the function takes no lock.
        unsafe { ffi::oprofile_task_tgid_vnr(self.0) as u32 }
    }

    /// The ID of its parent.
    pub(crate) fn parent_pid(self) -> u32 {
        // SAFETY: As in `inner_pid`.
        unsafe { ffi::oprofile_task_ppid_nr(self.0) as u32 }
    }

    /// Whether it has been reaped, and only has to leave the CPU.
    #[inline(always)]
    pub(crate) fn is_reaped(self) -> bool {
        // SAFETY: The current task is alive.
        unsafe { read_once!((*self.0).thread_pid) }.is_null()
    }

    /// A task that has been reaped may have outlived its leader, and is described as its own.
    #[inline(always)]
    pub(crate) fn identity(self) -> Identity {
        // SAFETY: The current task is alive. A leader is reaped after its threads and freed a grace
        // period later, and we are an RCU reader. A name is 16 bytes, any value of which will do.
        unsafe {
            let name = |task: *const ffi::task_struct| {
                let [low, high] = (&raw const (*task).comm).cast::<[u64; 2]>().read_volatile();
                u128::from(low) | (u128::from(high) << 64)
            };
            let leader = match self.is_reaped() {
                true => self.0,
                false => read_once!((*self.0).group_leader),
            };
            Identity {
                process: Process::of(self.0, leader),
                tid: read_once!((*self.0).pid) as u32,
                thread_name: name(self.0),
                process_name: name(leader),
            }
        }
    }

    /// Whether it is between two programs: its registers and its address space may not match.
    #[inline(always)]
    pub(crate) fn in_exec(self) -> bool {
        // SAFETY: The current task is alive.
        unsafe { ffi::oprofile_in_execve(self.0) }
    }

    /// Its address space, if it ever runs in user mode and has not let go of that yet.
    #[inline(always)]
    pub(crate) fn address_space(self) -> Option<AddressSpace<'a>> {
        // SAFETY: The current task is alive, and only it changes its `mm`, which is then not null.
        // It cannot run for `'a`.
        unsafe { ffi::oprofile_is_user_task(self.0).then(|| AddressSpace::current((*self.0).mm)) }
    }

    /// Where it saves its user registers when it enters the kernel, on its own stack.
    #[inline(always)]
    pub(crate) fn user_registers(self) -> *mut ffi::pt_regs {
        // SAFETY: The current task has a stack.
        unsafe { ffi::oprofile_task_pt_regs(self.0) }
    }

    #[inline(always)]
    #[allow(dead_code)] // Not every architecture's unwinder wants it.
    pub(crate) fn as_ptr(self) -> *mut ffi::task_struct {
        self.0
    }
}

static_assert!(core::mem::offset_of!(ffi::task_struct, comm) % align_of::<u64>() == 0);
static_assert!(ffi::TASK_COMM_LEN as usize == size_of::<u128>());

/// The process of the thread that the caller's PID namespace knows as `id`.
pub(crate) fn find_process(id: u64) -> Result<u32> {
    let id = c_int::try_from(id).map_err(|_| ESRCH)?;
    let _rcu = kernel::sync::rcu::read_lock();
    // SAFETY: Both functions want an RCU reader, and the second accepts null.
    let task = unsafe { ffi::pid_task(ffi::find_vpid(id), ffi::pid_type_PIDTYPE_PID) };
    if task.is_null() {
        return Err(ESRCH);
    }
    // SAFETY: RCU keeps the task alive.
    Ok(unsafe { read_once!((*task).tgid) } as u32)
}
