// SPDX-License-Identifier: MIT OR Apache-2.0
// Functions whose costs are known: in instructions, in page faults and in sleep.
#include "expect.h"
#include <sys/mman.h>
#include <sys/wait.h>

// Two instructions a turn.
#ifdef __x86_64__
#define LOOP "1: dec %0; jnz 1b"
#else
#define LOOP "1: subs %0, %0, 1; b.ne 1b"
#endif

APART void empty(void) { __asm__ volatile(""); }
APART void count_down(long turns) { __asm__ volatile(LOOP : "+r"(turns) : : "cc"); }
APART void light(void) { count_down(1000); }
APART void heavy(void) { count_down(30000); }
APART void nap(void) { usleep(10000); }
APART void touch(long pages)
{
	long size = pages * getpagesize();
	volatile char *memory = mmap(0, size, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	madvise((char *)memory, size, MADV_NOHUGEPAGE);
	for (long at = 0; at < size; at += getpagesize())
		memory[at] = 1;
}
APART void few(void) { touch(100); }
APART void more(void) { touch(3000); }

int main(void)
{
	TIMES(100) { light(); heavy(); }
	TIMES(10000) empty();
	TIMES(5) nap();
	few();
	more();
	if (!fork()) {
		heavy();
		more();
		return 0;
	}
	wait(0);
}
