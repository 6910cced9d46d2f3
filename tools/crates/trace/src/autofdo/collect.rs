// SPDX-License-Identifier: MIT OR Apache-2.0

//! Counts what one binary did in a trace, or in samples with branch stacks.

use super::counts::Counts;
use crate::flow::{Exit, Flow, Lane, Run, Site};
use crate::layout::{self, Layout};
use crate::{UserBinary, etm};
use anyhow::{Context, Result, anyhow, bail, ensure};
use object::elf::{EM_386, EM_AARCH64, EM_ARM, EM_NONE, EM_X86_64};
use oxprof_abi::{FileOffset, RuntimeAddress};
use oxprof_perfdata::{Mapping, PerfFile, Record, Tasks};
use oxprof_profile::{ByteSlice, File, FileKind};
use oxprof_symbols::{Elf, Search, hex};
use rustc_hash::FxHashMap;
use std::path::Path;

/// The most bytes that can lie between two entries of a branch stack. A longer stretch means that
/// branches were missed.
const MAX_RUN: u64 = 1 << 20;

/// The binary that the profile is for.
pub struct Binary<'a> {
    pub path: &'a Path,
    pub elf: &'a Elf,
    pub search: &'a Search,
}

impl Binary<'_> {
    /// Whether the recorded `file` has the binary's file name, before or after links are resolved.
    fn has_name_of(&self, file: &File) -> bool {
        let name = file.path.to_path_lossy();
        let real = self.path.canonicalize().unwrap_or_default();
        [self.path, &real]
            .iter()
            .any(|path| path.file_name() == name.file_name())
    }

    /// Whether the recorded `file` is this binary. The build ID decides if one was recorded.
    /// Otherwise the names must agree, or the file now at the recorded path must have the binary's
    /// build ID.
    fn is(&self, file: &File) -> bool {
        let own = self.elf.build_id();
        if file.kind != FileKind::Elf {
            return false;
        }
        if !file.build_id.is_empty() {
            return self.elf.is_build(&file.build_id);
        }
        let is_same_build = |other: Elf| !own.is_empty() && other.build_id() == own;
        self.has_name_of(file) || Elf::open(&file.path.to_path_lossy()).is_ok_and(is_same_build)
    }

    /// The error for an input in which none of the mapped `files` is this binary.
    fn not_among<'f>(&self, mut files: impl Iterator<Item = &'f File>) -> anyhow::Error {
        let path = self.path.display();
        match files.find(|file| file.kind == FileKind::Elf && self.has_name_of(file)) {
            Some(file) => anyhow!(
                "{path} is not the build that was recorded; give --binary the one with build ID {}",
                hex(&file.build_id)
            ),
            None => anyhow!("it never maps {path}; give --binary a program or library that ran"),
        }
    }
}

/// The kind of data that an input file holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Input {
    Trace,
    Stacks,
}

/// Adds what `binary` did in the file at `path` to `counts`.
pub fn collect(
    path: &Path,
    binary: &Binary<'_>,
    counts: &mut Counts,
    warnings: &mut Vec<String>,
) -> Result<Input> {
    let perf = layout::open(path)?;
    let before = counts.total();
    let input = if perf.has_trace() {
        warnings.extend(from_trace(&Layout::new(perf, path)?, binary, counts)?);
        Input::Trace
    } else {
        warnings.extend(from_stacks(&perf, binary, counts)?);
        Input::Stacks
    };
    ensure!(
        counts.total() > before,
        "it maps {}, but nothing in it ran while branches were recorded{}",
        binary.path.display(),
        warnings
            .first()
            .map_or(String::new(), |why| format!("; {why}"))
    );
    Ok(input)
}

/// Counts every run and every branch of `binary` in a trace, and returns warnings.
fn from_trace(layout: &Layout, binary: &Binary<'_>, counts: &mut Counts) -> Result<Vec<String>> {
    let files = layout.profile.files.rows();
    let is_file = &Vec::from_iter(files.iter().map(|file| binary.is(file)));
    ensure!(is_file.contains(&true), binary.not_among(files.iter()));
    let mut counter = Counter {
        own: is_file,
        leaving: vec![None; layout.units.len()],
        counts,
    };
    let elf = binary.elf;
    let given = Some(UserBinary { elf, is_file });
    etm::decode(layout, binary.search, given, &mut counter)
}

/// The [`Flow`] that counts the runs in the binary and the branches into it.
struct Counter<'a> {
    /// For each file of the trace, whether it is the binary.
    own: &'a [bool],
    /// For each lane, the taken branch whose target is yet to come, if there is one. The inner
    /// value is the branch's offset, or `None` if the branch is in another file.
    leaving: Vec<Option<Option<FileOffset>>>,
    counts: &'a mut Counts,
}

impl Counter<'_> {
    /// The offset of `site`, if it is in the binary.
    #[inline]
    fn offset(&self, site: Site) -> Option<FileOffset> {
        self.own[site.file.0 as usize].then_some(site.offset)
    }

    /// Completes the lane's pending branch, which went to `site` or to an unknown place.
    #[inline]
    fn arrive(&mut self, lane: &Lane, site: Option<Site>) {
        let to = site.and_then(|site| self.offset(site));
        if let Some(branch) = self.leaving[lane.index].take().zip(to) {
            *self.counts.branches.entry(branch).or_default() += 1;
        }
    }
}

