// SPDX-License-Identifier: MIT OR Apache-2.0

//! The options that say whose samples are taken, which `oxprof record` and `oxprof top` share.

use anyhow::Result;
use oxprof_host::{cgroup::Cgroup, user};
use oxprof_live::Target;
use std::path::Path;

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct Scope {
    /// Sample the whole machine: the default without a command or another choice
    #[arg(short, long = "all-cpus", alias = "all", conflicts_with_all = ["pid", "tid"])]
    all: bool,
    /// Sample these running processes, and those that they start from now on
    #[arg(
        short,
        long,
        value_name = "PIDS",
        value_delimiter = ',',
        group = "whom"
    )]
    pid: Vec<u32>,
    /// Sample these threads alone
    #[arg(
        short,
        long,
        value_name = "TIDS",
        value_delimiter = ',',
        group = "whom"
    )]
    tid: Vec<u32>,
    /// Sample the processes of this user
    #[arg(short, long, value_name = "USER", group = "whom")]
    uid: Option<String>,
    /// Sample what runs in these cgroups, given by path, systemd unit or container ID
    #[arg(
        short = 'G',
        long,
        value_name = "CGROUPS",
        value_delimiter = ',',
        group = "whom"
    )]
    cgroup: Vec<String>,
}

impl Scope {
    /// The tasks that the options name, if they name any.
    pub fn target(&self) -> Result<Option<Target>> {
        let find = |name: &String| {
            let is_called =
                |path: &Path| oxprof_views::names_cgroup(name, path.as_os_str().as_encoded_bytes());
            Cgroup::find(name, is_called)
        };
        Ok(match self {
            Self { pid, .. } if !pid.is_empty() => Some(Target::processes(pid)?),
            Self { tid, .. } if !tid.is_empty() => Some(Target::threads(tid)?),
            Self {
                uid: Some(name), ..
            } => Some(Target::User(user::id(name)?)),
            Self { cgroup, .. } if !cgroup.is_empty() => Some(Target::cgroups(
                cgroup.iter().map(find).collect::<Result<_>>()?,
            )),
            _ => self.all.then_some(Target::Machine),
        })
    }
}
