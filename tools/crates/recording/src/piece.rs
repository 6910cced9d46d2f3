// SPDX-License-Identifier: MIT OR Apache-2.0

//! The file names of the pieces of a rotating recorder.
//!
//! A name holds the time at which the piece began, so the order of the names is that of the pieces. A piece
//! that has yet to be pushed says so in its name too, and is renamed as that goes on.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

const PREFIX: &str = "oxprof-";

/// The parts of a piece's name.
///
/// # Examples
///
/// ```
/// use oxprof_recording::PieceName;
///
/// let mut name = PieceName::new(std::time::UNIX_EPOCH, Some(2));
/// assert_eq!(name.to_string(), "oxprof-19700101T000000.000Z.unsent2.data");
/// assert_eq!(PieceName::of(name.to_string().as_ref()), Some(name.clone()));
/// name.pushed = None;
/// assert_eq!(name.to_string(), "oxprof-19700101T000000.000Z.data");
/// assert_eq!(PieceName::of("oxprof-notes.data".as_ref()), None);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PieceName {
    time: String,
    /// How many of the piece's requests are done with, while others are waiting to be pushed.
    pub pushed: Option<usize>,
}

impl PieceName {
    /// The name of a piece that begins at `time`.
    pub fn new(time: SystemTime, pushed: Option<usize>) -> Self {
        let time = humantime::format_rfc3339_millis(time)
            .to_string()
            .replace(['-', ':'], "");
        Self { time, pushed }
    }

    /// Reads the last component of `path`. Returns `None` if that is not the name of a piece.
    pub fn of(path: &Path) -> Option<Self> {
        let text = path.file_name()?.to_str()?;
        let (time, state) = text
            .strip_prefix(PREFIX)?
            .strip_suffix(".data")?
            .split_at_checked(20)?;
        let name = Self {
            time: time.into(),
            pushed: state
                .strip_prefix(".unsent")
                .map(|it| it.parse().unwrap_or(0)),
        };
        (time.ends_with('Z') && name.to_string() == text).then_some(name)
    }

    /// The path that the piece which was at `path` has now, if it still exists.
    pub fn find_again(path: &Path) -> Option<PathBuf> {
        let (name, folder) = (Self::of(path)?, Path::new(".").join(path.parent()?));
        let mut paths = folder.read_dir().ok()?.flatten().map(|it| it.path());
        paths.find(|it| Self::of(it).is_some_and(|other| other.time == name.time))
    }
}

impl std::fmt::Display for PieceName {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.pushed {
            None => write!(out, "{PREFIX}{}.data", self.time),
            Some(0) => write!(out, "{PREFIX}{}.unsent.data", self.time),
            Some(done) => write!(out, "{PREFIX}{}.unsent{done}.data", self.time),
        }
    }
}
