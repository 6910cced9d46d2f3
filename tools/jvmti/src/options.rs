// SPDX-License-Identifier: MIT OR Apache-2.0

//! Parses the agent's options, which follow the `=` of `-agentpath`.

use std::path::PathBuf;

/// What the user, or oxprof, has asked of the agent.
pub struct Options {
    /// Where the jitdump file goes.
    pub directory: PathBuf,
    /// Write `/tmp/perf-PID.map` too.
    pub perf_map: bool,
    /// Log each event on standard error.
    pub debug: bool,
}

impl Options {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut options = Self {
            directory: "/tmp".into(),
            perf_map: false,
            debug: false,
        };
        for option in text.split(',').map(str::trim) {
            match (option, option.strip_prefix("dir=")) {
                ("", _) => {}
                ("perfmap", _) => options.perf_map = true,
                ("debug", _) => options.debug = true,
                (_, Some(path)) if !path.is_empty() => options.directory = path.into(),
                _ => {
                    return Err(format!(
                        "unknown option {option:?}; use dir=PATH, perfmap or debug, with commas \
                         between them"
                    ));
                }
            }
        }
        Ok(options)
    }
}
