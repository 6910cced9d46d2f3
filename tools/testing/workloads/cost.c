// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * cost same|deep|mmap ROUNDS [PROCESSES]: a fixed amount of work, 100,000 instructions a round, in 20
 * frames. Prints the nanoseconds that it took.
 *
 * With `same` the callers never change. With `deep` each round draws its inner eight frames anew, from
 * 1,024 paths. `mmap` is like `deep`, and also maps and unmaps memory in each round.
 */

#include "workload.h"
#include <sys/mman.h>
#include <sys/wait.h>

static int maps;

/* An emulator counts a nop without spending time on it, so long runs stay quick. */
#define LEAF(name) \
	FUNCTION void name(void) \
	{ \
		SPIN(0); \
		for (int left = 3125; left > 0; left--) \
			__asm__ volatile(".rept 30; nop; .endr"); \
	}
LEAF(a) LEAF(b) LEAF(c) LEAF(d) LEAF(e) LEAF(f) LEAF(g) LEAF(h)

static void (*const leaves[])(void) = { a, b, c, d, e, f, g, h };

FUNCTION void descend(int levels, unsigned int path)
{
	if (levels == 0) {
		leaves[path % 8]();
		if (maps)
			munmap(mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 4096);
	} else if (levels <= 7 && path & 1) {
		descend(levels - 1, path >> 1);
		__asm__ volatile("nop");
	} else {
		descend(levels - 1, levels <= 7 ? path >> 1 : path);
	}
}

int main(int argc, char **argv)
{
	int processes = argc > 3 ? atoi(argv[3]) : 1, child = 0, is_same;
	uint64_t start = now();

	CHECK(argc >= 3);
	is_same = !strcmp(argv[1], "same");
	maps = !strcmp(argv[1], "mmap");
	for (int others = 1; others < processes && !child; others++)
		child = fork() == 0;
	for (long rounds = atol(argv[2]) / processes; rounds > 0; rounds--)
		descend(14, is_same ? 0 : random());
	while (wait(NULL) > 0)
		;
	if (!child)
		printf("%lu\n", now() - start);
	return 0;
}
