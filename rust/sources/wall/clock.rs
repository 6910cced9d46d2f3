// SPDX-License-Identifier: GPL-2.0

//! Counts the wall clock's ticks, and samples the threads that are behind them.

use super::ledger::Account;
use crate::abi::{self, arch_record, attachment, event, Head, Loss, Periods};
use crate::ffi;
use crate::sampler::{Guest, Interrupted, Pc, Sampler};
use crate::sources::stacks::{Attached, Owner, Saved};
use crate::sources::Architecture;
use crate::sys::interrupt::Interrupt;
use crate::sys::scheduler::SchedulerWatcher;
use crate::sys::shared::{large, Padded, Word};
use crate::sys::sparse::PerTask;
use crate::sys::thread::{Parked, Snapshot, Thread};
use crate::sys::timer::{Grid, Tick, Timer};
use crate::sys::work::{wait_until, KernelThread};
use core::marker::PhantomData;
use core::ops::Range;
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel::time::Delta;

/// How many waiting threads are sampled between two deliveries. A ring has room for their stack copies.
const BATCH: usize = 4;

/// The longest that a collection waits for a thread on a CPU to take its own samples.
const PATIENCE: Delta = Delta::from_millis(500);

/// The task records of wakers that are not the profiled threads. Their start times tell them apart.
const INTERRUPT: abi::Task = stand_in(1, *b"[interrupt]\0\0\0\0\0");
const OTHER_PROCESS: abi::Task = stand_in(2, *b"[other process]\0");

const fn stand_in(start_time: u64, name: [u8; 16]) -> abi::Task {
    abi::Task {
        start_time,
        thread_name: name,
        process_name: name,
        ..abi::Task::of(&[0; abi::Task::WORDS])
    }
}

/// The ticks of one run, and the threads' accounts.
pub(super) struct Clock<A> {
    sampler: Arc<Sampler>,
    grid: Grid,
    /// The tick of each CPU. A thread goes by that of its own CPU, because a timer elsewhere may expire a
    /// little earlier, and would then turn a short burst of work into a wait.
    ticks: KVVec<Padded<Word>>,
    /// The greatest of those.
    latest: Padded<Word>,
    /// The tick at which the clock stops.
    limit: Word,
    /// The tick up to which an unfinished collection samples, or 0.
    collecting: Word,
    accounts: PerTask<Account>,
    architecture: PhantomData<A>,
}

impl<A: Architecture> Clock<A> {
    pub(super) fn new(sampler: Arc<Sampler>, period: u64) -> Result<Self> {
        let mut ticks = KVVec::new();
        for _ in 0..kernel::cpu::nr_cpu_ids() {
            ticks.push(Padded::default(), large())?;
        }
        Ok(Self {
            grid: Grid::new(period, sampler.begins()),
            sampler,
            ticks,
            latest: Padded::default(),
            limit: Word::new(u64::MAX),
            collecting: Word::new(0),
            accounts: PerTask::new()?,
            architecture: PhantomData,
        })
    }

    /// Starts the timer of `cpu`.
    pub(super) fn start_timer(this: &Arc<Self>, cpu: u32) -> Result<Pin<KBox<Timer<OnCpu<A>>>>> {
        let present = this.grid.present();
        let tick = &this.ticks.get(cpu as usize).ok_or(EINVAL)?.0;
        tick.store(present.min(this.limit.load()));
        this.latest.0.raise(tick.load());
        Timer::start(cpu, this.grid, present, OnCpu(this.clone()))
    }

    /// The tick of the CPU that `irq` is on.
    fn tick(&self, irq: &Interrupt) -> Option<&Word> {
        Some(&self.ticks.get(irq.context().cpu as usize)?.0)
    }

    /// Opens the account of `thread` at `tick`, if its process is profiled.
    fn follow(&self, thread: &Thread, tick: u64) -> Result {
        if self.sampler.follows(thread.pid()) && !thread.has_exited() {
            self.accounts.get_or_add(thread.tid())?.open(tick);
        }
        Ok(())
    }

    pub(super) fn follow_existing(&self) -> Result {
        Thread::try_for_each(|thread| self.follow(thread, self.latest.0.load()))
    }

    /// Like [`Self::follow`]. A thread for whose account there is no memory counts as one lost sample.
    fn follow_or_count(&self, thread: &Thread, tick: u64) {
        if self.follow(thread, tick).is_err() {
            Interrupt::masked(|irq| self.sampler.lose(irq, Loss::NoMemory, 1));
        }
    }

