// SPDX-License-Identifier: MIT OR Apache-2.0
/* periodic ROUNDS: spends the same fifth of every millisecond, by the clock, in one function. */

#include "workload.h"

/* Where time is a count of instructions, no-ops pass it at almost no cost to the emulator. */
#define SPIN_UNTIL(end) \
	while (now() < (end)) \
		for (int turn = 0; turn < 10; turn++) \
			__asm__ volatile(".rept 400; nop; .endr")

FUNCTION void one_fifth(uint64_t end) { SPIN_UNTIL(end); }
FUNCTION void four_fifths(uint64_t end) { SPIN_UNTIL(end); }

int main(int argc, char **argv)
{
	CHECK(argc == 2);
	for (uint64_t left = atoi(argv[1]), start = now(); left > 0; left--, start += 1000000) {
		one_fifth(start + 200000);
		four_fifths(start + 1000000);
	}
	return 0;
}
