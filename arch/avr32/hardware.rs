// SPDX-License-Identifier: GPL-2.0

//! The traits through which the AVR32 source reaches the processor and its kernel.
//!
//! A real port would implement them with `mfsr`, `mtsr` and `request_irq()`. The tests implement
//! them with a model.

use super::Overflows;
use kernel::prelude::*;
use kernel::sync::Arc;

/// The system registers of the performance counters, by their offsets.
#[derive(Clone, Copy)]
pub(crate) enum Register {
    /// Counts cycles.
    Pccnt = 0x12c,
    Pcnt0 = 0x130,
    Pcnt1 = 0x134,
    /// Controls all three.
    Pccr = 0x138,
}

/// The one processor of the machine.
pub(crate) trait Processor: Send + Sync + Sized + 'static {
    /// A requested interrupt. Dropping it frees the interrupt, and waits for the handler.
    type Irq: Send;

    /// Whether it was built with performance counters.
    fn has_counters(&self) -> bool;

    /// Reads a system register, as `mfsr` does.
    fn read(&self, register: Register) -> u32;

    /// Writes a system register, as `mtsr` does.
    fn write(&self, register: Register, value: u32);

    /// The lines of interrupt group 0 that are raised.
    fn pending(&self) -> u32;

    /// Has [`Overflows::interrupt`] called for group 0, which other devices share.
    fn request_irq(this: &Arc<Self>, handler: Overflows<Self>) -> Result<Self::Irq>;
}

/// The length of the registers that an exception saves.
pub(crate) const SAVED_BYTES: usize = 72;

/// The state that an interrupt found.
pub(crate) trait Exception {
    /// The big-endian registers, as the kernel's entry code lays them out.
    fn saved(&self) -> &[u8; SAVED_BYTES];

    /// The lowest address of the current task's kernel stack.
    fn kernel_stack(&self) -> u32;

    /// Reads from that stack.
    fn read_kernel(&self, address: u32) -> Option<[u8; 8]>;

    /// Reads the current task's memory, without faulting a page in.
    fn read_user(&self, address: u32) -> Option<[u8; 8]>;
}