    fn close(&self, tid: u32) {
        self.accounts.get(tid).inspect(|account| account.close());
    }

    /// The periods of a `wait`, which `running` more periods follow.
    fn periods(&self, account: &Account, wait: Range<u64>, running: u64) -> Periods {
        let (state, blocked) = account.blocked(&wait);
        let runnable = wait.end.saturating_sub(wait.start).saturating_sub(blocked);
        Periods {
            begin: self.grid.start_of(wait.start),
            state,
            counts: [blocked, runnable, running],
        }
    }

    fn sample(&self, irq: &Interrupt, at: impl Interrupted, periods: Periods, is_charged: bool) {
        let at = Attached {
            at,
            words: &periods.words(),
            stand_in: None,
        };
        // A thread can change its user or its cgroup, so it is followed whatever those are.
        if self.sampler.admits(irq.task()) {
            (self.sampler).sample_many(irq, (event::WALL, periods.count()), &at, is_charged);
        }
    }

    /// Who is waking a thread: the task record in place of the current task's, if any, and how much of
    /// the present stack is the waker's and may be shown.
    fn waker(&self, irq: &Interrupt) -> (Option<&'static abi::Task>, Owner<'static>) {
        let (task, is_in_task) = (irq.task(), irq.is_in_task());
        let is_profiled = task.pid() != 0 && self.sampler.admits(task);
        if is_in_task && is_profiled {
            return (None, Owner::Current);
        }
        let registers = irq.handlers_registers().filter(|_| !is_in_task);
        let interrupted = registers.map(|it| match A::registers(it).pc() {
            Pc::Kernel(address) | Pc::User(address) => address,
        });
        let owner = match interrupted {
            None if !is_profiled && task.address_space().is_some() => Owner::Hidden,
            _ => Owner::Kernel(interrupted),
        };
        (
            Some(if is_in_task {
                &OTHER_PROCESS
            } else {
                &INTERRUPT
            }),
            owner,
        )
    }

    /// Samples every thread that is behind, as [`Following::collect`](crate::sources::Following::collect)
    /// describes. Calls come one at a time.
    pub(super) fn collect(
        &self,
        visitor: &mut KernelThread,
        is_last: bool,
        deliver: &dyn Fn() -> bool,
    ) -> Result {
        if is_last {
            self.limit
                .store(self.limit.load().min(self.latest.0.load()));
            self.collecting.store(self.limit.load());
        } else if self.collecting.load() == 0 {
            self.collecting.store(self.latest.0.load());
        }
        let (tick, mut visited) = (self.collecting.load(), 0usize);
        Thread::try_for_each(|thread| {
            // A new thread may still have the account of an earlier one with its ID.
            let is_behind =
                |it: &&Account| it.sampled() < tick && !thread.has_exited() && !thread.is_new();
            let Some(account) = self.accounts.get(thread.tid()).filter(is_behind) else {
                return Ok(());
            };
            // A thread that is on a CPU is about to be sampled there.
            wait_until(PATIENCE, || {
                self.visit(visitor, thread, account, tick);
                !is_behind(&account)
            });
            let missed = (is_last && is_behind(&account)).then(|| account.claim(tick));
            if let Some(Range { start, end }) = missed.flatten() {
                Interrupt::masked(|irq| self.sampler.lose(irq, Loss::Invalid, end - start));
            }
            visited += 1;
            (visited % BATCH != 0 || deliver())
                .then_some(())
                .ok_or(EAGAIN)
        })?;
        self.collecting.store(0);
        Ok(())
    }

    /// Samples `thread` up to `tick`, unless it is on a CPU.
    fn visit(&self, visitor: &mut KernelThread, thread: &Thread, account: &Account, tick: u64) {
        let Some(parked) = Parked::of(thread) else {
            return;
        };
        let (blocked, mut snapshot) = (thread.blocked(), Snapshot::empty());
        snapshot.take_waiting(thread);
        parked.visit(visitor, |irq| {
            let wait = (!parked.has_run()).then(|| account.claim(tick)).flatten();
            let Some(mut periods) = wait.map(|wait| self.periods(account, wait, 0)) else {
                return;
            };
            if let Some(state) = blocked {
                (periods.state, periods.counts) = (state, [periods.count(), 0, 0]);
            }
            let at = Saved::<A>::new(&snapshot, Owner::Parked(&parked));
            self.sample(irq, at, periods, false);
        });
    }
}

