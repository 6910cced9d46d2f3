// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns a linker's name into the one that a programmer wrote.

mod gnu;

use oxprof_alias::{MAX_NAMES, SEPARATOR};
use oxprof_profile::ByteSlice;
use std::borrow::Cow;
use std::fmt::{self, Write};

/// The longest name that is demangled, and the longest result. Back references let a short name
/// stand for gigabytes.
const MAX_LENGTH: usize = 256 << 10;
/// How deeply a C++ name may nest.
const MAX_DEPTH: u32 = 256;

/// The names of the functions that were folded into the one called `name`, or else just `name`. It
/// may be mangled or not.
pub fn folded_names(name: &[u8]) -> impl Iterator<Item = &[u8]> {
    name.split_str(SEPARATOR)
}

/// `name` demangled as Rust, without its hash, or as C++, with its parameters. Any other name, and
/// one past the limits, is returned as it is. The result may still hold any bytes.
///
/// The names of folded functions are demangled one by one, and repeats are left out.
pub fn demangle(name: &[u8]) -> Cow<'_, [u8]> {
    let has_several = name.contains_str(" | _") || name.starts_with(b"_") && name.contains(&b'|');
    if !has_several {
        return one(name);
    }
    let mut names = Vec::new();
    for name in name.splitn_str(MAX_NAMES + 1, SEPARATOR).map(one) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    names.join(SEPARATOR.as_bytes()).into()
}

fn one(name: &[u8]) -> Cow<'_, [u8]> {
    if !matches!(name, [b'_', b'Z' | b'R', ..]) || name.len() > MAX_LENGTH {
        return Cow::Borrowed(name);
    }
    let (mangled, suffix) = name.split_at(name.find_byte(b'@').unwrap_or(name.len()));
    match rust(mangled).or_else(|| cpp(mangled)) {
        Some(text) => Cow::Owned([text.as_bytes(), suffix].concat()),
        None => Cow::Borrowed(name),
    }
}

fn rust(name: &[u8]) -> Option<String> {
    let name = rustc_demangle::try_demangle(name.to_str().ok()?).ok()?;
    let mut text = Bounded::default();
    write!(text, "{name:#}").ok().map(|()| text.0)
}

fn cpp(name: &[u8]) -> Option<String> {
    let options = cpp_demangle::ParseOptions::default().recursion_limit(MAX_DEPTH);
    let symbol = cpp_demangle::Symbol::new_with_options(name, &options).ok()?;
    let options = cpp_demangle::DemangleOptions::new().recursion_limit(MAX_DEPTH);
    let print = |options| {
        let mut text = Bounded::default();
        symbol.structured_demangle(&mut text, &options).ok()?;
        // An empty pack of template arguments leaves its comma behind.
        Some(text.0.replace(", >", ">"))
    };
    // GCC's demangler is the more exact, but it is written in C. So it gets only the names that
    // `cpp_demangle` has found to be well formed and of a bounded size.
    let text = print(options)?;
    // It refuses names that are very long or very new. `cpp_demangle` prints the expansion of a
    // parameter pack, whose code is `Dp`, as one parameter. No parameters are better than wrong ones.
    gnu::demangle(name).or_else(|| {
        if name.contains_str("Dp") {
            return Some(print(options.no_params().no_return_type())? + "(...)");
        }
        Some(text)
    })
}

/// A string that refuses to grow beyond [`MAX_LENGTH`].
#[derive(Default)]
struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() + text.len() > MAX_LENGTH {
            return Err(fmt::Error);
        }
        self.0.write_str(text)
    }
}
