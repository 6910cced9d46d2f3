// SPDX-License-Identifier: MIT OR Apache-2.0

//! A directory in a JVM's `/tmp` for the agent's output, which is deleted with all that it holds.

use super::AGENT;
use anyhow::{Context, Result, ensure};
use oxprof_host::path::{locate_inside, path_of};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use tempfile::TempDir;

/// Whoever is root in a container can swap anything in its `/tmp` for a link, so each step goes
/// through a descriptor.
pub struct Scratch {
    /// As the JVM knows it.
    path: PathBuf,
    directory: File,
    /// Its path leads through `tmp`, so it is dropped first.
    _guard: TempDir,
    pub tmp: File,
}

impl Scratch {
    pub fn create(root: &File) -> Result<Self> {
        Self::try_create(root).context("cannot make a directory in /tmp")
    }

    fn try_create(root: &File) -> Result<Self> {
        let tmp = locate_inside(root, "/tmp/.")?;
        let mut builder = tempfile::Builder::new();
        let guard = builder.prefix("oxprof-").tempdir_in(path_of(&tmp))?;
        let name = guard.path().file_name().unwrap_or_default();
        let directory = locate_inside(&tmp, name)?;
        ensure!(directory.metadata()?.is_dir(), "it was replaced");
        // The JVM may be any user's. The file that it makes is closed to the others.
        fs::set_permissions(path_of(&directory), Permissions::from_mode(0o1733))?;
        Ok(Self {
            path: Path::new("/tmp").join(name),
            directory,
            _guard: guard,
            tmp,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn agent_options(&self) -> String {
        format!("dir={}", self.path.display())
    }

    /// Puts a copy of the agent here, and returns the JVM's path to it.
    pub fn copy_agent(&self, library: &Path) -> Result<PathBuf> {
        let copy = || {
            let mut copy = File::create_new(path_of(&self.directory).join(AGENT))?;
            io::copy(&mut File::open(library)?, &mut copy)?;
            copy.set_permissions(Permissions::from_mode(0o555))
        };
        copy().with_context(|| format!("cannot copy the agent to {}", self.path.display()))?;
        Ok(self.path.join(AGENT))
    }
}
