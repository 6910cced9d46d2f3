// SPDX-License-Identifier: MIT OR Apache-2.0

//! The hooks that count call arcs.
