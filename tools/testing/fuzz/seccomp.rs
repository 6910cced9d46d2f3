// SPDX-License-Identifier: MIT OR Apache-2.0

//! Any bytes as a seccomp filter. If the arcs library finds that the filter allows a system call,
//! running the filter on that call must not refuse it, whatever the unknown arguments are.

#![no_main]

#[allow(dead_code)]
#[path = "../../arcs/src/filter.rs"]
mod filter;

/// The part of the library's module that `filter` uses.
mod arch {
    pub const MACHINE: u16 = libc::EM_X86_64;
}

use libc::*;

/// Runs `program` on the words of a `seccomp_data`, as the kernel does. Returns `None` at an
/// instruction that the kernel would not have accepted, or that is not modelled here.
fn run(program: &[sock_filter], data: &[u32; 16]) -> Option<u32> {
    let (mut at, mut a, mut x, mut memory) = (0, 0u32, 0, [0; 16]);
    loop {
        let &sock_filter { code, jt, jf, k } = program.get(at)?;
        let (class, rest) = (u32::from(code) & 7, u32::from(code) & !7);
        let operand = if rest & BPF_X == 0 { k } else { x };
        at += 1;
        match (class, rest) {
            (BPF_RET, BPF_K) => return Some(k),
            (BPF_RET, BPF_A) => return Some(a),
            (BPF_LD, BPF_ABS) if k % 4 == 0 => a = *data.get(k as usize / 4)?,
            (BPF_LD, BPF_IMM) => a = k,
            (BPF_LDX, BPF_IMM) => x = k,
            (BPF_LD, BPF_MEM) => a = *memory.get(k as usize)?,
            (BPF_ST, 0) => *memory.get_mut(k as usize)? = a,
            (BPF_MISC, BPF_TAX) => x = a,
            (BPF_MISC, BPF_TXA) => a = x,
            (BPF_JMP, BPF_JA) => at += k as usize,
            (BPF_JMP, _) => {
                let holds = match rest & !BPF_X {
                    BPF_JEQ => a == operand,
                    BPF_JGT => a > operand,
                    BPF_JGE => a >= operand,
                    BPF_JSET => a & operand != 0,
                    _ => return None,
                };
                at += usize::from(if holds { jt } else { jf });
            }
            (BPF_ALU, _) => {
                a = match rest & !BPF_X {
                    BPF_ADD => a.wrapping_add(operand),
                    BPF_AND => a & operand,
                    BPF_OR => a | operand,
                    BPF_RSH => a.checked_shr(operand)?,
                    _ => return None,
                };
            }
            _ => return None,
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: ([u32; 16], Vec<(u8, u8, u8, u32)>)| {
    let (mut data, instructions) = input;
    let program = instructions.into_iter().take(filter::MAX_LENGTH);
    let program = program.map(|(code, jt, jf, k)| sock_filter {
        code: code.into(),
        jt,
        jf,
        k,
    });
    let program = Vec::from_iter(program);
    let call = filter::SystemCall {
        name: "",
        number: data[0].into(),
        arguments: &[(1, 3)],
    };
    // These are `AUDIT_ARCH_X86_64`, and the two halves of the second argument.
    (data[1], data[6], data[7]) = (0xc000_003e, 3, 0);
    let is_allowed = filter::allows(&program, &call);
    if let Some(result) = run(&program, &data).filter(|_| is_allowed) {
        let action = result & SECCOMP_RET_ACTION_FULL;
        assert!(matches!(action, SECCOMP_RET_ALLOW | SECCOMP_RET_LOG));
    }
});
