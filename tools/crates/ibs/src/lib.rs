// SPDX-License-Identifier: MIT OR Apache-2.0

//! Decodes AMD IBS registers.
