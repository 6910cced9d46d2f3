// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * stopwatch FILE COMMAND...: runs a command, and writes three numbers of nanoseconds to FILE: when
 * the command began, when it ended, and for how long any task of the machine ran meanwhile.
 */

#include "workload.h"
#include <sys/wait.h>

/* The time for which tasks have run, with the interrupts that they suffered. */
static uint64_t busy(void)
{
	FILE *file = fopen("/proc/schedstat", "r");
	uint64_t sum = 0, time;
	char line[4096];

	CHECK(file);
	while (fgets(line, sizeof(line), file))
		if (sscanf(line, "cpu%*u %*u %*u %*u %*u %*u %*u %lu", &time) == 1)
			sum += time;
	fclose(file);
	return sum;
}

/* The scheduler adds up a task's time only when the task leaves the CPU. */
static uint64_t busy_until_now(void)
{
	usleep(1);
	return busy();
}

int main(int argc, char **argv)
{
	uint64_t before = busy_until_now(), began = now(), ended, after;
	FILE *result;
	int status;

	CHECK(argc >= 3);
	if (vfork() == 0)
		_exit(execvp(argv[2], argv + 2));
	CHECK(wait(&status) > 0);
	ended = now();
	after = busy();
	CHECK((result = fopen(argv[1], "w")));
	fprintf(result, "%lu %lu %lu\n", began, ended, after - before);
	return status != 0;
}
