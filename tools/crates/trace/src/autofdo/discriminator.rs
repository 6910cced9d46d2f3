// SPDX-License-Identifier: MIT OR Apache-2.0

//! Decodes DWARF discriminators.
//!
//! A discriminator tells apart the blocks of code that come from one source line. Compilers also
//! pack into it how many copies of the source one pass through the code stands for.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decoded {
    /// Tells the blocks of one source line apart.
    pub base: u32,
    /// The factor by which the code was unrolled or vectorised.
    pub copies: u32,
}

/// Decodes a discriminator of LLVM, which holds the base and then the factor, from the lowest bit
/// up. Each field has one of three lengths: a single set bit stands for 0, 7 bits hold up to 31,
/// and 14 bits hold up to 4095.
pub fn llvm(raw: u32) -> Decoded {
    let field = |bits: u32| match bits {
        _ if bits & 1 != 0 => (0, bits >> 1),
        _ if bits & 0x40 == 0 => (bits >> 1 & 0x1f, bits >> 7),
        _ => (bits >> 1 & 0x1f | bits >> 2 & 0xfe0, bits >> 14),
    };
    let (base, rest) = field(raw);
    let copies = field(rest).0.max(1);
    Decoded { base, copies }
}

/// Decodes a discriminator of GCC 16 or later, which has 8 bits for the base and then 7 for the
/// factor.
pub fn gcc(raw: u32) -> Decoded {
    Decoded {
        base: raw & 0xff,
        copies: (raw >> 8 & 0x7f).max(1),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn llvm_fields_have_three_lengths() {
        for (raw, base, copies) in [
            (0, 0, 1),
            (4, 2, 1),
            (17, 0, 4),
            (0x402, 1, 4),
            (0xc0, 32, 1),
            (0x2_3ffe, 4095, 4),
            (0x181, 0, 32),
        ] {
            assert_eq!(super::llvm(raw), super::Decoded { base, copies }, "{raw}");
        }
    }
}
