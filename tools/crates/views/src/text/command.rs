// SPDX-License-Identifier: MIT OR Apache-2.0

//! Command lines, shortened so that they still say which of many like processes is meant.

use super::{shorten, width};
use crate::pattern::base_name;
use oxprof_profile::text::printable;
use oxprof_profile::{BString, Process, Profile};
use rustc_hash::{FxHashMap, FxHashSet};

/// `arguments` as one printable line.
pub(crate) fn command_line(arguments: &[BString]) -> String {
    let words: Vec<_> = arguments.iter().map(|word| printable(word)).collect();
    words.join(" ")
}

/// Knows which arguments the processes of each program share.
pub(crate) struct Commands<'a> {
    /// How many processes of a name have an argument.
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

    /// The name and arguments of `process` in `limit` columns. If they do not fit, operands are
    /// kept before options, and rare ones before common ones: a compiler keeps its source file.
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
            let word = printable(&arguments[index]);
            // Each word may need a space and a mark of omission before it.
            let most = room.saturating_sub(3);
            let word = match width(&word) > most && rank == 0 {
                true => shorten(base_name(&word), most).into_owned(),
                false => word.into_owned(),
            };
            if width(&word) > most || arguments[index].starts_with(b"-") && rank > 0 {
                break;
            }
            if !kept
                .iter()
                .flatten()
                .any(|other| base_name(other) == base_name(&word))
            {
                room -= room.min(width(&word) + 3);
                kept[index] = Some(word);
            }
        }
        kept.dedup();
        let words = kept.iter().map(|word| word.as_deref().unwrap_or("…"));
        std::iter::once(&*name)
            .chain(words)
            .collect::<Vec<_>>()
            .join(" ")
    }
}
