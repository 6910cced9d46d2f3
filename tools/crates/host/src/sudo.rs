// SPDX-License-Identifier: MIT OR Apache-2.0

//! The user who ran `sudo`.
//!
//! Recording needs root, but the user will read the results without it. So what the tools write
//! under `sudo` should belong to that user.

use nix::unistd::User;
use rustix::process::{Gid, Uid};

/// The user and group that ran `sudo`. `None` unless this process is root and `sudo` started it.
pub fn caller() -> Option<(Uid, Gid)> {
    let id = |name| std::env::var(name).ok()?.parse().ok();
    // To system calls, the greatest ID means "leave the ID as it is".
    let id = |name| id(name).filter(|&id| id != u32::MAX);
    let caller = (
        Uid::from_raw(id("SUDO_UID")?),
        Gid::from_raw(id("SUDO_GID")?),
    );
    rustix::process::geteuid().is_root().then_some(caller)
}

/// The home directory of the user who ran `sudo`, from the user database.
pub fn caller_home() -> Option<std::path::PathBuf> {
    Some(User::from_uid(caller()?.0.as_raw().into()).ok()??.dir)
}
