// SPDX-License-Identifier: MIT OR Apache-2.0

//! Writes an output file without destroying an earlier file if the run fails.

use crate::patient_file::PatientFile;
use anyhow::{Context, Result, anyhow, bail};
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use tempfile::TempPath;

/// A file that a command writes, such as a recording or an export.
///
/// The file is written under a temporary name in its final folder, and gets its real name from
/// [`Self::publish`]. If it is dropped before that, it is deleted, and an earlier file with the
/// same name is left as it was. Under `sudo` the file belongs to the user who ran `sudo`.
///
/// A pipe or a character device cannot be renamed into place, and so is written directly.
pub struct Output {
    file: File,
    /// Makes the writes instead of `file`, after [`Self::yield_to_ending`].
    patient: Option<PatientFile>,
    path: PathBuf,
    temporary: Option<TempPath>,
    keep_old: bool,
}

impl Output {
    /// Creates a recording. Only its owner may read it, and an earlier file becomes `PATH.old`.
    pub fn recording(path: &Path) -> Result<Self> {
        Self::create(path, 0o600, true)
    }

    /// Creates any other file. It gets the usual mode, and replaces an earlier file.
    pub fn plain(path: &Path) -> Result<Self> {
        Self::create(path, 0o666, false)
    }

    fn create(path: &Path, mode: u32, keep_old: bool) -> Result<Self> {
        let (file, temporary) = if is_written_in_place(path)? {
            // Seeking to the end keeps what a shell's `>>` is meant to keep. Append mode would
            // do that too, but would stop the caller from seeking back.
            let file = File::options().write(true).open(path).inspect(|mut file| {
                let _ = file.seek(SeekFrom::End(0));
            });
            (file.map_err(|error| explain(path, error))?, None)
        } else {
            let folder = path.parent().filter(|up| !up.as_os_str().is_empty());
            let (file, name) = tempfile::Builder::new()
                .prefix(".oxprof-")
                .permissions(Permissions::from_mode(mode))
                .tempfile_in(folder.unwrap_or(Path::new(".")))
                .map_err(|error| explain(path, error.kind().into()))?
                .into_parts();
            if let Some((user, group)) = crate::sudo::caller() {
                // Some file systems have no owners, and the file is of use all the same.
                let _ = rustix::fs::fchown(&file, Some(user), Some(group));
            }
            (file, Some(name))
        };
        Ok(Self {
            file,
            patient: None,
            path: path.to_owned(),
            temporary,
            keep_old,
        })
    }

    /// From now on, a write that hangs fails soon after the [end of the run](crate::ending) has been
    /// asked for. This starts a thread.
    pub fn yield_to_ending(&mut self) -> Result<()> {
        let patient = self.file.try_clone().and_then(PatientFile::new);
        self.patient = Some(patient.map_err(|error| self.explain(error))?);
        Ok(())
    }

    /// The name that the file has once it is published.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether writes go straight to [`Self::path`], as they do for a pipe or a published file.
    pub fn is_in_place(&self) -> bool {
        self.temporary.is_none()
    }

    /// Gives the file its real name, if that has not been done. Writing can go on afterwards.
    pub fn publish(&mut self) -> Result<()> {
        let Some(temporary) = self.temporary.take() else {
            return Ok(());
        };
        let old = crate::path::with_suffix(&self.path, ".old");
        let moved = self.keep_old && self.path.symlink_metadata().is_ok();
        if moved {
            fs::rename(&self.path, &old).with_context(|| {
                let path = self.path.display();
                format!("cannot keep {path} as {path}.old; name another file with -o")
            })?;
        }
        temporary.persist(&self.path).map_err(|failure| {
            if moved {
                let _ = fs::rename(&old, &self.path);
            }
            explain(&self.path, failure.error)
        })
    }

    /// Turns a failed write into a line with the file's name and the remedy.
    pub fn explain(&self, error: io::Error) -> anyhow::Error {
        explain(&self.path, error)
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.patient {
            Some(patient) => patient.write(bytes),
            None => self.file.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for Output {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.file.seek(position)
    }
}

fn is_written_in_place(path: &Path) -> Result<bool> {
    let Ok(kind) = path.metadata().map(|found| found.file_type()) else {
        return Ok(false);
    };
    if kind.is_dir() || kind.is_block_device() || kind.is_socket() {
        bail!("{} is not a file; name a file with -o", path.display());
    }
    // Each of these paths is a link to an open descriptor, and the link must not be replaced.
    let descriptors = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"];
    Ok(!kind.is_file() || descriptors.iter().any(|link| path.starts_with(link)))
}

fn explain(path: &Path, error: io::Error) -> anyhow::Error {
    let cause = match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => "the disk is full; free some space or",
        ErrorKind::NotFound => "its folder does not exist; create it or",
        _ => &format!("{error};"),
    };
    anyhow!(
        "cannot write {}: {cause} name another file with -o",
        path.display()
    )
}
