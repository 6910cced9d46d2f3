// SPDX-License-Identifier: MIT OR Apache-2.0

//! Gathers the instructions of one function, each with its cost and its source.

use crate::disassembly::{Decoded, disassemble};
use crate::source::{SourceFiles, Texts};
use crate::{Options, Target};
use anyhow::{Context, Result, bail};
use oxprof_profile::text::printable;
use oxprof_profile::{BString, FileId, FileKind, Location, Origin, SourceFrame};
use oxprof_symbols::{Elf, ElfAddress, FileOffset, Found, Search, Sources, demangle};
use oxprof_views::{View, Weight};
use std::collections::BTreeMap;
use std::ops::Range;

/// The greatest function that is disassembled, in bytes.
const MAX_FUNCTION: u64 = 16 << 20;
/// How much is shown from a sampled address that no function is known to hold.
const LOOSE_CODE: u64 = 64;

/// What was spent at one place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Spent {
    pub own: Weight,
    /// In what it calls.
    pub calls: Weight,
}

impl Spent {
    pub fn is_zero(self) -> bool {
        self == Self::default()
    }

    fn add(&mut self, other: Self) {
        self.own += other.own;
        self.calls += other.calls;
    }
}

/// An instruction. Without the binary there is one for each sampled address, and it has no text.
#[derive(Clone, Debug, Default)]
pub(crate) struct Instruction {
    pub address: u64,
    pub text: String,
    /// Where it jumps or calls.
    pub target: Option<u64>,
    /// Innermost first.
    pub frames: Vec<SourceFrame>,
    pub spent: Spent,
}

/// The costs of source lines, by file and number.
pub(crate) type Lines = BTreeMap<BString, BTreeMap<u32, Spent>>;

/// One function, for one event.
pub struct Listing<'a> {
    pub(crate) view: View<'a>,
    pub(crate) target: Target<'a>,
    pub(crate) file: FileId,
    pub(crate) spent: Spent,
    pub(crate) instructions: Vec<Instruction>,
    /// The function's own lines, each with what was inlined into it.
    pub(crate) lines: Lines,
    /// The innermost lines of what was inlined.
    pub(crate) inlined: Lines,
    pub(crate) texts: Texts,
    /// What the user should know.
    pub warnings: Vec<String>,
}

impl<'a> Listing<'a> {
    /// `None` if `target` is in none of the view's samples.
    pub fn new(
        view: View<'a>,
        target: Target<'a>,
        search: &Search,
        options: &Options,
    ) -> Result<Option<Self>> {
        let profile = view.profile;
        let mut sampled = Vec::new();
        for ((id, location), sums) in profile.locations.iter().zip(view.by_location()) {
            if let Some((own, calls)) = sums.filter(|_| Target::of(&view, id) == target) {
                sampled.push((location, Spent { own, calls }));
            }
        }
        sampled.sort_by_key(|(location, _)| location.offset);
        let Some(&(first, _)) = sampled.first() else {
            return Ok(None);
        };
        let mut listing = Self {
            view,
            target,
            file: first.file,
            spent: Spent::default(),
            instructions: Vec::new(),
            lines: Lines::new(),
            inlined: Lines::new(),
            texts: Texts::default(),
            warnings: Vec::new(),
        };
        sampled.iter().for_each(|it| listing.spent.add(it.1));

        let mut found = search.find_in(profile, first.file);
        listing
            .warnings
            .extend(found.iter_mut().flat_map(|it| it.warnings.drain(..)));
        let mut sources = Sources::new(search);
        if let Err(error) = listing.add_code(&sampled, found.as_ref(), &mut sources, options) {
            listing.add_addresses(&sampled, &mut sources);
            let has_lines = listing.instructions.iter().any(|it| !it.frames.is_empty());
            match profile.files[first.file].kind {
                FileKind::Elf if !has_lines => {
                    let others = listing
                        .warnings
                        .iter()
                        .map(|warning| format!(" ({warning})"));
                    let others: String = others.collect();
                    bail!("cannot annotate {}: {error}{others}", target.function)
                }
                FileKind::Jit if has_lines => {}
                _ => listing.warnings.push(format!("no disassembly: {error}")),
            }
        }
        listing.warnings.extend(sources.take_warnings());
        listing.sum_lines();
        if listing.lines.is_empty() && listing.has_code() {
            listing.warnings.push(format!(
                "no source lines: {} has no debug information there; build it with -g, or supply \
                 its debug file by package, --symbol-dir or DEBUGINFOD_URLS",
                target.file
            ));
        }
        let files = SourceFiles {
            file: &profile.files[first.file],
            found: &found.unwrap_or_default(),
            search,
            options,
        };
        let paths = listing.lines.keys().chain(listing.inlined.keys());
        listing.texts = files.read(paths, &mut listing.warnings);
        Ok(Some(listing))
    }

