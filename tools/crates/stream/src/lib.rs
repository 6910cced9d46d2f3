// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads the driver's version 2 stream.
//!
//! A [`Buffer`] cuts bytes into records, a [`Record`] is one of them taken apart, and a
//! [`Decoder`] turns them into a profile and its samples. [`read_from`] does all that for a stream
//! that was saved in a file.

#![forbid(unsafe_code)]

mod buffer;
mod code;
mod decoder;
mod raw;
mod record;
mod stacks;
mod tasks;

pub use buffer::Buffer;
pub use code::UNVERIFIABLE;
pub use decoder::{Decoder, Held, Hold};
pub use raw::{each_record, read, read_from};
pub use record::{Cookie, Malformed, RawSample, Record, attachments, until_nul};
pub use tasks::{ProgramKey, Stranger, split_arguments};
