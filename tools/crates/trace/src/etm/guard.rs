// SPDX-License-Identifier: MIT OR Apache-2.0

//! Keeps from OpenCSD's follower the damage that would crash it.
//!
//! Told to commit an exception whose address has not come, it reads from an empty queue.

use super::health::Health;
use super::opencsd::{Packet, Receiver, Tree};
use crate::fragments::Fragment;
use crate::layout::Layout;
use anyhow::Result;

pub struct Guard {
    /// For each lane: an exception waits for its address.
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

/// Whether `fragment` can be given to the follower. If not, `health` hears of it.
pub fn admits(
    layout: &Layout,
    fragment: &Fragment,
    tree: &mut Tree<Guard>,
    health: &mut Health,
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
    health.packets += guard.packets;
    if !guard.is_sound {
        health.damaged += 1;
        health.skipped += guard.packets;
    }
    Ok(guard.is_sound)
}
