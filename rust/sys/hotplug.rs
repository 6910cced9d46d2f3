// SPDX-License-Identifier: GPL-2.0

//! Something that runs on every CPU for as long as that CPU is online.

use crate::ffi;
use kernel::error::to_result;
use kernel::prelude::*;
use kernel::types::Opaque;

/// What follows the CPUs. Both calls are made on `cpu` itself, in process context.
pub(crate) trait PerOnlineCpu: Send + Sync {
    /// An error fails [`Hotplug::register`], or later keeps the CPU from coming online.
    fn online(&self, cpu: u32) -> Result;
    /// Called once for each `online` that succeeded.
    fn offline(&self, cpu: u32);
}

/// A dynamic hotplug state.
///
/// # Invariants
///
/// The number is a multi-instance state that we set up.
struct State(ffi::cpuhp_state);

impl Drop for State {
    fn drop(&mut self) {
        // SAFETY: The state is ours, and its one instance was removed first.
        unsafe { ffi::__cpuhp_remove_state(self.0, false) };
    }
}

#[pin_data]
struct Instance<T> {
    #[pin]
    node: Opaque<ffi::hlist_node>,
    handler: T,
}

/// Keeps `T` informed until it is dropped, which takes every CPU offline as far as `T` can tell.
///
/// # Invariants
///
/// `instance` has been added to `state`.
pub(crate) struct Hotplug<T: PerOnlineCpu> {
    state: State,
    instance: Pin<KBox<Instance<T>>>,
}

// SAFETY: The node belongs to the hotplug core, which locks it, and `T` is `Send`.
unsafe impl<T: PerOnlineCpu> Send for Hotplug<T> {}

impl<T: PerOnlineCpu> Hotplug<T> {
    pub(crate) fn register(name: &'static CStr, handler: T) -> Result<Self> {
        type Single = unsafe extern "C" fn(c_uint) -> c_int;
        type Multi = unsafe extern "C" fn(c_uint, *mut ffi::hlist_node) -> c_int;

        let instance = KBox::pin_init(
            pin_init!(Instance { node <- Opaque::zeroed(), handler }),
            GFP_KERNEL,
        )?;
        // SAFETY: The name is static. The core calls the functions of a multi-instance state by
        // their real type; `cpuhp_setup_state_multi()` makes the same cast.
        let state = unsafe {
            ffi::__cpuhp_setup_state(
                ffi::cpuhp_state_CPUHP_AP_ONLINE_DYN,
                name.as_char_ptr(),
                false,
                Some(core::mem::transmute::<Multi, Single>(Self::online)),
                Some(core::mem::transmute::<Multi, Single>(Self::offline)),
                true,
            )
        };
        to_result(state)?;
        // INVARIANT: A dynamic state's number is what setting it up returns.
        let state = State(state);
        // SAFETY: The node is pinned, and `drop` removes it before it is freed.
        to_result(unsafe { ffi::__cpuhp_state_add_instance(state.0, instance.node.get(), true) })?;
        Ok(Self { state, instance })
    }

    pub(crate) fn handler(&self) -> &T {
        &self.instance.handler
    }

    /// # Safety
    ///
    /// `node` must be that of an `Instance<T>` which outlives `'a`.
    unsafe fn handler_of<'a>(node: *mut ffi::hlist_node) -> &'a T {
        // SAFETY: As the caller says.
        unsafe { &(*kernel::container_of!(Opaque::cast_from(node), Instance<T>, node)).handler }
    }

    /// # Safety
    ///
    /// Only the hotplug core may call it, for our instance.
    unsafe extern "C" fn online(cpu: c_uint, node: *mut ffi::hlist_node) -> c_int {
        // SAFETY: Removing the instance waits for this call.
        kernel::error::from_result(|| unsafe { Self::handler_of(node) }.online(cpu).map(|()| 0))
    }

    /// # Safety
    ///
    /// As for [`Self::online`].
    unsafe extern "C" fn offline(cpu: c_uint, node: *mut ffi::hlist_node) -> c_int {
        // SAFETY: Removing the instance waits for this call.
        unsafe { Self::handler_of(node) }.offline(cpu);
        0
    }
}

impl<T: PerOnlineCpu> Drop for Hotplug<T> {
    fn drop(&mut self) {
        // SAFETY: By the invariant, the instance has been added to this state.
        unsafe { ffi::__cpuhp_state_remove_instance(self.state.0, self.instance.node.get(), true) };
    }
}
