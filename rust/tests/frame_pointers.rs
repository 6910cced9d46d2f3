// SPDX-License-Identifier: GPL-2.0

//! The frame walker, in each of its eight layouts.

use crate::abi::StackEnd::{self, *};
use crate::unwind::frame_pointers::{Layout, Memory};
use kernel::prelude::*;

const BASE: u64 = 0x1000;

/// 128 bytes at `BASE`.
struct Stack([u8; 128]);

impl Stack {
    fn bytes<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        self.0
            .get(address.checked_sub(BASE)? as usize..)?
            .first_chunk()
            .copied()
    }
}

impl Memory for Stack {
    fn read_8(&mut self, address: u64) -> Option<[u8; 8]> {
        self.bytes(address)
    }

    fn read_16(&mut self, address: u64) -> Option<[[u8; 8]; 2]> {
        Some([self.bytes(address)?, self.bytes(address + 8)?])
    }
}

/// Whether, in every layout, a walk from `first` finds `callers` and then ends as `end`.
///
/// The frames lie 32 bytes apart from `BASE`. Frame `i` holds `links[i]` and returns to `0xa0b1 +
/// i`.
fn walks(first: u64, links: &[u64], callers: u64, end: Result<(), StackEnd>) -> bool {
    (0..8).all(|bits| {
        let layout = Layout {
            wide: bits & 1 != 0,
            big_endian: bits & 2 != 0,
            return_address_first: bits & 4 != 0,
        };
        let size = if layout.wide { 8 } else { 4 };
        let mut stack = Stack([0xee; 128]);
        for (index, &link) in links.iter().enumerate() {
            let mut words = [link, 0xa0b1 + index as u64];
            words.rotate_left(layout.return_address_first.into());
            for (slot, word) in words.into_iter().enumerate() {
                let bytes = &mut stack.0[index * 32 + slot * size..][..size];
                bytes.copy_from_slice(&word.to_le_bytes()[..size]);
                if layout.big_endian {
                    bytes.reverse();
                }
            }
        }
        let mut found = 0;
        let ended = layout.walk(&mut stack, BASE, first, |address| match found {
            3 => Err(DepthLimit),
            _ if address.0 != 0xa0b1 + found => Err(NotCode),
            _ => {
                found += 1;
                Ok(())
            }
        });
        (found, ended) == (callers, end)
    })
}

#[kunit_tests(oprofile_frame_pointers)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_ends_at_a_null_frame_pointer() {
        assert!(walks(BASE, &[BASE + 32, BASE + 64, 0], 3, Ok(())));
    }

    #[test]
    fn a_missing_frame_pointer_cuts_it() {
        assert!(walks(0, &[0], 0, Err(BadPointer)));
        assert!(walks(BASE - 32, &[0], 0, Err(BadPointer)));
        assert!(walks(BASE, &[BASE + 32, 1], 2, Err(BadPointer)));
    }

    #[test]
    fn a_loop_cuts_it() {
        assert!(walks(BASE, &[BASE], 1, Err(Loop)));
        assert!(walks(BASE, &[BASE + 32, BASE], 2, Err(Loop)));
    }

    #[test]
    fn a_misaligned_or_unreadable_frame_cuts_it() {
        assert!(walks(BASE, &[BASE + 34], 1, Err(BadPointer)));
        assert!(walks(BASE, &[BASE + 128], 1, Err(Unreadable)));
    }

    #[test]
    fn the_depth_limit_cuts_it() {
        assert!(walks(
            BASE,
            &[BASE + 32, BASE + 64, BASE + 96, 0],
            3,
            Err(DepthLimit)
        ));
    }
}
