// SPDX-License-Identifier: MIT OR Apache-2.0

//! The typed records, and the layout of every record but the sample.
//!
//! The layouts are those of `include/uapi/linux/perf_event.h` for the kernel's records, and of
//! `tools/lib/perf/include/perf/event.h` for the records that the perf tool adds.

use crate::bytes::Bytes;
use crate::objects::KERNEL;
use crate::{RawRecord, Sample, kind};
use oxprof_abi::{FileOffset, RuntimeAddress};
use oxprof_profile::ByteSlice;
use perf_event_open_sys::bindings::*;

/// A parsed record, as [`Parser::parse`](crate::Parser::parse) returns it.
///
/// Each variant is named after its `PERF_RECORD_` type. Names and paths borrow from the record's
/// bytes. The task, time and CPU that the kernel appends to a record are not repeated here;
/// [`Parser::sample_id`](crate::Parser::sample_id) reads them from a record of any type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record<'a> {
    /// An event's counter overflowed.
    Sample(Sample<'a>),
    /// The user part of the call chains of the thread's samples that have this cookie, as 64-bit
    /// words. The kernel writes it when the thread returns to user space.
    CallchainDeferred(u64, &'a [u8]),
    /// A process or the kernel mapped memory. This stands for both `MMAP` and `MMAP2`.
    Mmap(Mmap<'a>),
    /// The thread changed its name to the given one.
    Comm(Task, &'a [u8]),
    /// The thread ran a new program of the given name. This is a `COMM` with the exec flag.
    Exec(Task, &'a [u8]),
    /// A thread or a process was created.
    Fork(Fork),
    /// The thread exited.
    Exit(Task),
    /// The kernel registered generated code, such as a BPF program, with this start, size in bytes
    /// and name.
    Ksymbol(RuntimeAddress, u64, &'a [u8]),
    /// perf found that the file at the path (first) has the build ID (second).
    BuildId(&'a [u8], &'a [u8]),
    /// The kernel dropped this many records of any type, because the ring was full.
    Lost(u64),
    /// This many samples were lost. Samples that a filter dropped on purpose are not reported.
    LostSamples(u64),
    /// The kernel paused an event that interrupted too often.
    Throttle,
    /// Instruction tracing began for the task that wrote the record.
    ItraceStart,
    /// The task that wrote the record was given a CPU. This is a `SWITCH` without the out flag.
    SwitchIn,
    /// A CPU switched between the task that wrote the record and the given task.
    SwitchCpuWide(Task),
    /// The kernel wrote trace into an AUX buffer.
    Aux(Aux),
    /// The ID by which the trace hardware marks a CPU's output. Its meaning depends on the PMU.
    AuxOutputHwId(u64),
    /// perf's description of the trace hardware. Its layout depends on the PMU.
    AuxtraceInfo(&'a [u8]),
    /// perf stored a part of an AUX buffer. [`RawRecord::aux`] says where the bytes are.
    Auxtrace(Auxtrace),
    /// How to convert the hardware's timestamps to the time of the records.
    TimeConv(TimeConv),
    /// A record that no reader here has a use for.
    Other,
}

/// A thread, and the process that it belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Task {
    /// The process ID.
    pub pid: u32,
    /// The thread ID, which equals `pid` for the main thread.
    pub tid: u32,
}

impl Task {
    /// Stands for a task that is not known. perf writes -1 for both IDs.
    pub const UNKNOWN: Self = Self::new(u32::MAX, u32::MAX);

    /// The thread `tid` of the process `pid`.
    pub const fn new(pid: u32, tid: u32) -> Self {
        Self { pid, tid }
    }
}

/// Which address space an address belongs to: the CPU mode in a record's header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// The record does not say.
    #[default]
    Unknown,
    /// The kernel's.
    Kernel,
    /// That of the task's process.
    User,
    /// That of a hypervisor or of a virtual machine's guest.
    Virtual,
}

/// A new mapping, which replaces whatever was mapped at its addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mmap<'a> {
    /// The thread that made the mapping.
    pub task: Task,
    /// Whether the mapping is the kernel's or the process's.
    pub mode: Mode,
    /// The first address.
    pub start: RuntimeAddress,
    /// The size in bytes.
    pub size: u64,
    /// Where in the file the mapping begins. In the mapping of the kernel itself, perf puts the
    /// address of the symbol that `path` ends with here.
    pub offset: FileOffset,
    /// The device of the file's file system, or 0 if the record does not have it.
    pub device: u64,
    /// The file's inode number and generation, or zeros if the record does not have them.
    pub inode: (u64, u64),
    /// The file's build ID, if the kernel was asked to report that instead of the inode.
    pub build_id: &'a [u8],
    /// Whether the mapping is known to have been made with `MAP_SHARED`.
    pub shared: bool,
    /// Whether the memory is not executable. perf asks for such mappings with `-d` and with
    /// `--call-graph dwarf`.
    pub is_data: bool,
    /// The file's path, or a name such as `//anon` or `[vdso]`.
    pub path: &'a [u8],
}

/// The creation of a thread, or of a process if the child's two IDs are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fork {
    /// The new task.
    pub child: Task,
    /// The task that created the child.
    pub parent: Task,
    /// perf made the record up for a task that was running when the recording began. Such a child
    /// does not inherit its parent's mappings, because perf lists the child's own.
    pub is_synthesized: bool,
}

/// A stretch of trace that the kernel wrote into an AUX buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Aux {
    /// The position of the stretch in all the bytes that were ever written to the buffer.
    pub offset: u64,
    /// The size in bytes.
    pub size: u64,
    /// The `PERF_AUX_FLAG_` bits.
    pub flags: u32,
}

/// Says which part of which AUX buffer perf has copied into the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Auxtrace {
    /// The position of the first byte, counted like [`Aux::offset`].
    pub offset: u64,
    /// The thread that owns the buffer, if each thread has a buffer.
    pub tid: u32,
    /// The CPU that owns the buffer, if each CPU has a buffer.
    pub cpu: Option<u32>,
}

