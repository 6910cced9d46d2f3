// SPDX-License-Identifier: MIT OR Apache-2.0
// bench CALLS THREADS: each thread makes CALLS calls, over eight arcs.
#include "expect.h"
#include <pthread.h>

#define DEFINE(f, body) APART void f(void) { body; __asm__ volatile(""); }
DEFINE(a, ) DEFINE(b, ) DEFINE(c, a(); b()) DEFINE(d, c(); a(); b()) DEFINE(e, d()) DEFINE(f, e())

APART void *run(void *calls)
{
	for (long left = (long)calls; left > 0; left -= 8)
		f();
	return 0;
}

int main(int argc, char **argv)
{
	pthread_t threads[64];
	long count = strtol(argv[2], 0, 10);

	for (long i = 0; i < count; i++)
		pthread_create(&threads[i], 0, run, (void *)strtol(argv[1], 0, 10));
	for (long i = 0; i < count; i++)
		pthread_join(threads[i], 0);
}
