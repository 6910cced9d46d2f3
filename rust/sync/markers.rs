// SPDX-License-Identifier: GPL-2.0

//! The records that come from no ring: the start and the end, modules, and losses.

use super::{Format, Output};
use crate::abi::{self, classic, kind, Loss, Totals};
use crate::ops::Event;
use crate::record::Writer;
use crate::sys::hooks::ModuleStep;
use crate::sys::machine;

/// The room that [`Output::end`] needs, however full the buffer is.
pub(super) const END_WORDS: usize =
    3 * (Loss::ALL.len() + crate::stats::EVENTS) + 1 + Totals::WORDS;

impl Output {
    /// Returns whether the records fitted. The classic stream has no use for them, and nothing may
    /// follow the end of the other, though a module can still come or go while sampling stops.
    fn mark(&mut self, records: impl FnOnce(&mut Writer<'_>)) -> bool {
        self.format == Format::Classic || self.ended || self.buffer.compose(records).is_ok()
    }

    /// The smallest buffer has room for this and for [`Self::start`].
    pub(crate) fn header(&mut self) {
        self.mark(|out| {
            out.word(u64::from_le_bytes(abi::MAGIC));
            out.record(kind::HEADER, machine::ELF_MACHINE, |out| {
                out.word(kernel::cpu::nr_cpu_ids().into());
                for name in machine::names() {
                    out.text(name.split(|&byte| byte == 0).next().unwrap_or_default());
                }
            });
        });
    }

    pub(crate) fn start(&mut self, events: &[Event]) {
        self.mark(|out| {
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

    /// The rings must have been drained since the module last ran.
    pub(crate) fn module(&mut self, step: ModuleStep, name: &[u8]) {
        self.symbols.forget();
        let loaded = step == ModuleStep::Loaded;
        let fitted = match (self.format, step) {
            (Format::Classic, ModuleStep::Loaded) => self
                .buffer
                .push(&[classic::ESCAPE, classic::MODULE_LOADED])
                .is_ok(),
            (_, ModuleStep::Initialised) => true,
            _ => self.mark(|out| {
                out.record(kind::MODULE, loaded.into(), |out| {
                    out.word(machine::now());
                    out.text(name);
                });
            }),
        };
        self.stats.sync.lost_notices.count((!fitted).into());
    }

    /// Reports the losses that the reader has not heard of. Returns false if some did not fit.
    pub(crate) fn losses(&mut self) -> bool {
        Loss::ALL.iter().all(|&cause| {
            let lost = self.stats.lost(cause);
            let more = lost.wrapping_sub(self.told_losses[cause as usize]);
            let record = |out: &mut Writer<'_>| {
                out.record(kind::LOSS, cause as u64, |out| {
                    out.words(&[machine::now(), more])
                });
            };
            let told = more == 0 || self.mark(record);
            if told {
                self.told_losses[cause as usize] = lost;
            }
            told
        })
    }

    /// Sampling must have stopped, and the rings been drained.
    pub(crate) fn end(&mut self) {
        self.buffer.release_reserve();
        self.losses();
        let stats = self.stats.clone();
        self.mark(|out| {
            for (event, [enabled, running]) in (0..).zip(&stats.event_times) {
                if enabled.load() != 0 {
                    out.record(kind::EVENT_TIME, event, |out| {
                        out.words(&[enabled.load(), running.load()])
                    });
                }
            }
            out.record(kind::END, 0, |out| {
                out.words(&stats.totals(machine::now()).words())
            });
        });
        self.ended = true;
    }

    /// Whether sampling has stopped, which ends a version 2 stream.
    pub(crate) fn has_ended(&self) -> bool {
        self.ended
    }
}
