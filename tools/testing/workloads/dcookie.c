// SPDX-License-Identifier: MIT OR Apache-2.0
/* dcookie COOKIE ROOM: calls lookup_dcookie as OProfile's daemon does, and prints the result. */

#include "workload.h"
#include <errno.h>
#include <sys/syscall.h>

int main(int argc, char **argv)
{
	char path[4096];

	CHECK(argc == 3);
	memset(path, '?', sizeof(path));
	long length = syscall(SYS_lookup_dcookie, atol(argv[1]), path, atol(argv[2]));

	if (length < 0)
		puts(strerror(errno));
	else
		printf("%ld %s\n", length, path);
	return 0;
}
