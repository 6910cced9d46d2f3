// SPDX-License-Identifier: MIT OR Apache-2.0
// sleeper EVENT: calls `nap`, and prints how much of the event passed inside that function and how
// much around its call. The cost that the hooks give `nap` must lie between the two.
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

__attribute__((no_instrument_function)) static long count(const char *event)
{
	struct rusage usage;
	struct timespec now;

	if (!strcmp(event, "context-switches")) {
		getrusage(RUSAGE_THREAD, &usage);
		return usage.ru_nvcsw + usage.ru_nivcsw;
	}
	clock_gettime(strcmp(event, "time") ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000 + now.tv_nsec;
}

// Sleeps at least five times, and until it has been switched out five times.
__attribute__((noinline)) long nap(const char *event)
{
	long before = count(event), switches = count("context-switches");

	for (int naps = 0; naps < 5 || count("context-switches") < switches + 5; naps++)
		usleep(10000);
	return count(event) - before;
}

int main(int argc, char **argv)
{
	long before = count(argv[1]);
	long inside = nap(argv[1]);

	printf("%ld %ld\n", inside, count(argv[1]) - before);
}
