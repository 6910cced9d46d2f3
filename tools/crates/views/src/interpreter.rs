// SPDX-License-Identifier: MIT OR Apache-2.0

//! Recognises an interpreter, and says what would name the functions of the script that it runs.
//!
//! A stack shows an interpreter's own C functions, such as its main loop. The script's functions
//! appear only if the interpreter makes machine code for them and reports that code as a JIT does.

use crate::View;
use crate::filter::stacks_through;
use crate::pattern::base_name;
use crate::weight::Weight;
use oxprof_profile::{ByteSlice, CallGraph, FileKind, Id};
use rustc_hash::FxHashSet;
use std::collections::BTreeSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Language {
    Python,
    Ruby,
    LuaJit,
    Lua,
    Perl,
    Php,
}

/// For each language, its name, the start of the name of its interpreter's file, and the function
/// that has the interpreter's main loop.
const LANGUAGES: [(Language, &str, &str, &str); 6] = [
    (
        Language::Python,
        "Python",
        "python",
        "_PyEval_EvalFrameDefault",
    ),
    (Language::Ruby, "Ruby", "ruby", "vm_exec_core"),
    (Language::LuaJit, "LuaJIT", "luajit", "lj_BC_FUNCC"),
    (Language::Lua, "Lua", "lua", "luaV_execute"),
    (Language::Perl, "Perl", "perl", "Perl_runops_standard"),
    (Language::Php, "PHP", "php", "execute_ex"),
];

/// An interpreter of one version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Interpreter {
    language: Language,
    name: &'static str,
    /// The first two numbers of the version, if the file's name has them.
    version: Option<(u32, u32)>,
}

impl Interpreter {
    /// The interpreter that a file such as `python3.11` or `libruby.so.3.3.0` holds.
    pub fn of_file(path: &[u8]) -> Option<Self> {
        let file = base_name(path.to_str().ok()?);
        let file = file.strip_prefix("lib").unwrap_or(file);
        LANGUAGES.iter().find_map(|&(language, name, stem, _)| {
            let rest = file.strip_prefix(stem)?;
            let rest = rest.strip_prefix("-fpm").unwrap_or(rest);
            let rest = rest.strip_prefix(".so").unwrap_or(rest);
            let rest = rest.strip_prefix(['-', '.']).unwrap_or(rest);
            if rest.starts_with(|c: char| !c.is_ascii_digit()) {
                return None;
            }
            let mut numbers = rest.split(|c: char| !c.is_ascii_digit());
            let mut number = || numbers.next()?.parse().ok();
            // LuaJIT's library has the version of the language, and not its own.
            let version = number().zip(number());
            let version = version.filter(|_| language != Language::LuaJit);
            Some(Self {
                language,
                name,
                version,
            })
        })
    }

    /// The interpreter whose main loop has this symbol. A program can embed it under any name.
    fn of_symbol(symbol: &[u8]) -> Option<Self> {
        let known = LANGUAGES.iter().find(|it| it.3.as_bytes() == symbol);
        known.map(|&(language, name, ..)| Self {
            language,
            name,
            version: None,
        })
    }

    /// Says what would name the script's functions, or that nothing will.
    pub fn remedy(self, call_graph: CallGraph) -> &'static str {
        let is_at_least = |least| self.version.map(|version| version >= least);
        match self.language {
            Language::Python => match is_at_least((3, 12)) {
                Some(false) => "nothing names them before Python 3.12, which has -X perf",
                _ if call_graph == CallGraph::None => {
                    "record stacks, and run Python 3.12 or later with -X perf"
                }
                Some(true) => "run python with -X perf, or set PYTHONPERFSUPPORT=1",
                None => "from Python 3.12 on, -X perf or PYTHONPERFSUPPORT=1 names them",
            },
            Language::Ruby => match is_at_least((3, 3)) {
                Some(false) => "nothing names them before Ruby 3.3, which has --yjit-perf",
                Some(true) => "run ruby with --yjit --yjit-perf to name those that YJIT compiles",
                None => "from Ruby 3.3 on, --yjit --yjit-perf names those that YJIT compiles",
            },
            Language::Php => match is_at_least((8, 0)) {
                Some(false) => "nothing names them before PHP 8, which has a JIT",
                _ => "with the JIT of PHP 8, opcache.jit_debug=0x10 names those that it compiles",
            },
            Language::LuaJit => {
                "a LuaJIT built with LUAJIT_USE_PERFTOOLS names compiled traces only"
            }
            Language::Lua => "nothing will name them; use a profiler that is made for Lua",
            Language::Perl => "nothing will name them; use a profiler that is made for Perl",
        }
    }
}

impl std::fmt::Display for Interpreter {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.version {
            Some((major, minor)) => write!(out, "{} {major}.{minor}", self.name),
            None => out.write_str(self.name),
        }
    }
}

/// Each interpreter of `view`, with the samples that pass through it in processes that have no named
/// JIT code.
pub(crate) fn without_script_names(view: &View<'_>) -> Vec<(Interpreter, Weight)> {
    let (profile, code) = (view.profile, view.code);
    let files = profile.files.rows().iter();
    let by_file = Vec::from_iter(files.map(|file| Interpreter::of_file(&file.path)));
    let routines = code.routines.iter();
    let by_routine =
        routines.map(|it| by_file[it.file.index()].or(Interpreter::of_symbol(&it.symbol)));
    let by_routine = Vec::from_iter(by_routine);
    let interpreters = BTreeSet::from_iter(by_routine.iter().flatten().copied());
    if interpreters.is_empty() {
        return Vec::new();
    }
    let through = |marks: Vec<bool>| {
        let stacks = stacks_through(profile, code, &marks);
        let entries = view.entries.iter();
        entries.filter(move |entry| stacks[entry.stack.index()])
    };
    let process = |entry| profile.threads[view.context(entry).thread].process;
    let kinds = code.routines.iter().map(|it| profile.files[it.file].kind);
    let named = through(kinds.map(|kind| kind == FileKind::Jit).collect());
    let named = FxHashSet::from_iter(named.map(process));
    let weigh = |interpreter| {
        let entries = through(
            by_routine
                .iter()
                .map(|&it| it == Some(interpreter))
                .collect(),
        );
        let entries = entries.filter(|&entry| !named.contains(&process(entry)));
        (interpreter, entries.map(|entry| entry.weight).sum())
    };
    // Each costs a pass over the stacks, and no machine runs more than a few.
    interpreters.into_iter().take(32).map(weigh).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_name_of_a_file_gives_the_language_and_the_version() {
        for (file, expected) in [
            ("/usr/bin/python3.11", "Python 3.11"),
            ("libpython3.13t.so.1.0", "Python 3.13"),
            ("python3", "Python"),
            ("libruby-3.1.so.3.1.2", "Ruby 3.1"),
            ("libruby.so.3.3.0", "Ruby 3.3"),
            ("liblua5.4.so.0", "Lua 5.4"),
            ("libluajit-5.1.so.2", "LuaJIT"),
            ("php-fpm8.2", "PHP 8.2"),
            ("perl", "Perl"),
            ("luatex", ""),
            ("lua-language-server", ""),
            ("/opt/python3.11/app", ""),
        ] {
            let found = Interpreter::of_file(file.as_bytes()).map(|it| it.to_string());
            assert_eq!(found.unwrap_or_default(), expected);
        }
    }
}
