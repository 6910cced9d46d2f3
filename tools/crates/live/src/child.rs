// SPDX-License-Identifier: MIT OR Apache-2.0

//! Starts the command, with a pause between its fork and its exec in which sampling begins.

use crate::signals::Mask;
use anyhow::{Context, Result, anyhow};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{self, Command, ExitStatus};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

/// A descriptor that becomes readable when the process `pid` has exited.
pub fn watch(pid: u32) -> io::Result<OwnedFd> {
    let pid = i32::try_from(pid).ok().and_then(Pid::from_raw);
    Ok(pidfd_open(
        pid.ok_or(ErrorKind::NotFound)?,
        PidfdFlags::empty(),
    )?)
}

/// A running command. Dropping it asks the command to end.
pub struct Child {
    process: process::Child,
    exited: OwnedFd,
}

impl Child {
    /// Forks, and calls `prepare` with the new process's ID. The command runs only if that
    /// succeeds, and has `mask` as its signal mask.
    pub fn spawn<T>(
        mut command: Command,
        mask: Mask,
        prepare: impl FnOnce(u32) -> Result<T>,
    ) -> Result<(Self, T)> {
        let program = command.get_program().to_string_lossy().into_owned();
        let (mut ours, theirs) = UnixStream::pair()?;
        let our_fd = ours.as_raw_fd();
        let pause = move || {
            // SAFETY: this is the new process's copy, which nothing in it uses. Without it, our
            // death ends the pause.
            unsafe { libc::close(our_fd) };
            (&theirs).write_all(&process::id().to_ne_bytes())?;
            (&theirs).read_exact(&mut [0])?;
            mask.restore();
            Ok(())
        };
        // SAFETY: `pause` makes only system calls that are safe after a fork, and does not allocate.
        unsafe { command.pre_exec(pause) };

        // `spawn` returns only after the exec.
        let (done, spawned) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            let _ = done.send(command.spawn());
            drop(command);
            // This thread is the command's parent, so its end would send a parent-death signal.
            loop {
                thread::park();
            }
        })?;
        let mut pid = [0; 4];
        let forked = ours.read_exact(&mut pid).map(|()| u32::from_ne_bytes(pid));
        let prepared = forked.map(|pid| -> Result<_> {
            let prepared = (watch(pid)?, prepare(pid)?);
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
        let (exited, prepared) = prepared.with_context(|| format!("{program} was killed"))?;
        Ok((Self { process, exited }, prepared))
    }

    pub fn signal(&self, signal: Signal) {
        // It fails only if the command has ended.
        let _ = pidfd_send_signal(&self.exited, signal);
    }

    /// Its status, if it ends within `patience`.
    pub fn wait(&mut self, patience: Duration) -> Result<Option<ExitStatus>> {
        let patience = Timespec::try_from(patience)?;
        let mut exited = [PollFd::new(&self.exited, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut exited, Some(&patience)))?;
        self.process
            .try_wait()
            .context("cannot wait for the command")
    }
}

impl AsFd for Child {
    /// It becomes readable when the command has ended.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.exited.as_fd()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.signal(Signal::TERM);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::signals::Signals;

    fn touch(path: &std::path::Path) -> (Command, Mask) {
        let mut command = Command::new("sh");
        command.args(["-c", "echo $$ > $0; exit 7"]).arg(path);
        (command, Signals::catch([]).unwrap().earlier_mask)
    }

    #[test]
    fn the_command_runs_only_after_a_successful_preparation() {
        let folder = tempfile::tempdir().unwrap();
        let mark = folder.path().join("mark");
        let (command, mask) = touch(&mark);
        let failed = Child::spawn(command, mask, |_| Err::<(), _>(anyhow!("busy")));
        assert_eq!(failed.err().unwrap().to_string(), "busy");
        assert!(!mark.exists());

        let (command, mask) = touch(&mark);
        let prepare = |pid| Ok((pid, std::fs::read_link(format!("/proc/{pid}/exe"))?));
        let (mut child, (pid, program)) = Child::spawn(command, mask, prepare).unwrap();
        assert_eq!(program, std::env::current_exe().unwrap());
        let status = child.wait(Duration::from_secs(60)).unwrap().unwrap();
        assert_eq!(status.code(), Some(7));
        assert_eq!(std::fs::read_to_string(mark).unwrap(), format!("{pid}\n"));
    }
}
