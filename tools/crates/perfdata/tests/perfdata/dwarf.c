// SPDX-License-Identifier: MIT OR Apache-2.0

// Spins in functions whose callers are known: directly, in a thread, under the C library's qsort, in
// a signal handler, in a forked child, and below more stack than perf copies by default.

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define SPINS(name)                                                   \
	void name(void)                                               \
	{                                                             \
		clock_t end = clock() + CLOCKS_PER_SEC / 50;          \
		while (clock() < end)                                 \
			for (volatile int i = 0; i < 100000; i++);    \
	}

SPINS(in_main)
SPINS(in_thread)
SPINS(in_sort)
SPINS(in_handler)
SPINS(in_child)
SPINS(in_depth)

void *worker(void *unused)
{
	in_thread();
	return unused;
}

int compare(const void *a, const void *b)
{
	in_sort();
	return a != b;
}

void handler(int number)
{
	in_handler();
}

void large(void)
{
	volatile char room[20000];
	for (int i = 0; i < sizeof room; i++)
		room[i] = 0;
	in_depth();
}

void outer(void)
{
	pthread_t thread;
	int pair[2] = { 0, 1 };

	in_main();
	pthread_create(&thread, NULL, worker, NULL);
	pthread_join(thread, NULL);
	qsort(pair, 2, sizeof *pair, compare);
	signal(SIGUSR1, handler);
	raise(SIGUSR1);
	if (fork() == 0) {
		in_child();
		_exit(0);
	}
	wait(NULL);
	large();
}

int main(void)
{
	outer();
	return 0;
}
