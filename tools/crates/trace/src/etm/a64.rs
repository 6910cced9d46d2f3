// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the next A64 instruction for which a trace unit emits an atom: a branch, or one of a few
//! barriers.

use crate::flow::Exit;

/// The instructions from some address up to and including the next one that has an atom.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    pub instructions: u32,
    pub end: End,
}

/// The last instruction of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// A conditional branch, with the distance in bytes from the branch to its target.
    Conditional(i32),
    /// An unconditional branch, with the distance in bytes from the branch to its target.
    Direct(i32, Exit),
    /// A branch whose target the trace gives.
    Indirect(Exit),
    /// A barrier or a wait, after which the next instruction runs.
    Pause,
    /// Zeros or the end of the code, which execution cannot have reached. It counts as one
    /// instruction in the block's length.
    Undefined,
}

/// The block at the start of `code`. `waits` says whether WFI and WFE have atoms.
pub fn block(code: &[u8], waits: bool) -> Block {
    let mut instructions = 1;
    for bytes in code.chunks_exact(4).take(u32::MAX as usize / 2) {
        let word = u32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]);
        if let Some(end) = classify(word, waits) {
            return Block { instructions, end };
        }
        instructions += 1;
    }
    let end = End::Undefined;
    Block { instructions, end }
}

/// How the instruction `word` ends a block, or `None` if it does not.
fn classify(word: u32, waits: bool) -> Option<End> {
    let is = |mask: u32, pattern: u32| word & mask == pattern;
    // Reads a signed field that counts instructions, and gives the distance in bytes.
    let reach = |low: u32, bits: u32| ((word << (32 - low - bits)) as i32 >> (32 - bits)) * 4;
    Some(match word >> 24 {
        0x00 if word >> 16 == 0 => End::Undefined,
        0x14..=0x17 => End::Direct(reach(0, 26), Exit::Jump),
        0x94..=0x97 => End::Direct(reach(0, 26), Exit::Call),
        // B.cond, CBZ and CBNZ; TBZ and TBNZ; the CB<cc> family.
        0x54 | 0x34 | 0x35 | 0xb4 | 0xb5 => End::Conditional(reach(5, 19)),
        0x36 | 0x37 | 0xb6 | 0xb7 => End::Conditional(reach(5, 14)),
        0x74 | 0x75 | 0xf4 | 0xf5 => End::Conditional(reach(5, 9)),
        // RETAASPPC and RETABSPPC.
        0x55 if is(0x00c0_001f, 0x1f) => End::Indirect(Exit::Return),
        // Branches to a register, with or without pointer authentication.
        0xd6 | 0xd7 => match (word >> 21) & 7 {
            0 => End::Indirect(Exit::Jump),
            1 => End::Indirect(Exit::Call),
            _ => End::Indirect(Exit::Return),
        },
        // ISB and TSTART; WFE and WFI, also with a time-out.
        0xd5 if is(0xffff_f0ff, 0xd503_30df) || is(0xffff_ffe0, 0xd523_3060) => End::Pause,
        0xd5 if waits && (is(0xffff_ffdf, 0xd503_205f) || is(0xffff_ffc0, 0xd503_1000)) => {
            End::Pause
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::{End::*, Exit::*, classify};

    #[test]
    fn instructions_are_told_apart() {
        for (assembly, word, end) in [
            ("b .-4", 0x17ff_ffff, Some(Direct(-4, Jump))),
            (
                "bl .+0x7fffffc",
                0x95ff_ffff,
                Some(Direct(0x7ff_fffc, Call)),
            ),
            (
                "b.ne .-0x100000",
                0x5480_0001,
                Some(Conditional(-0x10_0000)),
            ),
            ("cbnz x3, .+8", 0xb500_0043, Some(Conditional(8))),
            ("tbz w0, 31, .-8", 0x36ff_ffc0, Some(Conditional(-8))),
            ("br x17", 0xd61f_0220, Some(Indirect(Jump))),
            ("braa x1, x2", 0xd71f_0822, Some(Indirect(Jump))),
            ("blr x2", 0xd63f_0040, Some(Indirect(Call))),
            ("blraaz x2", 0xd63f_085f, Some(Indirect(Call))),
            ("ret", 0xd65f_03c0, Some(Indirect(Return))),
            ("retaa", 0xd65f_0bff, Some(Indirect(Return))),
            ("eret", 0xd69f_03e0, Some(Indirect(Return))),
            ("isb", 0xd503_3fdf, Some(Pause)),
            ("udf 1", 1, Some(Undefined)),
            ("dmb ish", 0xd503_3bbf, None),
            ("svc 0", 0xd400_0001, None),
            ("wfi", 0xd503_207f, None),
        ] {
            assert_eq!(classify(word, false), end, "{assembly}");
        }
        assert_eq!(classify(0xd503_207f, true), Some(Pause));
    }
}
