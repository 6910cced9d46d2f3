// SPDX-License-Identifier: MIT OR Apache-2.0

//! Gathers the instructions of one function, each with its cost and its source.

use super::Settings;
use super::choice::Target;
use super::disassembly::disassemble;
use super::source::{SourceFiles, Texts};
use super::targets::{self, name_targets};
use crate::walk::{Step, walk};
use crate::{View, Weight};
use anyhow::{Context, Result, bail};
use oxprof_profile::{BString, FileId, FileKind, Id, Location, LocationId, SourceFrame};
use oxprof_symbols::{Blob, ElfAddress, FileOffset, Found, Sources, section_offset};
use std::collections::BTreeMap;

/// The size, in bytes, of the largest function that is disassembled.
const MAX_FUNCTION: u64 = 16 << 20;
/// The number of bytes that are disassembled from a sampled address that is in no known function.
const LOOSE_CODE: u64 = 64;

/// The cost of an instruction, a source line or a function.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Spent {
    /// The samples that were taken there.
    pub own: Weight,
    /// The samples that were taken in the functions called from there.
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

/// Returns the cost of each `wanted` location that is on any stack of `view`. If recursion puts a
/// function on a stack several times, the sample counts only at the innermost of those frames.
pub(super) fn spent_by_location(
    view: &View,
    wanted: impl Fn(LocationId) -> bool,
) -> Vec<(LocationId, Spent)> {
    let (code, ids) = (view.code, view.profile.locations.iter().map(|(id, _)| id));
    // The other locations of a wanted routine take part too, as they may be its innermost frames.
    let mut routines = vec![false; code.routines.len()];
    for id in view
        .profile
        .locations
        .iter()
        .map(|(id, _)| id)
        .filter(|&id| wanted(id))
    {
        routines[code.outer_routine(id) as usize] = true;
    }
    let takes_part = Vec::from_iter(ids.map(|id| routines[code.outer_routine(id) as usize]));
    let mut sums = vec![None::<Spent>; takes_part.len()];
    // For each routine, the samples in its calls that lie within the innermost one on the path.
    // `outer` keeps those of the calls further out.
    let mut nested = vec![Weight::default(); view.code.routines.len()];
    let mut outer = Vec::new();
    walk(view, view.entries, |step, call| {
        if !takes_part[call.location.index()] {
            return;
        }
        let nested = &mut nested[code.outer_routine(call.location) as usize];
        if step == Step::Enter {
            return outer.push(std::mem::take(nested));
        }
        let (own, calls) = (call.own, call.total - call.own - *nested);
        let sum = sums[call.location.index()].get_or_insert_default();
        sum.add(Spent { own, calls });
        *nested = outer.pop().unwrap_or_default() + call.total;
    });
    let sums = (0..).map(LocationId).zip(sums);
    let sums = sums.filter_map(|(id, spent)| Some((id, spent?)));
    sums.filter(|it| wanted(it.0)).collect()
}

/// One instruction of a listing. If the binary is missing, there is one for each sampled location.
#[derive(Clone, Debug, Default)]
pub(crate) struct Instruction {
    /// The address to show. It is an ELF address, or the location's offset if the binary is
    /// missing.
    pub address: u64,
    /// The disassembly, which is empty if the binary is missing.
    pub text: String,
    /// The destination of a direct jump or call.
    pub target: Option<ElfAddress>,
    /// The instruction's source lines, from the innermost inlined function outwards.
    pub frames: Vec<SourceFrame>,
    pub spent: Spent,
}

/// The costs of source lines, by the path of the file and then by line number.
pub(crate) type Lines = BTreeMap<BString, BTreeMap<u32, Spent>>;

