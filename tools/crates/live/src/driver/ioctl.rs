// SPDX-License-Identifier: MIT OR Apache-2.0

//! The requests on the driver's open stream, which choose what is sampled and reach the files behind
//! its cookies.

use crate::CookieFiles;
use nix::errno::Errno;
use oxprof_abi::{Cookie, Task, ioctl};
use oxprof_unwind::rule::Row;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};

/// The open file `stream` of oprofilefs. The driver is busy until this is closed.
pub struct StreamFile(pub File);

impl StreamFile {
    /// Makes one of the requests whose argument is a cookie.
    fn request(&self, request: u32, cookie: Cookie) -> io::Result<libc::c_int> {
        let (fd, cookie) = (self.0.as_raw_fd(), libc::c_ulong::from(cookie.0));
        // SAFETY: The driver takes the argument of these requests as a number, not as a pointer.
        let result = unsafe { libc::ioctl(fd, request as _, cookie) };
        Ok(Errno::result(result)?)
    }

    /// Adds to the tasks that are sampled. `kind` is one of [`oxprof_abi::scope`].
    pub fn add_scope(&self, kind: u64, id: u64) -> io::Result<()> {
        let (fd, words) = (self.0.as_raw_fd(), [kind, id]);
        // SAFETY: The driver only reads two words through the pointer.
        Errno::result(unsafe { libc::ioctl(fd, ioctl::ADD_SCOPE as _, words.as_ptr()) })?;
        Ok(())
    }

    /// Adds a probe with these words, as [`ioctl::ADD_PROBE`] has them, and returns its event number.
    pub fn add_probe(&self, words: [u64; 4]) -> io::Result<u8> {
        // SAFETY: The driver only reads: four words through the pointer, and a name through the last of them.
        let number =
            unsafe { libc::ioctl(self.0.as_raw_fd(), ioctl::ADD_PROBE as _, words.as_ptr()) };
        Ok(Errno::result(number)? as u8)
    }
}

impl CookieFiles for StreamFile {
    fn locate(&self, cookie: Cookie) -> io::Result<File> {
        let fd = self.request(ioctl::LOCATE_COOKIE, cookie)?;
        // SAFETY: This request returns a new descriptor, which nothing else owns.
        Ok(unsafe { File::from_raw_fd(fd) })
    }

    fn check(&self, cookie: Cookie) -> io::Result<()> {
        self.request(ioctl::CHECK_COOKIE, cookie).map(drop)
    }

    fn release(&self, cookie: Cookie) {
        // The request fails only if the driver has already let go of the file.
        let _ = self.request(ioctl::RELEASE_COOKIE, cookie);
    }

    fn forget(&self, cookies: &[Cookie]) -> io::Result<()> {
        for cookies in cookies.chunks(ioctl::MAX_FORGOTTEN) {
            let mut words = vec![cookies.len() as u32];
            words.extend(cookies.iter().map(|cookie| cookie.0));
            let (fd, request) = (self.0.as_raw_fd(), ioctl::FORGET_COOKIES);
            // SAFETY: The driver only reads through the pointer: the count, and that many cookies.
            Errno::result(unsafe { libc::ioctl(fd, request as _, words.as_ptr()) })?;
        }
        Ok(())
    }

    fn load_table(&self, cookie: Cookie, table: &[u8]) -> io::Result<()> {
        // Such a cookie is the pipeline's own, for code that the driver sees as anonymous.
        if cookie > Cookie::LAST {
            return Ok(());
        }
        let head: [u64; 2] = [cookie.0.into(), (table.len() / size_of::<Row>()) as u64];
        let request = [bytemuck::cast_slice(&head), table].concat();
        let fd = self.0.as_raw_fd();
        // SAFETY: The driver only reads through the pointer: the two words of the head, and then as
        // many rows as the head says. `request` holds those, and need not be aligned.
        Errno::result(unsafe { libc::ioctl(fd, ioctl::LOAD_TABLE as _, request.as_ptr()) })?;
        Ok(())
    }

    fn trust_frames(&self, task: &Task) {
        let words: [u64; 3] = [task.pid.into(), task.start_time, task.exec_count];
        // SAFETY: The driver only reads three words through the pointer. If it refuses, stacks go on
        // being copied, so the result is not needed.
        unsafe { libc::ioctl(self.0.as_raw_fd(), ioctl::TRUST_FRAMES as _, words.as_ptr()) };
    }
}
