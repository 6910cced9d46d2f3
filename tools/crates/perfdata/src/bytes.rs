// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads and writes the little-endian fields of perf's structures.

use crate::Task;
use oxprof_abi::RuntimeAddress;
use oxprof_profile::ByteSlice;

/// A cursor that takes fields from the front of a slice. A method returns `None` if too few bytes
/// are left, so a parser built on `?` cannot read past the end of a damaged record.
#[derive(Clone, Copy)]
pub(crate) struct Bytes<'a>(pub &'a [u8]);

impl<'a> Bytes<'a> {
    /// A cursor at `offset` in `bytes`. It is empty if `offset` is past the end.
    #[inline]
    pub fn at(bytes: &'a [u8], offset: usize) -> Self {
        Self(bytes.get(offset..).unwrap_or_default())
    }

    #[inline]
    pub fn take(&mut self, size: u64) -> Option<&'a [u8]> {
        let (taken, rest) = self.0.split_at_checked(usize::try_from(size).ok()?)?;
        self.0 = rest;
        Some(taken)
    }

    /// Passes over `size` bytes, and returns the cursor so that the next field can be read.
    #[inline]
    pub fn skip(&mut self, size: u64) -> Option<&mut Self> {
        self.take(size).map(|_| self)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (&taken, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(taken)
    }

    #[inline]
    pub fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_le_bytes)
    }

    #[inline]
    pub fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    #[inline]
    pub fn address(&mut self) -> Option<RuntimeAddress> {
        self.u64().map(RuntimeAddress)
    }

    /// A process ID followed by a thread ID.
    #[inline]
    pub fn task(&mut self) -> Option<Task> {
        Some(Task::new(self.u32()?, self.u32()?))
    }

    /// Iterates over the remaining 64-bit words.
    #[inline]
    pub fn words(mut self) -> impl Iterator<Item = u64> + use<'a> {
        std::iter::from_fn(move || self.u64())
    }

    /// The text up to the next NUL.
    pub fn text(self) -> &'a [u8] {
        &self.0[..self.0.find_byte(0).unwrap_or(self.0.len())]
    }

    /// A string as the features store it: a 32-bit size, and then that many bytes of text and
    /// padding.
    pub fn counted_text(&mut self) -> Option<&'a [u8]> {
        let size = self.u32()?;
        Some(Self(self.take(size.into())?).text())
    }
}

/// Appends `words` to `bytes`.
#[inline]
pub(crate) fn put(bytes: &mut Vec<u8>, words: impl IntoIterator<Item = u64>) {
    for word in words {
        bytes.extend_from_slice(&word.to_le_bytes());
    }
}
