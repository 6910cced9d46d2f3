// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds out whether a `java` command can load the agent, before the agent is put on its command line.
//!
//! A JVM exits if it cannot load an agent that its options name. That happens if it uses another C
//! library or an older one, or has another word size, or runs in a sandbox with its own files.

use anyhow::{Context, Result, bail};
use oxprof_profile::ByteSlice;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open};
use std::ffi::{OsStr, OsString};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

/// The longest that the trial may take. It ends before the JVM has loaded any class.
const PATIENCE: Duration = Duration::from_secs(10);

/// The option on which the agent prints [`ANSWER`] and ends the JVM.
const OPTION: &str = "probe";
const ANSWER: &[u8] = b"oxprof-jvmti: loaded";

/// Starts `java` with nothing but the agent at `library`, and fails unless the agent answers.
pub fn check(java: &OsStr, library: &Path) -> Result<()> {
    let mut option = OsString::from("-agentpath:");
    option.extend([library.as_os_str(), "=".as_ref(), OPTION.as_ref()]);
    let output = tempfile::tempfile()?;
    let mut command = Command::new(java);
    command
        .args([&*option, "-version".as_ref()])
        .process_group(0);
    // The user's own options could load other agents, which must not run twice.
    for variable in ["JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS"] {
        command.env_remove(variable);
    }
    command.stdin(Stdio::null()).stdout(output.try_clone()?);
    let mut child = command.stderr(output.try_clone()?).spawn()?;
    let pid = Pid::from_child(&child);
    let ended = pidfd_open(pid, PidfdFlags::empty())?;
    oxprof_host::wait_readable(&[ended.as_fd()], Some(PATIENCE))?;
    // The child has not been waited for, so its ID still names its own group.
    let _ = kill_process_group(pid, Signal::KILL);
    child.wait()?;
    let mut said = [0; 4096];
    let length = output.read_at(&mut said, 0)?;
    if said[..length].contains_str(ANSWER) {
        return Ok(());
    }
    let last = said[..length].lines().rfind(|line| !line.is_empty());
    bail!("{}", last.context("it did not answer")?.as_bstr())
}
