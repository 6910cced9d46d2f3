// SPDX-License-Identifier: MIT OR Apache-2.0

//! `oxprof classic`: becomes a command whose calls of `lookup_dcookie` are answered.
//!
//! The answers come from a process of their own, which lives for as long as the command or any of its
//! descendants. So a command that starts a daemon returns as it always did.

use anyhow::{Context, Result, anyhow};
use oxprof_live::driver::{self, Control, dcookies};
use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};
use std::sync::mpsc;

/// Run a client of OProfile's classic stream, such as oprofiled, and answer its lookup_dcookie calls
#[derive(clap::Args)]
pub struct Args {
    /// Answer the calls that arrive on standard input
    #[arg(long, hide = true, exclusive = true)]
    serve: bool,
    /// The command to run
    #[arg(value_name = "CMD", trailing_var_arg = true, required = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let Some((program, arguments)) = args.command.split_first() else {
        dcookies::serve(io::stdin().as_fd())?;
        return Ok(ExitCode::SUCCESS);
    };
    driver::check()?;
    Control::mount()?;
    // The filter belongs to the thread that installs it, and the server must not inherit it.
    let (send, listener) = mpsc::channel();
    let server = std::thread::spawn(move || start_server(listener.recv()?));
    let intercepted = dcookies::intercept();
    let _ = send.send(
        intercepted.context("cannot install a seccomp filter; run oxprof outside any sandbox")?,
    );
    server
        .join()
        .map_err(|_| anyhow!("cannot start the server"))??;
    let error = Command::new(program).args(arguments).exec();
    Err(anyhow!(
        "cannot run {}: {error}; check its path",
        program.to_string_lossy()
    ))
}

/// Starts the server as a daemon, so that it is no child of the command and gets none of its signals.
fn start_server(listener: OwnedFd) -> Result<()> {
    let mut server = Command::new("/proc/self/exe");
    server.arg0("oxprof").args(["classic", "--serve"]);
    server
        .stdin(listener)
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    oxprof_host::process::as_daemon(&mut server)
        .status()
        .context("cannot start the server")?;
    Ok(())
}
