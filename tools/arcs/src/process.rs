// SPDX-License-Identifier: MIT OR Apache-2.0

//! What the threads of a process share: its table, and the files whose code it has run.
//!
//! Lock order: [`lock`], then the heap's lock. Both are taken only with signals blocked and the
//! hooks switched off.

use crate::images::Images;
use crate::layout::{self, Header, unit};
use crate::settings::settings;
use crate::sys::{self, ForkLock};
use crate::table::{TableFile, Word, stamp};
use crate::{arch, epoch, heap, unloading};
use oxprof_counter::{Counter, Unit, moment, nanoseconds};
use rustix::process::{Pid, getppid};
use rustix::time::ClockId;
use std::ptr;
use std::sync::MutexGuard;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};

/// How much of the command line is stored.
const MAX_ARGUMENT_BYTES: usize = 4096;

static HEADER: AtomicPtr<Header<Word>> = AtomicPtr::new(ptr::null_mut());
static PROCESS: ForkLock<Process> = ForkLock::new(Process::EMPTY);

/// The header of this process's table, if the process is counting. This takes no lock.
pub fn header() -> Option<&'static Header<Word>> {
    last_header().filter(|_| epoch::current() >= epoch::FIRST)
}

/// The header of the last table that this process, or one that it was forked from, has counted in.
pub fn last_header() -> Option<&'static Header<Word>> {
    // SAFETY: The pointer is null, or points to the header of a table, which is never unmapped.
    unsafe { HEADER.load(SeqCst).as_ref() }
}

/// Locks the shared state.
pub fn lock() -> MutexGuard<'static, Process> {
    PROCESS.lock()
}

/// Makes [`lock`] usable in the child of a fork.
///
/// # Safety
///
/// No other thread calls [`lock`] or holds its guard meanwhile.
pub unsafe fn recover() {
    // SAFETY: Only `lock` uses the lock, and the caller rules that out.
    unsafe { PROCESS.recover(Process::EMPTY) }
}

/// The state behind [`lock`]. A thread needs it to name a new function or to get more cells.
pub struct Process {
    /// The table, once [`Self::begin`] has succeeded.
    pub table: Option<TableFile>,
    images: Images,
    /// The epoch in which `images` learnt which file is mapped where.
    epoch: u64,
}

impl Process {
    const EMPTY: Self = Self {
        table: None,
        images: Images::NONE,
        epoch: epoch::NEVER,
    };

    /// Creates the table and fills in its header. The child of a fork drops its parent's table.
    ///
    /// If the event cannot be counted or the table cannot be created, this warns the user.
    pub fn begin(&mut self) -> Option<()> {
        self.images.forget_records();
        self.table = None;
        let settings = heap::has_room().then(settings)??;
        let event = settings.event;
        if let Err(error) = Counter::open(event) {
            sys::warn(format_args!("{error}"));
            return None;
        }
        let table = TableFile::create(&settings.directory).inspect_err(|&errno| {
            sys::warn(format_args!(
                "the calls of process {} are not counted: cannot write in {:?}: {}; set {}",
                sys::pid(),
                String::from_utf8_lossy(&settings.directory),
                std::io::Error::from(errno).kind(),
                layout::DIRECTORY_VARIABLE,
            ));
        });
        let mut table = table.ok()?;

        let header = table.header;
        let name = sys::read(c"/proc/self/comm").unwrap_or_default();
        let name = name.strip_suffix(b"\n").unwrap_or_default();
        let mut arguments = sys::read(c"/proc/self/cmdline").unwrap_or_default();
        arguments.truncate(MAX_ARGUMENT_BYTES);
        let system = rustix::system::uname();
        header.pid.set(sys::pid() as u32);
        header.parent.set(Pid::as_raw(getppid()) as u32);
        header.name.set(table.text(name)?);
        header.arguments.set(table.text(&arguments)?);
        header.event.set(table.text(event.to_string().as_bytes())?);
        header.unit.set(match event.unit() {
            Unit::Ticks => unit::TICKS,
            Unit::Nanoseconds => unit::NANOSECONDS,
            Unit::Count => unit::COUNT,
        });
        header.machine.set(arch::MACHINE);
        header.host.set(table.text(system.nodename().to_bytes())?);
        header.kernel.set(table.text(system.release().to_bytes())?);
        stamp(&header.earlier, settings.moment);
        stamp_start(header);
        header.magic.publish(u64::from_le_bytes(layout::MAGIC));
        HEADER.store(ptr::from_ref(header).cast_mut(), SeqCst);
        self.table = Some(table);
        Some(())
    }

    /// The cell number of the record of the function at `address`, which is added if it is new.
    pub fn function(&mut self, address: usize) -> Option<u32> {
        // The order of these two reads matters. A `dlclose` that the first read misses has already
        // advanced the epoch, so the second read sees it.
        let stable = unloading::is_stable(address);
        let now = epoch::current();
        if std::mem::replace(&mut self.epoch, now) != now || !stable {
            self.images.forget_mappings();
        }
        self.images.function(address, self.table.as_mut()?)
    }
}

/// Stores the present time in `header` as the start of the run.
pub fn stamp_start(header: &Header<Word>) {
    stamp(&header.start, moment());
    header.wall_start.set(nanoseconds(ClockId::Realtime));
}
