// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tests the perf map parser on the variations that JITs and text editors produce.

use super::Map;
use crate::history::History;
use crate::tail::{Batch, Format};

const BATCH: Batch = Batch {
    after: 0,
    before: 1,
    last_after: 0,
    is_final: false,
};

/// Reads `text` in pieces, and names the addresses 0x1000, 0x2000 and 0x3000.
fn names(text: &[u8], piece: usize) -> [String; 3] {
    let (mut map, mut history, mut pending) = (Map::default(), History::default(), Vec::new());
    let pieces = text.chunks(piece).map(|piece| (piece, false));
    for (piece, is_final) in pieces.chain([(&[][..], true)]) {
        pending.extend_from_slice(piece);
        let used = map.read(&pending, Batch { is_final, ..BATCH }, &mut history);
        pending.drain(..used.unwrap());
    }
    [0x100f, 0x2000, 0x3000].map(|address| history.name(address, 2))
}

#[test]
fn every_spelling_gives_the_same_names() {
    for text in [
        "1000 10 int f(a, b)\n2000 1a g;h:é\n",
        "1000 10 int f(a, b)\n2000 1a g;h:é",
        "\u{feff}1000 10 int f(a, b)\r\n2000 1A g;h:é\r\n",
        "0x0000000000001000 0x0000000000000010 int f(a, b)\n0X2000 0x1a g;h:é\n",
        "\n\n  1000\t10   int f(a, b)  \n \r\n2000 1a g;h:é\n\n",
        "# a title\n1000 10 int f(a, b)\n2000 1a g;h:é\nthe rest of a name\n3000 1",
        "1000 10 int f(a, b)\n2000 1a g;h:é\n3000 0 empty\n10000000000003000 1 too high\n",
    ] {
        for piece in [1, 7, 1000] {
            let expected = ["int f(a, b)", "g;h:é", "-"];
            assert_eq!(names(text.as_bytes(), piece), expected, "{text:?}");
        }
    }
}

#[test]
fn the_tiers_of_a_javascript_function_have_one_name() {
    let text = b"1000 10 JS:~f a.js:1\n2000 10 JS:*f a.js:1\n3000 10 RegExp:^f\n";
    assert_eq!(names(text, 99), ["JS:f a.js:1", "JS:f a.js:1", "RegExp:^f"]);
}

#[test]
fn no_part_of_an_endless_line_is_an_entry() {
    let long = "x".repeat(super::MAX_LINE_BYTES + 1);
    let text = format!("{long}1000 10 f\n2000 10 g\n");
    assert_eq!(names(text.as_bytes(), long.len()), ["-", "g", "-"]);
}

#[test]
fn an_overlong_name_still_replaces_the_name_before_it() {
    let text = format!(
        "1000 10 f\n1000 10 {}\n",
        "x".repeat(2 * super::MAX_LINE_BYTES)
    );
    let [name, ..] = names(text.as_bytes(), 300_000);
    assert!(name.starts_with("xxx") && name.len() <= 1024, "{name}");
}
