// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds and reads the text of source files.

use crate::Options;
use oxprof_profile::text::printable;
use oxprof_profile::{BString, ByteSlice, File};
use oxprof_symbols::{BUNDLED_SOURCES, Found, Search, beneath, open_regular};
use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::Path;

/// The greatest source file that is read, in bytes.
const MAX_SIZE: u64 = 64 << 20;
const TAB_STOP: usize = 8;

/// The lines of each source file that was found.
#[derive(Debug, Default)]
pub(crate) struct Texts(BTreeMap<BString, Vec<BString>>);

impl Texts {
    /// Printable, with its tabs expanded. Numbers count from 1.
    pub fn line(&self, path: &BString, number: u32) -> Option<String> {
        let line = self.0.get(path)?.get((number as usize).checked_sub(1)?)?;
        let (mut text, mut padding) = (String::new(), 0);
        for piece in line.trim_ascii_end().split_str("\t").map(printable) {
            text += &format!("{:padding$}{piece}", "");
            padding = TAB_STOP - oxprof_views::text::width(&piece) % TAB_STOP;
        }
        Some(text)
    }
}

/// Where the sources of one binary may be.
pub(crate) struct SourceFiles<'a> {
    pub file: &'a File,
    pub found: &'a Found,
    pub search: &'a Search,
    pub options: &'a Options,
}

impl SourceFiles<'_> {
    pub fn read<'p>(
        &self,
        paths: impl Iterator<Item = &'p BString>,
        warnings: &mut Vec<String>,
    ) -> Texts {
        let (mut texts, mut missing) = (Texts::default(), Vec::new());
        let paths: BTreeSet<_> = paths.filter(|path| !path.is_empty()).collect();
        for name in paths {
            let path = name.to_path_lossy();
            let at_home = open_regular(&path).ok();
            let is_newer = at_home
                .as_ref()
                .is_some_and(|file| self.found.is_older_than(self.file, file));
            let fetched = || {
                let place = self
                    .search
                    .fetch_source(&self.file.build_id, name, warnings);
                open_regular(&place?).ok()
            };
            let file = self.given(&path).or(at_home.filter(|_| !is_newer));
            match file.or_else(fetched).and_then(lines) {
                Some(lines) => drop(texts.0.insert(name.clone(), lines)),
                None if is_newer => warnings.push(format!(
                    "{name} has changed since the binary was built, so its text is not shown; \
                     give --source-dir the directory of the version that was compiled"
                )),
                None => missing.push(name),
            }
        }
        let what = match missing[..] {
            [] => return texts,
            [only] => format!("{only} was"),
            [first, ..] => format!("{first} and {} other sources were", missing.len() - 1),
        };
        warnings.push(format!(
            "{what} not found; give --source-dir the source tree"
        ));
        texts
    }

    /// In a bundle, or in a source directory by the longest end of its path that is there.
    fn given(&self, path: &Path) -> Option<std::fs::File> {
        let components: Vec<_> = path.iter().collect();
        let ends = (0..components.len()).map(|skip| components[skip..].iter().collect());
        let ends: Vec<std::path::PathBuf> = ends.collect();
        let trees = self.options.source_dirs.iter();
        let in_trees = trees.flat_map(|tree| ends.iter().map(|end| beneath(tree, end)));
        let bundles = self.search.symbol_dirs.iter();
        let in_bundles = bundles.map(|root| beneath(&root.join(BUNDLED_SOURCES), path));
        let mut places = in_trees.chain(in_bundles);
        places.find_map(|place| open_regular(&place).ok())
    }
}

/// Lines end as a compiler has them end: at LF, CR LF or CR.
fn lines(file: std::fs::File) -> Option<Vec<BString>> {
    let mut bytes = Vec::new();
    file.take(MAX_SIZE).read_to_end(&mut bytes).ok()?;
    let text = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes);
    let lines = text.lines().flat_map(|line| line.split_str("\r"));
    Some(lines.map(BString::from).collect())
}
