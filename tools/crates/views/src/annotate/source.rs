// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds and reads the text of source files.

use super::Settings;
use oxprof_profile::text::printable;
use oxprof_profile::{BString, ByteSlice, File};
use oxprof_symbols::{BUNDLED_SOURCES, Found, beneath, open_regular};
use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::Path;

/// The most bytes that are read of one source file.
const MAX_SIZE: u64 = 64 << 20;
const TAB_STOP: usize = 8;

/// The lines of each source file that was found, by the path that the debug information gives.
#[derive(Debug, Default)]
pub(crate) struct Texts(BTreeMap<BString, Vec<BString>>);

impl Texts {
    /// Returns a line as printable text with its tabs expanded. Line numbers count from 1.
    pub fn line(&self, path: &BString, number: u32) -> Option<String> {
        let line = self.0.get(path)?.get((number as usize).checked_sub(1)?)?;
        let (mut text, mut padding) = (String::new(), 0);
        for piece in line.trim_ascii_end().split_str("\t").map(printable) {
            text += &format!("{:padding$}{piece}", "");
            padding = TAB_STOP - crate::text::width(&piece) % TAB_STOP;
        }
        Some(text)
    }
}

/// Finds the source files of one binary.
pub(crate) struct SourceFiles<'a> {
    /// The binary as the profile describes it.
    pub file: &'a File,
    /// The binary and its debug file as they were found.
    pub found: &'a Found,
    pub settings: Settings<'a>,
}

impl SourceFiles<'_> {
    /// Reads the source files at `paths`, and adds a warning for those that cannot be shown.
    ///
    /// A file is looked for in the user's directories and bundles, then at its own path, and then
    /// on debuginfod servers. The file at its own path is refused if it is newer than the binary,
    /// because its lines may have moved.
    pub fn read<'p>(
        &self,
        paths: impl Iterator<Item = &'p BString>,
        warnings: &mut Vec<String>,
    ) -> Texts {
        let (mut texts, mut missing) = (Texts::default(), Vec::new());
        let paths: BTreeSet<_> = paths.filter(|path| !path.is_empty()).collect();
        for name in paths {
            let path = name.to_path_lossy();
            let at_path = open_regular(&path).ok();
            let is_newer = (at_path.iter()).any(|file| self.found.is_older_than(self.file, file));
            let (search, build_id) = (self.settings.search, &self.file.build_id);
            let fetched = || open_regular(&search.fetch_source(build_id, name, warnings)?).ok();
            let file = self.given(&path).or(at_path.filter(|_| !is_newer));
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

    /// Opens `path` in one of the user's source directories or in a bundle. In a source directory,
    /// ever shorter tails of the path are tried, as the tree may have been built elsewhere.
    fn given(&self, path: &Path) -> Option<std::fs::File> {
        let components: Vec<_> = path.iter().collect();
        let ends = (0..components.len()).map(|skip| components[skip..].iter().collect());
        let ends: Vec<std::path::PathBuf> = ends.collect();
        let trees = self.settings.source_dirs.iter();
        let in_trees = trees.flat_map(|tree| ends.iter().map(|end| beneath(tree, end)));
        let bundles = self.settings.search.symbol_dirs.iter();
        let in_bundles = bundles.map(|root| beneath(&root.join(BUNDLED_SOURCES), path));
        let mut places = in_trees.chain(in_bundles);
        places.find_map(|place| open_regular(&place).ok())
    }
}

/// Reads `file` and splits it into lines as a compiler does: at LF, CR LF or CR. A UTF-8 byte order
/// mark is dropped.
fn lines(file: std::fs::File) -> Option<Vec<BString>> {
    let mut bytes = Vec::new();
    file.take(MAX_SIZE).read_to_end(&mut bytes).ok()?;
    let text = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes);
    let lines = text.lines().flat_map(|line| line.split_str("\r"));
    Some(lines.map(BString::from).collect())
}
