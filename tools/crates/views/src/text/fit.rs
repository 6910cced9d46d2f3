// SPDX-License-Identifier: MIT OR Apache-2.0

//! Makes names fit, keeping the parts that tell them apart.

use std::borrow::Cow;
use unicode_width::UnicodeWidthChar;

/// How many columns of a terminal `text` takes.
pub fn width(text: &str) -> usize {
    text.chars().map(char_width).sum()
}

fn char_width(c: char) -> usize {
    c.width().unwrap_or(0)
}

/// `name` in at most `limit` columns. Template arguments go first, the deepest before the others,
/// and then the middle.
pub fn shorten(name: &str, limit: usize) -> Cow<'_, str> {
    if width(name) <= limit {
        return name.into();
    }
    let mut short = String::new();
    for depth in (0..3).rev() {
        short = fold_arguments(name, depth).unwrap_or_else(|| name.to_owned());
        if width(&short) <= limit {
            return short.into();
        }
    }
    let Some(room) = limit.checked_sub(1) else {
        return "".into();
    };
    let head: String = take(short.chars(), room - room / 3).into_iter().collect();
    let tail: String = take(short.chars().rev(), room / 3)
        .into_iter()
        .rev()
        .collect();
    format!("{head}…{tail}").into()
}

fn take(chars: impl Iterator<Item = char>, mut room: usize) -> Vec<char> {
    let fits = |&c: &char| {
        room.checked_sub(char_width(c))
            .map(|left| room = left)
            .is_some()
    };
    chars.take_while(fits).collect()
}

/// Replaces what is in more than `kept` angle brackets. `None` if the brackets do not pair up.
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
        assert_eq!(shorten("operator<<(stream&, int)", 13), "operator…int)");
    }

    #[test]
    fn no_result_is_wider_than_asked() {
        for name in [
            "関数の名前<型>::長い",
            "a<b<c<d<e>>>>",
            ">><<",
            "e\u{301}e\u{301}e\u{301}",
        ] {
            for limit in 0..20 {
                assert!(width(&shorten(name, limit)) <= limit, "{name} in {limit}");
            }
        }
    }
}
