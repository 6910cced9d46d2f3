// SPDX-License-Identifier: MIT OR Apache-2.0

//! Unwinds stacks that have no frame pointers.
