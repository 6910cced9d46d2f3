// SPDX-License-Identifier: MIT OR Apache-2.0

//! Says where threads wait, in the terms of their own programs, and which threads do nothing else.

use crate::code::Code;
use crate::tally::{Context, Sum};
use crate::{View, Weight};
use oxprof_profile::{ByteSlice, FileKind, Id, Profile, StackId, ThreadId, ThreadState};
use rustc_hash::FxHashMap;

/// The libraries through which programs wait, by the starts of their file names.
const LIBRARIES: &[&str] = &[
    "libc.so",
    "libc-",
    "libpthread",
    "librt",
    "libstdc++",
    "libc++",
    "ld-",
    "libjvm.so",
    "libjava.so",
    "libnio.so",
    "libnet.so",
];

/// The same for the standard libraries that are linked into programs, by their functions' names.
const NAMESPACES: &[&str] = &[
    "std::",
    "<std::",
    "core::",
    "<core::",
    "__gthread_",
    "runtime.",
    "runtime/",
    "internal/",
    "syscall.",
    "sync.",
    "java.",
    "jdk.",
    "sun.",
];

/// Where a thread waits: the call by which it has left its program's own code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Site {
    /// The program's own routine, if the stack has one.
    caller: Option<u32>,
    /// The routine of a library or of the kernel that it has called, if any.
    callee: Option<u32>,
}

impl Site {
    pub fn of(profile: &Profile, code: &Code, stack: StackId) -> Self {
        let (mut in_kernel, mut in_library, mut caller) = (None, None, None);
        for index in profile
            .stacks
            .frames(stack)
            .map(|it| code.outer_routine(it))
        {
            let routine = code.routine(index);
            let file = &profile.files[routine.file];
            let file_name = file.path.rsplit_str("/").next().unwrap_or_default();
            if file.kind.is_kernel() {
                // The innermost frames of every waker are the scheduler's, and say nothing.
                let is_waking = routine.name.contains("wake");
                in_kernel = in_kernel.or(Some(index).filter(|_| !is_waking));
            } else if file.kind == FileKind::Vdso
                || LIBRARIES.iter().any(|it| file_name.starts_with_str(it))
                || NAMESPACES.iter().any(|it| routine.name.starts_with(it))
            {
                in_library = Some(index);
            } else {
                caller = Some(index);
                break;
            }
        }
        let innermost = || code.outer_routine(profile.stacks.location(stack));
        let callee = match caller {
            Some(_) => in_library.or(in_kernel),
            // The outermost frame of the library is then only the entry of the thread.
            None => in_kernel.or_else(|| Some(innermost())),
        };
        Self { caller, callee }
    }

    /// Describes the site, as in `handle_request > pthread_mutex_lock`.
    pub fn name(self, code: &Code) -> String {
        let routines = self.caller.into_iter().chain(self.callee);
        Vec::from_iter(routines.map(|it| code.routine(it).name.as_str())).join(" > ")
    }
}

/// Returns the weight of each state that `view` has, in the order of the states.
pub(crate) fn by_state(view: &View<'_>) -> Vec<(ThreadState, Weight)> {
    let mut sums = Vec::from_iter(ThreadState::ALL.iter().map(|&it| (it, Weight::default())));
    for entry in view.entries {
        sums[view.context(entry).state as usize].1 += entry.weight;
    }
    sums.retain(|(_, weight)| !weight.is_zero());
    sums
}

/// Returns the waits of `view` by their states and sites, the costliest first. The time in which threads
/// were runnable has no site, because it does not depend on where they were.
pub(crate) fn by_site(view: &View<'_>) -> Vec<(Weight, ThreadState, Option<Site>)> {
    let mut sums = FxHashMap::<_, Weight>::default();
    for entry in view.entries {
        let state = view.context(entry).state;
        let site = match state {
            ThreadState::Running => continue,
            ThreadState::Runnable => None,
            _ => Some(Site::of(view.profile, view.code, entry.stack)),
        };
        *sums.entry((state, site)).or_default() += entry.weight;
    }
    let mut rows = Vec::from_iter(
        sums.into_iter()
            .map(|((state, site), it)| (it, state, site)),
    );
    rows.sort_unstable_by(|a, b| b.cmp(a));
    rows
}

/// The threads that did nothing but sleep all through the run, such as the spare workers of a pool.
#[derive(Debug, Default)]
pub(crate) struct Idlers {
    /// Whether each thread is one of them. It is empty if there are none.
    marks: Vec<bool>,
    pub threads: usize,
    pub weight: Weight,
    /// Where most of them slept.
    pub site: Option<Site>,
}

impl Idlers {
    /// Finds the idle threads among the wall clock's `sums`. `longest` is each thread's longest sleep.
    ///
    /// A thread is idle if it lived for nine tenths as long as any, and spent nine tenths of that in one
    /// sleep. One that polls is idle if all but 0.2% of its time is asleep with one stack. If every
    /// thread is idle, the sleeping is the story, and none counts as idle.
    pub fn find<'a>(
        profile: &Profile,
        code: &Code,
        sums: impl Iterator<Item = (Context, &'a Sum)>,
        longest: &FxHashMap<ThreadId, u64>,
    ) -> Self {
        let mut lives = vec![Weight::default(); profile.threads.len()];
        let mut sleeps = FxHashMap::<_, u64>::default();
        for (context, sum) in sums {
            lives[context.thread.index()] += sum.weight;
            if is_asleep(context.state) {
                let cost = sleeps.entry((context.thread, sum.stack)).or_default();
                *cost = cost.saturating_add(sum.weight.cost);
            }
        }
        let run = lives.iter().map(|life| life.cost).max().unwrap_or(0) as f64;
        let (mut marks, mut sites) = (vec![false; lives.len()], FxHashMap::<_, usize>::default());
        for ((thread, stack), cost) in sleeps {
            let (life, cost) = (lives[thread.index()].cost as f64, cost as f64);
            let once = (longest.get(&thread)).map_or(0.0, |&it| cost.min(it as f64));
            if life >= 0.9 * run && (once >= 0.9 * life || cost >= 0.998 * life) {
                marks[thread.index()] = true;
                *sites.entry(Site::of(profile, code, stack)).or_default() += 1;
            }
        }
        let threads = || lives.iter().zip(&marks);
        if threads().all(|(life, &is_idle)| is_idle || life.is_zero()) {
            return Self::default();
        }
        let idle = || threads().filter(|it| *it.1).map(|it| *it.0);
        Self {
            threads: idle().count(),
            weight: idle().sum(),
            site: sites
                .into_iter()
                .map(|it| (it.1, it.0))
                .max()
                .map(|it| it.1),
            marks,
        }
    }

    pub fn contains(&self, thread: ThreadId) -> bool {
        self.marks.get(thread.index()) == Some(&true)
    }
}

/// Whether a thread in `state` may be waiting for work.
pub(crate) fn is_asleep(state: ThreadState) -> bool {
    matches!(state, ThreadState::Sleeping | ThreadState::Blocked)
}
