// SPDX-License-Identifier: MIT OR Apache-2.0

//! Recognises the common JIT runtimes, so that a warning can tell the user which option makes the
//! runtime report the names of its code.

use crate::Process;
use serde::{Deserialize, Serialize};

/// The language runtime that generates a process's anonymous code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Runtime {
    /// A JVM.
    Java,
    /// Node.js.
    Node,
    /// CPython.
    Python,
    /// .NET.
    Dotnet,
    /// Another JIT, or none.
    Other,
}

impl Runtime {
    /// Returns the runtime of the first of `paths` whose file name is that of a known runtime's
    /// program or library.
    pub fn of_paths<'a>(paths: impl IntoIterator<Item = &'a [u8]>) -> Option<Self> {
        paths.into_iter().find_map(|path| {
            Some(match path.rsplit(|&byte| byte == b'/').next()? {
                b"java" | b"libjvm.so" => Self::Java,
                b"node" | b"nodejs" => Self::Node,
                b"dotnet" | b"libcoreclr.so" => Self::Dotnet,
                name if name.starts_with(b"libnode.so") => Self::Node,
                name if name.starts_with(b"python") => Self::Python,
                name if name.starts_with(b"libpython") => Self::Python,
                _ => return None,
            })
        })
    }

    /// Recognises the runtime from the name of `process`, or from the first word of its command
    /// line.
    pub fn of_process(process: &Process) -> Self {
        let names = std::iter::once(&process.name).chain(process.arguments.first());
        Self::of_paths(names.map(|name| name.as_slice())).unwrap_or(Self::Other)
    }

    /// Returns advice for the user on how to make this runtime report its code without delay.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::Java => {
                "run java with -agentpath:liboxprof_jvmti.so, as `oxprof record -- java` and -p do"
            }
            Self::Node => "run node with --perf-basic-prof",
            Self::Python => "run python with -X perf",
            Self::Dotnet => "set DOTNET_PerfMapEnabled=1",
            Self::Other => "if it has a JIT, have that write and flush a jitdump or perf map",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Runtime;

    #[test]
    fn a_runtime_is_told_by_the_last_part_of_a_path() {
        let of = |paths: &[&str]| Runtime::of_paths(paths.iter().map(|path| path.as_bytes()));
        assert_eq!(of(&["gradle", "/jdk/bin/java"]), Some(Runtime::Java));
        assert_eq!(of(&["/usr/lib/libnode.so.108"]), Some(Runtime::Node));
        assert_eq!(of(&["python3.13", "node"]), Some(Runtime::Python));
        assert_eq!(of(&["/opt/java/app", "node_exporter", ""]), None);
    }
}
