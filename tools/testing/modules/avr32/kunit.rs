// SPDX-License-Identifier: GPL-2.0

//! The AVR32 source's stacks, and what it writes to the registers.

use super::Model;
use crate::abi::RuntimeAddress;
use crate::abi::StackEnd::{self, *};
use crate::arch::avr32::backtrace::Registers;
use crate::arch::avr32::hardware::{Exception, Processor, Register, SAVED_BYTES};
use crate::arch::avr32::sources;
use crate::sampler::{Interrupted, Pc};
use kernel::prelude::*;
use kernel::sync::Arc;

const BASE: u32 = 0x9000_2000;
const USER: u32 = 0;
const SUPERVISOR: u32 = 1;

/// A machine whose memory holds nothing but `frames`: an address, a return address and a link each.
struct Stopped<'a> {
    saved: [u8; SAVED_BYTES],
    frames: &'a [[u32; 3]],
    mode: u32,
}

impl<'a> Stopped<'a> {
    fn new(mode: u32, fp: u32, frames: &'a [[u32; 3]]) -> Self {
        let mut saved = [0xee; SAVED_BYTES];
        for (offset, value) in [
            (0, (mode << 22) | 0x3f),
            (4, 0x1234_5678),
            (12, BASE),
            (36, fp),
        ] {
            saved[offset..][..4].copy_from_slice(&u32::to_be_bytes(value));
        }
        Self {
            saved,
            frames,
            mode,
        }
    }

    fn read(&self, address: u32) -> Option<[u8; 8]> {
        let [_, return_address, link] = *self.frames.iter().find(|frame| frame[0] == address)?;
        Some(((u64::from(return_address) << 32) | u64::from(link)).to_be_bytes())
    }
}

impl Exception for Stopped<'_> {
    fn saved(&self) -> &[u8; SAVED_BYTES] {
        &self.saved
    }

    fn kernel_stack(&self) -> u32 {
        BASE
    }

    fn read_kernel(&self, address: u32) -> Option<[u8; 8]> {
        self.read(address).filter(|_| self.mode != USER)
    }

    fn read_user(&self, address: u32) -> Option<[u8; 8]> {
        self.read(address).filter(|_| self.mode == USER)
    }
}

/// Whether a walk from `fp` finds `callers` and then ends as `end`. The depth limit is 3.
fn walks(
    mode: u32,
    fp: u32,
    frames: &[[u32; 3]],
    callers: &[u64],
    end: Result<(), StackEnd>,
) -> bool {
    let (mut found, mut len) = ([0; 3], 0);
    let ended = Registers(&Stopped::new(mode, fp, frames)).walk(|address| {
        *found.get_mut(len).ok_or(DepthLimit)? = address.0;
        len += 1;
        Ok(())
    });
    (&found[..len], ended) == (callers, end)
}

const A: u32 = BASE + 0x10;
const B: u32 = BASE + 0x24;
const C: u32 = BASE + 0x100;

#[kunit_tests(oprofile_avr32)]
mod tests {
    use super::*;

    #[test]
    fn every_mode_but_0_is_the_kernel() {
        for mode in 0..8 {
            let place = Registers(&Stopped::new(mode, 0, &[])).pc();
            assert!(matches!(
                (mode, place),
                (0, Pc::User(RuntimeAddress(0x1234_5678)))
                    | (1.., Pc::Kernel(RuntimeAddress(0x1234_5678)))
            ));
        }
    }

    #[test]
    fn a_good_chain_is_whole_in_both_modes() {
        let frames = [[A, 0x1001, B], [B, 0x2002, C], [C, 0x9000_3003, 0]];
        for mode in [USER, SUPERVISOR] {
            assert!(walks(
                mode,
                A,
                &frames,
                &[0x1001, 0x2002, 0x9000_3003],
                Ok(())
            ));
        }
    }

    #[test]
    fn a_broken_chain_keeps_the_frames_before_the_break() {
        for mode in [USER, SUPERVISOR] {
            assert!(walks(mode, 0, &[], &[], Err(BadPointer)));
            assert!(walks(mode, A, &[[A, 1, B], [B, 2, A]], &[1, 2], Err(Loop)));
            assert!(walks(
                mode,
                A,
                &[[A, 1, B + 2], [B + 2, 2, 0]],
                &[1],
                Err(BadPointer)
            ));
            let deep = [[A, 1, B], [B, 2, C], [C, 3, C + 8], [C + 8, 4, 0]];
            assert!(walks(mode, A, &deep, &[1, 2, 3], Err(DepthLimit)));
        }
        assert!(walks(USER, A, &[[A, 1, B]], &[1], Err(Unreadable)));
    }

    #[test]
    fn a_kernel_frame_lies_wholly_within_its_stack() {
        let ending_at = |last| [[A, 1, last], [last, 2, 0]];
        assert!(walks(
            SUPERVISOR,
            A,
            &ending_at(BASE + 8184),
            &[1, 2],
            Ok(())
        ));
        assert!(walks(
            SUPERVISOR,
            A,
            &ending_at(BASE + 8188),
            &[1],
            Err(BadPointer)
        ));
        assert!(walks(USER, A, &ending_at(BASE + 8188), &[1, 2], Ok(())));
        assert!(walks(
            SUPERVISOR,
            BASE,
            &[[BASE, 1, 0]],
            &[],
            Err(BadPointer)
        ));
    }

    #[test]
    fn counters_that_are_in_use_are_left_alone() -> Result {
        let model = Arc::new(Model::default(), GFP_KERNEL)?;
        let sources = sources(model.clone())?;
        model.write(Register::Pccnt, 77);
        model.write(Register::Pccr, 0x11);
        assert_eq!(sources[0].setup(), Err(EBUSY));
        assert_eq!(
            [Register::Pccnt, Register::Pccr].map(|it| model.read(it)),
            [77, 0x11]
        );
        model.write(Register::Pccr, 0x10);
        sources[0].setup()?;
        assert_eq!(
            [Register::Pccnt, Register::Pccr].map(|it| model.read(it)),
            [0, 0]
        );
        Ok(())
    }
}
