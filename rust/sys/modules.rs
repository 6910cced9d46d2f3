// SPDX-License-Identifier: GPL-2.0

//! The kernel's modules, and where their code lies.

use super::read_once;
use crate::ffi;
use core::ops::Range;
use kernel::container_of;
use kernel::prelude::*;
use kernel::types::Opaque;

/// A step in the life of a kernel module. At each step, its symbols can be looked up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ModuleStep {
    /// The module is in memory, and its initialisation has not run yet (`MODULE_STATE_COMING`).
    Loaded,
    /// The module's initialisation code has run, and is about to be freed (`MODULE_STATE_LIVE`).
    Initialised,
    /// The module's code has run for the last time, and is about to be freed
    /// (`MODULE_STATE_GOING`). A module that fails to load also takes this step.
    Unloading,
}

impl ModuleStep {
    /// The step at which a module enters `state`.
    pub(super) fn of(state: usize) -> Self {
        match state as ffi::module_state {
            ffi::module_state_MODULE_STATE_COMING => Self::Loaded,
            ffi::module_state_MODULE_STATE_LIVE => Self::Initialised,
            _ => Self::Unloading,
        }
    }
}

/// A module whose memory has been laid out.
#[repr(transparent)]
pub(crate) struct Module(Opaque<ffi::module>);

impl Module {
    pub(crate) fn name(&self) -> &[u8] {
        // SAFETY: The reference keeps the module valid, and its name is NUL-terminated and constant.
        unsafe { CStr::from_char_ptr((&raw const (*self.0.get()).name).cast()) }.to_bytes()
    }

    /// The pages of the code that stays until the module is unloaded.
    pub(crate) fn code(&self) -> Range<u64> {
        self.memory(ffi::mod_mem_type_MOD_TEXT as usize)
    }

    /// The pages of its initialisation code. They are none once that has been freed.
    pub(crate) fn initialisation_code(&self) -> Range<u64> {
        self.memory(ffi::mod_mem_type_MOD_INIT_TEXT as usize)
    }

    fn memory(&self, kind: usize) -> Range<u64> {
        // SAFETY: The reference keeps the module valid, and each field is read with one volatile load.
        let (base, size) = unsafe {
            let memory = &raw const (*self.0.get()).mem[kind];
            (
                read_once!((*memory).base).addr() as u64,
                read_once!((*memory).size),
            )
        };
        base..base.saturating_add(size.into())
    }

    /// Calls `work` for each module that has not begun to unload. It may miss one that has yet to take the
    /// step [`ModuleStep::Initialised`]. `work` runs under a spinlock.
    ///
    /// The kernel's list of modules is not exported, but all of them are in one set in sysfs.
    pub(crate) fn for_each(mut work: impl FnMut(&Self)) {
        // SAFETY: This module has been initialised, so it is in the set of all modules. That set is
        // never freed.
        let set = unsafe { ffi::oprofile_module_set() };
        // SAFETY: The set is valid, and so is its lock.
        let head = unsafe {
            ffi::spin_lock(&raw mut (*set).list_lock);
            &raw mut (*set).list
        };
        let mut entry = head;
        loop {
            // SAFETY: `entry` is in the list, which cannot change while we hold its lock.
            entry = unsafe { (*entry).next };
            if entry == head {
                break;
            }
            // SAFETY: Each member of this set is the `kobj` of a `module_kobject`.
            let module = unsafe {
                let object = container_of!(entry, ffi::kobject, entry);
                (*container_of!(object, ffi::module_kobject, kobj)).mod_
            };
            // SAFETY: The pointer is null for built-in code. A module leaves the set before it is freed,
            // and that takes the lock. `Module` is a transparent wrapper.
            let module = unsafe { module.cast::<Self>().as_ref() };
            module
                .into_iter()
                .filter(|it| !it.is_unloading())
                .for_each(&mut work);
        }
        // SAFETY: We took this lock above.
        unsafe { ffi::spin_unlock(&raw mut (*set).list_lock) };
    }

    fn is_unloading(&self) -> bool {
        // SAFETY: The reference keeps the module valid.
        let state = unsafe { read_once!((*self.0.get()).state) };
        ModuleStep::of(state as usize) == ModuleStep::Unloading
    }
}
