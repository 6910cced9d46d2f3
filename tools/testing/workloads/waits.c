// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * waits pipe|move ROUNDS: two threads pass a byte back and forth through pipes. With `move` they also
 * change CPUs every few rounds. Prints the nanoseconds from the first round to the last.
 *
 * waits sleep THREADS: that many threads sleep until the program is killed. Prints a line once they exist.
 *
 * waits exec: the first thread exits, and a second one then becomes `sleep 0.3` after sleeping as long.
 *
 * waits ring: has io_uring start a thread, and sleeps for half a second.
 */

#include "workload.h"
#include <linux/io_uring.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>

static int pipes[2][2], moves;
static long rounds;

FUNCTION void send_byte(int side) { CHECK(write(pipes[side][1], "", 1) == 1); }
FUNCTION void receive_byte(int side) { CHECK(read(pipes[side][0], &(char){ 0 }, 1) == 1); }

FUNCTION void play(int side)
{
	for (long round = 0; round < rounds; round++) {
		if (moves && round % 8 == 0) {
			cpu_set_t cpus;

			CPU_ZERO(&cpus);
			CPU_SET(random() % 2, &cpus);
			CHECK(sched_setaffinity(0, sizeof(cpus), &cpus) == 0);
		}
		if (side == 0)
			send_byte(1);
		receive_byte(side);
		if (side == 1)
			send_byte(0);
	}
}

static void *answer(void *unused)
{
	play(1);
	return unused;
}

FUNCTION void *sleep_for_good(void *unused)
{
	pause();
	return unused;
}

FUNCTION void *sleep_and_exec(void *unused)
{
	usleep(300000);
	execlp("sleep", "sleep", "0.3", NULL);
	return unused;
}

int main(int argc, char **argv)
{
	pthread_attr_t small;
	pthread_t thread;
	uint64_t began;

	CHECK(argc >= 2);
	if (!strcmp(argv[1], "exec")) {
		pthread_create(&thread, NULL, sleep_and_exec, NULL);
		pthread_exit(NULL);
	}
	if (!strcmp(argv[1], "ring")) {
		CHECK(syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){ .flags = IORING_SETUP_SQPOLL }) >= 0);
		return usleep(500000);
	}
	CHECK(argc == 3);
	rounds = atol(argv[2]);
	if (!strcmp(argv[1], "sleep")) {
		pthread_attr_init(&small);
		pthread_attr_setstacksize(&small, 256 << 10);
		while (rounds-- > 0)
			CHECK(pthread_create(&thread, &small, sleep_for_good, NULL) == 0);
		CHECK(write(1, "ready\n", 6) == 6);
		pause();
	}
	moves = !strcmp(argv[1], "move");
	CHECK(pipe(pipes[0]) == 0 && pipe(pipes[1]) == 0);
	pthread_create(&thread, NULL, answer, NULL);
	began = now();
	play(0);
	printf("%lu\n", now() - began);
	return pthread_join(thread, NULL);
}
