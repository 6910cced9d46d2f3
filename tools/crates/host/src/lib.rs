// SPDX-License-Identifier: MIT OR Apache-2.0

//! What the tools need from the machine that they run on.
