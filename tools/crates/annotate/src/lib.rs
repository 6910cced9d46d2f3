// SPDX-License-Identifier: MIT OR Apache-2.0

//! Shows the source and instructions of a function with their costs.
