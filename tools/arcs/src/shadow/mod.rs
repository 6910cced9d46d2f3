// SPDX-License-Identifier: MIT OR Apache-2.0

//! The shadow stack: one lane's copy of the calls in progress, and the arcs that they are charged
//! to.
//!
//! The enter hook pushes a [`Frame`] on a [`Shadow`] and the exit hook pops it, so the caller of a
//! new call is always the function on top. Each file uses only those that come later in this list:
//!
//! - [`stand_in`] deals with exceptions that land among inlined functions.
//! - [`stack`] is the shadow stack itself, with the fast path and the accounting of costs.
//! - [`arcs`] owns the lane's records in the table.
//! - [`call`] describes a call, and has the index in which the fast path looks calls up.

mod arcs;
mod call;
mod stack;
mod stand_in;

pub use call::Site;
pub use stack::{Frame, Shadow, SuspendedCall};
