// SPDX-License-Identifier: MIT OR Apache-2.0

//! Matches the names that users type against the names in a profile.

use oxprof_profile::{CgroupName, text::printable};

/// Returns whether `text` matches `pattern`, in which `*` stands for any run of characters.
pub fn matches(pattern: &str, text: &str) -> bool {
    let mut pieces = pattern.split('*');
    let Some(mut rest) = text.strip_prefix(pieces.next().unwrap_or_default()) else {
        return false;
    };
    let Some(last) = pieces.next_back() else {
        return rest.is_empty();
    };
    for piece in pieces {
        match rest.split_once(piece) {
            Some((_, after)) => rest = after,
            None => return false,
        }
    }
    rest.ends_with(last)
}

/// Returns whether `pattern` matches the whole of `path` or its last few components.
pub fn matches_path(pattern: &str, path: &str) -> bool {
    let tails = path.match_indices('/').map(|(at, _)| &path[at + 1..]);
    std::iter::once(path)
        .chain(tails)
        .any(|tail| matches(pattern, tail))
}

/// Returns whether `pattern` stands for the cgroup at `path`: by the name of its unit or its container, or by
/// the path of that cgroup or of one that holds it.
pub fn names_cgroup(pattern: &str, path: &[u8]) -> bool {
    let (name, path) = (CgroupName::of(path), printable(path));
    let pattern = pattern
        .strip_prefix("/sys/fs/cgroup")
        .unwrap_or(pattern)
        .trim_end_matches('/');
    let is_unit = |unit: &String| {
        [unit, unit.trim_end_matches(".service")]
            .iter()
            .any(|it| matches(pattern, it))
    };
    let is_container = |(runtime, id): &(String, String)| {
        let given = pattern
            .strip_prefix(&format!("{runtime}:"))
            .unwrap_or(pattern);
        // An ID may be given in full, or by as few as four digits.
        let is_id = given.len() >= 4 && given.bytes().all(|it| it.is_ascii_hexdigit());
        matches(given, id) || (is_id && (id.starts_with(given) || given.starts_with(id.as_str())))
    };
    let ends = path.match_indices('/').map(|it| it.0).chain([path.len()]);
    !path.is_empty()
        && (pattern == name.to_string()
            || name.unit.as_ref().is_some_and(is_unit)
            || name.container.as_ref().is_some_and(is_container)
            || ends
                .into_iter()
                .any(|end| matches_path(pattern, &path[..end])))
}

/// Returns whether `name` is `short` with a scope before it, or with parameters or a suffix after
/// it. For example, `get` abbreviates `ns::Map::get(int) const`.
pub fn abbreviates(short: &str, name: &str) -> bool {
    name.match_indices(short).any(|(at, _)| {
        let (before, after) = (&name[..at], &name[at + short.len()..]);
        let outside_brackets =
            before.matches(['<', '(']).count() == before.matches(['>', ')']).count();
        let is_qualifier = after.is_empty() && before.contains(") ");
        outside_brackets
            && !is_qualifier
            && (before.is_empty() || before.ends_with("::") || before.ends_with(['.', ' ']))
            && (after.is_empty()
                || after.starts_with(['(', '@', '['])
                || after.starts_with("::<")
                || (after.starts_with('<') && !is_scope(after)))
    })
}

/// Returns whether `::` follows the template arguments with which `text` begins. If so, they belong
/// to a class and not to a function.
fn is_scope(text: &str) -> bool {
    let mut depth = 0;
    let close = text.find(|c| {
        depth += i32::from(c == '<') - i32::from(c == '>');
        depth == 0
    });
    close.is_some_and(|at| text[at + 1..].starts_with("::"))
}

/// Returns the last component of `path`, ignoring any slashes at its end.
pub fn base_name(path: &str) -> &str {
    path.rsplit('/')
        .find(|part| !part.is_empty())
        .unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stars_match_any_run_and_nothing_else_is_special() {
        assert!(matches("a*c*e", "abcde") && matches("*", "") && matches("f[0]", "f[0]"));
        assert!(!matches("a*a", "a") && !matches("ab", "abc") && !matches("*b", "abc"));
    }

    #[test]
    fn paths_match_by_whole_components() {
        assert!(matches_path("src/a.c", "/p/src/a.c") && matches_path("libc*", "/lib/libc.so.6"));
        assert!(!matches_path("a.c", "/p/data.c"));
    }

    #[test]
    fn scope_and_parameters_may_be_left_out() {
        for name in [
            "get(int) const",
            "ns::Map::get",
            "a.B.get(C)",
            "int get<T>(T)",
            "int get<a<b>::c>(d<e>::f)",
        ] {
            assert!(abbreviates("get", name), "{name}");
        }
        for name in [
            "target",
            "get_all",
            "get::inner",
            "f(ns::get<int>)",
            "get<int>::at(int)",
        ] {
            assert!(!abbreviates("get", name), "{name}");
        }
        assert!(!abbreviates("const", "get(int) const"));
    }
}
