// SPDX-License-Identifier: MIT OR Apache-2.0

//! Exports one event of a profile in the format of another viewer.
//!
//! Each format is one file in this folder, and [`FORMATS`] lists them. **To add a format**, write a
//! file with a function `write(view, out)`, declare the module below, and add an entry to
//! [`FORMATS`]. `oxprof export --format` takes its values, its help and its shell completions from
//! that list, so no other code needs to change. `folded.rs` is the shortest example, and
//! `labels.rs` has the names to use for a viewer that knows functions by name alone. Describe the
//! format in `Documentation/exports.rst`, and test it with its real viewer in
//! `tools/oxprof/tests/views/export.rs`.

mod callgrind;
mod dot;
mod firefox;
pub(crate) mod flame;
mod folded;
mod labels;
pub mod pprof;
mod pprof_messages;
mod states;

use crate::{Detail, Filter, Key, Tally, View};
use anyhow::{Result, bail, ensure};
use std::io::{self, Write};

/// Every export format, in the order in which the help lists them.
pub const FORMATS: &[Format] = &[
    Format {
        name: "folded",
        endings: &[".folded", ".collapsed"],
        about: "A line for each stack: `process;outer;...;leaf count`",
        needs: &[Need::Stacks, Need::Shape],
        writer: Writer::Complete(folded::write),
    },
    Format {
        name: "flamegraph",
        endings: &[".svg"],
        about: "An SVG picture to search and zoom in a browser",
        needs: &[Need::Stacks, Need::Shape],
        writer: Writer::Pruned(flame::write),
    },
    Format {
        name: "callgrind",
        endings: &[".callgrind", "callgrind.out"],
        about: "For KCachegrind and callgrind_annotate, with source lines",
        needs: &[Need::Lines],
        writer: Writer::Complete(callgrind::write),
    },
    Format {
        name: "dot",
        endings: &[".dot", ".gv"],
        about: "A call graph for Graphviz",
        needs: &[],
        writer: Writer::Pruned(dot::write),
    },
    Format {
        name: "pprof",
        endings: &[".pb.gz", ".pprof", ".pprof.gz"],
        about: "For pprof, with source lines",
        needs: &[Need::Stacks, Need::Lines, Need::BinaryOutput],
        writer: Writer::Complete(pprof::write),
    },
    Format {
        name: "firefox",
        endings: &[".json"],
        about: "For the Firefox Profiler, with a timeline of each thread",
        needs: &[Need::Stacks, Need::Times],
        writer: Writer::Complete(firefox::write),
    },
];

/// An export format. To export, read a profile into [`Self::tally`], analyse it with at least
/// [`Self::detail`], and pass one of its views to [`Self::export`].
#[derive(Debug)]
pub struct Format {
    /// The name by which the user chooses the format.
    pub name: &'static str,
    /// How the names of such files end.
    pub endings: &'static [&'static str],
    /// A description of one line, for the help.
    pub about: &'static str,
    /// What the format requires of the profile and of the output.
    pub needs: &'static [Need],
    writer: Writer,
}

/// Something that a [`Format`] requires.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// Whole stacks, so the format cannot show call arcs.
    Stacks,
    /// Source lines, for which debug files are read.
    Lines,
    /// The time of each sample, so memory grows with the number of samples.
    Times,
    /// An output that takes bytes which are not text.
    BinaryOutput,
    /// A [`Shape`], which other formats refuse.
    Shape,
}

/// How the stacks of a flame graph or of folded stacks are arranged.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Shape {
    /// What has a root of its own. If this is empty, each program has one.
    pub roots: Vec<Key>,
    /// Whether the sampled function comes first after the root, and then its callers.
    pub bottom_up: bool,
    /// Whether a call of a function that is on the stack already takes the place of that earlier call.
    pub folds_recursion: bool,
}

/// The function that writes a format.
#[derive(Debug)]
enum Writer {
    /// Writes every sample.
    Complete(fn(&View<'_>, &mut dyn Write) -> io::Result<()>),
    /// Leaves out whatever has a share below a threshold, which is in per cent. Given `None`, the
    /// function chooses the threshold.
    Pruned(fn(&View<'_>, Option<f64>, &mut dyn Write) -> io::Result<()>),
}

impl Format {
    /// The format that the name of the file `path` suggests.
    pub fn of_file(path: &std::path::Path) -> Option<&'static Self> {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        // Valgrind's own files have a process ID at the end.
        let name = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        FORMATS
            .iter()
            .find(|format| format.endings.iter().any(|it| name.ends_with(it)))
    }

    /// Makes the tally that keeps what this format needs of the samples that pass `filter`.
    pub fn tally(&self, filter: Filter, shape: Shape) -> Result<Tally> {
        ensure!(
            self.needs.contains(&Need::Shape) || shape == Shape::default(),
            "--by, --bottom-up and --fold-recursion are for flamegraph and folded; leave them out"
        );
        let mut tally = Tally::new(filter);
        tally.keep_times = self.needs.contains(&Need::Times);
        (tally.keep_cpus, tally.shape) = (shape.roots.contains(&Key::Cpu), shape);
        Ok(tally)
    }

    /// Returns the least detail that this format needs.
    pub fn detail(&self) -> Detail {
        if self.needs.contains(&Need::Lines) {
            return Detail::Lines;
        }
        Detail::Functions
    }

    /// Writes `view` in this format. Only pictures accept a `threshold`, which is the least share,
    /// in per cent, of what they show.
    pub fn export(&self, view: &View, threshold: Option<f64>, out: &mut dyn Write) -> Result<()> {
        if self.needs.contains(&Need::Stacks) {
            view.need_stacks("this format")?;
        }
        match self.writer {
            Writer::Pruned(write) => Ok(write(view, threshold, out)?),
            Writer::Complete(write) if threshold.is_none() => Ok(write(view, out)?),
            Writer::Complete(_) => {
                let pruned = FORMATS
                    .iter()
                    .filter(|it| matches!(it.writer, Writer::Pruned(_)));
                let names = Vec::from_iter(pruned.map(|format| format.name)).join(" and ");
                bail!("--threshold is for {names}; the other formats hold every sample")
            }
        }
    }
}
