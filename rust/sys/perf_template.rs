// SPDX-License-Identifier: GPL-2.0

//! A software event or a tracepoint that user space has opened, as the model for counters of our own.
//!
//! A tracepoint's filter can be set only through a descriptor, which a counter in the kernel does not have.
//! So user space opens the event and sets the filter, and we apply that filter to the hits of our counters.

use super::perf::{Overflow, Request};
use crate::ffi;
use core::ptr::NonNull;
use kernel::fs::File;
use kernel::prelude::*;
use kernel::sync::aref::ARef;

/// # Invariants
///
/// `_file` is a perf event, `request` counts the same thing, and `filter` is the filter of that event.
pub(crate) struct Template {
    request: Request,
    filter: Option<NonNull<ffi::event_filter>>,
    _file: ARef<File>,
}

// SAFETY: The filter is never written, and is freed only with the event, which any thread may release.
unsafe impl Send for Template {}
// SAFETY: The tracing core evaluates a filter on all CPUs at once, and so may we.
unsafe impl Sync for Template {}

impl Template {
    /// Fails with `EBADF` unless `file` is a perf event, and with `EINVAL` unless that is a tracepoint or a
    /// software event other than a clock.
    pub(crate) fn new(file: ARef<File>) -> Result<Self> {
        // SAFETY: We hold a reference to the file.
        let event = NonNull::new(unsafe { ffi::oprofile_file_perf_event(file.as_ptr()) });
        let event = event.ok_or(EBADF)?.as_ptr();
        // SAFETY: The file keeps its event alive. Of its attributes only the period changes, and that is
        // not read. A filter is set at most once, and completely before its pointer is.
        let (pmu, config, exclude_user, exclude_kernel, filter) = unsafe {
            let attr = ffi::oprofile_perf_attr(event);
            (
                (*attr).type_,
                (*attr).config,
                (*attr).exclude_user() != 0,
                (*attr).exclude_kernel() != 0,
                NonNull::new(ffi::oprofile_perf_filter(event)),
            )
        };
        let clocks = ..ffi::perf_sw_ids_PERF_COUNT_SW_PAGE_FAULTS.into();
        match pmu {
            ffi::perf_type_id_PERF_TYPE_TRACEPOINT => {}
            ffi::perf_type_id_PERF_TYPE_SOFTWARE if !clocks.contains(&config) => {}
            _ => return Err(EINVAL),
        }
        let request = Request {
            pmu,
            config,
            period: 1,
            exclude_user,
            exclude_kernel,
            exclude_guest: false,
            raw: filter.is_some(),
        };
        // INVARIANT: All three come from the one event.
        Ok(Self {
            request,
            filter,
            _file: file,
        })
    }

    /// The request for a counter that overflows at each hit.
    pub(crate) fn request(&self) -> &Request {
        &self.request
    }

    /// Whether `overflow` is a hit of this event that passes its filter.
    pub(crate) fn admits(&self, overflow: &Overflow<'_>) -> bool {
        self.filter.is_none_or(|filter| {
            let record = overflow.record_of((self.request.pmu, self.request.config));
            // SAFETY: By the invariant the filter is alive, and was made for the tracepoint that has
            // written this record. An overflow is handled with preemption off, as the function requires.
            record.is_some_and(|it| unsafe { ffi::oprofile_filter_matches(filter.as_ptr(), it) })
        })
    }
}
