// SPDX-License-Identifier: MIT OR Apache-2.0

//! The rules that [`analysis`](crate::analysis) works out for the code that no table describes.
//!
//! A file can have megabytes of such code, of which a stack needs a few functions. So the code is
//! cut into pieces, and each is analysed when it is first needed.

use super::{File, Source};
use crate::analysis::analyse;
use crate::instructions::Flow;
use crate::rows::Rows;
use crate::rule::{Rule, form};
use oxprof_symbols::{Blob, ElfAddress};
use std::ops::Range;
use std::sync::OnceLock;

/// A piece ends at the first function that starts after this many bytes.
const PIECE_BYTES: u64 = 16 << 10;
/// If no symbol shows a function to start within this many bytes, the piece is cut anywhere.
const MAX_PIECE_BYTES: u64 = 64 << 10;
/// How many bytes beyond such a cut are analysed too, for the functions that span it.
const MARGIN: u64 = 16 << 10;

/// In a piece with this many calls, of which nine tenths are made with a frame record, the frame
/// pointer is a good guess for the instructions whose frames are not certain.
const CALLS_TO_JUDGE: usize = 16;

#[derive(Debug)]
struct Piece {
    /// The index of its code among the image's.
    blob: usize,
    /// The addresses that the piece gives rules for, and those that are analysed to find them.
    own: Range<u64>,
    analysed: Range<u64>,
    rows: OnceLock<Rows>,
}

#[derive(Debug)]
struct Pieces {
    pieces: Vec<Piece>,
    /// The addresses at which functions are known to begin, sorted.
    entries: Vec<u64>,
}

/// The rules of a file's code that no table describes.
#[derive(Debug, Default)]
pub struct Code(OnceLock<Pieces>);

fn addresses(blob: &Blob) -> Range<u64> {
    blob.address.0..blob.address.0.saturating_add(blob.bytes.len() as u64)
}

impl Pieces {
    fn new(file: File<'_>) -> Self {
        let extras = file.image.unwind_extras();
        let mut entries = file.image.function_starts(|address| {
            let after = extras.code.partition_point(|it| it.address <= address);
            (extras.code[..after].last()).is_some_and(|it| addresses(it).contains(&address.0))
        });
        entries.push(extras.entry);
        let mut entries: Vec<_> = entries.into_iter().map(|it| it.0).collect();
        entries.sort_unstable();
        entries.dedup();

        let mut pieces = Vec::new();
        for (blob, all) in extras.code.iter().map(addresses).enumerate() {
            let (mut start, mut margin_before) = (all.start, 0);
            while start < all.end {
                let next = entries.partition_point(|&it| it < start.saturating_add(PIECE_BYTES));
                let next = entries.get(next).map_or(all.end, |&it| it.min(all.end));
                let end = next.min(start.saturating_add(MAX_PIECE_BYTES));
                let margin = if end == next { 0 } else { MARGIN };
                pieces.push(Piece {
                    blob,
                    own: start..end,
                    analysed: start - margin_before..all.end.min(end.saturating_add(margin)),
                    rows: OnceLock::new(),
                });
                (start, margin_before) = (end, margin);
            }
        }
        Self { pieces, entries }
    }

    fn rows<'a>(&self, file: File<'_>, piece: &'a Piece) -> &'a Rows {
        piece.rows.get_or_init(|| {
            let (machine, Range { start, end }) = (file.machine, piece.analysed.clone());
            let blob = &file.image.unwind_extras().code[piece.blob];
            let code = &blob.bytes[(start - blob.address.0) as usize..][..(end - start) as usize];
            let entries = &self.entries[self.entries.partition_point(|&it| it < start)..];
            let entries = entries.iter().take_while(|&&it| it < end);
            let entries: Vec<_> = entries.map(|it| (it - start) as u32).collect();
            let program = file.image.unwind_extras().entry.0.checked_sub(start);
            let program = program.and_then(|it| it.try_into().ok());
            let found = analyse(machine, code, &entries, program);

            let calls = found.iter().filter(|it| matches!(it.0.flow, Flow::Call(_)));
            let calls: Vec<_> = calls.filter_map(|it| it.1).collect();
            let framed = calls.iter().filter(|it| it.has_record(machine)).count();
            let is_framed = calls.len() >= CALLS_TO_JUDGE && 10 * framed >= 9 * calls.len();
            let otherwise = Rule::bare(if is_framed { form::GUESS } else { form::NONE });

            let (mut rows, offsets) = (Rows::default(), file.offsets(piece.own.clone()));
            let offset = |at: u32| {
                let distance = (start + u64::from(at)).saturating_sub(piece.own.start);
                offsets.start.saturating_add(distance).min(offsets.end)
            };
            for (instruction, frame) in found {
                let rule = frame.and_then(|frame| frame.rule(machine));
                let range = offset(instruction.start)..offset(instruction.end);
                rows.push(range, rule.unwrap_or(otherwise));
            }
            rows
        })
    }
}

impl Source for Code {
    fn at(&self, file: File<'_>, offset: u64) -> Option<Rule> {
        let ElfAddress(address) = file
            .image
            .segments()
            .address(oxprof_abi::FileOffset(offset))?;
        let all = self.0.get_or_init(|| Pieces::new(file));
        let after = all.pieces.partition_point(|it| it.own.start <= address);
        let piece = all.pieces[..after]
            .last()
            .filter(|it| it.own.contains(&address))?;
        all.rows(file, piece).at(offset)
    }

    fn rows(&self, file: File<'_>) -> Rows {
        let (all, mut rows) = (self.0.get_or_init(|| Pieces::new(file)), Rows::default());
        for (range, rule) in all.pieces.iter().flat_map(|it| all.rows(file, it).ranges()) {
            rows.push(range, rule);
        }
        rows
    }
}
