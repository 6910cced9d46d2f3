// SPDX-License-Identifier: MIT OR Apache-2.0

//! Gives each piece of code the one name that all views show for it.

use crate::IndexSet;
use crate::pattern::{self, base_name};
use anyhow::{Result, bail, ensure};
use oxprof_profile::text::printable;
use oxprof_profile::{BString, FileId, FileKind, Id, Location, LocationId, Profile, SourceFrame};
use oxprof_symbols::{demangle, folded_names};
use rustc_hash::FxHashMap;

/// A function that finds the source lines of a location, innermost inlined frame first. It returns
/// no frames if the location has no debug information.
pub type SourceLookup<'a> = &'a mut dyn FnMut(&Profile, LocationId) -> Vec<SourceFrame>;

/// The most bytes of a file's name that become part of the name of its unnamed code.
const MAX_FILE_NAME: usize = 255;

/// How much debug information a view needs. Each level includes the one before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    /// Only the functions that the profile names. No debug file is opened.
    Functions,
    /// Also the source line of each location, within the function that holds it.
    Lines,
    /// Also the functions that were inlined there, as frames of their own.
    Inlined,
}

/// What a view shows as one function.
///
/// This is not the same as a [`Function`](oxprof_profile::Function) of the profile. A routine may
/// also be an inlined function or a piece of unnamed code, and all compilations of one method by a
/// JIT are a single routine.
#[derive(Debug)]
pub(crate) struct Routine {
    /// The file that holds the routine. If the profile lists one version of a file several times,
    /// this is the first of those IDs.
    pub file: FileId,
    /// The name to show, demangled and printable. No other routine of the same file has this name.
    pub name: String,
    /// The length of `name` before any suffix was added to make it unique.
    plain: usize,
    /// The name as the file spells it, so not demangled. It is empty if the code has no name.
    pub symbol: BString,
    /// The offset of the first byte, as the profile gives it. It is 0 for an inlined function.
    pub start: u64,
    pub size: u64,
    pub inlined: bool,
}

impl Routine {
    /// Returns the name without its suffix. Other routines of the file may share this name.
    pub fn plain_name(&self) -> &str {
        &self.name[..self.plain]
    }

    /// Returns the names by which a user may ask for the routine. If it stands for several folded
    /// functions, the name of each will do.
    fn names(&self) -> impl Iterator<Item = &str> {
        let folded = folded_names(self.plain_name().as_bytes());
        let folded = folded.filter_map(|name| std::str::from_utf8(name).ok());
        [&self.name, self.plain_name()].into_iter().chain(folded)
    }
}

/// A source line of a routine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Line {
    pub routine: u32,
    /// An index into [`Code::sources`], or 0 if the source file is unknown.
    pub source: u32,
    /// The line number, or 0 if it is unknown.
    pub number: u32,
    /// For inlined code of the kernel, the routine that holds it. The kernel's hottest lines are in small
    /// helpers, which say little without their users.
    pub holder: Option<u32>,
}

/// One frame as views show it, given by indexes into [`Code::routines`] and [`Code::lines`].
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Frame {
    pub routine: u32,
    pub line: u32,
}

/// The names of a profile's files, functions and source lines.
///
/// A profile identifies code by locations, which are offsets in files. `Code` turns each location
/// into one or more [`Frame`]s, and numbers the routines and lines that those frames refer to.
/// Views can therefore sum costs in plain arrays, and they all agree on what is one function and on
/// how its name is spelt.
#[derive(Debug, Default)]
pub(crate) struct Code {
    pub routines: Vec<Routine>,
    pub lines: IndexSet<Line>,
    /// The printable paths of source files. The first is empty and stands for an unknown file.
    sources: IndexSet<String>,
    /// The name to show for each file, indexed by file ID.
    file_names: Vec<String>,
    /// The frames of each location in turn, outermost first.
    frames: Vec<Frame>,
    /// The frames of location `n` are `frames[bounds[n]..bounds[n + 1]]`.
    bounds: Vec<u32>,
    show_inlined: bool,
}

