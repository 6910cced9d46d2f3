// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads the fields of a jitdump record, which are unaligned and in the machine's byte order.

use oxprof_profile::ByteSlice;

/// The unread part of a record. Each method takes fields from the front, and returns `None` if the
/// record ends first.
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (field, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*field)
    }

    pub fn u32s<const N: usize>(&mut self) -> Option<[u32; N]> {
        let mut values = [0; N];
        for value in &mut values {
            *value = u32::from_ne_bytes(self.bytes()?);
        }
        Some(values)
    }

    pub fn u64s<const N: usize>(&mut self) -> Option<[u64; N]> {
        let mut values = [0; N];
        for value in &mut values {
            *value = u64::from_ne_bytes(self.bytes()?);
        }
        Some(values)
    }

    /// Takes a NUL-terminated string, and returns it without the NUL.
    pub fn text(&mut self) -> Option<&'a [u8]> {
        let (text, rest) = self.0.split_at(self.0.find_byte(0)?);
        self.0 = &rest[1..];
        Some(text)
    }
}