    /// Whether the instructions are known, and not only the sampled addresses.
    pub(crate) fn has_code(&self) -> bool {
        self.instructions.iter().any(|it| !it.text.is_empty())
    }

    fn add_code(
        &mut self,
        sampled: &[(&Location, Spent)],
        found: Option<&Found>,
        sources: &mut Sources,
        options: &Options,
    ) -> Result<()> {
        let (profile, first) = (self.view.profile, sampled[0].0);
        let found =
            found.with_context(|| format!("no file holds the code of {}", self.target.file))?;
        let missing = || found.missing(&profile.files[self.file]);
        let (_, elf) = found.binary.as_ref().with_context(missing)?;
        let segments = found.segments(profile, self.file);
        let segments = segments.context("vmlinux has no symbols that show where it was loaded")?;
        let (start, size) = match first.function.map(|id| &profile.functions[id]) {
            Some(function) => (function.start, function.size),
            None => (first.offset, LOOSE_CODE),
        };
        if size > MAX_FUNCTION {
            bail!("the function is larger than 16 MiB");
        }
        let address = segments.address(FileOffset(start));
        let address = address.context("its binary loads no code there")?;
        let code = elf.read_loaded(address, size)?;
        let decoded = disassemble(elf.machine(), &code, options.intel);
        let mut decoded = decoded.context("only x86 and arm64 code can be disassembled")?;
        let end = address.0.saturating_add(code.bytes.len() as u64);
        name_targets(&mut decoded, address.0..end, elf, found);

        let mut sampled = sampled.iter().peekable();
        for instruction in decoded {
            let offset = start.wrapping_add(instruction.address.wrapping_sub(address.0));
            let after = offset.saturating_add(instruction.size);
            let mut spent = Spent::default();
            while let Some((_, here)) = sampled.next_if(|(location, _)| location.offset < after) {
                spent.add(*here);
            }
            self.instructions.push(Instruction {
                address: instruction.address,
                text: instruction.text,
                target: instruction.target,
                frames: sources.frames_at(profile, self.file, offset),
                spent,
            });
        }
        Ok(())
    }

    fn add_addresses(&mut self, sampled: &[(&Location, Spent)], sources: &mut Sources) {
        let addresses = sampled.iter().map(|&(location, spent)| Instruction {
            address: location.offset,
            frames: match location.source.is_empty() {
                true => sources.frames_at(self.view.profile, self.file, location.offset),
                false => location.source.to_vec(),
            },
            spent,
            ..Instruction::default()
        });
        self.instructions = addresses.collect();
    }

    fn sum_lines(&mut self) {
        let exact = self.view.profile.about.origin == Origin::Trace;
        let add = |lines: &mut Lines, frame: &SourceFrame, spent: Spent| {
            let file = lines.entry(frame.path.clone()).or_default();
            let line = file.entry(frame.line).or_default();
            let most = line.own.count.max(spent.own.count);
            line.add(spent);
            // A line ran as often as the most frequent of its instructions.
            if exact {
                line.own.count = most;
            }
        };
        if self.instructions.iter().all(|it| it.frames.is_empty()) {
            return;
        }
        for Instruction { frames, spent, .. } in &self.instructions {
            match frames.last() {
                Some(own) if own.line != 0 => add(&mut self.lines, own, *spent),
                _ if spent.is_zero() => {}
                _ => add(&mut self.lines, &SourceFrame::default(), *spent),
            }
            match &frames[..] {
                [inner, _, ..] if !spent.is_zero() => add(&mut self.inlined, inner, *spent),
                _ => {}
            }
        }
    }
}

/// Appends the function that each jump or call out of `own` leads to.
fn name_targets(decoded: &mut [Decoded], own: Range<u64>, elf: &Elf, found: &Found) {
    let Some(Ok(image)) = found.image() else {
        return;
    };
    let leaving = decoded.iter_mut().filter_map(|instruction| {
        let target = instruction.target.filter(|target| !own.contains(target))?;
        let offset = elf.segments().offset(ElfAddress(target))?;
        Some((offset, &mut instruction.text))
    });
    let (offsets, texts): (Vec<_>, Vec<_>) = leaving.unzip();
    let (symbols, indices) = image.lookup(&offsets);
    for ((offset, text), index) in offsets.iter().zip(texts).zip(indices) {
        let Some(symbol) = index
            .map(|it| &symbols[it])
            .filter(|it| !it.name.is_empty())
        else {
            continue;
        };
        let name = printable(&demangle(&symbol.name)).into_owned();
        *text += &match offset.0.wrapping_sub(symbol.start.0) {
            0 => format!(" <{name}>"),
            distance => format!(" <{name}+{distance:#x}>"),
        };
    }
}
