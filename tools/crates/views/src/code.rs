// SPDX-License-Identifier: MIT OR Apache-2.0

//! Gives each piece of code the one name that all views show for it.

use crate::pattern::{self, base_name};
use anyhow::{Result, bail, ensure};
use oxprof_profile::text::printable;
use oxprof_profile::{BString, FileId, FileKind, Id, Location, LocationId, Profile, SourceFrame};
use oxprof_symbols::demangle;
use rustc_hash::FxHashMap;

/// Finds the source of a location, innermost frame first.
pub type Lookup<'a> = &'a mut dyn FnMut(&Profile, LocationId) -> Vec<SourceFrame>;

/// How closely a view looks at code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    /// Only the functions that the profile names. No debug file is opened.
    Functions,
    /// Also the line that each of those functions was at.
    Lines,
    /// Also the functions that were inlined there, as frames of their own.
    Inlined,
}

/// What a view shows as one function.
#[derive(Debug)]
pub(crate) struct Routine {
    /// The first of the profile's files that is this version of this file.
    pub file: FileId,
    /// Printable and demangled. No other routine of the file has it.
    pub name: String,
    /// The length of `name` without the suffix that tells it from its namesakes.
    plain: usize,
    /// As the file spells it; empty if the code has no name.
    pub symbol: BString,
    pub start: u64,
    pub size: u64,
    pub inlined: bool,
}

impl Routine {
    /// The name that it may share with other routines of its file.
    pub fn plain_name(&self) -> &str {
        &self.name[..self.plain]
    }
}

/// A source line of a routine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Line {
    pub routine: u32,
    /// Indexes [`Code::sources`]; 0 if unknown.
    pub source: u32,
    pub number: u32,
}

/// One frame: indexes of [`Code::routines`] and [`Code::lines`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Site {
    pub routine: u32,
    pub line: u32,
}

/// The names of a profile's files, functions and lines.
#[derive(Debug, Default)]
pub struct Code {
    pub(crate) routines: Vec<Routine>,
    pub(crate) lines: Vec<Line>,
    /// Paths of source files. The first is empty.
    pub(crate) sources: Vec<String>,
    file_names: Vec<String>,
    /// The frames of each location in turn, outermost first.
    sites: Vec<Site>,
    /// Where each location's frames begin, and where the last one's end.
    bounds: Vec<u32>,
    show_inlined: bool,
}

impl Code {
    /// Names every location of `profile`.
    pub fn new(profile: &Profile, detail: Detail, lookup: Lookup<'_>) -> Self {
        let (same_file, file_names) = name_files(profile);
        let mut builder = Builder {
            profile,
            same_file,
            code: Self {
                sources: vec![String::new()],
                file_names,
                bounds: vec![0],
                show_inlined: detail == Detail::Inlined,
                ..Self::default()
            },
            routines: FxHashMap::default(),
            lines: FxHashMap::default(),
            sources: FxHashMap::from_iter([(BString::default(), 0)]),
        };
        for (id, location) in profile.locations.iter() {
            match detail {
                Detail::Functions => builder.add(location, &[]),
                _ => builder.add(location, &lookup(profile, id)),
            }
        }
        builder.code.part_namesakes();
        builder.code
    }

    /// The frames that views show for `location`, outermost first. There is at least one.
    #[inline]
    pub(crate) fn sites(&self, location: LocationId) -> &[Site] {
        let all = self.all_sites(location);
        if self.show_inlined { all } else { &all[..1] }
    }

    /// Likewise, but with the inlined frames that views do not show.
    #[inline]
    pub(crate) fn all_sites(&self, location: LocationId) -> &[Site] {
        let index = location.index();
        &self.sites[self.bounds[index] as usize..self.bounds[index + 1] as usize]
    }

    /// The routine that holds `location`, whatever was inlined there.
    pub(crate) fn holder(&self, location: LocationId) -> u32 {
        self.all_sites(location)[0].routine
    }

    pub(crate) fn routine(&self, index: u32) -> &Routine {
        &self.routines[index as usize]
    }

    /// The name of the function that holds `location`.
    pub fn function_name(&self, location: LocationId) -> &str {
        &self.routine(self.holder(location)).name
    }

    /// A short name for `file` that no other file has.
    pub fn file_name(&self, file: FileId) -> &str {
        &self.file_names[file.index()]
    }

