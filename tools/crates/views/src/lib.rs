// SPDX-License-Identifier: MIT OR Apache-2.0

//! Views of a profile: reports, comparisons, annotated listings and exports.
//!
//! Every view is made in the same three steps.
//!
//! 1. A reader sends its samples to a [`Tally`], which keeps one sum for each distinct stack.
//! 2. When the input has ended, [`Analysis::new`] names the code and applies the [`Filter`]. The
//!    analysis offers one [`View`] for each event that was sampled.
//! 3. One of [`report`], [`diff`], [`annotate`], [`export`], [`script`] and [`page`] turns views into output.
//!
//! This crate parses no command line and never looks at a terminal or at the environment. The
//! caller passes plain settings, a [`text::Screen`] that gives the width and says whether to use
//! colours, and a writer for the output.
//!
//! # Examples
//!
//! A reader normally fills the profile and the tally. Here both are made by hand, with three
//! samples in which `main` called `parse`, and exported as folded stacks.
//!
//! ```
//! use oxprof_profile::{Event, File, Function, Location, Process, Profile, Thread};
//! use oxprof_profile::{Sample, Sink, StackEnd, ThreadState};
//! use oxprof_views::{Analysis, Detail, Tally, export};
//!
//! let mut profile = Profile::default();
//! let event = profile.events.push(Event::default());
//! let process = profile.processes.push(Process { name: "app".into(), ..Process::default() });
//! let thread = profile.threads.push(Thread { process, tid: 1, name: "app".into() });
//! let file = profile.files.push(File::default());
//! let frames = [("main", 0x100), ("parse", 0x200)].map(|(name, start)| {
//!     let function = Function { file, name: name.into(), start, size: 16 };
//!     let function = Some(profile.functions.push(function));
//!     profile.locations.push(Location { function, ..Location::new(file, start) })
//! });
//! let stack = profile.stacks.intern_all(frames).unwrap();
//!
//! let mut tally = Tally::default();
//! let (state, end, count, cost) = (ThreadState::Running, StackEnd::Whole, 3, 3_000_000);
//! let (time, cpu, record) = (0, None, None);
//! let sample = Sample { time, cpu, event, thread, state, stack, end, count, cost, record };
//! tally.sample(&profile, &sample)?;
//!
//! // The last argument finds source lines, which this level of detail does not need.
//! let analysis = Analysis::new(&profile, tally, Detail::Functions, &mut |_, _| Vec::new())?;
//! let folded = export::FORMATS.iter().find(|format| format.name == "folded").unwrap();
//! let mut text = Vec::new();
//! folded.export(&analysis.first_view()?, None, &mut text)?;
//! assert_eq!(text, b"app;main;parse 3\n");
//! # anyhow::Ok(())
//! ```

#![forbid(unsafe_code)]

mod activity;
mod analysis;
pub mod annotate;
mod code;
pub mod diff;
pub mod export;
mod filter;
mod flat;
mod graph;
mod group;
mod interpreter;
pub mod page;
mod pattern;
mod quality;
pub mod report;
pub mod script;
mod tally;
pub mod text;
mod time;
mod tree;
mod view;
mod waits;
mod wakers;
mod walk;
mod weight;

pub use analysis::Analysis;
pub use code::{Detail, SourceLookup};
pub use filter::{Filter, parse_range};
pub use flat::Order;
pub use group::{Key, Task};
pub use pattern::{matches, names_cgroup};
pub use quality::{Note, losses, waiting_note};
pub use tally::Tally;
pub use view::View;

use group::Grouping;
use weight::Weight;

/// A set that numbers its values from 0, in the order in which they were first inserted.
type IndexSet<T> = indexmap::IndexSet<T, rustc_hash::FxBuildHasher>;
