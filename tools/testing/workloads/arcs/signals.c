// SPDX-License-Identifier: MIT OR Apache-2.0
// Handlers on either kind of stack, and a timer whose signals land inside the hooks.
#include "expect.h"
#include <setjmp.h>
#include <sys/time.h>
#include <ucontext.h>

static sigjmp_buf back;
static ucontext_t mark;
static volatile long ticks, jumps, spins;

APART void leaf(void) { sink++; }
APART void helper(void) { sink++; }
APART void handler(int signal) { leaf(); }
APART void escape(int signal) { siglongjmp(back, 1); }
APART void victim(int signal) { raise(signal); leaf(); }
APART void tick(int signal) { ticks++; TIMES(3) helper(); }
APART void spin(void) { spins++; }
APART void recovered(void) { BULKY(); }
// A jump out of a hook could come between the count of a call and the call, so none is expected.
APART void uncounted(void) { sink++; }
QUIET static void jumper(int signal) { jumps++; helper(); siglongjmp(back, 1); }
QUIET static void switcher(int signal) { jumps++; helper(); setcontext(&mark); }

QUIET static void on(int signal, void (*function)(int), int flags)
{
	sigaction(signal, &(struct sigaction){ .sa_handler = function, .sa_flags = flags }, 0);
}

QUIET static void timer(long first, long period)
{
	setitimer(ITIMER_REAL, &(struct itimerval){ { 0, period }, { 0, first } }, 0);
}

int main(int argc, char **argv)
{
	// It lies above the frames that it interrupts.
	char stack[1 << 16];
	long period = argc > 1 ? strtol(argv[1], 0, 10) : 100;

	sigaltstack(&(stack_t){ .ss_sp = stack, .ss_size = sizeof stack }, 0);
	for (volatile int flags = 0; flags <= SA_ONSTACK; flags += SA_ONSTACK) {
		on(SIGUSR1, handler, flags);
		on(SIGUSR2, escape, flags);
		TIMES(10) {
			victim(SIGUSR1);
			if (!sigsetjmp(back, 1))
				victim(SIGUSR2);
			recovered();
		}
		on(SIGALRM, tick, flags);
		timer(period, period);
		for (long goal = ticks + 200; ticks < goal;)
			spin();
		timer(0, 0);
		on(SIGALRM, jumper, flags);
		TIMES(100) {
			if (!sigsetjmp(back, 1))
				for (timer(period, 0);;)
					uncounted();
			recovered();
		}
		on(SIGALRM, switcher, flags);
		TIMES(100) {
			volatile long before = jumps;

			getcontext(&mark);
			if (jumps == before)
				for (timer(period, 0);;)
					uncounted();
			recovered();
		}
	}
	EXPECT("- main", 1);
	EXPECT("main victim", 40);
	EXPECT("victim handler", 20);
	EXPECT("victim escape", 20);
	EXPECT("victim leaf", 20);
	EXPECT("handler leaf", 20);
	EXPECT("main recovered", 420);
	EXPECT("main spin", spins);
	EXPECT("* tick", ticks);
	EXPECT("tick helper", 3 * ticks);
	EXPECT("* helper", jumps);
}
