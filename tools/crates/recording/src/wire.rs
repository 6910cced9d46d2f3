// SPDX-License-Identifier: MIT OR Apache-2.0

//! The encoding of numbers, texts and lists within a section. A [`Column`] writes them, and a
//! [`Cursor`] reads them.

use anyhow::{Context, Result, bail, ensure};
use oxprof_profile::{Allowance, BString};

/// The longest text that is stored whole. Linux has the same limit for one argument of a command.
const MAX_TEXT_BYTES: usize = 128 << 10;
/// The most bytes that the texts of one list may take. Linux limits a command line to 6 MiB. A
/// chunk holds at most two lists of this size, and so stays well within its own limit.
pub const MAX_LIST_BYTES: usize = 8 << 20;

/// Returns an upper bound on the bytes that [`Column::text`] appends for `text`.
pub fn text_bytes(text: impl AsRef<[u8]>) -> usize {
    text.as_ref().len().min(MAX_TEXT_BYTES) + 3
}

/// A buffer to which encoded values are appended.
#[derive(Default)]
pub struct Column(pub Vec<u8>);

impl Column {
    /// Appends an unsigned LEB128 number.
    #[inline(always)]
    pub fn number(&mut self, number: impl Into<u64>) {
        match number.into() {
            number @ ..0x80 => self.0.push(number as u8),
            number @ ..0x4000 => self
                .0
                .extend_from_slice(&[number as u8 | 0x80, (number >> 7) as u8]),
            number @ ..0x20_0000 => self.0.extend_from_slice(&[
                number as u8 | 0x80,
                (number >> 7) as u8 | 0x80,
                (number >> 14) as u8,
            ]),
            number => self.long_number(number),
        }
    }

    #[inline(never)]
    fn long_number(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.0.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.0.push(number as u8);
    }

    /// Appends the result of a wrapping subtraction in zigzag encoding, so that small negative
    /// differences are as short as small positive ones.
    #[inline(always)]
    pub fn difference(&mut self, difference: u64) {
        self.number((difference << 1) ^ ((difference as i64 >> 63) as u64));
    }

    pub fn count(&mut self, count: usize) {
        self.number(count as u64);
    }

    /// Appends 0 for `None`, or else the number plus 1.
    pub fn optional(&mut self, number: Option<u32>) {
        self.number(number.map_or(0, |number| u64::from(number) + 1));
    }

    /// Appends a length and that many bytes.
    pub fn bytes(&mut self, bytes: &[u8]) {
        self.count(bytes.len());
        self.0.extend_from_slice(bytes);
    }

    /// Appends a text, which is cut to [`MAX_TEXT_BYTES`] if it is longer. A cut text ends in a
    /// mark with the checksum of the whole, so that names which begin alike stay distinct.
    pub fn text(&mut self, text: impl AsRef<[u8]>) {
        let text = text.as_ref();
        if text.len() <= MAX_TEXT_BYTES {
            return self.bytes(text);
        }
        let mark = format!("[cut:{:08x}]", crc32fast::hash(text));
        self.bytes(&[&text[..MAX_TEXT_BYTES - mark.len()], mark.as_bytes()].concat());
    }

    /// Appends a count and that many texts. One mark replaces all texts beyond [`MAX_LIST_BYTES`].
    pub fn texts(&mut self, texts: &[impl AsRef<[u8]>]) {
        let mut bytes = 0;
        let fitting = texts.iter().take_while(|text| {
            bytes += text_bytes(text);
            bytes <= MAX_LIST_BYTES
        });
        let (kept, rest) = texts.split_at(fitting.count());
        self.count(kept.len() + usize::from(!rest.is_empty()));
        kept.iter().for_each(|text| self.text(text));
        if !rest.is_empty() {
            self.text(format!("[cut:{} more]", rest.len()));
        }
    }
}

/// The unread part of a chunk, section or column. Each method decodes a value from the front, and
/// fails if the bytes end early or the value is out of range.
#[derive(Clone, Copy)]
pub struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn number(&mut self) -> Result<u64> {
        let mut number = 0;
        for (index, &byte) in self.0.iter().take(10).enumerate() {
            number |= u64::from(byte & 0x7f) << (7 * index);
            if byte < 0x80 {
                self.0 = &self.0[index + 1..];
                return Ok(number);
            }
        }
        bail!("a number does not end")
    }

    /// Reads a number that must fit in `T`.
    #[inline]
    pub fn small<T: TryFrom<u64>>(&mut self) -> Result<T> {
        narrow(self.number()?)
    }

    /// Reads what [`Column::difference`] wrote. The result is meant for a wrapping addition.
    #[inline]
    pub fn difference(&mut self) -> Result<u64> {
        let number = self.number()?;
        Ok((number >> 1) ^ (number & 1).wrapping_neg())
    }

    pub fn optional(&mut self) -> Result<Option<u32>> {
        self.number()?.checked_sub(1).map(narrow).transpose()
    }

    /// Reads an index, and returns the element of `values` at that index.
    pub fn choice<T: Copy>(&mut self, values: &[T]) -> Result<T> {
        let value = values.get(self.small::<usize>()?);
        value.copied().context("a code is unknown")
    }

    /// Reads a length and that many bytes.
    pub fn bytes(&mut self) -> Result<&'a [u8]> {
        let length = self.small()?;
        let parts = self.0.split_at_checked(length);
        let (bytes, rest) = parts.context("a text or column does not end")?;
        self.0 = rest;
        Ok(bytes)
    }

    pub fn text(&mut self) -> Result<BString> {
        Ok(self.bytes()?.into())
    }

    pub fn string(&mut self) -> Result<String> {
        Ok(String::from_utf8_lossy(self.bytes()?).into_owned())
    }

    /// Reads a count, and then calls `item` to read each element. The list is paid for from
    /// `allowance`.
    pub fn list<T>(
        &mut self,
        allowance: &mut Allowance,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let count: usize = self.small()?;
        // Each element takes at least a byte.
        ensure!(count <= self.0.len(), "a list does not end");
        allowance.spend(count * cost::<T>())?;
        let mut list = Vec::with_capacity(count);
        for _ in 0..count {
            list.push(item(self)?);
        }
        Ok(list)
    }

    /// Splits a section into its first `N` columns. Any further columns are ignored, so that later
    /// releases can add some.
    pub fn columns<const N: usize>(mut self) -> Result<[Self; N]> {
        let mut columns = [Self(&[]); N];
        for column in &mut columns {
            *column = Self(self.bytes()?);
        }
        Ok(columns)
    }
}

/// What a row or an element of type `T` is reckoned to take, apart from the bytes of its texts.
/// Twice its size covers the spare room of its table, and the heap's overhead for its texts.
pub const fn cost<T>() -> usize {
    2 * size_of::<T>()
}

#[inline]
fn narrow<T: TryFrom<u64>>(number: u64) -> Result<T> {
    T::try_from(number).ok().context("a number is too great")
}

/// Returns the index of `value` in `values`, for [`Cursor::choice`] to read. The order of `values`
/// is thus part of the file format.
pub fn code<T: PartialEq>(values: &[T], value: T) -> u64 {
    values.iter().take_while(|other| **other != value).count() as u64
}
