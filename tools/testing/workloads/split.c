// SPDX-License-Identifier: MIT OR Apache-2.0
/* split SECONDS [PROCESSES]: spends 70, 20 and 10 per cent of its time in three functions. */

#include "workload.h"
#include <sys/wait.h>

/* On a page each, so that an emulator runs the three loops equally fast. */
#define LOOP FUNCTION __attribute__((aligned(4096)))

LOOP void heavy(long rounds) { SPIN(rounds); }
LOOP void medium(long rounds) { SPIN(rounds); }
LOOP void light(long rounds) { SPIN(rounds); }
FUNCTION void heavy_caller(long unit) { heavy(7 * unit); }
FUNCTION void medium_caller(long unit) { medium(2 * unit); }
FUNCTION void light_caller(long unit) { light(unit); }

FUNCTION void round_(long unit)
{
	heavy_caller(unit);
	medium_caller(unit);
	light_caller(unit);
}

int main(int argc, char **argv)
{
	CHECK(argc >= 2);
	for (int others = argc > 2 ? atoi(argv[2]) - 1 : 0; others > 0 && fork(); others--)
		;
	/* Rounds of varying length cannot fall into step with the sampling period. */
	for (uint64_t end = now() + atof(argv[1]) * 1e9; now() < end;)
		round_(100000 + random() % 100000);
	while (wait(NULL) > 0)
		;
	return 0;
}
