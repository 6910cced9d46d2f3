// SPDX-License-Identifier: MIT OR Apache-2.0

//! Drives oprofilefs.
//!
//! A [`Session`] sets the driver up as a [`Sampling`] says, and turns its stream into a profile
//! with names. [`record`] runs one for a command, a process or the machine, into a recording.

pub mod control;
mod cookies;
pub mod doctor;
pub mod events;
mod files;
mod flight;
mod library;
mod pipeline;
mod recorder;
mod sampling;
mod session;
mod store;
mod tables;
mod unwinding;

pub use cookies::Lender;
pub use library::library;
pub use pipeline::Pipeline;
pub use recorder::{Outcome, Request, Scope, record};
pub use sampling::Sampling;
pub use session::Session;
pub use store::Store;
pub use unwinding::Route;
