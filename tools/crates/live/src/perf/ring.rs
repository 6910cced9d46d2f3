// SPDX-License-Identifier: MIT OR Apache-2.0

//! The ring buffer of a perf event, as `perf_event_open(2)` describes it under "MMAP layout".

use oxprof_perfdata::RawRecord;
use perf_event_open_sys::bindings::perf_event_mmap_page;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicU64, Ordering};

/// A mapping of a page of control fields, followed by `bytes` bytes of records.
///
/// The kernel adds records at the head, and never overwrites those between the tail and the head.
///
/// # Invariants
///
/// `page` points at a shared, writable mapping of a perf event, of one page and `bytes` more. `bytes`
/// is a power of two. Nothing else in this process uses the mapping.
pub struct Ring {
    page: NonNull<perf_event_mmap_page>,
    bytes: usize,
    /// Holds a record that wraps around the end of the ring.
    scratch: Vec<u8>,
}

// SAFETY: The mapping belongs to the process, and by the invariant to this value alone.
unsafe impl Send for Ring {}

impl Ring {
    /// Maps a ring of at least `bytes` bytes for `event`.
    pub fn new(event: BorrowedFd<'_>, bytes: usize) -> io::Result<Self> {
        let page_size = rustix::param::page_size();
        let bytes = bytes.max(page_size).next_power_of_two();
        let (access, length) = (ProtFlags::READ | ProtFlags::WRITE, page_size + bytes);
        // SAFETY: The kernel chooses the address, so no memory that is in use is replaced.
        let page = unsafe { mmap(null_mut(), length, access, MapFlags::SHARED, event, 0) }?;
        let page = NonNull::new(page.cast()).ok_or(io::ErrorKind::AddrNotAvailable)?;
        let scratch = Vec::new();
        // INVARIANT: The mapping has just been made with this size.
        Ok(Self {
            page,
            bytes,
            scratch,
        })
    }

    fn head_and_tail(&self) -> (&AtomicU64, &AtomicU64) {
        let page = self.page.as_ptr();
        // SAFETY: By the invariant the page is mapped for as long as `self` lives. Both fields are
        // aligned words, which the kernel accesses atomically.
        unsafe {
            let (head, tail) = (&raw mut (*page).data_head, &raw mut (*page).data_tail);
            (AtomicU64::from_ptr(head), AtomicU64::from_ptr(tail))
        }
    }

    /// The `length` bytes from `position`, in two parts if they wrap.
    ///
    /// # Safety
    ///
    /// The bytes must lie between the tail and the head for as long as the result lives.
    unsafe fn parts<'a>(&self, position: u64, length: usize) -> [&'a [u8]; 2] {
        let offset = position as usize & (self.bytes - 1);
        let first = length.min(self.bytes - offset);
        // SAFETY: Both ranges are inside the data, which follows the page, because no more than
        // `bytes` lie between the tail and the head. The kernel does not write there.
        unsafe {
            let data = self
                .page
                .as_ptr()
                .cast::<u8>()
                .add(rustix::param::page_size());
            [(offset, first), (0, length - first)]
                .map(|(offset, length)| std::slice::from_raw_parts(data.add(offset), length))
        }
    }

    /// Shows `visit` each record that the ring holds, and frees them. Returns the least room that the
    /// kernel can have had since the last call, in bytes.
    pub fn drain(&mut self, mut visit: impl FnMut(RawRecord<'_>)) -> usize {
        let (head, tail) = self.head_and_tail();
        let (end, start) = (head.load(Ordering::Acquire), tail.load(Ordering::Relaxed));
        let mut at = start;
        while end - at >= 8 {
            // SAFETY: A header is an aligned word before the head, and the tail moves only below.
            let [header, _] = unsafe { self.parts(at, 8) };
            let length = usize::from(u16::from_ne_bytes([header[6], header[7]]));
            if !(8..=end - at).contains(&(length as u64)) {
                break;
            }
            // SAFETY: The record has just been found to end before the head.
            let bytes = match unsafe { self.parts(at, length) } {
                [whole, []] => whole,
                [first, second] => {
                    first.clone_into(&mut self.scratch);
                    self.scratch.extend(second);
                    &self.scratch
                }
            };
            RawRecord::new(bytes).map(&mut visit);
            at += length as u64;
        }
        let (head, tail) = self.head_and_tail();
        tail.store(end, Ordering::SeqCst);
        self.bytes
            .saturating_sub((head.load(Ordering::SeqCst) - start) as usize)
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        let length = rustix::param::page_size() + self.bytes;
        // SAFETY: By the invariant this is the whole of our own mapping, which is not used again.
        let _ = unsafe { munmap(self.page.as_ptr().cast(), length) };
    }
}
