// SPDX-License-Identifier: MIT OR Apache-2.0

//! Writes listings as text for people to read.

use super::listing::{Lines, Listing, Spent};
use crate::text::{Printer, Style, clip, number, percent, shorten};
use oxprof_profile::text::printable;
use oxprof_profile::{ByteSlice, SourceFrame};
use oxprof_symbols::{ElfAddress, demangle};
use std::collections::BTreeSet;
use std::io;

/// A function of up to this many lines or instructions is shown whole.
const SHORT: usize = 100;
/// In a longer function, this many rows are shown before and after each row that has a cost.
const CONTEXT: usize = 3;

/// The parts of a listing to show. If source lines are unknown, instructions are shown regardless.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parts {
    /// Only the source lines.
    Source,
    /// Only the instructions.
    Instructions,
    /// The source lines, and then the instructions if the function could be disassembled.
    Both,
}

/// Writes each of `listings`. A long function shows only the rows near a cost, unless `all` is set.
pub fn write_text(
    listings: &[Listing<'_>],
    parts: Parts,
    all: bool,
    printer: &mut Printer,
) -> io::Result<()> {
    for (index, listing) in listings.iter().enumerate() {
        printer.section(index)?;
        let counted = listing.view.counted.name();
        let mut writer = ListingWriter {
            printer,
            listing,
            all,
            count_width: number(listing.spent.own.count).len().max(counted.len()),
        };
        writer.title()?;
        let has_lines = !listing.lines.is_empty();
        if has_lines && parts != Parts::Instructions {
            writer.lines(&listing.lines, "")?;
            writer.lines(&listing.inlined, "Inlined from ")?;
        }
        if !has_lines || parts == Parts::Instructions || parts == Parts::Both && listing.has_code()
        {
            writer.instructions()?;
        }
    }
    Ok(())
}

/// Writes the rows of one listing.
struct ListingWriter<'a, 'p> {
    printer: &'a mut Printer<'p>,
    listing: &'a Listing<'a>,
    /// Whether to show every row of a long function.
    all: bool,
    /// The width of the column of counts.
    count_width: usize,
}

impl ListingWriter<'_, '_> {
    /// Writes the function's name, and its cost and share.
    fn title(&mut self) -> io::Result<()> {
        let Listing { view, target, .. } = self.listing;
        let Spent { own, calls } = self.listing.spent;
        let title = format!("{} in {}", target.function, target.file);
        self.printer.paragraph(Style::Bold, &title)?;
        let mut summary = format!("{} {}", number(own.count), view.counted.name());
        if !view.is_exact() && !own.is_zero() {
            summary += &format!(", {}", view.cost(own.cost));
        }
        let event = printable(view.event.name.as_bytes());
        summary += &format!(": {} of {event}", percent(own.percent_of(view.whole)));
        if !calls.is_zero() {
            let share = percent(calls.percent_of(view.whole));
            summary += &format!(", and {share} in what it calls");
        }
        self.printer.paragraph(Style::Plain, &summary)
    }

    /// Writes one row: `figures` in the style `heat`, and then as much of `text` as fits, in
    /// `style`. The figures are the share, the count, and the share of the callees.
    fn row(&mut self, figures: [&str; 3], heat: Style, text: &str, style: Style) -> io::Result<()> {
        let [share, count, calls] = figures;
        let mut left = format!("{share:>6}  {count:>0$}  ", self.count_width);
        if !self.listing.spent.calls.is_zero() {
            left += &format!("{calls:>6}  ");
        }
        let screen = self.printer.screen;
        let room = screen.width.map(|it| it.saturating_sub(left.len()));
        let text = clip(text, room.unwrap_or(usize::MAX));
        let line = format!(
            "{}{}",
            screen.paint(heat, &left),
            screen.paint(style, &text)
        );
        self.printer.line(line.trim_end())
    }

    fn heading(&mut self, text: &str) -> io::Result<()> {
        let counted = self.listing.view.counted.name();
        let counted = counted[..1].to_uppercase() + &counted[1..];
        self.printer.line("")?;
        self.row(["Share", &counted, "Calls"], Style::Bold, text, Style::Bold)
    }

    /// Writes a dim row that has no figures.
    fn note(&mut self, text: &str) -> io::Result<()> {
        self.row([""; 3], Style::Plain, text, Style::Dim)
    }

    /// Writes a row with its cost. The own share is of the function, but the share of the callees
    /// is of the whole view.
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

    /// Chooses the rows to show among `first..=last`. `costly` lists the rows that have a cost.
    /// Unless `whole` is set, only the rows near those are shown, however few rows there are.
    fn shown(&self, first: usize, last: usize, costly: &[usize], whole: bool) -> BTreeSet<usize> {
        if whole && (self.all || last - first < SHORT) {
            return (first..=last).collect();
        }
        let near =
            |&row: &usize| row.saturating_sub(CONTEXT).max(first)..=(row + CONTEXT).min(last);
        costly.iter().flat_map(near).collect()
    }

    /// Writes the lines of each of `files`, under a heading that begins with `label`.
    fn lines(&mut self, files: &Lines, label: &str) -> io::Result<()> {
        let texts = &self.listing.texts;
        for (path, lines) in files.iter().rev() {
            let name = Some(printable(path)).filter(|name| !name.is_empty());
            let name = name.unwrap_or("[no source line]".into());
            let room = self.printer.screen.width.map_or(usize::MAX, |it| it / 2);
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

    /// Writes the instructions. A note precedes each change of source line, and `>` marks the
    /// destination of a jump.
    fn instructions(&mut self) -> io::Result<()> {
        let all = &self.listing.instructions;
        let Some(last) = all.last() else {
            return Ok(());
        };
        let listing = self.listing;
        let place = |address: u64| match listing.start.filter(|_| listing.is_by_offset) {
            Some(start) => format!(
                "{}+{:#x}",
                listing.target.function,
                address.wrapping_sub(start)
            ),
            None => format!("{address:x}"),
        };
        let width = place(last.address).len().max("Address".len());
        let label = self.listing.has_code().then_some("Instruction");
        self.heading(&format!("{:>width$}    {}", "Address", label.unwrap_or("")))?;
        let targets: BTreeSet<_> = all.iter().filter_map(|it| it.target).collect();
        let costly = (0..all.len()).filter(|&index| !all[index].spent.is_zero());
        let (mut next, mut source) = (0, None);
        for index in self.shown(0, all.len() - 1, &costly.collect::<Vec<_>>(), true) {
            self.left_out(index - next)?;
            let row = &all[index];
            let (address, text, frames) = (row.address, &row.text, &row.frames);
            let known = frames.first().is_some_and(|frame| frame.line != 0);
            if known && source.replace(frames) != Some(frames) {
                self.note(&self.describe(frames))?;
            }
            let is_target = targets.contains(&ElfAddress(address));
            let mark = if is_target { '>' } else { ' ' };
            self.costed(
                row.spent,
                &format!("{:>width$}  {mark} {text}", place(address)),
            )?;
            next = index + 1;
        }
        self.left_out(all.len() - next)
    }

    /// Writes a note that `count` instructions are left out, unless `count` is 0.
    fn left_out(&mut self, count: usize) -> io::Result<()> {
        match count {
            0 => Ok(()),
            _ => self.note(&format!("  ... {count} without a cost")),
        }
    }

    /// Describes the source of an instruction: its innermost line, the line of the annotated
    /// function at which that was inlined, and the text of the innermost line.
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
