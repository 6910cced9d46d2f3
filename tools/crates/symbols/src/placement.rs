// SPDX-License-Identifier: MIT OR Apache-2.0

//! Places a profile's offsets in a file whose own segment table cannot: the kernel, which KASLR
//! moves, and a debug file without its binary, whose offsets were lost with the code.
//!
//! The profile's functions give the distance. Each votes for what would put it on a symbol like it.

use crate::table::Table;
use crate::{Elf, FileOffset, Section, Segment, Segments};
use oxprof_profile::{FileId, Function, Profile};
use rustc_hash::FxHashMap;

/// Both kinds of distance are whole pages.
const PAGE: u64 = 4096;
/// Stubs and thunks are too much alike to vote.
const SMALLEST_VOTER: u64 = 17;

/// What leads from the offsets of `file` to the addresses of `elf`, which has its build ID.
pub(crate) fn infer(profile: &Profile, file: FileId, elf: &Elf) -> Option<Segments> {
    let table = Table::read(elf, object::elf::SHT_SYMTAB).ok()??;
    let kernel = profile.files[file].kind.is_kernel();
    let own = profile.functions.rows().iter();
    let own = own.filter(|function| function.file == file && function.size >= SMALLEST_VOTER);
    let own: Vec<&Function> = own.filter(|it| !it.name.ends_with(b"@plt")).collect();
    let mut by_page_offset = FxHashMap::<_, Vec<_>>::default();
    for (index, function) in own.iter().enumerate() {
        let alike = by_page_offset.entry(function.start % PAGE);
        alike.or_default().push(index);
    }

    // By distance: who votes for it, and the address that it would have.
    let mut votes = FxHashMap::<u64, FxHashMap<usize, u64>>::default();
    table.each(|symbol| {
        for &index in by_page_offset
            .get(&(symbol.start % PAGE))
            .into_iter()
            .flatten()
        {
            // The kernel's list has every name but no sizes. A stripped file has the opposite.
            let alike = match kernel {
                true => own[index].name == table.name(symbol),
                false => own[index].size == symbol.size,
            };
            if alike {
                let distance = own[index].start.wrapping_sub(symbol.start);
                votes
                    .entry(distance)
                    .or_default()
                    .insert(index, symbol.start);
            }
        }
    });
    let mut votes: Vec<_> = votes.into_iter().collect();
    votes.sort_unstable_by_key(|(_, voters)| voters.len());
    let (distance, voters) = votes.pop()?;
    let runner_up = votes.last().map_or(0, |(_, voters)| voters.len());
    if voters.len() <= runner_up || 2 * voters.len() <= own.len() {
        return None;
    }
    // Another segment of code may be at another distance.
    let has_voter = |section: &&Section| {
        let range = section.address.0..section.end().0;
        section.is_code() && voters.values().any(|address| range.contains(address))
    };
    let placed = elf
        .sections()
        .iter()
        .filter(has_voter)
        .map(|section| Segment {
            offset: FileOffset(section.address.0.wrapping_add(distance)),
            address: section.address,
            size: section.size,
            executable: true,
        });
    Some(Segments::new(placed.collect()))
}