    /// Marks the locations that are in a function which the user means by `wanted`.
    pub fn locations_in(&self, wanted: &str) -> Result<Vec<bool>> {
        let found = self.find(wanted)?;
        let is_in = |id| {
            self.all_sites(id)
                .iter()
                .any(|site| found[site.routine as usize])
        };
        Ok((0..self.bounds.len() - 1)
            .map(LocationId::from_index)
            .map(is_in)
            .collect())
    }

    /// Marks the routines that the user means by `wanted`: those with just that name, or if there
    /// are none, those that it abbreviates or matches.
    pub(crate) fn find(&self, wanted: &str) -> Result<Vec<bool>> {
        ensure!(
            !wanted.is_empty(),
            "a function's name is empty; give one, or `*` for any"
        );
        let typed = printable(wanted.as_bytes());
        let is_shown = |it: &Routine| self.show_inlined || !it.inlined;
        let exact =
            |it: &Routine| it.name == typed || it.plain_name() == typed || it.symbol == wanted;
        let short = |it: &Routine| pattern::abbreviates(&typed, &it.name);
        let starred = |it: &Routine| pattern::matches(&typed, &it.name);
        for test in [&exact as &dyn Fn(&Routine) -> bool, &short, &starred] {
            let found: Vec<bool> = self
                .routines
                .iter()
                .map(|it| is_shown(it) && test(it))
                .collect();
            if found.contains(&true) {
                return Ok(found);
            }
        }
        let lower = typed.to_lowercase();
        let shown = self.routines.iter().filter(|it| is_shown(it));
        let names = shown.map(|routine| routine.name.as_str());
        let near = names.filter(|name| name.to_lowercase().contains(&lower));
        match near.min_by_key(|name| name.len()) {
            Some(name) => bail!(
                "no function `{typed}` is in the profile; try `{}` or `*{typed}*`",
                crate::text::shorten(name, 80)
            ),
            None => bail!(
                "no function `{typed}` is in the profile; `report --by function` lists them, \
                 and `--inline` adds the inlined ones"
            ),
        }
    }

    /// Appends the start, or the source file if inlined, to each name that a file has twice.
    fn part_namesakes(&mut self) {
        let mut uses = FxHashMap::<_, u32>::default();
        for routine in &self.routines {
            *uses.entry((routine.file, &routine.name)).or_default() += 1;
        }
        let routines = self.routines.iter();
        let shared: Vec<bool> = routines.map(|it| uses[&(it.file, &it.name)] > 1).collect();
        let mut taken = FxHashMap::<_, u32>::default();
        for (routine, _) in self.routines.iter_mut().zip(shared).filter(|it| it.1) {
            if !routine.inlined {
                routine.name += &format!("@{:#x}", routine.start);
            }
            let nth = taken
                .entry((routine.file, routine.name.clone()))
                .or_default();
            *nth += 1;
            if *nth > 1 {
                routine.name += &format!("#{nth}");
            }
        }
    }
}

