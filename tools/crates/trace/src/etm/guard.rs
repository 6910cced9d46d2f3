// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the damage that would crash OpenCSD's follower.
//!
//! An exception packet must be followed by an address. If the library is told to commit an
//! exception whose address has not come, it reads from an empty queue. So before the library
//! follows a fragment, the fragment's packets are parsed once and checked for that.

use super::diagnostics::Diagnostics;
use super::opencsd::{Packet, Receiver, Tree};
use crate::fragments::Fragment;
use crate::layout::Layout;
use anyhow::Result;

/// Receives the packets of one fragment, and checks that each exception gets its address.
pub struct Guard {
    /// For each lane, whether an exception is waiting for its address.
    waiting: Vec<bool>,
    packets: u64,
    is_sound: bool,
}

impl Receiver for Guard {
    fn packet(&mut self, lane: usize, packet: Packet) {
        self.packets += 1;
        let waiting = &mut self.waiting[lane];
        match packet {
            Packet::Address(..) | Packet::Overflow | Packet::Discard => *waiting = false,
            Packet::Context(_) | Packet::Timestamp(_) => {}
            _ if *waiting => self.is_sound = false,
            Packet::Exception { .. } => *waiting = true,
            _ => {}
        }
    }

    fn reset(&mut self, lane: usize) {
        self.waiting[lane] = false;
    }
}

/// Whether `fragment` can be given to OpenCSD's follower. If not, all its packets are counted as
/// skipped in `diagnostics`.
pub fn is_safe(
    layout: &Layout,
    fragment: &Fragment,
    tree: &mut Tree<Guard>,
    diagnostics: &mut Diagnostics,
) -> Result<bool> {
    let mut guard = Guard {
        waiting: vec![false; layout.units.len()],
        packets: 0,
        is_sound: true,
    };
    layout.read(fragment, |bytes| {
        tree.feed(&mut guard, bytes);
        Ok(true)
    })?;
    tree.reset(&mut guard);
    diagnostics.packets += guard.packets;
    if !guard.is_sound {
        diagnostics.damaged += 1;
        diagnostics.skipped += guard.packets;
    }
    Ok(guard.is_sound)
}
