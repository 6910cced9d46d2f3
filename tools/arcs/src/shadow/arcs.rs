// SPDX-License-Identifier: MIT OR Apache-2.0

//! The records that one shadow stack has in the table.

use super::call::Call;
use crate::layout::{Arc, CELL, MAX_BYTES, kind};
use crate::process;
use crate::table::{Cells, Word, pair};
use bytemuck::Zeroable;
use rustc_hash::FxHashMap;

/// How many cells a shadow stack takes from the table at a time, to save taking the lock for each.
const BATCH: usize = 16;

/// One more than the greatest cell number.
///
/// A [stand-in](super::stand_in) needs a function number of its own. It takes the number of the
/// function that owns its stack frame, plus a multiple of this.
pub const STAND_IN_STEP: u32 = (MAX_BYTES / CELL) as u32;

/// The cell number of the function that `number` is, or stands in for.
pub fn real(number: u32) -> u32 {
    number % STAND_IN_STEP
}

/// What is known about one [stand-in](super::stand_in).
#[derive(Default)]
pub struct StandIn {
    /// The shadow stack's clock when the exception landed.
    pub since: u64,
    /// The functions to which the stand-in has an arc.
    callees: Vec<u32>,
}

/// Creates and finds the arcs of one shadow stack. No other lane or thread writes to these arcs.
#[derive(Default)]
pub struct Arcs {
    /// The cell number of the thread record to which the arcs belong.
    pub thread: u32,
    /// The stand-ins, by their function numbers.
    pub stand_ins: FxHashMap<u32, StandIn>,
    cells: Cells,
    /// Each arc and its cell number, by caller and callee.
    known: FxHashMap<(u32, u32), (&'static Arc<Word>, u32)>,
}

impl Arcs {
    /// Adds a record of zeros to the table, and returns the record with its cell number.
    pub fn record<T: Zeroable + Sync>(&mut self) -> Option<(&'static T, u32)> {
        self.cells.record().or_else(|| {
            self.cells = process::lock().table.as_mut()?.cells(BATCH)?;
            self.cells.record()
        })
    }

    /// The arc between two functions, and its cell number.
    ///
    /// A new arc has no kind, so the reader ignores it until the caller publishes one.
    pub fn get(&mut self, caller: u32, callee: u32) -> Option<(&'static Arc<Word>, u32)> {
        if let Some(&known) = self.known.get(&(caller, callee)) {
            return Some(known);
        }
        self.known.try_reserve(1).ok()?;
        let (arc, number) = self.record::<Arc<Word>>()?;
        arc.thread.set(self.thread);
        arc.functions.set(pair(real(caller), real(callee)));
        if let Some(stand_in) = self.stand_ins.get_mut(&caller) {
            stand_in.callees.push(callee);
        }
        self.known.insert((caller, callee), (arc, number));
        Some((arc, number))
    }

    /// Moves the calls and costs that `stand_in` has collected to the call `to`.
    ///
    /// Returns the clock when the exception landed, and how many calls were moved.
    pub fn reassign(&mut self, stand_in: &Call, to: &Call) -> Option<(u64, u64)> {
        to.arc.self_cost.add(stand_in.arc.self_cost.take());
        let mut calls = 0;
        for index in 0..self.stand_ins.get(&stand_in.callee())?.callees.len() {
            let callee = self.stand_ins.get(&stand_in.callee())?.callees[index];
            let (old, _) = self.get(stand_in.callee(), callee)?;
            if old.calls.get() > 0 {
                let (new, _) = self.get(to.callee(), callee)?;
                new.kind.publish(kind::ARC);
                calls += old.calls.get();
                new.calls.add(old.calls.take());
                new.self_cost.add(old.self_cost.take());
                new.total_cost.add(old.total_cost.take());
            }
        }
        Some((self.stand_ins.get(&stand_in.callee())?.since, calls))
    }
}
