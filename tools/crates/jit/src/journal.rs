// SPDX-License-Identifier: MIT OR Apache-2.0

//! What the parser of a JIT's file reports, on its way from a helper to the recorder's [`History`].

use crate::code::{Code, Texts};
use crate::history::{Arrival, History};
use serde::{Deserialize, Serialize};

/// One call of the [`History`] method that has the variant's name.
#[derive(Serialize, Deserialize)]
pub enum Change {
    Load(Code, u64, Arrival),
    Relocate(u64, u64, u64, u64),
    Unload(u64, u64),
    Invalidate(u64),
}

impl Change {
    /// Makes the change. `texts` has the names and paths that `history` holds already.
    pub fn apply(self, history: &mut History, texts: &mut Texts) {
        match self {
            Self::Load(mut code, start, arrival) => {
                code.share_texts(texts);
                history.load(code, start, arrival);
            }
            Self::Relocate(from, to, size, time) => history.relocate(from, to, size, time),
            Self::Unload(start, time) => _ = history.unload(start, time),
            Self::Invalidate(time) => history.invalidate(time),
        }
    }
}

/// Takes the changes that a parser finds. The methods are those of [`History`].
pub trait Journal {
    fn add(&mut self, change: Change);

    fn load(&mut self, code: Code, start: u64, arrival: Arrival) {
        self.add(Change::Load(code, start, arrival));
    }

    fn relocate(&mut self, from: u64, to: u64, size: u64, time: u64) {
        self.add(Change::Relocate(from, to, size, time));
    }

    fn unload(&mut self, start: u64, time: u64) {
        self.add(Change::Unload(start, time));
    }

    fn invalidate(&mut self, time: u64) {
        self.add(Change::Invalidate(time));
    }
}

impl Journal for Vec<Change> {
    fn add(&mut self, change: Change) {
        self.push(change);
    }
}

/// The tests of the parsers have no helper in between.
#[cfg(test)]
impl Journal for History {
    fn add(&mut self, change: Change) {
        change.apply(self, &mut Texts::default());
    }
}
