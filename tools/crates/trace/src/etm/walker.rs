// SPDX-License-Identifier: MIT OR Apache-2.0

//! What both followers work with: who is running on each lane, their code, and the way out.

use super::a64::Block;
use super::code::Code;
use super::health::Health;
use super::opencsd::{Context, Element};
use crate::flow::{Exit, Flow, Lane, Run, Site, Task};
use crate::fragments::Fragment;
use crate::layout::Layout;
use crate::spaces::{Content, Region, Window};

/// How many regions a lane keeps at hand.
const MAX_REGIONS: usize = 64;

pub struct Walker<'a, F> {
    pub health: Health,
    pub code: Code<'a>,
    pub flow: &'a mut F,
    layout: &'a Layout,
    lanes: Vec<State>,
    /// The only thread that the fragment can hold, if it is of one thread.
    owner: Option<Task>,
}

struct State {
    lane: Lane,
    window: Window,
    /// The latest timestamp on perf's clock.
    time: Option<u64>,
    region: Region,
    regions: Vec<Region>,
}

impl State {
    fn forget_regions(&mut self) {
        self.region = Region::EMPTY;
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
            window: Window::default(),
            time: None,
            region: Region::EMPTY,
            regions: Vec::new(),
        });
        Self {
            health: Health::default(),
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
            // It shares a sink with the CPU whose records frame the fragment.
            state.window.from = Default::default();
            state.lane.task = Task::UNKNOWN;
        }
        state.time = None;
        state.forget_regions();
    }

    /// Ends the trace on a lane.
    pub fn end(&mut self, lane: usize, next: Option<u64>) {
        let next = next.and_then(|address| Some((address, self.site(lane, address)?)));
        self.flow.end(&self.lanes[lane].lane, next);
    }

    pub fn context(&mut self, lane: usize, context: Context) {
        let by_vmid = self.layout.units[lane].tid_is_vmid();
        let Some(tid) = (if by_vmid {
            context.vmid
        } else {
            context.context_id
        }) else {
            return;
        };
        let state = &mut self.lanes[lane];
        // Inside a PID namespace, a thread's records and its trace give it different numbers.
        let task = self.layout.spaces.task(tid, state.window).or(self.owner);
        let task = task.unwrap_or(Task { pid: tid, tid });
        if task != state.lane.task {
            self.flow.gap(&state.lane);
            state.lane.task = task;
            state.forget_regions();
        }
    }

    pub fn timestamp(&mut self, lane: usize, ticks: u64) {
        // A counter that was never started.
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
        self.health.runs += 1;
        self.flow.run(&self.lanes[lane].lane, run);
    }

    pub fn exception(&mut self, lane: usize, resume: Option<u64>) {
        let resume = resume.and_then(|address| self.site(lane, address));
        self.flow.exception(&self.lanes[lane].lane, resume);
    }

    pub fn gap(&mut self, lane: usize) {
        self.flow.gap(&self.lanes[lane].lane);
    }

    /// The trace disagrees with the code that was looked up last.
    pub fn contradiction(&mut self, lane: usize) {
        if let Content::File(file, _) = self.lanes[lane].region.content {
            self.code.image(file).contradictions += 1;
        }
    }

    #[inline]
    pub fn block(&mut self, lane: usize, address: u64, waits: bool) -> Option<(Site, Block)> {
        let site = self.needed_site(lane, address)?;
        Some((site, self.code.block(site, waits)?))
    }

    pub fn bytes(&mut self, lane: usize, address: u64) -> &[u8] {
        let site = self.needed_site(lane, address);
        let bytes = site.and_then(|site| self.code.bytes(site));
        bytes.unwrap_or_default()
    }

    /// Takes what OpenCSD's follower has worked out.
    pub fn element(&mut self, lane: usize, element: Element) {
        self.health.in_sync += u64::from(element != Element::Gap);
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
            Element::Overflow => self.health.overflows += 1,
            Element::Contradiction => self.contradiction(lane),
            Element::Damage => self.health.damaged += 1,
        }
        self.gap(lane);
    }

    /// Thumb code is cut into runs that are short enough to give each instruction's size.
    fn range(&mut self, lane: usize, mut start: u64, mut left: u32, thumb: bool, exit: Exit) {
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

    #[inline]
    fn site(&mut self, lane: usize, address: u64) -> Option<Site> {
        if !self.lanes[lane].region.holds(address) {
            self.enter_region(lane, address);
        }
        self.lanes[lane].region.site(address)
    }

    /// Likewise, and the user hears of it if there is none.
    #[inline]
    fn needed_site(&mut self, lane: usize, address: u64) -> Option<Site> {
        let site = self.site(lane, address);
        if site.is_none() {
            let state = &self.lanes[lane];
            (self.health).no_code(state.region.content, address, state.lane.task);
        }
        site
    }

    #[inline(never)]
    fn enter_region(&mut self, lane: usize, address: u64) {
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
