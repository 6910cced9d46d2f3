// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * Eight functions that take turns many times a second. The quarter in changed() is scaled by PERCENT.
 * If UNEVEN is 1, the rounds differ in size as requests do. Otherwise they are as regular as a clock.
 */

#include <stdint.h>
#include <stdlib.h>

static uint64_t state = 1;

#define STAGE(name, rounds) \
	__attribute__((noipa, aligned(64))) static void name(long size) \
	{ \
		uint64_t value = state; \
		for (long left = (rounds) * size / 100; left > 0; left--) \
			value = (value ^ value >> 29) * 0xbf58476d1ce4e5b9; \
		state = value; \
	}
STAGE(largest, 30000)
STAGE(changed, 250 * PERCENT)
STAGE(third, 20000)
STAGE(fourth, 12000)
STAGE(fifth, 7000)
STAGE(sixth, 3000)
STAGE(seventh, 2000)
STAGE(smallest, 1000)

int main(void)
{
	for (int round = 0; round < 20000; round++) {
		long size = UNEVEN ? 50 + rand() % 101 : 100;

		largest(size), changed(size), third(size), fourth(size);
		fifth(size), sixth(size), seventh(size), smallest(size);
	}
	return state == 0;
}