impl Code {
    /// Names every location of `profile`. `lookup` is not called for [`Detail::Functions`].
    pub fn new(profile: &Profile, detail: Detail, lookup: SourceLookup<'_>) -> Self {
        let (same_file, file_names) = name_files(profile);
        let mut builder = Builder {
            profile,
            same_file,
            code: Self {
                sources: IndexSet::from_iter([String::new()]),
                file_names,
                bounds: vec![0],
                show_inlined: detail == Detail::Inlined,
                ..Self::default()
            },
            routines: FxHashMap::default(),
        };
        for (id, location) in profile.locations.iter() {
            match detail {
                Detail::Functions => builder.add(location, &[]),
                _ => builder.add(location, &lookup(profile, id)),
            }
        }
        builder.code.make_names_unique();
        builder.code
    }

    /// Returns the frames that views show for `location`, outermost first. There is at least one.
    #[inline]
    pub fn frames(&self, location: LocationId) -> &[Frame] {
        let all = self.all_frames(location);
        if self.show_inlined { all } else { &all[..1] }
    }

    /// Returns all known frames of `location`, outermost first, even if inlined ones are not shown.
    #[inline]
    pub fn all_frames(&self, location: LocationId) -> &[Frame] {
        let index = location.index();
        &self.frames[self.bounds[index] as usize..self.bounds[index + 1] as usize]
    }

    /// Returns the index of the routine that holds `location`, ignoring what was inlined there.
    pub fn outer_routine(&self, location: LocationId) -> u32 {
        self.all_frames(location)[0].routine
    }

    pub fn routine(&self, index: u32) -> &Routine {
        &self.routines[index as usize]
    }

    /// Returns the path of the source file that a [`Line`] refers to, which is empty if unknown.
    pub fn source(&self, index: u32) -> &str {
        &self.sources[index as usize]
    }

    /// Returns a short name for `file`, which differs from that of every other sampled file.
    pub fn file_name(&self, file: FileId) -> &str {
        &self.file_names[file.index()]
    }

