// SPDX-License-Identifier: MIT OR Apache-2.0

//! Shortens names to fit a width, keeping the parts that tell functions apart.

use std::borrow::Cow;
use unicode_width::UnicodeWidthChar;

/// Returns how many columns of a terminal `text` takes.
pub fn width(text: &str) -> usize {
    text.chars().map(char_width).sum()
}

fn char_width(c: char) -> usize {
    c.width().unwrap_or(0)
}

/// Shortens `name` to at most `limit` columns, with `…` in place of what is left out.
///
/// Template arguments are dropped first, beginning with the most deeply nested. If that is not
/// enough, a function loses its outer scopes and part of its parameters, and any other text loses
/// its middle.
pub fn shorten(name: &str, limit: usize) -> Cow<'_, str> {
    if width(name) <= limit {
        return name.into();
    }
    // The names of folded functions share the room. If it is scarce, only the first is shown.
    if let Some((first, others)) = name.split_once(" | ").filter(|_| limit >= 12) {
        if limit < 48 {
            return format!("{} | …", shorten(first, limit - 4)).into();
        }
        let first = shorten(
            first,
            (limit / 2).max((limit - 3).saturating_sub(width(others))),
        );
        return format!("{first} | {}", shorten(others, limit - 3 - width(&first))).into();
    }
    let mut short = String::new();
    for depth in (0..3).rev() {
        short = fold_arguments(name, depth).unwrap_or_else(|| name.to_owned());
        if width(&short) <= limit {
            return short.into();
        }
    }
    match parameters_at(&short) {
        Some(at) if limit >= 12 => fit_signature(&short[..at], &short[at..], limit).into(),
        _ => cut_middle(&short, limit).into(),
    }
}

/// Shortens `text` to at most `limit` columns by cutting off its end.
pub fn clip(text: &str, limit: usize) -> Cow<'_, str> {
    if width(text) <= limit {
        return text.into();
    }
    let start = take(text.chars(), limit.saturating_sub(1));
    start.into_iter().chain(['…']).collect()
}

/// Returns the index at which a function's qualified name ends and its parameters begin, or `None`
/// if `name` does not look like the name of a function.
fn parameters_at(name: &str) -> Option<usize> {
    let is_name = |&at: &usize| {
        name[at..].starts_with("(anonymous namespace)") || name[..at].ends_with("operator")
    };
    let mut openings = name.match_indices('(').map(|(at, _)| at);
    let at = openings.find(|at| !is_name(at)).unwrap_or(name.len());
    let head = name[..at].trim_end();
    let is_function = at < name.len() && !head.contains(' ');
    (is_function || head.contains("::") || head.contains("<…>")).then_some(head.len())
}

/// Fits a function's name, `head`, and its `parameters` in `limit` columns. The name loses its
/// return type and outer scopes, and the parameters lose their middle.
fn fit_signature(head: &str, parameters: &str, limit: usize) -> String {
    let room = limit - width(parameters).min((limit / 4).max(3));
    let ends = head
        .match_indices([' ', '.', ':'])
        .map(|(at, _)| &head[at + 1..]);
    let mut ends = ends.filter(|end| !end.is_empty() && !end.starts_with(':'));
    let head = match ends.clone().find(|end| width(end) < room) {
        _ if width(head) <= room => head.to_owned(),
        Some(end) => format!("…{end}"),
        None => cut_middle(ends.next_back().unwrap_or(head), room),
    };
    let parameters = cut_middle(parameters, limit - width(&head));
    head + &parameters
}

/// Shortens `text` to at most `limit` columns by replacing its middle with `…`.
fn cut_middle(text: &str, limit: usize) -> String {
    let Some(room) = limit.checked_sub(1).filter(|_| width(text) > limit) else {
        return take(text.chars(), limit).into_iter().collect();
    };
    let head: String = take(text.chars(), room - room / 2).into_iter().collect();
    let tail = String::from_iter(take(text.chars().rev(), room / 2).iter().rev());
    format!("{head}…{tail}")
}

/// Returns as many of the first `chars` as fit in `room` columns.
fn take(chars: impl Iterator<Item = char>, mut room: usize) -> Vec<char> {
    let fits = |&c: &char| {
        let left = room.checked_sub(char_width(c));
        left.map(|left| room = left).is_some()
    };
    chars.take_while(fits).collect()
}

/// Replaces with `…` whatever is nested in more than `kept` pairs of angle brackets. Returns `None`
/// if the brackets do not pair up, as in `operator<<`.
fn fold_arguments(name: &str, kept: usize) -> Option<String> {
    // Rust's `<Type as Trait>::method` begins with a bracket that holds no arguments.
    let mut qualified = name.starts_with('<');
    let (mut folded, mut depth, mut previous) = (String::new(), 0_usize, ' ');
    for c in name.chars() {
        let kept = kept + usize::from(qualified);
        if c == '>' && previous != '-' {
            depth = depth.checked_sub(1)?;
            qualified &= depth > 0;
        }
        if depth <= kept {
            folded.push(c);
        }
        if c == '<' {
            if depth == kept {
                folded.push('…');
            }
            depth += 1;
        }
        previous = c;
    }
    (depth == 0).then_some(folded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn template_arguments_go_before_the_name_does() {
        let name = "std::vector<std::pair<long, long>>::push_back(int)";
        assert_eq!(
            shorten(name, 45),
            "std::vector<std::pair<…>>::push_back(int)"
        );
        assert_eq!(shorten(name, 30), "std::vector<…>::push_back(int)");
        assert_eq!(
            shorten("<Vec<Thing> as Drop>::drop", 22),
            "<Vec<…> as Drop>::drop"
        );
        assert_eq!(shorten("operator<<(stream&, int)", 13), "operator<<(…)");
        let name = "Iterator<A, B> std::detail::Tree<C>::insert(Mode, Position, long)";
        assert_eq!(shorten(name, 32), "…detail::Tree<…>::insert(Mod…ng)");
        assert_eq!(shorten(name, 14), "…insert(Mo…ng)");
        assert_eq!(shorten("make -j4 all install", 9), "make…tall");
    }

    #[test]
    fn no_result_is_wider_than_asked() {
        for name in [
            "関数の名前<型>::長い",
            "a<b<c<d<e>>>>",
            ">><<",
            "名前::名前::関数(引数, 引数, 引数)",
            "e\u{301}e\u{301}e\u{301}",
        ] {
            for limit in 0..20 {
                assert!(width(&shorten(name, limit)) <= limit, "{name} in {limit}");
            }
        }
    }
}
