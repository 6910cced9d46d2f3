// SPDX-License-Identifier: GPL-2.0

//! Sample sources: the things that raise the interrupts in which samples are taken.
//!
//! A source implements [`Ops`], through which the driver sets it up, starts it on each CPU and
//! stops it. Its interrupt handler calls [`Sampler::sample`]. Four sources are the same on every
//! architecture and so live here: the [`timer`], the [`wall`] clock, [`probes`], and hardware [`counters`] that the
//! kernel's perf core drives. An [`Architecture`] lists the sources that its machine has, and may add its own.

pub(crate) mod counters;
pub(crate) mod directory;
mod overflows;
mod pace;
pub(crate) mod perf_event;
pub(crate) mod probes;
mod setting;
mod stacks;
pub(crate) mod timer;
pub(crate) mod wall;

pub(crate) use setting::{ControlFiles, Setting};

use crate::channel::{record::Writer, ArchRecord, Event};
use crate::ffi;
use crate::sampler::{Interrupted, Sampler};
use crate::sys::interrupt::Interrupt;
use crate::worker::ArchLayout;
use kernel::prelude::*;
use kernel::sync::Arc;

/// What a port to a new architecture provides. `Documentation/porting.rst` is the guide.
pub(crate) trait Architecture: Send + Sync + 'static {
    /// The sources that this machine's hardware has. There may be none, as the timer is added.
    fn sources() -> Result<Sources>;

    /// Wraps the registers that the current interrupt saved, for the sampler to walk their stack.
    fn registers(saved: &ffi::pt_regs) -> impl Interrupted;

    /// Like [`Self::registers`], at the first instruction of a kernel function.
    #[cfg(CONFIG_KPROBES)]
    fn registers_at_entry(saved: &ffi::pt_regs) -> impl Interrupted {
        Self::registers(saved)
    }

    /// The innermost registers that `is_wanted`, among those that the interrupts in progress have saved.
    fn find_registers(
        irq: &Interrupt,
        is_wanted: impl Fn(&ffi::pt_regs) -> bool,
    ) -> Option<&ffi::pt_regs> {
        irq.handlers_registers().filter(|it| is_wanted(it))
    }

    /// Whether the kernel's code before `address` may be a call. If not, the address is that of an
    /// instruction that was interrupted, and no return address.
    fn follows_call(address: u64) -> bool;
}

/// The sources of this machine. The timer comes last, as it runs only if no other does.
pub(crate) type Sources = KVec<KBox<dyn Ops>>;

/// The operations of a sample source.
///
/// They are called in the order in which they are declared, in process context. All but
/// [`Self::encode`] are called one at a time.
pub(crate) trait Ops: Send + Sync {
    /// What the file `cpu_type` says if this is the machine's first source.
    fn name(&self) -> &'static str;

    /// The module is being loaded: adds the source's control files to the root of oprofilefs.
    fn create_files(&self, root: &mut dyn ControlFiles) -> Result;

    /// A stream is being opened: reads and checks the settings, and claims the hardware.
    fn setup(&self) -> Result {
        Ok(())
    }

    /// Carries out an ioctl of the open stream before a run, if the request is one of this source's.
    fn ioctl(&self, _request: u32, _argument: UserPtr) -> Option<Result<isize>> {
        None
    }

    /// A run is about to start: adds what this source will sample to `events`, which holds the
    /// events of the sources before it. A source that adds none is not started.
    fn events(&self, events: &mut KVec<Event>) -> Result;

    /// Starts sampling on `cpu`. It is called on any CPU, while `cpu` cannot go offline.
    fn start(&self, cpu: u32, sampler: &Arc<Sampler>) -> Result<KBox<dyn Running>>;

    /// Starts what the source does for the whole machine rather than for each CPU, if anything.
    fn follow(&self, _sampler: &Arc<Sampler>) -> Result<Option<KBox<dyn Following>>> {
        Ok(None)
    }

    /// If `record` is of this source's kind, writes its words as [`ArchLayout::write`] asks. A
    /// source that attaches records to its samples must implement it.
    fn encode(&self, _record: &ArchRecord<'_>, _out: &mut Writer<'_>) {}

    /// The stream has been closed: undoes a [`Self::setup`] that succeeded.
    fn shutdown(&self) {}
}

/// A source that is running on one CPU.
///
/// Dropping it, on any CPU, must stop it: none of its interrupt handlers may run afterwards.
pub(crate) trait Running: Send {}

/// For a source that has nothing to start on a CPU.
impl Running for () {}

/// A source that is running on the whole machine. Dropping it stops it.
pub(crate) trait Following: Send {
    /// Takes the samples of the waits that are still going on. With `_is_last`, no later time is sampled.
    ///
    /// `_deliver` is called after every few samples. If it returns false, this fails with `EAGAIN`, and
    /// the next call goes on from there.
    fn collect(&self, _is_last: bool, _deliver: Deliver) -> Result {
        Ok(())
    }
}

/// Empties the rings, and returns whether there is room for more samples.
pub(crate) type Deliver = KBox<dyn Fn() -> bool + Send>;

impl ArchLayout for Sources {
    fn write(&self, record: &ArchRecord<'_>, out: &mut Writer<'_>) {
        self.iter().for_each(|source| source.encode(record, out));
    }
}
