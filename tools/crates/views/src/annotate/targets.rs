// SPDX-License-Identifier: MIT OR Apache-2.0

//! Names the places that jumps and calls lead to.

use super::disassembly::Decoded;
use oxprof_profile::text::printable;
use oxprof_profile::{BString, Function, Profile};
use oxprof_symbols::{Elf, ElfAddress, Found, demangle};
use std::ops::Range;

/// The places in a module's file that the loader fills in, and where a function begins in that file.
pub(super) type References<'a> = (&'a [(ElfAddress, BString)], ElfAddress);

/// Puts names in the place of the destinations in the kernel's `function`, which lies at `own`.
///
/// Code that was copied from a running kernel leads to functions, of which the `profile` knows those that were
/// sampled. Code from a module's file leads nowhere until the `references` have been filled in.
pub(super) fn name(
    decoded: &mut [Decoded],
    function: &str,
    own: Range<ElfAddress>,
    references: Option<References<'_>>,
    profile: Option<&Profile>,
) {
    let with_offset = |name: &[u8], offset: u64| match (printable(&demangle(name)), offset) {
        (name, 0) => name.into_owned(),
        (name, offset) => format!("{name}+{offset:#x}"),
    };
    for instruction in decoded {
        let Some(target) = instruction.target else {
            continue;
        };
        let reference = references.and_then(|(all, start)| {
            let first = start
                .0
                .wrapping_add(instruction.address.0.wrapping_sub(own.start.0));
            let next = all.get(all.partition_point(|it| it.0.0 < first))?;
            (next.0.0 - first < instruction.size).then_some(&next.1)
        });
        let sampled = profile.and_then(|profile| {
            let holds = |it: &&Function| {
                target.0.wrapping_sub(it.start) < it.size && profile.files[it.file].kind.is_kernel()
            };
            // An address may have held several functions during the run.
            let mut holders = profile.functions.rows().iter().filter(holds);
            holders
                .next()
                .filter(|first| holders.all(|it| it.name == first.name))
        });
        let name = match (reference, sampled) {
            (Some(symbol), _) if profile.is_none() => {
                instruction.target = None;
                if symbol.is_empty() {
                    "another section".into()
                } else {
                    with_offset(symbol, 0)
                }
            }
            _ if own.contains(&target) => format!("{function}+{:#x}", target.0 - own.start.0),
            (_, Some(it)) => with_offset(&it.name, target.0 - it.start),
            // The kernel patches some calls while it runs, so this is only what the compiler meant.
            (Some(symbol), None) if !symbol.is_empty() => {
                format!("{:#x}, built as {}", target.0, with_offset(symbol, 0))
            }
            _ if profile.is_none() => "another function".into(),
            _ => continue,
        };
        instruction.text = instruction
            .text
            .replace(&format!("{:#x}", target.0), &format!("<{name}>"));
    }
}

/// Appends the name of the destination, as in `<puts@plt>`, to each jump or call that leaves the
/// range `own`.
pub(super) fn name_targets(
    decoded: &mut [Decoded],
    own: Range<ElfAddress>,
    elf: &Elf,
    found: &Found,
) {
    let Some(Ok(image)) = found.image() else {
        return;
    };
    let leaving = decoded.iter_mut().filter_map(|instruction| {
        let target = instruction.target.filter(|target| !own.contains(target))?;
        let offset = elf.segments().offset(target)?;
        Some((offset, &mut instruction.text))
    });
    let (offsets, texts): (Vec<_>, Vec<_>) = leaving.unzip();
    let (symbols, indices) = image.lookup(&offsets);
    for ((offset, text), index) in offsets.iter().zip(texts).zip(indices) {
        let symbol = index.map(|index| &symbols[index]);
        let Some(symbol) = symbol.filter(|symbol| !symbol.name.is_empty()) else {
            continue;
        };
        let name = printable(&demangle(&symbol.name)).into_owned();
        *text += &match offset.0.wrapping_sub(symbol.start.0) {
            0 => format!(" <{name}>"),
            distance => format!(" <{name}+{distance:#x}>"),
        };
    }
}
