// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * A JIT that compiles every function to the same address.
 *
 *   toy-jit dump|buffered-dump|map|buffered-map|truncated-map|exit-map STEP...
 *
 * NAME:MS  reports a function, and runs it for that much CPU time. The name - is not reported.
 * many:N   reports N functions, m0 and so on, in overlapping places that are never run.
 * fork     goes on in a child, which has a file of its own, and waits for it.
 * exec     goes on in a new program.
 * wait     waits until standard input ends or gives a byte.
 * kill     dies without flushing anything.
 *
 * Around each run it prints "begin PID TIME" and "end PID TIME NAME".
 */
#define _GNU_SOURCE
#include <err.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CODE ((char *)0x10000000)

/* Sets up a frame, and counts its argument down. */
#ifdef __aarch64__
#define MACHINE 183
static const uint32_t loop[] = { 0xa9bf7bfd, 0x910003fd, 0xf1000400,
				 0x54ffffe1, 0xa8c17bfd, 0xd65f03c0 };
#else
#define MACHINE 62
static const uint8_t loop[] = { 0x55, 0x48, 0x89, 0xe5, 0x48, 0xff, 0xcf, 0x75, 0xfb, 0x5d, 0xc3 };
#endif

static const char *mode;
static FILE *file;

static uint64_t now(clockid_t clock)
{
	struct timespec time;

	clock_gettime(clock, &time);
	return time.tv_sec * 1000000000ull + time.tv_nsec;
}

#define PUT(type, ...) fwrite((type[]){ __VA_ARGS__ }, sizeof((type[]){ __VA_ARGS__ }), 1, file)

static void open_file(void)
{
	int is_dump = strstr(mode, "dump") != NULL;
	char path[64];

	snprintf(path, sizeof(path), is_dump ? "jit-%d.dump" : "/tmp/perf-%d.map", getpid());
	file = fopen(path, is_dump || strstr(mode, "truncated") ? "w+" : "a");
	if (!file)
		err(1, "%s", path);
	if (!is_dump)
		return;
	if (mmap(NULL, 1, PROT_READ | PROT_EXEC, MAP_PRIVATE, fileno(file), 0) == MAP_FAILED)
		err(1, "mmap %s", path);
	PUT(uint32_t, 0x4a695444, 1, 40, MACHINE, 0, getpid());
	PUT(uint64_t, now(CLOCK_REALTIME) / 1000, 0);
}

static void report(const char *name, uintptr_t address, size_t size)
{
	static uint64_t index;

	if (!file)
		open_file();
	if (strstr(mode, "dump")) {
		PUT(uint32_t, 0, 56 + strlen(name) + 1 + size);
		PUT(uint64_t, now(CLOCK_MONOTONIC));
		PUT(uint32_t, getpid(), getpid());
		PUT(uint64_t, address, address, size, index++);
		fwrite(name, strlen(name) + 1, 1, file);
		fwrite(CODE, size, 1, file);
	} else {
		fprintf(file, "%lx %zx %s\n", address, size, name);
	}
	if (!strstr(mode, "buffered"))
		fflush(file);
}

static void run(const char *name, uint64_t milliseconds)
{
	uint64_t end = now(CLOCK_THREAD_CPUTIME_ID) + milliseconds * 1000000;

	printf("begin %d %lu\n", getpid(), now(CLOCK_MONOTONIC));
	while (now(CLOCK_THREAD_CPUTIME_ID) < end)
		((void (*)(long))CODE)(500000);
	printf("end %d %lu %s\n", getpid(), now(CLOCK_MONOTONIC), name);
}

static void report_many(long count)
{
	char name[32];

	for (long i = 0; i < count; i++) {
		snprintf(name, sizeof(name), "m%ld", i);
		report(name, 0x20000000 + i * 7919 % 50021 * 48, 16 + i * 31 % 500);
	}
}

int main(int argc, char **argv)
{
	const char *last = "-";
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;

	if (argc < 2)
		errx(2, "usage: toy-jit MODE STEP...");
	mode = argv[1];
	setlinebuf(stdout);
	if (mmap(CODE, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, flags, -1, 0) != CODE)
		err(1, "mmap");
	memcpy(CODE, loop, sizeof(loop));
	__builtin___clear_cache(CODE, CODE + sizeof(loop));

	for (int i = 2; i < argc; i++) {
		char *step = argv[i], *colon = strrchr(step, ':');

		if (!strcmp(step, "fork")) {
			if (fork() > 0)
				return wait(NULL) < 0;
			file = NULL;
		} else if (!strcmp(step, "exec")) {
			argv[i - 1] = argv[0];
			argv[i] = (char *)mode;
			execv(argv[0], argv + i - 1);
			err(1, "exec");
		} else if (!strcmp(step, "wait")) {
			getchar();
		} else if (!strcmp(step, "kill")) {
			raise(SIGKILL);
		} else if (!colon) {
			errx(2, "unknown step %s", step);
		} else if (!strncmp(step, "many:", 5)) {
			report_many(atol(colon + 1));
		} else {
			*colon = 0;
			last = step;
			if (strcmp(step, "-") && strcmp(mode, "exit-map"))
				report(step, (uintptr_t)CODE, sizeof(loop));
			run(step, atol(colon + 1));
		}
	}
	/* Like a JVM's own map, this lists what is there at the end. */
	if (!strcmp(mode, "exit-map"))
		report(last, (uintptr_t)CODE, sizeof(loop));
	return 0;
}
