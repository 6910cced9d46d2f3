// SPDX-License-Identifier: MIT OR Apache-2.0

//! What the environment asks for: the event, and the directory for the table.

use crate::{layout, sys};
use oxprof_counter::{Event, moment};
use std::sync::OnceLock;

static SETTINGS: OnceLock<Option<Settings>> = OnceLock::new();

/// The choices that `oxprof arcs`, or a user who preloads the library by hand, has made.
pub struct Settings {
    /// What costs are counted in.
    pub event: Event,
    /// Where the table goes. The path is absolute, so a later `chdir` does not move it.
    pub directory: Vec<u8>,
    /// The [`moment`] when the settings were read, from which the reader works out the length of a
    /// tick.
    pub moment: (u64, u64),
}

/// The settings, as they were when the program began. `None`, after a warning, for an unknown
/// event.
pub fn settings() -> Option<&'static Settings> {
    let read = || {
        // `getenv` may not be ready yet, or may be the program's own.
        let environment = sys::read(c"/proc/self/environ").unwrap_or_default();
        let variable = |name: &str| {
            let mut entries = environment.split(|&byte| byte == 0);
            let value = entries.find_map(|e| e.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
            value.filter(|value| !value.is_empty())
        };
        let name = String::from_utf8_lossy(variable(layout::EVENT_VARIABLE).unwrap_or(b"time"));
        let warn = |error| sys::warn(format_args!("{}={name:?}: {error}", layout::EVENT_VARIABLE));
        let event = Event::parse(&name).map_err(warn).ok()?;
        let mut directory = Vec::from(variable(layout::DIRECTORY_VARIABLE).unwrap_or(b"."));
        if !directory.starts_with(b"/") {
            let current = rustix::process::getcwd(Vec::new()).unwrap_or_else(|_| c".".into());
            directory = [current.as_bytes(), &directory].join(&b'/');
        }
        Some(Settings {
            event,
            directory,
            moment: moment(),
        })
    };
    SETTINGS.get_or_init(read).as_ref()
}
