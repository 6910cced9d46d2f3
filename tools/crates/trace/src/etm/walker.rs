// SPDX-License-Identifier: MIT OR Apache-2.0

//! The part of decoding that both followers share: the task on each lane, the code at its
//! addresses, and the delivery of runs.

use super::a64::Block;
use super::code::Code;
use super::diagnostics::Diagnostics;
use super::opencsd::{Context, Element};
use crate::flow::{Exit, Flow, Lane, Run, Site};
use crate::fragments::Fragment;
use crate::layout::Layout;
use crate::spaces::{Content, Region, Window};
use oxprof_abi::RuntimeAddress;
use oxprof_perfdata::Task;

/// How many regions a lane caches.
const MAX_REGIONS: usize = 64;

/// Stands between a follower and the [`Flow`].
///
/// A follower knows only addresses. The walker tracks which task runs on each lane, turns that
/// task's addresses into places in files, supplies their code, and passes runs and gaps on while
/// counting them. Its methods take the index of a lane.
pub struct Walker<'a, F> {
    pub diagnostics: Diagnostics,
    pub code: Code<'a>,
    pub flow: &'a mut F,
    layout: &'a Layout,
    lanes: Vec<State>,
    /// The owner of the current fragment's buffer, if that is a thread rather than a CPU.
    owner: Option<Task>,
}

/// What the walker knows about one lane.
#[derive(Default)]
struct State {
    lane: Lane,
    window: Window,
    /// The latest timestamp on perf's clock.
    time: Option<u64>,
    /// The region of the address that was looked up last.
    region: Region,
    /// The regions that were looked up since the task or the mappings last changed.
    regions: Vec<Region>,
}

impl State {
    fn forget_regions(&mut self) {
        self.region = Region::default();
        self.regions.clear();
    }
}

impl<'a, F: Flow> Walker<'a, F> {
    pub fn new(layout: &'a Layout, code: Code<'a>, flow: &'a mut F) -> Self {
        let lanes = layout.units.iter().enumerate().map(|(index, unit)| State {
            lane: Lane {
                index,
                cpu: unit.cpu,
                task: Task::UNKNOWN,
            },
            ..State::default()
        });
        Self {
            diagnostics: Diagnostics::default(),
            code,
            flow,
            layout,
            lanes: lanes.collect(),
            owner: None,
        }
    }

    /// Readies a lane for a fragment.
    pub fn begin(&mut self, lane: usize, fragment: &Fragment) {
        let state = &mut self.lanes[lane];
        self.owner = fragment.per_thread.then_some(fragment.task);
        state.window = fragment.window;
        state.lane.task = fragment.task;
        if !fragment.per_thread && fragment.cpu != Some(state.lane.cpu) {
            // This CPU only shares a sink with the CPU that announced the fragment. The
            // announcement says nothing about when this CPU's trace began, or whose it is.
            state.window.from = Default::default();
            state.lane.task = Task::UNKNOWN;
        }
        state.time = None;
        state.forget_regions();
    }

    /// Ends the whole trace on a lane. `next` is where execution went on, if that is known.
    pub fn end(&mut self, lane: usize, next: Option<RuntimeAddress>) {
        let next = next.and_then(|address| Some((address, self.site(lane, address)?)));
        self.flow.end(&self.lanes[lane].lane, next);
    }

    /// Switches the lane to the thread that a context packet names, if it names one.
    pub fn context(&mut self, lane: usize, context: Context) {
        let by_vmid = self.layout.units[lane].tid_is_vmid();
        let Some(tid) = context.thread_id(by_vmid) else {
            return;
        };
        let state = &mut self.lanes[lane];
        // The trace has a thread's global ID. Inside a PID namespace the records have another, so
        // an ID that no record mentions is taken for the buffer's owner.
        let task = self.layout.task(tid, state.window).or(self.owner);
        let task = task.unwrap_or(Task { pid: tid, tid });
        if task != state.lane.task {
            self.flow.gap(&state.lane);
            state.lane.task = task;
            state.forget_regions();
        }
    }

    pub fn timestamp(&mut self, lane: usize, ticks: u64) {
        // A timestamp of 0 comes from a timer that was never started.
        if ticks == 0 {
            return;
        }
        let state = &mut self.lanes[lane];
        state.time = self.layout.shared_clock().map(|clock| clock.time(ticks));
        if state.regions.iter().any(|region| region.by_time) {
            state.forget_regions();
        }
        self.flow.timestamp(&state.lane, ticks);
    }

    #[inline]
    pub fn run(&mut self, lane: usize, run: &Run) {
        self.code.image(run.site.file).runs += 1;
        self.diagnostics.runs += 1;
        self.flow.run(&self.lanes[lane].lane, run);
    }

