// SPDX-License-Identifier: MIT OR Apache-2.0

//! Builds the records of a perf.data file that holds a CoreSight trace or branch stacks.

use crate::Branch;
use crate::builder::{self, DATA_START, pair, sized_text, text, words};
use std::collections::BTreeMap;

/// Flags of an `AUX` record.
pub const FRAMED: u64 = 0;
pub const TRUNCATED: u64 = 1;
pub const OVERWRITTEN: u64 = 2;
pub const UNFRAMED: u64 = 0x100;

/// Bits of a trace unit's configuration register.
pub const BROADCAST: u64 = 1 << 3;
pub const CONTEXT_ID: u64 = 1 << 6;
pub const VMID: u64 = 1 << 7 | 1 << 15;
pub const TIMESTAMPS: u64 = 1 << 11;
pub const RETURN_STACK: u64 = 1 << 12;

const NOBODY: u32 = u32::MAX;
const EVENT_ID: u64 = 1;

/// The traced machine. In the header, CPU n has trace ID 0x10 + 2n.
#[derive(Clone, Copy, Debug, Default)]
pub struct Machine {
    pub header: u64,
    pub extra_cpus: u32,
    pub ete: bool,
    pub config: u64,
    /// How many branches it may trace before it knows that they ran.
    pub speculation: u64,
    pub shares_clock: bool,
}

/// A perf.data file that is being built. Each new record is attributed to `pid`, `tid` and `cpu`,
/// and is a microsecond later than the one before.
pub struct Container {
    pub pid: u32,
    pub tid: u32,
    pub cpu: u32,
    pub time: u64,
    pub per_cpu: bool,
    /// Whether records carry their event's ID.
    pub identified: bool,
    data: Vec<u8>,
    index: Vec<u64>,
    heads: BTreeMap<u32, u64>,
    build_ids: Vec<u8>,
    traced: bool,
}

impl Container {
    /// For samples with branch stacks.
    pub fn sampled() -> Self {
        Self {
            pid: 100,
            tid: 100,
            cpu: 0,
            time: 0,
            per_cpu: false,
            identified: true,
            data: Vec::new(),
            index: Vec::new(),
            heads: BTreeMap::new(),
            build_ids: Vec::new(),
            traced: false,
        }
    }

    pub fn traced(machine: Machine) -> Self {
        let mut this = Self::sampled();
        this.traced = true;
        // Time is four times the ticks.
        this.record(79, 0, &words(&[0, 4, 0, 0, 0, 1]));
        let cpus = machine.extra_cpus + 1;
        let mut fields = vec![3, machine.header, pair(cpus, 8), 0];
        for cpu in 0..u64::from(cpus) {
            let idr1 = if machine.ete {
                0x4100_fff0
            } else {
                0x4100_f403
            };
            let mut registers = vec![machine.config, 0x10 + 2 * cpu, 0x2800_0ea1, idr1, 0x1088];
            registers.extend([machine.speculation, 0xcc]);
            registers.extend(machine.ete.then_some(0x4770_5a13));
            registers.extend((machine.header == 2).then_some(u64::from(machine.shares_clock)));
            let magic = if machine.ete { 0x50 } else { 0x40 };
            fields.extend([magic * 0x0101_0101_0101_0101, cpu]);
            fields.extend((machine.header > 0).then_some(registers.len() as u64));
            fields.extend(registers);
        }
        this.record(70, 0, &words(&fields));
        this
    }

    pub fn record(&mut self, kind: u32, misc: u16, body: &[u8]) {
        self.data.extend(builder::record(kind, misc, body));
    }

    fn task(&self) -> u64 {
        pair(self.pid, self.tid)
    }

    fn event(&mut self, kind: u32, misc: u16, fields: &[u64], name: Option<&str>) {
        self.time += 1000;
        let trailer = [self.task(), self.time, self.cpu.into(), EVENT_ID];
        let trailer = words(&trailer[..3 + usize::from(self.identified)]);
        let name = name.map(text).unwrap_or_default();
        self.record(kind, misc, &[words(fields), name, trailer].concat());
    }

    pub fn exec(&mut self, pid: u32, name: &str) {
        (self.pid, self.tid) = (pid, pid);
        self.event(3, 1 << 13, &[self.task()], Some(name));
    }

    pub fn fork(&mut self, pid: u32, tid: u32) {
        let fields = [pair(pid, self.pid), pair(tid, self.tid), self.time];
        self.event(7, 0, &fields, None);
    }

    pub fn lose(&mut self) {
        self.event(2, 0, &[1, 5], None);
    }

    pub fn exit(&mut self) {
        let fields = [pair(self.pid, 1), pair(self.tid, 1), self.time];
        self.event(4, 0, &fields, None);
    }

