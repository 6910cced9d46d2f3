/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* What the workloads share. */

#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* Keeps the compiler from inlining, cloning or merging a function. */
#define FUNCTION __attribute__((noipa))

#define CHECK(condition) \
	do { \
		if (!(condition)) { \
			perror(#condition); \
			exit(1); \
		} \
	} while (0)

/* Burns time in the calling function, and makes it set up a frame even if it is a leaf. */
#define SPIN(rounds) \
	do { \
		__asm__ volatile("" : : "r"(__builtin_frame_address(0))); \
		for (long left = (rounds); left > 0; left--) \
			__asm__ volatile(""); \
	} while (0)

static inline uint64_t nanoseconds(clockid_t clock)
{
	struct timespec time;

	clock_gettime(clock, &time);
	return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static inline uint64_t now(void)
{
	return nanoseconds(CLOCK_MONOTONIC);
}
