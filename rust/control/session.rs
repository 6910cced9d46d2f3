// SPDX-License-Identifier: GPL-2.0

//! A session: everything that exists from the opening of a stream to its last close.

use super::settings::{BUFFER_SIZE, BUFFER_WATERSHED, COOKIE_LIMIT, CPU_BUFFER_SIZE, USER_UNWIND};
use crate::abi::limit::RING_UNIT_BYTES;
use crate::channel::{stats::Stats, Content, Event, Receiver};
use crate::sampler::MIN_RING_WORDS;
use crate::sources::Sources;
use crate::sys::cpus::CpuSet;
use crate::sys::machine;
use crate::sys::modules::ModuleStep;
use crate::sys::shared::large;
use crate::sys::work::{Disposer, Job};
use crate::unwind::Tables;
use crate::worker::{cookies::Cookies, held_files::HeldFiles, NewEncoder, Worker};
use kernel::fs::file::File;
use kernel::prelude::*;
use kernel::sync::poll::{PollCondVar, PollTable};
use kernel::sync::{new_mutex, Arc, Mutex};
use kernel::uaccess::UserSliceWriter;

const WORD: u64 = size_of::<u64>() as u64;

/// The buffers together may take one part in this many of the machine's memory.
const MEMORY_SHARE: u64 = 4;

/// An open stream, which is where the worker and the reader meet.
///
/// The sampler schedules it as a [`Job`], which empties the rings into the event buffer. The reader
/// empties the event buffer with [`Self::read`]. One lock keeps the two apart.
#[pin_data]
pub(super) struct Session {
    /// What the format of this stream needs from the sampler.
    pub(super) content: Content,
    pub(super) ring_words: usize,
    pub(super) stats: Arc<Stats>,
    /// The files of the live cookies.
    pub(super) files: Arc<HeldFiles>,
    /// There are tables only if user stacks are unwound by them.
    pub(super) tables: Option<Arc<Tables>>,
    buffer_words: usize,
    /// The reader is woken when no more than this many words of the event buffer are free.
    watershed: usize,
    #[pin]
    state: Mutex<State>,
    readable: Arc<PollCondVar>,
}

struct State {
    worker: Worker,
    /// The reading ends of the rings. There are none except during a run.
    rings: KVVec<Receiver>,
}

impl Session {
    /// Reads the settings that hold for a whole stream, and allocates the event buffer.
    pub(super) fn new(
        encoder: NewEncoder,
        stats: &Arc<Stats>,
        sources: &Arc<Sources>,
        disposer: &Arc<Disposer>,
        readable: &Arc<PollCondVar>,
        chosen: &CpuSet,
    ) -> Result<Arc<Self>> {
        let (words, watershed) = (BUFFER_SIZE.get(), BUFFER_WATERSHED.get());
        if watershed >= words {
            return Err(EINVAL);
        }
        // The limits of the settings keep all this far from overflowing.
        let ring_words = (CPU_BUFFER_SIZE.get() * RING_UNIT_BYTES / WORD).next_power_of_two();
        let ring_words = ring_words.max(MIN_RING_WORDS as u64);
        let cpus = chosen.iter().filter(|&cpu| machine::is_online(cpu)).count();
        let all_words = words + 2 * ring_words * cpus as u64;
        if all_words * WORD > machine::memory() / MEMORY_SHARE {
            return Err(ENOMEM);
        }

        let encoder = encoder(words as usize, stats.clone(), sources.clone())?;
        let content = encoder.content();
        let cookies = Cookies::new(COOKIE_LIMIT.get() as usize, disposer.clone())?;
        let worker = Worker::new(encoder, cookies, stats.clone())?;
        let by_tables = USER_UNWIND.is_set() && content.stack_copies;
        let tables = by_tables.then(Tables::new).transpose()?;
        let init = pin_init!(Self {
            content,
            ring_words: ring_words as usize,
            stats: stats.clone(),
            files: worker.cookies.files().clone(),
            tables,
            buffer_words: words as usize,
            watershed: watershed as usize,
            state <- new_mutex!(State { worker, rings: KVVec::new() }),
            readable: readable.clone(),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    pub(super) fn can_start(&self) -> bool {
        self.state.lock().worker.encoder.can_start()
    }

    /// A run is about to start.
    pub(super) fn start(&self, events: &[Event]) {
        self.state.lock().worker.encoder.start(events);
    }

    /// Has `ring` emptied from now until the run stops.
    pub(super) fn add_ring(&self, ring: Receiver) -> Result {
        Ok(self.state.lock().rings.push(ring, large())?)
    }

    /// Delivers the last samples of a run. Nothing may write to the rings any more.
    pub(super) fn stop(&self) {
        self.run();
        let mut state = self.state.lock();
        state.rings = KVVec::new();
        state.worker.encoder.stop();
        self.readable.notify_all();
    }

    /// Delivers all samples taken so far, and lets a waiting read return.
    pub(super) fn dump(&self) {
        self.run();
        self.state.lock().worker.encoder.flush();
        self.readable.notify_all();
    }

    /// Delivers all samples taken so far. Returns whether most of the event buffer is still free.
    pub(super) fn deliver(&self) -> bool {
        self.run();
        let mut state = self.state.lock();
        let buffer = state.worker.encoder.buffer();
        buffer.room() > self.buffer_words / 4 * 3
    }

    /// Delivers the samples in a module while their names can still be looked up, and then reports
    /// the module's `step`.
    pub(super) fn module(&self, step: ModuleStep, name: &[u8]) {
        self.run();
        let mut state = self.state.lock();
        if state.worker.encoder.module(step, name).is_err() {
            self.stats.worker.lost_side_band.count(1);
        }
    }

    /// Runs `work` on the cookies, under the session's lock.
    pub(super) fn with_cookies<R>(&self, work: impl FnOnce(&mut Cookies) -> R) -> R {
        work(&mut self.state.lock().worker.cookies)
    }

    /// Returns whether a read would not wait, and has the poll woken when that changes.
    pub(super) fn poll(&self, file: &File, table: &PollTable<'_>) -> bool {
        table.register_wait(file, &self.readable);
        self.state.lock().worker.encoder.is_readable()
    }

    /// Copies the event buffer's contents to the reader, once the encoder lets the read go ahead.
    pub(super) fn read(&self, to: &mut UserSliceWriter, may_block: bool) -> Result<usize> {
        let mut state = self.state.lock();
        while !state.worker.encoder.try_read(to.len(), may_block)? {
            if self.readable.wait_interruptible(&mut state) {
                return Err(state.worker.encoder.interrupted());
            }
        }
        let buffer = state.worker.encoder.buffer();
        buffer.read(to.len(), |bytes| to.write_slice(bytes))
    }
}

/// One pass of the worker over all rings.
impl Job for Session {
    fn run(&self) -> bool {
        let mut again = false;
        // The lock is dropped after each ring, so that on a large machine the reader can empty the
        // buffer while the pass goes on.
        for index in 0.. {
            let State { worker, rings } = &mut *self.state.lock();
            let Some(ring) = rings.get_mut(index) else {
                // Without rings the run has stopped, and the statistics may already be those of
                // another session. Losses that do not fit now are reported by the next pass.
                again |= index > 0 && worker.encoder.losses().is_err();
                if worker.encoder.is_readable() {
                    self.readable.notify_all();
                }
                break;
            };
            again |= worker.drain(ring);
            if worker.encoder.buffer().room() <= self.watershed {
                worker.encoder.flush();
                self.readable.notify_all();
            }
        }
        again
    }
}
