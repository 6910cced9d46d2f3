// SPDX-License-Identifier: MIT OR Apache-2.0

//! A listing as text for people.

use crate::listing::{Instruction, Lines, Spent};
use crate::{Listing, Options};
use oxprof_profile::text::printable;
use oxprof_profile::{ByteSlice, SourceFrame};
use oxprof_symbols::demangle;
use oxprof_views::text::{Screen, Style, clip, number, percent, shorten};
use std::collections::BTreeSet;
use std::io::{self, Write};

/// A function of up to this many lines or instructions is shown whole.
const SHORT: usize = 100;
/// In a longer one, this many are shown on each side of one that has a cost.
const CONTEXT: usize = 3;

/// Writes the source lines of `listing` and then its instructions.
pub fn write_text(
    out: &mut dyn Write,
    listing: &Listing<'_>,
    screen: &Screen,
    options: &Options,
) -> io::Result<()> {
    let counted = listing.view.counted();
    let mut page = Page {
        out,
        listing,
        screen,
        all: options.all,
        count_width: number(listing.spent.own.count).len().max(counted.len()),
    };
    page.title()?;
    let lines = !listing.lines.is_empty();
    if lines && !options.disassembly {
        page.lines(&listing.lines, "")?;
        page.lines(&listing.inlined, "Inlined from ")?;
    }
    if !lines || !options.source && (listing.has_code() || options.disassembly) {
        page.instructions()?;
    }
    Ok(())
}

struct Page<'a> {
    out: &'a mut dyn Write,
    listing: &'a Listing<'a>,
    screen: &'a Screen,
    all: bool,
    count_width: usize,
}

