// SPDX-License-Identifier: MIT OR Apache-2.0

//! What the threads of a process share, and the epoch that tells them when it has changed.
//!
//! Lock order: [`lock`], then the heap's. Both are taken only in a session.

use crate::images::Images;
use crate::layout::{self, Header, unit};
use crate::settings::settings;
use crate::stacks::Coroutines;
use crate::sys::{self, ForkLock};
use crate::table::{Table, Word, stamp};
use crate::thread::Retired;
use crate::{arch, heap, unloading};
use oxprof_counter::{Counter, Unit, moment, nanoseconds};
use rustix::mm::{Advice, madvise};
use rustix::time::ClockId;
use std::ptr;
use std::sync::MutexGuard;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering::SeqCst};

const MAX_ARGUMENT_BYTES: usize = 4096;

/// The values of the epoch word. From `FIRST` on, the high half counts forks and the low half
/// counts changes. The word has a page to itself that the kernel clears in the child of any kind
/// of fork, so one comparison tells a hook that all it has learnt still holds.
pub mod epoch {
    pub const UNSTARTED: u64 = 0;
    pub const STARTING: u64 = 1;
    /// Nothing can be counted, and the user has been told.
    pub const OFF: u64 = 2;
    pub const FIRST: u64 = 1 << 32;
    /// Equal to no value of the word.
    pub const NEVER: u64 = u64::MAX;
}

static EPOCH: AtomicPtr<AtomicU64> = AtomicPtr::new(ptr::null_mut());
static FORKS: AtomicU64 = AtomicU64::new(0);
static HEADER: AtomicPtr<Header<Word>> = AtomicPtr::new(ptr::null_mut());
static PROCESS: ForkLock<Process> = ForkLock::new(Process::EMPTY);

/// Notes what the program may change later. The constructor calls it; a hook may come earlier.
pub fn prepare() {
    if heap::has_room() {
        settings();
        unloading::note_permanent();
    }
}

fn epoch_word() -> Option<&'static AtomicU64> {
    // SAFETY: It is null, or a page that is never unmapped.
    unsafe { EPOCH.load(SeqCst).as_ref() }
}

/// The present epoch.
pub fn epoch() -> u64 {
    epoch_word().map_or(epoch::UNSTARTED, |word| word.load(SeqCst))
}

/// Sends the next hook of every thread into a session.
pub fn next_epoch() {
    let next = |now: u64| {
        (now >= epoch::FIRST)
            .then(|| (now & !0xffff_ffff) | u64::from((now as u32).wrapping_add(1)))
    };
    epoch_word().map(|word| word.fetch_update(SeqCst, SeqCst, next));
}

/// The header of this process's table, if it has one.
pub fn header() -> Option<&'static Header<Word>> {
    // SAFETY: It is null or a record, which is never unmapped.
    unsafe { HEADER.load(SeqCst).as_ref() }.filter(|_| epoch() >= epoch::FIRST)
}

/// Opens the chosen counter for the calling thread.
pub fn counter() -> Option<Counter> {
    Counter::open(settings()?.event).ok()
}

/// Starts counting in this process, unless that is done. Returns the epoch word if it counts.
pub fn start() -> Option<&'static AtomicU64> {
    if epoch_word().is_none() {
        let size = rustix::param::page_size();
        let page = sys::map_memory(size)?.as_ptr();
        // SAFETY: The page is ours.
        unsafe { madvise(page.cast(), size, Advice::LinuxWipeOnFork) }.ok()?;
        let _ = EPOCH.compare_exchange(ptr::null_mut(), page.cast(), SeqCst, SeqCst);
    }
    let word = epoch_word()?;
    loop {
        match word.load(SeqCst) {
            epoch::FIRST.. => return Some(word),
            epoch::OFF => return None,
            _ => {}
        }
        if word
            .compare_exchange(epoch::UNSTARTED, epoch::STARTING, SeqCst, SeqCst)
            .is_ok()
        {
            let forks = FORKS.fetch_add(1, SeqCst);
            if forks > 0 {
                // SAFETY: Every other thread waits in this loop before it takes a lock.
                unsafe {
                    heap::recover();
                    PROCESS.recover(Process::EMPTY);
                }
                unloading::forget_other_threads();
            }
            let first = (forks + 1) * epoch::FIRST;
            word.store(lock().begin().map_or(epoch::OFF, |()| first), SeqCst);
        } else {
            let _ = rustix::thread::nanosleep(&rustix::time::Timespec {
                tv_sec: 0,
                tv_nsec: 50_000,
            });
        }
    }
}

pub fn lock() -> MutexGuard<'static, Process> {
    PROCESS.lock()
}

pub struct Process {
    pub table: Option<Table>,
    pub coroutines: Coroutines,
    pub retired: Vec<Retired>,
    images: Images,
    /// When `images` last forgot its places.
    epoch: u64,
}

impl Process {
    const EMPTY: Self = Self {
        table: None,
        coroutines: Coroutines::NONE,
        retired: Vec::new(),
        images: Images::NONE,
        epoch: epoch::NEVER,
    };

    /// Makes the table. In the child of a fork, it first lets go of what is the parent's.
    fn begin(&mut self) -> Option<()> {
        // Their counters are not mapped in the child, so they must not be unmapped.
        self.retired.drain(..).for_each(std::mem::forget);
        self.images.forget_records();
        self.table = None;
        let settings = heap::has_room().then(settings)??;
        let event = settings.event;
        Counter::open(event)
            .inspect_err(|refusal| sys::complain(format_args!("{refusal}")))
            .ok()?;
        let mut table = Table::create(&settings.directory)
            .inspect_err(|&errno| {
                sys::complain(format_args!(
                    "the calls of process {} are not counted: cannot write in {:?}: {}; set {}",
                    sys::pid(),
                    String::from_utf8_lossy(&settings.directory),
                    std::io::Error::from(errno).kind(),
                    layout::DIRECTORY_VARIABLE,
                ));
            })
            .ok()?;

        let header = table.header;
        let name = sys::read(c"/proc/self/comm").unwrap_or_default();
        let mut arguments = sys::read(c"/proc/self/cmdline").unwrap_or_default();
        arguments.truncate(MAX_ARGUMENT_BYTES);
        let system = rustix::system::uname();
        header.pid.set(sys::pid() as u32);
        header
            .parent
            .set(rustix::process::Pid::as_raw(rustix::process::getppid()) as u32);
        header
            .name
            .set(table.text(name.strip_suffix(b"\n").unwrap_or_default())?);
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

    /// The record of the function at `address`.
    pub fn function(&mut self, address: usize) -> Option<u32> {
        // In this order: an unloading that is over has moved the epoch on.
        let settled = unloading::is_settled(address);
        let now = epoch();
        if std::mem::replace(&mut self.epoch, now) != now || !settled {
            self.images.forget_places();
        }
        self.images.function(address, self.table.as_mut()?)
    }
}

/// Notes that counting begins now.
pub fn stamp_start(header: &Header<Word>) {
    stamp(&header.start, moment());
    header.wall_start.set(nanoseconds(ClockId::Realtime));
}
