// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns signals into input that an event loop can poll and read.
//!
//! A tool that is killed by Ctrl-C loses its recording. So the tools block the signals that end a
//! run, read them from a `signalfd`, and finish in good order.

pub use nix::sys::signal::Signal;

use nix::sys::signal::{SigSet, SigmaskHow};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use std::os::fd::{AsFd, BorrowedFd};
use std::{io, mem, ptr};

/// A signal that has been received.
#[derive(Clone, Copy)]
pub struct Received {
    /// Which signal it is.
    pub signal: Signal,
    /// Whether a key such as Ctrl-C caused the signal. The terminal sends such a signal to the
    /// whole process group, so the profiled command has received it too.
    pub was_typed: bool,
}

/// A set of blocked signals, and a descriptor that is readable while one of them is pending.
///
/// The signals stay blocked when this value is dropped, so that a second Ctrl-C cannot interrupt
/// the writing of a recording. Their dispositions are not changed, so a command inherits the
/// dispositions that oxprof was started with.
pub struct Signals {
    fd: SignalFd,
    /// The signal mask that the thread had before [`Self::catch`] changed it.
    pub(crate) earlier_mask: SigSet,
}

impl Signals {
    /// Blocks the given `signals`. Call this before starting any thread: a thread inherits the
    /// mask, and a thread that does not block a signal would be given the signal.
    pub fn catch(signals: impl IntoIterator<Item = Signal>) -> io::Result<Self> {
        let set = SigSet::from_iter(signals);
        let earlier_mask = set.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let fd = SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        Ok(Self { fd, earlier_mask })
    }

    /// Takes the next pending signal, without waiting for one.
    pub fn next(&self) -> Option<Received> {
        let info = self.fd.read_signal().ok()??;
        let signal = Signal::try_from(info.ssi_signo as i32).ok()?;
        let has_key = matches!(signal, Signal::SIGINT | Signal::SIGQUIT);
        let was_typed = has_key && info.ssi_code == libc::SI_KERNEL;
        Some(Received { signal, was_typed })
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Whether one of `signals` has been sent, and has not been delivered because it is blocked.
pub fn is_pending(signals: &[Signal]) -> bool {
    let mut set = *SigSet::empty().as_ref();
    // SAFETY: The call writes one set of signals, for which `set` has room.
    unsafe { libc::sigpending(&mut set) };
    // SAFETY: `set` was initialised as an empty set, and `sigpending` has left it a valid one.
    let set = unsafe { SigSet::from_sigset_t_unchecked(set) };
    signals.iter().any(|&signal| set.contains(signal))
}

/// Whether this process was started with the signal ignored, as `nohup` does with `SIGHUP`.
pub fn is_ignored(signal: Signal) -> bool {
    // SAFETY: An action is made of integers and an optional function, for which zeros are valid.
    let mut action: libc::sigaction = unsafe { mem::zeroed() };
    // SAFETY: With a null new action, the call only writes the present action to `action`.
    let status = unsafe { libc::sigaction(signal as i32, ptr::null(), &mut action) };
    status == 0 && action.sa_sigaction == libc::SIG_IGN
}

/// Undoes a parent's choice to ignore `SIGCHLD`. While that signal is ignored, the kernel reaps
/// children at once, and their exit statuses are lost.
pub fn keep_exit_statuses() {
    // SAFETY: `SIG_DFL` installs no handler, so no code of ours can run in a signal's context.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
}