/// What makes two frames the same routine, within a file.
#[derive(PartialEq, Eq, Hash)]
enum Identity<'a> {
    /// A function. In the kernel, an address can have had another owner before.
    Function(u64, &'a [u8]),
    /// A JIT compiles one method many times.
    Compiled(&'a [u8]),
    /// By its symbol and source file.
    Inlined(BString, u32),
    Offset(u64),
    /// Addresses that mean nothing outside their process, or after a reboot.
    Rest,
}

struct Builder<'a> {
    profile: &'a Profile,
    same_file: Vec<FileId>,
    code: Code,
    routines: FxHashMap<(FileId, Identity<'a>), u32>,
    lines: FxHashMap<Line, u32>,
    sources: FxHashMap<BString, u32>,
}

impl<'a> Builder<'a> {
    fn add(&mut self, location: &Location, frames: &[SourceFrame]) {
        let file = self.same_file[location.file.index()];
        let holder = self.holder(file, location);
        let mut frames = frames.iter().rev();
        let own = frames.next();
        let source = own.map_or(0, |frame| self.source(&frame.path));
        self.push_site(holder, source, own.map_or(0, |frame| frame.line));
        for frame in frames {
            let source = self.source(&frame.path);
            let identity = Identity::Inlined(frame.function.clone(), source);
            let routine = self.routine(file, identity, &frame.function, 0, 0);
            self.push_site(routine, source, frame.line);
        }
        self.code.bounds.push(self.code.sites.len() as u32);
    }

    fn holder(&mut self, file: FileId, location: &Location) -> u32 {
        let profile = self.profile;
        let kind = profile.files[file].kind;
        let Some(function) = location.function.map(|id| &profile.functions[id]) else {
            let identity = match kind {
                FileKind::Elf | FileKind::Vdso => Identity::Offset(location.offset),
                _ => Identity::Rest,
            };
            return self.routine(file, identity, b"", location.offset, 0);
        };
        let identity = match (kind, function.name.is_empty()) {
            (_, true) => Identity::Offset(function.start),
            (FileKind::Jit, _) => Identity::Compiled(&function.name),
            _ => Identity::Function(function.start, &function.name),
        };
        self.routine(
            file,
            identity,
            &function.name,
            function.start,
            function.size,
        )
    }

    fn routine(
        &mut self,
        file: FileId,
        identity: Identity<'a>,
        symbol: &[u8],
        start: u64,
        size: u64,
    ) -> u32 {
        let key = (file, identity);
        if let Some(&index) = self.routines.get(&key) {
            return index;
        }
        let file_name = self.code.file_name(file);
        let readable = || printable(&demangle(symbol)).into_owned();
        let name = match key.1 {
            Identity::Function(..) | Identity::Compiled(_) => readable(),
            Identity::Inlined(..) if symbol.is_empty() => "[unknown] (inlined)".to_owned(),
            Identity::Inlined(..) => readable() + " (inlined)",
            Identity::Offset(offset) => format!("{file_name}+{offset:#x}"),
            Identity::Rest => file_name.to_owned(),
        };
        let index = self.code.routines.len() as u32;
        self.code.routines.push(Routine {
            file,
            plain: name.len(),
            name,
            symbol: symbol.into(),
            start,
            size,
            inlined: matches!(key.1, Identity::Inlined(..)),
        });
        self.routines.insert(key, index);
        index
    }

    fn source(&mut self, path: &BString) -> u32 {
        if let Some(&index) = self.sources.get(path) {
            return index;
        }
        let index = self.code.sources.len() as u32;
        self.code.sources.push(printable(path).into_owned());
        self.sources.insert(path.clone(), index);
        index
    }

    fn push_site(&mut self, routine: u32, source: u32, number: u32) {
        let line = Line {
            routine,
            source,
            number,
        };
        let line = *self.lines.entry(line).or_insert_with(|| {
            self.code.lines.push(line);
            self.code.lines.len() as u32 - 1
        });
        self.code.sites.push(Site { routine, line });
    }
}

/// For each file, the first that is the same version of the same file, and a name for it: its base
/// name if that is enough, else its path, else that and a number.
fn name_files(profile: &Profile) -> (Vec<FileId>, Vec<String>) {
    let mut versions = FxHashMap::default();
    let same: Vec<FileId> = (profile.files.iter())
        .map(|(id, file)| {
            let known = !file.build_id.is_empty() || file.stamp.is_some();
            let apart = file.kind == FileKind::Jit || (file.kind == FileKind::Elf && !known);
            let stamp = file.stamp.filter(|_| file.build_id.is_empty());
            let version = (&file.path, &file.build_id, stamp, apart.then_some(id));
            *versions.entry(version).or_insert(id)
        })
        .collect();
    let files = profile.files.rows().iter();
    let paths: Vec<_> = files.map(|file| printable(&file.path)).collect();
    let mut seen = vec![false; paths.len()];
    for location in profile.locations.rows() {
        seen[same[location.file.index()].index()] = true;
    }
    let mut sole_path = FxHashMap::<&str, Option<&str>>::default();
    for (path, _) in paths.iter().zip(&seen).filter(|(_, seen)| **seen) {
        let sole = sole_path.entry(base_name(path)).or_insert(Some(path));
        *sole = sole.filter(|sole| sole == path);
    }
    let mut uses = FxHashMap::<&str, u32>::default();
    let mut names: Vec<String> = Vec::new();
    for (index, path) in paths.iter().enumerate() {
        if same[index].index() != index {
            names.push(names[same[index].index()].clone());
            continue;
        }
        if !seen[index] {
            names.push(path.to_string());
            continue;
        }
        let name = sole_path[base_name(path)].map_or(&**path, base_name);
        let nth = uses.entry(name).or_default();
        *nth += 1;
        names.push(match nth {
            1 => name.to_owned(),
            _ => format!("{name}#{nth}"),
        });
    }
    (same, names)
}
