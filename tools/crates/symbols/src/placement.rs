// SPDX-License-Identifier: MIT OR Apache-2.0

//! Works out how a profile's offsets map to a file's addresses, when the file's segments cannot
//! say.
//!
//! That is so for the kernel, which KASLR moves, and for a debug file without its binary, which has
//! lost the binary's offsets. In both cases offset and address differ by an unknown distance.
//!
//! The functions that the profile already has reveal that distance. Each function votes for every
//! distance that would put it on a symbol with the same name or size. A distance is accepted only
//! if it has more votes than any other, and the votes of more than half of the functions.

use crate::table::SymbolTable;
use crate::{Elf, ElfAddress, FileOffset, Section, Segment, Segments};
use oxprof_profile::{FileId, Function, Profile};
use rustc_hash::FxHashMap;

/// The distance is always a whole number of pages.
const PAGE: u64 = 4096;
/// Functions smaller than this many bytes do not vote, because stubs and thunks are too much alike.
const SMALLEST_VOTER: u64 = 17;

/// The segments that lead from the offsets of `file` to the addresses of `elf`, which has the same
/// build ID. `None` if the vote is not clear.
pub(crate) fn infer(profile: &Profile, file: FileId, elf: &Elf) -> Option<Segments> {
    let table = SymbolTable::read(elf, object::elf::SHT_SYMTAB).ok()??;
    let kernel = profile.files[file].kind.is_kernel();
    let own = profile.functions.rows().iter();
    let own = own.filter(|function| function.file == file && function.size >= SMALLEST_VOTER);
    let own: Vec<&Function> = own.filter(|it| !it.name.ends_with(b"@plt")).collect();
    let mut by_page_offset = FxHashMap::<_, Vec<_>>::default();
    for (index, function) in own.iter().enumerate() {
        let alike = by_page_offset.entry(function.start % PAGE);
        alike.or_default().push(index);
    }

    // For each distance, the functions that vote for it and the address that each would have.
    let mut votes = FxHashMap::<u64, FxHashMap<usize, ElfAddress>>::default();
    table.each(|symbol| {
        let candidates = by_page_offset.get(&(symbol.start.0 % PAGE));
        for &index in candidates.into_iter().flatten() {
            // The kernel's list of symbols has names but no sizes. A stripped file's functions have
            // sizes, from its unwind tables, but no names.
            let alike = if kernel {
                own[index].name == table.name(symbol)
            } else {
                own[index].size == symbol.size
            };
            if alike {
                let distance = own[index].start.wrapping_sub(symbol.start.0);
                let voters = votes.entry(distance).or_default();
                voters.insert(index, symbol.start);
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
    // Only sections that hold a voter are placed, because others may be at another distance.
    let has_voter = |section: &&Section| {
        section.is_code() && voters.values().any(|it| section.range().contains(it))
    };
    let sections = elf.sections().iter().filter(has_voter);
    let placed = sections.map(|section| Segment {
        offset: FileOffset(section.address.0.wrapping_add(distance)),
        address: section.address,
        size: section.size,
        executable: true,
    });
    Some(Segments::new(placed.collect()))
}
