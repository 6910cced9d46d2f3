// SPDX-License-Identifier: GPL-2.0

//! The small text files of oprofilefs, with the syntax that classic clients rely on.

use crate::control::driver::Driver;
use crate::sys::machine;
use crate::sys::node::Node;
use kernel::fs::file::{LocalFile, Offset};
use kernel::prelude::*;
use kernel::str::CString;
use kernel::sync::Arc;
use kernel::uaccess::{UserSliceReader, UserSliceWriter};

/// The longest write that is accepted, in bytes.
const MAX_WRITE: usize = 49;

/// The value behind a [`Number`] file. It is read-only unless it implements `set`.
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

/// Demands `CAP_SYS_ADMIN` of a writer. The mode bits alone would let in a container's root user.
pub(super) fn check_open(writing: bool) -> Result {
    if writing {
        machine::require_admin()?;
    }
    Ok(())
}

/// A file that holds one decimal number.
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

/// A file that holds a fixed name. It has no newline, because classic clients compare it whole.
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

/// The file `dump`. Any write to it empties the rings and wakes the reader.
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
