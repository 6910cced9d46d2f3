// SPDX-License-Identifier: MIT OR Apache-2.0

//! Makes up the inputs of `tools/testing/bench/growth`.
//!
//! Usage: `made_up SHAPE SCALE SEED FILE`. Everything in the input is in proportion to `SCALE`.
//! Two seeds give the same code and stacks, with other samples.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../crates/perfdata/tests/perfdata/builder.rs"]
mod builder;

use anyhow::{Result, bail};
use builder::{pair, record, text, words};
use oxprof_profile::*;
use oxprof_recording::Writer;
use std::path::Path;

const PERIOD: u64 = 1_000_000;

/// A xorshift generator.
struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        (self.0 >> 16) as usize % limit
    }

    fn of<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())]
    }
}

#[derive(Default)]
struct Made {
    profile: Profile,
    samples: Vec<(ThreadId, StackId)>,
}

impl Made {
    fn file(&mut self, name: String) -> FileId {
        self.profile.files.push(File {
            build_id: name.clone().into(),
            ..File::new(FileKind::Elf, format!("/made-up/{name}"))
        })
    }

    /// A JIT's file, whose code can be annotated without a binary.
    fn jit(&mut self) -> FileId {
        self.profile.files.push(File::new(FileKind::Jit, "[jit]"))
    }

    fn program(&mut self, number: usize) -> ThreadId {
        let (pid, name) = (100 + number as u32, format!("program{number}"));
        self.profile.add_placeholder_thread(pid, pid, name.into())
    }

    fn function(&mut self, file: FileId, name: String) -> LocationId {
        let (name, start, size) = (name.into(), 64 * self.profile.functions.len() as u64, 64);
        let function = Function {
            file,
            name,
            start,
            size,
        };
        let function = Some(self.profile.functions.push(function));
        self.profile.locations.push(Location {
            function,
            ..Location::new(file, start + 4)
        })
    }

    /// Many programs, functions and stacks, with samples spread evenly so that no cache helps.
    fn wide(&mut self, scale: usize, seed: u64) {
        let mut random = Random(0x9e37_79b9_7f4a_7c15);
        let files = Vec::from_iter((0..50 * scale).map(|it| self.file(format!("lib{it}.so"))));
        let jit = self.jit();
        let threads = Vec::from_iter((0..50 * scale).map(|it| self.program(it)));
        let name = |number| format!("module{}::function{number}", number % 97);
        let function = |number| {
            let file = if number == 0 { jit } else { random.of(&files) };
            self.function(file, name(number))
        };
        let functions = Vec::from_iter((0..20_000 * scale).map(function));
        // A stack keeps the outer frames of an earlier one, so depths do not depend on the scale.
        let mut stacks = vec![self.profile.stacks.intern(None, functions[0])];
        while stacks.len() < 40_000 * scale {
            let mut frames = Vec::from_iter(self.profile.stacks.frames(random.of(&stacks)));
            frames.reverse();
            frames.truncate(4 + random.below(8));
            frames.extend((0..1 + random.below(4)).map(|_| random.of(&functions)));
            stacks.extend(self.profile.stacks.intern_all(frames));
        }
        let mut random = Random(seed);
        let sample = |_| (random.of(&threads), random.of(&stacks));
        self.samples = (0..120_000 * scale).map(sample).collect();
    }

    /// Ten programs, in each of which three functions recurse in turn, with a sample at every depth.
    fn deep(&mut self, scale: usize) {
        let file = self.jit();
        for program in 0..10 {
            let name = |it| format!("module0::function{}", 3 * program + it);
            let functions = [0, 1, 2].map(|it| self.function(file, name(it)));
            let (thread, mut caller) = (self.program(program), None);
            for depth in 0..6_500 * scale {
                let stack = self.profile.stacks.intern(caller, functions[depth % 3]);
                self.samples.push((thread, *caller.insert(stack)));
            }
        }
    }

    /// Programs with temporary names, each with a function of its own and one that all have.
    fn files(&mut self, scale: usize, seed: u64) {
        for number in 0..5_000 * scale {
            let (file, thread) = (
                self.file(format!("test{seed}-{number}")),
                self.program(number),
            );
            let names = ["helper".into(), format!("case{number}")];
            let frames = names.map(|name| self.function(file, name));
            let stack = self.profile.stacks.intern_all(frames);
            self.samples.extend(stack.map(|stack| (thread, stack)));
        }
    }

    fn save(mut self, path: &Path) -> Result<()> {
        let event = self.profile.events.push(Event {
            name: "timer".into(),
            period: PERIOD,
            ..Event::default()
        });
        let mut writer = Writer::create(path)?;
        for (index, &(thread, stack)) in (1..).zip(&self.samples) {
            let sample = Sample {
                time: index * PERIOD,
                cpu: Some(0),
                event,
                thread,
                stack,
                end: StackEnd::Whole,
                count: 1,
                cost: PERIOD,
                state: oxprof_profile::ThreadState::Running,
                record: None,
            };
            writer.sample(&self.profile, &sample)?;
        }
        writer.finish(&self.profile).map(drop)
    }
}

/// A perf.data file in which a process with many mappings of code forks as many children. Each
/// child maps a library, and is sampled in an inherited mapping.
fn forks(scale: usize) -> Vec<u8> {
    let address = |number: u32| 0x10_0000 + 0x2000 * u64::from(number);
    let map = |pid, number, path| {
        let fields = words(&[pair(pid, pid), address(number), 0x1000, 0]);
        record(1, 2, &[fields, text(path)].concat())
    };
    let count = 5_000 * scale as u32;
    let mut data = Vec::from_iter((0..count).flat_map(|number| map(1 << 30, number, "//anon")));
    for (number, pid) in (0..count).zip((1 << 30) + 1..) {
        let tasks = pair(pid, 1 << 30);
        data.extend(record(7, 0, &words(&[tasks, tasks, 0])));
        data.extend(map(pid, count, "/made-up/library.so"));
        data.extend(record(9, 2, &words(&[address(number), pair(pid, pid)])));
    }
    // The event is `cpu-clock`, and a sample has an address and a task.
    builder::file(
        &[builder::attr(1, &[0, PERIOD, 3])],
        &data,
        &Default::default(),
    )
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args());
    let [_, shape, scale, seed, path] = &arguments[..] else {
        bail!("usage: made_up wide|deep|files|forks SCALE SEED FILE");
    };
    let (mut made, scale, seed) = (Made::default(), scale.parse()?, seed.parse()?);
    match &**shape {
        "wide" => made.wide(scale, seed),
        "deep" => made.deep(scale),
        "files" => made.files(scale, seed),
        "forks" => return Ok(std::fs::write(path, forks(scale))?),
        _ => bail!("there is no shape `{shape}`"),
    }
    made.save(path.as_ref())
}
