/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Ground truth for names. Two variants of the same code, alpha and omega, take turns, and each
 * turn is logged: "variant thread-id thread-name start end", appended to the file $TRUTH.
 */

#include "workload.h"
#include <fcntl.h>
#include <sys/prctl.h>

static inline void log_turn(const char *variant, uint64_t start, uint64_t end)
{
	static int log = -1;
	char name[16];

	if (log < 0)
		log = open(getenv("TRUTH"), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
	CHECK(log >= 0 && prctl(PR_GET_NAME, name) == 0);
	dprintf(log, "%s %d %s %lu %lu\n", variant, gettid(), name, start, end);
}

#define TURN(variant, work) \
	do { \
		uint64_t start = now(); \
		work; \
		log_turn(variant, start, now()); \
	} while (0)
