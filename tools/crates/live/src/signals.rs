// SPDX-License-Identifier: MIT OR Apache-2.0

//! Signals as something to poll and read.

use std::io;
use std::mem::zeroed;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::{null, null_mut};

/// A signal that has arrived.
pub struct Arrival {
    pub number: libc::c_int,
    /// A terminal sent it, and so sent it to the command as well.
    pub from_terminal: bool,
}

/// The signal mask that a thread had.
#[derive(Clone, Copy)]
pub struct Mask(libc::sigset_t);

impl Mask {
    /// Gives it to the calling thread. It may be called between fork and exec.
    pub fn restore(&self) {
        // SAFETY: the set is initialised.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, null_mut()) };
    }
}

/// Keeps signals from acting, for the rest of the program. Their dispositions stay as they were,
/// so a command inherits them.
pub struct Signals {
    fd: OwnedFd,
    pub earlier_mask: Mask,
}

impl Signals {
    /// Must be called before any other thread is started.
    pub fn catch(numbers: impl IntoIterator<Item = libc::c_int>) -> io::Result<Self> {
        // SAFETY: zeros are a valid signal set, the pointers are to those sets, and a descriptor
        // that `signalfd` returns has no other owner.
        unsafe {
            let (mut set, mut earlier) = (zeroed(), zeroed());
            libc::sigemptyset(&mut set);
            for number in numbers {
                libc::sigaddset(&mut set, number);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &set, &mut earlier);
            match libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
                -1 => Err(io::Error::last_os_error()),
                fd => Ok(Self {
                    fd: OwnedFd::from_raw_fd(fd),
                    earlier_mask: Mask(earlier),
                }),
            }
        }
    }

    /// The next signal, if one has arrived.
    pub fn next(&self) -> Option<Arrival> {
        let mut info = [0; size_of::<libc::signalfd_siginfo>()];
        rustix::io::read(&self.fd, &mut info).ok()?;
        let field = |at: usize| Some(i32::from_ne_bytes(*info[at..].first_chunk()?));
        let code = field(std::mem::offset_of!(libc::signalfd_siginfo, ssi_code))?;
        Some(Arrival {
            number: field(std::mem::offset_of!(libc::signalfd_siginfo, ssi_signo))?,
            from_terminal: code == libc::SI_KERNEL,
        })
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Whether we were started with the signal ignored, as `nohup` does with `SIGHUP`.
pub fn is_ignored(number: libc::c_int) -> bool {
    // SAFETY: zeros are a valid action, and without a new action nothing is changed.
    unsafe {
        let mut action: libc::sigaction = zeroed();
        libc::sigaction(number, null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
