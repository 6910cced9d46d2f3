// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * Usage: hits FIRST SECOND [PAUSE [ROUNDS]]
 *
 * Calls probed() FIRST times from first() and SECOND times from second(), with PAUSE microseconds
 * between the calls. Each call has one page fault, and fails to close one descriptor: 1001 for
 * first() and 1002 for second(). With ROUNDS, each of the two is a thread of that name, which makes
 * its calls once for each line of standard input, and then prints a line.
 */
#include "workload.h"
#include <pthread.h>
#include <sys/mman.h>
#include <sys/prctl.h>

static long counts[2], pause_us;
static pthread_barrier_t turn;

FUNCTION void probed(volatile char *page, int descriptor)
{
	*page = 1;
	close(descriptor);
}

#define CALLER(name, index) \
	FUNCTION void name(void) \
	{ \
		char *page = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); \
		for (long left = counts[index]; left > 0; left--) { \
			probed(page, 1001 + index); \
			madvise(page, 1, MADV_DONTNEED); \
			if (pause_us) \
				usleep(pause_us); \
		} \
	}
CALLER(first, 0)
CALLER(second, 1)

static void *in_rounds(void *is_second)
{
	prctl(PR_SET_NAME, is_second ? "second" : "first");
	pthread_barrier_wait(&turn);
	for (;;) {
		pthread_barrier_wait(&turn);
		(is_second ? second : first)();
		pthread_barrier_wait(&turn);
	}
	return NULL;
}

int main(int argc, char **argv)
{
	pthread_t thread;
	char line[16], warm;

	CHECK(argc >= 3);
	counts[0] = atol(argv[1]), counts[1] = atol(argv[2]), pause_us = argc > 3 ? atol(argv[3]) : 0;
	/* The faults that load the code are not those of the two callers. */
	probed(&warm, 1000);
	if (argc < 5) {
		first();
		second();
		return 0;
	}
	pthread_barrier_init(&turn, NULL, 3);
	CHECK(!pthread_create(&thread, NULL, in_rounds, NULL) && !pthread_create(&thread, NULL, in_rounds, line));
	for (;;) {
		pthread_barrier_wait(&turn);
		CHECK(write(1, "done\n", 5) == 5);
		if (!fgets(line, sizeof(line), stdin))
			return 0;
		pthread_barrier_wait(&turn);
	}
}
