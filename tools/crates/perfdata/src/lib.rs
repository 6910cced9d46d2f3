// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads perf.data files.
