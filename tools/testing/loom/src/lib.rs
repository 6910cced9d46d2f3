// SPDX-License-Identifier: MIT OR Apache-2.0

//! The driver's lockless code under the loom model checker.
