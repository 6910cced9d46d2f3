// SPDX-License-Identifier: GPL-2.0

//! oprofilefs, the file system through which user space controls the driver.
//!
//! [`tree`] describes all of its files once, when the module is loaded. Most are settings or
//! statistics that hold one [`number`]; [`stream`] delivers the samples.
//! `Documentation/ABI/oprofilefs.rst` describes each file.

pub(crate) mod cookies;
mod cpus;
mod number;
mod stream;

use super::driver::Driver;
use super::settings::*;
use crate::abi::{collect_waits, Loss};
use crate::channel::stats::{ContextStats, Stats};
use crate::sources::{ControlFiles, Setting};
use crate::sys::fs::Directory;
use crate::sys::shared::Word;
use crate::sys::{machine, task};
use crate::worker;
use kernel::fmt::Arguments;
use kernel::prelude::*;
use kernel::sync::Arc;
use number::{Dump, Name, Number, Value};

/// A directory that is being filled.
struct Files<'a> {
    driver: &'a Arc<Driver>,
    directory: Directory,
}

impl ControlFiles for Files<'_> {
    fn setting(&mut self, name: &str, setting: &'static Setting) -> Result {
        self.number(name, 0o644, setting)
    }

    fn directory(
        &mut self,
        name: Arguments<'_>,
        fill: &dyn Fn(&mut dyn ControlFiles) -> Result,
    ) -> Result {
        self.subdirectory(name, |files| fill(files))
    }
}

impl Files<'_> {
    fn subdirectory(
        &mut self,
        name: Arguments<'_>,
        fill: impl FnOnce(&mut Files<'_>) -> Result,
    ) -> Result {
        let mut inner = Files {
            driver: self.driver,
            directory: Directory::default(),
        };
        fill(&mut inner)?;
        self.directory.directory(name, inner.directory)
    }

    fn number(&mut self, name: &str, mode: u16, value: impl Value) -> Result {
        self.directory
            .file(fmt!("{name}"), mode, Number(self.driver.clone(), value))
    }

    fn statistic(
        &mut self,
        name: &str,
        read: impl Fn(&Stats) -> u64 + Send + Sync + 'static,
    ) -> Result {
        self.number(name, 0o444, Statistic(read))
    }
}

impl Value for &'static Setting {
    fn get(&self, _: &Driver) -> u64 {
        Setting::get(self)
    }

    fn set(&self, driver: &Driver, value: u64) -> Result {
        driver.set(self, value)
    }

    fn mounted(&self) {
        Setting::mounted(self);
    }
}

/// A read-only number that is computed from the statistics.
struct Statistic<F>(F);

impl<F: Fn(&Stats) -> u64 + Send + Sync + 'static> Value for Statistic<F> {
    fn get(&self, driver: &Driver) -> u64 {
        self.0(&driver.stats)
    }
}

/// The file `enable`, which starts and stops a run.
struct Enable;

impl Value for Enable {
    fn get(&self, driver: &Driver) -> u64 {
        driver.is_running().into()
    }

    fn set(&self, driver: &Driver, value: u64) -> Result {
        if value != 0 {
            return driver.start();
        }
        driver.stop();
        Ok(())
    }
}

/// The file `collect_waits`, which samples the threads that are still waiting.
struct CollectWaits;

impl Value for CollectWaits {
    fn get(&self, _: &Driver) -> u64 {
        0
    }

    fn set(&self, driver: &Driver, value: u64) -> Result {
        match value {
            collect_waits::SO_FAR | collect_waits::LAST => {
                driver.collect_waits(value == collect_waits::LAST)
            }
            _ => Err(EINVAL),
        }
    }
}

/// The file `target_pid`. An ID is written in the writer's PID namespace and kept in the initial
/// one.
struct Target;

impl Value for Target {
    fn get(&self, _: &Driver) -> u64 {
        TARGET_PID.get()
    }

    fn set(&self, driver: &Driver, value: u64) -> Result {
        let pid = if value == 0 { 0 } else { task::find(value)?.0 };
        driver.set(&TARGET_PID, pid.into())
    }

    fn mounted(&self) {
        TARGET_PID.mounted();
    }
}

