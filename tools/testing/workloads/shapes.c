// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * Usage: shapes MILLISECONDS SHAPE...
 *
 * Spends that long, but at least one round, under each of some frames that are hard to unwind.
 */

#include "workload.h"
#include <alloca.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <ucontext.h>

#define KEEP(value) __asm__ volatile("" : : "r"(value) : "memory")

/* The compiler would inline labs(). Under another name, it is really called through the PLT. */
long library_labs(long) __asm__("labs");

static long rounds;

/* A leaf without a frame. */
FUNCTION static void spin(void)
{
	for (long left = rounds; left > 0; left--)
		__asm__ volatile("");
}

FUNCTION static void descend(int levels)
{
	char frame[1024];

	KEEP(frame);
	levels > 1 ? descend(levels - 1) : spin();
	KEEP(frame);
}

FUNCTION static void deep(void)
{
	descend(100);
}

/* A large frame, most of whose pages are never touched. */
FUNCTION static void allocate(size_t bytes)
{
	KEEP(alloca(bytes));
	descend(1);
}

FUNCTION static void variable(void)
{
	allocate(40000);
}

/* With an aligned array and alloca() together, x86 keeps the CFA in memory, not in a register. */
FUNCTION static void realign(size_t bytes)
{
	_Alignas(256) char aligned[256];

	KEEP(aligned);
	KEEP(alloca(bytes));
	allocate(bytes);
}

FUNCTION static void realigned(void)
{
	realign(100);
}

FUNCTION static void handler(int number)
{
	KEEP(number);
	KEEP(__builtin_frame_address(0));
	spin();
}

FUNCTION static void provoke(int number, int flags)
{
	struct sigaction action = { .sa_handler = handler, .sa_flags = flags };

	CHECK(sigaction(number, &action, NULL) == 0 && raise(number) == 0);
}

FUNCTION static void signalled(void)
{
	provoke(SIGUSR1, 0);
}

FUNCTION static void other_stack(void)
{
	static char memory[1 << 16];
	stack_t stack = { .ss_sp = memory, .ss_size = sizeof(memory) };

	CHECK(sigaltstack(&stack, NULL) == 0);
	provoke(SIGUSR2, SA_ONSTACK);
}

/* Runs a handler on io_uring's entries. They are only RAM, but mapped as a device's memory may be. */
FUNCTION static void device_stack(void)
{
	enum { SETUP = 425, ENTRIES = 1024, ENTRIES_OFFSET = 0x10000000 };
	static stack_t stack = { .ss_size = 64 * ENTRIES };
	static uint64_t parameters[15];

	if (!stack.ss_sp)
		stack.ss_sp = mmap(NULL, stack.ss_size, PROT_READ | PROT_WRITE, MAP_SHARED,
				   syscall(SETUP, ENTRIES, parameters), ENTRIES_OFFSET);
	CHECK(stack.ss_sp != MAP_FAILED && sigaltstack(&stack, NULL) == 0);
	provoke(SIGUSR2, SA_ONSTACK);
}

FUNCTION static void vdso(void)
{
	for (long left = rounds / 20; left >= 0; left--)
		KEEP(nanoseconds(CLOCK_MONOTONIC_COARSE));
}

FUNCTION static void stubs(void)
{
	for (long left = rounds / 20; left >= 0; left--)
		KEEP(library_labs(left));
}

FUNCTION static void *thread_main(void *unused)
{
	descend(2);
	return unused;
}

FUNCTION static void thread(void)
{
	pthread_t id;

	CHECK(pthread_create(&id, NULL, thread_main, NULL) == 0 && pthread_join(id, NULL) == 0);
}

FUNCTION static void fiber_main(void)
{
	descend(2);
}

FUNCTION static void fiber(void)
{
#ifdef __GLIBC__
	static char memory[1 << 16];
	static ucontext_t home, context;

	CHECK(getcontext(&context) == 0);
	context.uc_stack = (stack_t){ .ss_sp = memory, .ss_size = sizeof(memory) };
	context.uc_link = &home;
	makecontext(&context, fiber_main, 0);
	CHECK(swapcontext(&home, &context) == 0);
#else
	/* musl has no makecontext(). */
	fiber_main();
#endif
}

/* Calls its argument from a frame that only its frame pointer describes. */
#ifdef __x86_64__
static const uint8_t generated[] = {
	0x55,			/* push %rbp */
	0x48, 0x89, 0xe5,	/* mov %rsp, %rbp */
	0x48, 0x83, 0xec, 0x40,	/* sub $64, %rsp */
	0xff, 0xd7,		/* call *%rdi */
	0xc9, 0xc3,		/* leave; ret */
};
#elif defined(__i386__)
static const uint8_t generated[] = {
	0x55,			/* push %ebp */
	0x89, 0xe5,		/* mov %esp, %ebp */
	0x83, 0xec, 0x08,	/* sub $8, %esp */
	0xff, 0x55, 0x08,	/* call *8(%ebp) */
	0xc9, 0xc3,		/* leave; ret */
};
#else
static const uint32_t generated[] = {
	0xa9bc7bfd,		/* stp x29, x30, [sp, #-64]! */
	0x910003fd,		/* mov x29, sp */
	0xd63f0000,		/* blr x0 */
	0xa8c47bfd,		/* ldp x29, x30, [sp], #64 */
	0xd65f03c0,		/* ret */
};
#endif

FUNCTION static void jit(void)
{
	static char *code;

	if (!code) {
		code = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC,
			    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		CHECK(code != MAP_FAILED);
		memcpy(code, generated, sizeof(generated));
		__builtin___clear_cache(code, code + sizeof(generated));
	}
	/* Gives this function a frame pointer, as every caller of such code has. */
	KEEP(__builtin_frame_address(0));
	((void (*)(void (*)(void)))code)(spin);
}

#define SHAPE(name) { #name, name }

static const struct {
	const char *name;
	void (*run)(void);
} shapes[] = {
	SHAPE(deep), SHAPE(variable), SHAPE(realigned), SHAPE(signalled), SHAPE(other_stack),
	SHAPE(vdso), SHAPE(stubs), SHAPE(thread), SHAPE(jit), SHAPE(fiber), SHAPE(device_stack),
};

int main(int argc, char **argv)
{
	CHECK(argc > 2);
	uint64_t each = atol(argv[1]) * 1000000ull;

	rounds = each ? 1000000 : 1;
	for (char **name = argv + 2; *name; name++) {
		uint64_t end = now() + each;
		size_t index = 0;

		while (strcmp(shapes[index].name, *name) != 0)
			CHECK(++index < sizeof(shapes) / sizeof(*shapes));
		do
			shapes[index].run();
		while (now() < end);
	}
	return 0;
}
