// SPDX-License-Identifier: MIT OR Apache-2.0
/* syscalls SECONDS: spends its time in the kernel, reading /dev/zero. */

#include "workload.h"
#include <fcntl.h>
#include <sys/syscall.h>

static char buffer[1 << 18];

/* Not the C library's, which has no frame. */
FUNCTION long raw_read(int fd)
{
	long result = SYS_read;

	SPIN(0);
	__asm__ volatile("syscall"
			 : "+a"(result)
			 : "D"(fd), "S"(buffer), "d"(sizeof(buffer))
			 : "rcx", "r11", "memory");
	return result;
}

FUNCTION void read_zeros(int fd)
{
	CHECK(raw_read(fd) == sizeof(buffer));
}

int main(int argc, char **argv)
{
	int fd = open("/dev/zero", O_RDONLY);

	CHECK(argc == 2 && fd >= 0);
	for (uint64_t end = now() + atof(argv[1]) * 1e9; now() < end;)
		read_zeros(fd);
	return 0;
}
