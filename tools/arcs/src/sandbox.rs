// SPDX-License-Identifier: MIT OR Apache-2.0

//! Stops counting before the program enters a sandbox in which the hooks would get it killed.
//!
//! The library intercepts `prctl` and `syscall`, through which programs and libseccomp install a
//! seccomp filter. If the filter allows all the library's system calls, nothing changes. Otherwise
//! the run ends there as far as the table is concerned: the [gate] closes, and from then on the
//! hooks only count calls as lost.

use crate::arch::Arguments;
use crate::filter::{self, SystemCall};
use crate::settings::settings;
use crate::thread::Local;
use crate::{epoch, gate, lifecycle, process, side_stack, sys, table};
use libc::{MAP_ANONYMOUS, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE};
use oxprof_counter::Event;
use std::ffi::{CStr, c_char};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};

macro_rules! system_calls {
    ($($number:ident $arguments:expr),* $(,)?) => {
        &[$(SystemCall {
            name: stringify!($number),
            number: libc::$number,
            arguments: &$arguments,
        }),*]
    };
}

/// The system calls that the library may make. `Documentation/arcs.rst` lists them too.
const ALWAYS: &[SystemCall] = system_calls![
    SYS_rt_sigprocmask [(0, libc::SIG_SETMASK)],
    SYS_sigaltstack [(0, 0)],
    SYS_mmap [(2, PROT_READ | PROT_WRITE), (3, MAP_PRIVATE | MAP_ANONYMOUS)],
    SYS_mmap [(2, PROT_READ | PROT_WRITE), (3, MAP_SHARED)],
    SYS_mmap [(2, PROT_READ), (3, MAP_PRIVATE)],
    SYS_munmap [],
    SYS_openat [],
    SYS_close [],
    SYS_read [],
    SYS_write [],
    SYS_pwrite64 [],
    SYS_fstat [],
    SYS_unlinkat [],
    SYS_getcwd [],
    SYS_madvise [(2, libc::MADV_WIPEONFORK)],
    SYS_prctl [(0, libc::PR_GET_NAME)],
    SYS_prlimit64 [(0, 0), (2, 0)],
    SYS_futex [],
    SYS_nanosleep [],
    SYS_clock_gettime [],
    SYS_getpid [],
    SYS_getppid [],
    SYS_gettid [],
    SYS_tgkill [(2, 0)],
    SYS_uname [],
];

/// The further system calls for an event other than time.
const FOR_COUNTERS: &[SystemCall] = system_calls![SYS_perf_event_open [], SYS_getrusage []];

/// This library's entry in `LD_PRELOAD`, in the environment that the kernel gave the program.
static PRELOADED: AtomicPtr<u8> = AtomicPtr::new(std::ptr::null_mut());
/// The path by which the library was loaded.
static PATH: OnceLock<&[u8]> = OnceLock::new();

/// Runs before `syscall`.
///
/// # Safety
///
/// The arguments are valid for that system call.
pub unsafe fn system_call(&[number, first, second, third, ..]: &Arguments, sp: usize) {
    // SAFETY: The caller vouches for the pointer that either call takes as its third argument.
    unsafe {
        match (number as libc::c_long, first as u32, second as u32) {
            (libc::SYS_prctl, ..) => prctl(&[first, second, third, 0, 0, 0], sp),
            // libseccomp probes the kernel with other flags, which the kernel refuses.
            (libc::SYS_seccomp, libc::SECCOMP_SET_MODE_STRICT, 0) => enter_strict_mode(sp),
            (libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, _) => install(third as _, sp),
            _ => {}
        }
    }
}

/// Runs before `prctl`.
///
/// # Safety
///
/// The arguments are valid for `prctl`.
pub unsafe fn prctl(&[option, mode, program, ..]: &Arguments, sp: usize) {
    const TSC_SIGSEGV: u32 = libc::PR_TSC_SIGSEGV as u32;
    match (option as libc::c_int, mode as u32) {
        (libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_STRICT) => enter_strict_mode(sp),
        // SAFETY: In this mode the third argument is the filter, for which the caller vouches.
        (libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER) => unsafe { install(program as _, sp) },
        (libc::PR_SET_TSC, TSC_SIGSEGV) => stop_if(sp, || Some("reading the cycle clock")),
        _ => {}
    }
}

