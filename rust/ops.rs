// SPDX-License-Identifier: GPL-2.0

//! What a back end implements. The generic driver knows no more of any architecture.
//!
//! [`Ops`] controls a source of samples, and is called through a list. [`Interrupted`] is the part
//! that runs for each sample, and is a trait of its own so that it can be inlined there.

use crate::abi::StackEnd;
use crate::files::Files;
use crate::record::Writer;
use crate::sampler::{Sampler, Stack};
use kernel::prelude::*;
use kernel::sync::Arc;

/// The back ends of this machine, the timer last.
pub(crate) type BackEnds = KVec<KBox<dyn Ops>>;

/// A source of samples. All calls are made in process context, and all but `encode` one at a time.
pub(crate) trait Ops: Send + Sync {
    /// What `cpu_type` says if this is the first back end.
    fn name(&self) -> &'static str;

    /// Adds its control files to the root of oprofilefs.
    fn create_files(&self, root: &mut Files<'_>) -> Result;

    /// A stream is being opened: latches and checks settings, and claims the hardware.
    fn setup(&self) -> Result {
        Ok(())
    }

    /// Sampling is about to start: adds what it will sample to the events of earlier back ends.
    fn events(&self, events: &mut KVec<Event>) -> Result;

    /// Starts sampling on `cpu`, on which it is called. Only a back end that has events is started.
    fn start(&self, cpu: u32, sampler: &Arc<Sampler>) -> Result<KBox<dyn Running>>;

    /// The stream has been closed: undoes a `setup` that succeeded.
    fn shutdown(&self) {}

    /// Writes `record` as the classic stream has it, if it is one of ours. `offset` is what its
    /// address resolved to.
    fn encode(&self, _record: &ArchRecord<'_>, _offset: u64, _out: &mut Writer<'_>) {}
}

/// A source that is running on one CPU. It is dropped on that CPU, which stops it: no interrupt
/// handler of its may be running afterwards.
pub(crate) trait Running: Send {}

/// Something that is sampled.
pub(crate) struct Event {
    /// One of [`abi::event`](crate::abi::event), or the number of a counter directory.
    pub(crate) number: u8,
    pub(crate) name: &'static str,
    pub(crate) period: u64,
    /// Whether its samples can come from NMIs.
    pub(crate) nmi: bool,
}

/// The address of an instruction, and the mode in which it runs.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    Kernel(u64),
    User(u64),
}

/// The registers that a sample interrupted.
pub(crate) trait Interrupted {
    /// The instruction to blame.
    fn place(&self) -> Place;

    /// Adds its callers to `stack`, innermost first. An error says why they are not all there.
    fn backtrace(&self, stack: &mut Stack<'_>) -> Result<(), StackEnd>;
}

/// Words that the driver carries without understanding them.
pub(crate) struct ArchRecord<'a> {
    /// One of [`abi::arch_record`](crate::abi::arch_record).
    pub(crate) kind: u8,
    pub(crate) words: &'a [u64],
}

impl ArchRecord<'_> {
    /// The most words that one may have.
    pub(crate) const MAX_WORDS: usize = 32;
}
