// SPDX-License-Identifier: GPL-2.0

//! Names the code that the kernel generates, such as BPF programs, while it is sure to be there.
//!
//! The worker names all other kernel code, since a module waits for it before it goes. Generated
//! code goes without a word, and other code soon has its address.

use super::notes::Notes;
use crate::sys::kallsyms::{self, Lookup, Symbol};
use kernel::page::PAGE_SHIFT;
use kernel::prelude::*;

const PAGES: usize = 1024;

pub(super) struct Generated {
    lookup: Lookup,
    /// Pages that were found to hold ordinary code, each at its number modulo `PAGES`.
    ordinary: KBox<[u64; PAGES]>,
    /// The module epoch for which `ordinary` holds.
    epoch: u64,
}

fn is_generated(symbol: &Symbol<'_>) -> bool {
    // Programs, their CFI preambles, and the trampolines of tracing, XDP and `struct_ops`.
    let prefixes: [&[u8]; 5] = [
        b"bpf_prog_",
        b"__cfi_bpf_",
        b"bpf_trampoline_",
        b"bpf_dispatcher_",
        b"bpf__",
    ];
    symbol.name.is_empty()
        || symbol.module.starts_with(b"__builtin__")
        || prefixes
            .iter()
            .any(|prefix| symbol.name.starts_with(prefix))
}

impl Generated {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            lookup: Lookup::new()?,
            ordinary: KBox::zeroed(GFP_KERNEL)?,
            epoch: 0,
        })
    }

    /// Notes the symbol at `address` if it is generated. Returns false if there was no room.
    #[inline]
    pub(super) fn note(&mut self, address: u64, epoch: u64, notes: &mut Notes) -> bool {
        !kallsyms::may_be_loaded(address) || self.note_loaded(address, epoch, notes)
    }

    fn note_loaded(&mut self, address: u64, epoch: u64, notes: &mut Notes) -> bool {
        if self.epoch != epoch {
            self.epoch = epoch;
            self.ordinary.fill(0);
        }
        let page = address >> PAGE_SHIFT;
        let slot = &mut self.ordinary[page as usize % PAGES];
        if *slot == page {
            return true;
        }
        let symbol = self.lookup.symbol(address);
        if is_generated(&symbol) {
            return notes.symbol(&symbol);
        }
        *slot = page;
        true
    }
}
