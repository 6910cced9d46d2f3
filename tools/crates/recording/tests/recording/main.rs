// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tests of the recording format and its output file.

mod by_hand;
mod damage;
mod model;
mod output;
mod round_trip;
