// SPDX-License-Identifier: GPL-2.0

//! The source for things that happen in software: tracepoints, the kernel's software events, and the entry
//! to a function of the kernel or of a program.
//!
//! The code that is sampled calls us itself, and may hold any lock. Each hit becomes a sample. Hits are not
//! charged to the time budget, because they delay only the code that causes them.

mod counters;
mod hits;

use super::{Architecture, ControlFiles, Following, Ops, Running};
use crate::abi::{event, ioctl, limit, probe};
use crate::channel::Event;
use crate::ffi;
use crate::sampler::Sampler;
use crate::sys::compat;
#[cfg(CONFIG_KPROBES)]
use crate::sys::kprobe::Kprobe;
use crate::sys::perf_template::Template;
#[cfg(CONFIG_UPROBES)]
use crate::sys::uprobe::{can_probe, Uprobe};
use core::marker::PhantomData;
use hits::Hits;
use kernel::fs::{File, LocalFile};
use kernel::prelude::*;
use kernel::sync::{aref::ARef, new_mutex, Arc, Mutex};
use kernel::uaccess::UserSlice;

const NAMES: [&str; limit::MAX_PROBES] = [
    "probe0", "probe1", "probe2", "probe3", "probe4", "probe5", "probe6", "probe7",
];

/// Where a probe is.
enum Place {
    Event(Arc<Template>),
    #[cfg(CONFIG_KPROBES)]
    Kernel(kernel::str::CString),
    #[cfg(CONFIG_UPROBES)]
    User(ARef<File>, u64),
}

/// The probes that have been added to the open stream, each with its period.
type Added = KVec<(Place, u64)>;

/// The source of probes, which walks stacks as architecture `A` does.
pub(crate) struct Probes<A> {
    added: Pin<KBox<Mutex<Added>>>,
    architecture: PhantomData<A>,
}

impl<A> Probes<A> {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            added: KBox::pin_init(new_mutex!(KVec::new()), GFP_KERNEL)?,
            architecture: PhantomData,
        })
    }

    /// Reads a `struct oprofile_probe` at `address`, and returns the probe's event number.
    fn add(&self, address: UserPtr) -> Result<isize> {
        let mut reader = UserSlice::new(address, size_of::<[u64; 4]>()).reader();
        let [kind, period, descriptor, _argument] = reader.read::<[u64; 4]>()?;
        let file = || -> Result<ARef<File>> {
            let file = LocalFile::fget(descriptor.try_into()?)?;
            // SAFETY: An ioctl is called without an `fdget_pos()` of its task being in progress.
            Ok(unsafe { LocalFile::assume_no_fdget_pos(file) })
        };
        let place = match kind {
            _ if period == 0 => return Err(EINVAL),
            probe::EVENT => Place::Event(Arc::new(Template::new(file()?)?, GFP_KERNEL)?),
            #[cfg(CONFIG_KPROBES)]
            probe::KERNEL => {
                let mut name = [0; limit::MAX_PROBE_NAME];
                let from = UserSlice::new(UserPtr::from_addr(_argument as usize), name.len());
                Place::Kernel(from.reader().strcpy_into_buf(&mut name)?.try_into()?)
            }
            #[cfg(CONFIG_UPROBES)]
            probe::USER => Place::User(
                Some(file()?).filter(|it| can_probe(it)).ok_or(EINVAL)?,
                _argument,
            ),
            _ => return Err(compat::error(ffi::EOPNOTSUPP)),
        };
        let mut added = self.added.lock();
        let index = Some(added.len()).filter(|&index| index < limit::MAX_PROBES);
        let number = usize::from(event::PROBE) + index.ok_or(E2BIG)?;
        added.push((place, period), GFP_KERNEL)?;
        Ok(number as isize)
    }
}

impl<A: Architecture> Ops for Probes<A> {
    /// This source comes first only on a machine that has nothing but timers.
    fn name(&self) -> &'static str {
        "timer"
    }

    fn create_files(&self, _: &mut dyn ControlFiles) -> Result {
        Ok(())
    }

    fn ioctl(&self, request: u32, argument: UserPtr) -> Option<Result<isize>> {
        (request == ioctl::ADD_PROBE).then(|| self.add(argument))
    }

    fn events(&self, events: &mut KVec<Event>) -> Result {
        let added = self.added.lock();
        for ((&(_, period), name), number) in added.iter().zip(NAMES).zip(event::PROBE..) {
            let event = Event {
                number,
                name,
                period,
                nmi: true,
                in_guests: false,
            };
            events.push(event, GFP_KERNEL)?;
        }
        Ok(())
    }

    fn start(&self, _: u32, _: &Arc<Sampler>) -> Result<KBox<dyn Running>> {
        Ok(KBox::new((), GFP_KERNEL)?)
    }

    fn follow(&self, sampler: &Arc<Sampler>) -> Result<Option<KBox<dyn Following>>> {
        if !sampler.content().periods {
            return Err(compat::error(ffi::EOPNOTSUPP));
        }
        let mut attached = KVec::<KBox<dyn Send>>::new();
        for ((place, period), number) in self.added.lock().iter().zip(event::PROBE..) {
            let hits = Hits::<A>::new(sampler, number, *period)?;
            let probe: KBox<dyn Send> = match place {
                Place::Event(template) => KBox::new(counters::start(template, hits)?, GFP_KERNEL)?,
                #[cfg(CONFIG_KPROBES)]
                Place::Kernel(name) => KBox::new(Kprobe::register(name, hits)?, GFP_KERNEL)?,
                #[cfg(CONFIG_UPROBES)]
                Place::User(file, offset) => {
                    KBox::new(Uprobe::register(file.clone(), *offset, hits)?, GFP_KERNEL)?
                }
            };
            attached.push(probe, GFP_KERNEL)?;
        }
        Ok(Some(KBox::new(attached, GFP_KERNEL)?))
    }

    fn shutdown(&self) {
        self.added.lock().clear();
    }
}

/// The probes of a run, which have nothing to collect.
impl Following for KVec<KBox<dyn Send>> {}
