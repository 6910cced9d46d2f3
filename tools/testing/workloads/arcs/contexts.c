// SPDX-License-Identifier: MIT OR Apache-2.0
// Coroutines on stacks of every kind, under a timer, and moving between threads.
#include "expect.h"
#include <pthread.h>
#include <sys/time.h>
#include <ucontext.h>

enum { STACK = 1 << 16, ROUNDS = 500 };
static ucontext_t scheduler, red_context, blue_context, mark;
static char static_stack[STACK];
static volatile long ticks;

APART void leaf(void) { sink++; }
APART void tick(int signal) { ticks++; }
APART void yield(ucontext_t *self) { swapcontext(self, &scheduler); leaf(); }
INLINED void nap(ucontext_t *self) { swapcontext(self, &scheduler); leaf(); }
APART void red(void) { TIMES(ROUNDS) { yield(&red_context); leaf(); } }
APART void blue(void) { TIMES(ROUNDS) { nap(&blue_context); leaf(); } }
APART void once(void) { leaf(); }
APART void restart(void) { setcontext(&mark); }

QUIET static void make(ucontext_t *context, void (*function)(void), char *stack, ucontext_t *link)
{
	getcontext(context);
	context->uc_stack = (stack_t){ .ss_sp = stack, .ss_size = STACK };
	context->uc_link = link;
	makecontext(context, function, 0);
}

APART void schedule(char *red_stack, char *blue_stack)
{
	make(&red_context, red, red_stack, &scheduler);
	make(&blue_context, blue, blue_stack, &scheduler);
	TIMES(ROUNDS + 1) {
		swapcontext(&scheduler, &red_context);
		swapcontext(&scheduler, &blue_context);
		leaf();
	}
}

APART void local_stacks(void) { char stacks[2][STACK]; schedule(stacks[0], stacks[1]); }

APART void *visitor(void *unused)
{
	swapcontext(&scheduler, &red_context);
	leaf();
	return 0;
}

int main(int argc, char **argv)
{
	long period = argc > 1 ? strtol(argv[1], 0, 10) : 100;
	volatile int step = 0;
	pthread_t thread;

	signal(SIGALRM, tick);
	setitimer(ITIMER_REAL, &(struct itimerval){ { 0, period }, { 0, period } }, 0);
	local_stacks();
	schedule(static_stack, malloc(STACK));
	setitimer(ITIMER_REAL, &(struct itimerval){ 0 }, 0);

	getcontext(&mark);
	leaf();
	if (++step == 1)
		restart();
	if (step == 2) {
		make(&red_context, once, static_stack, &mark);
		setcontext(&red_context);
	}

	make(&red_context, red, static_stack, 0);
	TIMES(3) {
		pthread_create(&thread, 0, visitor, 0);
		pthread_join(thread, 0);
	}
	EXPECT("- main", 1);
	EXPECT("main local_stacks", 1);
	EXPECT("local_stacks schedule", 1);
	EXPECT("main schedule", 1);
	EXPECT("schedule leaf", 2 * (ROUNDS + 1));
	EXPECT("- red", 3);
	EXPECT("- blue", 2);
	EXPECT("red yield", 2 * ROUNDS + 3);
	EXPECT("yield leaf", 2 * ROUNDS + 2);
	EXPECT("red leaf", 2 * ROUNDS + 2);
	EXPECT("blue nap", 2 * ROUNDS);
	EXPECT("nap leaf", 2 * ROUNDS);
	EXPECT("blue leaf", 2 * ROUNDS);
	EXPECT("main leaf", 3);
	EXPECT("main restart", 1);
	EXPECT("- once", 1);
	EXPECT("once leaf", 1);
	EXPECT("- visitor", 3);
	EXPECT("visitor leaf", 3);
	EXPECT("* tick", ticks);
}
