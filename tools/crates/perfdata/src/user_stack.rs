// SPDX-License-Identifier: MIT OR Apache-2.0

//! The user registers and the copy of the user stack that a perf event can add to a sample.
//!
//! They are turned into the attachments of the driver's stream, so that one unwinder serves the
//! driver, live perf events and perf.data files.

use crate::bytes::Bytes;
use object::elf::{EM_AARCH64, EM_X86_64};
use oxprof_abi::{Head, RuntimeAddress, attachment, registers};

/// `PERF_SAMPLE_REGS_ABI_32`.
const ABI_32: u64 = 1;

/// The DWARF numbers of perf's first x86 registers (ax, bx, cx, dx, si, di, bp and sp), in 64-bit and
/// in 32-bit code.
const X86: [[usize; 8]; 2] = [[0, 3, 2, 1, 4, 5, 6, 7], [0, 3, 1, 2, 6, 7, 5, 4]];

/// The registers that unwinding needs on the ELF `machine`, as `sample_regs_user` lists them.
pub const fn unwinding_registers(machine: u16) -> u64 {
    match machine {
        // From ax to ip, and from r8 to r15.
        EM_X86_64 => 0xff_01ff,
        // From x0 to x30, sp and pc.
        EM_AARCH64 => (1 << 33) - 1,
        _ => 0,
    }
}

/// The state of a sampled thread in user space.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct UserStack<'a> {
    /// A `PERF_SAMPLE_REGS_ABI_` value, which is 0 if the task has no user registers.
    pub abi: u64,
    /// Which of perf's registers are in `registers`.
    pub mask: u64,
    /// The registers' values, as words.
    pub registers: &'a [u8],
    /// The stack from the stack pointer on.
    pub bytes: &'a [u8],
    /// The copy has stopped short of the requested size, as it does at the end of the stack.
    pub is_short: bool,
}

impl UserStack<'_> {
    fn register(&self, number: u32) -> Option<u64> {
        let place = (self.mask & ((1 << number) - 1)).count_ones() as usize;
        Bytes::at(self.registers, 8 * place)
            .u64()
            .filter(|_| self.mask >> number & 1 != 0)
    }

    /// The instruction at which the thread was interrupted or entered the kernel.
    pub fn pc(&self, machine: u16) -> Option<RuntimeAddress> {
        let number = match machine {
            EM_X86_64 => 8,
            EM_AARCH64 => 32,
            _ => return None,
        };
        self.register(number).map(RuntimeAddress)
    }

    /// The registers by their DWARF numbers, and the number of the stack pointer.
    fn by_dwarf_number(&self, machine: u16) -> Option<([Option<u64>; 32], usize)> {
        let (mut values, is_32) = ([None; 32], self.abi == ABI_32);
        match machine {
            EM_X86_64 => {
                for (number, dwarf) in (0..).zip(X86[usize::from(is_32)]) {
                    values[dwarf] = self.register(number);
                }
                for dwarf in (8..16).filter(|_| !is_32) {
                    values[dwarf] = self.register(dwarf as u32 + 8);
                }
                Some((values, if is_32 { 4 } else { 7 }))
            }
            EM_AARCH64 if !is_32 => Some((std::array::from_fn(|it| self.register(it as u32)), 31)),
            _ => None,
        }
    }

    /// Appends the attachments of a stack copy to `out`, or returns `None` if the registers do not
    /// allow one. The walk may find `depth` callers.
    ///
    /// `code` is asked about each word that could be a return address. If that lies in code, it gives
    /// the mapping's address, its length, and the [`Frame`](oxprof_abi::Frame) of its first byte.
    pub fn attach(
        &self,
        machine: u16,
        depth: u64,
        mut code: impl FnMut(u64) -> Option<[u64; 3]>,
        out: &mut Vec<u64>,
    ) -> Option<()> {
        let (values, sp) = self.by_dwarf_number(machine)?;
        let (pc, sp, is_32) = (self.pc(machine)?.0, values[sp]?, self.abi == ABI_32);
        // perf does not report which bits sign a return address. No program has code above 48 bits
        // unless it asks for that.
        let address_mask = match machine {
            EM_AARCH64 => (1 << 48) - 1,
            _ => u64::MAX,
        };
        let known = (0..32).fold(0, |all, it| all | u64::from(values[it].is_some()) << it);
        let flags = registers::INTERRUPTED | (u64::from(is_32) * registers::COMPAT);
        record(out, attachment::REGISTERS, known | flags, |out| {
            out.extend([pc, address_mask, depth]);
            out.extend(values.iter().flatten());
        });

        // A copy consists of aligned words, and a 32-bit stack pointer may lie in the middle of one.
        let padding = (sp % 8) as usize;
        let mut words = vec![0; (padding + self.bytes.len()).div_ceil(8)];
        bytemuck::cast_slice_mut(&mut words)[padding..][..self.bytes.len()]
            .copy_from_slice(self.bytes);
        words.truncate((padding + self.bytes.len()) / 8);
        let start = sp - padding as u64;
        let copied = start..start.checked_add(8 * words.len() as u64)?;
        let halves = bytemuck::cast_slice::<_, u32>(if is_32 { &words[..] } else { &[] });
        let halves = Vec::from_iter(halves.iter().map(|&half| u64::from(half)));
        let (slots, size) = if is_32 { (&halves, 4) } else { (&words, 8) };
        record(out, attachment::STACK, 0, |out| {
            // A copy also stops at a page that is not resident, so only the origin proves the end.
            let origin = self.is_short.then(|| origin(slots, start, size)).flatten();
            let end = origin.map_or(u64::MAX, |_| copied.end);
            out.extend([start, end, origin.unwrap_or(0)]);
            out.extend(&words);
        });

        let mut ranges = Vec::<[u64; 3]>::new();
        let candidates = values.iter().flatten().chain(slots);
        let candidates = candidates.map(|word| (word & address_mask).wrapping_sub(1));
        for address in candidates.chain([pc]) {
            let is_new = || ranges.iter().all(|it| address.wrapping_sub(it[0]) >= it[1]);
            if (4096..1 << 56).contains(&address) && !copied.contains(&address) && is_new() {
                ranges.extend(code(address));
            }
        }
        record(out, attachment::CODE, 0, |out| {
            out.extend(ranges.as_flattened())
        });
        record(out, attachment::TEXT, 0, |_| {});
        Some(())
    }
}

fn record(out: &mut Vec<u64>, kind: u8, detail: u64, body: impl FnOnce(&mut Vec<u64>)) {
    let at = out.len();
    out.push(0);
    body(out);
    out[at] = Head::new(kind, out.len() - at, detail).0;
}

/// Finds the stack pointer with which the program began, in the `slots` of `size` bytes that its
/// stack holds from `start` to its end.
///
/// It points at the number of arguments. Then come the pointers to the arguments and those to the
/// environment, each list ended by a null, and then the small number that begins the auxiliary vector.
fn origin(slots: &[u64], start: u64, size: u64) -> Option<u64> {
    let address = |index: usize| start + size * index as u64;
    let is_origin = |&index: &usize| {
        let (count, rest) = (slots[index] as usize, &slots[index + 1..]);
        if count == 0 || rest.get(count) != Some(&0) {
            return false;
        }
        let above = address(index + count + 2)..address(slots.len());
        let mut lists = rest.split(|&slot| slot == 0);
        let arguments = lists.next().unwrap_or_default();
        arguments.len() == count
            && arguments.iter().all(|it| above.contains(it))
            && matches!(lists.nth(1), Some([1..64, ..]))
    };
    (0..slots.len()).rev().find(is_origin).map(address)
}
