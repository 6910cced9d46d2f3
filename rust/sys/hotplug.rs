// SPDX-License-Identifier: GPL-2.0

//! Starts and stops per-CPU work as CPUs come online and go offline.
//!
//! A perf counter stops for good when its CPU goes offline, as all but one do in every suspend, and
//! a pinned timer moves to another CPU. Whatever must run on each CPU therefore follows CPU hotplug.
//!
//! The hotplug core could also start the work on the CPUs that are online already. It would do that in an
//! ordinary thread on each of them, and wait for any real-time task there. So [`Hotplug`] has the caller
//! do it instead, while no CPU can come or go.

use super::machine;
use super::shared::large;
use crate::ffi;
use kernel::cpu::nr_cpu_ids;
use kernel::error::to_result;
use kernel::prelude::*;
use kernel::sync::{new_mutex, Mutex};
use kernel::types::{Opaque, ScopeGuard};

/// Work that is started for each online CPU.
///
/// The methods are called one at a time, on any CPU, in process context and under the hotplug lock. The
/// type is `'static` because the calls never stop if the [`Hotplug`] is leaked.
pub(crate) trait PerOnlineCpu: Send + Sync + 'static {
    /// The work of one CPU, which stops when this is dropped.
    type Started: Send;

    /// Whether `cpu` is to have the work. A change takes effect at [`Hotplug::update`].
    fn is_wanted(&self, _cpu: u32) -> bool {
        true
    }

    fn start(&self, cpu: u32) -> Result<Self::Started>;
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
struct Instance<T: PerOnlineCpu> {
    #[pin]
    node: Opaque<ffi::hlist_node>,
    handler: T,
    /// The work of each CPU. This is emptied at the end, after which nothing is started.
    #[pin]
    started: Mutex<KVVec<Option<T::Started>>>,
}

impl<T: PerOnlineCpu> Instance<T> {
    /// Starts or stops the work of `cpu` as need be. The caller holds the hotplug lock.
    fn settle(&self, cpu: u32, is_online: bool) -> Result {
        match self.started.lock().get_mut(cpu as usize) {
            Some(work) if !is_online || !self.handler.is_wanted(cpu) => *work = None,
            Some(work @ None) => *work = Some(self.handler.start(cpu)?),
            _ => {}
        }
        Ok(())
    }
}

/// Keeps CPUs from coming and going until the result is dropped.
fn hold_cpus() -> impl Sized {
    // SAFETY: The function may sleep, and has no other precondition.
    unsafe { ffi::oprofile_cpus_read_lock() };
    // SAFETY: This undoes the call above. The callers drop the guard in the task that made it.
    ScopeGuard::new(|| unsafe { ffi::oprofile_cpus_read_unlock() })
}

/// Keeps a handler's work running on the online CPUs that it wants, until this is dropped. Dropping and all
/// methods may sleep.
///
/// # Invariants
///
/// `instance` has been added to `state`.
pub(crate) struct Hotplug<T: PerOnlineCpu> {
    state: State,
    instance: Pin<KBox<Instance<T>>>,
}

// SAFETY: Only the hotplug core accesses the list node, under its own mutex, and any thread may
// remove the instance and the state. The handler and its work are `Send`.
unsafe impl<T: PerOnlineCpu> Send for Hotplug<T> {}
// SAFETY: Shared references reach only the handler, which is `Sync`, and a mutex.
unsafe impl<T: PerOnlineCpu> Sync for Hotplug<T> {}

impl<T: PerOnlineCpu> Hotplug<T> {
    /// Starts `handler`, or fails if that is not possible on one of its CPUs. `name` appears in
    /// `/sys/devices/system/cpu/hotplug/states`.
    pub(crate) fn register(name: &'static CStr, handler: T) -> Result<Self> {
        type Single = unsafe extern "C" fn(c_uint) -> c_int;
        type Multi = unsafe extern "C" fn(c_uint, *mut ffi::hlist_node) -> c_int;

        let mut started = KVVec::new();
        (0..nr_cpu_ids()).try_for_each(|_| started.push(None, large()))?;
        let instance = KBox::pin_init(
            pin_init!(Instance { node <- Opaque::zeroed(), handler, started <- new_mutex!(started) }),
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
                Some(core::mem::transmute::<Multi, Single>(Self::changed::<true>)),
                Some(core::mem::transmute::<Multi, Single>(
                    Self::changed::<false>,
                )),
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
        to_result(unsafe { ffi::__cpuhp_state_add_instance(state.0, instance.node.get(), false) })?;
        // INVARIANT: The instance has just been added.
        let this = Self { state, instance };
        this.update().map(|()| this)
    }

    pub(crate) fn handler(&self) -> &T {
        &self.instance.handler
    }

    /// Starts and stops work as [`PerOnlineCpu::is_wanted`] says now. It goes on after a failure.
    pub(crate) fn update(&self) -> Result {
        self.for_each_cpu(|cpu| self.instance.settle(cpu, machine::is_online(cpu)))
    }

    /// Stops the work of each CPU, and starts it again.
    pub(crate) fn restart(&self) -> Result {
        self.for_each_cpu(|cpu| {
            self.instance.settle(cpu, false)?;
            self.instance.settle(cpu, machine::is_online(cpu))
        })
    }

    fn for_each_cpu(&self, work: impl Fn(u32) -> Result) -> Result {
        let _held = hold_cpus();
        let errors = (0..nr_cpu_ids()).filter_map(|cpu| work(cpu).err());
        errors.reduce(|first, _| first).map_or(Ok(()), Err)
    }

    /// # Safety
    ///
    /// `node` must point at the `node` field of an `Instance<T>` that stays alive during the call.
    unsafe extern "C" fn changed<const IS_ONLINE: bool>(
        cpu: c_uint,
        node: *mut ffi::hlist_node,
    ) -> c_int {
        // SAFETY: `node` is that field of a live `Instance<T>`, so `container_of!` yields a valid
        // pointer. No mutable reference to the instance exists.
        let instance =
            unsafe { &*kernel::container_of!(Opaque::cast_from(node), Instance<T>, node) };
        // Profiling must not keep a CPU from coming online.
        if let Err(error) = instance.settle(cpu, IS_ONLINE) {
            pr_notice!("not sampling on CPU {cpu}: {error:?}\n");
        }
        0
    }
}

impl<T: PerOnlineCpu> Drop for Hotplug<T> {
    fn drop(&mut self) {
        let held = hold_cpus();
        self.instance.started.lock().clear();
        drop(held);
        // SAFETY: By the type invariant, the instance has been added to this state.
        unsafe {
            ffi::__cpuhp_state_remove_instance(self.state.0, self.instance.node.get(), false)
        };
    }
}
