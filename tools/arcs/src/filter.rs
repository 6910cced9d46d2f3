// SPDX-License-Identifier: MIT OR Apache-2.0

//! Works out whether a seccomp filter allows a system call, before the filter is installed.

use crate::arch;
use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_JSET};
use libc::{BPF_LD, BPF_RET, SECCOMP_RET_ACTION_FULL, SECCOMP_RET_ALLOW, SECCOMP_RET_LOG};

/// The most instructions that the kernel accepts in a filter.
pub const MAX_LENGTH: usize = libc::BPF_MAXINSNS as usize;

/// The architecture's number in `seccomp_data`: the ELF machine, 64 bits, little-endian.
const AUDIT_ARCH: u32 = arch::MACHINE as u32 | 0xc000_0000;

/// A system call that the library makes.
pub struct SystemCall {
    /// The name of the constant for `number`.
    pub name: &'static str,
    pub number: libc::c_long,
    /// The index and the value of each argument that is the same every time.
    pub arguments: &'static [(u32, libc::c_int)],
}

impl SystemCall {
    /// The 32-bit word at `offset` in `struct seccomp_data`, if it is known.
    fn word(&self, offset: u32) -> Option<u32> {
        let argument = |&(index, value): &(u32, libc::c_int)| match offset.checked_sub(8 * index) {
            Some(16) => Some(value as u32),
            Some(20) => Some(0),
            _ => None,
        };
        match offset {
            0 => Some(self.number as u32),
            4 => Some(AUDIT_ARCH),
            _ => self.arguments.iter().find_map(argument),
        }
    }
}

/// Returns whether `filter` lets `call` through, whatever its unknown arguments are.
///
/// A filter jumps only forwards, so one pass follows every way through it. A test of an unknown
/// value goes both ways. Only the accumulator is tracked, which is all that usual filters use.
pub fn allows(filter: &[libc::sock_filter], call: &SystemCall) -> bool {
    // For each instruction that can be reached, the accumulator there if it is known.
    let mut reached: [Option<Option<u32>>; MAX_LENGTH] = [None; MAX_LENGTH];
    reached[0] = Some(Some(0));
    for (at, &libc::sock_filter { code, jt, jf, k }) in filter.iter().enumerate() {
        let Some(&Some(value)) = reached.get(at) else {
            continue;
        };
        let mut go = |skip: u32, value: Option<u32>| {
            if let Some(next) = reached.get_mut(at + 1 + skip as usize) {
                *next = Some(value.filter(|_| next.is_none_or(|other| other == value)));
            }
        };
        // The low three bits give the class of the instruction. An operation without further bits
        // takes `k` as its operand.
        match (u32::from(code) & 7, u32::from(code) & !7) {
            (BPF_RET, source) => {
                let result = if source == 0 { Some(k) } else { value };
                let action = result.map(|result| result & SECCOMP_RET_ACTION_FULL);
                if !matches!(action, Some(SECCOMP_RET_ALLOW | SECCOMP_RET_LOG)) {
                    return false;
                }
            }
            (BPF_JMP, BPF_JA) => go(k, value),
            (BPF_JMP, test) => {
                let holds = value.and_then(|value| match test {
                    BPF_JEQ => Some(value == k),
                    BPF_JGT => Some(value > k),
                    BPF_JGE => Some(value >= k),
                    BPF_JSET => Some(value & k != 0),
                    _ => None,
                });
                for (skip, outcome) in [(jt, true), (jf, false)] {
                    if holds.is_none_or(|holds| holds == outcome) {
                        go(skip.into(), value);
                    }
                }
            }
            (BPF_LD, BPF_ABS) => go(0, call.word(k)),
            (BPF_ALU, BPF_AND) => go(0, value.map(|value| value & k)),
            _ => go(0, None),
        }
    }
    true
}
