// SPDX-License-Identifier: MIT OR Apache-2.0

//! Names the stubs of the procedure linkage table (PLT), through which a program calls its
//! libraries.
//!
//! A stub jumps through a *slot* of the global offset table, and a relocation binds that slot to a
//! symbol. Linkers lay stubs out in many ways, and the order of the relocations says nothing
//! certain about the order of the stubs. So each stub is decoded to find its slot, and takes the
//! name of the slot's symbol.

use crate::elf::Format;
use crate::table::SymbolTable;
use crate::{Blob, Elf, ElfAddress, FileOffset};
use anyhow::Result;
use object::elf;
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// The sections of stubs, with the size of an x86 stub where the header gives none.
const SECTIONS: [(&str, u64); 5] = [
    (".plt", 16),
    (".plt.sec", 16),
    (".plt.got", 8),
    (".plt.bnd", 8),
    (".iplt", 16),
];
/// The sections of relocations, each with the dynamic tag that counts its relative relocations.
const RELOCATIONS: [(&str, Option<u32>); 5] = [
    (".rela.plt", None),
    (".rel.plt", None),
    (".rela.iplt", None),
    (".rela.dyn", Some(elf::DT_RELACOUNT)),
    (".rel.dyn", Some(elf::DT_RELCOUNT)),
];
/// `endbr64` and `endbr32`, with which a stub begins under control-flow protection.
const ENDBR: [[u8; 4]; 2] = [[0xf3, 0x0f, 0x1e, 0xfa], [0xf3, 0x0f, 0x1e, 0xfb]];

/// What a stub jumps to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Target {
    /// A symbol of another file.
    Name(Vec<u8>),
    /// Whichever implementation the IFUNC resolver at this address picks.
    Resolver(ElfAddress),
}

/// The named stubs of one file, and the sections that hold stubs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Plt {
    /// Sorted by address.
    stubs: Vec<(Range<ElfAddress>, Target)>,
    sections: Vec<Range<ElfAddress>>,
}

impl Plt {
    pub fn read(elf: &Elf, dynamic: &SymbolTable) -> Result<Self> {
        let address = |name| elf.section(name).map_or(0, |got| got.address.0);
        let usual = Self::decode(elf, dynamic, address(".got.plt"))?;
        if elf.machine() != elf::EM_386 {
            return Ok(usual);
        }
        // A 32-bit x86 stub finds its slot relative to %ebx, and linkers differ on which section
        // %ebx points to. The right choice is the one that names more stubs.
        let other = Self::decode(elf, dynamic, address(".got"))?;
        Ok(std::cmp::max_by_key(other, usual, |plt| plt.stubs.len()))
    }

    /// Decodes and names all stubs. `got` is the address in %ebx, which matters only on 32-bit x86.
    fn decode(elf: &Elf, dynamic: &SymbolTable, got: u64) -> Result<Self> {
        let mut plt = Self::default();
        let mut stubs = Vec::new();
        for (name, usual_size) in SECTIONS {
            let Some(section) = elf.section(name) else {
                continue;
            };
            let code = elf.blob(section)?;
            plt.sections.push(section.range());
            if section.range().end == ElfAddress::MAX {
                continue;
            }
            match elf.machine() {
                elf::EM_X86_64 | elf::EM_386 => {
                    let size = x86_stub_size(&code.bytes, section.entry_size, usual_size);
                    x86_stubs(elf.machine(), &code, size, got, &mut stubs);
                }
                elf::EM_AARCH64 => arm64_stubs(&code, &mut stubs),
                _ => {}
            }
        }
        // The small relocation tables come first and bind nearly all slots. The large `.dyn` tables
        // are read only if stubs are left.
        stubs.sort_unstable_by_key(|stub: &Stub| stub.slot);
        for (name, relative_count) in RELOCATIONS {
            if let Some(section) = elf.section(name).filter(|_| !stubs.is_empty()) {
                let addends = section.kind == elf::SHT_RELA;
                // A large library has megabytes of relative relocations. They come first and bind
                // no symbol, so they are skipped.
                let count = relative_count.and_then(|tag| elf.dynamic(tag)).unwrap_or(0);
                let skip = count.saturating_mul(section.entry_size).min(section.size);
                let offset = FileOffset(section.offset.0.saturating_add(skip));
                let table = elf.read(offset, section.size - skip)?;
                plt.bind(elf.format, &table, addends, dynamic, &mut stubs);
            }
        }
        plt.stubs.sort_unstable_by_key(|stub| stub.0.start);
        Ok(plt)
    }

    /// Names the stubs whose slots the relocations in `table` bind, and moves them from `stubs` to
    /// `self`. `stubs` is sorted by slot and not empty.
    fn bind(
        &mut self,
        format: Format,
        table: &[u8],
        addends: bool,
        dynamic: &SymbolTable,
        stubs: &mut Vec<Stub>,
    ) {
        let slots = stubs[0].slot..=stubs[stubs.len() - 1].slot;
        for entry in table.chunks_exact(format.word_size() * (2 + usize::from(addends))) {
            let word = |index| format.word(entry, index).unwrap_or(0);
            let slot = word(0);
            if !slots.contains(&slot) {
                continue;
            }
            let symbol = word(1) >> if format.wide { 32 } else { 8 };
            let first = stubs.partition_point(|stub| stub.slot < slot);
            for stub in stubs[first..].iter_mut() {
                if stub.slot != slot || stub.code.is_empty() {
                    break;
                }
                let target = match dynamic.name_at(symbol as usize) {
                    Some(name) => Target::Name(name.to_vec()),
                    None => Target::Resolver(ElfAddress(word(2))),
                };
                self.stubs.push((std::mem::take(&mut stub.code), target));
            }
        }
        stubs.retain(|stub| !stub.code.is_empty());
    }

