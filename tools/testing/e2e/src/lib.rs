// SPDX-License-Identifier: MIT OR Apache-2.0

//! What the tests that run in a guest share.
