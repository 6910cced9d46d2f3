// SPDX-License-Identifier: GPL-2.0

//! Follows a chain of frame pointers, for every architecture.
//!
//! A function that keeps a frame pointer saves its caller's frame pointer next to its return
//! address. The supported architectures differ only in the size and the order of those two words,
//! so a port describes them with a [`Layout`] and calls [`Layout::walk`].

use crate::abi::{RuntimeAddress, StackEnd};

/// What a frame pointer points at: two words, the caller's frame pointer and a return address.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    /// Whether words have 64 bits rather than 32.
    pub(crate) wide: bool,
    pub(crate) big_endian: bool,
    pub(crate) return_address_first: bool,
}

/// Where frames are read from. Both functions return the bytes as they lie in memory, or `None` if
/// they cannot be read.
pub(crate) trait Memory {
    fn read_8(&mut self, address: u64) -> Option<[u8; 8]>;
    fn read_16(&mut self, address: u64) -> Option<[[u8; 8]; 2]>;
}

impl Layout {
    #[inline(always)]
    fn word_size(self) -> u64 {
        if self.wide {
            8
        } else {
            4
        }
    }

    /// Reads the caller's frame pointer and the return address from the frame at `frame`.
    #[inline(always)]
    fn read(self, memory: &mut impl Memory, frame: u64) -> Option<(u64, u64)> {
        let [first, second] = match (self.wide, self.big_endian) {
            (true, false) => memory.read_16(frame)?.map(u64::from_le_bytes),
            (true, true) => memory.read_16(frame)?.map(u64::from_be_bytes),
            (false, big_endian) => {
                let [a, b, c, d, e, f, g, h] = memory.read_8(frame)?;
                let word = if big_endian {
                    u32::from_be_bytes
                } else {
                    u32::from_le_bytes
                };
                [word([a, b, c, d]).into(), word([e, f, g, h]).into()]
            }
        };
        Some(if self.return_address_first {
            (second, first)
        } else {
            (first, second)
        })
    }

    /// Whether this is the layout of the kernel's own architecture.
    #[inline(always)]
    pub(crate) fn is_native(self) -> bool {
        self.wide && self.big_endian == cfg!(target_endian = "big") && !self.return_address_first
    }

    /// Gives `caller` each return address from `frame` outwards. A return address or a frame
    /// pointer of 0 ends the chain, and any other end is returned as an error.
    ///
    /// The first frame must not lie below `stack_pointer`, and each further one must lie above
    /// the last, so the walk ends whatever the memory holds. `caller` enforces the depth limit.
    #[inline(always)]
    #[allow(dead_code)] // Only an architecture that reads memory in its own way needs this.
    pub(crate) fn walk(
        self,
        memory: &mut impl Memory,
        stack_pointer: u64,
        mut frame: u64,
        mut caller: impl FnMut(RuntimeAddress) -> Result<(), StackEnd>,
    ) -> Result<(), StackEnd> {
        while let Some(next) = self.step(memory, stack_pointer, frame, &mut caller)? {
            frame = next;
        }
        Ok(())
    }

    /// Takes one step of [`Self::walk`], and returns the next frame unless the chain has ended.
    #[inline(always)]
    pub(crate) fn step(
        self,
        memory: &mut impl Memory,
        stack_pointer: u64,
        frame: u64,
        caller: impl FnOnce(RuntimeAddress) -> Result<(), StackEnd>,
    ) -> Result<Option<u64>, StackEnd> {
        if frame == 0 || frame < stack_pointer || frame % self.word_size() != 0 {
            return Err(StackEnd::BadPointer);
        }
        let (next, return_address) = self.read(memory, frame).ok_or(StackEnd::Unreadable)?;
        if return_address == 0 {
            return Ok(None);
        }
        caller(RuntimeAddress(return_address))?;
        match next {
            _ if next > frame => Ok(Some(next)),
            0 => Ok(None),
            _ if next < stack_pointer => Err(StackEnd::BadPointer),
            _ => Err(StackEnd::Loop),
        }
    }
}