    pub fn stubs(&self) -> impl Iterator<Item = Range<ElfAddress>> {
        self.stubs.iter().map(|stub| stub.0.clone())
    }

    /// The bounds and the target of the stub at `address`. Other code in a section of stubs has
    /// bounds but no target, and an address outside those sections gives `None`.
    pub fn find(&self, address: ElfAddress) -> Option<(Range<ElfAddress>, Option<&Target>)> {
        let section = self.sections.iter().find(|code| code.contains(&address))?;
        let after = self.stubs.partition_point(|stub| stub.0.start <= address);
        let before = self.stubs[..after].last();
        if let Some((code, target)) = before.filter(|stub| stub.0.contains(&address)) {
            return Some((code.clone(), Some(target)));
        }
        let start = before.map_or(section.start, |stub| stub.0.end.max(section.start));
        let next = self.stubs.get(after);
        let end = next.map_or(section.end, |stub| stub.0.start.min(section.end));
        Some((start..end, None))
    }
}

/// A stub that has been decoded but not yet named.
struct Stub {
    code: Range<ElfAddress>,
    slot: u64,
}

/// The size of the x86 stubs in `code`: 8 or 16 bytes. The first stub's instructions are trusted
/// over the `stated` entry size, because 32-bit linkers state 4 or nothing.
fn x86_stub_size(code: &[u8], stated: u64, usual: u64) -> u64 {
    match code {
        [0xf3, 0x0f, 0x1e, ..] => 16,
        [0xff, 0x25 | 0xa3, _, _, _, _, 0x66, 0x90, ..] => 8,
        _ if stated == 8 || stated == 16 => stated,
        _ => usual,
    }
}

/// Adds each stub in `code` whose `jmp` goes through a slot.
fn x86_stubs(machine: u16, code: &Blob, size: u64, got: u64, stubs: &mut Vec<Stub>) {
    for (index, whole) in code.bytes.chunks_exact(size as usize).enumerate() {
        let start = code.address.0 + index as u64 * size;
        let mut rest = whole;
        if ENDBR.iter().any(|endbr| rest.starts_with(endbr)) {
            rest = &rest[4..];
        }
        // mold passes the stub's number in a register.
        if let [0x41, 0xbb, _, _, _, _, after @ ..] | [0xb9, _, _, _, _, after @ ..] = rest {
            rest = after;
        }
        // The jump may have a `bnd` prefix.
        let rest = rest.strip_prefix(&[0xf2]).unwrap_or(rest);
        let &[0xff, mode, a, b, c, d, ref after @ ..] = rest else {
            continue;
        };
        let displacement = i32::from_le_bytes([a, b, c, d]).into();
        let slot = match (machine, mode) {
            (elf::EM_X86_64, 0x25) => {
                (start + size - after.len() as u64).wrapping_add_signed(displacement)
            }
            (elf::EM_386, 0x25) => u64::from(displacement as u32),
            (elf::EM_386, 0xa3) => got.wrapping_add_signed(displacement),
            _ => continue,
        };
        let code = ElfAddress(start)..ElfAddress(start + size);
        stubs.push(Stub { code, slot });
    }
}

/// Adds each arm64 stub in `code`. A stub is `adrp x16; ldr x17, [x16, #n]; ...; br x17`, perhaps
/// after a `bti c`.
fn arm64_stubs(code: &Blob, stubs: &mut Vec<Stub>) {
    const BTI_C: u32 = 0xd503_245f;
    const BR_X17: u32 = 0xd61f_0220;
    const PUSH_X16_X30: u32 = 0xa9bf_7bf0;
    let words = crate::elf::entries::<[u8; 4]>(&code.bytes);
    let word = |index: usize| words.get(index).map_or(0, |&word| u32::from_le_bytes(word));
    let address = |index: usize| ElfAddress(code.address.0 + 4 * index as u64);
    for index in 0..words.len() {
        let (earlier, adrp, ldr) = (word(index.wrapping_sub(1)), word(index), word(index + 1));
        if adrp & 0x9f00_001f != 0x9000_0010 || ldr & 0xffc0_03ff != 0xf940_0211 {
            continue;
        }
        // The stub that calls the dynamic linker has no symbol.
        let last = (index + 2..index + 6).find(|&last| word(last) == BR_X17);
        let Some(last) = last.filter(|_| earlier != PUSH_X16_X30) else {
            continue;
        };
        let pages = (adrp >> 5 & 0x7ffff) << 2 | adrp >> 29 & 3;
        let pages = i64::from((pages << 11) as i32 >> 11);
        let page = (address(index).0 & !0xfff).wrapping_add_signed(pages << 12);
        stubs.push(Stub {
            code: address(index - usize::from(earlier == BTI_C))..address(last + 1),
            slot: page.wrapping_add(u64::from(ldr >> 10 & 0xfff) * 8),
        });
    }
}
