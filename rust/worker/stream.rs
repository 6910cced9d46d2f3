// SPDX-License-Identifier: GPL-2.0

//! Writes the version 2 stream, which `Documentation/streams.rst` describes.
//!
//! The rings already hold records in this format, so a sample is copied as it is. The encoder adds
//! what a reader must know before it: the CPU, the task, and the definitions of new cookies and
//! kernel symbols. It also writes the records that come from no ring, from the header to the end.

use super::cookies::LiveCookie;
use super::encoder::{ArchLayout, Encoder};
use super::event_buffer::{EventBuffer, Full};
use super::sample_notes::Sample;
use super::symbols::Symbols;
use crate::abi::{self, cookie, kind, Cookie, Head, Loss, Task, Totals};
use crate::channel::stats::{Stats, EVENTS};
use crate::channel::{Content, Event, Items};
use crate::sys::machine;
use crate::sys::modules::ModuleStep;
use kernel::prelude::*;
use kernel::sync::Arc;

/// The words that are kept free for the records that end the stream: a loss record for each cause,
/// a time record for each event, and the totals.
const END_WORDS: usize = 3 * (Loss::ALL.len() + EVENTS) + 1 + Totals::WORDS;

struct Stream {
    buffer: EventBuffer,
    symbols: Symbols,
    stats: Arc<Stats>,
    /// The CPU and the task of the next sample, if they have not been written yet. They are written
    /// only with a sample, so an empty ring adds nothing to the stream.
    cpu: Option<u32>,
    task: Option<Task>,
    /// The losses that have been written, by cause.
    reported: [u64; Loss::ALL.len()],
    /// Whether the end has been written. Nothing may follow it.
    ended: bool,
}

/// Makes the encoder, and writes the stream's header.
pub(crate) fn new(
    words: usize,
    stats: Arc<Stats>,
    _: Arc<dyn ArchLayout>,
) -> Result<KBox<dyn Encoder>> {
    let mut buffer = EventBuffer::new(words, END_WORDS)?;
    let header = buffer.compose(|out| {
        out.word(u64::from_le_bytes(abi::MAGIC));
        out.record(kind::HEADER, machine::ELF_MACHINE, |out| {
            out.word(kernel::cpu::nr_cpu_ids().into());
            for name in machine::names() {
                out.text(name.split(|&byte| byte == 0).next().unwrap_or_default());
            }
        });
    });
    header.map_err(|_| EINVAL)?;
    let stream = Stream {
        buffer,
        symbols: Symbols::new()?,
        stats,
        cpu: None,
        task: None,
        reported: Default::default(),
        ended: false,
    };
    Ok(KBox::new(stream, GFP_KERNEL)?)
}

impl Encoder for Stream {
    fn content(&self) -> Content {
        Content {
            side_band: true,
            generated_symbols: true,
            user_frames_under_kernel: true,
            stack_copies: true,
            vdso_cookie: true,
            executables: false,
            idle_samples: false,
            periods: true,
            optional_records: true,
        }
    }

    fn buffer(&mut self) -> &mut EventBuffer {
        &mut self.buffer
    }

    /// A stream holds exactly one run.
    fn can_start(&self) -> bool {
        !self.ended
    }

    fn start(&mut self, events: &[Event]) {
        // The buffer holds only the header so far, and the smallest has room for both.
        let _ = self.buffer.compose(|out| {
            out.record(kind::START, 0, |out| {
                out.words(&[machine::now(), machine::wall_time()])
            });
            for event in events {
                out.record(kind::EVENT, event.number.into(), |out| {
                    out.word(event.period);
                    out.text(event.name.as_bytes());
                });
            }
        });
    }

    fn stop(&mut self) {
        // The reserve has room for all that is written here.
        self.buffer.release_reserve();
        let _ = self.losses();
        let _ = self.buffer.compose(|out| {
            for (event, [enabled, running]) in (0..).zip(&self.stats.event_times) {
                if enabled.load() != 0 {
                    out.record(kind::EVENT_TIME, event, |out| {
                        out.words(&[enabled.load(), running.load()])
                    });
                }
            }
            let totals = self.stats.totals(machine::now());
            out.record(kind::END, 0, |out| out.words(&totals.words()));
        });
        self.ended = true;
    }