    pub fn map(&mut self, path: &str, start: u64, size: u64, offset: u64) {
        let fields = [self.task(), start, size, offset, 0, 0, 0, pair(5, 2)];
        self.event(10, 2, &fields, Some(path));
    }

    pub fn build_id(&mut self, path: &str, id: [u8; 20]) {
        let body = [&NOBODY.to_le_bytes()[..], &id, &[0; 4], &text(path)].concat();
        self.build_ids.extend(builder::record(0, 2, &body));
    }

    pub fn start(&mut self) {
        self.event(12, 0, &[self.task()], None);
    }

    pub fn hardware_id(&mut self, id: u64, sink: Option<u64>) {
        let sink = sink.map_or(0, |sink| sink << 8 | 1 << 56);
        self.event(21, 0, &[id | sink], None);
    }

    pub fn aux(&mut self, offset: u64, size: u64, flags: u64) {
        self.event(11, 0, &[offset, size, flags], None);
    }

    pub fn store(&mut self, offset: u64, trace: &[u8]) {
        let size = trace.len().next_multiple_of(8);
        let (buffer, cpu) = if self.per_cpu {
            (self.cpu, self.cpu)
        } else {
            (0, NOBODY)
        };
        self.index.extend([DATA_START + self.data.len() as u64, 48]);
        let fields = [size as u64, offset, 0, pair(buffer, self.tid), cpu.into()];
        self.record(71, 0, &words(&fields));
        self.data.extend(trace);
        self.data.resize(self.data.len() + size - trace.len(), 0);
    }

    /// One stored buffer, with an `AUX` record for each piece.
    pub fn trace(&mut self, flags: u64, pieces: &[&[u8]]) {
        let buffer = if self.per_cpu { self.cpu } else { self.tid };
        let start = self.heads.get(&buffer).copied().unwrap_or(0);
        let mut head = start;
        for piece in pieces {
            self.aux(head, piece.len() as u64, flags);
            head += piece.len() as u64;
        }
        self.heads.insert(buffer, head);
        self.store(start, &pieces.concat());
    }

    /// `branches` are oldest first.
    pub fn sample(&mut self, branches: &[Branch]) {
        self.time += 1000;
        let ip = branches.last().unwrap().1;
        let mut fields = vec![EVENT_ID, ip, self.task(), self.time, self.cpu.into()];
        fields.push(branches.len() as u64);
        fields.extend(branches.iter().rev().flat_map(|&(from, to)| [from, to, 2]));
        self.record(9, 2, &words(&fields[usize::from(!self.identified)..]));
    }

    pub fn finish(&self) -> Vec<u8> {
        // IP, TID, TIME, CPU and IDENTIFIER, and perhaps BRANCH_STACK.
        let (kind, sample_type) = if self.traced {
            (8, 0x10087)
        } else {
            (0, 0x10887)
        };
        let sample_type = sample_type & !(u64::from(!self.identified) << 16);
        // No kernel or hypervisor; mmap, comm, task, sample_id_all and mmap2.
        let flags = 0x60 | 0x2300 | 1 << 18 | 1 << 23;
        let any_branch = if self.traced { 0 } else { 8 };
        let attr = builder::attr(kind, &[0, 1, sample_type, 0, flags, 0, 0, 0, any_branch]);
        let mut features = BTreeMap::new();
        features.extend((!self.build_ids.is_empty()).then(|| (2, self.build_ids.clone())));
        if self.traced {
            features.insert(6, sized_text("aarch64"));
            let count = self.index.len() as u64 / 2;
            features.insert(18, [words(&[count]), words(&self.index)].concat());
        }
        builder::file(&[attr], &self.data, &features)
    }
}

/// Mixes streams, each with its trace ID, into frames of 16 bytes.
pub fn frames(streams: &[(u8, &[u8])]) -> Vec<u8> {
    const CONTEXT_UNCHANGED: u8 = 0x80;
    let longest = streams.iter().map(|(_, stream)| stream.len()).max();
    let mut frames = Vec::new();
    for start in (0..longest.unwrap()).step_by(14) {
        for (id, stream) in streams.iter().filter(|(_, stream)| start < stream.len()) {
            let mut frame = [0; 16];
            frame[0] = id << 1 | 1;
            for n in 1..15 {
                frame[n] = *stream.get(start + n - 1).unwrap_or(&CONTEXT_UNCHANGED);
                if n % 2 == 0 {
                    frame[15] |= (frame[n] & 1) << (n / 2);
                    frame[n] &= !1;
                }
            }
            frames.extend(frame);
        }
    }
    frames
}
