// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reports and exports of a profile.
//!
//! A reader sends its samples to a [`Tally`], which keeps one sum for each distinct stack. [`Data`]
//! then names the code and applies the [`Filter`], and gives a [`View`] of each event. Everything
//! else is a function of a view: a flat table, a tree or a graph, written as text, JSON or an export.

#![forbid(unsafe_code)]

mod code;
mod data;
pub mod diff;
pub mod export;
mod filter;
mod flat;
mod graph;
mod group;
mod health;
mod pattern;
pub mod report;
mod tally;
pub mod text;
pub mod top;
mod tree;
mod weight;

pub use code::{Code, Detail, Lookup};
pub use data::{Data, View};
pub use filter::Filter;
pub use flat::Order;
pub use group::{Grouping, Key};
pub use health::{Note, losses};
pub use tally::Tally;
pub use weight::Weight;
