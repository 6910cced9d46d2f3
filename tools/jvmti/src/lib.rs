// SPDX-License-Identifier: MIT OR Apache-2.0

//! A JVMTI agent that reports compiled code.