/// Everything that is known of one function for one event: its instructions, its source lines and
/// the cost of each.
pub struct Listing<'a> {
    pub(super) view: View<'a>,
    pub(super) target: Target<'a>,
    pub(super) file: FileId,
    /// The cost of the whole function.
    pub(super) spent: Spent,
    pub(super) instructions: Vec<Instruction>,
    /// The address of the function's first instruction, as the instructions have theirs, if it is known.
    pub(super) start: Option<u64>,
    /// Whether instructions are shown as `function+offset`, because their addresses would mean little.
    pub(super) is_by_offset: bool,
    /// The function's own lines. The cost of each includes the code that was inlined there.
    pub(super) lines: Lines,
    /// The lines of the inlined functions. An instruction counts only at its innermost line.
    pub(super) inlined: Lines,
    pub(super) texts: Texts,
    /// Messages for the user, such as that a source file is missing or has changed.
    pub warnings: Vec<String>,
}

impl<'a> Listing<'a> {
    /// Gathers the listing of `target`. Returns `None` if it is on none of the view's stacks.
    pub(super) fn new(
        view: View<'a>,
        target: Target<'a>,
        settings: Settings,
    ) -> Result<Option<Self>> {
        let (profile, search) = (view.profile, settings.search);
        let sampled = spent_by_location(&view, |id| Target::of(&view, id) == target).into_iter();
        let mut sampled = Vec::from_iter(sampled.map(|(id, it)| (&profile.locations[id], it)));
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
            start: None,
            is_by_offset: false,
            lines: Lines::new(),
            inlined: Lines::new(),
            texts: Texts::default(),
            warnings: Vec::new(),
        };
        sampled.iter().for_each(|it| listing.spent.add(it.1));

