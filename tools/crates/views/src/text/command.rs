// SPDX-License-Identifier: MIT OR Apache-2.0

//! Shortens command lines so that they still tell similar processes apart.

use super::{shorten, width};
use crate::pattern::base_name;
use oxprof_profile::text::printable;
use oxprof_profile::{BString, Process, Profile};
use rustc_hash::{FxHashMap, FxHashSet};

/// Joins `arguments` into one printable line.
pub(crate) fn command_line(arguments: &[BString]) -> String {
    let words: Vec<_> = arguments.iter().map(|word| printable(word)).collect();
    words.join(" ")
}

/// Describes processes by their command lines.
///
/// A build runs the same compiler hundreds of times with nearly the same arguments. This type
/// counts how common each argument is, so that a shortened line can keep the rare ones.
pub(crate) struct Commands<'a> {
    /// For each process name and argument, the number of processes that have both.
    uses: FxHashMap<(&'a BString, &'a BString), usize>,
}

impl<'a> Commands<'a> {
    pub fn new(profile: &'a Profile) -> Self {
        let mut uses = FxHashMap::default();
        for process in profile.processes.rows() {
            for argument in process.arguments.iter().collect::<FxHashSet<_>>() {
                *uses.entry((&process.name, argument)).or_default() += 1;
            }
        }
        Self { uses }
    }

    /// Returns the name and the arguments of `process` in at most `limit` columns.
    ///
    /// If the arguments do not all fit, operands are kept before options, inputs before output
    /// files, and rare arguments before common ones. A compiler therefore keeps its source file.
    pub fn describe(&self, process: &Process, limit: usize) -> String {
        let name = crate::group::name(&process.name);
        let arguments = process.arguments.get(1..).unwrap_or_default();
        let whole = format!("{name} {}", command_line(arguments));
        if width(whole.trim_end()) <= limit {
            return whole.trim_end().to_owned();
        }
        let mut ranked: Vec<usize> = (0..arguments.len()).collect();
        ranked.sort_by_key(|&index| {
            let is_output = index > 0
                && (arguments[index - 1] == "-o" || arguments[index - 1].starts_with(b"-M"));
            let uses = self.uses.get(&(&process.name, &arguments[index]));
            (arguments[index].starts_with(b"-"), is_output, uses)
        });
        let mut room = limit.saturating_sub(width(&name) + 2);
        let mut kept: Vec<Option<String>> = vec![None; arguments.len()];
        for (rank, index) in ranked.into_iter().enumerate() {
            let mut word = printable(&arguments[index]).into_owned();
            // Three columns are set aside for each word: its own space, and a `…` with a space
            // before it.
            let most = room.saturating_sub(3);
            if width(&word) > most && rank == 0 {
                word = shorten(base_name(&word), most).into_owned();
            }
            if width(&word) > most || arguments[index].starts_with(b"-") && rank > 0 {
                break;
            }
            let mut earlier = kept.iter().flatten();
            if !earlier.any(|other| base_name(other) == base_name(&word)) {
                room -= room.min(width(&word) + 3);
                kept[index] = Some(word);
            }
        }
        kept.dedup();
        let words = kept.iter().map(|word| word.as_deref().unwrap_or("…"));
        Vec::from_iter(std::iter::once(&*name).chain(words)).join(" ")
    }
}
