// SPDX-License-Identifier: GPL-2.0

//! A probe on an instruction of a user's program or library.

use super::interrupt::Interrupt;
use super::thread::Thread;
use crate::ffi;
use kernel::error::from_err_ptr;
use kernel::fs::File;
use kernel::prelude::*;
use kernel::sync::aref::ARef;
use kernel::types::Opaque;

/// What a [`Uprobe`] calls, in the process concerned.
pub(crate) trait Handler: Send + Sync + 'static {
    /// The instruction is about to run, with these `registers`.
    fn reached(&self, irq: &Interrupt, registers: &ffi::pt_regs);
    /// Whether the process `pid` needs the breakpoint. Any other has it removed at its first hit.
    fn concerns(&self, pid: u32) -> bool;
}

/// Whether `file` can hold code. A file of oprofilefs cannot, and must not be kept by its own session.
pub(crate) fn can_probe(file: &File) -> bool {
    // SAFETY: We hold a reference to the file, and through it to its inode.
    unsafe { ffi::oprofile_has_page_cache(ffi::oprofile_real_inode(file.as_ptr())) }
}

#[pin_data]
struct Target<T> {
    #[pin]
    consumer: Opaque<ffi::uprobe_consumer>,
    handler: T,
}

/// Calls a `T` whenever an instruction is reached, until this is dropped. Dropping it may sleep.
///
/// # Invariants
///
/// The consumer of `target` is registered with `probe`, which is on the inode of `_file`.
pub(crate) struct Uprobe<T: Handler> {
    probe: *mut ffi::uprobe,
    target: Pin<KBox<Target<T>>>,
    _file: ARef<File>,
}

// SAFETY: Any thread may remove the probe, and the handler and the file are `Send`.
unsafe impl<T: Handler> Send for Uprobe<T> {}

impl<T: Handler> Uprobe<T> {
    /// Probes the instruction that begins at `offset` in `file`.
    pub(crate) fn register(file: ARef<File>, offset: u64, handler: T) -> Result<Self> {
        let consumer = Opaque::new(ffi::uprobe_consumer {
            handler: Some(Self::hit),
            filter: Some(Self::filter),
            ..Default::default()
        });
        let target = KBox::pin_init(pin_init!(Target { consumer, handler }), GFP_KERNEL)?;
        // SAFETY: We hold a reference to the file, and through it to this inode.
        let inode = unsafe { ffi::oprofile_real_inode(file.as_ptr()) };
        let (offset, consumer) = (offset.try_into()?, target.consumer.get());
        // SAFETY: The consumer is pinned and part of a `Target<T>`, as the two callbacks require. It and the
        // inode are released only after `drop` has removed the probe, or if this call fails.
        let probe = from_err_ptr(unsafe { ffi::uprobe_register(inode, offset, 0, consumer) })?;
        // INVARIANT: The registration has succeeded.
        Ok(Self {
            probe,
            target,
            _file: file,
        })
    }

    /// # Safety
    ///
    /// `consumer` must be that of a `Target<T>` which lives for `'a`.
    unsafe fn handler<'a>(consumer: *mut ffi::uprobe_consumer) -> &'a T {
        // SAFETY: The caller guarantees that the consumer is this field of a live `Target<T>`.
        &unsafe { &*kernel::container_of!(Opaque::cast_from(consumer), Target<T>, consumer) }
            .handler
    }

    /// # Safety
    ///
    /// Only the uprobe core may call it, for the consumer of a `Target<T>`.
    unsafe extern "C" fn hit(
        consumer: *mut ffi::uprobe_consumer,
        registers: *mut ffi::pt_regs,
        _: *mut u64,
    ) -> c_int {
        // SAFETY: Removing the consumer waits for this call, during which the registers are valid.
        let (handler, registers) = unsafe { (Self::handler(consumer), &*registers) };
        if !handler.concerns(Thread::with_current(Thread::pid)) {
            return ffi::UPROBE_HANDLER_REMOVE as c_int;
        }
        Interrupt::masked(|irq| handler.reached(irq, registers));
        0
    }

    /// Whether `mm` is to have the breakpoint. Only the current address space can be told from the others,
    /// and not even that one while a child of `vfork()` borrows it.
    ///
    /// # Safety
    ///
    /// Only the uprobe core may call it, for the consumer of a `Target<T>`.
    unsafe extern "C" fn filter(
        consumer: *mut ffi::uprobe_consumer,
        mm: *mut ffi::mm_struct,
    ) -> bool {
        // SAFETY: Removing the consumer waits for this call.
        let handler = unsafe { Self::handler(consumer) };
        let task = kernel::task::Task::current_raw();
        // SAFETY: The current task is alive. Another task clears `vfork_done` only when it is being killed.
        let (own, parent) =
            unsafe { ((*task).mm, (&raw const (*task).vfork_done).read_volatile()) };
        mm != own || !parent.is_null() || handler.concerns(Thread::with_current(Thread::pid))
    }
}

impl<T: Handler> Drop for Uprobe<T> {
    fn drop(&mut self) {
        // SAFETY: By the invariant the consumer is registered with this probe. The second call waits for
        // the callbacks that are still running, so the fields can be dropped afterwards.
        unsafe {
            ffi::uprobe_unregister_nosync(self.probe, self.target.consumer.get());
            ffi::uprobe_unregister_sync();
        }
    }
}
