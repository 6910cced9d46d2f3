// SPDX-License-Identifier: MIT OR Apache-2.0
/* Spins on a good stack, and on each kind of broken one. It needs no C library, even for 32 bits. */

typedef unsigned long word;

#define FUNCTION __attribute__((noipa))

#if defined(__aarch64__)
#define START "bl run; mov x0, 0; mov x8, 93; svc 0"
#define LOOP "mov x9, x29; mov x29, %0; 1: subs %1, %1, 1; b.ne 1b; mov x29, x9"
#define SCRATCH "x9",
#elif defined(__x86_64__)
#define START "call run; xor %edi, %edi; mov $60, %eax; syscall"
#define LOOP "xchg %0, %%rbp; 1: dec %1; jnz 1b; xchg %0, %%rbp"
#define SCRATCH
#else
#define START "call run; xor %ebx, %ebx; mov $1, %eax; int $0x80"
#define LOOP "xchg %0, %%ebp; 1: dec %1; jnz 1b; xchg %0, %%ebp"
#define SCRATCH
#endif

__asm__(".globl _start; .type _start, @function; _start: " START "; .size _start, . - _start");

/* Spins in the calling function with `value` as its frame pointer. */
#define SPIN_WITH(value) \
	do { \
		word pointer = (word)(value), rounds = 30000000; \
		__asm__ volatile(LOOP : "+r"(pointer), "+r"(rounds) : : SCRATCH "cc", "memory"); \
	} while (0)

FUNCTION void whole(void) { SPIN_WITH(__builtin_frame_address(0)); }
FUNCTION void missing(void) { SPIN_WITH(0); }
FUNCTION void misaligned(void) { SPIN_WITH((char *)__builtin_frame_address(0) + 2); }
FUNCTION void unreadable(void) { SPIN_WITH(-4096); }

/* The frame is its own caller. It is passed in, so that it lies above the stack pointer. */
FUNCTION void looped(word *frame)
{
	frame[0] = (word)frame;
	frame[1] = (word)__builtin_return_address(0);
	SPIN_WITH(frame);
}

FUNCTION void deep(int levels)
{
	if (levels > 0)
		deep(levels - 1);
	else
		SPIN_WITH(__builtin_frame_address(0));
}

FUNCTION void outer(void)
{
	word frame[2];

	whole();
	missing();
	misaligned();
	unreadable();
	looped(frame);
	deep(40);
}

FUNCTION void run(void) { outer(); }
