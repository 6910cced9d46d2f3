// SPDX-License-Identifier: MIT OR Apache-2.0

//! Names the stubs through which a program calls its libraries.
//!
//! Linkers lay stubs out in many ways, and the order of relocations says nothing certain about
//! them. So each stub is decoded to find the slot that it jumps through, and takes the name of the
//! symbol that is bound to that slot.

use crate::elf::Format;
use crate::table::Table;
use crate::{Blob, Elf, FileOffset};
use anyhow::Result;
use object::elf;
use std::ops::Range;

/// The sections of stubs, with the size of an x86 stub where the header gives none.
const SECTIONS: [(&str, u64); 5] = [
    (".plt", 16),
    (".plt.sec", 16),
    (".plt.got", 8),
    (".plt.bnd", 8),
    (".iplt", 16),
];
const ENDBR: [[u8; 4]; 2] = [[0xf3, 0x0f, 0x1e, 0xfa], [0xf3, 0x0f, 0x1e, 0xfb]];

/// What a stub jumps to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    /// A symbol of another file.
    Name(Vec<u8>),
    /// Whatever the function at this address picks.
    Resolver(u64),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Plt {
    /// Sorted.
    stubs: Vec<(Range<u64>, Target)>,
    sections: Vec<Range<u64>>,
}

impl Plt {
    pub fn read(elf: &Elf, dynamic: &Table) -> Result<Self> {
        let address = |name| elf.section(name).map_or(0, |got| got.address.0);
        let usual = Self::decode(elf, dynamic, address(".got.plt"))?;
        if elf.machine() != elf::EM_386 {
            return Ok(usual);
        }
        // Linkers differ on where %ebx points. The right base finds a slot for more stubs.
        let other = Self::decode(elf, dynamic, address(".got"))?;
        Ok(std::cmp::max_by_key(other, usual, |plt| plt.stubs.len()))
    }

    fn decode(elf: &Elf, dynamic: &Table, got: u64) -> Result<Self> {
        let mut plt = Self::default();
        let mut stubs = Vec::new();
        for (name, usual_size) in SECTIONS {
            let Some(section) = elf.section(name) else {
                continue;
            };
            let code = elf.blob(section)?;
            plt.sections.push(section.address.0..section.end().0);
            if section.end().0 == u64::MAX {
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
        // By slot. The small table binds nearly all; the big one is read only for what is left.
        stubs.sort_unstable_by_key(|stub: &Stub| stub.slot);
        for name in [
            ".rela.plt",
            ".rel.plt",
            ".rela.iplt",
            ".rela.dyn",
            ".rel.dyn",
        ] {
            if let Some(section) = elf.section(name).filter(|_| !stubs.is_empty()) {
                let addends = section.kind == elf::SHT_RELA;
                // A large library has megabytes of relative relocations, which come first.
                let count = if addends {
                    elf::DT_RELACOUNT
                } else {
                    elf::DT_RELCOUNT
                };
                let count = name.ends_with(".dyn").then(|| elf.dynamic(count)).flatten();
                let skip = count
                    .unwrap_or(0)
                    .saturating_mul(section.entry_size)
                    .min(section.size);
                let offset = FileOffset(section.offset.0.saturating_add(skip));
                let table = elf.read(offset, section.size - skip)?;
                plt.bind(elf.format, &table, addends, dynamic, &mut stubs);
            }
        }
        plt.stubs.sort_unstable_by_key(|stub| stub.0.start);
        Ok(plt)
    }

    /// Moves the stubs whose slots `table` binds from `stubs` to `self`.
    fn bind(
        &mut self,
        format: Format,
        table: &[u8],
        addends: bool,
        dynamic: &Table,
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
                    None => Target::Resolver(word(2)),
                };
                self.stubs.push((std::mem::take(&mut stub.code), target));
            }
        }
        stubs.retain(|stub| !stub.code.is_empty());
    }

    pub fn stubs(&self) -> impl Iterator<Item = Range<u64>> {
        self.stubs.iter().map(|stub| stub.0.clone())
    }

    /// The stub at `address`, or else the code between stubs there. `None` outside their sections.
    pub fn find(&self, address: u64) -> Option<(Range<u64>, Option<&Target>)> {
        let section = self.sections.iter().find(|code| code.contains(&address))?;
        let after = self.stubs.partition_point(|stub| stub.0.start <= address);
        let before = self.stubs[..after].last();
        if let Some((code, target)) = before.filter(|stub| stub.0.contains(&address)) {
            return Some((code.clone(), Some(target)));
        }
        let start = before.map_or(0, |stub| stub.0.end).max(section.start);
        let end = self.stubs.get(after).map_or(u64::MAX, |stub| stub.0.start);
        Some((start..end.min(section.end), None))
    }
}

struct Stub {
    code: Range<u64>,
    slot: u64,
}

/// Stubs are 8 or 16 bytes long, whatever the header says: 32-bit linkers put 4 there, or nothing.
fn x86_stub_size(code: &[u8], stated: u64, usual: u64) -> u64 {
    match code {
        [0xf3, 0x0f, 0x1e, ..] => 16,
        [0xff, 0x25 | 0xa3, _, _, _, _, 0x66, 0x90, ..] => 8,
        _ if stated == 8 || stated == 16 => stated,
        _ => usual,
    }
}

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
        let code = start..start + size;
        stubs.push(Stub { code, slot });
    }
}

/// A stub is `adrp x16; ldr x17, [x16, #n]; ...; br x17`, perhaps after a `bti c`.
fn arm64_stubs(code: &Blob, stubs: &mut Vec<Stub>) {
    const BTI_C: u32 = 0xd503_245f;
    const BR_X17: u32 = 0xd61f_0220;
    const PUSH_X16_X30: u32 = 0xa9bf_7bf0;
    let words = crate::elf::entries::<[u8; 4]>(&code.bytes);
    let word = |index: usize| words.get(index).map_or(0, |&word| u32::from_le_bytes(word));
    let address = |index: usize| code.address.0 + 4 * index as u64;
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
        let page = (address(index) & !0xfff).wrapping_add_signed(pages << 12);
        stubs.push(Stub {
            code: address(index - usize::from(earlier == BTI_C))..address(last + 1),
            slot: page.wrapping_add(u64::from(ldr >> 10 & 0xfff) * 8),
        });
    }
}
