// SPDX-License-Identifier: GPL-2.0

//! Callbacks on two of the kernel's notifier chains: those of modules and of power management.

use super::modules::{Module, ModuleStep};
use crate::ffi;
use kernel::error::to_result;
use kernel::prelude::*;
use kernel::types::Opaque;

/// Is called with the action and the data of a notification.
type Callback = KBox<dyn Fn(usize, *mut c_void) + Send + Sync>;

/// The function that adds a block to a chain, or the one that removes it.
type Link = unsafe extern "C" fn(*mut ffi::notifier_block) -> c_int;

/// Calls a function until it is dropped. The calls are made in process context, and may sleep and overlap.
/// Dropping waits for them.
///
/// # Invariants
///
/// `block` is on no chain but that of `unregister`, which is a blocking one.
#[pin_data(PinnedDrop)]
pub(crate) struct Notifier {
    #[pin]
    block: Opaque<ffi::notifier_block>,
    callback: Callback,
    unregister: Link,
}

// SAFETY: Only the notifier chain accesses `block`, under the chain's lock, and any thread may
// unregister it. The callback is `Send`.
unsafe impl Send for Notifier {}

impl Notifier {
    /// Reports each step that a module takes from now on. The module does not go on until `call` returns.
    pub(crate) fn on_modules(
        call: impl Fn(ModuleStep, &Module) + Send + Sync + 'static,
    ) -> Result<Pin<KBox<Self>>> {
        let callback = move |state, module: *mut c_void| {
            // SAFETY: This chain passes a `struct module` that stays valid during the call, and `Module`
            // is a transparent wrapper.
            call(ModuleStep::of(state), unsafe { &*module.cast() });
        };
        let chain = [
            ffi::register_module_notifier as Link,
            ffi::unregister_module_notifier,
        ];
        Self::register(KBox::new(callback, GFP_KERNEL)?, chain)
    }

    /// Reports the end of each suspend and hibernation.
    pub(crate) fn on_resume(call: impl Fn() + Send + Sync + 'static) -> Result<Pin<KBox<Self>>> {
        let callback = move |action: usize, _| {
            if [ffi::PM_POST_SUSPEND, ffi::PM_POST_HIBERNATION].contains(&(action as u32)) {
                call();
            }
        };
        let chain = [
            ffi::oprofile_register_pm as Link,
            ffi::oprofile_unregister_pm,
        ];
        Self::register(KBox::new(callback, GFP_KERNEL)?, chain)
    }

    fn register(callback: Callback, [register, unregister]: [Link; 2]) -> Result<Pin<KBox<Self>>> {
        let block = Opaque::new(ffi::notifier_block {
            notifier_call: Some(Self::notify),
            ..Default::default()
        });
        let this = KBox::pin_init(
            pin_init!(Self {
                block,
                callback,
                unregister
            }),
            GFP_KERNEL,
        )?;
        // SAFETY: The block is initialised, and is part of a `Self` as `notify` requires. It is
        // pinned, so it stays valid until `drop` has unregistered it and waited for running calls.
        // INVARIANT: Both callers pass the two functions of one blocking chain.
        to_result(unsafe { register(this.block.get()) })?;
        Ok(this)
    }

    /// # Safety
    ///
    /// Only the chain may call it, for the `block` of a `Self`.
    unsafe extern "C" fn notify(
        block: *mut ffi::notifier_block,
        action: usize,
        data: *mut c_void,
    ) -> c_int {
        // SAFETY: `block` is that field of a `Self`, whose `drop` waits for this call.
        let this = unsafe { &*kernel::container_of!(Opaque::cast_from(block), Self, block) };
        (this.callback)(action, data);
        ffi::NOTIFY_DONE as c_int
    }
}

#[pinned_drop]
impl PinnedDrop for Notifier {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: By the invariant this is the function of the block's chain. If the registration failed,
        // it returns `ENOENT` without changing anything.
        unsafe { (self.unregister)(self.block.get()) };
    }
}
