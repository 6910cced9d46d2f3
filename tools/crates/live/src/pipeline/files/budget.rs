// SPDX-License-Identifier: MIT OR Apache-2.0

//! Shares out memory among users, so that none can take what the others need.

use rustc_hash::FxHashMap;

/// A number of bytes for each user, and four times as many for all of them together.
pub struct Budget {
    per_user: usize,
    used: FxHashMap<u32, usize>,
    total: usize,
}

impl Budget {
    pub fn new(per_user: usize) -> Self {
        Self {
            per_user,
            used: FxHashMap::default(),
            total: 0,
        }
    }

    /// Whether `user` may take `bytes` more. One person can have many user IDs, so root, who owns
    /// the files that everybody runs, does not depend on what the others have left.
    pub fn allows(&self, user: u32, bytes: usize) -> bool {
        let fits = |used: usize, limit| used.saturating_add(bytes) <= limit;
        fits(self.used.get(&user).map_or(0, |&it| it), self.per_user)
            && (user == 0 || fits(self.total, 4 * self.per_user))
    }

    pub fn total(&self) -> usize {
        self.total
    }

    pub fn refund(&mut self, user: u32, bytes: usize) {
        let used = self.used.entry(user).or_default();
        let bytes = bytes.min(*used);
        (*used, self.total) = (*used - bytes, self.total - bytes);
    }

    pub fn charge(&mut self, user: u32, bytes: usize) {
        *self.used.entry(user).or_default() += bytes;
        self.total += bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_is_stopped_first_and_root_last() {
        let mut budget = Budget::new(10);
        budget.charge(1, 10);
        assert_eq!(
            [0, 1, 2].map(|it| budget.allows(it, 1)),
            [true, false, true]
        );
        (2..5).for_each(|user| budget.charge(user, 10));
        assert_eq!([0, 5].map(|it| budget.allows(it, 1)), [true, false]);
    }
}
