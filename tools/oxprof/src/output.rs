// SPDX-License-Identifier: MIT OR Apache-2.0

//! Writes a command's result: to standard output, or to a file that is replaced only once the whole
//! result has been written.

use anyhow::{Result, ensure};
use oxprof_host::Output;
use oxprof_views::text::{Printer, Screen};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::ExitCode;

/// Describes standard output for a view. `COLUMNS` and `LINES` override the terminal's size.
/// Colours are used only on a terminal, and not if `NO_COLOR` is set or `TERM` is `dumb`.
pub fn screen() -> Screen {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let window = rustix::termios::tcgetwinsize(io::stdout()).ok();
    let size = |name, actual: Option<u16>| {
        let given = variable(name).and_then(|value| value.parse().ok());
        given.or(actual).filter(|&size| size > 0).map(usize::from)
    };
    Screen {
        width: size("COLUMNS", window.map(|window| window.ws_col)),
        height: size("LINES", window.map(|window| window.ws_row)),
        colour: io::stdout().is_terminal()
            && variable("NO_COLOR").is_none()
            && variable("TERM").as_deref() != Some("dumb"),
    }
}

/// Calls `write` with a printer for standard output, which fits text to the [`screen`].
pub fn show(write: impl FnOnce(&mut Printer<'_>) -> Result<()>) -> Result<ExitCode> {
    print(|out| write(&mut Printer::new(out, screen())))
}

/// Calls `write` with a buffered standard output, and flushes it afterwards.
pub fn print(write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<ExitCode> {
    let mut out = BufWriter::new(io::stdout().lock());
    write(&mut out)?;
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}

/// Fails if `output` is the same file as one of the `inputs`, under any name.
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

/// Opens the output file at `path` for a result that is made from `inputs`. Commands call this
/// before they read their input, so that a bad path is reported at once.
pub fn create(path: &Path, inputs: &[&Path]) -> Result<Output> {
    keep_apart(path, inputs)?;
    Output::plain(path)
}

/// Calls `write` to fill `output`. An earlier file at that path is replaced only if `write`
/// succeeds.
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