/// Converts the ticks of the hardware's timer to the nanoseconds of the records' clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimeConv {
    shift: u32,
    multiplier: u64,
    zero: u64,
    /// If the timer has fewer than 64 bits: a recent full value, and the mask of the timer's bits.
    short: Option<(u64, u64)>,
}

impl TimeConv {
    /// Returns `None` if the record holds no usable conversion.
    fn parse(mut body: Bytes<'_>) -> Option<Self> {
        let shift = body.u64().filter(|&shift| shift < 64)? as u32;
        let (multiplier, zero) = (body.u64().filter(|&it| it > 0)?, body.u64()?);
        // An older perf ends the record here. The flags' second byte is `cap_user_time_short`.
        let (short, flags) = (body.u64().zip(body.u64()), body.u64().unwrap_or(0));
        Some(Self {
            shift,
            multiplier,
            zero,
            short: short.filter(|_| flags & 0xff00 != 0),
        })
    }

    /// The time, in nanoseconds, at which the timer showed `ticks`.
    #[inline]
    pub fn time(&self, ticks: u64) -> u64 {
        let whole = |(base, mask): (u64, u64)| base.wrapping_add(ticks.wrapping_sub(base) & mask);
        let scaled = u128::from(self.short.map_or(ticks, whole)) * u128::from(self.multiplier);
        self.zero.wrapping_add((scaled >> self.shift) as u64)
    }
}