    pub fn exception(&mut self, lane: usize, resume: Option<RuntimeAddress>) {
        let resume = resume.and_then(|address| self.site(lane, address));
        self.flow.exception(&self.lanes[lane].lane, resume);
    }

    pub fn gap(&mut self, lane: usize) {
        self.flow.gap(&self.lanes[lane].lane);
    }

    /// Counts a contradiction against the file whose code was looked up last.
    pub fn contradiction(&mut self, lane: usize) {
        if let Content::File(file, _) = self.lanes[lane].region.content {
            self.code.image(file).contradictions += 1;
        }
    }

    /// The site and the block at `address`, for this crate's follower.
    #[inline]
    pub fn block(
        &mut self,
        lane: usize,
        address: RuntimeAddress,
        waits: bool,
    ) -> Option<(Site, Block)> {
        let site = self.needed_site(lane, address)?;
        Some((site, self.code.block(site, waits)?))
    }

    /// The code from `address` on, for OpenCSD's follower. It is empty if the code is unknown.
    pub fn bytes(&mut self, lane: usize, address: RuntimeAddress) -> &[u8] {
        let site = self.needed_site(lane, address);
        let bytes = site.and_then(|site| self.code.bytes(site));
        bytes.unwrap_or_default()
    }

    /// Acts on an element from OpenCSD's follower.
    pub fn element(&mut self, lane: usize, element: Element) {
        self.diagnostics.in_sync += u64::from(element != Element::Gap);
        match element {
            Element::Range {
                start,
                instructions,
                thumb,
                exit,
            } => return self.range(lane, start, instructions, thumb, exit),
            Element::Context(context) => return self.context(lane, context),
            Element::Exception(resume) => return self.exception(lane, resume),
            Element::Timestamp(ticks) => return self.timestamp(lane, ticks),
            Element::Gap => {}
            Element::Overflow => self.diagnostics.overflows += 1,
            Element::Contradiction => self.contradiction(lane),
            Element::Damage => self.diagnostics.damaged += 1,
        }
        self.gap(lane);
    }

    /// Reports a range of `left` instructions as runs. Thumb code is cut into runs of at most 64
    /// instructions, so that [`Run::narrow`] has a bit for each.
    fn range(
        &mut self,
        lane: usize,
        mut start: RuntimeAddress,
        mut left: u32,
        thumb: bool,
        exit: Exit,
    ) {
        while left > 0 {
            let Some(site) = self.site(lane, start) else {
                return self.gap(lane);
            };
            let code = self.code.bytes(site).unwrap_or_default();
            if u64::from(left) * 2 > code.len() as u64 {
                self.contradiction(lane);
                return self.gap(lane);
            }
            let instructions = if thumb { left.min(u64::BITS) } else { left };
            let (mut narrow, mut at) = (0, 0);
            for n in (0..instructions).take_while(|_| thumb) {
                // A Thumb instruction has four bytes if its first half-word is 0xe800 or more.
                let is_narrow = code.get(at + 1).is_some_and(|&high| high < 0xe8);
                narrow |= u64::from(is_narrow) << n;
                at += if is_narrow { 2 } else { 4 };
            }
            left -= instructions;
            let run = Run {
                start,
                site,
                instructions,
                narrow,
                exit: if left == 0 { exit } else { Exit::Next },
            };
            self.run(lane, &run);
            start = run.address(instructions);
        }
    }

    /// The place in a file of the code at `address` in the lane's task.
    #[inline]
    fn site(&mut self, lane: usize, address: RuntimeAddress) -> Option<Site> {
        if !self.lanes[lane].region.holds(address) {
            self.enter_region(lane, address);
        }
        self.lanes[lane].region.site(address)
    }

    /// Like [`Self::site`], but an address without code is counted for a warning.
    #[inline]
    fn needed_site(&mut self, lane: usize, address: RuntimeAddress) -> Option<Site> {
        let site = self.site(lane, address);
        if site.is_none() {
            let state = &self.lanes[lane];
            (self.diagnostics).no_code(state.region.content, address, state.lane.task);
        }
        site
    }

    /// Makes the region around `address` the lane's current one.
    #[inline(never)]
    fn enter_region(&mut self, lane: usize, address: RuntimeAddress) {
        let state = &mut self.lanes[lane];
        if let Some(region) = state.regions.iter().find(|region| region.holds(address)) {
            state.region = *region;
            return;
        }
        let pid = state.lane.task.pid;
        state.region = (self.layout.spaces).region(pid, address, state.window, state.time);
        if state.regions.len() == MAX_REGIONS {
            state.regions.clear();
        }
        state.regions.push(state.region);
    }
}
