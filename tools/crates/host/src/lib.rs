// SPDX-License-Identifier: MIT OR Apache-2.0

//! What the tools need from the machine that they run on.
//!
//! This crate holds the chores that have nothing to do with profiles, so that each is written once:
//!
//! - [`Child`] runs and supervises the command that is profiled, and [`signals`] turns signals into
//!   input that an event loop can poll.
//! - [`process`] reads a process's directory in `/proc`, [`maps`] parses its list of mappings, and
//!   [`machine`] reads what `/proc` and `/sys` say about the machine as a whole. [`cpus`] has lists of
//!   CPUs.
//! - [`path`] follows paths that an untrusted process controls.
//! - [`ending`] limits each wait once the user has asked for the end of a run.
//! - [`cgroup`] lists the cgroups.
//! - [`clock`] reads the clock that samples are stamped with.
//! - [`sudo`] finds the user who ran `sudo`, and [`Output`] writes a file on that user's behalf.
//!   [`user`] runs a command as an ordinary user.
//!
//! # Examples
//!
//! Find the mapping that holds a function of this program:
//!
//! ```
//! use oxprof_abi::RuntimeAddress;
//! use oxprof_host::maps;
//!
//! let address = RuntimeAddress(maps::own as *const () as u64);
//! let text = maps::own();
//! let mapping = maps::parse(&text).find(|mapping| mapping.range.contains(&address));
//! let program = std::env::current_exe()?;
//! assert_eq!(mapping.unwrap().path, program.as_os_str().as_encoded_bytes());
//! # std::io::Result::Ok(())
//! ```

pub mod cgroup;
mod child;
pub mod clock;
pub mod cpus;
pub mod ending;
pub mod machine;
pub mod maps;
mod output;
pub mod path;
mod patient_file;
pub mod process;
pub mod signals;
pub mod sudo;
pub mod user;

pub use child::Child;
pub use output::Output;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::os::fd::BorrowedFd;
use std::time::Duration;

/// Waits until one of `fds` is readable or `timeout` has passed. Returns whether each is readable.
pub fn wait_readable(
    fds: &[BorrowedFd<'_>],
    timeout: Option<Duration>,
) -> std::io::Result<Vec<bool>> {
    // A timeout that is too long for the kernel is as good as none.
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    let mut fds = Vec::from_iter(fds.iter().map(|fd| PollFd::new(fd, PollFlags::IN)));
    rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
    Ok(fds.iter().map(|fd| !fd.revents().is_empty()).collect())
}
