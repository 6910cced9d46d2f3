// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds modules of a crate that import each other in a circle.
//!
//! Rust allows such cycles, but a crate without them can be read one layer at a time. Only siblings
//! are compared: the top-level modules with each other, and the modules of each folder with each
//! other. A module depends on a sibling if the module, or one inside it, names anything inside the
//! sibling, even through a re-export. A parent and its children may use each other freely.
//!
//! The check reads tokens and compiles nothing. It therefore works on the driver, sees inside
//! macros, and covers the code of every `cfg` at once. Test modules are left out.
//!
//! # Examples
//!
//! ```
//! let root = tempfile::NamedTempFile::new()?;
//! std::fs::write(&root, "mod a { use crate::b::B; } mod b { use super::a::A; }")?;
//! let cycles = oxprof_cycles::find(root.path())?;
//! assert_eq!(cycles[0].modules(), ["a", "b"]);
//! # anyhow::Ok(())
//! ```

mod source;

use source::{Modules, Names};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;

/// Modules of which each depends on the next, and the last on the first. Beside each module is a
/// place that causes its dependency.
#[derive(Debug)]
pub struct Cycle(Vec<(String, String)>);

impl Cycle {
    /// The modules' paths from the crate's root, such as `sampler::stack`.
    pub fn modules(&self) -> Vec<&str> {
        self.0.iter().map(|(module, _)| &module[..]).collect()
    }
}

impl fmt::Display for Cycle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} -> {}", self.modules().join(" -> "), self.0[0].0)?;
        self.0
            .iter()
            .try_for_each(|(_, cause)| write!(f, "\n    {cause}"))
    }
}

/// For each module, the siblings that it depends on, each with one place that causes this.
type Graph = BTreeMap<String, BTreeMap<String, String>>;

/// Returns cycles of the crate whose root file is `root`: at least one, if the crate has any.
pub fn find(root: &Path) -> anyhow::Result<Vec<Cycle>> {
    let modules = source::read(root)?;
    let mut graph = Graph::new();
    for (user, module) in &modules {
        for path in &module.paths {
            let mut resolver = Resolver {
                modules: &modules,
                entered: Vec::new(),
                pending: Vec::new(),
            };
            resolver.follow(user, path);
            for used in resolver.entered {
                // The two paths part at a pair of siblings, unless one module contains the other.
                let Some(fork) = user.iter().zip(&used).position(|(a, b)| a != b) else {
                    continue;
                };
                let [from, to] = [user, &used].map(|names| names[..=fork].join("::"));
                let cause = format!("{} uses {}", user.join("::"), path.join("::"));
                graph.entry(from).or_default().entry(to).or_insert(cause);
            }
        }
    }
    let (mut cycles, mut visited) = (Vec::new(), BTreeSet::new());
    for module in graph.keys() {
        search(&graph, module, &mut Vec::new(), &mut visited, &mut cycles);
    }
    Ok(cycles)
}

/// Searches depth first from `module`. A dependency that leads back into `trail` closes a cycle.
fn search<'a>(
    graph: &'a Graph,
    module: &'a str,
    trail: &mut Vec<(String, String)>,
    visited: &mut BTreeSet<&'a str>,
    cycles: &mut Vec<Cycle>,
) {
    if let Some(start) = trail.iter().position(|(earlier, _)| earlier == module) {
        cycles.push(Cycle(trail[start..].to_vec()));
    } else if visited.insert(module) {
        for (next, cause) in graph.get(module).into_iter().flatten() {
            trail.push((module.to_owned(), cause.clone()));
            search(graph, next, trail, visited, cycles);
            trail.pop();
        }
    }
}

/// Follows one path through the crate's modules and imports.
struct Resolver<'a> {
    modules: &'a Modules,
    /// Every module that the path has led through.
    entered: Vec<Names>,
    /// The lookups that are under way, so that imports which lead back to themselves end.
    pending: Vec<(Names, String)>,
}

/// What a name stands for.
enum Found {
    Module(Names),
    /// A type, a function or the like, or something from another crate.
    Item,
}

impl Resolver<'_> {
    /// Follows `path` as it is written in the module `from`.
    fn follow(&mut self, from: &Names, path: &[String]) -> Found {
        let mut at = from.clone();
        for name in path {
            match &name[..] {
                "crate" => at.clear(),
                "super" => drop(at.pop()),
                "self" => {}
                _ => match self.look_up(&at, name) {
                    Some(Found::Module(next)) => at = next,
                    _ => return Found::Item,
                },
            }
            self.entered.push(at.clone());
        }
        Found::Module(at)
    }

    /// Finds `name` among what the module `at` declares or imports.
    fn look_up(&mut self, at: &Names, name: &str) -> Option<Found> {
        let (module, lookup) = (&self.modules[at], (at.clone(), name.to_owned()));
        let child = [&at[..], &[name.to_owned()]].concat();
        if self.modules.contains_key(&child) {
            return Some(Found::Module(child));
        }
        if module.items.contains(name) {
            return Some(Found::Item);
        }
        if self.pending.contains(&lookup) {
            return None;
        }
        self.pending.push(lookup);
        let found = match module.imports.get(name) {
            Some(path) => Some(self.follow(at, path)),
            None => module
                .globs
                .iter()
                .find_map(|glob| self.look_through(at, glob, name)),
        };
        self.pending.pop();
        found
    }

    /// Finds `name` in the module that `use GLOB::*` imports. A miss makes no dependency.
    fn look_through(&mut self, at: &Names, glob: &[String], name: &str) -> Option<Found> {
        let before = self.entered.len();
        let found = match self.follow(at, glob) {
            Found::Module(source) => self.look_up(&source, name),
            Found::Item => None,
        };
        if found.is_none() {
            self.entered.truncate(before);
        }
        found
    }
}
