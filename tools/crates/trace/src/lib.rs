// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns branch traces into samples and compiler profiles.