impl Flow for Counter<'_> {
    #[inline]
    fn run(&mut self, lane: &Lane, run: &Run) {
        self.arrive(lane, Some(run.site));
        let start = self.offset(run.site);
        if let Some(start) = start {
            let size = run.bytes_before(run.instructions);
            *self.counts.runs.entry((start, size)).or_default() += 1;
        }
        // Branches are counted to find the calls of each function, so returns are left out.
        if matches!(run.exit, Exit::Jump | Exit::Call) {
            let last = run.bytes_before(run.instructions - 1);
            self.leaving[lane.index] = Some(start.map(|start| FileOffset(start.0 + last)));
        }
    }

    fn exception(&mut self, lane: &Lane, resume: Option<Site>) {
        self.arrive(lane, resume);
    }

    fn gap(&mut self, lane: &Lane) {
        self.arrive(lane, None);
    }

    fn end(&mut self, lane: &Lane, next: Option<(RuntimeAddress, Site)>) {
        self.arrive(lane, next.map(|(_, site)| site));
    }
}

/// Counts the runs and branches of `binary` in samples with branch stacks, and returns warnings.
///
/// A stack lists consecutive taken branches, so the code from one branch's target to the next
/// branch's source ran straight through.
fn from_stacks(perf: &PerfFile, binary: &Binary<'_>, counts: &mut Counts) -> Result<Vec<String>> {
    let (host, machine) = (perf.about().machine, binary.elf.machine());
    // A run ends with a branch, whose size is known only on arm64. Elsewhere its first byte stands
    // for it, which is enough to count its line.
    let last_size = if machine == EM_AARCH64 { 4 } else { 1 };
    let is_32_bit_form = matches!((host, machine), (EM_X86_64, EM_386) | (EM_AARCH64, EM_ARM));
    ensure!(
        host == machine || host == EM_NONE || is_32_bit_form,
        "it is from a machine that cannot run {}; give --binary the file that ran",
        binary.path.display()
    );
    let mut tasks = Tasks::new(perf);
    // `own` says for each mapped object whether it is the binary.
    let (mut own, mut lost) = (FxHashMap::default(), false);
    let (mut stacks, mut runs, mut impossible) = (0u64, 0u64, 0u64);
    layout::visit(perf, |_, raw| {
        let record = tasks.apply(raw).with_context(|| layout::damaged(raw))?;
        if let Record::Mmap(mmap) = record {
            if let Some(mapping) = tasks.mapping(mmap.task.pid, mmap.start) {
                let is_own = || binary.is(tasks.object(mapping.object));
                own.entry(mapping.object).or_insert_with(is_own);
            }
        }
        lost |= matches!(record, Record::Lost(_));
        let Record::Sample(sample) = record else {
            return Ok(());
        };
        ensure!(
            !perf.attrs()[sample.id.attr].filters_branches(),
            "its branch stacks hold only some kinds of branches; record with `perf record -b`"
        );
        stacks += u64::from(sample.branches().len() > 0);
        // Most addresses of a stack are in the same mapping as the address before.
        let mut latest: Option<(Mapping, bool)> = None;
        let mut offset = |address| {
            latest = latest.filter(|it| it.0.contains(address)).or_else(|| {
                let mapping = tasks.mapping(sample.id.task.pid, address)?;
                Some((mapping, own.get(&mapping.object) == Some(&true)))
            });
            let (mapping, _) = latest.filter(|&(_, own)| own)?;
            Some(mapping.offset_of(address))
        };
        let mut start: Option<FileOffset> = None;
        for branch in sample.branches().rev() {
            let (from, to) = (offset(branch.from), offset(branch.to));
            if let Some((start, last)) = start.zip(from) {
                runs += 1;
                if start <= last && last.0 - start.0 < MAX_RUN {
                    let run = (start, last.0 - start.0 + last_size);
                    *counts.runs.entry(run).or_default() += 1;
                } else {
                    impossible += 1;
                }
            }
            if let Some(to) = to {
                *counts.branches.entry((from, to)).or_default() += 1;
            }
            start = to;
        }
        Ok(())
    })?;
    ensure!(
        stacks > 0,
        "it holds neither a CoreSight trace nor branch stacks; \
         record with `perf record -b` or `perf record -e cs_etm//u`"
    );
    if !own.values().any(|&own| own) {
        bail!(binary.not_among(own.keys().map(|&id| tasks.object(id))));
    }
    let note = format!(
        "{impossible} of {runs} stretches between branches cannot have run, and are left out"
    );
    let loss = "perf lost records, so some branches are missing or may be misplaced; \
                give `perf record` a larger -m or a lower -F";
    let notes = [(impossible > 0).then_some(note), lost.then(|| loss.into())];
    Ok(notes.into_iter().flatten().collect())
}
