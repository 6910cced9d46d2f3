// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads a crate's source files, and lists what each module declares, imports and names.

use anyhow::{Context, Result, anyhow};
use proc_macro2::{Delimiter, TokenStream, TokenTree};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// The segments of a path, such as `["crate", "ring", "Ring"]`.
pub type Names = Vec<String>;

/// A crate's modules, by their paths from the root. The root's own path is empty.
pub type Modules = BTreeMap<Names, Module>;

/// What the code of one module says, without the modules inside it.
#[derive(Default)]
pub struct Module {
    /// Every path in its code, as it is written there.
    pub paths: Vec<Names>,
    /// The types, functions and constants that it declares.
    pub items: BTreeSet<String>,
    /// The names that it imports, each with the path that it stands for.
    pub imports: BTreeMap<String, Names>,
    /// The paths that it imports with `::*`.
    pub globs: Vec<Names>,
}

const ITEM_KEYWORDS: [&str; 8] = [
    "const", "enum", "fn", "static", "struct", "trait", "type", "union",
];

/// Reads the crate whose root file is `root`.
pub fn read(root: &Path) -> Result<Modules> {
    let mut modules = Modules::new();
    read_file(&mut modules, &Names::new(), root, folder_of(root))?;
    Ok(modules)
}

fn folder_of(file: &Path) -> &Path {
    file.parent().unwrap_or(file)
}

/// Reads `file` as the module `name`, whose child modules have their files in `children`.
fn read_file(modules: &mut Modules, name: &Names, file: &Path, children: &Path) -> Result<()> {
    let text = std::fs::read_to_string(file).with_context(|| file.display().to_string())?;
    let tokens = text
        .parse()
        .map_err(|error| anyhow!("{}: {error}", file.display()))?;
    read_module(modules, name, tokens, folder_of(file), children)
}

/// Reads the body of a module, in which a `#[path]` is relative to `folder`.
fn read_module(
    modules: &mut Modules,
    name: &Names,
    body: TokenStream,
    folder: &Path,
    children: &Path,
) -> Result<()> {
    let tokens = Vec::from_iter(body);
    let mut module = modules.remove(name).unwrap_or_default();
    // The item that is being read begins here, with its attributes.
    let mut start = 0;
    for (at, token) in tokens.iter().enumerate() {
        if !is(token, ";") && inside(token, Delimiter::Brace).is_none() {
            continue;
        }
        // The braces of a `use` tree do not end the item.
        if !is(token, ";") && tokens.get(at + 1).is_some_and(|next| is(next, ";")) {
            continue;
        }
        let item = &tokens[start..=at];
        start = at + 1;
        let attributes = item
            .iter()
            .filter_map(|token| inside(token, Delimiter::Bracket));
        let attributes: Vec<_> = attributes.flat_map(words).collect();
        match item {
            [.., keyword, child, last] if is(keyword, "mod") => {
                if is_test(&attributes) {
                    continue;
                }
                let own_folder = children.join(child.to_string());
                let child = [&name[..], &[child.to_string()]].concat();
                if let Some(body) = inside(last, Delimiter::Brace) {
                    read_module(modules, &child, body, &own_folder, &own_folder)?;
                    continue;
                }
                for (file, children) in files(&attributes, folder, own_folder) {
                    read_file(modules, &child, &file, &children)?;
                }
            }
            _ => {
                let declares =
                    |pair: &&[TokenTree]| ITEM_KEYWORDS.iter().any(|word| is(&pair[0], word));
                module.items.extend(
                    item.windows(2)
                        .filter(declares)
                        .map(|pair| pair[1].to_string()),
                );
                module.scan(item);
            }
        }
    }
    modules.insert(name.clone(), module);
    Ok(())
}

