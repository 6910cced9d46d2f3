// SPDX-License-Identifier: MIT OR Apache-2.0

//! Flame graphs, as SVG that is complete without its script.
//!
//! They are drawn here because the usual libraries take folded text, which cannot hold every name.

use super::labels::named_tree;
use crate::health::run_notes;
use crate::report::summary;
use crate::text::{number, percent, shorten, width};
use crate::tree::Tree;
use crate::{View, Weight};
use oxprof_profile::FileKind;
use std::fmt::{self, Display};
use std::hash::{BuildHasher, BuildHasherDefault};
use std::io::{self, Write};

/// In per cent. Narrower frames would be under a pixel wide even when zoomed ten times.
const THRESHOLD: f64 = 0.01;

/// Sizes in pixels. The script fits the picture to the window.
const WIDTH: f64 = 1200.0;
const ROW: usize = 17;
const HEAD: usize = 72;
const CHARACTER: f64 = 7.25;

/// A graph with more rows than a window holds hangs from the top, so that its base is seen first.
const MOST_RISING: usize = 36;

/// The script labels a frame that is too narrow for its name with one shortened to this.
const BRIEF: usize = 36;

/// A hue in degrees, then saturation and lightness in per cent.
pub(crate) type Colour = (u32, u32, u32);

pub(crate) const GREY: Colour = (0, 0, 84);

/// How to draw a node.
pub(crate) struct Look {
    /// What its tooltip says after its name.
    pub detail: String,
    pub colour: Colour,
}

/// A picture's text, and what to leave out of it.
pub(crate) struct Picture {
    pub title: String,
    pub subtitle: String,
    pub threshold: Option<f64>,
}

pub(super) fn write(
    view: &View<'_>,
    threshold: Option<f64>,
    out: &mut dyn Write,
) -> io::Result<()> {
    let (tree, frames) = named_tree(view);
    let totals = tree.totals();
    let frame = |index: usize| &frames[tree.nodes[index].label as usize];
    let look = |index: usize| {
        let (total, file) = (totals[index], frame(index).file.filter(|_| index > 0));
        let mut detail = format!(
            "{} {}, {}, {}",
            number(total.count),
            view.counted(),
            view.cost(total.cost),
            percent(view.share(total))
        );
        detail.extend(file.map(|file| format!(", in {}", view.code.file_name(file))));
        let kind = file.map(|file| view.profile.files[file].kind);
        let colour = kind.map_or(GREY, |kind| colour(kind, &frame(index).name));
        Look { detail, colour }
    };
    let mut subtitle = summary::total(view);
    subtitle.extend(
        run_notes(view.profile)
            .iter()
            .map(|note| format!(". {}", note.fact)),
    );
    let picture = Picture {
        title: summary::subject(view.profile),
        subtitle: subtitle + ". Orange is user code, blue the kernel, green a JIT's.",
        threshold,
    };
    draw(
        &picture,
        &tree,
        &totals,
        |index| &frame(index).name,
        look,
        out,
    )
}

/// The kind of code gives the hue. The name varies it, so that neighbours differ.
fn colour(kind: FileKind, name: &str) -> Colour {
    let hash = BuildHasherDefault::<rustc_hash::FxHasher>::default().hash_one(name) as u32;
    let (hue, lightness) = (hash % 32, 62 + (hash >> 8) % 14);
    match kind {
        FileKind::Elf | FileKind::Vdso => (14 + hue, 92, lightness),
        FileKind::Kernel | FileKind::Module => (192 + hue, 70, lightness + 4),
        FileKind::Jit => (95 + hue, 52, lightness),
        FileKind::Anonymous | FileKind::Unknown => (0, 0, 72),
    }
}

/// Draws `tree` with nodes as wide as their `widths`. Node 0 is its base.
pub(crate) fn draw<'a>(
    picture: &Picture,
    tree: &Tree,
    widths: &[Weight],
    name: impl Fn(usize) -> &'a str,
    look: impl Fn(usize) -> Look,
    out: &mut dyn Write,
) -> io::Result<()> {
    let share = |index: usize| widths[index].percent_of(widths[0]);
    let listed = tree.walk(
        |index| share(index) >= picture.threshold.unwrap_or(THRESHOLD),
        &name,
    );
    let rows = listed
        .iter()
        .map(|&(depth, _)| depth + 2)
        .max()
        .unwrap_or(1);
    let height = HEAD + rows * ROW + 4;
    let (title, subtitle) = (shorten(&picture.title, 88), &picture.subtitle);
    let (title, subtitle, style) = (Xml(&title), Xml(subtitle), include_str!("flame.css"));
    write!(
        out,
        r#"<?xml version="1.0" encoding="UTF-8"?>
<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}">
<title>{title}</title>
<style>{style}</style>
<rect width="100%" height="100%" fill="white"/>
<g id="frames">
"#
    )?;
    // Where the next frame of each row begins.
    let mut lefts = vec![0.0];
    let all = std::iter::once((0, 0));
    for (row, index) in all.chain(listed.iter().map(|&(depth, index)| (depth + 1, index))) {
        let (left, share) = (lefts[row], share(index));
        lefts.truncate(row);
        lefts.extend([left + share, left]);
        let name = if index == 0 { "all" } else { name(index) };
        let Look {
            detail,
            colour: (hue, saturation, lightness),
        } = look(index);
        let top = HEAD
            + ROW
                * if rows > MOST_RISING {
                    row
                } else {
                    rows - 1 - row
                };
        let brief = Some(shorten(name, BRIEF)).filter(|brief| brief != name);
        writeln!(
            out,
            "<g data-row=\"{row}\" data-length=\"{}\"><title>{} ({})</title>\
             <rect x=\"{left:.5}%\" y=\"{top}\" width=\"{share:.5}%\" height=\"{}\" \
             fill=\"hsl({hue},{saturation}%,{lightness}%)\"/>\
             <text x=\"{left:.5}%\" dx=\"3\" y=\"{}\">{}</text><desc>{}</desc></g>",
            name.encode_utf16().count(),
            Xml(name),
            Xml(&detail),
            ROW - 1,
            top + 12,
            Xml(&label(name, share)),
            Xml(&brief.unwrap_or_default()),
        )?;
    }
    write!(
        out,
        r#"</g>
<g id="head">
<rect width="100%" height="{}" fill="white"/>
<text id="heading" x="6" y="20">{title}</text>
<text x="6" y="40">{subtitle}</text>
<text id="status" x="6" y="60"></text>
<text id="matched" x="100%" dx="-250" y="20" text-anchor="end"></text>
<foreignObject x="100%" y="2" width="240" height="26" transform="translate(-244)">
<input xmlns="http://www.w3.org/1999/xhtml" id="search" type="search" placeholder="Search: text or /regexp/"/>
</foreignObject>
</g>
<script><![CDATA[
{}]]></script>
</svg>
"#,
        HEAD - 4,
        include_str!("flame.js")
    )
}

/// As much of `name` as fits in a frame of `share` per cent.
fn label(name: &str, share: f64) -> String {
    match ((share / 100.0 * WIDTH - 4.0) / CHARACTER) as usize {
        room if room < 3 && room < width(name) => String::new(),
        room => shorten(name, room).into_owned(),
    }
}

/// Printable text as XML character data.
struct Xml<'a>(&'a str);

impl Display for Xml<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '<' => out.write_str("&lt;"),
            '>' => out.write_str("&gt;"),
            '&' => out.write_str("&amp;"),
            // XML has no way to spell these.
            '\u{fffe}' | '\u{ffff}' => out.write_str("\u{fffd}"),
            c => fmt::Write::write_char(out, c),
        })
    }
}
