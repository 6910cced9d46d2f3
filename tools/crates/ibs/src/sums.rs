// SPDX-License-Identifier: MIT OR Apache-2.0

//! Adds up IBS samples. Every count is a number of samples, and every latency is a sum of cycles.

use crate::{DataSource, Fetch, Op, Record};
use std::ops::AddAssign;

/// Declares a group of counts that add up field by field.
macro_rules! counts {
    ($(#[$doc:meta])* $type:ident { $($(#[$about:meta])* $field:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct $type {
            $($(#[$about])* pub $field: u64,)*
        }

        impl AddAssign for $type {
            fn add_assign(&mut self, other: Self) {
                $(self.$field += other.$field;)*
            }
        }

        impl From<$type> for serde_json::Value {
            fn from(counts: $type) -> Self {
                [$((stringify!($field), counts.$field)),*].into_iter().collect()
            }
        }
    };
}

counts! {
    /// The operations that accessed memory.
    Accesses {
        /// Loads, stores, and operations that are both.
        count,
        /// The operations that read memory.
        loads,
        /// The operations that wrote memory.
        stores,
        /// The accesses that missed the data cache.
        l1_misses,
        /// The accesses that are known to have missed the L2 cache as well.
        l2_misses,
        /// How many missed the first level of the TLB.
        tlb_misses,
        /// How many missed the second level of the TLB as well, so that the page tables were walked.
        page_walks,
        /// The loads among `l1_misses`. Only they have a latency.
        load_misses,
        /// How long the loads in `load_misses` waited for their data.
        latency,
    }
}

counts! {
    /// The loads that one [`DataSource`] served.
    Served {
        /// The number of loads.
        loads,
        /// How long the loads waited after missing the data cache.
        latency,
    }
}

counts! {
    /// Branches that retired.
    Branches {
        /// The number of branches.
        count,
        /// The branches that were taken.
        taken,
        /// The branches that were mispredicted.
        mispredicted,
    }
}

counts! {
    /// Instruction fetches.
    Fetches {
        /// The fetches that completed. The fields from `latency` on count only these.
        count,
        /// The fetches that were aborted, as after a wrong prediction, or whose status is not
        /// valid.
        abandoned,
        /// How long the fetches took.
        latency,
        /// The fetches that missed the instruction cache.
        l1_misses,
        /// The fetches for which an erratum hides whether they missed the instruction cache.
        l1_unknown,
        /// The fetches that missed the L2 cache.
        l2_misses,
        /// How many missed the first level of the TLB.
        tlb_misses,
        /// How many missed the second level of the TLB as well, so that the page tables were walked.
        page_walks,
    }
}

/// The totals of some IBS samples, such as those of one function.
///
/// Start from the default, count each sample with [`add`](Self::add), and combine totals with `+=`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sums {
    /// The operations whose instruction is not known. No other field counts them.
    pub unplaced: u64,
    /// Loads and stores.
    pub accesses: Accesses,
    /// The loads by where their data came from, in the order of [`DataSource::ALL`].
    pub served: [Served; DataSource::ALL.len()],
    /// Branches.
    pub branches: Branches,
    /// Fetches.
    pub fetches: Fetches,
}

impl Sums {
    /// Counts one sample.
    pub fn add(&mut self, record: &Record<'_>) {
        match record {
            Record::Op(op) if op.address().is_none() => self.unplaced += 1,
            Record::Op(op) => self.add_op(op),
            Record::Fetch(fetch) => self.add_fetch(fetch),
        }
    }

    /// The sources that served any load.
    pub fn sources(&self) -> impl Iterator<Item = (DataSource, Served)> {
        let all = DataSource::ALL.iter().copied().zip(self.served);
        all.filter(|(_, served)| served.loads > 0)
    }

    fn add_op(&mut self, op: &Op<'_>) {
        if let Some((taken, mispredicted)) = op.branch() {
            self.branches += Branches {
                count: 1,
                taken: taken.into(),
                mispredicted: mispredicted.into(),
            };
        }
        if !op.is_load() && !op.is_store() {
            return;
        }
        let (tlb_miss, second_miss) = op.tlb_misses().unwrap_or_default();
        let latency = op.miss_latency().unwrap_or(0);
        self.accesses += Accesses {
            count: 1,
            loads: op.is_load().into(),
            stores: op.is_store().into(),
            l1_misses: op.l1_miss().into(),
            l2_misses: (op.l1_miss() && op.l2_miss() == Some(true)).into(),
            tlb_misses: tlb_miss.into(),
            page_walks: (tlb_miss && second_miss).into(),
            load_misses: op.miss_latency().is_some().into(),
            latency,
        };
        if let Some(source) = op.source() {
            self.served[source as usize] += Served { loads: 1, latency };
        }
    }

    fn add_fetch(&mut self, fetch: &Fetch<'_>) {
        let Some(latency) = fetch.latency().filter(|_| fetch.completed()) else {
            self.fetches.abandoned += 1;
            return;
        };
        let (tlb_miss, second_miss) = fetch.tlb_misses().unwrap_or_default();
        self.fetches += Fetches {
            count: 1,
            abandoned: 0,
            latency,
            l1_misses: (fetch.l1_miss() == Some(true)).into(),
            l1_unknown: fetch.l1_miss().is_none().into(),
            l2_misses: (fetch.l2_miss() == Some(true)).into(),
            tlb_misses: tlb_miss.into(),
            page_walks: (tlb_miss && second_miss).into(),
        };
    }
}

impl AddAssign<&Self> for Sums {
    fn add_assign(&mut self, other: &Self) {
        self.unplaced += other.unplaced;
        self.accesses += other.accesses;
        self.branches += other.branches;
        self.fetches += other.fetches;
        for (ours, &theirs) in self.served.iter_mut().zip(&other.served) {
            *ours += theirs;
        }
    }
}