impl<A: Architecture> SchedulerWatcher for Clock<A> {
    #[inline(always)]
    fn is_due(&self, tid: u32) -> bool {
        let account = self.accounts.get(tid);
        account.is_some_and(|account| account.sampled() < self.latest.0.load())
    }

    fn waking(&self, irq: &Interrupt, thread: &Thread) {
        let (Some(account), Some(tick), Some(state)) = (
            self.accounts.get(thread.tid()),
            self.tick(irq).map(Word::load),
            thread.blocked(),
        ) else {
            return;
        };
        let since = account.sampled();
        if since >= tick {
            return;
        }
        account.wake(tick, state);
        if !self.sampler.admits(thread.as_task(irq)) {
            return;
        }

        let (stand_in, owner) = self.waker(irq);
        let mut snapshot = Snapshot::empty();
        snapshot.take_own();
        let head = Head::new(attachment::ARCH, 3, arch_record::WAKEUP.into());
        let at = Attached {
            at: Saved::<A>::new(&snapshot, owner),
            words: &[head.0, thread.tid().into(), self.grid.start_of(since)],
            stand_in,
        };
        self.sampler.sample_many(irq, (event::WAKEUP, 1), &at, true);
    }

    fn resumed(&self, irq: &Interrupt) {
        let (Some(account), Some(tick)) = (self.accounts.get(irq.task().tid()), self.tick(irq))
        else {
            return;
        };
        if let Some(wait) = account.claim(tick.load()) {
            let mut snapshot = Snapshot::empty();
            snapshot.take_own_wait();
            let at = Saved::<A>::new(&snapshot, Owner::Current);
            self.sample(irq, at, self.periods(account, wait, 0), true);
        }
    }

    fn created(&self, thread: &Thread) {
        // The ID may have been another thread's.
        self.close(thread.tid());
        // Whether a new process is profiled is known only at its fork.
        if thread.tid() != thread.pid() {
            self.follow_or_count(thread, self.latest.0.load());
        }
    }

    fn forked(&self, thread: &Thread) {
        if thread.tid() == thread.pid() {
            self.follow_or_count(thread, self.latest.0.load());
        }
    }

    fn executed(&self, thread: &Thread, old_tid: u32) {
        let old = self.accounts.get(old_tid).filter(|it| it.is_open());
        self.follow_or_count(thread, old.map_or(self.latest.0.load(), Account::sampled));
        if old_tid != thread.tid() {
            self.close(old_tid);
        }
    }

    fn leader_left(&self, tid: u32) {
        self.close(tid);
    }
}

/// What the timer of one CPU calls.
pub(super) struct OnCpu<A>(Arc<Clock<A>>);

impl<A: Architecture> Tick for OnCpu<A> {
    /// An interrupt comes late only if the interrupted task has been on the CPU all the while, so the
    /// periods that it has missed are that task's too.
    fn tick(&self, irq: &Interrupt, missed: u64, registers: Option<&ffi::pt_regs>) {
        let clock = &*self.0;
        let Some(own) = clock.tick(irq) else {
            return;
        };
        let before = own.load();
        let tick = before.saturating_add(missed).saturating_add(1);
        let tick = tick.min(clock.limit.load()).max(before);
        own.store(tick);
        clock.latest.0.raise(tick);

        let Some(account) = clock.accounts.get(irq.task().tid()) else {
            return;
        };
        // In an exec, a thread takes over the ID of its leader, whose account has been closed.
        if !account.is_open() && irq.task().in_exec() && clock.sampler.follows(irq.task().pid()) {
            account.open(before);
        }
        let Some(Range { start, end }) = account.claim(tick) else {
            return;
        };
        // The task has a wait to make up for if it has only just returned to the CPU.
        let resumed = before.max(start);
        let periods = clock.periods(account, start..resumed, end - resumed);
        match registers.map(A::registers) {
            Some(at) if periods.counts == [0, 0, 1] => {
                clock.sampler.sample(irq, event::WALL, Some(&at), None)
            }
            Some(_) if irq.is_from_guest() => clock.sample(irq, Guest, periods, true),
            Some(at) => clock.sample(irq, at, periods, true),
            None => clock.sampler.lose(irq, Loss::Invalid, periods.count()),
        }
    }
}