        let mut found = search.find_in(profile, first.file);
        if let Some(found) = &mut found {
            listing.warnings.append(&mut found.warnings);
        }
        let mut sources = Sources::new(search);
        if let Err(error) = listing.add_code(&sampled, found.as_ref(), &mut sources, settings) {
            listing.add_addresses(&sampled, &mut sources);
            let is_kernel = profile.files[first.file].kind.is_kernel();
            listing.start = first
                .function
                .filter(|_| is_kernel)
                .map(|id| profile.functions[id].start);
            listing.is_by_offset = listing.start.is_some();
            let has_lines = listing.instructions.iter().any(|it| !it.frames.is_empty());
            match profile.files[first.file].kind {
                FileKind::Elf if !has_lines => {
                    let others = listing.warnings.iter().map(|it| format!(" ({it})"));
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
            let remedy = match profile.files[first.file].kind {
                _ if target.file == "[bpf]" => "`bpftool prog dump jited` shows a program's lines",
                FileKind::Kernel | FileKind::Module => {
                    "install the kernel's debug package, or give --symbol-dir its build tree"
                }
                _ => {
                    "build it with -g, or supply its debug file by package, --symbol-dir or DEBUGINFOD_URLS"
                }
            };
            let file = target.file;
            listing.warnings.push(format!(
                "no source lines: {file} has no debug information there; {remedy}"
            ));
        }
        let files = SourceFiles {
            file: &profile.files[first.file],
            found: &found.unwrap_or_default(),
            settings,
        };
        let paths = listing.lines.keys().chain(listing.inlined.keys());
        listing.texts = files.read(paths, &mut listing.warnings);
        Ok(Some(listing))
    }

    /// Returns whether the function was disassembled. If not, only its sampled addresses are known.
    pub(super) fn has_code(&self) -> bool {
        self.instructions.iter().any(|it| !it.text.is_empty())
    }

    /// Disassembles the function, and gives each instruction its source lines and the cost of the
    /// `sampled` locations within it. Those must be sorted by offset.
    fn add_code(
        &mut self,
        sampled: &[(&Location, Spent)],
        found: Option<&Found>,
        sources: &mut Sources,
        settings: Settings<'_>,
    ) -> Result<()> {
        let (profile, first) = (self.view.profile, sampled[0].0);
        let function = first.function.map(|id| &profile.functions[id]);
        let (start, size) = function.map_or((first.offset, LOOSE_CODE), |it| (it.start, it.size));
        if size > MAX_FUNCTION {
            bail!("the function is larger than 16 MiB");
        }
        let kind = profile.files[self.file].kind;
        let segments = found.and_then(|it| it.segments(profile, self.file));
        let in_file = segments.and_then(|it| it.address(FileOffset(start)));
        let recorded = first.function.and_then(|id| profile.code.get(&id));
        // A module's calls lead to other sections, which are placed only when it is loaded.
        let is_by_offset = kind == FileKind::Module || (recorded.is_some() && in_file.is_none());
        let address = in_file
            .filter(|_| !is_by_offset)
            .unwrap_or(ElfAddress(start));
        let (machine, bytes) = match recorded {
            Some(bytes) => (profile.about.machine, bytes.clone()),
            None => {
                let found = found
                    .with_context(|| format!("no file holds the code of {}", self.target.file))?;
                let missing = || found.missing(&profile.files[self.file]);
                let (_, elf) = found.binary.as_ref().with_context(missing)?;
                let place = in_file.context("its binary does not show where that code is")?;
                (elf.machine(), elf.read_loaded(place, size)?.bytes)
            }
        };
        let own = address..ElfAddress(address.0.saturating_add(bytes.len() as u64));
        let decoded = disassemble(machine, &Blob { address, bytes }, settings.intel);
        let mut decoded = decoded.context("only x86 and arm64 code can be disassembled")?;
        match found.and_then(|found| Some((found, &found.binary.as_ref()?.1))) {
            Some((found, elf)) if !is_by_offset => name_targets(&mut decoded, own, elf, found),
            _ => {
                let references = found
                    .zip(in_file)
                    .map(|(found, place)| (&found.references[..], place));
                targets::name(
                    &mut decoded,
                    self.target.function,
                    own,
                    references,
                    recorded.map(|_| profile),
                );
            }
        }
        let shown = match in_file {
            Some(place) if kind == FileKind::Module => section_offset(place),
            _ => address.0,
        };
        (self.start, self.is_by_offset) =
            (function.map(|_| shown), is_by_offset && function.is_some());

        let mut sampled = sampled.iter().peekable();
        for instruction in decoded {
            let moved = |to: u64, from: ElfAddress| to.wrapping_add(from.0.wrapping_sub(address.0));
            let offset = moved(start, instruction.address);
            let after = offset.saturating_add(instruction.size);
            let mut spent = Spent::default();
            while let Some((_, here)) = sampled.next_if(|(location, _)| location.offset < after) {
                spent.add(*here);
            }
            self.instructions.push(Instruction {
                address: moved(shown, instruction.address),
                text: instruction.text,
                target: instruction.target.map(|it| ElfAddress(moved(shown, it))),
                frames: sources.frames_at(profile, self.file, offset),
                spent,
            });
        }
        Ok(())
    }

    /// Adds an instruction without text for each of the `sampled` locations.
    fn add_addresses(&mut self, sampled: &[(&Location, Spent)], sources: &mut Sources) {
        let addresses = sampled.iter().map(|&(location, spent)| Instruction {
            address: location.offset,
            frames: match &location.source[..] {
                [] => sources.frames_at(self.view.profile, self.file, location.offset),
                recorded => recorded.to_vec(),
            },
            spent,
            ..Instruction::default()
        });
        self.instructions = addresses.collect();
    }

    /// Adds up the instructions' costs by source line.
    fn sum_lines(&mut self) {
        let exact = self.view.is_exact();
        let add = |lines: &mut Lines, frame: &SourceFrame, spent: Spent| {
            let file = lines.entry(frame.path.clone()).or_default();
            let line = file.entry(frame.line).or_default();
            let most = line.own.count.max(spent.own.count);
            line.add(spent);
            // A trace counts executions, and a line ran as often as its most frequent instruction,
            // not as often as all of them together.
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
