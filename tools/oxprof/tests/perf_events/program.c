// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * Built twice, with NAME as alpha and as omega, and without frame pointers.
 *
 *   program MS           spins for that much CPU time, below two callers
 *   program MS THREADS   does so in each of that many threads, which start one after the other
 *   program MS maps      maps code 20,000 times, waits for a line of input, and then spins
 *   program MS big       spins below a frame of 100 KiB
 */
#include <alloca.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define PASTE(a, b) a##b
#define OWN(name, suffix) PASTE(name, suffix)
#define FUNCTION __attribute__((noipa))

static long milliseconds;

static FUNCTION void OWN(NAME, _inner)(void)
{
	for (int left = 300000; left > 0; left--)
		__asm__ volatile("");
}

static FUNCTION void *OWN(NAME, _outer)(void *unused)
{
	struct timespec used;

	do {
		OWN(NAME, _inner)();
		clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
	} while (used.tv_sec * 1000 + used.tv_nsec / 1000000 < milliseconds);
	return unused;
}

int main(int argc, char **argv)
{
	pthread_t thread;

	milliseconds = atol(argv[1]);
	for (int left = argc > 2 ? atoi(argv[2]) : 0; left > 0; left--) {
		pthread_create(&thread, NULL, OWN(NAME, _outer), NULL);
		pthread_join(thread, NULL);
	}
	if (argc > 2 && argv[2][0] == 'm') {
		for (int left = 20000; left > 0; left--)
			munmap(mmap(NULL, 4096, PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 4096);
		puts("mapped");
		fflush(stdout);
		getchar();
	}
	OWN(NAME, _outer)(argc > 2 && argv[2][0] == 'b' ? memset(alloca(100 << 10), 0, 100 << 10) : NULL);
	return 0;
}
