// SPDX-License-Identifier: GPL-2.0

//! Writes the name of each kernel function into the stream, before the first sample in it.
//!
//! So the reader needs no `/proc/kallsyms`, which is slow to read, may hide addresses, and no
//! longer lists a module that has been unloaded.

use super::event_buffer::{EventBuffer, Full};
use crate::abi::RuntimeAddress;
use crate::sys::kallsyms::{Lookup, Symbol};
use crate::sys::shared::{large, zeroed};
use kernel::prelude::*;
use kernel::rbtree::RBTree;

const RECENT: usize = 4096;

/// How many symbols are remembered before all are forgotten, and sent again as they are needed.
const MAX_SENT: usize = 1 << 18;

/// The functions of the kernel and of its modules whose names have been written.
pub(super) struct Symbols {
    /// Maps the last address of each such function to its first, so a lower bound finds it.
    sent: RBTree<u64, u64>,
    count: usize,
    /// A direct-mapped cache of addresses that were found in `sent`.
    recent: KVVec<u64>,
    lookup: Lookup,
}

impl Symbols {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            sent: RBTree::new(),
            count: 0,
            recent: zeroed(RECENT)?,
            lookup: Lookup::new()?,
        })
    }

    /// Forgets what has been written. After a module has come or gone, any address may belong to
    /// another function.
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
        let symbol = match RuntimeAddress(address) {
            RuntimeAddress::GUEST => Symbol {
                range: address..address + 1,
                name: b"[guest]",
                module: b"guest",
            },
            _ => self.lookup.symbol(address),
        };
        buffer.compose(|out| out.symbol(&symbol))?;
        // If this allocation fails, the symbol is written again when it is next needed.
        let _ = self
            .sent
            .try_create_and_insert(symbol.range.end - 1, symbol.range.start, large());
        self.count += 1;
        Ok(())
    }
}
