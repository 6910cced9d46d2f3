// SPDX-License-Identifier: GPL-2.0

//! `buffer` and `stream`.

use crate::abi::ioctl;
use crate::driver::{Driver, Open};
use crate::ffi;
use crate::sync::cookies::Cookie;
use crate::sync::Format;
use crate::sys::machine;
use crate::sys::node::Node;
use kernel::fs::file::{flags::O_NONBLOCK, File, LocalFile, Offset};
use kernel::prelude::*;
use kernel::sync::poll::PollTable;
use kernel::sync::Arc;
use kernel::uaccess::UserSliceWriter;

pub(super) struct Stream(pub(super) Arc<Driver>, pub(super) Format);

#[vtable]
impl Node for Stream {
    type Open = KBox<Open>;

    const STREAM: bool = true;

    fn open(&self, _: bool) -> Result<KBox<Open>> {
        machine::require_profiler()?;
        Ok(KBox::new(Driver::open(&self.0, self.1)?, GFP_KERNEL)?)
    }

    fn read(
        &self,
        open: &Open,
        file: &LocalFile,
        to: &mut UserSliceWriter,
        _: &mut Offset,
    ) -> Result<usize> {
        open.session.read(to, file.flags() & O_NONBLOCK == 0)
    }

    fn poll(&self, open: &Open, file: &File, table: &PollTable<'_>) -> u32 {
        match open.session.poll(file, table) {
            true => ffi::POLLIN | ffi::POLLRDNORM,
            false => 0,
        }
    }

    fn ioctl(&self, open: &Open, request: u32, argument: usize) -> Result<isize> {
        // Opening a file and letting go of one can block, so both happen outside the lock.
        let number = u32::try_from(argument).map_err(|_| ENOENT);
        let contents = || {
            let number = number?;
            open.session
                .with_cookies(|cookies| cookies.get(number).map(Cookie::contents))
                .ok_or(ENOENT)
        };
        match request {
            ioctl::OPEN_COOKIE => Ok(contents()?.open()? as isize),
            ioctl::CHECK_COOKIE => contents()?.check().map(|()| 0),
            ioctl::RELEASE_COOKIE => {
                let number = number?;
                let cookie = open.session.with_cookies(|cookies| cookies.release(number));
                cookie.map(|_| 0).ok_or(ENOENT)
            }
            ioctl::LOAD_TABLE => {
                let tables = open.session.tables.as_ref().ok_or(EINVAL)?;
                tables.load(UserPtr::from_addr(argument)).map(|()| 0)
            }
            _ => Err(ENOTTY),
        }
    }
}
