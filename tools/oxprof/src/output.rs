// SPDX-License-Identifier: MIT OR Apache-2.0

//! Where a command's result goes: standard output, or a file that is replaced whole or not at all.

use anyhow::{Result, ensure};
use oxprof_recording::Output;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::ExitCode;

/// Lets `write` write to standard output.
pub fn print(write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<ExitCode> {
    let mut out = BufWriter::new(io::stdout().lock());
    write(&mut out)?;
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}

/// Refuses an `output` that would take the place of one of the `inputs`.
pub fn keep_apart(output: &Path, inputs: &[&Path]) -> Result<()> {
    let identity = |path: &Path| {
        let found = path.metadata().ok().filter(|found| found.is_file())?;
        Some((found.dev(), found.ino()))
    };
    let taken = identity(output);
    ensure!(
        taken.is_none() || inputs.iter().all(|input| identity(input) != taken),
        "{} is also an input; name another file to write",
        output.display()
    );
    Ok(())
}

/// Begins a file that is made from `inputs`.
pub fn create(path: &Path, inputs: &[&Path]) -> Result<Output> {
    keep_apart(path, inputs)?;
    Output::plain(path)
}

/// Lets `write` fill `output`, which replaces an earlier file only if that succeeds.
pub fn save(
    mut output: Output,
    write: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<ExitCode> {
    let written = {
        let mut out = BufWriter::new(&mut output);
        write(&mut out).and_then(|()| Ok(out.flush()?))
    };
    written.map_err(|error| match error.downcast::<io::Error>() {
        Ok(error) if error.kind() == io::ErrorKind::BrokenPipe => error.into(),
        Ok(error) => output.explain(error),
        Err(error) => error,
    })?;
    output.publish()?;
    Ok(ExitCode::SUCCESS)
}
