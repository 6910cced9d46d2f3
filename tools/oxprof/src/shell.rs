// SPDX-License-Identifier: MIT OR Apache-2.0

//! A shell's conventions, for the commands that we run and those that we suggest.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ExitCode, ExitStatus};

/// `path` as one word of a command.
pub fn quote(path: &Path) -> String {
    // Only a NUL cannot be quoted, and no path has one.
    let text = path.to_string_lossy();
    shlex::try_quote(&text).unwrap_or_default().into_owned()
}

/// A command's own code, or 128 plus the signal that ended it.
pub fn exit_code(status: ExitStatus) -> ExitCode {
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    ExitCode::from(code.unwrap_or(1) as u8)
}

pub use oxprof_host::signals::keep_exit_statuses;
