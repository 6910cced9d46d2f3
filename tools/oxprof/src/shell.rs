// SPDX-License-Identifier: MIT OR Apache-2.0

//! Follows a shell's conventions for the commands that oxprof runs and the ones that it suggests.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ExitCode, ExitStatus};

/// Quotes `path` so that a shell takes it as one word.
pub fn quote(path: &Path) -> String {
    // Only a NUL cannot be quoted, and no path has one.
    let text = path.to_string_lossy();
    shlex::try_quote(&text).unwrap_or_default().into_owned()
}

/// The code to exit with after running a command: the command's own code, or 128 plus the number of
/// the signal that ended it.
pub fn exit_code(status: ExitStatus) -> ExitCode {
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    ExitCode::from(code.unwrap_or(1) as u8)
}