/// Parses a record that is not a sample. Returns `None` if the record is too short.
pub(crate) fn side_band<'a>(raw: &RawRecord<'a>) -> Option<Record<'a>> {
    let mut body = Bytes(raw.body());
    Some(match raw.kind {
        PERF_RECORD_MMAP | PERF_RECORD_MMAP2 => Record::Mmap(mmap(raw)?),
        PERF_RECORD_COMM if raw.has(PERF_RECORD_MISC_COMM_EXEC) => {
            Record::Exec(body.task()?, body.text())
        }
        PERF_RECORD_COMM => Record::Comm(body.task()?, body.text()),
        PERF_RECORD_FORK | PERF_RECORD_EXIT => {
            let (pid, ppid, tid, ptid) = (body.u32()?, body.u32()?, body.u32()?, body.u32()?);
            let (child, parent) = (Task::new(pid, tid), Task::new(ppid, ptid));
            if raw.kind == PERF_RECORD_EXIT {
                return Some(Record::Exit(child));
            }
            Record::Fork(Fork {
                child,
                parent,
                is_synthesized: raw.has(PERF_RECORD_MISC_FORK_EXEC),
            })
        }
        PERF_RECORD_KSYMBOL => {
            let (start, size, _type) = (body.address()?, body.u32()?, body.u16()?);
            match u32::from(body.u16()?) & PERF_RECORD_KSYMBOL_FLAGS_UNREGISTER {
                0 => Record::Ksymbol(start, size.into(), body.text()),
                _ => Record::Other,
            }
        }
        kind::BUILD_ID if raw.mode() != Mode::Virtual => {
            let (path, build_id) = build_id(raw)?;
            Record::BuildId(path, build_id)
        }
        kind::CALLCHAIN_DEFERRED => {
            let (cookie, count) = (body.u64()?, body.u64()?);
            Record::CallchainDeferred(cookie, body.take(count.checked_mul(8)?)?)
        }
        PERF_RECORD_LOST => Record::Lost(body.skip(8)?.u64()?),
        // Bit 15 is `PERF_RECORD_MISC_LOST_SAMPLES_BPF`: a filter dropped the samples.
        PERF_RECORD_LOST_SAMPLES if !raw.has(1 << 15) => Record::LostSamples(body.u64()?),
        PERF_RECORD_THROTTLE => Record::Throttle,
        PERF_RECORD_ITRACE_START => Record::ItraceStart,
        PERF_RECORD_SWITCH if !raw.has(PERF_RECORD_MISC_SWITCH_OUT) => Record::SwitchIn,
        PERF_RECORD_SWITCH_CPU_WIDE => Record::SwitchCpuWide(body.task()?),
        PERF_RECORD_AUX => {
            let (offset, size, flags) = (body.u64()?, body.u64()?, body.u64()? as u32);
            Record::Aux(Aux {
                offset,
                size,
                flags,
            })
        }
        PERF_RECORD_AUX_OUTPUT_HW_ID => Record::AuxOutputHwId(body.u64()?),
        kind::AUXTRACE_INFO => Record::AuxtraceInfo(body.0),
        kind::AUXTRACE => {
            // The fields are size, offset, reference, idx, tid and cpu.
            let (offset, tid) = (body.skip(8)?.u64()?, body.skip(12)?.u32()?);
            let cpu = Some(body.u32()?).filter(|&cpu| cpu != u32::MAX);
            Record::Auxtrace(Auxtrace { offset, tid, cpu })
        }
        kind::TIME_CONV => TimeConv::parse(body).map_or(Record::Other, Record::TimeConv),
        _ => Record::Other,
    })
}

fn mmap<'a>(raw: &RawRecord<'a>) -> Option<Mmap<'a>> {
    let mut body = Bytes(raw.body());
    let mut mmap = Mmap {
        task: body.task()?,
        mode: raw.mode(),
        start: body.address()?,
        size: body.u64()?,
        offset: FileOffset(body.u64()?),
        is_data: raw.has(PERF_RECORD_MISC_MMAP_DATA),
        ..Mmap::default()
    };
    if raw.kind == PERF_RECORD_MMAP2 {
        // 24 bytes identify the file, and 8 more hold the protection and the flags.
        const MAP_SHARED: u32 = 1;
        let file = body.take(32)?;
        mmap.shared = Bytes::at(file, 28).u32()? & MAP_SHARED != 0;
        if raw.has(PERF_RECORD_MISC_MMAP_BUILD_ID) {
            mmap.build_id = &file[4..][..file[0].min(20).into()];
        } else {
            mmap.device = rustix::fs::makedev(Bytes(file).u32()?, Bytes::at(file, 4).u32()?);
            mmap.inode = (Bytes::at(file, 8).u64()?, Bytes::at(file, 16).u64()?);
        }
    }
    mmap.path = body.text();
    Some(mmap)
}

/// The path and the build ID in a `BUILD_ID` record. The entries of the `BUILD_ID` feature have the
/// same layout, header included.
pub(crate) fn build_id<'a>(raw: &RawRecord<'a>) -> Option<(&'a [u8], &'a [u8])> {
    const HAS_SIZE: u32 = 1 << 15;
    let mut body = Bytes::at(raw.body(), 4);
    let id = body.take(24)?;
    let size = if raw.has(HAS_SIZE) { id[20] } else { 20 };
    let is_kernel = raw.mode() == Mode::Kernel && is_vmlinux(body.text());
    let path = if is_kernel { KERNEL } else { body.text() };
    Some((path, &id[..size.min(20).into()]))
}

/// Whether the kernel's code at `path` is the kernel itself. perf files the kernel's build ID under
/// the path of its vmlinux if it finds one, and a module's under a `.ko` file or a name in brackets.
fn is_vmlinux(path: &[u8]) -> bool {
    let name = path.rsplit_str("/").next().unwrap_or(path);
    let is_module = name.ends_with(b".ko") || name.contains_str(".ko.");
    !is_module && (path.contains(&b'/') || name.starts_with(b"vmlinux"))
}