fn enter_strict_mode(sp: usize) {
    stop_if(sp, || Some("nearly all system calls"));
}

/// Stops counting if the filter `program` forbids one of the library's system calls.
///
/// # Safety
///
/// `program` is null, as it is when libseccomp probes the kernel, or points to a filter.
unsafe fn install(program: *const libc::sock_fprog, sp: usize) {
    stop_if(sp, || {
        // SAFETY: The caller promises null or a valid pointer.
        let program = unsafe { program.as_ref() }?;
        let length = usize::from(program.len);
        if program.filter.is_null() || length > filter::MAX_LENGTH {
            return None;
        }
        // SAFETY: A filter has `len` instructions.
        let filter = unsafe { std::slice::from_raw_parts(program.filter, length) };
        let has_counter = settings()?.event != Event::Time;
        let mut calls = (ALWAYS.iter()).chain(FOR_COUNTERS.iter().filter(|_| has_counter));
        let forbidden = calls.find(|call| !filter::allows(filter, call))?;
        Some(forbidden.name.trim_start_matches("SYS_"))
    });
}

/// Stops counting for good if `forbidden` names something that the hooks need.
#[inline(never)]
fn stop_if(sp: usize, forbidden: impl FnOnce() -> Option<&'static str>) {
    let Some(what) = gate::pass().and_then(|_pass| Local::uncounted(forbidden)?) else {
        return;
    };
    // This also makes a table if there is none yet, so that the user learns what is missing.
    lifecycle::slow_path(sp, |slow| {
        slow.store_thread_name();
        let text = process::lock().table.as_mut()?.text(what.as_bytes())?;
        process::header()?.forbidden.set(text);
        Some(())
    });
    let Some(pass) = gate::pass() else {
        return;
    };
    side_stack::run(|| {
        stop_preloading();
        if let Some(header) = process::header() {
            table::stamp(&header.end, oxprof_counter::moment());
        }
    });
    gate::close(pass);
    epoch::switch_off();
}

/// Finds this library in `LD_PRELOAD`, for [`stop_preloading`].
///
/// # Safety
///
/// `environment` is the list that the dynamic loader passes to a constructor.
pub unsafe fn find_preload_entry(mut environment: *const *mut c_char) {
    // SAFETY: Zeros are a valid `Dl_info`. The address is in this library, so `dladdr` gives the
    // loader's own copy of the path, which lives as long as the library.
    let path = unsafe {
        let mut library: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr((&raw const PATH).cast(), &mut library) == 0 {
            return;
        }
        PATH.get_or_init(|| CStr::from_ptr(library.dli_fname).to_bytes())
    };
    // SAFETY: The list holds C strings and ends with a null pointer, and the offset of an entry is
    // within its string.
    unsafe {
        while let Some(&variable) = environment.as_ref().filter(|it| !it.is_null()) {
            let list = CStr::from_ptr(variable)
                .to_bytes()
                .strip_prefix(b"LD_PRELOAD=");
            // The kernel's strings lie above the stack. One from `putenv` may be read-only.
            let list = list.filter(|_| variable as usize > sys::stack_pointer());
            let mut entries = list.unwrap_or_default().split(|byte| b" :".contains(byte));
            if let Some(entry) = entries.find(|entry| entry == path) {
                let offset = entry.as_ptr() as usize - variable as usize;
                PRELOADED.store(variable.add(offset).cast(), SeqCst);
            }
            environment = environment.add(1);
        }
    }
}

/// Overwrites this library's entry in `LD_PRELOAD` with separators. A sandbox outlasts `exec`, and
/// a new copy of the library could not find out about it without a system call.
fn stop_preloading() {
    let start = PRELOADED.swap(std::ptr::null_mut(), SeqCst);
    if let Some(&path) = PATH.get().filter(|_| !start.is_null()) {
        // SAFETY: The kernel's strings are writable and stay mapped, and the swap gave this part of
        // one to a single thread.
        let entry = unsafe { std::slice::from_raw_parts_mut(start, path.len()) };
        // A program that sets its title has put something else there.
        if entry == path {
            entry.fill(b':');
        }
    }
}
