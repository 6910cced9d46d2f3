// SPDX-License-Identifier: GPL-2.0

//! Names the code that the kernel generates, such as BPF programs, during the interrupt.
//!
//! The worker names all other kernel code later, which is safe because a module's unloading waits
//! for the worker. Generated code is freed without any notification and its address is soon
//! reused, so a later look-up could give a wrong name.

use crate::channel::Notes;
use crate::sys::kallsyms::{self, Lookup, Symbol};
use kernel::page::PAGE_SHIFT;
use kernel::prelude::*;

const PAGES: usize = 1024;

/// One context's means of telling generated code from the code of modules.
///
/// Only a symbol look-up can tell them apart, and that is slow. So pages that turned out to hold
/// ordinary code are remembered until a module is loaded or unloaded.
pub(super) struct GeneratedCode {
    lookup: Lookup,
    /// Pages that were found to hold ordinary code, each at its number modulo `PAGES`.
    ordinary: KBox<[u64; PAGES]>,
    /// The number of module events that there had been when `ordinary` was last emptied.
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

impl GeneratedCode {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            lookup: Lookup::new()?,
            ordinary: KBox::zeroed(GFP_KERNEL)?,
            epoch: 0,
        })
    }

    /// Adds the symbol at `address` to `notes` if it is generated code. `epoch` is the number of
    /// module events so far. Returns false if the notes had no room.
    #[inline]
    pub(super) fn note(&mut self, address: u64, epoch: u64, notes: &mut Notes) -> bool {
        !kallsyms::is_module_or_generated(address) || self.note_outside_image(address, epoch, notes)
    }

    fn note_outside_image(&mut self, address: u64, epoch: u64, notes: &mut Notes) -> bool {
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
