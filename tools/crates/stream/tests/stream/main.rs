// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tests of the stream's decoder. No stream here is built with the code that the driver shares.

mod decoding;
mod golden;
mod words;
