// SPDX-License-Identifier: MIT OR Apache-2.0

//! HotSpot's attach protocol, which loads an agent into a JVM that is already running.
//!
//! A JVM that gets SIGQUIT while `/tmp/.attach_pidN` exists begins to listen on `/tmp/.java_pidN`.
//! A request is five words, each ended by a NUL, and the reply is a line of status and then text.

use super::hotspot;
use super::scratch::Scratch;
use anyhow::{Context, Result, bail, ensure};
use oxprof_host::path::{identity, locate_inside, path_of};
use oxprof_host::process::{ProcDir, Status};
use oxprof_profile::ByteSlice;
use rustix::process::{Gid, Pid, PidfdFlags, Signal, Uid, pidfd_open, pidfd_send_signal};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

/// How long a JVM may take to open its socket.
const LISTEN_TIME: Duration = Duration::from_secs(10);
/// How long a JVM may take to load the agent and report all of its code.
const LOAD_TIME: Duration = Duration::from_secs(60);
/// A JVM that is starting may drop a signal, so another is sent after this long.
const SIGNAL_PAUSE: Duration = Duration::from_secs(3);
/// The replies of a JVM that is still starting. Up to JDK 24 it calls the agent, which returns
/// `JNI_EDETACHED`. From JDK 25 on it refuses by itself.
const STILL_STARTING: [&str; 2] = ["return code: -2", "only permitted in the live phase"];
const MAX_REPLY_BYTES: u64 = 4096;

/// Has the JVM load `library`, or a copy in `scratch` if the JVM cannot reach the original.
pub fn load(
    pid: u32,
    process: &ProcDir,
    root: &File,
    library: &Path,
    scratch: &Scratch,
) -> Result<()> {
    let jvm = Jvm {
        pid: Pid::from_raw(pid as i32).context("it has no ID")?,
        process,
        status: process.status().context("it has exited")?,
        tmp: &scratch.tmp,
    };
    let options = scratch.agent_options();
    let ours = File::open(library).with_context(|| format!("cannot read {}", library.display()))?;
    let theirs = locate_inside(root, library).ok();
    if theirs.as_ref().and_then(identity) == identity(&ours) {
        // The JVM sees the same file, but its user may still lack the permission to read it.
        if jvm.load(library, &options)?.is_none() {
            return Ok(());
        }
    }
    match jvm.load(&scratch.copy_agent(library)?, &options)? {
        Some(refusal) => bail!("it says: {refusal}"),
        None => Ok(()),
    }
}

/// Asks the JVM at `socket` to load `library`. Returns the JVM's explanation if it refuses.
fn request(mut socket: UnixStream, library: &Path, options: &str) -> Result<Option<String>> {
    let library = library.as_os_str().as_bytes();
    let words: [&[u8]; 6] = [b"1", b"load", library, b"true", options.as_bytes(), b""];
    socket.set_read_timeout(Some(LOAD_TIME))?;
    socket.write_all(&words.join(&0)).context("it hung up")?;
    let mut reply = Vec::new();
    let read = socket.take(MAX_REPLY_BYTES).read_to_end(&mut reply);
    read.context("it did not answer")?;
    let reply = reply.to_str_lossy();
    Ok(match reply.lines().collect::<Vec<_>>()[..] {
        ["0", "0" | "return code: 0"] => None,
        ref lines => Some(lines.get(1..).unwrap_or_default().join(" ")),
    })
}

/// A JVM that is being attached to.
struct Jvm<'a> {
    pid: Pid,
    process: &'a ProcDir,
    status: Status,
    tmp: &'a File,
}

/// The file that asks a JVM to open its socket. Dropping this deletes the file.
struct Trigger(PathBuf);

impl Drop for Trigger {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

impl Jvm<'_> {
    /// Like [`request`], but waits for a JVM that is still starting.
    fn load(&self, library: &Path, options: &str) -> Result<Option<String>> {
        let deadline = Instant::now() + LISTEN_TIME;
        loop {
            let refusal = request(self.connect()?, library, options)?;
            let is_early = |why: &String| STILL_STARTING.iter().any(|it| why.trim().ends_with(it));
            if !refusal.as_ref().is_some_and(is_early) || deadline < Instant::now() {
                return Ok(refusal);
            }
            thread::sleep(Duration::from_millis(100));
        }
    }

    /// Connects to the JVM's socket, after asking the JVM to open it if need be.
    fn connect(&self) -> Result<UnixStream> {
        let pidfd = pidfd_open(self.pid, PidfdFlags::empty())?;
        let deadline = Instant::now() + LISTEN_TIME;
        let (mut trigger, mut signal_at) = (None, Instant::now());
        loop {
            if let Ok(socket) = self.try_connect() {
                return Ok(socket);
            }
            // If the process is still alive, its ID has not been reused, so `pidfd` is its own.
            let status = self.process.status().filter(|_| self.process.is_alive());
            let caught = status.context("it has exited")?.caught;
            // SIGQUIT would kill a JVM that has no handler for it. A JVM that is starting installs
            // its handler soon.
            let is_caught = caught & (1 << (Signal::QUIT.as_raw() - 1)) != 0;
            if signal_at <= Instant::now() && hotspot::takes_signal(self.process)? && is_caught {
                signal_at = Instant::now() + SIGNAL_PAUSE;
                if trigger.is_none() {
                    trigger = Some(self.trigger().context("cannot write to its /tmp")?);
                }
                pidfd_send_signal(&pidfd, Signal::QUIT).context("cannot signal it")?;
            }
            let seconds = LISTEN_TIME.as_secs();
            ensure!(
                Instant::now() < deadline,
                "it did not answer within {seconds} s"
            );
            thread::sleep(Duration::from_millis(20));
        }
    }

    fn trigger(&self) -> io::Result<Trigger> {
        let name = format!(".attach_pid{}", self.status.inner_pid);
        let trigger = Trigger(path_of(self.tmp).join(name));
        match File::create_new(&trigger.0) {
            Ok(file) => std::os::unix::fs::fchown(file, Some(self.status.uids[1]), None)?,
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error),
        }
        Ok(trigger)
    }

    /// Connects as the JVM's user: Java 8 accepts no other, nor does a JVM in a user namespace.
    fn try_connect(&self) -> Result<UnixStream> {
        let socket = locate_inside(self.tmp, format!(".java_pid{}", self.status.inner_pid))?;
        let connect = || -> Result<_> {
            // These calls change the IDs of this thread alone, which ends once it has connected.
            rustix::thread::set_thread_res_gid(None, Gid::from_raw(self.status.gids[1]), None)?;
            rustix::thread::set_thread_res_uid(None, Uid::from_raw(self.status.uids[1]), None)?;
            Ok(UnixStream::connect(path_of(&socket))?)
        };
        let socket = thread::scope(|scope| scope.spawn(connect).join());
        let socket = socket.ok().context("the thread failed")??;
        let peer = rustix::net::sockopt::socket_peercred(&socket)?;
        ensure!(peer.pid == self.pid, "another process listens");
        Ok(socket)
    }
}
