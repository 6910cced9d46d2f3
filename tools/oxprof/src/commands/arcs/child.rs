// SPDX-License-Identifier: MIT OR Apache-2.0

//! Runs the command, and outlives the signals that are meant for it.

use libc::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use std::io;
use std::process::{Command, ExitStatus};

/// Returns the command's process ID and how it ended. The signals stay blocked afterwards, so that
/// a second Ctrl-C does not cost the recording.
pub fn run(mut command: Command) -> io::Result<(u32, ExitStatus)> {
    let mut child = command.spawn()?;
    // SAFETY: The set is made of integers, and the calls touch nothing else.
    let signals = unsafe {
        let mut signals = std::mem::zeroed();
        for signal in [SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM] {
            libc::sigaddset(&mut signals, signal);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
        signals
    };
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok((child.id(), status));
        }
        // SAFETY: As above. The child has not been reaped, so its ID is still its own.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            let signal = libc::sigwaitinfo(&signals, &mut info);
            // A key of the terminal has reached the child already.
            let typed = info.si_code == libc::SI_KERNEL && signal != SIGHUP;
            if signal > 0 && signal != SIGCHLD && !typed {
                libc::kill(child.id() as i32, signal);
            }
        }
    }
}

/// Whether process `pid` exists and has not ended.
pub fn is_running(pid: u32) -> bool {
    // A zombie has no program.
    std::fs::read_link(format!("/proc/{pid}/exe")).is_ok()
}
