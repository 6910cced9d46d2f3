// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reads the driver's version 2 stream.
