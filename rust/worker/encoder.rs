// SPDX-License-Identifier: GPL-2.0

//! All that differs between the two streams, as one trait.

use super::cookies::LiveCookie;
use super::event_buffer::{EventBuffer, Full};
use super::sample_notes::Sample;
use crate::abi::{Cookie, Task};
use crate::channel::{record::Writer, stats::Stats, ArchRecord, Content, Event, Items};
use crate::sys::modules::ModuleStep;
use kernel::prelude::*;
use kernel::sync::Arc;

/// Makes an encoder whose event buffer has that many words.
pub(crate) type NewEncoder =
    fn(usize, Arc<Stats>, Arc<dyn ArchLayout>) -> Result<KBox<dyn Encoder>>;

/// Knows the words of architecture records, for a stream that cannot carry them as they are.
pub(crate) trait ArchLayout: Send + Sync {
    /// Writes the words of `record` in the fixed layout that classic clients expect of its kind.
    fn write(&self, record: &ArchRecord<'_>, out: &mut Writer<'_>);
}

/// Writes one format of stream into an event buffer, and decides when a read of it returns.
///
/// Opening `stream` or `buffer` chooses the encoder. No other part of the driver knows which it is:
/// the sampler goes by [`Self::content`], and the worker and the session call the functions below.
/// Those with a default do nothing in one of the formats.
pub(crate) trait Encoder: Send {
    /// What the sampler has to put into the rings for this format.
    fn content(&self) -> Content;

    fn buffer(&mut self) -> &mut EventBuffer;

    /// Whether the stream can take another run.
    fn can_start(&self) -> bool;

    /// A run that samples `events` is about to start.
    fn start(&mut self, _events: &[Event]) {}

    /// The run has stopped, and the rings have been emptied.
    fn stop(&mut self);

    /// The samples that follow come from a ring of `cpu`.
    fn begin_ring(&mut self, cpu: u32);

    /// That ring is empty.
    fn end_ring(&mut self) {}

    /// The samples that follow belong to `task`.
    fn task(&mut self, task: &Task);

    /// A cookie is about to be made. An error prevents that, and loses the sample that needed it.
    fn cookie(&mut self, _cookie: Cookie, _file: &LiveCookie) -> Result<(), Full> {
        Ok(())
    }

    /// The process of `task` has been refused a cookie for the first time.
    fn over_quota(&mut self, _task: &Task) -> Result<(), Full> {
        Ok(())
    }

    /// Writes `sample`, whole or not at all. It may also take samples from `rest`, the items that
    /// follow in the ring, if it is sure that they fit.
    fn sample(&mut self, sample: &Sample<'_>, rest: &mut Items<'_>) -> Result<(), Full>;

    /// A module has taken `step`. The rings have been emptied since its code last ran.
    fn module(&mut self, step: ModuleStep, name: &[u8]) -> Result<(), Full>;

    /// Reports the losses that have been counted since the last call.
    fn losses(&mut self) -> Result<(), Full> {
        Ok(())
    }

    /// The reader should get what is in the buffer now, because of a `dump` or the watershed.
    fn flush(&mut self) {}

    /// Whether a read would return without waiting.
    fn is_readable(&self) -> bool;

    /// A read of `bytes` bytes begins or has been woken. Returns whether it takes the buffer's
    /// contents now, rather than waiting.
    fn try_read(&mut self, bytes: usize, may_block: bool) -> Result<bool>;

    /// The error of a waiting read that a signal interrupts.
    fn interrupted(&self) -> Error;
}