/// The files of a module that `mod NAME;` declares, each with the folder of its child modules.
/// There are several if `cfg_attr` chooses between them.
fn files(attributes: &[String], folder: &Path, own_folder: PathBuf) -> Vec<(PathBuf, PathBuf)> {
    let named = attributes
        .windows(3)
        .filter(|words| words[..2] == ["path", "="]);
    let named = named.map(|words| folder.join(words[2].trim_matches('"')));
    let named: Vec<_> = named
        .map(|file| (file.clone(), folder_of(&file).to_owned()))
        .collect();
    if !named.is_empty() {
        return named;
    }
    let single = Some(own_folder.with_extension("rs")).filter(|file| file.exists());
    vec![(single.unwrap_or(own_folder.join("mod.rs")), own_folder)]
}

/// Whether a module with these attributes is compiled only for Rust's tests or for KUnit.
fn is_test(attributes: &[String]) -> bool {
    let is_cfg = |pair: &[String]| pair == ["cfg", "test"] || pair == ["cfg", "CONFIG_KUNIT"];
    attributes.windows(2).any(is_cfg) || attributes.iter().any(|word| word == "kunit_tests")
}

impl Module {
    /// Notes the paths in `tokens`. Comments have no tokens, and a string is one token.
    fn scan(&mut self, mut tokens: &[TokenTree]) {
        while let [first, rest @ ..] = tokens {
            tokens = match first {
                TokenTree::Group(group) => {
                    self.scan(&Vec::from_iter(group.stream()));
                    rest
                }
                TokenTree::Ident(word) if word == "use" => self.import(Names::new(), rest),
                TokenTree::Ident(_) => {
                    let (path, rest) = split_path(tokens);
                    // A lone name in lower case is a variable or a function, and never a module.
                    if path.len() > 1 || path[0].starts_with(char::is_uppercase) {
                        self.paths.push(path);
                    }
                    rest
                }
                _ => rest,
            };
        }
    }

    /// Notes the `use` tree at the start of `tokens`, which continues `path`. Returns what follows.
    fn import<'a>(&mut self, mut path: Names, tokens: &'a [TokenTree]) -> &'a [TokenTree] {
        let (more, rest) = split_path(tokens);
        path.extend(more);
        if let Some(list) = rest
            .first()
            .and_then(|token| inside(token, Delimiter::Brace))
        {
            let list = Vec::from_iter(list);
            for tree in list
                .split(|token| is(token, ","))
                .filter(|tree| !tree.is_empty())
            {
                self.import(path.clone(), tree);
            }
            return &rest[1..];
        }
        let name = match rest {
            [star, ..] if is(star, "*") => {
                self.globs.push(path.clone());
                None
            }
            [keyword, name, ..] if is(keyword, "as") => Some(name.to_string()),
            _ => path.iter().rfind(|name| *name != "self").cloned(),
        };
        self.imports.extend(name.map(|name| (name, path.clone())));
        self.paths.push(path);
        rest
    }
}

/// Splits the names of `a::b::c` off the start of `tokens`, with any `::` that follows them.
fn split_path(mut tokens: &[TokenTree]) -> (Names, &[TokenTree]) {
    let mut path = Names::new();
    while let [TokenTree::Ident(name), rest @ ..] = tokens {
        path.push(name.to_string());
        match rest {
            [TokenTree::Punct(first), second, rest @ ..]
                if first.as_char() == ':'
                    && first.spacing() == proc_macro2::Spacing::Joint
                    && is(second, ":") =>
            {
                tokens = rest
            }
            _ => return (path, rest),
        }
    }
    (path, tokens)
}

/// Whether `token` is the keyword or punctuation `text`.
fn is(token: &TokenTree, text: &str) -> bool {
    match token {
        TokenTree::Ident(word) => word == text,
        TokenTree::Punct(mark) => text.chars().eq([mark.as_char()]),
        _ => false,
    }
}

/// The tokens inside `token`, if it is a group with this `delimiter`.
fn inside(token: &TokenTree, delimiter: Delimiter) -> Option<TokenStream> {
    match token {
        TokenTree::Group(group) if group.delimiter() == delimiter => Some(group.stream()),
        _ => None,
    }
}

/// The text of each token, with the brackets of groups left out.
fn words(tokens: TokenStream) -> Vec<String> {
    let each = tokens.into_iter().flat_map(|token| match token {
        TokenTree::Group(group) => words(group.stream()),
        other => vec![other.to_string()],
    });
    each.collect()
}