impl Page<'_> {
    fn title(&mut self) -> io::Result<()> {
        let Listing { view, target, .. } = self.listing;
        let Spent { own, calls } = self.listing.spent;
        let title = format!("{} in {}", target.function, target.file);
        self.screen.paragraph(self.out, Style::Bold, &title)?;
        let mut summary = format!("{} {}", number(own.count), view.counted());
        if !view.is_exact() && !own.is_zero() {
            summary += &format!(", {}", view.cost(own.cost));
        }
        let event = printable(view.event.name.as_bytes());
        summary += &format!(": {} of {event}", percent(own.percent_of(view.whole)));
        if !calls.is_zero() {
            let share = percent(calls.percent_of(view.whole));
            summary += &format!(", and {share} in what it calls");
        }
        self.screen.paragraph(self.out, Style::Plain, &summary)
    }

    /// Writes the three columns of figures, and `text` in the room that they leave.
    fn row(&mut self, figures: [&str; 3], heat: Style, text: &str, style: Style) -> io::Result<()> {
        let [share, count, calls] = figures;
        let mut left = format!("{share:>6}  {count:>0$}  ", self.count_width);
        if !self.listing.spent.calls.is_zero() {
            left += &format!("{calls:>6}  ");
        }
        let room = self.screen.width.map(|it| it.saturating_sub(left.len()));
        let text = clip(text, room.unwrap_or(usize::MAX));
        let (left, text) = (
            self.screen.paint(heat, &left),
            self.screen.paint(style, &text),
        );
        writeln!(self.out, "{}", format!("{left}{text}").trim_end())
    }

    fn heading(&mut self, text: &str) -> io::Result<()> {
        let counted = self.listing.view.counted();
        let counted = counted[..1].to_uppercase() + &counted[1..];
        writeln!(self.out)?;
        self.row(["Share", &counted, "Calls"], Style::Bold, text, Style::Bold)
    }

    fn note(&mut self, text: &str) -> io::Result<()> {
        self.row([""; 3], Style::Plain, text, Style::Dim)
    }

    fn costed(&mut self, spent: Spent, text: &str) -> io::Result<()> {
        let share = spent.own.percent_of(self.listing.spent.own);
        let (mut own, mut count, mut calls) = Default::default();
        if !spent.own.is_zero() {
            (own, count) = (percent(share), number(spent.own.count));
        }
        if !spent.calls.is_zero() {
            calls = percent(spent.calls.percent_of(self.listing.view.whole));
        }
        let heat = Style::heat(share);
        self.row([&own, &count, &calls].map(String::as_str), heat, text, heat)
    }

    /// The rows to show among `first..=last`, of which `costly` have a cost.
    fn shown(&self, first: usize, last: usize, costly: &[usize], whole: bool) -> BTreeSet<usize> {
        if whole && (self.all || last - first < SHORT) {
            return (first..=last).collect();
        }
        let near =
            |&row: &usize| row.saturating_sub(CONTEXT).max(first)..=(row + CONTEXT).min(last);
        costly.iter().flat_map(near).collect()
    }

    fn lines(&mut self, files: &Lines, label: &str) -> io::Result<()> {
        let texts = &self.listing.texts;
        for (path, lines) in files.iter().rev() {
            let name = match path.is_empty() {
                true => "[no source line]".into(),
                false => printable(path),
            };
            let room = self.screen.width.map_or(usize::MAX, |width| width / 2);
            self.heading(&format!(" Line  {label}{}", shorten(&name, room)))?;
            let numbers = || lines.keys().map(|&number| number as usize);
            let costly = lines.iter().filter(|(_, spent)| !spent.is_zero());
            let costly: Vec<_> = costly.map(|(&number, _)| number as usize).collect();
            let (first, last) = (numbers().min().unwrap_or(0), numbers().max().unwrap_or(0));
            let shown = match texts.line(path, last as u32) {
                Some(_) => self.shown(first, last, &costly, label.is_empty()),
                None => costly.into_iter().collect(),
            };
            let mut previous = None;
            for number in shown.into_iter().map(|number| number as u32) {
                let text = texts.line(path, number);
                if text.is_some() && previous.is_some_and(|previous| previous + 1 < number) {
                    self.note("  ...")?;
                }
                let spent = lines.get(&number).copied().unwrap_or_default();
                self.costed(spent, &format!("{number:5}  {}", text.unwrap_or_default()))?;
                previous = Some(number);
            }
        }
        Ok(())
    }

    fn instructions(&mut self) -> io::Result<()> {
        let all = &self.listing.instructions;
        let Some(last) = all.last() else {
            return Ok(());
        };
        let width = format!("{:x}", last.address).len().max("Address".len());
        let label = if self.listing.has_code() {
            "Instruction"
        } else {
            ""
        };
        self.heading(&format!("{:>width$}    {label}", "Address"))?;
        let targets: BTreeSet<_> = all.iter().filter_map(|it| it.target).collect();
        let costly = (0..all.len()).filter(|&index| !all[index].spent.is_zero());
        let (mut next, mut source) = (0, None);
        for index in self.shown(0, all.len() - 1, &costly.collect::<Vec<_>>(), true) {
            self.left_out(index - next)?;
            let Instruction {
                address,
                text,
                frames,
                spent,
                ..
            } = &all[index];
            let known = frames.first().is_some_and(|frame| frame.line != 0);
            if known && source.replace(frames) != Some(frames) {
                self.note(&self.describe(frames))?;
            }
            let mark = if targets.contains(address) { '>' } else { ' ' };
            self.costed(*spent, &format!("{address:>width$x}  {mark} {text}"))?;
            next = index + 1;
        }
        self.left_out(all.len() - next)
    }

    fn left_out(&mut self, count: usize) -> io::Result<()> {
        match count {
            0 => Ok(()),
            _ => self.note(&format!("  ... {count} without a cost")),
        }
    }

    /// The innermost line, where the function itself was, and the text.
    fn describe(&self, frames: &[SourceFrame]) -> String {
        let place = |frame: &SourceFrame| {
            let name = frame.path.rsplit_str("/").next().unwrap_or_default();
            format!("{}:{}", printable(name), frame.line)
        };
        let mut text = place(&frames[0]);
        if let [inner, .., own] = frames {
            let name = printable(&demangle(&inner.function)).into_owned();
            text += &format!(" ({}, inlined at {})", shorten(&name, 40), place(own));
        }
        let line = self.listing.texts.line(&frames[0].path, frames[0].line);
        format!("{text}  {}", line.unwrap_or_default().trim_start())
    }
}
