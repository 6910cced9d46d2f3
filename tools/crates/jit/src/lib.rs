// SPDX-License-Identifier: MIT OR Apache-2.0

//! Names JIT code by address and time.
