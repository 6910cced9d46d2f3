// SPDX-License-Identifier: MIT OR Apache-2.0

//! Answers the system call `lookup_dcookie`, which Linux no longer has, for clients of the classic stream.
//!
//! A seccomp filter hands each such call to a server, which looks the cookie up in the driver's file
//! `cookies`. That works for statically linked programs too, and needs no change to their environment.

use super::Control;
use libc::{seccomp_notif, seccomp_notif_resp, sock_filter, sock_fprog};
use nix::errno::Errno;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::thread::CapabilitySet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;

/// The `AUDIT_ARCH` of this program: its ELF machine, with the flags for 64 bits and little-endian.
const ARCH: u32 = 0xc000_0000 | crate::perf::MACHINE as u32;

/// Makes each `lookup_dcookie` of the calling thread, and of all that it starts, wait for an answer from
/// the returned descriptor. This needs `CAP_SYS_ADMIN`.
pub fn intercept() -> io::Result<OwnedFd> {
    let step = |code: u32, k, jf| sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let load = |offset: usize| step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset as u32, 0);
    let skip_unless =
        |value, steps| step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, value, steps);
    let mut steps = [
        load(std::mem::offset_of!(libc::seccomp_data, arch)),
        skip_unless(ARCH, 3),
        load(std::mem::offset_of!(libc::seccomp_data, nr)),
        skip_unless(libc::SYS_lookup_dcookie as u32, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_USER_NOTIF, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = sock_fprog {
        len: steps.len() as u16,
        filter: steps.as_mut_ptr(),
    };
    // A signal must not fail a call that is being answered, because clients remember failures.
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER
        | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW
        | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    // SAFETY: The kernel copies the program and its steps, which outlive the call.
    let fd = Errno::result(unsafe {
        libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            flags,
            &program,
        )
    })?;
    // SAFETY: The call has returned a new descriptor, which nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

/// Answers the calls that arrive at `listener`, until no process is left that could make one.
pub fn serve(listener: BorrowedFd<'_>) -> io::Result<()> {
    loop {
        let mut ready = [PollFd::new(&listener, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut ready, None))?;
        if !ready[0].revents().contains(PollFlags::IN) {
            return Ok(());
        }
        // SAFETY: The structure has only integers, and the kernel demands that they are zero.
        let mut call: seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: The request writes one `seccomp_notif`.
        match Errno::result(unsafe {
            libc::ioctl(
                listener.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_RECV,
                &mut call,
            )
        }) {
            // The caller has been killed meanwhile.
            Err(Errno::ENOENT | Errno::EINTR) => continue,
            received => received?,
        };
        let result = answer(listener, &call);
        let reply = seccomp_notif_resp {
            id: call.id,
            val: result.unwrap_or(0) as i64,
            error: result.err().map_or(0, |error| -(error as i32)),
            flags: 0,
        };
        // SAFETY: The request reads one `seccomp_notif_resp`. It fails only if the caller has gone.
        unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &reply) };
    }
}

/// Does what `lookup_dcookie(cookie, buffer, room)` did, and returns the length of the path with its NUL.
fn answer(listener: BorrowedFd<'_>, call: &seccomp_notif) -> Result<usize, Errno> {
    let [cookie, buffer, room, ..] = call.data.args;
    let memory = File::options()
        .write(true)
        .open(format!("/proc/{}/mem", call.pid));
    let is_allowed = is_admin(call.pid) == Some(true);
    // If the call still waits, its ID has not passed to another thread.
    // SAFETY: The request reads one 64-bit word.
    Errno::result(unsafe {
        libc::ioctl(
            listener.as_raw_fd(),
            libc::SECCOMP_IOCTL_NOTIF_ID_VALID,
            &call.id,
        )
    })?;
    let memory = memory.ok().filter(|_| is_allowed).ok_or(Errno::EPERM)?;

    let listing = Control::find().and_then(|control| control.cookies().ok());
    let mut path = listing
        .and_then(|it| find_path(BufReader::new(it), cookie))
        .ok_or(Errno::EINVAL)?;
    path.push(0);
    if path.len() as u64 > room {
        return Err(Errno::ERANGE);
    }
    memory
        .write_all_at(&path, buffer)
        .map_err(|_| Errno::EFAULT)?;
    Ok(path.len())
}

/// Whether the thread `tid` has `CAP_SYS_ADMIN` in this process's user namespace.
fn is_admin(tid: u32) -> Option<bool> {
    let thread = rustix::process::Pid::from_raw(tid.try_into().ok()?)?;
    let capabilities = rustix::thread::capabilities(Some(thread)).ok()?.effective;
    let namespace = |of: &str| fs::read_link(format!("/proc/{of}/ns/user")).ok();
    Some(
        capabilities.contains(CapabilitySet::SYS_ADMIN)
            && namespace(&tid.to_string()) == namespace("self"),
    )
}

/// The path that the text of the file `cookies` gives for `cookie`, with its octal escapes undone.
pub fn find_path(listing: impl BufRead, cookie: u64) -> Option<Vec<u8>> {
    let prefix = format!("{cookie} ");
    let mut lines = listing.split(b'\n').map_while(Result::ok);
    let line = lines.find(|line| line.starts_with(prefix.as_bytes()))?;
    let mut pieces = line[prefix.len()..].split(|&byte| byte == b'\\');
    let mut path = pieces.next()?.to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at_checked(3)?;
        path.push(u8::from_str_radix(std::str::from_utf8(digits).ok()?, 8).ok()?);
        path.extend(rest);
    }
    Some(path)
}
