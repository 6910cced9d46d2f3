// SPDX-License-Identifier: MIT OR Apache-2.0

//! Takes from a new helper what its job does not need.

use crate::{Job, Rights, User};
use nix::unistd::{Gid, Uid};
use rustix::process::{DumpableBehavior, Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets};
use std::io;

/// The most memory that a helper may allocate.
const MAX_BYTES: u64 = 2 << 30;

/// Confines this process, which must have only one thread.
pub fn confine(job: &Job, user: User) -> io::Result<()> {
    rustix::thread::set_name(job.name)?;
    let inherited = getrlimit(Resource::Data).current;
    for (resource, most) in [
        (Resource::Data, inherited.unwrap_or(u64::MAX).min(MAX_BYTES)),
        (Resource::Core, 0),
    ] {
        let (current, maximum) = (Some(most), Some(most));
        setrlimit(resource, Rlimit { current, maximum })?;
    }
    // Each JIT that a helper follows takes a few descriptors.
    oxprof_host::process::raise_descriptor_limit();
    if !job.is_urgent {
        // A sandbox may forbid this, and the work can be done all the same.
        let _ = rustix::process::setpriority_process(None, 19);
    }
    if rustix::process::geteuid().is_root() {
        become_user(job.rights, user)?;
    }
    // The helper's user must not be able to trace it, and so borrow its rights or forge its replies.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    Ok(rustix::thread::set_no_new_privs(true)?)
}

fn become_user(rights: Rights, user: User) -> io::Result<()> {
    let wanted = match rights {
        // `CHECKPOINT_RESTORE` opens `/proc/PID/map_files`.
        Rights::Inspect => {
            CapabilitySet::DAC_READ_SEARCH
                | CapabilitySet::SYS_PTRACE
                | CapabilitySet::CHECKPOINT_RESTORE
        }
        Rights::OfUser if user.uid == 0 => CapabilitySet::DAC_READ_SEARCH,
        Rights::OfUser => CapabilitySet::empty(),
    };
    let kept = wanted & rustix::thread::capabilities(None)?.permitted;
    rustix::thread::set_keep_capabilities(true)?;
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    let changed = nix::unistd::setgroups(&[])
        .and_then(|()| nix::unistd::setresgid(gid, gid, gid))
        .and_then(|()| nix::unistd::setresuid(uid, uid, uid));
    match changed {
        // Root in a container may have no other user to become. It still loses its capabilities.
        Ok(()) | Err(nix::Error::EINVAL | nix::Error::EPERM) => {}
        Err(error) => return Err(error.into()),
    }
    let sets = CapabilitySets {
        effective: kept,
        permitted: kept,
        inheritable: CapabilitySet::empty(),
    };
    Ok(rustix::thread::set_capabilities(None, sets)?)
}