    fn begin_ring(&mut self, cpu: u32) {
        self.cpu = Some(cpu);
    }

    fn task(&mut self, task: &Task) {
        self.task = Some(*task);
    }

    fn cookie(&mut self, number: Cookie, file: &LiveCookie) -> Result<(), Full> {
        let (id, access) = (file.id(), &file.access);
        let version = &id.version;
        let flags = (u64::from(file.deleted) * cookie::DELETED)
            | (u64::from(version.fresh) * cookie::FRESH)
            | (u64::from(access.is_fuse) * cookie::FUSE)
            | (u64::from(version.writable) * cookie::WRITABLE);
        self.buffer.compose(|out| {
            out.record(kind::COOKIE, number.0.into(), |out| {
                out.words(&[flags, id.device.into(), id.inode, version.size]);
                out.word(version.modified_seconds as u64);
                out.word(version.modified_nanoseconds.into());
                out.text(&file.name);
                out.words(&[access.opener.word(), access.owner.word()]);
            });
        })
    }

    fn over_quota(&mut self, task: &Task) -> Result<(), Full> {
        let mut name = task.process_name.split(|&byte| byte == 0);
        self.buffer.compose(|out| {
            out.record(kind::OVER_QUOTA, 0, |out| {
                out.word(task.pid.into());
                out.text(name.next().unwrap_or_default());
            });
        })
    }

    fn sample(&mut self, sample: &Sample<'_>, rest: &mut Items<'_>) -> Result<(), Full> {
        for &address in sample.kernel {
            if !sample.is_named(address) {
                self.symbols.send(address, &mut self.buffer)?;
            }
        }
        if let Some(cpu) = self.cpu {
            self.buffer.push(&[Head::new(kind::CPU, 1, cpu.into()).0])?;
            self.cpu = None;
        }
        if let Some(task) = &self.task {
            self.buffer
                .compose(|out| out.record(kind::TASK, 0, |out| out.words(&task.words())))?;
            self.task = None;
        }
        self.buffer.push(sample.record)?;
        // Most samples are delivered here, many at a time. Together they are no longer than one
        // stack copy may be, so none of their copies needs to be shortened.
        match rest.user_samples(self.buffer.copy_allowance()) {
            [] => Ok(()),
            samples => self.buffer.push(samples),
        }
    }

    fn module(&mut self, step: ModuleStep, name: &[u8]) -> Result<(), Full> {
        self.symbols.forget();
        // A module can still come or go while a run is stopping, after the end has been written.
        if self.ended || step == ModuleStep::Initialised {
            return Ok(());
        }
        self.buffer.compose(|out| {
            out.record(kind::MODULE, (step == ModuleStep::Loaded).into(), |out| {
                out.word(machine::now());
                out.text(name);
            });
        })
    }

    fn losses(&mut self) -> Result<(), Full> {
        for (&cause, reported) in Loss::ALL.iter().zip(&mut self.reported) {
            let more = self.stats.lost(cause).wrapping_sub(*reported);
            if more != 0 && !self.ended {
                let head = Head::new(kind::LOSS, 3, cause as u64);
                self.buffer.push(&[head.0, machine::now(), more])?;
                *reported = reported.wrapping_add(more);
            }
        }
        Ok(())
    }

    /// After the end, a read returns 0 as it does at the end of any file.
    fn is_readable(&self) -> bool {
        self.ended || !self.buffer.is_empty()
    }

    fn try_read(&mut self, _: usize, may_block: bool) -> Result<bool> {
        if !may_block && !self.is_readable() {
            return Err(EAGAIN);
        }
        Ok(self.is_readable())
    }

    fn interrupted(&self) -> Error {
        ERESTARTSYS
    }
}
