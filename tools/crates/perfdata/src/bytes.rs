// SPDX-License-Identifier: MIT OR Apache-2.0

//! Takes little-endian fields from the front of a slice. Each gives `None` past its end.

use oxprof_profile::ByteSlice;

#[derive(Clone, Copy)]
pub(crate) struct Bytes<'a>(pub &'a [u8]);

impl<'a> Bytes<'a> {
    /// `bytes` from `offset` on, or nothing.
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

    /// Every word that is left.
    #[inline]
    pub fn words(mut self) -> impl Iterator<Item = u64> + use<'a> {
        std::iter::from_fn(move || self.u64())
    }

    /// The text up to the next NUL.
    pub fn text(self) -> &'a [u8] {
        &self.0[..self.0.find_byte(0).unwrap_or(self.0.len())]
    }

    /// Text that is preceded by its padded length.
    pub fn counted_text(&mut self) -> Option<&'a [u8]> {
        let size = self.u32()?;
        Some(Self(self.take(size.into())?).text())
    }
}
