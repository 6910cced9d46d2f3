// SPDX-License-Identifier: GPL-2.0

//! The files `stream` and `buffer`, from which samples are read.
//!
//! They differ only in their encoder. Opening either begins a session, and its ioctls give the
//! reader access to the files behind the cookies.

use crate::abi::{ioctl, Cookie};
use crate::control::driver::{Driver, Open};
use crate::ffi;
use crate::sys::compat;
use crate::sys::machine;
use crate::sys::node::Node;
use crate::worker::cookies::{Cookies, LiveCookie};
use crate::worker::NewEncoder;
use kernel::fs::file::{flags::O_NONBLOCK, File, LocalFile, Offset};
use kernel::prelude::*;
use kernel::sync::poll::PollTable;
use kernel::sync::Arc;
use kernel::uaccess::{UserSlice, UserSliceWriter};

// The tools take these numbers from `abi`, and C programs from the UAPI header.
static_assert!(ioctl::OPEN_COOKIE == ffi::OPROFILE_REQUEST_OPEN_COOKIE);
static_assert!(ioctl::CHECK_COOKIE == ffi::OPROFILE_REQUEST_CHECK_COOKIE);
static_assert!(ioctl::RELEASE_COOKIE == ffi::OPROFILE_REQUEST_RELEASE_COOKIE);
static_assert!(ioctl::LOAD_TABLE == ffi::OPROFILE_REQUEST_LOAD_TABLE);
static_assert!(ioctl::LOCATE_COOKIE == ffi::OPROFILE_REQUEST_LOCATE_COOKIE);
static_assert!(ioctl::FORGET_COOKIES == ffi::OPROFILE_REQUEST_FORGET_COOKIES);
static_assert!(ioctl::ADD_PROBE == ffi::OPROFILE_REQUEST_ADD_PROBE);
static_assert!(ioctl::ADD_SCOPE == ffi::OPROFILE_REQUEST_ADD_SCOPE);

pub(super) struct Stream(pub(super) Arc<Driver>, pub(super) NewEncoder);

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
        u32::from(open.session.poll(file, table)) * (ffi::POLLIN | ffi::POLLRDNORM)
    }

    fn ioctl(&self, open: &Open, request: u32, argument: usize) -> Result<isize> {
        // Opening a file and dropping a path can block, so both happen outside the session's lock.
        let number = u32::try_from(argument).map(Cookie).map_err(|_| ENOENT);
        let files = &open.session.files;
        let path = || files.get(number?).ok_or(ENOENT);
        let unchanged_path = || -> Result<_> {
            let (number, path) = (number?, path()?);
            let sampled = |cookies: &mut Cookies| cookies.get(number).map(LiveCookie::version);
            let sampled = open.session.with_cookies(sampled).ok_or(ENOENT)?;
            let is_same = sampled.is_some_and(|sampled| sampled.same_contents(&path.version()));
            is_same
                .then_some(path)
                .ok_or_else(|| compat::error(ffi::ESTALE))
        };
        match request {
            ioctl::OPEN_COOKIE => Ok(unchanged_path()?.open()? as isize),
            ioctl::LOCATE_COOKIE => Ok(path()?.locate()? as isize),
            ioctl::CHECK_COOKIE => unchanged_path().map(|_| 0),
            ioctl::RELEASE_COOKIE => {
                let number = number?;
                let cookie = open.session.with_cookies(|cookies| cookies.release(number));
                cookie.ok_or(ENOENT)?;
                files.release(number);
                Ok(0)
            }
            ioctl::FORGET_COOKIES => {
                let numbers = read_cookies(UserPtr::from_addr(argument))?;
                let cache = open.session.with_cookies(|cookies| cookies.cache().clone());
                cache.forget_if(|cookie| numbers.binary_search(&cookie.0).is_ok());
                Ok(0)
            }
            ioctl::LOAD_TABLE => {
                let tables = open.session.tables.as_ref().ok_or(EINVAL)?;
                tables.load(UserPtr::from_addr(argument)).map(|()| 0)
            }
            ioctl::TRUST_FRAMES => {
                let tables = open.session.tables.as_ref().ok_or(EINVAL)?;
                tables.trust(UserPtr::from_addr(argument)).map(|()| 0)
            }
            ioctl::ADD_SCOPE => {
                let words = UserSlice::new(UserPtr::from_addr(argument), size_of::<[u64; 2]>());
                let [kind, id] = words.reader().read::<[u64; 2]>()?;
                self.0.add_scope(kind, id).map(|()| 0)
            }
            _ => self.0.ask_sources(request, UserPtr::from_addr(argument)),
        }
    }
}

/// Reads the argument of [`ioctl::FORGET_COOKIES`].
fn read_cookies(address: UserPtr) -> Result<KVVec<u32>> {
    let mut reader = UserSlice::new(address, 4 * (1 + ioctl::MAX_FORGOTTEN)).reader();
    let count = reader.read::<u32>()? as usize;
    if count > ioctl::MAX_FORGOTTEN {
        return Err(EINVAL);
    }
    let mut numbers = KVVec::with_capacity(count, GFP_KERNEL)?;
    for _ in 0..count {
        numbers.push(reader.read::<u32>()?, GFP_KERNEL)?;
    }
    numbers.is_sorted().then_some(numbers).ok_or(EINVAL)
}
