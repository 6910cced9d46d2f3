// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * Runs code that is not where a loader would have put it, until the process is killed.
 *
 *   elsewhere moved            copies its own functions to anonymous memory at the same addresses
 *   elsewhere replaced         does the same, but changes a byte of the innermost function's page
 *   elsewhere FILE OFFSET      maps this very program from that offset inside FILE, and runs that
 *
 * The chain of calls is main, outer and inner, without frame pointers.
 */

#include "workload.h"
#include <fcntl.h>
#include <sys/mman.h>

#define PAGE 4096
#define APART FUNCTION __attribute__((aligned(PAGE)))

extern char __executable_start[];

APART static void inner(void)
{
	for (long left = 200000; left > 0; left--)
		__asm__ volatile("");
}

APART static void outer(void)
{
	volatile char room[100];

	inner();
	room[0] = room[1] = 0;
}

APART int main(int argc, char **argv)
{
	char *start = (char *)inner, *copy;
	size_t size = (char *)main - start;
	void (*volatile run)(void) = outer;

	CHECK(argc >= 2 && size == 2 * PAGE);
	if (argc == 3) {
		size = (char *)main - __executable_start;
		copy = mmap(NULL, size, PROT_READ | PROT_EXEC, MAP_PRIVATE, open(argv[1], O_RDONLY),
			    atol(argv[2]));
		CHECK(copy != MAP_FAILED);
		run = (void (*)(void))(copy + ((char *)outer - __executable_start));
	} else {
		copy = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		CHECK(copy != MAP_FAILED);
		memcpy(copy, start, size);
		copy[PAGE - 1] ^= !strcmp(argv[1], "replaced");
		CHECK(mprotect(copy, size, PROT_READ | PROT_EXEC) == 0);
		CHECK(mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, start) == start);
	}
	for (;;)
		run();
}
