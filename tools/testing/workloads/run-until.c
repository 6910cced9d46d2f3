// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * Usage: run-until COUNTER AMOUNT [COMMAND...]
 *
 * Runs COMMAND until COUNTER has risen by AMOUNT, and then kills COMMAND and its children. Without
 * a command it only waits. Tests use it to get a known number of samples, where a fixed time would
 * give fewer on a busy host.
 *
 * COUNTER is a file under the driver's stats/, such as cpu1/sample_received, or an absolute path.
 * A per-CPU statistic without its folder, such as sample_received, is summed over all CPUs.
 */

#include "workload.h"
#include <err.h>
#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum { MAX_FILES = 128, POLL_MS = 50, GIVE_UP_MS = 200000 };

static int files[MAX_FILES];
static size_t file_count;

static void open_counter(const char *name)
{
	char pattern[256];
	glob_t found;

	snprintf(pattern, sizeof(pattern), "%s%s", *name == '/' ? "" : "/dev/oprofile/stats/{,cpu*/}", name);
	if (glob(pattern, GLOB_BRACE, NULL, &found) != 0 || found.gl_pathc > MAX_FILES)
		errx(1, "cannot read %s", pattern);
	for (; file_count < found.gl_pathc; file_count++)
		CHECK((files[file_count] = open(found.gl_pathv[file_count], O_RDONLY | O_CLOEXEC)) >= 0);
}

static long read_counter(void)
{
	long sum = 0;

	for (size_t i = 0; i < file_count; i++) {
		char text[32] = "";

		CHECK(pread(files[i], text, sizeof(text) - 1, 0) > 0);
		sum += atol(text);
	}
	return sum;
}

/* Starts the command in a process group of its own. vfork returns once the exec has happened. */
static pid_t start(char **command)
{
	pid_t child = vfork();

	if (child == 0) {
		setpgid(0, 0);
		execvp(command[0], command);
		_exit(127);
	}
	CHECK(child > 0);
	return child;
}

int main(int argc, char **argv)
{
	CHECK(argc >= 3);
	open_counter(argv[1]);
	/* The command's orphans become our children, so that we can wait until all of them are gone. */
	CHECK(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);

	pid_t child = argc > 3 ? start(argv + 3) : 0;
	long goal = read_counter() + atol(argv[2]), missing;

	for (int waited = 0; (missing = goal - read_counter()) > 0 && waited < GIVE_UP_MS; waited += POLL_MS) {
		if (child && waitpid(child, NULL, WNOHANG) == child)
			break;
		usleep(POLL_MS * 1000);
	}
	if (child)
		kill(-child, SIGKILL);
	while (wait(NULL) > 0)
		;
	if (missing > 0)
		errx(1, "%s is still %ld short of rising by %s", argv[1], missing, argv[2]);
	return 0;
}
