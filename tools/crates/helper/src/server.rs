// SPDX-License-Identifier: MIT OR Apache-2.0

//! The process that forks the helpers.
//!
//! The recorder cannot fork them itself: it has threads, and its descriptors include the producer's,
//! which a helper that hangs would keep open. Executing the program again for each helper would
//! cost several times as much as a fork. So the recorder forks one server while it is still small,
//! and the server forks a helper for each request.

use crate::confine::confine;
use crate::link::{Limit, Link};
use crate::{Job, User, lock};
use nix::sys::signal::SigSet;
use nix::unistd::{ForkResult, fork as fork_process};
use rustix::process::{Pid, Signal, WaitOptions, kill_current_process_group, setpgid, waitpid};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// How long the helpers have to tidy up after the recorder has gone, before they are killed.
const GRACE: Duration = Duration::from_secs(1);
/// How long the recorder waits for the server to end.
const EXIT_TIMEOUT: Duration = Duration::from_millis(50);

/// The link to the server, while there is one.
static LINK: Mutex<Option<Link>> = Mutex::new(None);

/// While this value lives, [`Job::start`] makes processes.
///
/// When it is dropped or the program is killed, the server and all helpers end.
pub struct Server(Pid);

impl Server {
    /// Forks the server. This fails if the program has started a thread.
    pub fn start() -> io::Result<Self> {
        if fs::read_dir("/proc/self/task")?.count() > 1 {
            return Err(io::Error::other("helpers must be started before threads"));
        }
        let (ours, theirs) = UnixStream::pair()?;
        // SAFETY: This is the only thread, so the child inherits no lock that another holds.
        match unsafe { fork_process() }? {
            ForkResult::Child => finally(|| serve(theirs)),
            ForkResult::Parent { child } => {
                *lock(&LINK) = Some(Link::new(ours, Limit::None));
                let pid = Pid::from_raw(child.as_raw()).ok_or(io::ErrorKind::InvalidData)?;
                Ok(Self(pid))
            }
        }
    }
}

impl Drop for Server {
    /// Reaps the server if it ends promptly, so that `time` counts the helpers' work as ours.
    fn drop(&mut self) {
        *lock(&LINK) = None;
        if let Ok(exit) = oxprof_host::process::watch_exit(self.0.as_raw_pid() as u32) {
            let _ = oxprof_host::wait_readable(&[exit.as_fd()], Some(EXIT_TIMEOUT));
        }
        let _ = waitpid(Some(self.0), WaitOptions::NOHANG);
    }
}

/// Has the server fork a helper that serves `socket`. Returns false if there is no server.
pub(crate) fn fork(job: &'static Job, user: User, socket: &UnixStream) -> io::Result<bool> {
    let Some(link) = &mut *lock(&LINK) else {
        return Ok(false);
    };
    let address = std::ptr::from_ref(job).expose_provenance();
    link.send_with(&(address, user.uid, user.gid), Some(socket.as_fd()))?;
    Ok(true)
}

/// Runs `work` in a forked process and ends that process, even if `work` panics. The destructors of
/// the values that the process has inherited never run.
fn finally(work: impl FnOnce() -> io::Result<()>) -> ! {
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
    // SAFETY: `_exit` has no requirements.
    unsafe { libc::_exit(0) }
}

/// The server's main function.
fn serve(socket: UnixStream) -> io::Result<()> {
    // In a group of their own the helpers get no Ctrl-C, and can be killed together.
    setpgid(None, None)?;
    rustix::thread::set_name(c"oxprof-helpers")?;
    SigSet::empty().thread_set_mask()?;
    close_all_but(&socket)?;
    let mut link = Link::new(socket, Limit::None);
    while let Ok(((address, uid, gid), Some(theirs))) = link.receive_with() {
        // SAFETY: Only `fork` above writes to this link, and it sends the address of a static `Job`.
        // This process is a fork of that one, so the job is at the same address here.
        let job = unsafe { &*std::ptr::with_exposed_provenance::<Job>(address) };
        // SAFETY: The server has only one thread.
        if let Ok(ForkResult::Child) = unsafe { fork_process() } {
            drop(link);
            finally(|| help(job, User { uid, gid }, theirs));
        }
        reap();
    }
    let began = Instant::now();
    while reap() {
        if began.elapsed() > GRACE {
            kill_current_process_group(Signal::KILL)?;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

fn help(job: &Job, user: User, socket: OwnedFd) -> io::Result<()> {
    confine(job, user)?;
    (job.serve)(&mut Link::new(socket.into(), Limit::Work(job.timeout)))
}

/// Reaps the helpers that have ended, and returns whether any is left.
fn reap() -> bool {
    loop {
        match rustix::process::wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            Ok(None) => return true,
            Err(_) => return false,
        }
    }
}

/// Lets go of every inherited descriptor. A helper that hangs must not keep a pipe open whose reader
/// waits for the recorder's end.
fn close_all_but(socket: &UnixStream) -> io::Result<()> {
    let names = fs::read_dir("/proc/self/fd")?.flatten();
    let numbers = names.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    for number in Vec::<i32>::from_iter(numbers) {
        if number > 2 && number != socket.as_raw_fd() {
            // SAFETY: Any value that owns the descriptor belongs to a caller of `finally`, which
            // never returns. So nothing in this process uses or closes the descriptor again.
            unsafe { libc::close(number) };
        }
    }
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(rustix::stdio::dup2_stderr(&null)?)
}
