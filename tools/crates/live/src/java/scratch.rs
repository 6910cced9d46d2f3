// SPDX-License-Identifier: MIT OR Apache-2.0

//! A directory for the agent's output, in the JVM's own `/tmp`.

use super::AGENT;
use anyhow::{Context, Result, ensure};
use oxprof_host::path::{locate_inside, path_of};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use tempfile::TempDir;

/// The directory. Dropping this deletes it with all that it holds.
///
/// The JVM may be in a container, whose root user can swap anything in its `/tmp` for a link to a
/// file of the host. So every step goes through a descriptor, and none through a path.
pub struct Scratch {
    /// The directory's path as the JVM sees it.
    path: PathBuf,
    directory: File,
    /// Deletes the directory. Its path leads through the descriptor `tmp`, so it must be dropped
    /// first.
    _guard: TempDir,
    /// The JVM's `/tmp`.
    pub tmp: File,
}

impl Scratch {
    /// Makes the directory for a JVM whose root directory is `root`.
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
        // The JVM may run as any user, so anyone may create a file here. The agent gives its own
        // file a mode that keeps other users out.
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

    /// The options that make the agent write here.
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
