// SPDX-License-Identifier: MIT OR Apache-2.0

//! A model of a core and its trace unit, which runs a random program and knows what it did.

use crate::builder::words;
use crate::container::{BROADCAST, CONTEXT_ID, Container, Machine, RETURN_STACK, VMID};
use crate::{Branch, Lab, Random};

/// Where programs are mapped, and where their code begins.
pub const BASE: u64 = 0x40_0000;
pub const ENTRY: u64 = BASE + 0x100;
const LENGTH: usize = 200;

#[derive(Clone, Copy, PartialEq)]
enum Op {
    Nop,
    Barrier,
    Maybe(usize),
    Jump(usize),
    Call(usize),
    JumpRegister,
    CallRegister,
    Return,
}

#[derive(Clone)]
pub struct Program(Vec<Op>);

impl Program {
    pub fn random(seed: u64) -> Self {
        let mut random = Random(seed);
        let ops = (0..LENGTH - 1).map(|at| {
            let ahead = at + 1 + random.below(LENGTH - at - 1);
            match random.below(24) {
                0..4 => Op::Maybe(random.below(LENGTH)),
                4 => Op::Jump(ahead),
                5 => Op::Call(ahead),
                6 => Op::JumpRegister,
                7 => Op::CallRegister,
                8 | 9 => Op::Return,
                10 => Op::Barrier,
                _ => Op::Nop,
            }
        });
        Self(ops.chain([Op::JumpRegister]).collect())
    }

    pub fn elf(&self) -> Vec<u8> {
        let code = self.0.iter().enumerate().map(|(at, op)| {
            let reach = |to: usize, bits: u32| to.wrapping_sub(at) as u32 & ((1 << bits) - 1);
            match *op {
                Op::Nop => 0xd503_201f,
                Op::Barrier => 0xd503_3fdf,
                Op::Maybe(to) if at % 3 == 0 => 0x5400_0001 | reach(to, 19) << 5,
                Op::Maybe(to) if at % 3 == 1 => 0xb400_0002 | reach(to, 19) << 5,
                Op::Maybe(to) => 0x3708_0003 | reach(to, 14) << 5,
                Op::Jump(to) => 0x1400_0000 | reach(to, 26),
                Op::Call(to) => 0x9400_0000 | reach(to, 26),
                Op::JumpRegister => 0xd61f_0200,
                Op::CallRegister => 0xd63f_0020,
                Op::Return => 0xd65f_03c0,
            }
        });
        elf(183, &code.flat_map(u32::to_le_bytes).collect::<Vec<_>>())
    }

    /// Writes the program, and maps it into the container's current process.
    pub fn install(&self, lab: &Lab, name: &str, container: &mut Container) {
        lab.write(name, self.elf());
        container.map(lab.path(name).to_str().unwrap(), BASE, 0x1000, 0);
    }
}

/// An executable with one segment and one section, which has `code` at `ENTRY`.
pub fn elf(machine: u64, code: &[u8]) -> Vec<u8> {
    let size = code.len() as u64;
    let mut file = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    file.extend(words(&[2 | machine << 16 | 1 << 32, ENTRY, 64, 0x800]));
    file.extend(words(&[
        64 << 32 | 56 << 48,
        1 | 64 << 16 | 3 << 32 | 2 << 48,
    ]));
    file.extend(words(&[
        1 | 5 << 32,
        0,
        BASE,
        BASE,
        0x100 + size,
        0x100 + size,
        0x1000,
    ]));
    file.extend(b"\0.text\0");
    file.resize(0x100, 0);
    file.extend(code);
    file.resize(0x840, 0);
    file.extend(words(&[1 | 1 << 32, 6, ENTRY, 0x100, size, 0, 4, 0]));
    file.extend(words(&[3 << 32, 0, 0, 120, 7, 0, 1, 0]));
    file
}

fn address_of(index: usize) -> u64 {
    ENTRY + 4 * index as u64
}

pub struct Core {
    machine: Machine,
    random: Random,
    pub packets: Vec<u8>,
    /// The taken branches and breaks, as `--itrace=b` shows them, with their threads.
    pub branches: Vec<(u32, Branch)>,
    /// The address of each instruction that ran.
    pub executed: Vec<u64>,
    /// Whether to take interrupts, whose handlers are traced too.
    pub interrupts: bool,
    /// Whether to leave out untaken branches with ETE's source addresses.
    pub sources: bool,
    program: Program,
    tid: u32,
    next: usize,
    /// The last instruction since tracing began, and whether it branched.
    last: Option<(u64, bool)>,
    /// The trace unit's return stack.
    returns: Vec<usize>,
}

impl Core {
    pub fn new(machine: Machine, seed: u64) -> Self {
        Self {
            machine,
            random: Random(seed),
            packets: Vec::new(),
            branches: Vec::new(),
            executed: Vec::new(),
            interrupts: false,
            sources: false,
            program: Program(Vec::new()),
            tid: 0,
            next: 0,
            last: None,
            returns: Vec::new(),
        }
    }

