// SPDX-License-Identifier: GPL-2.0

//! Starts and stops per-CPU work as CPUs come online and go offline.
//!
//! A perf counter stops for good when its CPU goes offline, as all but one do in every suspend, and
//! a pinned timer moves to another CPU. Whatever must run on each CPU is therefore started and
//! stopped from CPU hotplug callbacks. [`Hotplug`] registers a [`PerOnlineCpu`] for those.

use crate::ffi;
use kernel::error::to_result;
use kernel::prelude::*;
use kernel::types::Opaque;

/// Work that is started on each online CPU.
///
/// Both methods are called on `cpu` itself, in process context, and may sleep. The type is
/// `'static` because the calls never stop if the [`Hotplug`] is leaked.
pub(crate) trait PerOnlineCpu: Send + Sync + 'static {
    /// Starts the work on `cpu`. During [`Hotplug::register`], an error makes the registration
    /// fail. Later, an error keeps the CPU from coming online.
    fn online(&self, cpu: u32) -> Result;
    /// Stops the work on `cpu`. It is called once for each call of `online` that succeeded.
    fn offline(&self, cpu: u32);
}

/// A dynamically allocated CPU hotplug state, which is removed on drop.
///
/// # Invariants
///
/// The number is that of a multi-instance state which this value owns. The state has no instance
/// when the value is dropped.
struct State(ffi::cpuhp_state);

impl Drop for State {
    fn drop(&mut self) {
        // SAFETY: By the type invariant we own the state, and no instance is left in it.
        unsafe { ffi::__cpuhp_remove_state(self.0, false) };
    }
}

/// A handler, with the list node by which the hotplug core knows it.
///
/// The callbacks of a plain hotplug state get only a CPU number. Those of a multi-instance state
/// also get this node, from which they can find the handler without a global variable.
#[pin_data]
struct Instance<T> {
    #[pin]
    node: Opaque<ffi::hlist_node>,
    handler: T,
}

/// The registration of a handler for CPU hotplug.
///
/// Registering calls [`PerOnlineCpu::online`] on each CPU that is already online, and dropping
/// calls [`PerOnlineCpu::offline`] on each CPU that still is. So the handler needs no separate code
/// for starting and stopping. Both need process context and may sleep.
///
/// # Invariants
///
/// `instance` has been added to `state`.
pub(crate) struct Hotplug<T: PerOnlineCpu> {
    state: State,
    instance: Pin<KBox<Instance<T>>>,
}

// SAFETY: Only the hotplug core accesses the list node, under its own mutex, and any thread may
// remove the instance and the state. The handler is `Send`.
unsafe impl<T: PerOnlineCpu> Send for Hotplug<T> {}

impl<T: PerOnlineCpu> Hotplug<T> {
    /// Starts `handler` on every online CPU. `name` appears in
    /// `/sys/devices/system/cpu/hotplug/states`.
    ///
    /// If the handler fails on one CPU, it is stopped again on those where it had started.
    pub(crate) fn register(name: &'static CStr, handler: T) -> Result<Self> {
        type Single = unsafe extern "C" fn(c_uint) -> c_int;
        type Multi = unsafe extern "C" fn(c_uint, *mut ffi::hlist_node) -> c_int;

        let instance = KBox::pin_init(
            pin_init!(Instance { node <- Opaque::zeroed(), handler }),
            GFP_KERNEL,
        )?;
        // SAFETY: The core keeps the pointer to the name, which is static. Function pointers all
        // have the same layout, and because the last argument asks for a multi-instance state, the
        // core calls these two as `Multi`. `cpuhp_setup_state_multi()` makes the same cast.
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
        // INVARIANT: Setting up a dynamic state returns its number. The only instance is added
        // below, and `Hotplug::drop` removes it before the state is dropped.
        let state = State(state);
        // SAFETY: The node is part of an `Instance<T>`, as the state's callbacks require. It is
        // pinned, and `drop` removes it and waits for running callbacks before it is freed. After
        // a failure, the core does not keep the node.
        to_result(unsafe { ffi::__cpuhp_state_add_instance(state.0, instance.node.get(), true) })?;
        // INVARIANT: The instance has just been added.
        Ok(Self { state, instance })
    }

    /// Returns the handler that was registered.
    pub(crate) fn handler(&self) -> &T {
        &self.instance.handler
    }

    /// Returns the handler that `node` belongs to.
    ///
    /// # Safety
    ///
    /// `node` must point at the `node` field of an `Instance<T>` that stays alive for `'a`.
    unsafe fn handler_of<'a>(node: *mut ffi::hlist_node) -> &'a T {
        // SAFETY: `node` is that field of a live `Instance<T>`, so `container_of!` yields a valid
        // pointer. No mutable reference to the handler exists, and `T` is `Sync`.
        unsafe { &(*kernel::container_of!(Opaque::cast_from(node), Instance<T>, node)).handler }
    }

    /// # Safety
    ///
    /// `node` must point at the `node` field of an `Instance<T>` that stays alive during the call.
    unsafe extern "C" fn online(cpu: c_uint, node: *mut ffi::hlist_node) -> c_int {
        // SAFETY: The caller keeps the instance of `node` alive, and the borrow ends with this
        // call.
        let handler = unsafe { Self::handler_of(node) };
        kernel::error::from_result(|| handler.online(cpu).map(|()| 0))
    }

    /// # Safety
    ///
    /// `node` must point at the `node` field of an `Instance<T>` that stays alive during the call.
    unsafe extern "C" fn offline(cpu: c_uint, node: *mut ffi::hlist_node) -> c_int {
        // SAFETY: The caller keeps the instance of `node` alive, and the borrow ends with this
        // call.
        unsafe { Self::handler_of(node) }.offline(cpu);
        0
    }
}

impl<T: PerOnlineCpu> Drop for Hotplug<T> {
    fn drop(&mut self) {
        // SAFETY: By the type invariant, the instance has been added to this state. It stays alive
        // for the `offline` calls, because the fields are dropped after this function returns.
        unsafe { ffi::__cpuhp_state_remove_instance(self.state.0, self.instance.node.get(), true) };
    }
}
