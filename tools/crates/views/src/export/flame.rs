// SPDX-License-Identifier: MIT OR Apache-2.0

//! Flame graphs, as SVG.
//!
//! The picture is complete without its script, `flame.js`, which adds zooming and searching. No
//! library draws it, because the usual ones take folded stacks as input, and those cannot hold
//! every name.

use super::labels::{Labels, named_tree};
use super::states::{self, Paths, States};
use crate::quality::run_notes;
use crate::report::summary;
use crate::text::{number, percent, shorten, width};
use crate::{View, Weight};
use oxprof_profile::{FileId, FileKind};
use std::borrow::Cow;
use std::fmt::{self, Display};
use std::hash::{BuildHasher, BuildHasherDefault};
use std::io::{self, Write};

/// The default for the least share of a frame, in per cent. A narrower frame would be about a pixel
/// wide at most, even when zoomed ten times.
pub(crate) const THRESHOLD: f64 = 0.01;

/// The name of the block at the base of a graph.
pub(crate) const BASE: &str = "all";

/// The width of the picture in pixels, until the script fits it to the window.
const WIDTH: f64 = 1200.0;
/// The height of a row of frames, in pixels.
const ROW: usize = 17;
/// The height of the title and the search box, in pixels.
const HEAD: usize = 72;
/// The width of a character in pixels. `flame.js` has the same constant.
const CHARACTER: f64 = 7.25;

/// The most rows of a graph that rises from the bottom. A taller graph would not fit in a window,
/// so it hangs from the top, where its base is seen without scrolling.
const MOST_RISING: usize = 36;

/// The length of the shortened name that is stored with each frame. The script shows that name if
/// the frame is too narrow for the full one.
const BRIEF: usize = 36;

/// A hue in degrees, then saturation and lightness in per cent.
pub(crate) type Colour = (u32, u32, u32);

pub(crate) const GREY: Colour = (0, 0, 84);

/// One box of a flame graph.
pub(crate) struct Block<'a> {
    /// The distance from the base of the graph, which is row 0.
    pub row: usize,
    /// The width, in per cent of the picture's.
    pub share: f64,
    pub name: Cow<'a, str>,
    /// The text that follows the name in the tooltip.
    pub detail: String,
    pub colour: Colour,
}

/// The settings of a whole flame graph.
pub(crate) struct Picture {
    pub title: String,
    pub subtitle: String,
}

pub(super) fn write(view: &View, threshold: Option<f64>, out: &mut dyn Write) -> io::Result<()> {
    let (labels, threshold) = (Labels::by_program(view), threshold.unwrap_or(THRESHOLD));
    let states = view
        .measures_waiting()
        .then(|| States::of(view, &labels, threshold));
    let (states, mut paths) = (states.transpose()?, Paths::default());
    let mut block = |row: usize, total: Weight, name: &str, file: Option<FileId>| {
        let share = view.share(total);
        let mut detail = format!(
            "{} {}, {}, {}",
            number(total.count),
            view.counted.name(),
            view.cost(total.cost),
            percent(share)
        );
        detail.extend(file.map(|file| format!(", in {}", view.code.file_name(file))));
        let kind = file.map(|file| view.profile.files[file].kind);
        let mut colour = kind.map_or(GREY, |kind| colour(kind, name));
        if let Some(states) = states.as_ref().filter(|_| row > 0) {
            let shares = states.shares(paths.enter(row - 1, name), total);
            if let Some(&(state, _)) = shares.first().filter(|_| file.is_some()) {
                colour = states::colour(state, hash(name));
            }
            for (state, share) in shares {
                detail += &format!("; {} {}", percent(share), state.name());
            }
        }
        Block {
            row,
            share,
            name: name.to_owned().into(),
            detail,
            colour,
        }
    };
    let mut blocks = vec![block(0, view.whole, BASE, None)];
    let kept = |total| view.share(total) >= threshold;
    named_tree(
        view,
        &labels,
        |name| name.into(),
        kept,
        |branch, name| {
            let file = (branch.depth > 0).then(|| view.code.routine(branch.label).file);
            blocks.push(block(branch.depth + 1, branch.total, name, file));
            Ok(())
        },
    )?;
    let mut subtitle = summary::total(view);
    for note in run_notes(view.profile) {
        subtitle += &format!(". {}", note.fact);
    }
    let legend = match states {
        Some(_) => states::LEGEND,
        None => "Orange is user code, blue the kernel, green a JIT's.",
    };
    let picture = Picture {
        title: summary::subject(view.profile),
        subtitle: format!("{subtitle}. {legend}"),
    };
    draw(&picture, &blocks, out)
}

fn hash(name: &str) -> u32 {
    BuildHasherDefault::<rustc_hash::FxHasher>::default().hash_one(name) as u32
}

/// Chooses a frame's colour. The kind of code gives the hue, and a hash of the name varies it a
/// little, so that neighbouring frames differ.
fn colour(kind: FileKind, name: &str) -> Colour {
    let hash = hash(name);
    let (hue, lightness) = (hash % 32, 62 + (hash >> 8) % 14);
    match kind {
        FileKind::Elf | FileKind::Vdso => (14 + hue, 92, lightness),
        FileKind::Kernel | FileKind::Module => (192 + hue, 70, lightness + 4),
        FileKind::Jit => (95 + hue, 52, lightness),
        FileKind::Anonymous | FileKind::Unknown => (0, 0, 72),
    }
}

/// Draws a flame graph. The first of `blocks` is the base, which spans the whole picture, and each
/// block is followed by those that stand on it.
pub(crate) fn draw(picture: &Picture, blocks: &[Block], out: &mut dyn Write) -> io::Result<()> {
    let rows = blocks.iter().map(|it| it.row + 1).max().unwrap_or(1);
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
    // For each row, the position at which its next frame begins, in per cent of the width.
    let mut lefts = vec![0.0];
    for block in blocks {
        let (row, share, name) = (block.row, block.share, &*block.name);
        let left = lefts[row];
        lefts.truncate(row);
        lefts.extend([left + share, left]);
        let (hue, saturation, lightness) = block.colour;
        let hangs = rows > MOST_RISING;
        let top = HEAD + ROW * if hangs { row } else { rows - 1 - row };
        let brief = Some(shorten(name, BRIEF)).filter(|brief| brief != name);
        writeln!(
            out,
            "<g data-row=\"{row}\" data-length=\"{}\"><title>{} ({})</title>\
             <rect x=\"{left:.5}%\" y=\"{top}\" width=\"{share:.5}%\" height=\"{}\" \
             fill=\"hsl({hue},{saturation}%,{lightness}%)\"/>\
             <text x=\"{left:.5}%\" dx=\"3\" y=\"{}\">{}</text><desc>{}</desc></g>",
            name.encode_utf16().count(),
            Xml(name),
            Xml(&block.detail),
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

/// Returns as much of `name` as fits in a frame that takes `share` per cent of the width.
fn label(name: &str, share: f64) -> String {
    match ((share / 100.0 * WIDTH - 4.0) / CHARACTER) as usize {
        room if room < 3 && room < width(name) => String::new(),
        room => shorten(name, room).into_owned(),
    }
}

/// Displays printable text as XML character data.
struct Xml<'a>(&'a str);

impl Display for Xml<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '<' => out.write_str("&lt;"),
            '>' => out.write_str("&gt;"),
            '&' => out.write_str("&amp;"),
            // XML cannot hold these two characters, even as escapes.
            '\u{fffe}' | '\u{ffff}' => out.write_str("\u{fffd}"),
            c => fmt::Write::write_char(out, c),
        })
    }
}
