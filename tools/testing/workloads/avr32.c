// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * Plays an AVR32 for the model in modules/avr32: holds each of several states for a while.
 * The code addresses in them are those of this program's functions, so that they have names.
 */

#include "workload.h"
#include <endian.h>
#include <sched.h>

#define NAMED(name) FUNCTION void name(void) { SPIN(1); }
NAMED(whole) NAMED(missing) NAMED(misaligned) NAMED(unreadable) NAMED(looped) NAMED(deep)
NAMED(middle) NAMED(outer)

#define LOW(address) ((uint32_t)(uintptr_t)(address))

/* Frames lie 16 bytes apart, from the second on. */
static uint32_t stack[512][4] __attribute__((aligned(8192)));

static void frame(int index, uint32_t returns_to, uint32_t link)
{
	stack[index][0] = htobe32(returns_to);
	stack[index][1] = htobe32(link);
}

static void hold(int mode, uint32_t pc, uint32_t r7)
{
	uint32_t saved[18] = {
		[0] = htobe32(mode << 22), [1] = htobe32(pc), [3] = htobe32(LOW(stack[1])), [9] = htobe32(r7),
	};

	for (uint64_t end = nanoseconds(CLOCK_THREAD_CPUTIME_ID) + 200000000; nanoseconds(CLOCK_THREAD_CPUTIME_ID) < end;)
		__asm__ volatile("mov %0, %%r15; movabs $0x4156523332, %%r14; mov $2000000, %%ecx\n"
				 "1: dec %%ecx; jnz 1b; xor %%r14, %%r14"
				 : : "r"(saved) : "rcx", "r14", "r15", "cc", "memory");
}

int main(void)
{
	cpu_set_t first = { { 1 } };

	CHECK(sched_setaffinity(0, sizeof(first), &first) == 0);
	frame(1, LOW(middle) + 2, LOW(stack[2]));
	frame(2, LOW(outer) + 2, 0);
	hold(0, LOW(whole), LOW(stack[1]));
	hold(0, LOW(missing), 0);
	frame(2, LOW(outer) + 2, LOW(stack[3]) + 2);
	hold(0, LOW(misaligned), LOW(stack[1]));
	frame(2, LOW(outer) + 2, 0xfffff000);
	hold(0, LOW(unreadable), LOW(stack[1]));
	frame(2, LOW(outer) + 2, LOW(stack[1]));
	hold(0, LOW(looped), LOW(stack[1]));
	for (int index = 1; index < 40; index++)
		frame(index, LOW(deep) + 2, LOW(stack[index + 1]));
	hold(0, LOW(deep), LOW(stack[1]));

	/* Supervisor mode: a whole stack, and one that leads out of its 8 KiB. */
	frame(1, 0x90001001, LOW(stack[2]));
	frame(2, 0x90002001, 0);
	hold(1, 0x90000100, LOW(stack[1]));
	frame(2, 0x90002001, LOW(stack) + 8188);
	hold(1, 0x90000200, LOW(stack[1]));
	return 0;
}
