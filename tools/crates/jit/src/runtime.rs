// SPDX-License-Identifier: MIT OR Apache-2.0

//! Recognises the common JITs, to tell their users which flag names their code.

use oxprof_profile::ByteSlice;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    Java,
    Node,
    Python,
    Other,
}

impl Runtime {
    /// Judges by the name of a program or library.
    pub fn of_name(name: &[u8]) -> Self {
        match name {
            b"java" | b"libjvm.so" => Self::Java,
            b"node" | b"nodejs" => Self::Node,
            _ if name.starts_with(b"libnode.so") => Self::Node,
            _ if name.starts_with(b"python") || name.starts_with(b"libpython") => Self::Python,
            _ => Self::Other,
        }
    }

    /// Judges by the text of `/proc/PID/maps`.
    pub fn of_maps(maps: &[u8]) -> Option<Self> {
        let names = maps.lines().filter_map(|line| {
            let line = line.strip_suffix(b" (deleted)").unwrap_or(line);
            line.rsplit_once_str("/").map(|(_, name)| name)
        });
        let mut runtimes = names.map(Self::of_name);
        runtimes.find(|&runtime| runtime != Self::Other)
    }

    /// How to make it report each piece of code at once.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::Java => {
                "record it as the command or with -p, which load the agent, or start it with \
                 -agentpath:liboxprof_jvmti.so"
            }
            Self::Node => "start node with --perf-basic-prof",
            Self::Python => "start Python with -X perf",
            Self::Other => {
                "if it has a JIT, turn on its perf map or jitdump output, flushed at each entry"
            }
        }
    }
}
