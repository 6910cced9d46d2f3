// SPDX-License-Identifier: MIT OR Apache-2.0

//! Frees what the pipeline knows of the past, for an owner that keeps only the latest samples.
//!
//! Most rows can simply be removed, because they are made again if they are needed again. A file
//! cannot, because the producer tells of each cookie only once. So an idle file goes in two sweeps.
//! The first *retires* its cookies: the producer forgets them, and gives the file a new cookie if it
//! runs again. The second comes when no sample with the old cookies can be on its way any more.

use super::Pipeline;
use oxprof_host::clock::{self, SECOND};
use oxprof_host::process;
use oxprof_profile::{Cookie, Holder, Sweep};

/// By how many bytes the profile may grow between two sweeps, besides doubling.
const SLACK: usize = 16 << 20;
/// The longest time between two sweeps, so that a slow growth does not pile up either.
const INTERVAL: u64 = 180 * SECOND;
/// How long the second sweep waits. The driver's caches of mappings keep a cookie for up to a second.
const GRACE: u64 = 5 * SECOND;

/// Says when the next sweep is due.
#[derive(Default)]
pub struct Schedule {
    /// The pipeline's size after the last sweep.
    size: usize,
    /// When that was, or when the run began.
    time: Option<u64>,
    /// The retired cookies, and the time by which all their samples will have been taken.
    retired: Option<(Vec<Cookie>, u64)>,
}

impl Pipeline {
    /// Roughly how many bytes the profile, its indexes and the files' symbols take.
    fn size(&self) -> usize {
        let profile = self.profile();
        32 * profile.stacks.len()
            + 128 * (profile.locations.len() + profile.functions.len())
            + 256 * profile.threads.len()
            + 1024 * (profile.processes.len() + profile.files.len())
            + self.files.bytes()
    }

    /// Removes the rows that neither the pipeline nor any of `holders` needs, if the profile has
    /// grown or aged enough to make that worth while. `holders` must be all that stores the profile's IDs.
    pub fn sweep(&mut self, holders: &mut [&mut dyn Holder]) {
        let now = self.profile().about.end;
        let is_past = |time: u64| now > time && self.queue.oldest().is_none_or(|it| it > time);
        let ended = self.schedule.retired.take_if(|it| is_past(it.1));
        let limit = 2 * self.schedule.size + SLACK;
        let is_old = now > *self.schedule.time.get_or_insert(now) + INTERVAL;
        if ended.is_none() && !is_old && self.size() <= limit {
            return;
        }
        self.name();
        self.end_vanished_processes(now);
        for &cookie in ended.iter().flat_map(|(cookies, _)| cookies) {
            self.decoder.forget(cookie);
        }
        let mut sweep = Sweep::new(self.profile());
        holders.iter().for_each(|holder| holder.mark(&mut sweep));
        self.queue.mark(&mut sweep);
        if ended.is_none() && self.schedule.retired.is_none() {
            sweep.spread(self.profile());
            let cookies = self.files.retire(&self.decoder, &sweep);
            self.schedule.retired = (!cookies.is_empty()).then_some((cookies, now + GRACE));
        }
        self.decoder.mark(&mut sweep);
        sweep.apply(&mut self.decoder.profile);

        self.decoder.renumber(&sweep);
        self.queue.renumber(&sweep);
        self.files.renumber(&self.decoder.profile, &sweep);
        self.unwinder.renumber(&self.decoder, &sweep);
        self.kernel_code.renumber(&self.decoder.profile, &sweep);
        self.jits.names.renumber(&sweep);
        self.quota.refund(&mut self.decoder.profile);
        (holders.iter_mut()).for_each(|holder| holder.renumber(&sweep));
        (self.schedule.size, self.schedule.time) = (self.size(), Some(now));
        return_free_memory();
    }

    /// Stops waiting for the records of forks and exits that will never come. They can be lost, and there
    /// are none while a process is outside the scope, as when it has changed its user.
    fn end_vanished_processes(&mut self, now: u64) {
        let living = self.decoder.living().into_iter();
        for vanished in living.filter(|it| process::is_gone(it.pid)) {
            self.decoder.assume_exit(vanished);
            self.jits.names.resolver.exit(clock::now(), vanished);
            self.unpaired.remove(&vanished);
        }
        (self.unpaired).retain(|it, &mut is_fork| is_fork || it.start_time + GRACE > now);
    }
}

/// Gives the heap's free pages back to the kernel. The images come from many threads, and glibc would
/// keep what is freed for the thread that allocated it.
///
/// `malloc_trim` leaves the top of each further thread's heap alone. `free` shortens that only past a
/// threshold, which glibc raises to twice the largest block that has been freed. So this also holds both
/// of its thresholds at their initial value. A short run never sweeps, and keeps the faster default.
fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    {
        for threshold in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
            // SAFETY: The call takes no pointer. A thread that allocates meanwhile sees the old value
            // or the new one, and either only chooses where a block comes from or when pages go back.
            unsafe { libc::mallopt(threshold, 128 << 10) };
        }
        // SAFETY: The call takes no pointer, and touches only memory that is free.
        unsafe { libc::malloc_trim(0) };
    }
}
