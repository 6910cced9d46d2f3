// SPDX-License-Identifier: MIT OR Apache-2.0
// Makes its very first instrumented calls on a coroutine's or a signal handler's stack, and prints
// how many bytes of that stack were used.
#include "expect.h"
#include <setjmp.h>
#include <ucontext.h>

static _Alignas(64) char stack[1 << 16];
static ucontext_t scheduler, coroutine;
static jmp_buf back;

APART void leaf(void) { sink++; }
APART void leap(void) { _longjmp(back, 1); }
APART void work(void) { leaf(); if (!_setjmp(back)) leap(); }
APART void handler(int signal) { work(); }
APART void body(void) { work(); swapcontext(&coroutine, &scheduler); }

QUIET int main(int argc, char **argv)
{
	stack_t small = { .ss_sp = stack, .ss_size = sizeof(stack) };
	size_t unused = 0;

	memset(stack, 0x5a, sizeof(stack));
	if (!strcmp(argv[1], "handler")) {
		sigaltstack(&small, 0);
		sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = handler, .sa_flags = SA_ONSTACK }, 0);
		raise(SIGUSR1);
	} else {
		getcontext(&coroutine);
		coroutine.uc_stack = small;
		coroutine.uc_link = &scheduler;
		makecontext(&coroutine, body, 0);
		TIMES(2) swapcontext(&scheduler, &coroutine);
	}
	while (stack[unused] == 0x5a)
		unused++;
	printf("%zu", sizeof(stack) - unused);
}
