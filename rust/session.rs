// SPDX-License-Identifier: GPL-2.0

//! What lives from the opening of a stream to its last close.

use crate::abi::limit::RING_UNIT_BYTES;
use crate::ops::{BackEnds, Event};
use crate::sampler::MIN_RING_WORDS;
use crate::settings::{BUFFER_SIZE, BUFFER_WATERSHED, COOKIE_LIMIT, CPU_BUFFER_SIZE, USER_UNWIND};
use crate::stats::Stats;
use crate::sync::cookies::{Cookies, KnownFiles};
use crate::sync::{Feed, Format, Output};
use crate::sys::hooks::ModuleStep;
use crate::sys::interrupt::Context;
use crate::sys::machine;
use crate::sys::work::Job;
use crate::unwind::Tables;
use kernel::fs::file::File;
use kernel::prelude::*;
use kernel::sync::poll::{PollCondVarBox, PollTable};
use kernel::sync::{new_mutex, static_lock_class, Arc, Mutex};
use kernel::uaccess::UserSliceWriter;

const WORD: u64 = size_of::<u64>() as u64;

/// The buffers together may take one part in this many of the machine's memory.
const MEMORY_SHARE: u64 = 4;

#[pin_data]
pub(crate) struct Session {
    pub(crate) format: Format,
    pub(crate) ring_words: usize,
    pub(crate) known: Arc<KnownFiles>,
    pub(crate) stats: Arc<Stats>,
    /// Only if user stacks are unwound by tables.
    pub(crate) tables: Option<Arc<Tables>>,
    watershed: usize,
    #[pin]
    state: Mutex<State>,
    readable: PollCondVarBox,
}

struct State {
    output: Output,
    /// Empty unless sampling runs.
    feeds: KVVec<Feed>,
    /// Whether a classic read returns now.
    ready: bool,
}

impl Session {
    /// Latches the sizes.
    pub(crate) fn new(
        format: Format,
        stats: &Arc<Stats>,
        back_ends: &Arc<BackEnds>,
    ) -> Result<Arc<Self>> {
        let (words, watershed) = (BUFFER_SIZE.get(), BUFFER_WATERSHED.get());
        if watershed >= words {
            return Err(EINVAL);
        }
        // The limits of the settings keep all this far from overflowing.
        let ring_words = (CPU_BUFFER_SIZE.get() * RING_UNIT_BYTES / WORD).next_power_of_two();
        let ring_words = ring_words.max(MIN_RING_WORDS as u64);
        if (words + ring_words * Context::all().count() as u64) * WORD
            > machine::memory() / MEMORY_SHARE
        {
            return Err(ENOMEM);
        }

        let cookie_limit = COOKIE_LIMIT.get() as usize;
        let mut output = Output::new(
            format,
            words as usize,
            cookie_limit,
            stats.clone(),
            back_ends.clone(),
        )?;
        output.header();
        // A classic sample has no place for a copy of the stack.
        let by_tables = USER_UNWIND.is_set() && format == Format::Stream;
        let tables = by_tables.then(Tables::new).transpose()?;
        let readable = PollCondVarBox::new(c"oprofile_readable", static_lock_class!())?;
        let init = pin_init!(Self {
            format,
            ring_words: ring_words as usize,
            known: output.cookies.known().clone(),
            stats: stats.clone(),
            tables,
            watershed: watershed as usize,
            state <- new_mutex!(State { output, feeds: KVVec::new(), ready: false }),
            readable,
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Whether sampling can start: a version 2 stream holds one run.
    pub(crate) fn can_start(&self) -> bool {
        self.format == Format::Classic || !self.state.lock().output.has_ended()
    }

    /// Sampling is about to start.
    pub(crate) fn start(&self, feeds: KVVec<Feed>, events: &[Event]) {
        let mut state = self.state.lock();
        state.feeds = feeds;
        state.output.start(events);
    }

    /// Nothing writes to the rings any more.
    pub(crate) fn stop(&self) {
        self.run();
        let mut state = self.state.lock();
        state.feeds = KVVec::new();
        state.output.end();
        state.ready = true;
        self.readable.notify_all();
    }

    /// Delivers all samples taken so far, and lets a read return.
    pub(crate) fn dump(&self) {
        self.run();
        self.state.lock().ready = true;
        self.readable.notify_all();
    }

    /// Names the samples in a module while that can still be done.
    pub(crate) fn module(&self, step: ModuleStep, name: &[u8]) {
        self.run();
        self.state.lock().output.module(step, name);
    }

    pub(crate) fn with_cookies<R>(&self, work: impl FnOnce(&mut Cookies) -> R) -> R {
        work(&mut self.state.lock().output.cookies)
    }

    fn is_readable(&self, state: &State) -> bool {
        match self.format {
            Format::Classic => state.ready,
            Format::Stream => state.output.has_ended() || !state.output.buffer.is_empty(),
        }
    }

    pub(crate) fn poll(&self, file: &File, table: &PollTable<'_>) -> bool {
        table.register_wait(file, &self.readable);
        self.is_readable(&self.state.lock())
    }

    pub(crate) fn read(&self, to: &mut UserSliceWriter, may_block: bool) -> Result<usize> {
        let classic = self.format == Format::Classic;
        let mut state = self.state.lock();
        if classic && to.len() != state.output.buffer.size() * WORD as usize {
            return Err(EINVAL);
        }
        while !self.is_readable(&state) {
            if !may_block && !classic {
                return Err(EAGAIN);
            }
            if self.readable.wait_interruptible(&mut state) {
                return Err(if classic { EINTR } else { ERESTARTSYS });
            }
        }
        state.ready = false;
        state
            .output
            .buffer
            .read(to.len(), |bytes| to.write_slice(bytes))
    }
}

impl Job for Session {
    fn run(&self) -> bool {
        let mut again = false;
        // The lock is let go after each ring, so that on a large machine the reader can empty the
        // buffer while the pass goes on.
        for index in 0.. {
            let state = &mut *self.state.lock();
            let Some(feed) = state.feeds.get_mut(index) else {
                // After a stop, the counters may already be those of the next session.
                again |= index > 0 && !state.output.losses();
                if self.is_readable(state) {
                    self.readable.notify_all();
                }
                break;
            };
            again |= state.output.drain(feed);
            if state.output.buffer.room() <= self.watershed {
                state.ready = true;
                self.readable.notify_all();
            }
        }
        again
    }
}
