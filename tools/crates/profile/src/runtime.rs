// SPDX-License-Identifier: MIT OR Apache-2.0

//! Recognises the common JITs, to tell their users which flag names their code.

use crate::Process;

/// What generates a process's anonymous code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    /// Judges by the first of `paths` that is the program or library of a known runtime.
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

    /// Judges by the name and the command line of `process`.
    pub fn of_process(process: &Process) -> Self {
        let names = std::iter::once(&process.name).chain(process.arguments.first());
        Self::of_paths(names.map(|name| name.as_slice())).unwrap_or(Self::Other)
    }

    /// How to make it report each piece of code at once.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::Java => {
                "run java with -agentpath:liboxprof_jvmti.so, as `oxprof record -- java` and -p do"
            }
            Self::Node => "run node with --perf-basic-prof",
            Self::Python => "run python with -X perf",
            Self::Dotnet => "set DOTNET_PerfMapEnabled=1 and DOTNET_EnableWriteXorExecute=0",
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
