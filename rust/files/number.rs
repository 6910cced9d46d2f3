// SPDX-License-Identifier: GPL-2.0

//! The small text files, with the syntax that classic clients rely on.

use crate::driver::Driver;
use crate::sys::machine;
use crate::sys::node::Node;
use kernel::fs::file::{LocalFile, Offset};
use kernel::prelude::*;
use kernel::str::CString;
use kernel::sync::Arc;
use kernel::uaccess::{UserSliceReader, UserSliceWriter};

/// The longest write that is accepted, in bytes.
const MAX_WRITE: usize = 49;

/// What a number file shows.
pub(super) trait Value: Send + Sync + 'static {
    fn get(&self, driver: &Driver) -> u64;

    fn set(&self, _: &Driver, _: u64) -> Result {
        Err(EINVAL)
    }

    /// The file system has got a new superblock.
    fn mounted(&self) {}
}

/// The number at the start of `text`: decimal, hexadecimal after `0x`, or octal after `0`.
///
/// Anything after it is ignored, and no digits mean 0.
fn parse(text: &[u8]) -> Result<u64> {
    let (radix, digits) = match text {
        [b'0', b'x' | b'X', digits @ ..] => (16, digits),
        [b'0', digits @ ..] => (8, digits),
        digits => (10, digits),
    };
    let mut digits = digits
        .iter()
        .map_while(|&byte| char::from(byte).to_digit(radix));
    let number = digits.try_fold(0u64, |number, digit| {
        number.checked_mul(radix.into())?.checked_add(digit.into())
    });
    number.ok_or(EINVAL)
}

/// The mode bits alone would let in a root who has no power over the machine, as in a container.
fn check_open(writing: bool) -> Result {
    match writing {
        true => machine::require_admin(),
        false => Ok(()),
    }
}

pub(super) struct Number<T>(pub(super) Arc<Driver>, pub(super) T);

#[vtable]
impl<T: Value> Node for Number<T> {
    type Open = ();

    fn mounted(&self) {
        self.1.mounted();
    }

    fn open(&self, writing: bool) -> Result {
        check_open(writing)
    }

    fn read(
        &self,
        (): (),
        _: &LocalFile,
        to: &mut UserSliceWriter,
        offset: &mut Offset,
    ) -> Result<usize> {
        let text = CString::try_from_fmt(fmt!("{}\n", self.1.get(&self.0)))?;
        to.write_slice_file(text.to_bytes(), offset)
    }

    fn write(&self, from: &mut UserSliceReader, offset: Offset) -> Result {
        let mut text = [0; MAX_WRITE];
        let text = text
            .get_mut(..from.len())
            .filter(|_| offset == 0)
            .ok_or(EINVAL)?;
        if text.is_empty() {
            return Ok(());
        }
        from.read_slice(text)?;
        self.1.set(&self.0, parse(text)?)
    }
}

/// A name, without the newline at which classic clients would choke.
pub(super) struct Name(pub(super) &'static str);

#[vtable]
impl Node for Name {
    type Open = ();

    fn open(&self, writing: bool) -> Result {
        check_open(writing)
    }

    fn read(
        &self,
        (): (),
        _: &LocalFile,
        to: &mut UserSliceWriter,
        offset: &mut Offset,
    ) -> Result<usize> {
        to.write_slice_file(self.0.as_bytes(), offset)
    }
}

/// Any write drains the rings and wakes the reader.
pub(super) struct Dump(pub(super) Arc<Driver>);

#[vtable]
impl Node for Dump {
    type Open = ();

    fn open(&self, writing: bool) -> Result {
        check_open(writing)
    }

    fn write(&self, _: &mut UserSliceReader, _: Offset) -> Result {
        if let Some(session) = self.0.session() {
            session.dump();
        }
        Ok(())
    }
}
