// SPDX-License-Identifier: GPL-2.0

//! Sees to it that the reader has the name of each kernel frame before the sample that holds it.
//!
//! So a recording needs no `/proc/kallsyms`, which is slow to read, may hide addresses, and says
//! nothing of a module that has gone.

use super::event_buffer::{EventBuffer, Full};
use crate::abi::kind;
use crate::record::Writer;
use crate::sys::kallsyms::{Lookup, Symbol};
use crate::sys::shared::large;
use kernel::prelude::*;
use kernel::rbtree::RBTree;

const RECENT: usize = 4096;

/// How many symbols are remembered before all are forgotten, and sent again as they are needed.
const MAX_SENT: usize = 1 << 18;

/// Writes the record of `symbol`.
pub(crate) fn write(symbol: &Symbol<'_>, out: &mut Writer<'_>) {
    out.record(kind::SYMBOL, 0, |out| {
        out.words(&[symbol.range.start, symbol.range.end - symbol.range.start]);
        out.text(symbol.name);
        out.text(symbol.module);
    });
}

/// What the reader has been told about ordinary kernel code.
pub(super) struct Symbols {
    /// The first address of each symbol, by its last.
    sent: RBTree<u64, u64>,
    count: usize,
    /// Addresses that were found in `sent`, each at its value modulo `RECENT`.
    recent: KVVec<u64>,
    lookup: Lookup,
}

impl Symbols {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            sent: RBTree::new(),
            count: 0,
            recent: KVVec::zeroed(RECENT, large())?,
            lookup: Lookup::new()?,
        })
    }

    /// Any address may come to mean something else.
    pub(super) fn forget(&mut self) {
        self.sent = RBTree::new();
        self.count = 0;
        self.recent.fill(0);
    }

    /// Writes the symbol of `address` into `buffer`, unless that has been done.
    #[inline]
    pub(super) fn send(&mut self, address: u64, buffer: &mut EventBuffer) -> Result<(), Full> {
        let slot = address as usize % RECENT;
        if self.recent[slot] != address {
            self.send_rare(address, buffer)?;
            self.recent[slot] = address;
        }
        Ok(())
    }

    fn send_rare(&mut self, address: u64, buffer: &mut EventBuffer) -> Result<(), Full> {
        let next = self.sent.cursor_lower_bound(&address);
        if next.is_some_and(|next| *next.current().1 <= address) {
            return Ok(());
        }
        if self.count == MAX_SENT {
            self.forget();
        }
        let symbol = self.lookup.symbol(address);
        buffer.compose(|out| write(&symbol, out))?;
        // Without memory, it is merely sent again next time.
        let _ = self
            .sent
            .try_create_and_insert(symbol.range.end - 1, symbol.range.start, large());
        self.count += 1;
        Ok(())
    }
}
