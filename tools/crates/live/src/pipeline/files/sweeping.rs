// SPDX-License-Identifier: MIT OR Apache-2.0

//! The files' part in a [sweep](crate::pipeline::sweeping).

use super::{Budget, Files, MAX_NAME_BYTES, State};
use oxprof_profile::{Cookie, Profile, Sweep};
use oxprof_stream::Decoder;
use oxprof_symbols::Namer;

impl Files {
    /// How many bytes the files' images and names take.
    pub fn bytes(&self) -> usize {
        self.reader.bytes() + self.name_budget.total()
    }

    /// Has the producer forget the cookies of the files that `sweep` has not marked, and returns
    /// those cookies. There are none if the producer cannot do that.
    pub fn retire(&self, decoder: &Decoder, sweep: &Sweep) -> Vec<Cookie> {
        let idle = decoder.cookies().filter(|&(cookie, file)| {
            let is_pending = self.states.get(&file).is_some_and(State::is_pending);
            (Cookie::FIRST..=Cookie::LAST).contains(&cookie)
                && !is_pending
                && !sweep.files.is_kept(file)
        });
        let mut cookies = Vec::from_iter(idle.map(|(cookie, _)| cookie));
        cookies.sort_unstable();
        if !cookies.is_empty() && self.reader.retire(&cookies).is_err() {
            cookies.clear();
        }
        cookies
    }

    /// Frees the files that have gone from `profile`, and renumbers the others. All locations must
    /// have been through [`Self::name`] before the sweep.
    pub fn renumber(&mut self, profile: &Profile, sweep: &Sweep) {
        for (file, mut state) in std::mem::take(&mut self.states) {
            let is_whole = match &mut state {
                State::Same(first) => sweep.files.update(first),
                _ => true,
            };
            match (sweep.files.new_id(file).filter(|_| is_whole), state) {
                (Some(file), state) => drop(self.states.insert(file, state)),
                (None, State::Read(image, user)) => self.reader.refund(user, &image),
                (None, _) => {}
            }
        }
        for (file, mut locations) in std::mem::take(&mut self.unnamed) {
            locations.retain_mut(|id| sweep.locations.update(id));
            (self.unnamed).extend(sweep.files.new_id(file).map(|file| (file, locations)));
        }
        (self.seen, self.namer) = (profile.locations.len(), Namer::default());
        self.name_budget = Budget::new(MAX_NAME_BYTES);
        for function in profile.functions.rows() {
            if let Some(&State::Read(_, user)) = self.states.get(&function.file) {
                self.name_budget.charge(user, function.name.len());
            }
        }
    }
}