/// Fills the directory `stats/cpuN`.
fn cpu_statistics(files: &mut Files<'_>, cpu: u32) -> Result {
    type Counter = fn(&ContextStats) -> &Word;
    let counters: [(&str, Counter); 8] = [
        ("sample_received", |stats| &stats.taken),
        ("sample_lost_overflow", |stats| {
            stats.lost.of(Loss::RingFull)
        }),
        ("sample_lost_time_budget", |stats| {
            stats.lost.of(Loss::Budget)
        }),
        ("sample_invalid_eip", |stats| stats.lost.of(Loss::Invalid)),
        ("sample_idle", |stats| &stats.idle),
        ("sample_unrelated", |stats| &stats.unrelated),
        ("backtrace_aborted", |stats| &stats.cut_stacks),
        ("timer_overruns", |stats| &stats.overruns),
    ];
    for (name, counter) in counters {
        // These would show anyone, period by period, how many events another user's code causes.
        files.number(
            name,
            0o400,
            Statistic(move |stats: &Stats| stats.of_cpu(cpu, counter)),
        )?;
    }
    Ok(())
}

/// Fills the directory `stats`.
fn statistics(files: &mut Files<'_>) -> Result {
    type Read = fn(&Stats) -> u64;
    let counters: [(&str, Read); 8] = [
        ("event_lost_overflow", |stats| {
            stats.worker.refused_words.load()
        }),
        // Classic clients look for this file. Mappings are found while the task runs, so no sample
        // can be lost because its address space has gone.
        ("sample_lost_no_mm", |_| 0),
        ("sample_lost_no_mapping", |stats| {
            stats.worker.unmapped_samples.load()
        }),
        ("bt_lost_no_mapping", |stats| {
            stats.worker.unmapped_stacks.load()
        }),
        ("sample_lost_buffer_full", |stats| {
            stats.lost(Loss::BufferFull)
        }),
        ("sample_lost_cookies_full", |stats| {
            stats.lost(Loss::CookiesFull)
        }),
        ("sample_lost_no_memory", |stats| stats.lost(Loss::NoMemory)),
        ("notice_lost", |stats| stats.totals(0).lost_side_band),
    ];
    for (name, read) in counters {
        files.statistic(name, read)?;
    }
    for cpu in (0..kernel::cpu::nr_cpu_ids()).filter(|&cpu| machine::is_possible(cpu)) {
        files.subdirectory(fmt!("cpu{cpu}"), |files| cpu_statistics(files, cpu))?;
    }
    Ok(())
}

/// Describes the whole file system.
pub(crate) fn tree(driver: &Arc<Driver>) -> Result<Directory> {
    let mut directory = Directory::default();
    let cpu_type = driver.sources.first().ok_or(ENODEV)?.name();
    directory.file(fmt!("cpu_type"), 0o644, Name(cpu_type))?;
    directory.file(fmt!("dump"), 0o644, Dump(driver.clone()))?;
    directory.file(
        fmt!("buffer"),
        0o644,
        stream::Stream(driver.clone(), worker::classic::new),
    )?;
    directory.file(
        fmt!("stream"),
        0o444,
        stream::Stream(driver.clone(), worker::stream::new),
    )?;
    directory.file(fmt!("cookies"), 0o444, cookies::Listing(driver.clone()))?;
    directory.file(fmt!("cpus"), 0o644, cpus::ChosenCpus(driver.clone()))?;

    let mut root = Files { driver, directory };
    root.number("enable", 0o644, Enable)?;
    root.number("collect_waits", 0o644, CollectWaits)?;
    root.number("target_pid", 0o600, Target)?;
    root.number(
        "pointer_size",
        0o644,
        Statistic(|_: &Stats| size_of::<usize>() as u64),
    )?;
    root.setting("buffer_size", &BUFFER_SIZE)?;
    root.setting("buffer_watershed", &BUFFER_WATERSHED)?;
    root.setting("cpu_buffer_size", &CPU_BUFFER_SIZE)?;
    root.setting("cookie_limit", &COOKIE_LIMIT)?;
    root.setting("backtrace_depth", &BACKTRACE_DEPTH)?;
    root.setting("user_unwind", &USER_UNWIND)?;
    root.setting("sync_interval", &SYNC_INTERVAL)?;
    root.setting("target_on_exec", &TARGET_ON_EXEC)?;
    root.setting("start_delay", &START_DELAY)?;
    root.setting("skip_own_stacks", &SKIP_OWN_STACKS)?;
    root.setting("keep_idle", &KEEP_IDLE)?;
    root.setting("arguments", &ARGUMENTS)?;
    root.subdirectory(fmt!("stats"), statistics)?;
    for ops in driver.sources.iter() {
        ops.create_files(&mut root)?;
    }
    Ok(root.directory)
}
