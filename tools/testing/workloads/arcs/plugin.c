// SPDX-License-Identifier: MIT OR Apache-2.0
// Built once for each NAME, with the same layout.
static __attribute__((noinline)) void NAME(void) { __asm__ volatile(""); }
void entry(void) { NAME(); }
