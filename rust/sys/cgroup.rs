// SPDX-License-Identifier: GPL-2.0

//! The cgroups of the unified hierarchy. A kernel without cgroups has no value of these types.

use super::task::Task;
use crate::ffi;
use core::marker::PhantomData;
use core::ptr::NonNull;
use kernel::sync::rcu;

/// The most ancestors of a cgroup that are looked at, which bounds the work of an interrupt.
const MAX_DEPTH: usize = 64;

/// A cgroup that a task was in.
///
/// # Invariants
///
/// The holder has been an RCU reader since it read the pointer, and stays one for `'a`.
#[derive(Clone, Copy)]
pub(crate) struct Cgroup<'a>(NonNull<ffi::cgroup>, PhantomData<&'a ()>);

impl<'a> Cgroup<'a> {
    fn of(task: Task<'a>) -> Option<Self> {
        // SAFETY: By its invariants the task is not freed, and interrupts are off for `'a`.
        let cgroup = unsafe { ffi::oprofile_task_cgroup(task.as_ptr()) };
        Some(Self(NonNull::new(cgroup)?, PhantomData))
    }

    pub(crate) fn current(_: &'a rcu::Guard) -> Option<Self> {
        // SAFETY: The current task is alive, and the guard makes us an RCU reader.
        let cgroup = unsafe { ffi::oprofile_task_cgroup(kernel::task::Task::current_raw()) };
        Some(Self(NonNull::new(cgroup)?, PhantomData))
    }

    /// The inode number of its directory, which is never reused.
    pub(crate) fn id(self) -> u64 {
        // SAFETY: By the invariant, neither the cgroup nor its kernfs node has been freed.
        unsafe { ffi::oprofile_cgroup_id(self.0.as_ptr()) }
    }

    /// This cgroup, and then each that holds it.
    fn and_ancestors(self) -> impl Iterator<Item = Self> {
        let parent = |this: &Self| {
            // SAFETY: By the invariant the cgroup has not been freed, and a parent outlives its children.
            let parent = unsafe { ffi::oprofile_cgroup_parent(this.0.as_ptr()) };
            Some(Self(NonNull::new(parent)?, PhantomData))
        };
        core::iter::successors(Some(self), parent).take(MAX_DEPTH)
    }

    /// Its path from the root of the hierarchy, if that fits in `buffer`.
    pub(crate) fn path(self, buffer: &mut [u8]) -> Option<&[u8]> {
        let (to, room) = (buffer.as_mut_ptr().cast(), buffer.len());
        // SAFETY: By the invariant the cgroup has not been freed, and `to` has that much room.
        let len = unsafe { ffi::oprofile_cgroup_path(self.0.as_ptr(), to, room) };
        buffer.get(..usize::try_from(len).ok()?)
    }
}

impl<'a> Task<'a> {
    /// The ID of its cgroup, and then those of the cgroups that hold that one.
    pub(crate) fn cgroups(self) -> impl Iterator<Item = u64> + use<'a> {
        let own = Cgroup::of(self).into_iter();
        own.flat_map(Cgroup::and_ancestors).map(Cgroup::id)
    }
}
