// SPDX-License-Identifier: MIT OR Apache-2.0

//! Makes names and paths safe to print. They come from the profiled programs, so they may hold any
//! bytes, including a terminal's escape sequences.

use bstr::ByteSlice;
use std::borrow::Cow;
use std::fmt::Write;

/// Converts `bytes` to one line of text that cannot control a terminal.
///
/// Control characters, Unicode's line separators and direction overrides, and bytes that are not
/// UTF-8 are replaced by escapes such as `\n` and `\xff`. All other text is unchanged.
pub fn printable(bytes: &[u8]) -> Cow<'_, str> {
    if let Some(text) = bytes
        .to_str()
        .ok()
        .filter(|text| !text.contains(is_control))
    {
        return Cow::Borrowed(text);
    }
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            if is_control(c) {
                text.extend(c.escape_default());
            } else {
                text.push(c);
            }
        }
        let _ = write!(text, "{}", chunk.invalid().escape_ascii());
    }
    Cow::Owned(text)
}

/// Whether a terminal would obey `c` instead of showing it. All such characters are below U+10000.
#[inline]
pub fn is_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

#[cfg(test)]
mod tests {
    use super::printable;

    #[test]
    fn only_what_a_terminal_would_obey_is_escaped() {
        assert_eq!(printable("f::<\"é\">\\".as_bytes()), "f::<\"é\">\\");
        assert_eq!(printable(b"a\n\x1b[2J\xff"), r"a\n\u{1b}[2J\xff");
        assert_eq!(printable("\u{202e}x".as_bytes()), r"\u{202e}x");
    }
}
