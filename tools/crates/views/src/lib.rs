// SPDX-License-Identifier: MIT OR Apache-2.0

//! Reports and exports of a profile.
