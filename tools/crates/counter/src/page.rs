// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads a perf event through the page that the kernel maps for it.
//!
//! The page says which hardware register holds the count at present, and what to add to that
//! register. A sequence lock protects those fields. The kernel writes them only on the CPU where
//! the counted thread runs, between two of that thread's instructions, so the lock needs compiler
//! barriers and no others.

use crate::cpu;
use perf_event_open_sys::bindings::{self as perf, perf_event_attr, perf_event_mmap_page};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

/// How long an event has been enabled and how much of that it has counted, in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    /// The time for which the event was enabled, as of its last move onto or off the hardware.
    pub enabled: u64,
    /// The part of that time for which the event was on the hardware.
    pub running: u64,
}

/// A mapped event. The mapping keeps the event alive.
///
/// # Invariants
///
/// `start` is a readable mapping of `length` bytes that begins with the event's page.
pub(crate) struct Page {
    start: *const perf_event_mmap_page,
    length: usize,
}

/// Reads a field that the kernel may be changing.
macro_rules! field {
    ($page:expr, $($field:ident).+) => {
        // SAFETY: The page is readable by the invariant of `Page`, and any bits are a valid
        // integer.
        unsafe { (&raw const (*$page.start).$($field).+).read_volatile() }
    };
}

impl Page {
    /// Opens a hardware event that counts the calling thread in user mode.
    pub fn hardware(kind: u32, config: u64) -> Result<Self, Errno> {
        let mut attributes = perf_event_attr {
            type_: kind,
            config,
            ..Default::default()
        };
        attributes.__bindgen_anon_3.config1 = cpu::USER_READS;
        attributes.set_exclude_kernel(1);
        attributes.set_exclude_hv(1);
        Self::open(attributes, 1)
    }

    /// Opens a software event, for each occurrence of which the kernel writes an empty sample.
    ///
    /// A software event has no register, but the head of its ring advances by one record header for
    /// each occurrence, so the head serves as the count. The ring is mapped read-only, which makes
    /// the kernel overwrite old samples instead of stopping.
    pub fn software(config: u64) -> Result<Self, Errno> {
        let type_ = perf::PERF_TYPE_SOFTWARE;
        let mut attributes = perf_event_attr {
            type_,
            config,
            ..Default::default()
        };
        attributes.__bindgen_anon_1.sample_period = 1;
        Self::open(attributes, 2)
    }

    fn open(mut attributes: perf_event_attr, pages: usize) -> Result<Self, Errno> {
        attributes.size = size_of::<perf_event_attr>() as u32;
        let flags = perf::PERF_FLAG_FD_CLOEXEC.into();
        // SAFETY: `attributes` is a whole `perf_event_attr`, and its `size` has just been set to
        // match.
        let fd = unsafe { perf_event_open_sys::perf_event_open(&mut attributes, 0, -1, -1, flags) };
        if fd < 0 {
            let error = std::io::Error::last_os_error();
            return Err(Errno::from_io_error(&error).unwrap_or(Errno::INVAL));
        }
        // SAFETY: The call has just returned this descriptor, so nothing else owns it.
        let fd = unsafe { OwnedFd::from_raw_fd(fd) };
        let length = pages * rustix::param::page_size();
        let (anywhere, access) = (std::ptr::null_mut(), ProtFlags::READ);
        // SAFETY: With a null address the kernel picks a free range, so no memory is replaced.
        let start = unsafe { mmap(anywhere, length, access, MapFlags::SHARED, fd, 0) }?.cast();
        // INVARIANT: The event's pages were mapped just above.
        Ok(Self { start, length })
    }

    /// Whether [`Self::count`] can see the register.
    pub fn allows_user_reads(&self) -> bool {
        const CAP_USER_RDPMC: u64 = 1 << 2;
        field!(self, __bindgen_anon_1.capabilities) & CAP_USER_RDPMC != 0
    }

    /// The count of a hardware event. It stands still while other events have the hardware.
    #[inline]
    pub fn count(&self) -> u64 {
        // SAFETY: `count_with` passes only a number that this page has offered.
        self.count_with(|number| unsafe { cpu::register(number) })
    }

    /// Computes the count, with `register` to read the hardware. Tests pass a model of the
    /// hardware.
    #[inline]
    fn count_with(&self, mut register: impl FnMut(u32) -> u64) -> u64 {
        self.consistent(|| {
            let offset = field!(self, offset);
            let Some(number) = field!(self, index).checked_sub(1) else {
                return offset as u64;
            };
            let unused = 64u32.wrapping_sub(field!(self, pmc_width).into());
            let value = (register(number) as i64)
                .wrapping_shl(unused)
                .wrapping_shr(unused);
            offset.wrapping_add(value) as u64
        })
    }

    /// How long a hardware event has been enabled, and how long it has counted.
    #[inline(never)]
    pub fn share(&self) -> Share {
        self.consistent(|| Share {
            enabled: field!(self, time_enabled),
            running: field!(self, time_running),
        })
    }

    /// The count of a software event.
    #[inline]
    pub fn records(&self) -> u64 {
        field!(self, data_head) / size_of::<perf::perf_event_header>() as u64
    }

    /// Repeats `read` until the kernel has left the page alone for the whole of it.
    #[inline]
    fn consistent<T>(&self, mut read: impl FnMut() -> T) -> T {
        loop {
            let sequence = field!(self, lock);
            compiler_fence(SeqCst);
            let value = read();
            compiler_fence(SeqCst);
            if field!(self, lock) == sequence {
                return value;
            }
        }
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        // SAFETY: By the invariant this is the whole mapping, and no reference into it is ever
        // handed out.
        let _ = unsafe { munmap(self.start.cast_mut().cast(), self.length) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::cell::Cell;
    use std::mem::ManuallyDrop;

    /// A page in ordinary memory, with the test in the kernel's part.
    struct Model(Cell<perf_event_mmap_page>);

    impl Model {
        fn new(index: u32, offset: i64, pmc_width: u16) -> Self {
            Self(Cell::new(perf_event_mmap_page {
                index,
                offset,
                pmc_width,
                ..Default::default()
            }))
        }

        fn count(&self, register: impl FnMut(u32) -> u64) -> u64 {
            ManuallyDrop::new(Page {
                start: self.0.as_ptr(),
                length: 0,
            })
            .count_with(register)
        }
    }

    #[test]
    fn the_register_is_a_signed_number_of_the_stated_width() {
        assert_eq!(Model::new(1, 1000, 48).count(|_| 0xffff_ffff_fffe), 998);
        assert_eq!(Model::new(1, 1000, 32).count(|_| 0xabcd_0000_0007), 1007);
        assert_eq!(Model::new(1, 1000, 64).count(|_| 1 << 50), (1 << 50) + 1000);
    }

    #[test]
    fn an_event_that_is_off_the_hardware_reads_no_register() {
        assert_eq!(Model::new(0, 77, 48).count(|_| unreachable!()), 77);
    }

    #[test]
    fn a_move_to_another_register_in_mid_read_is_noticed() {
        let model = Model::new(1, 100, 48);
        let count = model.count(|number| match number {
            0 => {
                model.0.set(perf_event_mmap_page {
                    lock: 2,
                    index: 4,
                    offset: 500,
                    ..model.0.get()
                });
                123_456
            }
            _ => number.into(),
        });
        assert_eq!(count, 503);
    }
}
