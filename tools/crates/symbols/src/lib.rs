// SPDX-License-Identifier: MIT OR Apache-2.0

//! Names the code in ELF files.
