// SPDX-License-Identifier: MIT OR Apache-2.0

//! One open perf event.

use crate::EventSpec;
use crate::probes::Tracefs;
use nix::errno::Errno;
use perf_event_open_sys::bindings::*;
use perf_event_open_sys::{ioctls, perf_event_open};
use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

pub struct Event(OwnedFd);

/// The tasks that an event counts for.
#[derive(Clone, Copy)]
pub enum Tasks<'a> {
    All,
    /// The thread 0 is the calling one.
    Thread(u32),
    /// Those in or below the cgroup with this directory.
    Cgroup(BorrowedFd<'a>),
}

/// What an event and the copies that tasks have inherited of it have counted.
#[derive(Clone, Copy, Default)]
pub struct Reading {
    pub count: u64,
    /// The nanoseconds for which the event was counting.
    pub running: u64,
    /// The records that found no room. It stays 0 before Linux 6.0.
    pub lost: u64,
}

impl std::ops::AddAssign for Reading {
    fn add_assign(&mut self, other: Self) {
        self.count += other.count;
        self.running += other.running;
        self.lost += other.lost;
    }
}

/// A disabled event that is sampled every `period` occurrences, in user space alone.
pub fn attributes(pmu: u32, config: u64, period: u64) -> perf_event_attr {
    let mut attr = perf_event_attr {
        type_: pmu,
        size: size_of::<perf_event_attr>() as u32,
        config,
        read_format: (PERF_FORMAT_TOTAL_TIME_RUNNING | PERF_FORMAT_LOST).into(),
        ..Default::default()
    };
    attr.__bindgen_anon_1.sample_period = period;
    attr.set_disabled(1);
    attr.set_exclude_kernel(1);
    attr
}

/// The bytes of `attr`, as a [`Parser`](oxprof_perfdata::Parser) wants them.
pub fn bytes_of(attr: &perf_event_attr) -> &[u8] {
    // SAFETY: The structure has no padding, and its default zeroes all of it, unions included.
    unsafe { std::slice::from_raw_parts(std::ptr::from_ref(attr).cast(), size_of_val(attr)) }
}

impl Event {
    /// Opens an event `of` some tasks, on `cpu` or on any.
    pub fn open(mut attr: perf_event_attr, of: Tasks<'_>, cpu: Option<u32>) -> io::Result<Self> {
        let (tid, flags) = match of {
            Tasks::All => (-1, 0),
            Tasks::Thread(tid) => (tid as i32, 0),
            Tasks::Cgroup(directory) => (directory.as_raw_fd(), PERF_FLAG_PID_CGROUP),
        };
        let (cpu, flags) = (
            cpu.map_or(-1, |cpu| cpu as i32),
            flags | PERF_FLAG_FD_CLOEXEC,
        );
        let open = |attr: &mut perf_event_attr| {
            // SAFETY: `attr` is as long as its `size` says, and outlives the call.
            Errno::result(unsafe { perf_event_open(attr, tid, cpu, -1, flags.into()) })
        };
        let fd = open(&mut attr).or_else(|error| {
            // Linux counts an event's losses only since 6.0.
            attr.read_format &= !u64::from(PERF_FORMAT_LOST);
            if error == Errno::EINVAL {
                open(&mut attr)
            } else {
                Err(error)
            }
        })?;
        // SAFETY: The call has returned a new descriptor, which nothing else owns.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    /// The number by which the records of this event and of its copies refer to it.
    pub fn id(&self) -> io::Result<u64> {
        let mut id = 0;
        // SAFETY: The descriptor is a perf event, and the request writes one word to `id`.
        Errno::result(unsafe { ioctls::ID(self.0.as_raw_fd(), &mut id) })?;
        Ok(id)
    }

    /// Sends the event's records to the ring of `other`.
    pub fn redirect(&self, other: &Self) -> io::Result<()> {
        // SAFETY: Both descriptors are perf events, and the request takes no pointer.
        Errno::result(unsafe { ioctls::SET_OUTPUT(self.0.as_raw_fd(), other.0.as_raw_fd()) })?;
        Ok(())
    }

    /// Gives a tracepoint the filter of `spec`, if that has one.
    pub fn filter(&self, spec: &EventSpec) -> anyhow::Result<()> {
        let Some(filter) = &spec.filter else {
            return Ok(());
        };
        let (name, text) = (&spec.name, CString::new(filter.as_str())?);
        // SAFETY: The descriptor is a perf event, and the request only reads the text, up to its NUL.
        let result = unsafe { ioctls::SET_FILTER(self.0.as_raw_fd(), text.as_ptr().cast_mut()) };
        Errno::result(result).map(drop).map_err(|_| {
            let fields = Tracefs::open().map(|it| it.fields(name)).unwrap_or_default();
            anyhow::anyhow!(
                "the kernel refuses the filter `{filter}`; write it like `pid == 1 && comm ~ \"a*\"`, \
                 with the fields of {name}: {}",
                fields.join(", ")
            )
        })
    }

    /// Starts or stops the event and its copies.
    pub fn switch(&self, is_on: bool) -> io::Result<()> {
        let request = if is_on {
            ioctls::ENABLE
        } else {
            ioctls::DISABLE
        };
        // SAFETY: The descriptor is a perf event, and neither request takes a pointer.
        Errno::result(unsafe { request(self.0.as_raw_fd(), 0) })?;
        Ok(())
    }

    pub fn read(&self) -> Reading {
        let mut words = [0u64; 3];
        let _ = rustix::io::read(&self.0, bytemuck::cast_slice_mut::<_, u8>(&mut words));
        let [count, running, lost] = words;
        Reading {
            count,
            running,
            lost,
        }
    }
}

impl AsFd for Event {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
