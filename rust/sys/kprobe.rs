// SPDX-License-Identifier: GPL-2.0

//! A probe on the entry of a kernel function.

use super::interrupt::Interrupt;
use super::machine;
use crate::ffi;
use kernel::cpu::CpuId;
use kernel::error::to_result;
use kernel::prelude::*;
use kernel::str::CString;
use kernel::types::Opaque;

/// What a [`Kprobe`] calls, on any CPU that is online, and in any context.
pub(crate) trait Handler: Send + Sync + 'static {
    /// The function is about to run its first instruction, with these `registers`.
    fn entered(&self, irq: &Interrupt, registers: &ffi::pt_regs);
    /// The probe has been removed. It was hit `count` times within the handler of a probe, and could not
    /// report those.
    fn missed(&self, count: u64);
}

#[pin_data]
struct Target<T> {
    #[pin]
    probe: Opaque<ffi::kprobe>,
    /// The probe points at this.
    name: CString,
    handler: T,
}

/// Calls a `T` whenever a function is entered, until this is dropped. Dropping it may sleep.
///
/// # Invariants
///
/// The probe is registered, with [`Self::hit`] as its handler.
pub(crate) struct Kprobe<T: Handler>(Pin<KBox<Target<T>>>);

// SAFETY: Any thread may remove the probe, and the handler is `Send`.
unsafe impl<T: Handler> Send for Kprobe<T> {}

impl<T: Handler> Kprobe<T> {
    /// Probes the function `name`. Fails with `ENOENT` if there is none, and with `EINVAL` if the kernel
    /// forbids probing it.
    pub(crate) fn register(name: &CStr, handler: T) -> Result<Self> {
        let name = CString::try_from(name)?;
        let init = pin_init!(Target { probe <- Opaque::zeroed(), name, handler });
        let target = KBox::pin_init(init, GFP_KERNEL)?;
        let (probe, name) = (target.probe.get(), target.name.as_char_ptr());
        // SAFETY: The probe is zeroed, pinned and part of a `Target<T>`, as `hit` requires. It and the name
        // are freed only after `drop` has removed it, or if this call fails.
        to_result(unsafe { ffi::oprofile_register_kprobe(probe, name, Some(Self::hit)) })?;
        // INVARIANT: The registration has succeeded.
        Ok(Self(target))
    }

    /// # Safety
    ///
    /// Only the kprobe core may call it, for the probe of a `Target<T>`.
    unsafe extern "C" fn hit(probe: *mut ffi::kprobe, registers: *mut ffi::pt_regs) -> c_int {
        // A CPU still calls functions on its way offline, but takes no interrupts, and RCU ignores it.
        if !machine::is_online(CpuId::current().as_u32()) {
            return 0;
        }
        // SAFETY: The probe is part of a `Target<T>`. Removing it waits for this call on a CPU that is online.
        let target = unsafe { &*kernel::container_of!(Opaque::cast_from(probe), Target<T>, probe) };
        // SAFETY: The registers are valid during the call.
        let mut registers = unsafe { registers.read() };
        // SAFETY: Both pointers are valid. This undoes x86's step past the breakpoint, in our copy.
        unsafe { ffi::oprofile_rewind_to_kprobe(probe, &mut registers) };
        Interrupt::anywhere(|irq| target.handler.entered(irq, &registers));
        0
    }
}

impl<T: Handler> Drop for Kprobe<T> {
    fn drop(&mut self) {
        // SAFETY: By the invariant the probe is registered. The removal waits for running handlers.
        let missed = unsafe { ffi::oprofile_unregister_kprobe(self.0.probe.get()) };
        self.0.handler.missed(missed);
    }
}
