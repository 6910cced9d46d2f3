// SPDX-License-Identifier: MIT OR Apache-2.0

//! The places in a file from which unwind rules come.

mod code;
mod dwarf;
mod go;
mod known;

pub use known::leaf_rule;

use crate::rows::Rows;
use crate::rule::{Machine, Rule};
use oxprof_symbols::{ElfAddress, Image};
use std::ops::Range;
use std::sync::OnceLock;

/// A file whose rules are wanted.
#[derive(Clone, Copy)]
pub struct File<'a> {
    pub image: &'a Image,
    pub machine: Machine,
}

impl<'a> File<'a> {
    /// The file of `image`, if it is for x86 or arm64. One that is no ELF file itself is for the
    /// machine of its first such member.
    pub fn of(image: &'a Image) -> Option<Self> {
        let members = image.members().iter().map(|it| &it.1);
        let machine = [image].into_iter().chain(members).find_map(|image| {
            let machine = crate::machine(image.machine());
            machine.filter(|it| (it.word_size() == 8) == image.is_64_bit())
        })?;
        Some(Self { image, machine })
    }

    /// The file offsets of the code at `addresses`. They are empty if the code is not in the file.
    fn offsets(&self, addresses: Range<u64>) -> Range<u64> {
        let start = self.image.segments().offset(ElfAddress(addresses.start));
        let len = addresses.end.saturating_sub(addresses.start);
        start.map_or(0..0, |start| start.0..start.0.saturating_add(len))
    }
}

/// Knows the rules for some of a file's code. Both methods give the same rule for an offset.
pub trait Source: std::fmt::Debug + Send + Sync {
    /// The rule for the byte at `offset`. This is cheap enough for unwinding a stack copy.
    fn at(&self, file: File<'_>, offset: u64) -> Option<Rule>;

    /// All rules.
    fn rows(&self, file: File<'_>) -> Rows;
}

impl Source for Rows {
    fn at(&self, _: File<'_>, offset: u64) -> Option<Rule> {
        Rows::at(self, offset)
    }

    fn rows(&self, _: File<'_>) -> Rows {
        self.clone()
    }
}

/// All sources of one file, of which the most trusted comes first.
#[derive(Debug)]
pub struct All([Box<dyn Source>; 7]);

impl All {
    pub fn new(file: File<'_>) -> Self {
        let members = file.image.members().iter();
        Self([
            Box::new(known::landmarks(file)),
            Box::new(dwarf::EhFrames::new(file)),
            Box::new(go::Go),
            Box::new(dwarf::DebugFrames::default()),
            Box::new(known::stubs(file)),
            Box::new(code::Code::default()),
            Box::new(Members(members.map(|_| OnceLock::new()).collect())),
        ])
    }
}

impl Source for All {
    fn at(&self, file: File<'_>, offset: u64) -> Option<Rule> {
        self.0.iter().find_map(|source| source.at(file, offset))
    }

    fn rows(&self, file: File<'_>) -> Rows {
        let all = self.0.iter().rev().map(|source| source.rows(file));
        all.fold(Rows::default(), |below, rows| rows.over(below))
    }
}

/// The rules of the ELF files that are stored inside a file.
#[derive(Debug)]
struct Members(Vec<OnceLock<All>>);

impl Members {
    /// The start and the rules of the `index`th member, if it is for a known machine.
    fn get<'a>(&self, outer: File<'a>, index: usize) -> Option<(u64, File<'a>, &All)> {
        let (start, image) = outer.image.members().get(index)?;
        let file = File::of(image).filter(|it| it.machine == outer.machine)?;
        Some((*start, file, self.0[index].get_or_init(|| All::new(file))))
    }
}

impl Source for Members {
    fn at(&self, outer: File<'_>, offset: u64) -> Option<Rule> {
        let after = outer.image.members().partition_point(|it| it.0 <= offset);
        let (start, file, all) = self.get(outer, after.checked_sub(1)?)?;
        all.at(file, offset - start)
    }

    fn rows(&self, outer: File<'_>) -> Rows {
        let mut rows = Rows::default();
        for (start, file, all) in (0..self.0.len()).filter_map(|it| self.get(outer, it)) {
            for (range, rule) in all.rows(file).ranges() {
                rows.push(
                    start.saturating_add(range.start)..start.saturating_add(range.end),
                    rule,
                );
            }
        }
        rows
    }
}
