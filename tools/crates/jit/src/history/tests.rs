// SPDX-License-Identifier: MIT OR Apache-2.0

//! Compares the history with simple models that store the owner of every byte at every moment.

use super::{Arrival, History, Owner};
use crate::code::Code;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use std::collections::BTreeSet;

const BYTES: u64 = 96;

fn code(name: usize, size: u64) -> Code {
    Code {
        name: name.to_string().as_bytes().into(),
        size,
        ..Code::default()
    }
}

impl History {
    /// Returns the name at an address, `?` if it is ambiguous, or `-` if there is none.
    pub(crate) fn name(&self, address: u64, time: u64) -> String {
        match self.owner(address, 0, time) {
            Owner::Code(found) => String::from_utf8_lossy(&found.code.name).into(),
            Owner::Ambiguous => "?".into(),
            _ => "-".into(),
        }
    }
}

#[derive(Clone, Debug)]
enum Step {
    Load(u64, u64),
    /// The `usize`, here and in `Move`, picks one of the addresses at which code has been placed.
    Unload(usize),
    Move(usize, u64),
    Invalidate,
    Exec,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        12 => (0..BYTES, 0..40u64).prop_map(|(start, size)| Step::Load(start, size)),
        4 => any::<usize>().prop_map(Step::Unload),
        4 => (any::<usize>(), 0..BYTES).prop_map(|(which, to)| Step::Move(which, to)),
        1 => Just(Step::Invalidate),
        1 => Just(Step::Exec),
    ]
}

/// The code in one byte of the model: the step that placed it, its name, its start and its size.
type Cell = Option<(usize, usize, u64, u64)>;

proptest! {
    #![proptest_config(Config {
        cases: 200,
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn exact_times_agree_with_a_copy_of_memory(
        steps in prop::collection::vec(step(), 1..40),
        base in prop_oneof![Just(0), Just((1 << 47) - 50), 0..1u64 << 56],
    ) {
        let mut history = History::default();
        let mut memory: Vec<Cell> = vec![None; BYTES as usize + 40];
        let (mut moments, mut starts, mut since) = (Vec::new(), vec![0], 0);
        for (index, step) in steps.iter().enumerate() {
            let time = 10 * index as u64 + 10;
            let mut take = |start: u64| {
                let cell = memory[start as usize].filter(|cell| cell.2 == start)?;
                memory.iter_mut().filter(|it| **it == Some(cell)).for_each(|it| *it = None);
                Some(cell)
            };
            let placed = match *step {
                Step::Load(start, size) => {
                    history.load(code(index, size), base + start, Arrival::at(time));
                    Some((index, index, start, size))
                }
                Step::Unload(which) => {
                    let start = starts[which % starts.len()];
                    history.unload(base + start, time);
                    take(start);
                    None
                }
                // Only code that exists is moved.
                Step::Move(which, to) => take(starts[which % starts.len()]).map(|cell| {
                    history.relocate(base + cell.2, base + to, cell.3, time);
                    (index, cell.1, to, cell.3)
                }),
                Step::Invalidate | Step::Exec => {
                    match step {
                        Step::Invalidate => history.invalidate(time),
                        _ => since = time,
                    }
                    memory.fill(None);
                    None
                }
            };
            if let Some(cell @ (_, _, start, size)) = placed {
                memory[start as usize..][..size as usize].fill(Some(cell));
                starts.push(start);
            }
            moments.push((time, since, memory.clone()));
        }

        for (time, since, memory) in &moments {
            for (offset, cell) in memory.iter().enumerate() {
                let expected = cell.map(|cell| (cell.1.to_string().into_bytes(), base + cell.2));
                for time in [*time, time + 9] {
                    let found = match history.owner(base + offset as u64, *since, time) {
                        Owner::Code(found) => Some(found),
                        Owner::Ambiguous => panic!("exact times leave no doubt"),
                        _ => None,
                    };
                    let told = found.as_ref().map(|it| (it.code.name.to_vec(), it.start.0));
                    prop_assert_eq!(&told, &expected);
                    // The cache of locations relies on the answer being the same throughout this
                    // range.
                    let valid = found.map_or(0..0, |found| found.valid);
                    let alike = moments.iter().filter(|it| it.1 == *since && valid.contains(&it.0));
                    prop_assert!(alike.clone().all(|it| it.2[offset] == *cell));
                }
            }
        }
    }

    /// Models a perf map, each of whose lines is seen at the first poll after it was written.
    #[test]
    fn seen_times_give_the_truth_or_say_that_they_cannot(
        lines in prop::collection::vec((0..24u64, 1..12u64, 0..4usize, 1..12u64), 1..20),
        pause in 1..25u64,
    ) {
        let (mut history, mut time, mut written) = (History::default(), 0, Vec::new());
        for (start, size, name, delay) in lines {
            time += delay;
            let poll = time / pause * pause;
            history.load(code(name, size), start, Arrival::between(poll, poll + pause));
            written.push((time, poll, start..start + size, name.to_string()));
        }
        for (address, time) in (0..36).flat_map(|at| (0..time + 30).map(move |time| (at, time))) {
            let here = written.iter().filter(|line| line.2.contains(&address));
            let seen = here.clone().rfind(|line| line.1 + pause <= time);
            let unseen = here.clone().filter(|line| (line.1..line.1 + pause).contains(&time));
            let possible: BTreeSet<_> = unseen.chain(seen).map(|line| line.3.as_str()).collect();
            let expected = match possible.len() {
                0 | 1 => possible.first().unwrap_or(&"-"),
                _ => "?",
            };
            let told = history.name(address, time);
            prop_assert_eq!(&told, expected);
            if let Some(truth) = here.clone().rfind(|line| line.0 <= time) {
                prop_assert!(told == truth.3 || told == "?");
            }
        }
    }
}

#[test]
fn records_out_of_order_are_sorted_by_their_times() {
    let mut history = History::default();
    for (name, time) in [(3, 30), (1, 10), (2, 20)] {
        history.load(code(name, 16), 0x100, Arrival::at(time));
    }
    let names = [5, 15, 25, 35].map(|time| history.name(0x108, time));
    assert_eq!(names, ["-", "1", "2", "3"]);
}

#[test]
fn a_range_past_the_end_of_memory_is_cut() {
    let mut history = History::default();
    history.load(code(1, u64::MAX), 1, Arrival::at(1));
    history.load(code(2, 9), u64::MAX - 3, Arrival::at(1));
    let names = [0, 1, (1 << 62) - 1, u64::MAX].map(|address| history.name(address, 2));
    assert_eq!(names, ["-", "1", "1", "-"]);
}
