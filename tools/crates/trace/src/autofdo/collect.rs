// SPDX-License-Identifier: MIT OR Apache-2.0

//! Counts what one binary did in a trace, or in samples with branch stacks.

use super::counts::Counts;
use crate::flow::{Exit, Flow, Lane, Run, Site};
use crate::layout::{self, Layout};
use crate::{EM_386, EM_AARCH64, EM_ARM, EM_X86_64, Given, etm};
use anyhow::{Context, Result, anyhow, bail, ensure};
use oxprof_perfdata::{PerfFile, Tasks, kind};
use oxprof_profile::{ByteSlice, File, FileId, FileKind};
use oxprof_symbols::{Elf, Search, hex};
use rustc_hash::FxHashMap;
use std::path::Path;

/// A longer stretch between two entries of a stack means that branches were missed.
const MAX_RUN: u64 = 1 << 20;

/// The binary that the profile is for.
pub struct Binary<'a> {
    pub path: &'a Path,
    pub elf: &'a Elf,
    pub search: &'a Search,
}

impl Binary<'_> {
    fn has_name_of(&self, file: &File) -> bool {
        let name = file.path.to_path_lossy();
        let real = self.path.canonicalize().unwrap_or_default();
        [self.path, &real]
            .iter()
            .any(|path| path.file_name() == name.file_name())
    }

    /// By build ID if one was recorded. Otherwise by name, or by the build ID of what is found.
    fn is(&self, file: &File) -> bool {
        let own = self.elf.build_id();
        if file.kind != FileKind::Elf {
            return false;
        }
        if !file.build_id.is_empty() {
            return self.elf.is_build(&file.build_id);
        }
        let is_twin = |twin: Elf| !own.is_empty() && twin.build_id() == own;
        self.has_name_of(file) || Elf::open(&file.path.to_path_lossy()).is_ok_and(is_twin)
    }

    /// Says why none of `files` is this one.
    fn absence<'f>(&self, mut files: impl Iterator<Item = &'f File>) -> anyhow::Error {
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

/// What an input held.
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

fn from_trace(layout: &Layout, binary: &Binary<'_>, counts: &mut Counts) -> Result<Vec<String>> {
    let all = &layout.profile.files;
    let own = all.iter().filter(|(_, file)| binary.is(file));
    let files: Vec<FileId> = own.map(|(id, _)| id).collect();
    if files.is_empty() {
        bail!(binary.absence(all.rows().iter()));
    }
    let mut counter = Counter {
        own: all.iter().map(|(id, _)| files.contains(&id)).collect(),
        leaving: vec![None; layout.units.len()],
        counts,
    };
    let (elf, files) = (binary.elf, &files);
    etm::decode(
        layout,
        binary.search,
        Some(Given { elf, files }),
        &mut counter,
    )
}

struct Counter<'a> {
    /// Whether each file is the binary.
    own: Vec<bool>,
    /// For each lane: the source of a branch whose target is yet to come.
    leaving: Vec<Option<Option<u64>>>,
    counts: &'a mut Counts,
}

impl Counter<'_> {
    #[inline]
    fn offset(&self, site: Site) -> Option<u64> {
        self.own[site.file.0 as usize].then_some(site.offset)
    }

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
            let end = start + run.bytes_before(run.instructions);
            *self.counts.runs.entry((start, end)).or_default() += 1;
        }
        // No function is entered by a return.
        if matches!(run.exit, Exit::Jump | Exit::Call) {
            let last = run.bytes_before(run.instructions - 1);
            self.leaving[lane.index] = Some(start.map(|start| start + last));
        }
    }

    fn exception(&mut self, lane: &Lane, resume: Option<Site>) {
        self.arrive(lane, resume);
    }

    fn gap(&mut self, lane: &Lane) {
        self.arrive(lane, None);
    }

    fn end(&mut self, lane: &Lane, next: Option<(u64, Site)>) {
        self.arrive(lane, next.map(|(_, site)| site));
    }
}

/// The code between one branch's target and the next one's source ran straight through.
fn from_stacks(perf: &PerfFile, binary: &Binary<'_>, counts: &mut Counts) -> Result<Vec<String>> {
    /// `PERF_SAMPLE_BRANCH_`: the filters that leave out some kinds of branches, and its opposite.
    const SOME_BRANCHES: u64 = 0x3c70;
    const ANY_BRANCH: u64 = 1 << 3;
    // The length of x86's last instruction is not known, and its first byte is on the same line.
    let last_size = if binary.elf.machine() == EM_AARCH64 {
        4
    } else {
        1
    };
    let machines = (perf.about().machine, binary.elf.machine());
    ensure!(
        machines.0 == machines.1
            || matches!(
                machines,
                (0, _) | (EM_X86_64, EM_386) | (EM_AARCH64, EM_ARM)
            ),
        "it is from a machine that cannot run {}; give --binary the file that ran",
        binary.path.display()
    );
    let mut tasks = Tasks::new(perf);
    let (mut own, mut lost) = (FxHashMap::default(), false);
    let (mut stacks, mut runs, mut impossible) = (0u64, 0u64, 0u64);
    layout::visit(perf, |_, record| {
        ensure!(tasks.apply(record), layout::damaged(record));
        if matches!(record.kind, kind::MMAP | kind::MMAP2) {
            let word = |index| crate::word(record.body(), index).unwrap_or(0);
            if let Some(mapping) = tasks.mapping(word(0) as u32, word(1)) {
                let is_own = || binary.is(&tasks.object(mapping.object).file);
                own.entry(mapping.object).or_insert_with(is_own);
            }
        }
        lost |= record.kind == kind::LOST;
        if record.kind != kind::SAMPLE {
            return Ok(());
        }
        let sample = perf
            .sample(record)
            .with_context(|| layout::damaged(record))?;
        let filter = perf.attrs()[sample.id.attr].branch_sample_type;
        ensure!(
            filter & ANY_BRANCH != 0 || filter & SOME_BRANCHES == 0,
            "its branch stacks hold only some kinds of branches; record with `perf record -b`"
        );
        stacks += u64::from(sample.branches().len() > 0);
        let mut latest = None;
        let mut offset = |address: u64| {
            let holds =
                |(it, _): &(oxprof_perfdata::Mapping, _)| (it.start..it.end).contains(&address);
            latest = latest.filter(holds).or_else(|| {
                let mapping = tasks.mapping(sample.id.pid?, address)?;
                Some((mapping, own.get(&mapping.object) == Some(&true)))
            });
            let (mapping, _) = latest.filter(|&(_, own)| own)?;
            Some(mapping.offset_of(address))
        };
        let mut start = None;
        for branch in sample.branches().rev() {
            let (from, to) = (offset(branch.from), offset(branch.to));
            if let Some((start, last)) = Option::zip(start, from) {
                runs += 1;
                if start <= last && last - start < MAX_RUN {
                    let run = (start, u64::saturating_add(last, last_size));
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
        bail!(binary.absence(own.keys().map(|&id| &tasks.object(id).file)));
    }
    let note = format!(
        "{impossible} of {runs} stretches between branches cannot have run, and are left out"
    );
    let loss = "perf lost records, so some branches are missing or may be misplaced; \
                give `perf record` a larger -m or a lower -F";
    let notes = [(impossible > 0).then_some(note), lost.then(|| loss.into())];
    Ok(notes.into_iter().flatten().collect())
}
