// SPDX-License-Identifier: MIT OR Apache-2.0

//! Decides which of the calls in a trial can be believed to return.
//!
//! A *stretch* is the code that a trial reaches from its start, or from the return of one call,
//! without passing another call. If that call never returns, its stretch may be the beginning of the
//! next function, and all its frames are wrong.

/// The index of the stretch at a trial's start.
pub const FIRST: usize = 0;

#[derive(Clone, Copy, Default)]
pub struct Stretch {
    /// The index of the call that the stretch follows, and of the stretch that has that call.
    pub call: usize,
    pub parent: usize,
    /// The stack pointer's height at that call, if it was aligned.
    pub height: Option<i32>,
    /// Something has shown its frames to be right.
    pub is_confirmed: bool,
    /// It does something that the beginning of a function would do.
    pub is_suspect: bool,
}

/// The stretches of one trial. A parent comes before its children.
#[derive(Default)]
pub struct Stretches {
    pub all: Vec<Stretch>,
    /// Pairs of stretches that have met with the same frame, and so are both right or both wrong.
    pub meetings: Vec<[usize; 2]>,
}

impl Stretches {
    pub fn restart(&mut self) {
        self.meetings.clear();
        self.all.clear();
        self.all.push(Stretch {
            is_confirmed: true,
            ..Stretch::default()
        });
    }

    /// The calls whose stretches are suspect and unconfirmed.
    pub fn doubtful_calls(&mut self) -> Vec<usize> {
        let mut neighbours = vec![Vec::new(); self.all.len()];
        for &[a, b] in &self.meetings {
            neighbours[a].push(b);
            neighbours[b].push(a);
        }
        let mut news = Vec::from_iter((0..self.all.len()).filter(|&it| self.all[it].is_confirmed));
        while let Some(index) = news.pop() {
            let parent = self.all[index].parent;
            for &next in neighbours[index].iter().chain([&parent]) {
                if !std::mem::replace(&mut self.all[next].is_confirmed, true) {
                    news.push(next);
                }
            }
        }
        let doubtful = self
            .all
            .iter()
            .filter(|it| it.is_suspect && !it.is_confirmed);
        doubtful.map(|stretch| stretch.call).collect()
    }
}
