// SPDX-License-Identifier: MIT OR Apache-2.0

//! Runs and supervises the command that is profiled.

use crate::signals::{Received, Signal, Signals};
use crate::wait_readable;
use anyhow::{Context, Result, anyhow};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{self, Command, ExitStatus};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

/// A running command.
///
/// [`Child::spawn`] pauses the new process between its fork and its exec. A profiler starts
/// sampling in that pause, and so sees the command from its first instruction. The child's
/// descriptor becomes readable when the command has ended, so an event loop can poll it. Dropping
/// a `Child` sends `SIGTERM` to a command that is still running.
pub struct Child {
    process: process::Child,
    /// The reading end of a pipe whose other end is closed when the command has ended.
    ended: OwnedFd,
}

impl Child {
    /// Forks, and calls `prepare` with the new process's ID. The command runs only if `prepare`
    /// succeeds. It gets the signal mask that was in force before `signals` were blocked.
    pub fn spawn<T>(
        mut command: Command,
        signals: &Signals,
        prepare: impl FnOnce(u32) -> Result<T>,
    ) -> Result<(Self, T)> {
        let program = command.get_program().to_string_lossy().into_owned();
        let (mut ours, theirs) = UnixStream::pair()?;
        let (our_fd, mask) = (ours.as_raw_fd(), signals.earlier_mask);
        let pause = move || {
            // If the new process kept our end open, it would wait for ever should oxprof die.
            // SAFETY: This is the new process's copy of the descriptor, and nothing there uses it.
            unsafe { libc::close(our_fd) };
            (&theirs).write_all(&process::id().to_ne_bytes())?;
            (&theirs).read_exact(&mut [0])?;
            Ok(mask.thread_set_mask()?)
        };
        // SAFETY: `pause` makes only system calls that are safe after a fork, and does not
        // allocate.
        unsafe { command.pre_exec(pause) };

        // `Command::spawn` returns only after the exec, so it needs a thread of its own. The thread
        // must outlive the command, because its end would send the command a parent-death signal.
        let (done, spawned) = mpsc::channel();
        let (ended, running) = pipe_with(PipeFlags::CLOEXEC)?;
        thread::Builder::new().spawn(move || {
            let child = command.spawn();
            let pid = child.as_ref().ok().map(Pid::from_child);
            let _ = done.send(child);
            drop(command);
            if let Some(pid) = pid {
                let leave_unreaped = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
                let _ = rustix::io::retry_on_intr(|| waitid(WaitId::Pid(pid), leave_unreaped));
            }
            drop(running);
        })?;
        let mut pid = [0; 4];
        let forked = ours.read_exact(&mut pid).map(|()| u32::from_ne_bytes(pid));
        let prepared = forked.map(|pid| -> Result<_> {
            let prepared = prepare(pid)?;
            ours.write_all(&[0])?;
            Ok(prepared)
        });
        drop(ours);
        let spawned = spawned
            .recv()
            .map_err(|_| anyhow!("cannot run {program}"))?;
        let prepared = prepared.ok().transpose()?;
        let process = spawned.map_err(|error| match error.kind() {
            ErrorKind::NotFound => anyhow!("cannot run {program}: not found; check its path"),
            _ => anyhow!("cannot run {program}: {error}; check that it is an executable program"),
        })?;
        let prepared = prepared.with_context(|| format!("{program} was killed"))?;
        Ok((Self { process, ended }, prepared))
    }

    /// Sends `signal` to the command, unless the command has ended.
    pub fn signal(&mut self, signal: Signal) {
        // The process ID cannot pass to another process before the command has been reaped.
        if let Ok(None) = self.process.try_wait() {
            let pid = nix::unistd::Pid::from_raw(self.process.id() as i32);
            let _ = nix::sys::signal::kill(pid, signal);
        }
    }

    /// Passes on a signal that oxprof has received, unless the command has received it too.
    pub fn forward(&mut self, received: Received) {
        if !received.was_typed {
            self.signal(received.signal);
        }
    }

    /// The command's exit status, if the command ends within `timeout`.
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<ExitStatus>> {
        wait_readable(&[self.as_fd()], Some(timeout))?;
        let status = self.process.try_wait();
        status.context("cannot wait for the command")
    }

    /// Waits for the command to end, and meanwhile [forwards](Self::forward) each of `signals`.
    pub fn supervise(mut self, signals: &Signals) -> Result<ExitStatus> {
        loop {
            wait_readable(&[self.as_fd(), signals.as_fd()], None)?;
            if let Some(status) = self.wait(Duration::ZERO)? {
                return Ok(status);
            }
            if let Some(received) = signals.next() {
                self.forward(received);
            }
        }
    }
}

impl AsFd for Child {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ended.as_fd()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.signal(Signal::SIGTERM);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn touch(path: &std::path::Path) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", "echo $$ > $0; exit 7"]).arg(path);
        command
    }

    #[test]
    fn the_command_runs_only_after_a_successful_preparation() {
        let folder = tempfile::tempdir().unwrap();
        let mark = folder.path().join("mark");
        let signals = Signals::catch([]).unwrap();
        let failed = Child::spawn(touch(&mark), &signals, |_| Err::<(), _>(anyhow!("busy")));
        assert_eq!(failed.err().unwrap().to_string(), "busy");
        assert!(!mark.exists());

        let prepare = |pid| Ok((pid, std::fs::read_link(format!("/proc/{pid}/exe"))?));
        let (child, (pid, program)) = Child::spawn(touch(&mark), &signals, prepare).unwrap();
        assert_eq!(program, std::env::current_exe().unwrap());
        assert_eq!(child.supervise(&signals).unwrap().code(), Some(7));
        assert_eq!(std::fs::read_to_string(mark).unwrap(), format!("{pid}\n"));
    }
}
