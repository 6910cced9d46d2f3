// SPDX-License-Identifier: MIT OR Apache-2.0

//! Copies the running kernel's vDSOs, which are ELF files that exist only in memory.
//!
//! All processes of one word size have the same vDSO. It is never copied from a profiled process,
//! which could have changed its own.

use anyhow::{Context, Result, ensure};
use oxprof_host::maps;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// The bytes of this process's vDSO.
pub fn own_vdso() -> Result<Vec<u8>> {
    vdso_of("self")
}

/// The bytes of the vDSO that 32-bit x86 programs get.
///
/// The kernel maps it into any process that asks and has no vDSO yet. So a child gives up its own
/// vDSO, asks for the other, and stops while this process reads its memory.
pub fn vdso_32() -> Result<Vec<u8>> {
    let text = maps::own();
    let is_part = |it: &maps::Mapping<'_>| it.path == b"[vdso]" || it.path.starts_with(b"[vvar");
    let parts = maps::parse(&text).filter(is_part);
    let child = stopped_child(&Vec::from_iter(
        parts.map(|it| it.range.start.0..it.range.end.0),
    ))?;
    let wait = |options| rustix::io::retry_on_intr(|| waitpid(Some(child), options));
    let has_stopped = wait(WaitOptions::UNTRACED)?.is_some_and(|(_, status)| status.stopped());
    ensure!(has_stopped, "the kernel gives out no 32-bit vDSO");
    let bytes = vdso_of(&child.as_raw_nonzero().to_string());
    kill_process(child, Signal::KILL)?;
    let _ = wait(WaitOptions::empty());
    bytes
}

/// Forks a child that unmaps `parts`, maps the 32-bit vDSO and stops. If it cannot, it exits.
#[cfg(target_arch = "x86_64")]
fn stopped_child(parts: &[Range<u64>]) -> Result<Pid> {
    const ARCH_MAP_VDSO_32: libc::c_long = 0x2002;
    // SAFETY: The child makes only system calls, which are safe after a fork, and never returns.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let _ = rustix::process::set_parent_process_death_signal(Some(Signal::KILL));
        for part in parts {
            // SAFETY: Only the vDSO's functions use this memory, and the child calls none of them.
            unsafe { libc::munmap(part.start as *mut _, (part.end - part.start) as usize) };
        }
        // SAFETY: With an address of 0, the kernel maps the vDSO where nothing else is.
        if unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_MAP_VDSO_32, 0_usize) } > 0 {
            let _ = kill_process(rustix::process::getpid(), Signal::STOP);
        }
        // SAFETY: `_exit` runs none of the handlers that the child has inherited.
        unsafe { libc::_exit(1) };
    }
    Pid::from_raw(child.max(0)).ok_or_else(|| std::io::Error::last_os_error().into())
}

#[cfg(not(target_arch = "x86_64"))]
fn stopped_child(_: &[Range<u64>]) -> Result<Pid> {
    anyhow::bail!("only x86-64 gives out its 32-bit vDSO")
}

/// The vDSO of the process whose directory in `/proc` is called `process`.
fn vdso_of(process: &str) -> Result<Vec<u8>> {
    let text = fs::read(format!("/proc/{process}/maps"))?;
    let vdso = maps::parse(&text).find(|mapping| mapping.path == b"[vdso]");
    let range = vdso.context("the process has no vDSO")?.range;
    let mut bytes = vec![0; (range.end.0 - range.start.0) as usize];
    File::open(format!("/proc/{process}/mem"))?.read_exact_at(&mut bytes, range.start.0)?;
    Ok(bytes)
}
