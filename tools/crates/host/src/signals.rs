// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns signals into input that an event loop can poll and read.
//!
//! A tool that is killed by Ctrl-C loses its recording. So the tools block the signals that end a
//! run, read them from a `signalfd`, and finish in good order.

use libc::c_int;
use std::io;
use std::mem::{offset_of, zeroed};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::{null, null_mut};

/// A signal that has been received.
#[derive(Clone, Copy)]
pub struct Received {
    /// The signal's number.
    pub number: c_int,
    /// Whether a key such as Ctrl-C caused the signal. The terminal sends such a signal to the
    /// whole process group, so the profiled command has received it too.
    pub was_typed: bool,
}

/// The signal mask that a thread had before [`Signals::catch`] changed it.
#[derive(Clone, Copy)]
pub(crate) struct Mask(libc::sigset_t);

impl Mask {
    /// Gives the mask to the calling thread. This is safe to call between fork and exec.
    pub fn restore(&self) {
        // SAFETY: `self.0` is an initialised set, and the pointer for the old mask may be null.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, null_mut()) };
    }
}

/// A set of blocked signals, and a descriptor that is readable while one of them is pending.
///
/// The signals stay blocked when this value is dropped, so that a second Ctrl-C cannot interrupt
/// the writing of a recording. Their dispositions are not changed, so a command inherits the
/// dispositions that oxprof was started with.
pub struct Signals {
    fd: OwnedFd,
    pub(crate) earlier_mask: Mask,
}

impl Signals {
    /// Blocks the signals `numbers`. Call this before starting any thread: a thread inherits the
    /// mask, and a thread that does not block a signal would be given the signal.
    pub fn catch(numbers: impl IntoIterator<Item = c_int>) -> io::Result<Self> {
        // SAFETY: A signal set is an array of integers, for which zeros are valid.
        let (mut set, mut earlier) = unsafe { (zeroed(), zeroed()) };
        for number in numbers {
            // SAFETY: `set` is initialised, and the call refuses a number that is no signal.
            unsafe { libc::sigaddset(&mut set, number) };
        }
        // SAFETY: Both pointers are to initialised sets that outlive the call.
        unsafe { libc::pthread_sigmask(libc::SIG_BLOCK, &set, &mut earlier) };
        // SAFETY: The call only reads `set`, and -1 asks for a new descriptor.
        let fd = unsafe { libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) };
        if fd == -1 {
            return Err(io::Error::last_os_error());
        }
        Ok(Self {
            // SAFETY: `signalfd` has just made this descriptor, so nothing else owns it.
            fd: unsafe { OwnedFd::from_raw_fd(fd) },
            earlier_mask: Mask(earlier),
        })
    }

    /// Takes the next pending signal, without waiting for one.
    pub fn next(&self) -> Option<Received> {
        let mut info = [0; size_of::<libc::signalfd_siginfo>()];
        rustix::io::read(&self.fd, &mut info).ok()?;
        let field = |at: usize| Some(i32::from_ne_bytes(*info[at..].first_chunk()?));
        let number = field(offset_of!(libc::signalfd_siginfo, ssi_signo))?;
        let code = field(offset_of!(libc::signalfd_siginfo, ssi_code))?;
        let was_typed = code == libc::SI_KERNEL && matches!(number, libc::SIGINT | libc::SIGQUIT);
        Some(Received { number, was_typed })
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Whether this process was started with the signal ignored, as `nohup` does with `SIGHUP`.
pub fn is_ignored(number: c_int) -> bool {
    // SAFETY: An action is made of integers and an optional function, for which zeros are valid.
    let mut action: libc::sigaction = unsafe { zeroed() };
    // SAFETY: With a null new action, the call only writes the present action to `action`.
    let status = unsafe { libc::sigaction(number, null(), &mut action) };
    status == 0 && action.sa_sigaction == libc::SIG_IGN
}

/// Undoes a parent's choice to ignore `SIGCHLD`. While that signal is ignored, the kernel reaps
/// children at once, and their exit statuses are lost.
pub fn keep_exit_statuses() {
    // SAFETY: `SIG_DFL` installs no handler, so no code of ours can run in a signal's context.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
}
