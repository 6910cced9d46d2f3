// SPDX-License-Identifier: GPL-2.0

//! The file `cookies`, which has a line for each live cookie with its number and its path.

use crate::abi::Cookie;
use crate::control::driver::Driver;
use crate::sys::machine;
use crate::sys::node::Node;
use crate::worker::cookies::LiveCookie;
use kernel::fs::file::{LocalFile, Offset};
use kernel::prelude::*;
use kernel::str::CString;
use kernel::sync::{new_mutex, Arc, Mutex};
use kernel::uaccess::UserSliceWriter;

pub(super) struct Listing(pub(super) Arc<Driver>);

/// The line that an open file has got to. The listing can be too large to keep in memory whole.
#[derive(Default)]
pub(super) struct Cursor {
    line: KVec<u8>,
    /// Where the line starts in the file.
    start: u64,
    /// The lowest cookie that comes after it.
    next: Cookie,
}

/// The line of a cookie. Its path is escaped as in `/proc/mounts`, so no name can forge a line.
pub(crate) fn line(Cookie(number): Cookie, cookie: &LiveCookie) -> Result<KVec<u8>> {
    let mut line = KVec::new();
    line.extend_from_slice(
        CString::try_from_fmt(fmt!("{number} "))?.to_bytes(),
        GFP_KERNEL,
    )?;
    let suffix: &[u8] = if cookie.deleted { b" (deleted)" } else { b"" };
    for &byte in [&cookie.name, suffix].into_iter().flatten() {
        let octal = [
            b'\\',
            b'0' + (byte >> 6),
            b'0' + ((byte >> 3) & 7),
            b'0' + (byte & 7),
        ];
        let text = if b" \t\n\\".contains(&byte) {
            &octal[..]
        } else {
            &[byte]
        };
        line.extend_from_slice(text, GFP_KERNEL)?;
    }
    line.push(b'\n', GFP_KERNEL)?;
    Ok(line)
}

#[vtable]
impl Node for Listing {
    type Open = Pin<KBox<Mutex<Cursor>>>;

    fn open(&self, _: bool) -> Result<Self::Open> {
        machine::require_profiler()?;
        KBox::pin_init(new_mutex!(Cursor::default()), GFP_KERNEL)
    }

    fn read(
        &self,
        cursor: Pin<&Mutex<Cursor>>,
        _: &LocalFile,
        to: &mut UserSliceWriter,
        offset: &mut Offset,
    ) -> Result<usize> {
        let Some(session) = self.0.session() else {
            return Ok(0);
        };
        let mut cursor = cursor.lock();
        let first = u64::try_from(*offset)?;
        if first == 0 || first < cursor.start {
            *cursor = Cursor::default();
        }
        let mut at = first;
        while !to.is_empty() {
            let end = cursor.start + cursor.line.len() as u64;
            if at < end {
                at += to.write_slice_partial(&cursor.line, (at - cursor.start) as usize)? as u64;
                continue;
            }
            let next = session.with_cookies(|cookies| {
                let (number, cookie) = cookies.first_from(cursor.next)?;
                Some((number, line(number, cookie)))
            });
            let Some((number, line)) = next else { break };
            *cursor = Cursor {
                line: line?,
                start: end,
                next: Cookie(number.0 + 1),
            };
        }
        *offset = at as Offset;
        Ok((at - first) as usize)
    }
}