    /// An alignment packet and a trace-info packet.
    pub fn sync(&mut self) -> &mut Self {
        self.packets
            .extend([0; 11].iter().chain(&[0x80, 0x01, 0x00]));
        self
    }

    /// Tracing resumes somewhere in `program`, perhaps in another thread.
    pub fn resume(&mut self, program: &Program, tid: u32) -> &mut Self {
        self.stop();
        (self.program, self.tid) = (program.clone(), tid);
        self.next = self.random.below(LENGTH);
        self.packets.push(0x04);
        self.address(0x85, address_of(self.next));
        match self.machine.config & (CONTEXT_ID | VMID) {
            0 => self.packets.push(0x30),
            VMID => self.packets.push(0x70),
            _ => self.packets.push(0xb0),
        }
        if self.machine.config & (CONTEXT_ID | VMID) != 0 {
            self.packets.extend(tid.to_le_bytes());
        }
        self
    }

    /// Notes a break, which the trace shows by what comes next.
    pub fn stop(&mut self) -> &mut Self {
        let last = self.last.take();
        (self.branches).extend(last.map(|(from, _)| (self.tid, (from, 0))));
        self.returns.clear();
        self
    }

    pub fn overflow(&mut self) -> &mut Self {
        self.packets.extend([0x00, 0x05]);
        self.stop()
    }

    pub fn timestamp(&mut self, ticks: u64) -> &mut Self {
        self.packets.push(0x02);
        (self.packets).extend((0..8).map(|n| (ticks >> (7 * n)) as u8 | 0x80));
        self.packets.push((ticks >> 56) as u8);
        self
    }

    pub fn address(&mut self, header: u8, address: u64) {
        let low = [(address >> 2) as u8 & 0x7f, (address >> 9) as u8 & 0x7f];
        self.packets.push(header);
        (self.packets).extend(low.iter().chain(&address.to_le_bytes()[2..]));
    }

    /// Runs at least this many instructions, up to a branch that is not taken.
    pub fn run(&mut self, instructions: usize) -> &mut Self {
        let end = self.executed.len() + instructions;
        while !(self.step() && self.executed.len() >= end) {}
        self
    }

    /// Returns whether it was a branch that was not taken.
    fn step(&mut self) -> bool {
        let (at, here) = (self.next, address_of(self.next));
        match self.last {
            None => self.branches.push((self.tid, (0, here))),
            Some((from, true)) => self.branches.push((self.tid, (from, here))),
            Some(_) => {}
        }
        self.executed.push(here);
        let (op, anywhere) = (self.program.0[at], self.random.below(LENGTH));
        let target = match op {
            Op::Nop if self.interrupts && self.random.below(50) == 0 => {
                self.packets.extend([0x06, 14 << 1 | 1]);
                self.address(0x9d, here + 4);
                self.commit();
                self.address(0x9d, address_of(anywhere));
                Some(anywhere)
            }
            Op::Nop => None,
            Op::Barrier => {
                self.taken(here);
                None
            }
            Op::Maybe(to) if self.random.below(2) == 0 => self.direct(here, to),
            Op::Maybe(_) => {
                // A source address stands for the untaken branches before it.
                if !self.sources {
                    self.not_taken();
                }
                None
            }
            Op::Jump(to) | Op::Call(to) => self.direct(here, to),
            Op::JumpRegister | Op::CallRegister | Op::Return => {
                self.taken(here);
                let predicts = self.machine.config & RETURN_STACK != 0 && op == Op::Return;
                let predicted = predicts.then(|| self.returns.pop()).flatten();
                if predicted.is_none() {
                    self.address(0x9d, address_of(anywhere));
                }
                predicted.or(Some(anywhere))
            }
        };
        if matches!(op, Op::Call(_) | Op::CallRegister) {
            self.returns.push(at + 1);
            self.returns.drain(..self.returns.len().saturating_sub(15));
        }
        self.last = Some((here, target.is_some()));
        self.next = target.unwrap_or(at + 1);
        matches!(op, Op::Maybe(_)) && target.is_none()
    }

    fn direct(&mut self, here: u64, to: usize) -> Option<usize> {
        self.taken(here);
        if self.machine.config & BROADCAST != 0 {
            self.address(0x9d, address_of(to));
        }
        Some(to)
    }

    fn taken(&mut self, here: u64) {
        if self.sources {
            self.address(0xb8, here);
        } else {
            self.packets.push(0xf7);
        }
        self.commit();
    }

    fn not_taken(&mut self) {
        self.packets.push(0xf6);
        self.commit();
    }

    /// A speculating unit also goes down a wrong path now and then, and takes it back.
    fn commit(&mut self) {
        if self.machine.speculation > 0 {
            self.packets.extend([0x2d, 1]);
            if self.random.below(4) == 0 {
                self.packets.extend([0xf7, 0xf6, 0x2e, 2]);
            }
        }
    }
}
