// SPDX-License-Identifier: MIT OR Apache-2.0

//! Runs a command as another user, so that profiling it does not give it root's powers.

use anyhow::{Context, Result};
use nix::unistd::{User, getgrouplist, setgid, setgroups, setuid};
use std::ffi::CString;
use std::os::unix::process::CommandExt;
use std::process::Command;

/// The ID of the user who has that `name`. A number is taken even if no user has it, as in a container.
pub fn id(name: &str) -> Result<u32> {
    let id = User::from_name(name)?
        .map(|it| it.uid.as_raw())
        .or(name.parse().ok());
    id.with_context(|| format!("there is no user {name}; see `getent passwd`"))
}

/// Makes `command` run as the user who has that `name` or that numeric ID. As at a login, it gets
/// the user's groups, and the variables `HOME`, `USER` and `LOGNAME`.
pub fn run_as(command: &mut Command, name: &str) -> Result<()> {
    let user = match (User::from_name(name)?, name.parse::<u32>()) {
        (None, Ok(id)) => User::from_uid(id.into())?,
        (by_name, _) => by_name,
    };
    let user = user.with_context(|| format!("there is no user {name}; see `getent passwd`"))?;
    let groups = getgrouplist(&CString::new(user.name.as_str())?, user.gid)?;
    command.env("HOME", &user.dir);
    command.envs([("USER", &user.name), ("LOGNAME", &user.name)]);
    let switch = move || {
        setgroups(&groups)?;
        setgid(user.gid)?;
        Ok(setuid(user.uid)?)
    };
    // SAFETY: `switch` makes three system calls that are safe after a fork, and does not allocate.
    unsafe { command.pre_exec(switch) };
    Ok(())
}
