// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * server FILE MILLISECONDS: six workers handle requests for that long. Each request computes, takes a
 * lock, writes FILE under it, and then sleeps. Half way through, one request holds the lock for 400 ms.
 * Four spare workers never get a request.
 *
 * It prints where the six workers' time has gone by their own clocks, as lines of a name and nanoseconds,
 * and the time at which the stall began.
 */

#include "workload.h"
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>

enum { WORKERS = 6, SPARES = 4 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_ulong locking, syncing, resting, running, runnable, alive;
static uint64_t half_way, end, stalled_at;
static int file;

#define TIMED(sum, call) \
	do { \
		uint64_t began = now(); \
		call; \
		sum += now() - began; \
	} while (0)

FUNCTION void compute(uint64_t time)
{
	for (uint64_t until = nanoseconds(CLOCK_THREAD_CPUTIME_ID) + time;
	     nanoseconds(CLOCK_THREAD_CPUTIME_ID) < until;)
		for (int left = 1000; left > 0; left--)
			__asm__ volatile(".rept 30; nop; .endr");
}

FUNCTION void take_lock(void) { pthread_mutex_lock(&lock); }
FUNCTION void release_lock(void) { pthread_mutex_unlock(&lock); }
FUNCTION void sync_journal(void) { CHECK(fdatasync(file) == 0); }
FUNCTION void rest(void) { usleep(random() % 12000); }
FUNCTION void stall(void) { usleep(400000); }

FUNCTION void handle_request(void)
{
	compute(random() % 6000000);
	TIMED(locking, take_lock());
	compute(2000000);
	CHECK(pwrite(file, "entry", 5, 0) == 5);
	TIMED(syncing, sync_journal());
	if (!stalled_at && now() > half_way) {
		stalled_at = now();
		stall();
	}
	release_lock();
	TIMED(resting, rest());
}

static void *work(void *unused)
{
	uint64_t began = now(), ran, waited;
	FILE *statistics;

	pthread_setname_np(pthread_self(), "worker");
	while (now() < end)
		handle_request();
	CHECK((statistics = fopen("/proc/thread-self/schedstat", "r")));
	CHECK(fscanf(statistics, "%lu %lu", &ran, &waited) == 2);
	running += nanoseconds(CLOCK_THREAD_CPUTIME_ID);
	runnable += waited;
	alive += now() - began;
	return unused;
}

FUNCTION void *await_request(void *unused)
{
	pause();
	return unused;
}

int main(int argc, char **argv)
{
	pthread_t threads[WORKERS + SPARES];

	CHECK(argc == 3 && (file = open(argv[1], O_WRONLY | O_CREAT, 0600)) >= 0);
	half_way = now() + atol(argv[2]) * 500000;
	end = now() + atol(argv[2]) * 1000000;
	for (int index = 0; index < WORKERS + SPARES; index++)
		pthread_create(&threads[index], NULL, index < WORKERS ? work : await_request, NULL);
	for (int index = 0; index < WORKERS; index++)
		pthread_join(threads[index], NULL);
	printf("take_lock %lu\nsync_journal %lu\nrest %lu\nrunning %lu\nrunnable %lu\nalive %lu\nstall %lu\n",
	       locking, syncing, resting, running, runnable, alive, stalled_at);
	return 0;
}
