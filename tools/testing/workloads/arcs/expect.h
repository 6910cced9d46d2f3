// SPDX-License-Identifier: MIT OR Apache-2.0
// These programs print the arcs that they know they have made, as "CALLER CALLEE CALLS".
// A caller of "-" is none, "*" is any, and a line that begins with "+" is of a child process.
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define QUIET __attribute__((no_instrument_function))
#define APART __attribute__((noinline))
#ifdef __cplusplus
#define INLINED inline __attribute__((always_inline))
#else
#define INLINED static inline __attribute__((always_inline))
#endif
#define EXPECT(arc, calls) dprintf(1, "%s %ld\n", arc, (long)(calls))
#define CHECK(condition) ((condition) ? (void)0 : (dprintf(2, "failed: %s\n", #condition), abort()))
#define TIMES(n) for (volatile long round = 0; round < (n); round = round + 1)
// Makes the frame of the function that it is in large.
#define BULKY() char bulk[2000]; __asm__ volatile("" : : "r"(bulk) : "memory")

static volatile long sink __attribute__((unused));
