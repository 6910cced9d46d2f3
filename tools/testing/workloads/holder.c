// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * holder PATH: copies itself to PATH, and runs code from that file while it is locked and open for
 * writing. If a profiler kept that open file, the lock would stay and PATH could not be run.
 */

#include "workload.h"
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/sendfile.h>

extern char __executable_start[];

FUNCTION void hold(void)
{
	SPIN(300000000);
}

int main(int argc, char **argv)
{
	CHECK(argc == 2);
	if (!strcmp(argv[1], "--quit"))
		return 0;

	int fd = open(argv[1], O_RDWR | O_CREAT, 0755);
	ssize_t size = sendfile(fd, open("/proc/self/exe", O_RDONLY), NULL, 1 << 30);
	char *copy = mmap(NULL, size, PROT_READ | PROT_EXEC, MAP_PRIVATE, fd, 0);

	CHECK(copy != MAP_FAILED && flock(fd, LOCK_EX) == 0);
	((void (*)(void))(copy + ((char *)hold - __executable_start)))();
	return 0;
}