    /// Marks the routines that the user means by the name `wanted`.
    ///
    /// Three tests are tried in turn, and the first that finds anything decides: the exact name,
    /// the name without its scope or parameters, and the name as a pattern with `*`. If all fail,
    /// the error suggests a similar name.
    pub fn find(&self, wanted: &str) -> Result<Vec<bool>> {
        ensure!(
            !wanted.is_empty(),
            "a function's name is empty; give one, or `*` for any"
        );
        let typed = printable(wanted.as_bytes());
        let is_shown = |it: &Routine| self.show_inlined || !it.inlined;
        let exact = |it: &Routine| {
            let mut symbols = folded_names(&it.symbol).chain([&it.symbol[..]]);
            it.names().any(|name| name == typed) || symbols.any(|it| it == wanted.as_bytes())
        };
        let short = |it: &Routine| it.names().any(|name| pattern::abbreviates(&typed, name));
        let starred = |it: &Routine| it.names().any(|name| pattern::matches(&typed, name));
        for test in [&exact as &dyn Fn(&Routine) -> bool, &short, &starred] {
            let found = Vec::from_iter(self.routines.iter().map(|it| is_shown(it) && test(it)));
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

    /// Adds a suffix to each name that several routines of one file have. A function gets its
    /// start, as in `init@0x1040`. Names that are still equal, such as those of inlined functions,
    /// are numbered from the second on, as in `get (inlined)#2`.
    fn make_names_unique(&mut self) {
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
            let key = (routine.file, routine.name.clone());
            let nth = taken.entry(key).or_default();
            *nth += 1;
            if *nth > 1 {
                routine.name += &format!("#{nth}");
            }
        }
    }
}

/// Identifies a routine within its file: two frames with equal identities are in the same routine.
#[derive(PartialEq, Eq, Hash)]
enum Identity<'a> {
    /// A function, by its start and its symbol. The start is not enough, because the kernel reuses
    /// the addresses of code that it has unloaded.
    Function(u64, &'a [u8]),
    /// A JIT's method, by its name alone, because a JIT compiles one method many times.
    Compiled(&'a [u8]),
    /// An inlined function, by its symbol and the index of its source file.
    Inlined(BString, u32),
    /// Code without a name, by the offset of its function, or of the instruction if none is known.
    Offset(u64),
    /// All other unnamed code of the file. It is not split by address, because these addresses mean
    /// nothing in another process or after a reboot.
    Rest,
}

/// Builds a [`Code`], one location at a time.
struct Builder<'a> {
    profile: &'a Profile,
    /// For each file, the first file of the profile that is the same version of the same file.
    same_file: Vec<FileId>,
    code: Code,
    /// The index in [`Code::routines`] of each routine seen so far.
    routines: FxHashMap<(FileId, Identity<'a>), u32>,
}

impl<'a> Builder<'a> {
    /// Adds the frames of the next location. `sources` lists its source lines, innermost first.
    fn add(&mut self, location: &Location, sources: &[SourceFrame]) {
        let file = self.same_file[location.file.index()];
        let outer = self.outer_routine(file, location);
        let mut sources = sources.iter().rev();
        let own = sources.next();
        let source = own.map_or(0, |frame| self.source(&frame.path));
        self.push_frame(outer, source, own.map_or(0, |frame| frame.line), None);
        let holder = self.profile.files[file].kind.is_kernel().then_some(outer);
        for frame in sources {
            let source = self.source(&frame.path);
            let identity = Identity::Inlined(frame.function.clone(), source);
            let routine = self.routine(file, identity, &frame.function, 0, 0);
            self.push_frame(routine, source, frame.line, holder);
        }
        self.code.bounds.push(self.code.frames.len() as u32);
    }

    /// Returns the index of the routine that holds `location`, adding the routine if it is new.
    fn outer_routine(&mut self, file: FileId, location: &Location) -> u32 {
        let profile = self.profile;
        let kind = profile.files[file].kind;
        let Some(function) = location.function.map(|id| &profile.functions[id]) else {
            let identity = match kind {
                FileKind::Elf | FileKind::Vdso => Identity::Offset(location.offset),
                _ => Identity::Rest,
            };
            return self.routine(file, identity, b"", location.offset, 0);
        };
        let (name, start) = (&function.name, function.start);
        let identity = match kind {
            _ if name.is_empty() => Identity::Offset(start),
            FileKind::Jit => Identity::Compiled(name),
            _ => Identity::Function(start, name),
        };
        self.routine(file, identity, name, start, function.size)
    }

    /// Returns the index of the routine with `identity`, adding the routine if it is new.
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
            Identity::Offset(offset) => {
                // A file can have millions of such routines, so its name must not be long.
                let excess = file_name.len().saturating_sub(MAX_FILE_NAME);
                let end = (excess..).find_map(|start| file_name.get(start..));
                format!("{}+{offset:#x}", end.unwrap_or_default())
            }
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

    /// Returns the index of the source file at `path`, adding the file if it is new.
    fn source(&mut self, path: &BString) -> u32 {
        let (sources, path) = (&mut self.code.sources, printable(path));
        let known = sources.get_index_of(&*path);
        known.unwrap_or_else(|| sources.insert_full(path.into_owned()).0) as u32
    }

    fn push_frame(&mut self, routine: u32, source: u32, number: u32, holder: Option<u32>) {
        let line = Line {
            routine,
            source,
            number,
            holder,
        };
        let line = self.code.lines.insert_full(line).0 as u32;
        self.code.frames.push(Frame { routine, line });
    }
}

/// Returns two tables that are indexed by file ID.
///
/// The first table gives the first file of the profile that is the same version of the same file.
/// The second gives the name to show: the base name if no other sampled path ends in it, and
/// otherwise the whole path. Further versions of one path are numbered, as in `app#2`.
fn name_files(profile: &Profile) -> (Vec<FileId>, Vec<String>) {
    let mut versions = FxHashMap::default();
    let same: Vec<FileId> = (profile.files.iter())
        .map(|(id, file)| {
            // A file is merged with another only if a build ID or a stamp shows them to be equal.
            // The JIT code of two processes is never the same.
            let known = !file.build_id.is_empty() || file.stamp.is_some();
            let apart = file.kind == FileKind::Jit || (file.kind == FileKind::Elf && !known);
            let stamp = file.stamp.filter(|_| file.build_id.is_empty());
            let identity = (&file.build_id, file.code_sum, stamp);
            let version = (&file.path, identity, apart.then_some(id));
            *versions.entry(version).or_insert(id)
        })
        .collect();
    let files = profile.files.rows().iter();
    let paths: Vec<_> = files.map(|file| printable(&file.path)).collect();
    let mut seen = vec![false; paths.len()];
    for location in profile.locations.rows() {
        seen[same[location.file.index()].index()] = true;
    }
    // For each base name, the one sampled path that ends in it, or `None` if several do.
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
