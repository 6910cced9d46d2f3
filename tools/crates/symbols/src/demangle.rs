// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns a linker's name into the one that a programmer wrote.

use oxprof_profile::ByteSlice;
use std::borrow::Cow;
use std::fmt::{self, Write};

/// The longest name that is demangled, and the longest result. Back references let a short name
/// stand for gigabytes.
const MAX_LENGTH: usize = 256 << 10;
/// How deeply a C++ name may nest.
const MAX_DEPTH: u32 = 256;

/// `name` demangled as Rust, without its hash, or as C++, with its parameters. Any other name, and
/// one past the limits, is returned as it is. The result may still hold any bytes.
pub fn demangle(name: &[u8]) -> Cow<'_, [u8]> {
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
    let mut text = Bounded::default();
    symbol.structured_demangle(&mut text, &options).ok()?;
    // An empty pack of template arguments leaves its comma behind.
    Some(text.0.replace(", >", ">"))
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
